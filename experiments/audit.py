"""An audit's false alarms on models that are right, its power on stale ones, and its cost."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from absl import app, flags
from scipy import special

import rolling_regret as rr
from experiments import common
from rolling_regret._core import chunks
from rolling_regret.monitoring import auditor

WINDOW, LOSSES, WIDTHS = 1000, ("squared", "logistic"), (5, 50, 150)
HARDSHIPS = ("steady", "noisier", "heavy-tailed", "shifted features")
_PARTS = flags.DEFINE_list("parts", ["alarms", "power", "cost"], "The tables to print.")
_SEEDS = flags.DEFINE_integer("seeds", 10, "Streams of each kind.", lower_bound=1)


class Log(NamedTuple):
    """A deployed model's log, and each sample's loss had its prediction been the true one."""

    predictions: np.ndarray
    model: rr.Linear
    data: chunks.Chunk
    true_losses: np.ndarray

    def audit(self) -> auditor.Audit:
        return rr.audit(self.predictions, self.model, self.data, WINDOW)


def generated(loss: str, width: int, kind: str, seed: int, periods: int = 10) -> Log:
    """Halfway, the data gets harder in the named way; or with "drift", the model gets wrong."""
    rng, count = np.random.default_rng([seed, width]), periods * WINDOW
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
    truth = scores + (kind == "drift") * late * 1.5 * (features @ change)
    if loss == "logistic":
        labels = (rng.random(count) < special.expit(truth)).astype(np.int32)
        best = np.logaddexp(0, np.where(labels, -truth, truth))
        return Log(special.expit(scores), rr.Linear(loss, width, 2), (features, labels), best)
    noise = rng.standard_t(2.5, count) if kind == "heavy-tailed" else rng.normal(size=count)
    noise *= np.where(late & (kind == "noisier"), 3, 1)
    return Log(scores, rr.Linear(loss, width), (features, truth + noise), noise**2 / 2)


def recovered(log: Log) -> tuple[np.ndarray, np.ndarray]:
    """From the drift on: the verdicts, and the shares of the true excess that were recovered."""
    found = log.audit()
    excess = found.loss - log.true_losses.reshape(-1, WINDOW).sum(axis=1)
    late = slice(len(excess) // 2, None)
    return found.stale[late], found.recoverable[late] / excess[late]


def _alarm_rows() -> Iterator[Sequence[object]]:
    for loss, width in itertools.product(LOSSES, WIDTHS):
        logs = (
            [generated(loss, width, x, seed) for seed in range(_SEEDS.value)] for x in HARDSHIPS
        )
        found = ([log.audit().stale for log in each] for each in logs)
        yield loss, width, *(f"{np.sum(stale)} of {np.size(stale)}" for stale in found)


def _power_rows() -> Iterator[Sequence[object]]:
    for loss, width in itertools.product(LOSSES, WIDTHS):
        found = [recovered(generated(loss, width, "drift", seed)) for seed in range(_SEEDS.value)]
        stale, shares = map(np.array, zip(*found, strict=True))
        caught = (f"{stale[:, :k].any(axis=1).sum()} of {len(stale)}" for k in (1, 2))
        yield loss, width, *caught, *(f"{x.mean():.2f} ({x.min():.2f})" for x in shares.T[:2])


def _cost_rows() -> Iterator[Sequence[object]]:
    import pyarrow as pa
    import pyarrow.csv

    for periods in (100, 1000):
        log = generated("logistic", 20, "drift", 0, periods)
        columns = {f"x{place}": x.round(4) for place, x in enumerate(log.data[0].T)}
        with common.scratch() as folder:
            table = pa.table(columns | {"p": log.predictions, "y": log.data[1]})
            pyarrow.csv.write_csv(table, path := folder / "log.csv")
            settings = {"data.path": path, "data.logged": "p", "learners": ""}
            measured = [
                common.measured_process(
                    common.command(
                        folder / f"{x}", *common.config_flags(settings | {"regret.enabled": x})
                    )
                )
                for x in (False, True)
            ]
        cells = (f"{seconds:.0f} s, {megabytes:.0f} MB" for seconds, megabytes in measured)
        yield f"{periods * WINDOW:,}", f"{common.seconds(log.audit):.1f} s", *cells


def main(_: Sequence[str]) -> None:
    common.print_machine()
    power = ("stale in period 1", "by period 2", "recovered in 1: mean (least)", "in 2")
    tables = {
        "alarms": (("loss", "features", *HARDSHIPS), _alarm_rows),
        "power": (("loss", "features", *power), _power_rows),
        "cost": (("rows", "rr.audit", "the command", "with certified regret"), _cost_rows),
    }
    if unknown := set(_PARTS.value) - set(tables):
        sys.exit(f"There is no part {unknown.pop()!r}. Choose from {list(tables)}.")
    for part in _PARTS.value:
        common.print_table(tables[part][0], tables[part][1]())


if __name__ == "__main__":
    app.run(main)
