"""Every window's optimum, as arrays on the device."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import domains
from rolling_regret._core import chunks, errors, placement, pytrees, shapes
from rolling_regret.models import base as models
from rolling_regret.regret import anchors, bounds, problems, search, tracking, windows
from rolling_regret.regret.solvers import neighbours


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
    """Certified bounds on the least total loss that fixed weights get in each window.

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
    options = tracking.Options(
        model, window, domain=domain, rtol=rtol, radius=radius, every_window=True
    )
    if pytrees.is_traced((options.comparator, data)):
        return _traced(options, data)
    with jax.core.eval_context(), placement.on(tracking.place_of(options)):
        lower, upper = _searched(options, data)
    return Optima(jnp.asarray(_rounded(lower, -np.inf)), jnp.asarray(_rounded(upper, np.inf)))


def _traced(options: tracking.Options, data: Any) -> Optima:
    if not jax.enable_x64.value:
        raise errors.InputError(
            "A certificate needs float64. To trace window_optima, turn on jax_enable_x64; or call "
            "it outside jit or vmap, and pass its result in."
        )
    features, labels, weights = jax.tree.map(jnp.asarray, chunks.parts(data))
    options.comparator.model.check_shapes(features, labels)
    if weights is not None:
        shapes.check("Sample weights", weights, (len(labels),))
    windows.check_length(len(labels), options.window)
    features, weights = jax.tree.map(lambda x: x.astype(jnp.float64), (features, weights))
    labels = labels.astype(jnp.int32 if options.comparator.model.classifies else jnp.float64)
    comparator, chunk = _constant((options.comparator, chunks.of(features, labels, weights)))
    posed = problems.Problems(comparator, chunk, options.window, options.window)
    found, count = posed.first_bounds(), len(labels) - options.window + 1
    if not comparator.closed_form:
        found = _all_swept(posed, found, count, options.rtol)
    return Optima(found.lower[:count], found.upper[:count])


def _all_swept(
    posed: problems.Problems, first: bounds.Bounds, count: int, rtol: float
) -> bounds.Bounds:
    """From sums, and then as one scan over the groups of windows.

    A loss that is not convex gets no lower bounds."""
    if not (posed.segment.suits_newton and posed.segment.size <= neighbours.MOST_WEIGHTS):
        raise errors.InputError(
            f"With more than {neighbours.MOST_WEIGHTS} weights, or a domain of one's own, the "
            "optima need a search from the host. Call window_optima outside jit."
        )
    size, summed, breach = neighbours.group_size(posed.segment), first, jnp.array(False)
    wanted = _relative_to_optimum(jnp.zeros(count), first.upper[:count], rtol)
    wanted = wanted.padded(len(first.upper), jnp)
    if anchors.suits(posed.segment):
        summed, _, _, breach = anchors.walk(posed.segment, first, wanted, count)

    def sweep(found: bounds.Bounds, start: jax.Array) -> tuple[bounds.Bounds, jax.Array]:
        losses, floors = (jax.lax.dynamic_slice_in_dim(x, start, size, 1) for x in wanted[:2])
        tolerance = bounds.Tolerance(losses, floors, rtol)
        swept = bounds.solve_group(posed.segment, found, tolerance, start, size, True)
        return swept.bounds, swept.breach

    found, breaches = jax.lax.scan(sweep, summed, jnp.arange(0, count, size))
    return found._replace(lower=jnp.where(breach | breaches.any(), -jnp.inf, found.lower))


def _relative_to_optimum(zeros: Any, first_upper: Any, rtol: float) -> bounds.Tolerance:
    return bounds.Tolerance(zeros[None], abs(first_upper)[None] / 100, rtol)


@jax.custom_jvp
def _constant(tree: Any) -> Any:
    return tree


@_constant.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise errors.InputError(
        "window_optima cannot be differentiated in its data, penalty or domain. If they are meant "
        "to be constants there, wrap them in jax.lax.stop_gradient."
    )


def _searched(options: tracking.Options, data: chunks.Data) -> np.ndarray:
    buffer, parts = windows.Buffer(), []
    for chunk in chunks.iterate(data):
        columns = tracking.checked_columns(options.comparator, chunk, buffer)
        buffer, whole = windows.push(buffer, options.window, **columns)
        parts += [_settled(options, segment) for segment in whole]
    windows.check_length(buffer.samples, options.window)
    if buffer.samples - buffer.first >= options.window:
        parts.append(_settled(options, buffer.held()))
    lower, upper, loose = np.hstack(parts)
    if loose.any():
        message = f"The bounds of {int(loose.sum()):,} windows are valid but wider than rtol."
        warnings.warn(f"{message} Scale the data, or raise rtol.", RuntimeWarning, stacklevel=3)
    return np.array([lower, upper])


def _settled(options: tracking.Options, segment: windows.Segment) -> np.ndarray:
    """Each window's lower bound, its upper bound, and whether they are too far apart."""
    count = len(segment.columns["labels"]) - options.window + 1
    posed = tracking.problems_of(options, segment)
    work = search.start(posed, np.zeros((0, count)), options.budget)
    tolerance = _relative_to_optimum(np.zeros(count), work.optima.upper, options.rtol)
    for settle in (search.sweep, search.solve_groups, search.settle_all):
        work = settle(work, tolerance)
    optima = work.optima
    return np.array(
        [optima.lower, optima.upper, optima.upper - optima.lower > tolerance.allowed(optima)]
    )


def _rounded(values: np.ndarray, towards: float) -> np.ndarray:
    """In JAX's float type, and no further from `towards`."""
    dtype = jnp.result_type(float)
    with np.errstate(over="ignore"):
        nearest = values.astype(dtype)
    wrong = nearest < values if towards > 0 else nearest > values
    return np.where(wrong, np.nextafter(nearest, dtype.type(towards)), nearest)
