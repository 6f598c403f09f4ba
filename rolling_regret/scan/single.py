"""A learner that takes one sample per call, where the cost of the call itself is what counts.

Each argument of a compiled function costs about a microsecond, so the state's leaves are packed
into one array per type, and a sample into one.
"""

import abc
import copy
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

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

Kernel: TypeAlias = Callable[..., PyTree]

_MIN_ENTRIES = 16
_NO_ROW = Row(np.zeros(0, int), np.zeros(0))


class _Layout(NamedTuple):
    """A pytree's structure, and its leaves' shapes and types."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @staticmethod
    def of(tree: PyTree) -> "_Layout":
        """Reads a pytree's layout."""
        leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: tree))
        return _Layout(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @property
    def _dtypes(self) -> list[np.dtype]:
        return list(dict.fromkeys(leaf.dtype for leaf in self.leaves if leaf.size))

    def pack(self, tree: PyTree) -> tuple[jax.Array, ...]:
        """Joins the leaves into one flat array for each type."""
        by_type: dict[np.dtype, list[jax.Array]] = {dtype: [] for dtype in self._dtypes}
        for leaf, like in zip(jax.tree.leaves(tree), self.leaves, strict=True):
            if like.size:
                by_type[like.dtype].append(jnp.ravel(leaf))
        return tuple(jnp.concatenate(leaves, dtype=dtype) for dtype, leaves in by_type.items())

    def unpack(self, arrays: tuple[jax.Array, ...]) -> PyTree:
        """Inverts `pack`."""
        rest = dict(zip(self._dtypes, arrays, strict=True))
        leaves: list[jax.Array | np.ndarray] = []
        for like in self.leaves:
            if like.size:
                leaves.append(rest[like.dtype][: like.size].reshape(like.shape))
                rest[like.dtype] = rest[like.dtype][like.size :]
            else:
                leaves.append(np.zeros(like.shape, like.dtype))
        return jax.tree.unflatten(self.structure, leaves)


class Stepper(abc.ABC):
    """Holds one run's state on the device."""

    def __init__(
        self, setup: driver.ScanSetup, state: RunState, label_shape: tuple[int, ...]
    ) -> None:
        self._setup = setup
        self._label_shape = label_shape
        self._width: int = setup.model.num_features  # type: ignore[attr-defined]
        self._label_size = math.prod(label_shape)
        self._dtype = np.dtype(jax.tree.leaves(state.params)[0].dtype)
        self._key = np.array(state.key)
        self._position = int(state.position)

    @abc.abstractmethod
    def scores(self, row: Row) -> np.ndarray:
        """Computes one row's scores under the current weights."""

    @abc.abstractmethod
    def learn(self, row: Row, label: float | np.ndarray, weight: float) -> bool:
        """Takes one step, unless the state would not stay finite.

        A shallow copy is then unharmed.
        """

    @property
    @abc.abstractmethod
    def state(self) -> RunState:
        """A copy of the state."""

    def clone(self) -> Self:
        """Returns a stepper whose steps leave this one as it is."""
        return copy.copy(self)

    def _kernel(self, make: Callable[..., Kernel], layout: _Layout) -> Kernel:
        place = self._setup.place
        with placement.on(place):
            return placement.bind_to_device(
                place, make(layout, self._label_shape, self._setup.device)
            )

    def _numbers(
        self, values: np.ndarray, length: int, label: float | np.ndarray, weight: float
    ) -> np.ndarray:
        """The values, padded to `length`; then the label; and last the weight."""
        numbers = np.zeros(length + self._label_size + 1, self._dtype)
        numbers[: len(values)] = values
        numbers[length:-1] = label
        numbers[-1] = weight
        return numbers


def stepper(
    setup: driver.ScanSetup, state: RunState, label_shape: tuple[int, ...], sparse_rows: bool
) -> Stepper:
    """Makes the stepper that is quickest for the setup."""
    if setup.batch_size > 1:
        return _Batches(setup, state, label_shape)
    if sparse_rows and not isinstance(setup.for_sparse_rows, dense.Dense):
        return _Sparse(setup, state, label_shape)
    return _Dense(setup, state, label_shape)


class _Dense(Stepper):
    """Keeps the weights on the host too, so that a score needs no compiled call."""

    def __init__(
        self, setup: driver.ScanSetup, state: RunState, label_shape: tuple[int, ...]
    ) -> None:
        super().__init__(setup, state, label_shape)
        state = flush(state, setup.recipe)
        halves = np.array(divmod(self._position, 2**32)[::-1], np.uint32)
        drawing = (state.key, halves) if setup.model.is_random else None
        whole = (state.params, state.opt_state, drawing, setup.recipe, setup.model)
        self._layout = _Layout.of(whole)
        self._arrays = _pack_leaves(self._layout, whole)
        self._first = np.asarray(self._arrays[0])
        self._step = self._kernel(_dense_step, self._layout)
        self._shape = getattr(state.params, "shape", None)
        self._weights = slice(math.prod(self._shape or ()))  # A linear model's come first.

    def scores(self, row: Row) -> np.ndarray:
        if self._shape is None:
            params = self._layout.unpack(jax.device_get(self._arrays))[0]
            return models.exported_scores(*self._setup.model.export(params), row.dense(self._width))
        weights = self._first[self._weights].reshape(self._shape)
        return (weights if row.columns is None else weights[:, row.columns]).dot(row.values)

    def learn(self, row: Row, label: float | np.ndarray, weight: float) -> bool:
        numbers = self._numbers(row.dense(self._width), self._width, label, weight)
        arrays = self._step(self._arrays, numbers)
        first = np.asarray(arrays[0])
        if math.isnan(first[0]):
            return False
        self._arrays = arrays
        self._first = first
        self._position += 1
        return True

    @property
    def state(self) -> RunState:
        params, opt_state, *_ = _unpack_leaves(self._layout, self._arrays)
        return RunState(params, opt_state, self._key, self._position)


class _Batches(Stepper):
    """Most samples only wait for their batch, so the ordinary scan will do."""

    def __init__(
        self, setup: driver.ScanSetup, state: RunState, label_shape: tuple[int, ...]
    ) -> None:
        super().__init__(setup, state, label_shape)
        self._progress = driver.start(setup, state)

    def scores(self, row: Row) -> np.ndarray:
        weights = self._setup.model.export(self._progress.carry.params)
        return models.exported_scores(*weights, row.dense(self._width))

    def learn(self, row: Row, label: float | np.ndarray, weight: float) -> bool:
        chunk = self._setup.model.checked((row.dense(self._width)[None], [label], [weight]))
        begun = driver.start(self._setup, self.state)
        after, _ = driver.advance(self._setup, begun, chunk, np.ones(1, bool))
        if not is_finite(after.carry):
            return False
        self._progress = after
        return True

    @property
    def state(self) -> RunState:
        return driver.get_state(self._setup, self._progress)


class _Sparse(Stepper):
    """Even scores need the device here, so a step waits to share the next row's call.

    By then it is too late to refuse it: the engine passes over one that would overflow.
    """

    _ENGINE = sparse.Gathering()
    _table: jax.Array
    _arrays: tuple[jax.Array, ...]
    _step: Callable[..., PyTree]

    def __init__(
        self, setup: driver.ScanSetup, state: RunState, label_shape: tuple[int, ...]
    ) -> None:
        super().__init__(setup, state, label_shape)
        self._integers = f"i{self._dtype.itemsize}"
        self._pending: tuple[Row, float | np.ndarray, float] | None = None
        self._pack(flush(state, setup.recipe))

    def scores(self, row: Row) -> np.ndarray:
        return np.asarray(self._take_step(row))[:, : len(row.values)] @ row.values

    def learn(self, row: Row, label: float | np.ndarray, weight: float) -> bool:
        if self._position - self._packed_at >= self._ENGINE.period:
            self._pack(flush(self.state, self._setup.recipe))
        if self._pending:
            self._take_step(_NO_ROW)
        self._pending = row, label, weight
        self._position += 1
        return True

    def clone(self) -> Self:
        other = copy.copy(self)
        other._table = jnp.copy(self._table)  # A step overwrites it.
        return other

    @property
    def state(self) -> RunState:
        if self._pending:
            self._take_step(_NO_ROW)
        carry = _unpack_leaves(self._layout, self._arrays)[0]._replace(table=self._table)
        return self._ENGINE.unpack(carry)._replace(key=self._key, position=self._position)

    def _pack(self, state: RunState) -> None:
        setup = self._setup
        bare = state._replace(key=None, position=None, recipe=None)
        carry = self._ENGINE.pack(setup.recipe, bare)
        whole = (carry._replace(table=None), setup.recipe, setup.model)
        self._layout = _Layout.of(whole)
        self._packed_at = self._position
        self._table = carry.table
        self._arrays = _pack_leaves(self._layout, whole)
        self._step = self._kernel(_sparse_step, self._layout)

    def _take_step(self, following: Row) -> jax.Array:
        """Takes any pending step, and gives the weights of the following row's columns."""
        row, label, weight = self._pending or (_NO_ROW, 0, -1)
        length = _MIN_ENTRIES
        while length < max(len(row.values), len(following.values)):  # Each is compiled anew.
            length *= 4
        # All goes as integers, since a column's bits would be a denormal float, and be flushed.
        numbers = self._numbers(row.values, 3 * length, label, weight).view(self._integers)
        columns = numbers[length : 3 * length]
        columns[:] = self._width  # Padding points at the table's spare row.
        columns[: len(row.values)] = row.columns
        columns[length : length + len(following.values)] = following.columns
        self._table, self._arrays, weights = self._step(self._table, self._arrays, numbers)
        self._pending = None
        return weights


def is_finite(state: RunState) -> bool:
    """Whether the weights and the optimizer's state are finite."""
    return bool(_all_finite((state.params, state.opt_state)))


@jax.jit
def _all_finite(learner: PyTree) -> jax.Array:
    """A mixture starts a broken expert again by itself, so only its own weights count."""
    leaves = jax.tree.leaves(learner, is_leaf=lambda x: isinstance(x, fixed_share.FixedShareState))
    floats = [x for x in leaves if jnp.issubdtype(getattr(x, "dtype", int), jnp.floating)]
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in floats]))


_pack_leaves = jax.jit(_Layout.pack, static_argnums=0)
_unpack_leaves = jax.jit(_Layout.unpack, static_argnums=0)


def _split(
    numbers: jax.Array, label_shape: tuple[int, ...], model: models.Model
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits what `Stepper._numbers` joined."""
    end = len(numbers) - math.prod(label_shape) - 1
    label = numbers[end:-1].reshape(label_shape)
    return (
        numbers[:end],
        label.astype(int) if model.classifies else label,
        numbers[-1],
    )


def _compile(
    device: hardware.Hardware, function: Kernel, donate_argnums: tuple[int, ...] = ()
) -> Kernel:
    if not device.fuses():
        return jax.jit(function, donate_argnums=donate_argnums)
    options = hardware.fusing_options()
    whole = fusion.as_one_kernel(function) if options else function
    return jax.jit(whole, compiler_options=options, donate_argnums=donate_argnums)


@functools.cache
def _dense_step(
    layout: _Layout, label_shape: tuple[int, ...], device: hardware.Hardware
) -> Callable[..., PyTree]:
    def learn(arrays: tuple[jax.Array, ...], numbers: jax.Array) -> tuple[jax.Array, ...]:
        params, opt_state, drawing, recipe, model = layout.unpack(arrays)
        features, label, weight = _split(numbers, label_shape, model)
        noise = None
        if drawing:
            key, (low, high) = drawing
            noise = pytrees.take(step.draw_noise(model, key, low[None], high[None]), 0)
            drawing = key, jnp.stack([low + 1, high + (low + 1 == 0)])
        sample = models.Sample(features, label, noise, weight)
        learner, _ = step.learn(recipe.build(), model, (params, opt_state), sample)
        first, *rest = layout.pack((*learner, drawing, recipe, model))
        return jnp.where(_all_finite(learner), first, jnp.nan), *rest

    return _compile(device, learn)


@functools.cache
def _sparse_step(
    layout: _Layout, label_shape: tuple[int, ...], device: hardware.Hardware
) -> Callable[..., PyTree]:
    """Compiles a step that overwrites the table. A negative weight means nothing to learn."""

    def learn(table: jax.Array, arrays: tuple[jax.Array, ...], numbers: jax.Array) -> PyTree:
        carry, recipe, model = layout.unpack(arrays)
        entries, label, weight = _split(numbers.view(table.dtype), label_shape, model)
        values = entries[: len(entries) // 3]
        _, columns, following = jnp.split(numbers[: len(entries)], 3)
        row = sparse.PaddedRows(
            columns, values, label, weight, jnp.where(weight < 0, dense.PAD, dense.LEARN)
        )
        loop = dense.Loop(jax.lax.scan, device.sequential)
        block = pytrees.take(row, None)
        carry = carry._replace(table=table)
        carry, _ = sparse.Gathering().scan(recipe, model, carry, block, loop)
        weights = sparse.gather_features(recipe.build(), carry, following)[1][0]
        return carry.table, layout.pack((carry._replace(table=None), recipe, model)), weights

    return _compile(device, learn, donate_argnums=(0,))
