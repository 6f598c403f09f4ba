"""Every window's optimum, as arrays on the device."""

import warnings
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import domains
from rolling_regret._core import chunks, errors, placement, pytrees, shapes
from rolling_regret._core.pytrees import PyTree
from rolling_regret.data.batch import Batch
from rolling_regret.models import base as models
from rolling_regret.regret import bounds, search, segments, streaming, tightening, windows
from rolling_regret.regret.solvers import arrays, neighbours


class Optima(NamedTuple):
    """`lower <= optimum <= upper` for each window, `(n - window + 1,)`."""

    lower: jax.Array
    upper: jax.Array


def window_optima(
    model: models.Model,
    data: chunks.Data,
    window: int,
    domain: domains.Domain | None = None,
    *,
    rtol: float = 1e-3,
    radius: float = 100.0,
) -> Optima:
    """Certifies bounds on the least total loss that fixed weights get in each window.

    They do not depend on the learner, so `window_sums(losses, window) - optima.lower` is an upper
    bound on every window's regret that can be differentiated in whatever made the losses.

    Data whose values are known is worked on at once, also inside `jax.jit`. Traced data needs
    `jax_enable_x64`, and at most 256 weights. The result cannot be differentiated in the data.

    Args:
        model: The `Linear` model or probabilistic `Network` whose loss this is.
        data: `(features, labels)`, or an iterable of such chunks.
        window: The number of samples in a window.
        domain: The set that the weights range over. The default is `window_regret`'s.
        rtol: Where there is no closed form, the bounds come within this share of the optimum, or
            of a hundredth of the initial weights' loss if that is more. If not, known data gets a
            warning.
        radius: The ball's radius, where neither a domain nor a penalty bounds the weights.

    Returns:
        `lower` and `upper`, each `(n - window + 1,)`. They are float64 under `jax_enable_x64`, and
        otherwise float32, rounded outwards.

    >>> data = np.ones((4, 1)), np.array([4.0, 4.0, 0.0, 0.0])
    >>> rr.window_optima(rr.Linear("squared", 1), data, window=2).upper.round(3).tolist()
    [0.0, 4.0, 0.0]
    """
    options = streaming.Options(
        model, window, domain=domain, rtol=rtol, radius=radius, every_window=True
    )
    if pytrees.is_traced((options.comparator, data)):
        return _trace_optima(options, Batch(*chunks.parts(data)))
    with jax.core.eval_context(), placement.on(streaming.choose_device(options)):
        lower, upper = _search_optima(options, data)
    lower = _round_towards(lower, -np.inf)
    upper = _round_towards(upper, np.inf)
    return Optima(jnp.asarray(lower), jnp.asarray(upper))


def _trace_optima(options: streaming.Options, batch: Batch) -> Optima:
    """Bounds the optima of a traced stream, as one segment.

    A loss that is not convex gets no lower bounds.
    """
    if not jax.enable_x64.value:
        raise errors.InputError(
            "A certificate needs float64. To trace window_optima, turn on jax_enable_x64; or call "
            "it outside jit or vmap, and pass its result in."
        )
    batch = _prepare_traced_rows(options, batch)
    comparator, batch = _forbid_derivative((options.comparator, batch))
    problems = segments.SegmentProblems(comparator, batch, options.window, options.window)
    count = problems.num_windows
    # Half of the budget is the walk's, which may so take a round per window.
    work = search.start(problems, budget=2 * count)
    if comparator.closed_form:
        return Optima(
            jnp.asarray(work.bounds.lower[:count]), jnp.asarray(work.bounds.upper[:count])
        )
    if not (problems.segment.suits_newton and problems.segment.size <= neighbours.MAX_WEIGHTS):
        raise errors.InputError(
            f"With more than {neighbours.MAX_WEIGHTS} weights, or a domain of one's own, the "
            "optima need a search from the host. Call window_optima outside jit."
        )
    work = tightening.tighten(work, _tolerance(work.bounds.upper[:count], options.rtol))
    lower = jnp.where(work.non_convex, -jnp.inf, work.bounds.lower)
    return Optima(lower[:count], jnp.asarray(work.bounds.upper[:count]))


def _prepare_traced_rows(options: streaming.Options, batch: Batch) -> Batch:
    """Checks the rows' shapes, and converts them to the types that the solvers take."""
    model = options.comparator.model
    batch = jax.tree.map(jnp.asarray, batch)
    model.check_shapes(batch.features, batch.labels)
    if batch.weights is not None:
        shapes.check("Sample weights", batch.weights, (batch.size,))
        batch = batch._replace(weights=batch.weights.astype(np.float64))
    windows.check_length(batch.size, options.window)
    return batch._replace(
        features=batch.features.astype(np.float64),
        labels=batch.labels.astype(np.int32 if model.classifies else np.float64),
    )


@jax.custom_jvp
def _forbid_derivative(tree: PyTree) -> PyTree:
    """Returns its argument, and raises if that is differentiated."""
    return tree


@_forbid_derivative.defjvp
def _refuse_derivative(primals: PyTree, tangents: PyTree) -> NoReturn:
    raise errors.InputError(
        "window_optima cannot be differentiated in its data, penalty or domain. If they are meant "
        "to be constants there, wrap them in jax.lax.stop_gradient."
    )


def _tolerance(initial_losses: arrays.Array, rtol: float) -> bounds.Tolerance:
    """Asks for `rtol` of the optimum, or of a hundredth of the initial weights' loss."""
    xp = arrays.array_module(initial_losses)
    zeros = xp.zeros(len(initial_losses))
    return bounds.Tolerance(zeros[None], xp.abs(initial_losses)[None] / 100, rtol)


class _SegmentOptima(NamedTuple):
    """The bounds of a segment's windows, and how many of them are too far apart."""

    lower: arrays.Array
    upper: arrays.Array
    num_loose: int


def _search_optima(options: streaming.Options, data: chunks.Data) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lower and the upper bounds of a known stream, segment by segment."""
    buffer = windows.Buffer()
    parts = []
    for chunk in chunks.iterate(data):
        batch = streaming.read_chunk(options.comparator, chunk, buffer)
        buffer, complete = windows.push(buffer, options.window, **batch.columns())
        parts += [_search_segment(options, segment) for segment in complete]
    windows.check_length(buffer.samples, options.window)
    if buffer.num_held >= options.window:
        parts.append(_search_segment(options, buffer.held()))
    num_loose = sum(part.num_loose for part in parts)
    if num_loose:
        message = f"The bounds of {num_loose:,} windows are valid but wider than rtol."
        warnings.warn(f"{message} Scale the data, or raise rtol.", RuntimeWarning, stacklevel=3)
    return np.hstack([part.lower for part in parts]), np.hstack([part.upper for part in parts])


def _search_segment(options: streaming.Options, segment: windows.Segment) -> _SegmentOptima:
    work = search.start(streaming.pose_problems(options, segment), options.budget)
    tolerance = _tolerance(work.optima.upper, options.rtol)
    optima = tightening.tighten(work, tolerance).optima
    return _SegmentOptima(optima.lower, optima.upper, int(tolerance.is_loose(optima).sum()))


def _round_towards(values: np.ndarray, limit: float) -> np.ndarray:
    """Converts to JAX's float type, without moving any value away from `limit`."""
    dtype = jnp.result_type(float)
    with np.errstate(over="ignore"):
        nearest = values.astype(dtype)
    moved_away = nearest < values if limit > 0 else nearest > values
    return np.where(moved_away, np.nextafter(nearest, dtype.type(limit)), nearest)
