"""A learner that takes one sample per call, where the cost of the call itself is what counts.

Each argument of a compiled function costs about a microsecond, so the state's leaves are packed
into one array per type, and a sample into one.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import fusion, hardware, placement, pytrees
from rolling_regret._core.chunks import Row
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import fixed_share
from rolling_regret.scan import driver, step
from rolling_regret.scan.engines import dense, sparse
from rolling_regret.scan.state import RunState, flush

_LEAST_ENTRIES = 16


_NO_ROW = Row(np.zeros(0, int), np.zeros(0))


class _Layout(NamedTuple):
    """A pytree's structure, and its leaves' shapes and types."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @staticmethod
    def of(tree: PyTree) -> "_Layout":
        leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: tree))
        return _Layout(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @property
    def _types(self) -> list[Any]:
        return list(dict.fromkeys(leaf.dtype for leaf in self.leaves if leaf.size))

    def packed(self, tree: PyTree) -> tuple[jax.Array, ...]:
        pairs = list(zip(jax.tree.leaves(tree), self.leaves, strict=True))
        return tuple(
            jnp.concatenate(
                [jnp.ravel(x) for x, like in pairs if like.dtype == kind and like.size], dtype=kind
            )
            for kind in self._types
        )

    def unpacked(self, arrays: tuple[jax.Array, ...]) -> PyTree:
        rest, leaves = dict(zip(self._types, arrays, strict=True)), []
        for like in self.leaves:
            whole = rest[like.dtype] if like.size else np.zeros(0, like.dtype)
            leaves.append(whole[: like.size].reshape(like.shape))
            rest |= {like.dtype: whole[like.size :]} if like.size else {}
        return jax.tree.unflatten(self.structure, leaves)


class Stepper(abc.ABC):
    """Holds one run's state on the device."""

    def __init__(self, setup: driver.Setup, state: RunState, label_shape: tuple[int, ...]) -> None:
        self._setup, self._label_shape = setup, label_shape
        self._label_size = math.prod(label_shape)
        self._dtype = np.dtype(jax.tree.leaves(state.params)[0].dtype)
        self._key, self._position = np.array(state.key), int(state.position)

    @abc.abstractmethod
    def scores(self, row: Row) -> np.ndarray:
        """Of the current weights."""

    @abc.abstractmethod
    def learn(self, row: Row, label: Any, weight: float) -> bool:
        """Takes one step, unless the state would not stay finite.

        A shallow copy is then unharmed.
        """

    @property
    @abc.abstractmethod
    def state(self) -> RunState:
        """A copy of the state."""

    def _kernel(self, make: Callable[..., Any], layout: _Layout) -> Callable[..., Any]:
        place, device = self._setup.place, self._setup.device
        with placement.on(place):
            return placement.bound(place, make(layout, self._label_shape, device))

    def _numbers(self, values: np.ndarray, length: int, label: Any, weight: float) -> np.ndarray:
        """The values, padded to `length`; then the label; and last the weight."""
        numbers = np.zeros(length + self._label_size + 1, self._dtype)
        numbers[: len(values)], numbers[length:-1], numbers[-1] = values, label, weight
        return numbers


def stepper(
    setup: driver.Setup, state: RunState, label_shape: tuple[int, ...], sparse_rows: bool
) -> Stepper:
    """The quickest for the setup."""
    if setup.batch_size > 1:
        return _Batches(setup, state, label_shape)
    gathers = sparse_rows and not isinstance(setup.for_sparse_rows, dense.Dense)
    return (_Sparse if gathers else _Dense)(setup, state, label_shape)


class _Dense(Stepper):
    def __init__(self, setup: driver.Setup, state: RunState, label_shape: tuple[int, ...]) -> None:
        super().__init__(setup, state, label_shape)
        state = flush(state, setup.recipe)
        halves = np.array(divmod(self._position, 2**32)[::-1], np.uint32)
        drawing = (state.key, halves) if setup.model.is_random else None
        whole = (state.params, state.opt_state, drawing, setup.recipe, setup.model)
        self._layout, self._width = _Layout.of(whole), setup.model.num_features  # type: ignore[attr-defined]
        self._arrays = _packed(self._layout, whole)
        self._first = np.asarray(self._arrays[0])
        self._step = self._kernel(_dense_step, self._layout)
        self._shape = getattr(state.params, "shape", None)
        self._weights = slice(math.prod(self._shape or ()))  # A linear model's come first.

    def scores(self, row: Row) -> np.ndarray:
        if self._shape is None:
            params = self._layout.unpacked(jax.device_get(self._arrays))[0]
            return models.exported_scores(*self._setup.model.export(params), row.dense(self._width))
        weights = self._first[self._weights].reshape(self._shape)
        return (weights if row.columns is None else weights[:, row.columns]).dot(row.values)

    def learn(self, row: Row, label: Any, weight: float) -> bool:
        numbers = self._numbers(row.dense(self._width), self._width, label, weight)
        arrays = self._step(self._arrays, numbers)
        if math.isnan((first := np.asarray(arrays[0]))[0]):
            return False
        self._arrays, self._first, self._position = arrays, first, self._position + 1
        return True

    @property
    def state(self) -> RunState:
        params, opt_state, *_ = _unpacked(self._layout, self._arrays)
        return RunState(params, opt_state, self._key, self._position)


class _Batches(Stepper):
    """Most samples only wait for their batch, so the ordinary scan will do."""

    def __init__(self, setup: driver.Setup, state: RunState, label_shape: tuple[int, ...]) -> None:
        super().__init__(setup, state, label_shape)
        self._progress, self._width = driver.start(setup, state), setup.model.num_features  # type: ignore[attr-defined]

    def scores(self, row: Row) -> np.ndarray:
        weights = self._setup.model.export(self._progress.carry.params)
        return models.exported_scores(*weights, row.dense(self._width))

    def learn(self, row: Row, label: Any, weight: float) -> bool:
        chunk = self._setup.model.checked((row.dense(self._width)[None], [label], [weight]))
        begun = driver.start(self._setup, self.state)
        after, _ = driver.advance(self._setup, begun, chunk, np.ones(1, bool))
        if learnt := is_finite(after.carry):
            self._progress = after
        return learnt

    @property
    def state(self) -> RunState:
        return driver.state_of(self._setup, self._progress)


class _Sparse(Stepper):
    """Even scores need the device here, so a step waits to share the next row's call.

    By then it is too late to refuse it: the engine passes over one that would overflow.
    """

    _ENGINE = sparse.Gathering()
    _table: jax.Array
    _arrays: tuple[jax.Array, ...]
    _step: Callable[..., PyTree]

    def __init__(self, setup: driver.Setup, state: RunState, label_shape: tuple[int, ...]) -> None:
        super().__init__(setup, state, label_shape)
        self._width, self._integers = state.params.shape[-1], f"i{self._dtype.itemsize}"
        self._pending: tuple[Row, Any, float] | None = None
        self._pack(flush(state, setup.recipe))

    def scores(self, row: Row) -> np.ndarray:
        return np.asarray(self._stepped(row))[:, : len(row.values)] @ row.values

    def learn(self, row: Row, label: Any, weight: float) -> bool:
        if self._position - self._packed_at >= self._ENGINE.period:
            self._pack(flush(self.state, self._setup.recipe))
        if self._pending:
            self._stepped(_NO_ROW)
        self._pending, self._position = (row, label, weight), self._position + 1
        return True

    @property
    def state(self) -> RunState:
        if self._pending:
            self._stepped(_NO_ROW)
        carry = _unpacked(self._layout, self._arrays)[0]._replace(table=self._table)
        return self._ENGINE.unpack(carry)._replace(key=self._key, position=self._position)

    def _pack(self, state: RunState) -> None:
        setup, bare = self._setup, state._replace(key=None, position=None, recipe=None)
        carry = self._ENGINE.pack(setup.recipe, bare)
        whole = (carry._replace(table=None), setup.recipe, setup.model)
        self._layout, self._packed_at = _Layout.of(whole), self._position
        self._table, self._arrays = carry.table, _packed(self._layout, whole)
        self._step = self._kernel(_sparse_step, self._layout)

    def _stepped(self, following: Row) -> jax.Array:
        """Takes any pending step, and gives the weights of the following row's columns."""
        (row, label, weight), length = self._pending or (_NO_ROW, 0, -1), _LEAST_ENTRIES
        while length < max(len(row.values), len(following.values)):  # Each is compiled anew.
            length *= 4
        # All goes as integers, since a column's bits would be a denormal float, and be flushed.
        numbers = self._numbers(row.values, 3 * length, label, weight).view(self._integers)
        columns: Any = numbers[length : 3 * length]
        columns[:] = self._width  # Padding points at the table's spare row.
        columns[: len(row.values)] = row.columns
        columns[length : length + len(following.values)] = following.columns
        self._table, self._arrays, weights = self._step(self._table, self._arrays, numbers)
        self._pending = None
        return weights


def is_finite(state: RunState) -> bool:
    return bool(_all_finite(state[:2]))


@jax.jit
def _all_finite(learner: PyTree) -> jax.Array:
    """A mixture starts a broken expert again by itself, so only its own weights count."""
    leaves = jax.tree.leaves(learner, is_leaf=lambda x: isinstance(x, fixed_share.FixedShareState))
    floats = [x for x in leaves if jnp.issubdtype(getattr(x, "dtype", int), jnp.floating)]
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in floats]))


_packed = jax.jit(_Layout.packed, static_argnums=0)
_unpacked = jax.jit(_Layout.unpacked, static_argnums=0)


def _split(
    numbers: jax.Array, label_shape: tuple[int, ...], model: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    end = len(numbers) - math.prod(label_shape) - 1
    label = numbers[end:-1].reshape(label_shape)
    return (
        numbers[:end],
        label.astype(int) if getattr(model, "classifies", False) else label,
        numbers[-1],
    )


def _compiled(
    device: hardware.Hardware, function: Callable[..., PyTree], **how: Any
) -> Callable[..., PyTree]:
    options = hardware.fusing_options() if device.fuses() else None
    whole = fusion.as_one_kernel(function) if options else function
    return jax.jit(whole, compiler_options=options, **how)


@functools.cache
def _dense_step(
    layout: _Layout, label_shape: tuple[int, ...], device: hardware.Hardware
) -> Callable[..., PyTree]:
    def learn(arrays: tuple[jax.Array, ...], numbers: jax.Array) -> tuple[jax.Array, ...]:
        params, opt_state, drawing, recipe, model = layout.unpacked(arrays)
        (features, label, weight), noise = _split(numbers, label_shape, model), None
        if drawing:
            key, (low, high) = drawing
            noise = pytrees.take(step.draws(model, key, low[None], high[None]), 0)
            drawing = key, jnp.stack([low + 1, high + (low + 1 == 0)])
        sample = models.Sample(features, label, noise, weight)
        learner, _ = step.learn(recipe.build(), model, (params, opt_state), sample)
        first, *rest = layout.packed((*learner, drawing, recipe, model))
        return jnp.where(_all_finite(learner), first, jnp.nan), *rest

    return _compiled(device, learn)


@functools.cache
def _sparse_step(
    layout: _Layout, label_shape: tuple[int, ...], device: hardware.Hardware
) -> Callable[..., PyTree]:
    """It overwrites the table. A negative weight says that there is nothing to learn."""

    def learn(table: jax.Array, arrays: tuple[jax.Array, ...], numbers: jax.Array) -> PyTree:
        carry, recipe, model = layout.unpacked(arrays)
        entries, label, weight = _split(numbers.view(table.dtype), label_shape, model)
        values = entries[: len(entries) // 3]
        _, columns, following = jnp.split(numbers[: len(entries)], 3)
        row = sparse.PaddedRows(
            columns, values, label, weight, jnp.where(weight < 0, dense.PAD, dense.LEARN)
        )
        loop, block = dense.Loop(jax.lax.scan, device.sequential), pytrees.take(row, None)
        carry = carry._replace(table=table)
        carry, _ = sparse.Gathering().scan(recipe, model, carry, block, loop)
        weights = sparse.gathered(recipe.build(), carry, following)[1][0]
        return carry.table, layout.packed((carry._replace(table=None), recipe, model)), weights

    return _compiled(device, learn, donate_argnums=0)
