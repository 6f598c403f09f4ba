"""A run in progress, fed chunk by chunk, which picks the scan that suits each chunk."""

import functools
import warnings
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
from rolling_regret.scan import coasting, dense, kernels, sparse
from rolling_regret.scan.state import RunState

# Up to this width, updating every weight costs less than finding the few that change.
_WIDEST_ALWAYS_DENSE = 1024
_LEAST_WEIGHTS_TO_COAST = 1024
_MOST_COUNT = np.iinfo(np.int32).max


class Scored(NamedTuple):
    """Each sample's loss and prediction, from before it was learnt. A loss function has None."""

    losses: np.ndarray
    predictions: np.ndarray | None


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
        self._setup = self._setup_of(optimizer)
        is_linear = isinstance(self._model, linear.Linear)
        self._fuse = is_linear and getattr(optimizer, "elementwise", False)
        if state is None:
            state = initial_state(optimizer, self._model, params, seed)
        elif not self._stacked:
            _check_state(optimizer, state)
        self._can_skip, can_coast = _shortcuts(optimizer, self._model, state.params)
        self._can_coast = can_coast and kernels.branches(self._stacked)
        same_rule = state.recipe is None or _same(state.recipe, self._setup[0])
        if not (same_rule and (self._can_skip or self._can_coast)):
            state = self._caught_up(state)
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
            scored = joined(self._update_sparse(chunk, learn))
        else:
            scored = self._update_dense(chunk, learn)
        _warn_if_spoilt(features, scored.losses)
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
            state = RunState(_copy(params), _copy(opt_state), np.array(key), self._position)
            return (
                state._replace(idle=self._all_idle(), recipe=self._setup[0])
                if self._idle
                else state
            )
        learner, updated_at = self._lifted(sparse.unpack)(self._table[0], (params, opt_state))
        steps = self._position - self._packed_at
        params, opt_state = jax.tree.map(
            lambda leaf: _advanced(leaf, steps) if leaf.dtype == jnp.int32 else leaf, learner
        )
        idle = self._clock - np.asarray(updated_at)
        return RunState(params, opt_state, np.array(key), self._position, idle, self._setup[0])

    @property
    def _clock(self) -> int:
        return self._position - self._packed_at + self._packed_at % sparse.CLOCK_PERIOD

    def _restore(self, state: RunState) -> None:
        self._position = self._packed_at = int(state.position)
        self._carry = self._placed((state.params, state.opt_state, state.key))
        self._table: tuple[jax.Array, jax.Array] | None = None
        self._idle = 0  # Without a table, the steps that every weight has yet to take.
        if state.idle is not None and self._can_coast and np.ptp(state.idle) == 0:
            self._idle = int(state.idle[0])
        elif state.idle is not None:
            self._pack(state.idle)

    def _all_idle(self) -> np.ndarray:
        *runs, _, width = self._carry[0].shape
        return np.full((*runs, width), self._idle, self._carry[0].dtype)

    def _pack(self, idle: np.ndarray) -> None:
        """Moves the weights into the sparse table. The carry keeps the scalars and the layout."""
        params, opt_state, key = self._carry
        self._packed_at, self._idle = self._position, 0
        table = self._lifted(sparse.pack)((params, opt_state), self._clock - idle)
        self._table = (table, jnp.zeros_like(params[..., 0]))
        rank = params.ndim
        self._carry = jax.tree.map(
            lambda leaf: leaf[..., :0] if leaf.ndim == rank else leaf, (params, opt_state, key)
        )

    def _caught_up(self, state: RunState) -> RunState:
        if state.idle is None:
            return state
        recipe = state.recipe or self._setup[0]
        params, opt_state = self._lifted(sparse.catch_up)(recipe, state[:2], state.idle)
        return RunState(params, opt_state, state.key, state.position)

    def _update_dense(self, chunk: chunks.Chunk, learn: np.ndarray) -> Scored:
        if self._table is not None:
            self._restore(self._caught_up(self.state))
        blocks = dense.blocks(chunk, learn, self._position)
        if self._can_coast:
            params, opt_state, key = self._carry
            carry = (params, opt_state, jnp.asarray(self._idle, params.dtype))
            (params, opt_state, idle), scored = self._scan(coasting.scan, carry, blocks)
            self._carry, self._idle = (params, opt_state, key), int(idle)
        else:
            self._carry, scored = self._scan(dense.scan, self._carry, blocks)
        self._position += int(learn.sum())
        return scored

    def _update_sparse(self, chunk: chunks.Chunk, learn: np.ndarray) -> Iterable[Scored]:
        features, labels = chunk
        if self._table is None:
            self._pack(self._all_idle())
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

    def _setup_of(self, optimizer: optax.GradientTransformation) -> tuple[Any, Any]:
        """The recipe and the model, as the kernels take them."""
        return optimizers.recipe_of(optimizer), self._model

    def _placed(self, tree: PyTree) -> PyTree:
        """A copy on the device, which the kernels may overwrite."""
        return _copy(tree)

    def _lifted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _jitted(function, self._stacked)


def initial_state(
    optimizer: optax.GradientTransformation, model: models.Model, params: PyTree | None, seed: int
) -> RunState:
    """The state before the first sample."""
    errors.check_count("seed", seed, least=0)
    init_key, draw_key = jax.random.split(jax.random.key(seed))
    params = model.init(init_key) if params is None else _copy(jax.tree.map(_floating, params))
    return RunState(params, optimizer.init(params), np.array(jax.random.key_data(draw_key)), 0)


def _shortcuts(optimizer: Any, model: models.Model, params: PyTree) -> tuple[bool, bool]:
    """Whether sparse chunks can take the sparse scan, and dense ones the coasting scan."""
    if not isinstance(model, linear.Linear) or model.penalised:
        return False, False
    if jnp.result_type(params).itemsize < 4:  # Idle steps are counted in the weights' type.
        return False, False
    wide = model.num_features > _WIDEST_ALWAYS_DENSE
    worth_coasting = model.loss == "hinge" and np.size(params) >= _LEAST_WEIGHTS_TO_COAST
    return (
        wide and getattr(optimizer, "skip", None) is not None,
        worth_coasting and getattr(optimizer, "coast", None) is not None,
    )


def joined(parts: Iterable[Scored]) -> Scored:
    """Consecutive scores as one."""
    filled = [part for part in parts if part.losses.size]
    if not filled:
        return Scored(np.zeros(0, np.float32), None)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=-1), *filled)


def _check_state(optimizer: optax.GradientTransformation, state: RunState) -> None:
    if not isinstance(state, RunState):
        raise errors.InputError(f"state must be an earlier result's state, not {type(state)}.")
    expected: Any = jax.tree.structure(jax.eval_shape(optimizer.init, state.params))
    if expected != jax.tree.structure(state.opt_state):
        raise errors.InputError(
            "This state is that of another kind of optimizer. To go on from its weights, pass "
            "params=result.params instead."
        )


def _warn_if_spoilt(features: chunks.Rows, losses: np.ndarray) -> None:
    """Only a warning: a NaN may be meant for `apply_if_finite`, or for a loss function."""
    if (finite := np.isfinite(np.atleast_2d(losses)).all(axis=0)).all():
        return
    row = int(finite.argmin())
    if not np.isfinite(chunks.dense(features[row : row + 1])).all():
        message = f"Row {row:,} of the chunk has a feature that is inf or NaN, as its loss now is."
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _same(first: PyTree, second: PyTree) -> bool:
    return jax.tree.flatten(first) == jax.tree.flatten(second)


def _floating(leaf: Any) -> Any:
    """Whole numbers as floats, since every update would be rounded away."""
    return leaf if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) else jnp.asarray(leaf, float)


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
