"""Searches for controls of large regret, by gradient ascent and random edits in turn.

Ascent tunes every sample at once, but stops where the regret is flat or has no derivative, as at a
projection, a maximum or a sign. Edits cross such places. Each of many streams, side by side under
vmap, keeps the best that it has been, and after each round the better ones replace the worse.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret._core import numerics
from rolling_regret.adversary import game as game_lib
from rolling_regret.adversary import moves
from rolling_regret.adversary.game import Game

_NUM_STREAMS = 32
_STARTS_PER_STREAM = 16
_EDITS_PER_ROUND = 60
_STEPS_PER_ROUND = 100
# Each round's first step, from which its others fall to zero.
_STEP_SIZES = (0.3, 0.3, 0.2, 0.2, 0.1, 0.1, 0.05, 0.02)


class Population(NamedTuple):
    """Streams' controls, `(streams, samples, columns)`, and the estimate of each one's regret."""

    controls: np.ndarray
    regrets: np.ndarray

    def keep_better(self, controls: np.ndarray, regrets: np.ndarray) -> "Population":
        """Replaces each stream by its rival if that is as good, so a search can cross a plain."""
        wins = regrets >= self.regrets
        return Population(
            controls=np.where(wins[:, None, None], controls, self.controls),
            regrets=np.where(wins, regrets, self.regrets),
        )

    def take_by_rank(self, ranks: np.ndarray) -> "Population":
        """Picks streams by their ranks, where 0 has the largest regret."""
        chosen = np.argsort(-self.regrets, kind="stable")[ranks]
        return Population(self.controls[chosen], self.regrets[chosen])


def search(game: Game, rng: np.random.Generator) -> Population:
    """Returns the streams that the search ends with, from the largest regret down."""
    population = _choose_starts(game, rng)
    can_ascend = _is_differentiable(game, population.controls)
    ranks = np.arange(_NUM_STREAMS)
    for step_size in _STEP_SIZES:
        if can_ascend:
            population = _ascend(game, population, step_size)
        for _ in range(_EDITS_PER_ROUND):
            edited = np.stack([moves.edit(rng, controls) for controls in population.controls])
            population = population.keep_better(edited, np.asarray(_estimate_all(game, edited)))
        ranked = population.take_by_rank(ranks)
        population = population.take_by_rank(ranks * 2 // 3)  # The worst third gives way.
    return ranked


def _choose_starts(game: Game, rng: np.random.Generator) -> Population:
    """Starts each stream as the best of some random ones."""
    dtype = jnp.result_type(float)
    controls = np.zeros((_NUM_STREAMS, *game.shape), dtype)
    population = Population(controls, regrets=np.full(_NUM_STREAMS, -np.inf))
    for _ in range(_STARTS_PER_STREAM):
        starts = np.array([moves.draw_start(rng, game.shape) for _ in controls], dtype)
        population = population.keep_better(starts, np.asarray(_estimate_all(game, starts)))
    return population


def _is_differentiable(game: Game, controls: np.ndarray) -> bool:
    """Tells whether JAX can take the gradient, which a line search or a callback may prevent.

    The stream has been run by now, so an error here can only be the derivative's.
    """
    try:
        _step_all.trace(game, controls, _init_ascent(controls), 0.0)
    except (ValueError, TypeError, NotImplementedError):
        return False
    return True


def _ascend(game: Game, population: Population, step_size: float) -> Population:
    """Takes steps of Adam up the regret, and keeps the best point on each stream's way."""
    controls = population.controls
    state = _init_ascent(controls)
    for size in np.linspace(step_size, 0, _STEPS_PER_ROUND).tolist():
        regrets, moved, state = _step_all(game, controls, state, size)
        population = population.keep_better(controls, np.asarray(regrets))
        controls = np.asarray(moved)
    return population


_ASCENT = optax.scale_by_adam()
_init_ascent = jax.jit(_ASCENT.init)
_estimate_all = jax.jit(jax.vmap(game_lib.estimate_regret, (None, 0)))


@jax.jit
def _step_all(
    game: Game, controls: jax.Array, state: optax.OptState, step_size: float
) -> tuple[jax.Array, jax.Array, optax.OptState]:
    """Returns the streams' regrets, and their controls and Adam's state after one step."""
    differentiate = jax.value_and_grad(game_lib.estimate_regret, argnums=1)
    regrets, gradients = jax.vmap(differentiate, (None, 0))(game, controls)
    gradients = jnp.where(jnp.isfinite(gradients), gradients, 0)
    # Through an unstable learner gradients explode, and one of them would stall Adam for good.
    gradients /= numerics.above_zero(jnp.abs(gradients).max(axis=(1, 2), keepdims=True))
    directions, state = _ASCENT.update(gradients, state)
    return regrets, jnp.clip(controls + step_size * jnp.asarray(directions), -1, 1), state
