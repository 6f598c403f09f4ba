"""A group's learners: late labels, divergence, and the record of their effective step sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rolling_regret import chunks
from rolling_regret.launch import learners
from rolling_regret.results import files
from rolling_regret.scan import driver, sweep
from rolling_regret.scan.state import RunState
from rolling_regret.scan.step import Outputs

_DIVERGENCE_FACTOR = 1e6
_FIRST_PROBE = 128


class Label(NamedTuple):
    """What a learner is called in the table of learners (None for a user's), and its step size."""

    name: str | None
    step_size: float | None


class Training:
    """Feeds chunks to the learners.

    Attributes:
        position: The number of samples so far.
        diverged_at: Per learner, the sample at which it diverged, or -1.
        probes: Rows of a position, followed by each learner's effective step size there.
    """

    def __init__(
        self, members: Sequence[sweep.Member], labels: Sequence[Label], delay: int
    ) -> None:
        self._members, self._labels, self._delay = list(members), labels, delay
        self._initial: list[tuple[Any, Any]] = [
            (model, state.params) for _, model, state in members
        ]
        self._sweep = sweep.Sweep(members)
        self._waiting: chunks.Chunk | None = None
        self._totals = np.zeros((2, len(members)))
        self.position = 0
        self.diverged_at = np.full(len(members), -1)
        self.probes = np.zeros((0, 1 + len(members)))

    def update(self, chunk: chunks.Chunk) -> Outputs:
        """Each learner's losses and predictions, which are NaN once a loss was not finite."""
        parts, first, (features, labels) = [], self.position, chunk
        while (done := self.position - first) < len(labels):
            probe = _next_probe(self.position)
            rows = slice(done, probe - first)
            whole = done == 0 and probe - first >= len(labels)
            parts.append(self._scored(chunk if whole else (features[rows], labels[rows])))
            self.position = min(probe, first + len(labels))
            if self.position == probe:
                self.probes = np.vstack([self.probes, self.probe()])
        scored = driver.concatenated(parts, 1)
        broken = self._watch(scored.losses, chunk, first)
        return jax.tree.map(lambda values: np.where(broken, np.nan, values), scored)

    def probe(self) -> list[float]:
        """A row for `probes`, as of now."""
        pairs = zip(self._labels, self._sweep.states(), strict=True)
        steps = [learners.effective_step(*x, state.opt_state, self.position) for x, state in pairs]
        return [self.position, *steps]

    def params(self) -> list[Any]:
        return jax.device_get(self._sweep.params())

    def _scored(self, chunk: chunks.Chunk) -> Outputs:
        """With a delay, each new sample is scored, and then the one that is due is learnt."""
        if not self._delay:
            return self._sweep.update(chunk)
        features, labels = chunks.joined(filter(None, (self._waiting, chunk)))
        self._waiting = features[-self._delay :].copy(), labels[-self._delay :].copy()
        new = np.arange(len(labels) - len(chunk[1]), len(labels))
        rows = np.column_stack([new, new - self._delay]).ravel()
        rows, learn = rows[rows >= 0], np.tile([False, True], len(new))[rows >= 0]
        scored = self._sweep.update((features[rows], labels[rows]), learn)
        return jax.tree.map(lambda values: values[:, ~learn], scored)

    def _watch(self, losses: np.ndarray, chunk: chunks.Chunk, first: int) -> np.ndarray:
        """Updates `diverged_at`, and says where each learner's total loss is not finite."""
        at_start = [model.losses_of(params, chunk) for model, params in self._initial]
        with np.errstate(invalid="ignore", over="ignore"):
            steps = np.concatenate([self._totals[..., None], [losses, at_start]], axis=-1)
            totals = np.cumsum(steps, axis=-1)[..., 1:]
            runaway = (totals[0] > _DIVERGENCE_FACTOR * totals[1]) & (totals[1] > 0)
        self._totals, broken = totals[..., -1], ~np.isfinite(totals[0])
        # The first labels may happen to be tiny, so a run whose total comes back is not lost.
        bad = runaway | broken
        since = first + bad.shape[1] - bad[:, ::-1].cumprod(axis=1).sum(axis=1)
        since = np.where((since == first) & (self.diverged_at >= 0), self.diverged_at, since)
        self.diverged_at = np.where(bad[:, -1], since, -1)
        return broken

    def to_arrays(self) -> files.Arrays:
        arrays = {"position": np.array(self.position), "totals": self._totals}
        arrays |= {"diverged_at": self.diverged_at, "probes": self.probes}
        if self._waiting:
            arrays |= chunks.to_arrays("waiting", self._waiting[0]) | {"labels": self._waiting[1]}
        for index, state in enumerate(self._sweep.states()):
            arrays |= files.under(str(index), state.to_arrays())
        return arrays

    def restore(self, arrays: files.Arrays) -> None:
        self.position, self._totals = int(arrays["position"]), arrays["totals"]
        self.diverged_at, self.probes = arrays["diverged_at"], arrays["probes"]
        if "labels" in arrays:
            self._waiting = chunks.from_arrays("waiting", arrays), arrays["labels"]
        self._sweep = sweep.Sweep(
            [
                (optimizer, model, RunState.from_arrays(files.within(str(index), arrays), like))
                for index, (optimizer, model, like) in enumerate(self._members)
            ]
        )


def _next_probe(position: int) -> int:
    """The next of 128, 192, 256, 384, 512, and so on."""
    power = max(chunks.next_power_of_two(position + 1), _FIRST_PROBE)
    return power * 3 // 4 if _FIRST_PROBE <= position < power * 3 // 4 else power
