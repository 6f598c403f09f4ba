"""Every window's optimum, as arrays on the device."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import chunks, domains, errors, pytrees
from rolling_regret.models import base as models
from rolling_regret.regret import bounds, comparators, search, segments, tracking, windows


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
    `jax_enable_x64`, and a closed form: the squared loss over all weights, or the linear loss.

    Args:
        model: The `Linear` model or probabilistic `Network` whose loss this is.
        data: `(features, labels)`, or an iterable of such chunks.
        window: The number of samples in a window.
        domain: The set that the weights range over. The default is `window_regret`'s.
        rtol: Where there is no closed form, the bounds come within this share of the optimum, or
            of a hundredth of the loss of zero weights if that is more. If not, there is a warning.
        radius: The ball's radius, where neither a domain nor a penalty bounds the weights.

    Returns:
        `lower` and `upper`, each `(n - window + 1,)`. They are float64 under `jax_enable_x64`, and
        otherwise float32, rounded outwards.

    >>> data = np.ones((4, 1)), np.array([4.0, 4.0, 0.0, 0.0])
    >>> rr.window_optima(rr.Linear("squared", 1), data, window=2).upper.round(3).tolist()
    [0.0, 4.0, 0.0]
    """
    plan = tracking.plan(model, window, domain=domain, rtol=rtol, radius=radius, every_window=True)
    if pytrees.is_traced((plan.comparator, data)):
        return _traced(plan.comparator, data, window)
    with jax.core.eval_context():
        lower, upper = _searched(plan, data)
    return Optima(jnp.asarray(_rounded(lower, -np.inf)), jnp.asarray(_rounded(upper, np.inf)))


def _traced(comparator: comparators.ComparatorClass, data: Any, window: int) -> Optima:
    if not comparator.closed_form:
        raise errors.InputError(
            "These optima need a search from the host, so the data, penalty and domain cannot be "
            "traced. Call window_optima outside jit or vmap, and pass its result in."
        )
    if not jax.enable_x64.value:
        raise errors.InputError(
            "A certificate needs float64. To trace window_optima, turn on jax_enable_x64; or call "
            "it outside jit or vmap, and pass its result in."
        )
    features, labels = (jnp.asarray(part, jnp.float64) for part in chunks.as_pair(data))
    comparator.model.check_shapes(features, labels)
    windows.check_length(len(labels), window)
    return Optima(*bounds.without_solves(comparator, features, labels, window)[:2])


def _searched(plan: tracking.Plan, data: chunks.Data) -> np.ndarray:
    buffer, parts = segments.Buffer(), []
    for chunk in chunks.iterate(data):
        features, labels = tracking.checked_samples(plan.comparator, chunk, buffer.samples)
        buffer, whole = segments.push(buffer, plan.window, features=features, labels=labels)
        parts += [_settled(plan, segment) for segment in whole]
    windows.check_length(buffer.samples, plan.window)
    if buffer.samples - buffer.first >= plan.window:
        parts.append(_settled(plan, buffer.held()))
    lower, upper, loose = np.hstack(parts)
    if loose.any():
        message = f"The bounds of {int(loose.sum()):,} windows are valid but wider than rtol."
        warnings.warn(f"{message} Scale the data, or raise rtol.", RuntimeWarning, stacklevel=3)
    return np.array([lower, upper])


def _settled(plan: tracking.Plan, segment: segments.Segment) -> np.ndarray:
    """Each window's lower bound, its upper bound, and whether they are too far apart."""
    chunk = segment.columns["features"], segment.columns["labels"]
    work = search.start(plan.comparator, chunk, plan.window, plan.max_solves)
    floor = np.abs(work.optima.upper) / 100

    def allowed(optima: bounds.Bounds) -> np.ndarray:
        return np.maximum(plan.rtol * np.maximum(np.abs(optima.upper), floor), optima.rounding)

    optima = search.settle_all(work, allowed).optima
    return np.array([optima.lower, optima.upper, optima.upper - optima.lower > allowed(optima)])


def _rounded(values: np.ndarray, towards: float) -> np.ndarray:
    """In JAX's float type, and no further from `towards`."""
    dtype = jnp.result_type(float)
    with np.errstate(over="ignore"):
        nearest = values.astype(dtype)
    wrong = nearest < values if towards > 0 else nearest > values
    return np.where(wrong, np.nextafter(nearest, dtype.type(towards)), nearest)
