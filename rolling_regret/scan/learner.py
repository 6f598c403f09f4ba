"""The shells around the scan, for data on the host: `run`, and `Learner` for a chunk at a time.

A copy of the state before each chunk would do, but a million weights cost more to copy than a few
sparse rows cost to learn. So while the chunks are smaller than the state, they are kept beside one
old copy, from which a lost state can be learnt again.
"""

import copy
import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from rolling_regret._core import chunks, errors, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.models import custom
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import driver, late_labels, pure, step
from rolling_regret.scan.state import RunState

_CALL_BYTES = 2**20  # A call takes as long as copying this much, however small its chunk is.


class _Journal(NamedTuple):
    """`latest` is `backup` after the `entries`, and is overwritten only if there is a backup."""

    latest: driver.ScanState
    backup: driver.ScanState | None = None
    entries: tuple[tuple[chunks.Chunk, np.ndarray], ...] = ()
    size: int = 0


def _advance(
    setup: driver.Setup, journal: _Journal, chunk: chunks.Chunk, learn: np.ndarray
) -> tuple[_Journal, step.Outputs]:
    """`driver.advance`, after which, or after whose failure, the old journal is still good."""
    latest = _current(setup, journal)
    size = journal.size + _CALL_BYTES + pytrees.size_in_bytes(chunk)
    if size >= pytrees.size_in_bytes(latest.carry):
        progress, outputs = driver.advance(setup, _copied(latest), chunk, learn)
        return _Journal(progress), outputs
    backup, working = (journal.backup, latest) if journal.backup else (latest, _copied(latest))
    progress, outputs = driver.advance(setup, working, chunk, learn)
    entries = (*journal.entries, copy.deepcopy((chunk, learn)))
    return _Journal(progress, backup, entries, size), outputs


def _current(setup: driver.Setup, journal: _Journal) -> driver.ScanState:
    """The latest progress, learnt again from the backup if a failed call overwrote it."""
    leaves = jax.tree.leaves(journal.latest.carry)
    if journal.backup is None or not any(leaf.is_deleted() for leaf in leaves):
        return journal.latest
    progress = _copied(journal.backup)
    for chunk, learn in journal.entries:
        progress, _ = driver.advance(setup, progress, chunk, learn)
    return progress


def _copied(progress: driver.ScanState) -> driver.ScanState:
    return progress._replace(carry=pytrees.copy(progress.carry))


class _Pair(NamedTuple):
    losses: np.ndarray
    predictions: np.ndarray | None


class Scored(_Pair):
    """`(losses, predictions)`, each `(n,)`, and as `aux` a `Custom` loss's metrics. See `run`."""

    aux: PyTree = None


@dataclasses.dataclass(frozen=True)
class RunResult:
    """What `run` returns.

    Attributes:
        losses: Each sample's loss, from before it was learnt, `(n,)`.
        predictions: Each sample's predicted class or number, `(n,)`. None for one's own model.
        params: The final weights.
        state: Continues the run when passed as `state=`.
        aux: The metrics of a `Custom` loss, each with a first axis of n. Otherwise None.
        scores: If asked for, what each sample's loss is a function of, `(n, classes or outputs)`.
    """

    losses: np.ndarray
    predictions: np.ndarray | None
    params: PyTree
    state: RunState
    aux: PyTree = None
    scores: np.ndarray | None = None
    _loss: str = dataclasses.field(default="", repr=False)

    @property
    def probabilities(self) -> np.ndarray:
        """Each class's, `(n, classes)`, for the logistic loss and `scores=True`."""
        if self.scores is None:
            raise errors.InputError("Probabilities need the scores: pass scores=True to run.")
        return models.probabilities(self.scores, self._loss)


def run(
    optimizer: optax.GradientTransformation,
    model: models.Model | custom.LossFunction,
    data: chunks.Data,
    *,
    params: PyTree | None = None,
    state: RunState | None = None,
    seed: int = 0,
    label_delay: int = 0,
    batch_size: int = 1,
    scores: bool = False,
) -> RunResult:
    """Streams data through an optimizer: each sample is scored, and then learnt from.

    It takes the steps of `scan_stream`, but checks the data, takes chunks and sparse rows, and is
    faster on a CPU. It returns NumPy arrays, so it does not go under jit.

    Args:
        optimizer: Any optax transformation. It is also passed `value`, `grad` and `value_fn`.
        model: A `Linear`, a `Network`, a `Custom`, or a function `loss(params, features, label)`.
        data: `(features, labels)`, or an iterable of such chunks. Features are a NumPy or JAX array
            or a SciPy sparse matrix; for one's own model, both may be pytrees of arrays. How the
            stream is cut into chunks does not affect the result, unless a cut splits a batch of a
            `Stateful` model. A third entry, `(n,)`, gives each sample a weight, which multiplies
            its loss.
        params: The initial weights. A loss function needs them; a model has its own.
        state: An earlier result's state, to continue that run.
        seed: Seeds the model's initial weights and draws.
        label_delay: Learn from each sample only so many samples after scoring it. The last so many
            are then never learnt, and are not in the state.
        batch_size: Samples per update, whose gradients are averaged. Each is scored before its
            batch is learnt. Those of an unfinished batch wait in the state.
        scores: Also keep each sample's scores, for the result's `scores` and `probabilities`.

    >>> data = np.ones((3, 1)), np.full(3, 4.0)
    >>> rr.run(rr.ogd(0.5), rr.Linear("squared", num_features=1), data).losses.tolist()
    [8.0, 2.0, 0.5]
    """
    errors.check_count("label_delay", label_delay, least=0)
    model = custom.as_model(model).with_scores() if scores else model
    setup, progress = _started(optimizer, model, params, state, seed, batch_size)
    parts, waiting = [], None
    for given in chunks.iterate(data):
        chunk = _checked(setup.model, given)
        rows, learn = chunk, np.ones(pytrees.length(chunk), bool)
        if label_delay:
            waiting, rows, learn = late_labels.interleave(waiting, chunk, label_delay)
        progress, outputs = driver.advance(setup, progress, rows, learn)
        parts.append(pytrees.take(outputs, ~learn) if label_delay else outputs)
        _warn_if_spoilt(chunk, parts[-1])
    losses, predictions, aux = driver.concatenated(parts)
    state = driver.state_of(setup, progress)
    more = (None, aux, setup.model.loss_name) if scores else (aux, None, "")
    return RunResult(losses, predictions, driver.params_of(setup, state), state, *more)


class Learner:
    """The chunk-by-chunk form of `run`, with its arguments. It keeps nothing per sample.

    >>> learner = rr.Learner(rr.ogd(0.5), rr.Linear("squared", num_features=1))
    >>> for _ in range(2):
    ...     print(learner.update((np.ones((2, 1)), np.full(2, 4.0))).losses)
    [8. 2.]
    [0.5   0.125]
    >>> learner.params.tolist()
    [[3.75]]
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        model: models.Model | custom.LossFunction,
        *,
        params: PyTree | None = None,
        state: RunState | None = None,
        seed: int = 0,
        batch_size: int = 1,
    ) -> None:
        self._setup, progress = _started(optimizer, model, params, state, seed, batch_size)
        self._journal = _Journal(progress)

    def update(self, chunk: Any, *, learn: np.ndarray | None = None) -> Scored:
        """Scores each sample of `(features, labels)` and then learns from it.

        If it fails or is interrupted, the learner is as it was.

        Args:
            chunk: The next samples.
            learn: A flag per sample. Those that are False are scored only.
        """
        chunk = _checked(self._setup.model, chunk)
        count = pytrees.length(chunk)
        learn = np.ones(count, bool) if learn is None else np.asarray(learn)
        if learn.shape != (count,):
            raise errors.InputError(f"learn needs {count} flags, not {learn.shape}.")
        if count and learn.dtype != bool:
            raise errors.InputError(
                f"learn needs True or False for each sample, not {learn.dtype}. Sample weights go "
                "in the chunk, as its third array."
            )
        learn = learn.astype(bool, copy=False)
        after, outputs = _advance(self._setup, self._journal, chunk, learn)
        _warn_if_spoilt(chunk, outputs, learn)
        scored = Scored(outputs.losses, outputs.predictions)
        scored.aux = outputs.aux
        self._journal = after
        return scored

    @property
    def params(self) -> PyTree:
        """A copy of the current weights."""
        return driver.params_of(self._setup, self.state)

    @property
    def state(self) -> RunState:
        """A copy of the run's state."""
        return driver.state_of(self._setup, _current(self._setup, self._journal))


def initial_state(
    optimizer: optax.GradientTransformation, model: models.Model, params: PyTree | None, seed: int
) -> RunState:
    """`init_state` from a seed, counting in a Python integer."""
    errors.check_count("seed", seed, least=0)
    return pure.init_state(optimizer, model, params, jax.random.key(seed))._replace(position=0)


def _started(
    optimizer: optax.GradientTransformation,
    model: models.Model | custom.LossFunction,
    params: PyTree | None,
    state: RunState | None,
    seed: int,
    batch_size: int,
) -> tuple[driver.Setup, driver.ScanState]:
    errors.check_count("batch_size", batch_size)
    model = custom.as_model(model)
    if state is None:
        state = initial_state(optimizer, model, params, seed)
    elif params is not None:
        raise errors.InputError("Pass params= to start a run or state= to go on, not both.")
    else:
        pure.check_state(optimizer, state)
    _refuse_tracers((optimizers.recipe_of(optimizer), model, state))
    setup = driver.setup_of(optimizer, model, state.params, batch_size=batch_size)
    return setup, driver.start(setup, state)


def _checked(model: models.Model, chunk: Any) -> chunks.Chunk:
    _refuse_tracers(chunk)
    return model.checked(chunk)


def _refuse_tracers(tree: PyTree) -> None:
    if pytrees.is_traced(tree):
        raise errors.InputError(driver.NOT_TRACEABLE)


def _warn_if_spoilt(
    chunk: chunks.Chunk, outputs: step.Outputs, learn: np.ndarray | None = None
) -> None:
    """Only a warning: a NaN may be meant for `apply_if_finite`, or for a loss function."""
    if (finite := np.isfinite(outputs.losses) | (False if learn is None else ~learn)).all():
        return
    row = int(finite.argmin())
    for kind, part in zip(
        ("feature", "label"), pytrees.take(chunk[:2], slice(row, row + 1)), strict=True
    ):
        if not all(np.isfinite(chunks.dense(leaf)).all() for leaf in jax.tree.leaves(part)):
            message = (
                f"Row {row:,} of the chunk has a {kind} that is inf or NaN, as its loss now is. "
                "Weights that learn it stay so. Skip such rows: drop them, give them False in "
                "Learner.update's learn=, or wrap the optimizer in optax.apply_if_finite."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
