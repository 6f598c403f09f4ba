"""A run in progress, fed chunk by chunk, and `run`, which feeds it a whole stream."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

from rolling_regret import chunks, errors
from rolling_regret.domains import PyTree
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import dense, kernels, sparse
from rolling_regret.scan.state import RunState

# Up to this width, updating every weight costs less than finding the few that change.
_WIDEST_ALWAYS_DENSE = 1024
_MOST_COUNT = np.iinfo(np.int32).max


class Scored(NamedTuple):
    """Each sample's loss and prediction, from before it was learnt. A loss function has None."""

    losses: np.ndarray
    predictions: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class RunResult:
    """What `run` returns.

    Attributes:
        losses: Each sample's loss, from before it was learnt.
        predictions: Each sample's predicted class or number. None for a loss function.
        params: The final weights.
        state: Continues the run when passed as `state=`.
    """

    losses: np.ndarray
    predictions: np.ndarray | None
    params: PyTree
    state: RunState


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

    _stacked = False
    _carry: PyTree

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        model: models.Model | models.LossFunction,
        *,
        params: PyTree | None = None,
        state: RunState | None = None,
        seed: int = 0,
    ) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise errors.InputError(
                f"optimizer must be an optax transformation, like ogd(0.1), not {optimizer!r}."
            )
        if state is not None and params is not None:
            raise errors.InputError("Pass params= to start a run or state= to go on, not both.")
        self._model = models.as_model(model)
        self._setup = (optimizers.recipe_of(optimizer), self._model)
        is_linear = isinstance(self._model, linear.Linear)
        self._fuse = is_linear and getattr(optimizer, "elementwise", False)
        self._can_skip = skips_idle_steps(optimizer, self._model)
        state = state or initial_state(optimizer, self._model, params, seed)
        if state.idle is not None and not self._can_skip:
            raise errors.InputError(
                "This state has steps pending from sparse chunks, which only the optimizer and "
                "model that made it can take. To change either, start from params=result.params."
            )
        self._restore(state)

    def update(self, chunk: Any, *, learn: np.ndarray | None = None) -> Scored:
        """Scores each sample of `(features, labels)` and then learns from it.

        Args:
            chunk: The next samples.
            learn: A flag per sample. Those that are False are scored only.
        """
        features, labels = chunk = self._model.checked(chunk)
        learn = np.ones(len(labels), bool) if learn is None else np.asarray(learn, bool)
        if learn.shape != labels.shape[:1]:
            raise errors.InputError(f"learn needs {len(labels)} flags, not {learn.shape}.")
        if not len(labels):
            return Scored(np.zeros(0, np.float32), None)
        if self._can_skip and scipy.sparse.issparse(features):
            return joined(self._update_sparse(chunk, learn))
        if self._table is not None:
            self._restore(self._caught_up(self.state))
        blocks = dense.blocks(chunk, learn, self._position)
        self._carry, scored = self._scan(dense.scan, self._carry, blocks)
        self._position += int(learn.sum())
        return scored

    @property
    def params(self) -> PyTree:
        """A copy of the current weights."""
        return self._caught_up(self.state).params

    @property
    def state(self) -> RunState:
        """A copy of the run's state."""
        params, opt_state, key = self._carry
        if self._table is None:
            return RunState(_copy(params), _copy(opt_state), np.array(key), self._position)
        learner, updated_at = self._lifted(sparse.unpack)(self._table[0], (params, opt_state))
        steps = self._position - self._packed_at
        params, opt_state = jax.tree.map(
            lambda leaf: _advanced(leaf, steps) if leaf.dtype == jnp.int32 else leaf, learner
        )
        idle = self._clock - np.asarray(updated_at)
        return RunState(params, opt_state, np.array(key), self._position, idle)

    @property
    def _clock(self) -> int:
        return self._position - self._packed_at + self._packed_at % sparse.CLOCK_PERIOD

    def _restore(self, state: RunState) -> None:
        self._position = self._packed_at = int(state.position)
        self._carry = self._placed((state.params, state.opt_state, state.key))
        self._table: tuple[jax.Array, jax.Array] | None = None
        if state.idle is not None:
            self._pack(state.idle)

    def _pack(self, idle: np.ndarray) -> None:
        """Moves the weights into the sparse table. The carry keeps the scalars and the layout."""
        params, opt_state, key = self._carry
        self._packed_at = self._position
        table = self._lifted(sparse.pack)((params, opt_state), self._clock - idle)
        self._table = (table, jnp.zeros_like(params[..., 0]))
        rank = params.ndim
        self._carry = jax.tree.map(
            lambda leaf: leaf[..., :0] if leaf.ndim == rank else leaf, (params, opt_state, key)
        )

    def _caught_up(self, state: RunState) -> RunState:
        if state.idle is None:
            return state
        params, opt_state = self._lifted(sparse.catch_up)(self._setup[0], state[:2], state.idle)
        return RunState(params, opt_state, state.key, state.position)

    def _update_sparse(self, chunk: chunks.Chunk, learn: np.ndarray) -> Iterable[Scored]:
        features, labels = chunk
        if self._table is None:
            self._pack(np.zeros(self._carry[0][..., 0, :].shape, np.float32))
        learnt = np.cumsum(learn)
        end = int(np.searchsorted(learnt, sparse.CLOCK_PERIOD - self._clock)) + 1
        now = chunk if end >= len(labels) else (features[:end], labels[:end])
        blocks = sparse.blocks(now, learn[:end], self._clock)
        self._table, scored = self._scan(sparse.scan, self._table, blocks)
        self._position += int(learnt[:end][-1])
        if self._clock == sparse.CLOCK_PERIOD:
            self._restore(self._caught_up(self.state))
        yield scored
        if end < len(labels):
            yield from self._update_sparse((features[end:], labels[end:]), learn[end:])

    def _scan(
        self, scan: Callable[..., Any], carry: PyTree, blocks: Iterable[tuple[Any, Any]]
    ) -> tuple[PyTree, Scored]:
        kernel = kernels.compiled(scan, stacked=self._stacked, fuse=self._fuse)
        done, pending = [], []
        for block, kept in blocks:
            carry, outputs = kernel(*self._setup, carry, block)
            pending.append((outputs, kept))
            if len(pending) > 2:  # The host prepares blocks ahead of the device, but not far.
                done.append(_fetched(*pending.pop(0)))
        return carry, joined(done + [_fetched(*item) for item in pending])

    def _placed(self, tree: PyTree) -> PyTree:
        """A copy on the device, which the kernels may overwrite."""
        return _copy(tree)

    def _lifted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _jitted(function, self._stacked)


def run(
    optimizer: optax.GradientTransformation,
    model: models.Model | models.LossFunction,
    data: chunks.Data,
    *,
    params: PyTree | None = None,
    state: RunState | None = None,
    seed: int = 0,
) -> RunResult:
    """Streams data through an optimizer: each sample is scored, and then learnt from.

    Args:
        optimizer: Any optax transformation. It is also passed `value`, `grad` and `value_fn`.
        model: A `Linear`, a `Network`, or a function `loss(params, features, label)` of one sample.
        data: `(features, labels)`, or an iterable of such chunks. Features are a NumPy or JAX array
            or a SciPy sparse matrix. How the stream is cut into chunks does not affect the result.
        params: The initial weights. A loss function needs them; a model has its own.
        state: An earlier result's state, to continue that run.
        seed: Seeds a `Network`'s initial weights and draws.

    >>> data = np.ones((3, 1)), np.full(3, 4.0)
    >>> rr.run(rr.ogd(0.5), rr.Linear("squared", num_features=1), data).losses.tolist()
    [8.0, 2.0, 0.5]
    """
    learner = Learner(optimizer, model, params=params, state=state, seed=seed)
    scored = joined(learner.update(chunk) for chunk in chunks.iterate(data))
    state = learner.state
    return RunResult(*scored, params=learner._caught_up(state).params, state=state)


def initial_state(
    optimizer: optax.GradientTransformation, model: models.Model, params: PyTree | None, seed: int
) -> RunState:
    """The state before the first sample."""
    errors.check_count("seed", seed, least=0)
    init_key, draw_key = jax.random.split(jax.random.key(seed))
    params = model.init(init_key) if params is None else _copy(params)
    return RunState(params, optimizer.init(params), np.array(jax.random.key_data(draw_key)), 0)


def skips_idle_steps(optimizer: optax.GradientTransformation, model: models.Model) -> bool:
    """Whether sparse chunks take the sparse scan."""
    return (
        getattr(optimizer, "skip", None) is not None
        and isinstance(model, linear.Linear)
        and not model.penalised
        and model.num_features > _WIDEST_ALWAYS_DENSE
    )


def joined(parts: Iterable[Scored]) -> Scored:
    """Consecutive scores as one."""
    filled = [part for part in parts if part.losses.size]
    if not filled:
        return Scored(np.zeros(0, np.float32), None)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=-1), *filled)


def _fetched(outputs: tuple[jax.Array, jax.Array | None], kept: Any) -> Scored:
    return Scored(*jax.tree.map(lambda values: np.asarray(values)[..., kept], outputs))


def _copy(tree: PyTree) -> PyTree:
    """Also makes weak types strong, which the first step would do at the price of a recompile."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), tree)


def _advanced(counter: jax.Array, steps: int) -> jax.Array:
    return jnp.asarray(np.minimum(np.asarray(counter, np.int64) + steps, _MOST_COUNT), jnp.int32)


@functools.cache
def _jitted(function: Callable[..., Any], stacked: bool) -> Callable[..., Any]:
    return jax.jit(jax.vmap(function) if stacked else function)
