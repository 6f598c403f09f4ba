"""Chooses the weights that a model's windows are compared with."""

from typing import NamedTuple

from rolling_regret import domains, errors, pytrees
from rolling_regret.losses.base import ClosedForm
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.regret.solvers import least_squares

_WIDEST_RADIUS = 1e60  # The solvers take powers of it.


class ComparatorClass(NamedTuple):
    """A linear model, and the set that its weights range over. None is all weights.

    `stated` is that set in the user's terms, whose weights are these over `gain`.
    """

    model: linear.Linear
    domain: domains.Domain | None
    stated: domains.Domain | None
    gain: float = 1.0

    @property
    def closed_form(self) -> ClosedForm | None:
        """How all the optima follow from window sums, if they do."""
        form = self.model.score_loss.closed_form
        solvable = self.domain is None and self.model.num_features <= least_squares.WIDEST
        return None if form is ClosedForm.LEAST_SQUARES and not solvable else form


def choose(model: object, domain: domains.Domain | None, radius: float) -> ComparatorClass:
    """The domain; or all weights if the optimum is then finite and certifiable; or a ball."""
    domains.check_domain(domain)
    errors.check_number("radius", radius, positive=True)
    convex = model.comparator() if isinstance(model, models.Model) else None
    if convex is None:
        raise errors.InputError(
            "A window's optimum can be certified only for a Linear model or a probabilistic "
            "Network. For any other, use comparator_regret with weights of your choice."
        )
    free = ComparatorClass(convex.linear, None, None, convex.gain)
    exact = free.closed_form is ClosedForm.LEAST_SQUARES
    if domain is None and (convex.linear.penalised or exact):
        return free
    domain = domain or domains.Ball(radius)
    if not pytrees.is_traced(domain) and not 1 / _WIDEST_RADIUS < domain.radius < _WIDEST_RADIUS:
        raise errors.InputError(f"A comparator's radius must be within 1e±60, not {domain.radius}.")
    return ComparatorClass(convex.linear, domain.scaled(convex.gain), domain, convex.gain)
