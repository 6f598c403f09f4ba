"""The monitor's false alarms, its findings beside other detectors', and its speed."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from absl import app, flags
from river import drift

import rolling_regret as rr
from experiments import common, logs
from rolling_regret.report import page

_PARTS = flags.DEFINE_list("parts", ["right", "census", "speed"], "What to run.")
_LOGS = flags.DEFINE_integer("logs", 500, "The number of logs of a right model.")
_NANNYML = flags.DEFINE_string("nannyml", None, "A Python that has NannyML, to run it as well.")
_WINDOW, _REFERENCE = 1000, 16_000
_FAULTS = {
    "AGEP": (
        "38 <= AGEP <= 41",
        "24 <= AGEP <= 27",
        "50 <= AGEP <= 53",
        "30 <= AGEP <= 33",
        "56 <= AGEP <= 59",
    ),
    "MAR": ("MAR == '3'",),
    "SCHL": ("SCHL == '20'", "SCHL == '22'"),
    "CIT": ("CIT == '4'", "CIT == '5'"),
}
_ROC_AUC_ALERTS = f"""
import json, os, sys, nannyml, pandas as pd
os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"  # Or it reports each call to its makers.
found = []
for path in sys.argv[1:]:
    log = pd.read_csv(path)
    watch = nannyml.PerformanceCalculator(
        ["roc_auc"], y_true="employed", y_pred="prediction", y_pred_proba="predicted_probability",
        problem_type="classification_binary", chunk_size={_WINDOW})
    result = watch.fit(log[:{_REFERENCE}]).calculate(log[{_REFERENCE}:]).filter(period="analysis")
    alerts = result.to_df()["roc_auc", "alert"]
    found.append([{_REFERENCE} + (i + 1) * {_WINDOW} for i, x in enumerate(alerts) if x])
print(json.dumps(found))
"""


def _right_rows() -> Iterator[Sequence[object]]:
    ever = np.array(
        [
            any(x.verdict == "degraded" for x in logs.audited(**logs.right_log(seed)))
            for seed in range(_LOGS.value)
        ]
    )
    yield len(ever), ever.sum()


def _river_alarms(log: pd.DataFrame, detector: Any) -> list[int]:
    alarms = []
    for row, wrong in enumerate((log.prediction != log.employed).tolist()):
        detector.update(int(wrong))
        alarms += [row] * detector.drift_detected
    return alarms


def _first_after(alarms: list[int], since: int) -> str:
    """The periods until the first alarm after the change, and the false alarms before it."""
    later = [x for x in alarms if x > since]
    delay = f"{(later[0] - since) / _WINDOW:.1f}" if later else "never"
    return f"{delay} ({len(alarms) - len(later)})"


def _audits(log: pd.DataFrame, folder: Any) -> list[Any]:
    """After each period, from the numbers that the command would see."""
    columns = log.drop(columns=["id", "year", "prediction"])
    config = {
        "data.path": columns,
        "data.logged": "predicted_probability",
        "learners": "",
        "regret.enabled": False,
    }
    stream = rr.streams.read(columns.drop(columns="predicted_probability"))
    model = rr.Linear("logistic", stream.num_features, 2)
    features, labels = stream.arrays()
    along = logs.audited(
        model,
        log.predicted_probability.to_numpy(),
        (features / abs(features).max(axis=0), labels),
        _WINDOW,
    )
    with mock.patch.object(page, "write"):
        return [*along, rr.run_config(config, folder).record.runs[0].audit]


def _census_rows() -> Iterator[Sequence[object]]:
    clean = pd.read_parquet(common.real_path("bike").parent / "census_log.parquet")
    rng = np.random.default_rng(0)
    trials = [(None, "id < 0")] + [(column, x) for column, rules in _FAULTS.items() for x in rules]
    with common.scratch() as folder:
        made = []
        for place, (column, rule) in enumerate(trials):
            since, log = int(rng.integers(20_000, 36_000)) if column else len(clean), clean.copy()
            inside = log.eval(rule) & (log.employed == 1)
            log.loc[inside & (log.index >= since) & (rng.random(len(log)) < 1 / 2), "employed"] = 0
            log.to_csv(folder / f"{place}.csv")
            made.append((log, since, inside.sum() / clean.employed.sum()))
        theirs: list[Any] = [None] * len(made)
        if _NANNYML.value:
            paths = [str(folder / f"{place}.csv") for place in range(len(made))]
            theirs = json.loads(
                subprocess.check_output([_NANNYML.value, "-c", _ROC_AUC_ALERTS, *paths])
            )
        for place, ((log, since, share), (column, rule)) in enumerate(
            zip(made, trials, strict=True)
        ):
            *along, last = _audits(log, folder / f"out{place}")
            first = last.findings[0] if last.verdict == "degraded" else None
            ours = [x.periods * _WINDOW for x in along if x.verdict == "degraded"]
            peers = [
                theirs[place],
                *(_river_alarms(log, x) for x in (drift.ADWIN(), drift.binary.DDM())),
            ]
            found = (
                f"{first.column}, {(first.since - since) / _WINDOW:+.1f}" if first else last.verdict
            )
            delays = (_first_after(x, since) if x is not None else "" for x in (ours, *peers))
            yield rule if column else "none", f"{share:.0%}", found, *delays


def _speed_rows() -> Iterator[Sequence[object]]:
    for count, regret in ((250_000, False), (1_000_000, False), (1_000_000, True)):
        rng = np.random.default_rng(0)
        log = pd.DataFrame(rng.normal(size=(count, 20)).astype(np.float32)).add_prefix("x")
        log["p"] = 1 / (1 + np.exp(-log.x0 - log.x1))
        with common.scratch() as folder:
            log.assign(y=1 * (rng.random(count) < log.p)).to_parquet(
                folder / "log.parquet", row_group_size=2**16
            )
            keys = {"data.path": folder / "log.parquet", "data.logged": "p", "learners": ""}
            keys |= {"regret.enabled": regret}
            seconds, peak = common.measured_process(
                common.command(folder / "out", *common.config_flags(keys))
            )
        yield f"{count:,}", regret, f"{seconds:.0f}", f"{peak:.0f}"


def main(_: Sequence[str]) -> None:
    common.print_machine("river")
    delays = ("ours: periods to the alarm (false alarms)", "NannyML", "ADWIN", "DDM")
    tables = {
        "right": (("logs of a right model", "ever degraded"), _right_rows),
        "census": (
            ("fault", "of the positives", "first finding, periods off", *delays),
            _census_rows,
        ),
        "speed": (("rows of 20 columns", "with regret", "seconds", "peak MB"), _speed_rows),
    }
    for headings, rows in map(tables.__getitem__, _PARTS.value):
        common.print_table(headings, rows())


if __name__ == "__main__":
    app.run(main)
