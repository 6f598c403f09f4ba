"""A mixture of optimizers that is nearly as good as the best of them, in every window.

It is Herbster and Warmuth's fixed share, with a learning rate that sets itself as in AdaHedge (de
Rooij et al., 2014), but forgets. docs/auto.md proves its bound.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import errors, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base, mixing

_MOST_SNAPSHOTS = 8
_DELAY_SCALE = 20  # Late feedback calls for a higher temperature: twice, at this delay.


class FixedShareState(NamedTuple):
    """State of `fixed_share` and `auto`. Neighbours that differ only in numbers are a team.

    Attributes:
        count: Updates so far.
        weights: Per team, its experts' weights along a leading axis.
        states: Per team, their optimizers' states, likewise.
        shares: Each expert's share of the mixture, in the order given.
        gap: The discounted sum of the mixture's losses beyond its mix loss, which sets the rate.
        snapshots: With late labels, earlier `(weights, shares)` along one more axis. Else None.
    """

    count: jax.Array  # type: ignore[assignment]
    weights: tuple[PyTree, ...]
    states: tuple[PyTree, ...]
    shares: jax.Array
    gap: jax.Array
    snapshots: PyTree


class _Team(NamedTuple):
    """Experts of one structure, with their numbers stacked."""

    recipes: base.Recipe
    size: int

    def each(self, function: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
        """`function(optimizer, ...)` for every expert."""
        one = jax.vmap(lambda recipe, *own: function(recipe.build(), *own), axis_size=self.size)
        return one(self.recipes, *stacked)


def fixed_share(
    experts: Sequence[optax.GradientTransformation], window: int, *, label_delay: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Runs any optimizers side by side, and plays a weighted mean of their weights.

    For a convex loss, on any `window` consecutive samples, wherever they lie, it loses at most
    `theory.fixed_share_bound` more than the expert that is best there. It has no rate to tune.

    Each expert needs its own gradient, so `update` needs `value_fn`, the sample's loss as a
    function of the weights. The scan passes it. Put this last in a chain; earlier stages do not
    reach the experts. One whose loss is not finite has no share, and restarts from the mixture.

    Args:
        experts: The optimizers. To keep the mixture in a domain, give it to each of them.
        window: The number of samples over which performance matters.
        label_delay: By how many samples the labels are late, if they are. The experts are then
            judged by the weights that they had when the sample was scored, roughly, and the
            shares move more slowly. The bound is for labels that come at once.

    >>> data = np.ones((50, 1)), np.full(50, 4.0)
    >>> mixture = rr.fixed_share([rr.ogd(1e-4), rr.ogd(0.5)], window=20)
    >>> rr.run(mixture, rr.Linear("squared", 1), data).state.opt_state.shares.round(1).tolist()
    [0.0, 1.0]
    """
    if not isinstance(experts, list | tuple) or not experts or hasattr(experts, "update"):
        raise errors.InputError(f"experts must be a list of optax transformations: {experts!r}.")
    for expert in experts:
        base.check_optimizer(expert)
    errors.check_number("window", window, positive=True)
    errors.check_count("label_delay", label_delay or 0, least=0)
    mixture = _mixture(tuple(map(base.recipe_of, experts)), window, base.Static(label_delay or 0))
    found = [getattr(expert, "domain", None) for expert in experts]
    mixture.domain = found[0] if all(found) else None
    return mixture


def _mixture(experts: tuple[base.Recipe, ...], window: Any, delay: base.Static) -> base.Rule:
    runs = [list(run) for _, run in itertools.groupby(experts, jax.tree.structure)]
    teams = [_Team(jax.tree.map(lambda *x: jnp.asarray(x), *run), len(run)) for run in runs]
    depth = min(delay.value, _MOST_SNAPSHOTS)

    def init(params: PyTree) -> FixedShareState:
        mixing.refuse_masks("A mixture", params)
        weights = tuple(mixing.repeated(params, team.size) for team in teams)
        states = tuple(map(_fresh_states, teams, weights))
        base.check_state(states)
        shares = jnp.ones(len(experts)) / len(experts)
        snapshots = mixing.repeated((weights, shares), depth) if depth else None
        return FixedShareState(
            base.new_counter(), weights, states, shares, jnp.zeros(()), snapshots
        )

    def update(
        updates: PyTree,
        state: FixedShareState,
        params: PyTree | None = None,
        *,
        value_fn: Callable[[PyTree], jax.Array] | None = None,
        value: jax.Array | None = None,
        linear: base.LinearSample | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, FixedShareState]:
        del extra_args
        params, value_fn = mixing.required_value_fn("A mixture", updates, params, value_fn)
        differentiated = linear.loss_and_gradient if linear else jax.value_and_grad(value_fn)

        def learn(rule: Any, weights: PyTree, own: PyTree) -> tuple[PyTree, PyTree, jax.Array]:
            loss, gradient = differentiated(weights)
            extras = base.extras_of(loss, gradient, value_fn, linear)
            steps, own = base.call_update(rule, gradient, own, weights, extras)
            return optax.apply_updates(weights, steps), own, loss

        learnt = map(lambda team, *own: team.each(learn, *own), teams, state.weights, state.states)
        weights, states, losses = zip(*learnt, strict=True)
        judged, played = jnp.concatenate(losses), value_fn(params) if value is None else value
        if depth:
            state, (old, shares) = _recalled(state, delay.value, depth)
            judged = jnp.concatenate([jax.vmap(value_fn)(team) for team in old])
            played = value_fn(mixing.weighted_mean(shares, old))
        broken = ~jnp.isfinite(jnp.concatenate(losses))
        judged, heat = jnp.where(broken, jnp.inf, judged), 1 + delay.value / _DELAY_SCALE
        shares, gap = mixing.self_tuned(state.shares, state.gap, judged, played, window, heat)
        state = state._replace(shares=shares, gap=gap)
        now = weights, states
        weights, states = jax.lax.cond(
            broken.any(),
            lambda: _restarted(teams, *now, losses, params),
            lambda: now,
        )
        count = jnp.asarray(optax.safe_increment(state.count))
        state = state._replace(count=count, weights=weights, states=states)
        return optax.tree.sub(mixing.weighted_mean(state.shares, weights), params), state

    def skip(params: PyTree, state: FixedShareState, idle: jax.Array) -> tuple[PyTree, PyTree]:
        def rested(team: _Team, *own: PyTree) -> PyTree:
            return team.each(lambda rule, *own: rule.skip(*own, idle), *own)

        weights, states = zip(*map(rested, teams, state.weights, state.states), strict=True)
        return mixing.weighted_mean(state.shares, weights), state._replace(
            weights=weights, states=states
        )

    skips = not depth and all(getattr(run[0].build(), "skip", None) for run in runs)
    recipe = base.Recipe(_mixture, (experts, window, delay))
    return base.rule(init, update, recipe, skip=skip if skips else None, separable=False)


def _fresh_states(team: _Team, weights: PyTree) -> PyTree:
    return team.each(lambda rule, own: rule.init(own), weights)


def _restarted(
    teams: list[_Team], weights: PyTree, states: PyTree, losses: PyTree, params: PyTree
) -> tuple[PyTree, PyTree]:
    """The experts, with those whose loss was not finite begun again from the mixture."""

    def restart(team: _Team, weights: PyTree, states: PyTree, losses: jax.Array) -> PyTree:
        start = mixing.repeated(params, team.size)
        # On the few features that a sparse scan shows, `init` may choose another form of state.
        anew = jax.tree.map(
            lambda new, old: new if new.shape == old.shape else jnp.nan_to_num(old),
            _fresh_states(team, start),
            states,
        )
        return jax.vmap(optax.tree.where)(jnp.isfinite(losses), (weights, states), (start, anew))

    return tuple(zip(*map(restart, teams, weights, states, losses), strict=True))  # type: ignore[return-value]


def _recalled(state: FixedShareState, delay: int, depth: int) -> tuple[FixedShareState, PyTree]:
    """The experts' weights and shares of about `delay` updates ago; and the state, with today's.

    Until there are any that old, today's stand in: the initial ones would all be alike.
    """
    stride, now = round(delay / depth), (state.weights, state.shares)
    slot = state.count // stride % depth
    then = pytrees.take(state.snapshots, slot)
    kept = optax.tree.where((state.count + 1) % stride == 0, now, then)
    snapshots = jax.tree.map(
        lambda all_, one: jax.lax.dynamic_update_index_in_dim(all_, one, slot, 0),
        state.snapshots,
        kept,
    )
    recalled = optax.tree.where(state.count < stride * depth, now, then)
    return state._replace(snapshots=snapshots), recalled
