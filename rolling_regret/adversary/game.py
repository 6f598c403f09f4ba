"""The streams that an adversary may choose from, and the regret that each costs a learner.

The adversary sets controls: a row of numbers from -1 to 1 for each sample. Any controls give a
stream within the gradient bound, so the search needs to know nothing of losses or domains.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from rolling_regret import domains
from rolling_regret._core import pytrees
from rolling_regret.models import linear
from rolling_regret.optimizers import base as optimizers
from rolling_regret.regret import windows
from rolling_regret.scan import pure
from rolling_regret.scan.state import RunState

Data: TypeAlias = tuple[jax.Array, jax.Array]  # Features and labels.

_ROUNDING_MARGIN = (
    1e-4  # A residual is a rounded sum, at weights that were projected with rounding.
)
_COMPARATOR_STEPS = 8


@pytrees.register_traced("recipe", "model", "state", "domain", "gradient_bound")
@dataclasses.dataclass(frozen=True)
class Game:
    """A learner, and the limits on its adversary. Games that differ in numbers share their code.

    Attributes:
        recipe: Makes the optimizer, which keeps the weights in the domain.
        model: A model with one of `FAMILIES` as its loss.
        state: The learner's state before the first sample.
        domain: The set of the weights and the comparator.
        gradient_bound: The largest size of a gradient's entry, anywhere in the domain.
        window: The number of samples in a window.
        length: The number of samples in a stream.
    """

    recipe: optimizers.Recipe
    model: linear.Linear
    state: RunState
    domain: domains.Domain
    gradient_bound: float
    window: int
    length: int

    @property
    def family(self) -> "Family":
        """The streams of the model's loss."""
        return FAMILIES[self.model.score_loss.name]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one stream's controls."""
        return self.length, self.model.num_features + self.family.label_controls


class Family(NamedTuple):
    """The streams of one loss.

    Attributes:
        make_data: Turns controls into a stream.
        label_controls: How many controls a sample has beyond one for each feature.
        curvature: The loss's second derivative in the score.
    """

    make_data: Callable[[Game, jax.Array], Data]
    label_controls: int
    curvature: float


def _make_linear_data(game: Game, controls: jax.Array) -> Data:
    """Makes the features the gradients, with labels of 1."""
    return game.gradient_bound * controls, jnp.ones_like(controls[:, 0])


def _make_squared_data(game: Game, controls: jax.Array) -> Data:
    """Makes features of at most some size, and residuals of at most the bound over that size.

    A gradient is their product. Without a limit on the residuals, the search would shrink the
    features and grow the labels for ever, since the loss then tends to the linear one.
    """
    num_weights = game.model.num_features
    max_l1_norm = math.sqrt(num_weights) * game.domain.reach(num_weights)
    # At this size a score takes up at most half of a residual, and leaves the rest to the label.
    max_feature = jnp.sqrt(game.gradient_bound / (2 * max_l1_norm))
    max_residual = (1 - _ROUNDING_MARGIN) * game.gradient_bound / max_feature
    features = max_feature * controls[:, :-1]
    lowest = _lowest_scores(game.domain, features)
    highest = -_lowest_scores(game.domain, -features)
    room = max_residual - (highest - lowest) / 2
    return features, (highest + lowest) / 2 + room * controls[:, -1]


def _lowest_scores(domain: domains.Domain, features: jax.Array) -> jax.Array:
    """Computes each sample's least score over the domain, `(n,)`."""
    slopes = jax.lax.stop_gradient(features[:, None])
    weights = jax.vmap(domain.best_response, (0, None))(slopes, jnp.zeros(()))
    return jnp.sum(weights[:, 0] * features, axis=1)


FAMILIES = {
    "linear": Family(_make_linear_data, label_controls=0, curvature=0.0),
    "squared": Family(_make_squared_data, label_controls=1, curvature=1.0),
}


def estimate_regret(game: Game, controls: jax.Array) -> jax.Array:
    """Runs the learner on a stream, and estimates its worst window's regret from below.

    The estimate is exact for the linear loss, and for one weight. It is minus infinity if any loss
    is not finite. The window and its comparator are maximisers, so by Danskin's theorem the
    derivative may hold them fixed.
    """
    data = game.family.make_data(game, controls)
    _, outputs = pure.scan_stream(game.recipe.build(), game.model, game.state, data)
    in_window, comparator = _choose_window(game, *jax.lax.stop_gradient((outputs.losses, data)))
    excess = outputs.losses - _losses_at(game, comparator, data)
    regret = jnp.sum(excess, where=in_window)
    return jnp.where(jnp.isfinite(excess.sum()), regret, -jnp.inf)


def _losses_at(game: Game, weights: jax.Array, data: Data) -> jax.Array:
    """Computes each sample's loss at fixed weights, `(n,)`."""
    return jax.vmap(game.model, (None, 0, 0))(weights, *data)


def _choose_window(game: Game, losses: jax.Array, data: Data) -> tuple[jax.Array, jax.Array]:
    """Finds a window of large regret, as a flag for each sample, and good weights for it.

    A window's loss lies under a round parabola whose stiffness is the trace of its Hessian, and
    `best_response` minimises that. Windows are ranked by their parabolas at zero weights.
    """
    features, _ = data
    zero = jnp.zeros(game.model.shape)
    at_zero, gradients = jax.vmap(jax.value_and_grad(game.model), (None, 0, 0))(zero, *data)
    traces = game.family.curvature * jnp.sum(features**2, axis=1)
    slopes = windows.window_sums(gradients, game.window, axis=0)
    stiffness = windows.window_sums(traces, game.window)
    weights = jax.vmap(game.domain.best_response)(slopes, stiffness)
    changes = jnp.sum(weights * (slopes + stiffness[:, None, None] / 2 * weights), axis=(1, 2))
    start = jnp.argmax(windows.window_sums(losses - at_zero, game.window) - changes)
    offsets = jnp.arange(game.length) - start
    in_window = (offsets >= 0) & (offsets < game.window)
    if not game.family.curvature:
        return in_window, weights[start]

    def window_loss(comparator: jax.Array) -> jax.Array:
        return jnp.sum(_losses_at(game, comparator, data), where=in_window)

    def improve(_: int, comparator: jax.Array) -> jax.Array:
        slope = jax.grad(window_loss)(comparator) - stiffness[start] * comparator
        return game.domain.best_response(slope, stiffness[start])

    return in_window, jax.lax.fori_loop(0, _COMPARATOR_STEPS, improve, weights[start])
