"""A mixture of optimizers that is nearly as good as the best of them, in every window.

It is Herbster and Warmuth's fixed share, with a learning rate that sets itself as in AdaHedge (de
Rooij et al., 2014), but forgets. docs/auto.md proves its bound.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import errors, loops, pytrees, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base, mixing

_MAX_SNAPSHOTS = 8
_DELAY_SCALE = 20  # Late feedback calls for a higher temperature: twice, at this delay.


@serialise.stored(weights="0", mixture_weights="1")
class MixtureSnapshot(NamedTuple):
    """The experts' weights, group by group, and their weights in the mixture, at some time."""

    weights: tuple[PyTree, ...]
    mixture_weights: jax.Array


@serialise.stored("count", "weights", "states", "shares", "gap", "snapshots")
class FixedShareState(NamedTuple):
    """State of `fixed_share` and `auto`.

    Neighbouring experts that differ only in their numbers form a group, which runs under vmap.

    Attributes:
        count: Updates so far.
        weights: For each group, its experts' weights along a leading axis.
        states: For each group, its experts' optimizer states along a leading axis.
        shares: Each expert's weight in the mixture, in the order given.
        gap: The discounted sum of the mixture's losses beyond its mix loss, which sets the rate.
        snapshots: With late labels, earlier `(weights, shares)` along one more axis. Else None.
    """

    count: jax.Array  # type: ignore[assignment]
    weights: tuple[PyTree, ...]
    states: tuple[PyTree, ...]
    shares: jax.Array
    gap: jax.Array
    snapshots: MixtureSnapshot | None


class _ExpertGroup(NamedTuple):
    """Experts of one structure, with their recipes' numbers stacked."""

    recipes: base.Recipe
    size: int

    def map(self, function: Callable[..., PyTree], *stacks: PyTree) -> PyTree:
        """Calls `function(optimizer, ...)` for every expert, with its own slice of each stack."""

        def call(recipe: base.Recipe, *slices: PyTree) -> PyTree:
            return function(recipe.build(), *slices)

        return jax.vmap(call, axis_size=self.size)(self.recipes, *stacks)

    def init(self, weights: PyTree) -> PyTree:
        """Returns the experts' initial optimizer states."""
        return self.map(lambda optimizer, params: optimizer.init(params), weights)


class _GroupStep(NamedTuple):
    """A group's weights and optimizer states after a sample, and its losses from before."""

    weights: PyTree
    states: PyTree
    losses: jax.Array


def fixed_share(
    experts: Sequence[optax.GradientTransformation], window: int, *, label_delay: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Runs any optimizers side by side, and plays a weighted mean of their weights.

    With K experts, whose weights w_i lose l_i on a sample, each update is::

        p_i <- (1 - 1 / window) p_i + 1 / (K window)
        p_i <- p_i exp(-l_i / T) / Z      with T = 3 gap / ln(K window)
        gap <- (1 - 1 / window) gap + max(the mixture's loss + T ln Z, 0)
        w   <- sum of p_i w_i             after each expert's own step

    For a convex loss, on any `window` consecutive samples, wherever they lie, it loses at most
    `theory.fixed_share_bound` more than the expert that is best there. It has no rate to tune.

    Put this last in a chain; earlier stages do not reach the experts. An expert whose loss is not
    finite gets no weight, and restarts from the mixture.

    Args:
        experts: The optimizers. To keep the mixture in a domain, give it to each of them.
        window: The number of samples over which performance matters.
        label_delay: By how many samples the labels are late, if they are. The experts are then
            judged by the weights that they had when the sample was scored, roughly, and the
            mixture weights move more slowly. The bound is for labels that come at once.

    Returns:
        An optax transformation, whose state is a `FixedShareState`. Each expert needs its own
        gradient, so `update` needs `value_fn`, the sample's loss as a function of the weights.
        The scan passes it.

    Examples:
        >>> data = np.ones((50, 1)), np.full(50, 4.0)
        >>> mixture = rr.fixed_share([rr.ogd(1e-4), rr.ogd(0.5)], window=20)
        >>> rr.run(mixture, rr.Linear("squared", 1), data).state.opt_state.shares.round(1).tolist()
        [0.0, 1.0]
    """
    is_one_optimizer = hasattr(experts, "update")  # A transformation is a tuple too.
    if not isinstance(experts, list | tuple) or not experts or is_one_optimizer:
        raise errors.InputError(f"experts must be a list of optax transformations: {experts!r}.")
    for expert in experts:
        base.check_optimizer(expert)
    errors.check_number("window", window, positive=True)
    errors.check_count("label_delay", label_delay or 0, least=0)

    recipes = tuple(base.get_recipe(expert) for expert in experts)
    mixture = _make_mixture(recipes, window, base.Static(label_delay or 0))
    expert_domains = [getattr(expert, "domain", None) for expert in experts]
    if all(expert_domains):
        mixture.domain = expert_domains[0]
    return mixture


def _make_mixture(
    experts: tuple[base.Recipe, ...], window: base.Scalar, label_delay: base.Static
) -> base.Rule:
    """Builds `fixed_share` from arguments that can pass through jit."""
    neighbours = [list(run) for _, run in itertools.groupby(experts, jax.tree.structure)]
    groups = [_stack_recipes(recipes) for recipes in neighbours]
    delay = label_delay.value
    num_snapshots = min(delay, _MAX_SNAPSHOTS)

    def init(params: PyTree) -> FixedShareState:
        mixing.refuse_masks("A mixture", params)
        weights = tuple(mixing.replicate(params, group.size) for group in groups)
        states = tuple(group.init(stack) for group, stack in zip(groups, weights, strict=True))
        base.check_state(states)
        mixture_weights = jnp.ones(len(experts)) / len(experts)
        snapshots = None
        if delay > 0:
            snapshots = mixing.replicate(MixtureSnapshot(weights, mixture_weights), num_snapshots)
        return FixedShareState(
            count=base.new_counter(),
            weights=weights,
            states=states,
            shares=mixture_weights,
            gap=jnp.zeros(()),
            snapshots=snapshots,
        )

    def update(
        updates: PyTree,
        state: FixedShareState,
        params: PyTree | None = None,
        *,
        value_fn: base.ValueFn | None = None,
        value: jax.Array | None = None,
        linear: base.LinearSample | None = None,
        **extra_args: object,
    ) -> tuple[PyTree, FixedShareState]:
        del extra_args
        params, value_fn = mixing.require_params_and_value_fn(
            "A mixture", updates, params, value_fn
        )
        steps = [
            _step_group(group, weights, states, value_fn, linear)
            for group, weights, states in zip(groups, state.weights, state.states, strict=True)
        ]
        losses = jnp.concatenate([step.losses for step in steps])

        if delay > 0:
            state, past = _swap_snapshot(state, delay, num_snapshots)
            judged_losses = jnp.concatenate([jax.vmap(value_fn)(stack) for stack in past.weights])
            mixture_loss = value_fn(mixing.weighted_mean(past.mixture_weights, past.weights))
        else:
            judged_losses = losses
            mixture_loss = value_fn(params) if value is None else value

        has_diverged = ~jnp.isfinite(losses)
        mixture_weights, gap = mixing.reweight_adaptively(
            state.shares,
            state.gap,
            jnp.where(has_diverged, jnp.inf, judged_losses),
            mixture_loss,
            window,
            temperature_factor=1 + delay / _DELAY_SCALE,
        )
        weights, states = _restart_diverged_experts(groups, steps, params, has_diverged.any())
        state = state._replace(
            count=base.increment(state.count),
            weights=weights,
            states=states,
            shares=mixture_weights,
            gap=gap,
        )
        return optax.tree.sub(mixing.weighted_mean(mixture_weights, weights), params), state

    def skip(
        params: PyTree, state: FixedShareState, pending: jax.Array
    ) -> tuple[PyTree, FixedShareState]:
        del params  # They are the mean of the experts' weights.

        def skip_expert(rule: base.Rule, weights: PyTree, opt_state: PyTree) -> PyTree:
            assert rule.skip is not None
            return rule.skip(weights, opt_state, pending)

        results = [
            group.map(skip_expert, weights, states)
            for group, weights, states in zip(groups, state.weights, state.states, strict=True)
        ]
        weights, states = zip(*results, strict=True)
        new_params = mixing.weighted_mean(state.shares, weights)
        return new_params, state._replace(weights=weights, states=states)

    recipe = base.Recipe(_make_mixture, (experts, window, label_delay))
    if delay == 0 and all(_can_skip(recipes[0]) for recipes in neighbours):
        return base.make_rule(init, update, recipe, skip=skip, separable=False)
    return base.make_rule(init, update, recipe, separable=False)


def _stack_recipes(recipes: Sequence[base.Recipe]) -> _ExpertGroup:
    stacked = jax.tree.map(lambda *numbers: jnp.asarray(numbers), *recipes)
    return _ExpertGroup(stacked, size=len(recipes))


def _can_skip(recipe: base.Recipe) -> bool:
    optimizer = recipe.build()
    return isinstance(optimizer, base.Rule) and optimizer.skip is not None


def _step_group(
    group: _ExpertGroup,
    weights: PyTree,
    states: PyTree,
    value_fn: base.ValueFn,
    linear: base.LinearSample | None,
) -> _GroupStep:
    """Lets each expert of the group learn from the sample, by the gradient at its own weights."""
    loss_and_gradient = linear.loss_and_gradient if linear else jax.value_and_grad(value_fn)

    def step_expert(
        optimizer: optax.GradientTransformationExtraArgs, params: PyTree, opt_state: PyTree
    ) -> _GroupStep:
        loss, gradient = loss_and_gradient(params)
        extras = base.make_extras(loss, gradient, value_fn, linear)
        updates, opt_state = base.call_update(optimizer, gradient, opt_state, params, extras)
        return _GroupStep(optax.apply_updates(params, updates), opt_state, loss)

    return group.map(step_expert, weights, states)


def _restart_diverged_experts(
    groups: Sequence[_ExpertGroup], steps: Sequence[_GroupStep], params: PyTree, needed: jax.Array
) -> tuple[tuple[PyTree, ...], tuple[PyTree, ...]]:
    """Returns the groups' weights and states, with any diverged expert restarted from `params`."""

    def keep() -> PyTree:
        return tuple(step.weights for step in steps), tuple(step.states for step in steps)

    def restart() -> PyTree:
        results = [
            _restart_group(group, step, params) for group, step in zip(groups, steps, strict=True)
        ]
        weights, states = zip(*results, strict=True)
        return weights, states

    return loops.choose(needed, restart, keep)


def _restart_group(group: _ExpertGroup, step: _GroupStep, params: PyTree) -> tuple[PyTree, PyTree]:
    """Returns the group's weights and states, begun afresh wherever the loss was not finite."""

    def reset(fresh: jax.Array, old: jax.Array) -> jax.Array:
        # On the few features that a sparse scan shows, `init` may choose another form of state.
        if fresh.shape != old.shape:
            return jnp.nan_to_num(old)
        return fresh

    fresh_weights = mixing.replicate(params, group.size)
    fresh_states = jax.tree.map(reset, group.init(fresh_weights), step.states)
    return jax.vmap(optax.tree.where)(
        jnp.isfinite(step.losses), (step.weights, step.states), (fresh_weights, fresh_states)
    )


def _swap_snapshot(
    state: FixedShareState, delay: int, num_snapshots: int
) -> tuple[FixedShareState, MixtureSnapshot]:
    """Takes out the snapshot of about `delay` updates ago, and stores the present one when due.

    Until there is one that old, the present one stands in: the initial experts are all alike.
    """
    stride = round(delay / num_snapshots)
    slot = state.count // stride % num_snapshots
    present = MixtureSnapshot(state.weights, state.shares)
    past = pytrees.take(state.snapshots, slot)
    to_store = optax.tree.where((state.count + 1) % stride == 0, present, past)
    snapshots = jax.tree.map(
        lambda stack, entry: jax.lax.dynamic_update_index_in_dim(stack, entry, slot, 0),
        state.snapshots,
        to_store,
    )
    recalled = optax.tree.where(state.count < stride * num_snapshots, present, past)
    return state._replace(snapshots=snapshots), recalled
