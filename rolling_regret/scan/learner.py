"""Online learning on data that is on the host: `run` for a stream, `Learner` chunk by chunk."""

import dataclasses
import warnings
from typing import NamedTuple

import jax
import numpy as np
import optax

from rolling_regret._core import chunks, errors, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.models import custom
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import driver, journal, late_labels, pure, step
from rolling_regret.scan.state import RunState


class _LossesAndPredictions(NamedTuple):
    losses: np.ndarray
    predictions: np.ndarray | None


class Scored(_LossesAndPredictions):
    """What `Learner.update` returns. It unpacks as the pair `(losses, predictions)`.

    Attributes:
        losses: Each sample's loss, from before it was learnt, `(n,)`.
        predictions: Each sample's predicted class or number, `(n,)`. None for one's own model.
        aux: The metrics of a `Custom` loss, each with a first axis of n. Otherwise None.
    """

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

    >>> model = rr.Linear("logistic", num_features=1, num_classes=2)
    >>> result = rr.run(rr.ogd(0.5), model, (np.ones((1, 1)), np.array([0])), scores=True)
    >>> result.probabilities.tolist()
    [[0.5, 0.5]]
    """

    losses: np.ndarray
    predictions: np.ndarray | None
    params: PyTree
    state: RunState
    aux: PyTree = None
    scores: np.ndarray | None = None
    _loss: str = dataclasses.field(default="", repr=False)
    _has_probabilities: bool = dataclasses.field(default=False, repr=False)

    @property
    def probabilities(self) -> np.ndarray:
        """Each class's probability, `(n, classes)`, for the logistic loss and `scores=True`."""
        if self.scores is None:
            raise errors.InputError("Probabilities need the scores: pass scores=True to run.")
        return models.class_probabilities(self.scores, self._has_probabilities)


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
    if scores:
        model = custom.as_model(model).with_scores()
    setup, progress = _start_run(optimizer, model, params, state, seed, batch_size)

    parts = []
    waiting = None
    for unchecked in chunks.iterate(data):
        chunk = _check_chunk(setup.model, unchecked)
        if label_delay:
            waiting, rows, learn = late_labels.interleave(waiting, chunk, label_delay)
            progress, outputs = driver.advance(setup, progress, rows, learn)
            outputs = pytrees.take(outputs, ~learn)
        else:
            learn = np.ones(pytrees.length(chunk), bool)
            progress, outputs = driver.advance(setup, progress, chunk, learn)
        _warn_if_not_finite(chunk, outputs)
        parts.append(outputs)

    outputs = driver.concatenate_outputs(parts)
    state = driver.get_state(setup, progress)
    params = driver.get_params(setup, state)
    if not scores:
        return RunResult(outputs.losses, outputs.predictions, params, state, aux=outputs.aux)
    return RunResult(
        outputs.losses,
        outputs.predictions,
        params,
        state,
        scores=outputs.aux,  # That is where `with_scores` puts them.
        _loss=setup.model.loss_name,
        _has_probabilities=setup.model.has_probabilities,
    )


class Learner:
    """The chunk-by-chunk form of `run`. It keeps nothing per sample.

    Args:
        optimizer: Any optax transformation.
        model: A `Linear`, a `Network`, a `Custom`, or a function `loss(params, features, label)`.
        params: The initial weights. A loss function needs them; a model has its own.
        state: An earlier run's or learner's state, to continue from.
        seed: Seeds the model's initial weights and draws.
        batch_size: Samples per update, as for `run`.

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
        self._setup, progress = _start_run(optimizer, model, params, state, seed, batch_size)
        self._journal = journal.Journal(progress)

    def update(self, chunk: chunks.Chunk, *, learn: np.ndarray | None = None) -> Scored:
        """Scores each sample of `(features, labels)` and then learns from it.

        If it fails or is interrupted, the learner is as it was.

        Args:
            chunk: The next samples.
            learn: A flag per sample. Those that are False are scored only.
        """
        chunk = _check_chunk(self._setup.model, chunk)
        learn = _check_flags(learn, pytrees.length(chunk))
        next_journal, outputs = journal.advance(self._setup, self._journal, chunk, learn)
        _warn_if_not_finite(chunk, outputs, learn)
        scored = Scored(outputs.losses, outputs.predictions)
        scored.aux = outputs.aux
        self._journal = next_journal  # Last, so that an earlier interrupt changes nothing.
        return scored

    @property
    def params(self) -> PyTree:
        """A copy of the current weights."""
        return driver.get_params(self._setup, self.state)

    @property
    def state(self) -> RunState:
        """A copy of the run's state."""
        return driver.get_state(self._setup, journal.recover(self._setup, self._journal))


def initial_state(
    optimizer: optax.GradientTransformation, model: models.Model, params: PyTree | None, seed: int
) -> RunState:
    """Calls `init_state` with a seed's key. The position is a Python integer, so it never wraps."""
    errors.check_count("seed", seed, least=0)
    state = pure.init_state(optimizer, model, params, jax.random.key(seed))
    return state._replace(position=0)


def _start_run(
    optimizer: optax.GradientTransformation,
    model: models.Model | custom.LossFunction,
    params: PyTree | None,
    state: RunState | None,
    seed: int,
    batch_size: int,
) -> tuple[driver.ScanSetup, driver.ScanState]:
    """Checks the arguments that `run` and `Learner` share, and starts or continues the run."""
    errors.check_count("batch_size", batch_size)
    model = custom.as_model(model)
    if state is None:
        state = initial_state(optimizer, model, params, seed)
    elif params is not None:
        raise errors.InputError("Pass params= to start a run or state= to go on, not both.")
    else:
        pure.check_state(optimizer, state)
    _refuse_tracers((optimizers.get_recipe(optimizer), model, state))
    setup = driver.make_setup(optimizer, model, state.params, batch_size=batch_size)
    return setup, driver.start(setup, state)


def _check_chunk(model: models.Model, chunk: object) -> chunks.Chunk:
    """Returns the chunk as arrays on the host, if the model can take it."""
    _refuse_tracers(chunk)
    return model.checked(chunk)


def _check_flags(learn: np.ndarray | None, count: int) -> np.ndarray:
    """Returns `learn` as one boolean for each of `count` samples. By default all are True."""
    if learn is None:
        return np.ones(count, bool)
    learn = np.asarray(learn)
    if learn.shape != (count,):
        raise errors.InputError(f"learn needs {count} flags, not {learn.shape}.")
    if count and learn.dtype != bool:
        raise errors.InputError(
            f"learn needs True or False for each sample, not {learn.dtype}. Sample weights go "
            "in the chunk, as its third array."
        )
    return learn.astype(bool, copy=False)


def _refuse_tracers(tree: PyTree) -> None:
    if pytrees.is_traced(tree):
        raise errors.InputError(driver.NOT_TRACEABLE)


def _warn_if_not_finite(
    chunk: chunks.Chunk, outputs: step.Outputs, learn: np.ndarray | None = None
) -> None:
    """Warns if the first learnt sample whose loss is not finite has inf or NaN in its data.

    It is no error, since a NaN may be meant for `apply_if_finite`, or for a loss function.
    """
    is_harmless = np.isfinite(outputs.losses)
    if learn is not None:
        is_harmless |= ~learn
    if is_harmless.all():
        return
    row = int(is_harmless.argmin())
    features, labels, _ = chunks.parts(chunk)
    for kind, part in (("feature", features), ("label", labels)):
        leaves = jax.tree.leaves(pytrees.take(part, slice(row, row + 1)))
        if not all(np.isfinite(chunks.dense(leaf)).all() for leaf in leaves):
            message = (
                f"Row {row:,} of the chunk has a {kind} that is inf or NaN, as its loss now is. "
                "Weights that learn it stay so. Skip such rows: drop them, give them False in "
                "Learner.update's learn=, or wrap the optimizer in optax.apply_if_finite."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
