"""Chooses the comparator's set, and gives the bounds on window optima that need no solver."""

import jax
import numpy as np
from scipy import sparse

from rolling_regret import chunks, domains, errors
from rolling_regret.models import linear, losses, network
from rolling_regret.regret import least_squares, search, windows

# The linear loss's optimum is exact but for float64 rounding, which this relative margin covers.
_LINEAR_MARGIN = 2e-10
_WIDEST_RADIUS = 1e60  # The solvers take powers of it.
# A gap below this share of the loss of zero weights is as good as none. Labels far from zero make
# that loss huge, so the share for the squared loss is near the square of float64's precision.
_NEGLIGIBLE_CLASS_GAP, _NEGLIGIBLE_SQUARED_GAP = 1e-9, 1e-24


def comparator_class(
    model: object, domain: domains.Domain | None, radius: float
) -> tuple[linear.Linear, domains.Domain | None]:
    """The linear model whose best weights are the comparator, and the set that they range over."""
    domains.check_domain(domain)
    errors.check_number("radius", radius, positive=True)
    gain = 1.0
    if isinstance(model, network.Network) and model.activation != "relu":
        gain = model.rho * model.unit  # The expected loss is least squares in gain * theta.
        model = linear.Linear("squared", model.num_features)
    if not isinstance(model, linear.Linear):
        raise errors.InputError(
            "A window's optimum can be certified only for a Linear model or a probabilistic "
            "Network. For any other, use comparator_regret with weights of your choice."
        )
    if domain is None and not model.penalised and not _is_least_squares(model, domain):
        domain = domains.Ball(radius)
    if domain and not 1 / _WIDEST_RADIUS < domain.radius < _WIDEST_RADIUS:
        raise errors.InputError(f"A comparator's radius must be within 1e±60, not {domain.radius}.")
    return model, domain and type(domain)(domain.radius * gain)


def has_closed_form(model: linear.Linear, domain: domains.Domain | None) -> bool:
    """Whether `without_solver` is exact."""
    return isinstance(model.score_loss, losses.Product) or _is_least_squares(model, domain)


def without_solver(
    model: linear.Linear, domain: domains.Domain | None, chunk: chunks.Chunk, window: int
) -> search.Optima:
    """The exact optima, or else the bounds of zero loss and of zero weights."""
    if isinstance(model.score_loss, losses.Product):
        values = _linear_optima(domain, window * model.l2, chunk, window)
        margin = _LINEAR_MARGIN * np.abs(values)
        return search.Optima(values - margin, values + margin, 3 * margin)
    at_zero = windows.window_sums(losses_at_zero(model, chunk[1]), window)
    lower, upper = np.zeros_like(at_zero), at_zero * (1 + 1e-12)
    if _is_least_squares(model, domain):
        exact = least_squares.optima(chunk, window, model.l2)
        lower, upper = np.fmax(lower, exact[0]), np.fmin(upper, exact[1])
    share = _NEGLIGIBLE_CLASS_GAP if model.score_loss.classifies else _NEGLIGIBLE_SQUARED_GAP
    return search.Optima(lower, upper, share * at_zero)


def losses_at_zero(model: linear.Linear, labels: np.ndarray) -> np.ndarray:
    """Each sample's loss at zero weights, in float64."""
    if model.loss == "squared":
        return np.square(labels, dtype=np.float64) / 2
    value = {"hinge": 1.0, "logistic": np.log(model.shape[0]), "linear": 0.0}[model.loss]
    return np.full(len(labels), value)


def _is_least_squares(model: linear.Linear, domain: domains.Domain | None) -> bool:
    return model.loss == "squared" and domain is None and model.num_features <= least_squares.WIDEST


def _linear_optima(
    domain: domains.Domain | None, l2: float, chunk: chunks.Chunk, window: int
) -> np.ndarray:
    features, labels = chunk
    if sparse.issparse(features):
        features = features[:, np.unique(np.append(features.indices, 0))].toarray()
    slopes = windows.window_sums(features * labels[:, None], window)
    with jax.enable_x64(True):
        rows = chunks.padded(slopes, chunks.next_power_of_two(len(slopes)))
        weights = np.asarray(_best_responses(domain, rows, float(l2)))[: len(slopes)]
    return np.sum(weights * (slopes + l2 / 2 * weights), axis=1)


_best_responses = jax.jit(jax.vmap(domains.best_response, in_axes=(None, 0, None)))
