"""An audit's false alarms on models that are right, its power on stale ones, and its cost."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from absl import app, flags
from scipy import special

import rolling_regret as rr
from experiments import common
from rolling_regret.monitoring import auditor

WINDOW = 1000
LOSSES = ("squared", "logistic")
WIDTHS = (5, 50, 150)
HARDSHIPS = ("steady", "noisier", "heavy-tailed", "shifted features")
_SEEDS = flags.DEFINE_integer("seeds", 10, "Streams of each kind.", lower_bound=1)


class GeneratedLog(NamedTuple):
    """A deployed model's log, and each sample's loss had its prediction been the true one."""

    predictions: np.ndarray
    model: rr.Linear
    data: common.Data
    true_losses: np.ndarray

    def audit(self) -> auditor.Audit:
        """Audits the log in periods of `WINDOW` samples."""
        return rr.audit(self.predictions, self.model, self.data, WINDOW)


class Recovery(NamedTuple):
    """For each period from the drift on: the verdict, and the share of the excess loss found."""

    stale: np.ndarray
    shares: np.ndarray


def generate_log(loss: str, width: int, kind: str, seed: int, periods: int = 10) -> GeneratedLog:
    """Draws a log that changes halfway.

    With one of `HARDSHIPS` as its kind, the data gets harder but the model stays right. With
    "drift", the model gets wrong.
    """
    rng = np.random.default_rng([seed, width])
    count = periods * WINDOW
    late = np.arange(count) >= count // 2
    features = rng.normal(size=(count, width))
    if kind == "shifted features":
        features[late] = 1.5 * features[late] + rng.normal(size=width)
    elif kind == "heavy-tailed" and loss == "logistic":
        features = rng.standard_t(2.5, features.shape)
    weights, change = (x / np.linalg.norm(x) for x in rng.normal(size=(2, width)))
    scores = 2 * features @ weights
    if kind == "noisier" and loss == "logistic":
        scores = np.where(late, scores / 4, scores)
    truth = scores
    if kind == "drift":
        truth = np.where(late, scores + 1.5 * (features @ change), scores)

    if loss == "logistic":
        labels = (rng.random(count) < special.expit(truth)).astype(np.int32)
        true_losses = np.logaddexp(0, np.where(labels, -truth, truth))
        model = rr.Linear(loss, width, 2)
        return GeneratedLog(special.expit(scores), model, (features, labels), true_losses)
    noise = rng.standard_t(2.5, count) if kind == "heavy-tailed" else rng.normal(size=count)
    if kind == "noisier":
        noise[late] *= 3
    return GeneratedLog(scores, rr.Linear(loss, width), (features, truth + noise), noise**2 / 2)


def measure_recovery(log: GeneratedLog) -> Recovery:
    """Audits a log that drifts, and compares the recoverable loss with the true excess."""
    audit = log.audit()
    excess = audit.loss - log.true_losses.reshape(-1, WINDOW).sum(axis=1)
    late = slice(len(excess) // 2, None)
    return Recovery(audit.stale[late], audit.recoverable[late] / excess[late])


def _alarm_rows() -> Iterator[common.Row]:
    for loss, width in itertools.product(LOSSES, WIDTHS):
        cells = []
        for kind in HARDSHIPS:
            logs = (generate_log(loss, width, kind, seed) for seed in range(_SEEDS.value))
            stale = np.array([log.audit().stale for log in logs])
            cells.append(f"{stale.sum()} of {stale.size}")
        yield loss, width, *cells


def _power_rows() -> Iterator[common.Row]:
    for loss, width in itertools.product(LOSSES, WIDTHS):
        logs = (generate_log(loss, width, "drift", seed) for seed in range(_SEEDS.value))
        recoveries = [measure_recovery(log) for log in logs]
        caught = []
        found = []
        for period in (0, 1):
            alarms = sum(recovery.stale[: period + 1].any() for recovery in recoveries)
            shares = np.array([recovery.shares[period] for recovery in recoveries])
            caught.append(f"{alarms} of {len(recoveries)}")
            found.append(f"{shares.mean():.2f} ({shares.min():.2f})")
        yield loss, width, *caught, *found


def _cost_rows() -> Iterator[common.Row]:
    import pyarrow as pa
    import pyarrow.csv

    for periods in (100, 1000):
        log = generate_log("logistic", 20, "drift", 0, periods)
        features, labels = log.data
        columns = {f"x{index}": values.round(4) for index, values in enumerate(features.T)}
        cells = []
        with common.scratch() as folder:
            path = folder / "log.csv"
            pyarrow.csv.write_csv(pa.table(columns | {"p": log.predictions, "y": labels}), path)
            keys = {"data.path": path, "data.logged": "p", "learners": ""}
            for regret in (False, True):
                workdir = folder / str(regret)
                cost = common.measure_command(workdir, keys | {"regret.enabled": regret})
                cells.append(f"{cost.seconds:.0f} s, {cost.megabytes:.0f} MB")
        yield f"{periods * WINDOW:,}", f"{common.seconds(log.audit):.1f} s", *cells


_POWER = ("stale in period 1", "by period 2", "recovered in 1: mean (least)", "in 2")
_TABLES = {
    "alarms": common.PrintedTable(("loss", "features", *HARDSHIPS), _alarm_rows),
    "power": common.PrintedTable(("loss", "features", *_POWER), _power_rows),
    "cost": common.PrintedTable(
        ("rows", "rr.audit", "the command", "with certified regret"), _cost_rows
    ),
}
_PARTS = common.define_choices("parts", _TABLES, "The tables to print.")


def main(_: Sequence[str]) -> None:
    """Prints the tables that `--parts` names."""
    common.print_machine()
    common.print_tables(_TABLES, _PARTS.value)


if __name__ == "__main__":
    app.run(main)
