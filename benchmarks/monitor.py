"""The monitor's false alarms, its findings beside other detectors', and its speed."""

import json
import pathlib
import subprocess
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import app, flags
from river import base, drift

import rolling_regret as rr
from experiments import common, logs

_LOGS = flags.DEFINE_integer("logs", 500, "The number of logs of a right model.")
_NANNYML = flags.DEFINE_string("nannyml", None, "A Python that has NannyML, to run it as well.")
_WINDOW = 1000
_REFERENCE_ROWS = 16_000  # NannyML takes these as sound.
# Each picks the rows of the census log in which one trial flips half of the positive labels.
_FAULTS = (
    "38 <= AGEP <= 41",
    "24 <= AGEP <= 27",
    "50 <= AGEP <= 53",
    "30 <= AGEP <= 33",
    "56 <= AGEP <= 59",
    "MAR == '3'",
    "SCHL == '20'",
    "SCHL == '22'",
    "CIT == '4'",
    "CIT == '5'",
)
_NANNYML_PROGRAM = f"""
import json, os, sys, nannyml, pandas as pd
os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"  # Or it reports each call to its makers.
alarms = []
for path in sys.argv[1:]:
    log = pd.read_csv(path)
    calculator = nannyml.PerformanceCalculator(
        ["roc_auc"], y_true="employed", y_pred="prediction", y_pred_proba="predicted_probability",
        problem_type="classification_binary", chunk_size={_WINDOW})
    result = calculator.fit(log[:{_REFERENCE_ROWS}]).calculate(log[{_REFERENCE_ROWS}:])
    alerts = result.filter(period="analysis").to_df()["roc_auc", "alert"]
    alarms.append([{_REFERENCE_ROWS} + (i + 1) * {_WINDOW} for i, x in enumerate(alerts) if x])
print(json.dumps(alarms))
"""


class _Trial(NamedTuple):
    """A log with a fault, the row where that starts, and the share of positives within reach."""

    fault: str
    log: pd.DataFrame
    start: int
    share: float


def _right_model_rows() -> Iterator[common.Row]:
    degraded = 0
    for seed in range(_LOGS.value):
        if any(audit.verdict == "degraded" for audit in logs.monitor_log(**logs.right_log(seed))):
            degraded += 1
    yield _LOGS.value, degraded


def _make_trials(clean: pd.DataFrame) -> Iterator[_Trial]:
    """Yields the clean log, and then a copy with each fault."""
    rng = np.random.default_rng(0)
    rng.random(len(clean))  # The clean log takes its draws too, though it flips nothing.
    yield _Trial("none", clean, len(clean), 0.0)
    for fault in _FAULTS:
        start = int(rng.integers(20_000, 36_000))
        log = clean.copy()
        positives = log.eval(fault) & (log.employed == 1)
        flipped = positives & (log.index >= start) & (rng.random(len(log)) < 1 / 2)
        log.loc[flipped, "employed"] = 0
        yield _Trial(fault, log, start, positives.sum() / clean.employed.sum())


def _river_alarms(
    log: pd.DataFrame, detector: base.DriftDetector | base.BinaryDriftDetector
) -> list[int]:
    alarms = []
    for row, wrong in enumerate((log.prediction != log.employed).tolist()):
        detector.update(wrong)
        if detector.drift_detected:
            alarms.append(row)
    return alarms


def _nannyml_alarms(trials: Sequence[_Trial], python: str, folder: pathlib.Path) -> list[list[int]]:
    paths = [str(folder / f"{index}.csv") for index in range(len(trials))]
    for trial, path in zip(trials, paths, strict=True):
        trial.log.to_csv(path)
    return json.loads(subprocess.check_output([python, "-c", _NANNYML_PROGRAM, *paths]))


def _our_alarms(log: pd.DataFrame) -> list[int]:
    """Audits the log after each period, from the numbers that the command would see."""
    columns = log.drop(columns=["id", "year", "prediction", "predicted_probability"])
    stream = rr.streams.read(columns)
    model = rr.Linear("logistic", stream.num_features, 2)
    features, labels = stream.arrays()
    data = (features / abs(features).max(axis=0), labels)
    audits = logs.monitor_log(model, log.predicted_probability.to_numpy(), data, _WINDOW)
    return [audit.periods * _WINDOW for audit in audits if audit.verdict == "degraded"]


def _describe_first_finding(trial: _Trial, workdir: pathlib.Path) -> str:
    """Gives the column that the command blames, and by how many periods its date is off."""
    config = {
        "data.path": trial.log.drop(columns=["id", "year", "prediction"]),
        "data.logged": "predicted_probability",
        "learners": "",
        "regret.enabled": False,
    }
    (run,) = common.run_without_report(config, workdir).record.runs
    assert run.audit is not None
    if run.audit.verdict != "degraded" or not run.audit.findings:
        return str(run.audit.verdict)
    first = run.audit.findings[0]
    return f"{first.column}, {(first.since - trial.start) / _WINDOW:+.1f}"


def _describe_alarms(alarms: Sequence[int] | None, start: int) -> str:
    """Gives the periods until the first alarm after the fault, and the false alarms before it."""
    if alarms is None:
        return ""
    later = [row for row in alarms if row > start]
    false_alarms = len(alarms) - len(later)
    if not later:
        return f"never ({false_alarms})"
    return f"{(later[0] - start) / _WINDOW:.1f} ({false_alarms})"


def _census_rows() -> Iterator[common.Row]:
    trials = list(_make_trials(pd.read_parquet(common.data_file("census_log.parquet"))))
    with common.scratch() as folder:
        nannyml: Sequence[list[int] | None] = [None] * len(trials)
        if _NANNYML.value:
            nannyml = _nannyml_alarms(trials, _NANNYML.value, folder)
        for index, trial in enumerate(trials):
            alarms = (
                _our_alarms(trial.log),
                nannyml[index],
                _river_alarms(trial.log, drift.ADWIN()),
                _river_alarms(trial.log, drift.binary.DDM()),
            )
            finding = _describe_first_finding(trial, folder / f"out{index}")
            delays = (_describe_alarms(each, trial.start) for each in alarms)
            yield trial.fault, f"{trial.share:.0%}", finding, *delays


def _speed_rows() -> Iterator[common.Row]:
    for count, regret in ((250_000, False), (1_000_000, False), (1_000_000, True)):
        rng = np.random.default_rng(0)
        log = pd.DataFrame(rng.normal(size=(count, 20)).astype(np.float32)).add_prefix("x")
        log["p"] = 1 / (1 + np.exp(-log.x0 - log.x1))
        log["y"] = (rng.random(count) < log.p).astype(int)
        with common.scratch() as folder:
            path = folder / "log.parquet"
            log.to_parquet(path, row_group_size=2**16)
            keys = {"data.path": path, "data.logged": "p", "learners": "", "regret.enabled": regret}
            cost = common.measure_command(folder / "out", keys)
        yield f"{count:,}", regret, f"{cost.seconds:.0f}", f"{cost.megabytes:.0f}"


_DETECTORS = ("ours: periods to the alarm (false alarms)", "NannyML", "ADWIN", "DDM")
_TABLES = {
    "right": common.PrintedTable(("logs of a right model", "ever degraded"), _right_model_rows),
    "census": common.PrintedTable(
        ("fault", "of the positives", "first finding, periods off", *_DETECTORS), _census_rows
    ),
    "speed": common.PrintedTable(
        ("rows of 20 columns", "with regret", "seconds", "peak MB"), _speed_rows
    ),
}
_PARTS = common.define_choices("parts", _TABLES, "The tables to print.")


def main(_: Sequence[str]) -> None:
    """Prints the tables that `--parts` names."""
    common.print_machine("river")
    common.print_tables(_TABLES, _PARTS.value)


if __name__ == "__main__":
    app.run(main)
