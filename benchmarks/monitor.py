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
_FIRST_SEED = flags.DEFINE_integer("first_seed", 0, "That of the first log. From 10,000: tuning.")
_NANNYML = flags.DEFINE_string("nannyml", None, "A Python that has NannyML, to run it as well.")
_WINDOW = 1000
_REFERENCE_ROWS = 16_000  # NannyML takes these as sound.
_LOGS_PER_FAULT = 20
_REFERENCE_PERIODS = 10  # The same, of a generated log. No fault begins before they end.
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
_NANNYML_PROGRAM = """
import json, os, sys, nannyml, pandas as pd
os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"  # Or it reports each call to its makers.
window, reference = map(int, sys.argv[1:3])
alarms = []
for path in sys.argv[3:]:
    log = pd.read_csv(path)
    if log.y.dtype.kind == "i":
        metric = "roc_auc"
        problem = dict(y_pred_proba="p", problem_type="classification_binary")
    else:
        metric = "rmse"
        problem = dict(y_pred="p", problem_type="regression")
    calculator = nannyml.PerformanceCalculator([metric], y_true="y", chunk_size=window, **problem)
    result = calculator.fit(log[:reference]).calculate(log[reference:])
    alerts = result.filter(period="analysis").to_df()[metric, "alert"]
    alarms.append([reference + (i + 1) * window for i, x in enumerate(alerts) if x])
print(json.dumps(alarms))
"""


class _Trial(NamedTuple):
    """A log with a fault, the row where that starts, and the share of positives within reach."""

    fault: str
    log: pd.DataFrame
    start: int
    share: float


def _right_model_rows() -> Iterator[common.Row]:
    degraded = []
    miscalibrated = 0
    for seed in range(_FIRST_SEED.value, _FIRST_SEED.value + _LOGS.value):
        verdicts = {audit.verdict for audit in logs.monitor_log(**logs.right_log(seed))}
        if "degraded" in verdicts:
            degraded.append(seed)
        miscalibrated += "miscalibrated" in verdicts
    yield _LOGS.value, len(degraded), miscalibrated, " ".join(map(str, degraded))


def _fault_rows() -> Iterator[common.Row]:
    seeds = range(_FIRST_SEED.value, _FIRST_SEED.value + _LOGS_PER_FAULT)
    window = logs.FAULT_WINDOW
    faulty = {fault: [logs.faulty_log(seed, fault) for seed in seeds] for fault in logs.FAULTS}
    frames = [log.frame for of_fault in faulty.values() for log in of_fault]
    nannyml = iter(_nannyml_alarms(frames, window, _REFERENCE_PERIODS * window))
    for fault, of_fault in faulty.items():
        ours = []
        named = 0
        for log in of_fault:
            audits = logs.monitor_frame(log.frame)
            ours.append([x.periods * window for x in audits if x.verdict == "degraded"])
            last = audits[-1]
            if last.verdict == "degraded" and last.findings:
                named += last.findings[0].column == log.column
        theirs = [next(nannyml) for _ in of_fault]
        yield fault, _summarise_delays(ours, of_fault), named, _summarise_delays(theirs, of_fault)


def _summarise_delays(alarms: Sequence[list[int] | None], faulty: Sequence[logs.FaultyLog]) -> str:
    """Counts the logs with an alarm after the fault, with the median delay and the early alarms."""
    delays = []
    early = 0
    for rows, log in zip(alarms, faulty, strict=True):
        if rows is None:
            return ""
        later = [row for row in rows if row > log.start]
        early += len(later) < len(rows)
        if later:
            delays.append((later[0] - log.start) / logs.FAULT_WINDOW)
    if not delays:
        return f"0 ({early})"
    return f"{len(delays)}, {np.median(delays):.1f} ({early})"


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


def _nannyml_alarms(
    frames: Sequence[pd.DataFrame], window: int, reference: int
) -> list[list[int] | None]:
    """Gives the rows of its alarms in each log of "p" and "y", or None if it is not at hand."""
    if not _NANNYML.value:
        return [None] * len(frames)
    with common.scratch() as folder:
        paths = [str(folder / f"{index}.csv") for index in range(len(frames))]
        for frame, path in zip(frames, paths, strict=True):
            frame[["p", "y"]].to_csv(path)
        program = [_NANNYML.value, "-c", _NANNYML_PROGRAM, str(window), str(reference)]
        return json.loads(subprocess.check_output([*program, *paths]))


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
    names = {"predicted_probability": "p", "employed": "y"}
    frames = [trial.log.rename(columns=names) for trial in trials]
    nannyml = _nannyml_alarms(frames, _WINDOW, _REFERENCE_ROWS)
    with common.scratch() as folder:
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
    for count in (250_000, 1_000_000):
        rng = np.random.default_rng(0)
        log = pd.DataFrame(rng.normal(size=(count, 20)).astype(np.float32)).add_prefix("x")
        log["p"] = 1 / (1 + np.exp(-log.x0 - log.x1))
        log["y"] = (rng.random(count) < log.p).astype(int)
        with common.scratch() as folder:
            path = folder / "log.parquet"
            log.to_parquet(path, row_group_size=2**16)
            keys = {"data.path": path, "data.logged": "p", "learners": ""}
            cost = common.measure_command(folder / "out", keys)
        yield f"{count:,}", f"{cost.seconds:.0f}", f"{cost.megabytes:.0f}"


_DETECTORS = ("ours: periods to the alarm (false alarms)", "NannyML", "ADWIN", "DDM")
_TABLES = {
    "right": common.PrintedTable(
        ("logs of a right model", "ever degraded", "ever miscalibrated", "degraded seeds"),
        _right_model_rows,
    ),
    "faults": common.PrintedTable(
        (
            f"fault, in {_LOGS_PER_FAULT} logs",
            "ours: found, median periods to the alarm (logs with a false alarm)",
            "degraded at the end, and rightly placed",
            "NannyML",
        ),
        _fault_rows,
    ),
    "census": common.PrintedTable(
        ("fault", "of the positives", "first finding, periods off", *_DETECTORS), _census_rows
    ),
    "speed": common.PrintedTable(("rows of 20 columns", "seconds", "peak MB"), _speed_rows),
}
_PARTS = common.define_choices("parts", _TABLES, "The tables to print.")


def main(_: Sequence[str]) -> None:
    """Prints the tables that `--parts` names."""
    common.print_machine("river")
    common.print_tables(_TABLES, _PARTS.value)


if __name__ == "__main__":
    app.run(main)
