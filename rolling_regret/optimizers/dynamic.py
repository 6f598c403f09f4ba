"""Mixtures of gradient descents for a drifting comparator: Ader, Sword++ and SAOL.

Each has room for a fixed number of experts, and those that the horizon does not call for have no
weight in the mixture. So the horizon can be traced.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from rolling_regret import domains
from rolling_regret._core import errors, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base, mixing

_NUM_EXPERTS = 16
_MAX_HORIZON = 2**24  # So many experts suffice for this.
_INDICES = np.arange(_NUM_EXPERTS)


@serialise.stored("count", "weights", "losses", "max_gradient_norm")
class AderState(NamedTuple):
    """State of `ader`.

    Attributes:
        count: Updates so far, for schedules.
        weights: The experts' weights, along a leading axis.
        losses: Their total losses times the mixture's rate, less the leader's.
        max_gradient_norm: The largest so far, to check `gradient_bound` against.
    """

    count: jax.Array  # type: ignore[assignment]
    weights: PyTree
    losses: jax.Array
    max_gradient_norm: jax.Array


@serialise.stored(
    "count", "weights", "centres", "losses", "gradient", "variation", "max_gradient_norm"
)
class SwordState(NamedTuple):
    """State of `sword`.

    Attributes:
        count: Updates so far.
        weights: The weights that the experts play, along a leading axis.
        centres: Their weights before the optimistic step.
        losses: Their total surrogate losses, with each one's latest move paid for.
        gradient: The last gradient.
        variation: The sum of the gradient's squared changes.
        max_gradient_norm: The largest so far, to check `gradient_bound` against.
    """

    count: jax.Array  # type: ignore[assignment]
    weights: PyTree
    centres: PyTree
    losses: jax.Array
    gradient: PyTree
    variation: jax.Array
    max_gradient_norm: jax.Array


@serialise.stored("count", "start", "weights", "squares", "wealth", "max_gradient_norm")
class SAOLState(NamedTuple):
    """State of `saol`, which has one expert for each length of interval.

    Attributes:
        count: Updates so far. It may wrap around, as only its last bits are needed.
        start: The weights from which every expert begins.
        weights: The experts' weights, along a leading axis.
        squares: Each expert's sum of squared gradient norms in its current interval.
        wealth: Each expert's weight in the mixture, before normalising.
        max_gradient_norm: The largest so far, to check `gradient_bound` against.
    """

    count: jax.Array  # type: ignore[assignment]
    start: PyTree
    weights: PyTree
    squares: jax.Array
    wealth: jax.Array
    max_gradient_norm: jax.Array


def ader(
    domain: domains.Domain,
    horizon: int,
    gradient_bound: float,
    meta_rate: optax.ScalarOrSchedule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Ader (Zhang, Lu and Zhou, 2018): Hedge over OGDs, whose steps double from `D / (G sqrt T)`.

    It plays the mean of the experts' weights w_i, weighted by p_i. With the sample's loss f::

        w_i <- project(w_i - eta_i grad f(w_i))
        p_i <- p_i exp(-alpha f(w_i)) / Z,  from p_i = C / (i (i + 1))

    For convex losses, the regret of T samples against any path of length P is at most
    `3 G sqrt(T (7 D^2 + 4 D P)) / 2 + G D sqrt(2 T) (1 + 2 ln(K + 1)) / 4`, with K experts. The
    steps go on past `D / G`.

    Args:
        domain: The set of weights, whose diameter is D.
        horizon: The number of samples T, up to 2^24.
        gradient_bound: G, the largest norm of a gradient.
        meta_rate: The mixture's rate alpha, or a schedule. The default is the paper's
            `sqrt(8 / T) / (G D)`, which the bound is for.

    Returns:
        An optax transformation, whose `update` needs `value_fn`. The scan passes it.

    Examples:
        >>> data = np.ones((500, 1)), np.full(500, 0.5)
        >>> optimizer = rr.ader(rr.Ball(1.0), horizon=500, gradient_bound=2.0)
        >>> round(float(rr.run(optimizer, rr.Linear("squared", 1), data).params[0, 0]), 3)
        0.5
    """
    _check_settings("ader", domain, horizon, gradient_bound)

    def init(params: PyTree) -> AderState:
        return AderState(
            count=base.new_counter(),
            weights=_init_experts("ader", params),
            losses=jnp.zeros(_NUM_EXPERTS),
            max_gradient_norm=jnp.zeros(()),
        )

    def update(
        updates: PyTree,
        state: AderState,
        params: PyTree | None = None,
        *,
        value_fn: base.ValueFn | None = None,
        **extra_args: object,
    ) -> tuple[PyTree, AderState]:
        del extra_args
        params, value_fn = mixing.require_params_and_value_fn("ader", updates, params, value_fn)
        diameter = _diameter(domain, params)
        step_sizes, is_used = _step_size_grid(diameter, horizon, gradient_bound)
        values, gradients = jax.vmap(jax.value_and_grad(value_fn))(state.weights)
        if meta_rate is None:
            rate = (8 / horizon) ** 0.5 / (gradient_bound * diameter)
        else:
            rate = base.value_at(meta_rate, state.count)
        losses = _subtract_min(state.losses + rate * values, is_used).astype(state.losses.dtype)
        weights = _step_experts(domain, state.weights, step_sizes, gradients)
        prior = is_used / jnp.asarray((_INDICES + 1.0) * (_INDICES + 2))
        mixture_weights, _ = mixing.reweight(prior, losses, temperature=1.0)
        steps = _step_to_mean(mixture_weights, weights, params)
        largest = _update_max_norm(state.max_gradient_norm, is_used * _squared_norms(gradients))
        return steps, AderState(state.count + 1, weights, losses, largest)

    recipe = base.Recipe(ader, (domain, horizon, gradient_bound, meta_rate))
    return base.make_rule(init, update, recipe)


def sword(
    domain: domains.Domain, horizon: int, gradient_bound: float, smoothness: float
) -> optax.GradientTransformationExtraArgs:
    """Sword++ (Zhao, Zhang, Zhang and Zhou, 2024): optimistic Hedge over optimistic OGDs.

    It plays the mean of the experts' weights w_i, weighted by p_i. All the experts use the one
    gradient g at that mean::

        c_i <- project(c_i - eta_i g);  w_i <- project(c_i - eta_i g)
        p_i ~ exp(-epsilon (sum of l_i + m_i)),  l_i = <g, w_i> + 2 L |w_i - its last|^2

    Here m is the next l if g stayed. The steps are `ader`'s, and
    `epsilon = min(1 / (8 D^2 L), sqrt(ln K / V) / D)`, where V sums the squared changes of g. For
    smooth convex losses, the regret against a path of length P is of the order
    `sqrt((1 + P + V) (1 + P))`, so it is small where the losses change slowly.

    Args:
        domain: The set of weights, whose diameter is D.
        horizon: The number of samples T, up to 2^24.
        gradient_bound: G, the largest norm of a gradient.
        smoothness: L, the Lipschitz constant of the gradients.

    Returns:
        An optax transformation, whose `update` needs the weights.

    Examples:
        >>> data = np.ones((500, 1)), np.full(500, 0.5)
        >>> optimizer = rr.sword(rr.Ball(1.0), horizon=500, gradient_bound=2.0, smoothness=1.0)
        >>> round(float(rr.run(optimizer, rr.Linear("squared", 1), data).params[0, 0]), 2)
        0.5
    """
    _check_settings("sword", domain, horizon, gradient_bound)
    errors.check_number("smoothness", smoothness, positive=True)

    def init(params: PyTree) -> SwordState:
        return SwordState(
            count=base.new_counter(),
            weights=_init_experts("sword", params),
            centres=_init_experts("sword", params),
            losses=jnp.zeros(_NUM_EXPERTS),
            gradient=optax.tree.zeros_like(params),
            variation=jnp.zeros(()),
            max_gradient_norm=jnp.zeros(()),
        )

    def update(
        updates: PyTree, state: SwordState, params: PyTree | None = None, **extra_args: object
    ) -> tuple[PyTree, SwordState]:
        del extra_args
        params = base.require_params(params, "sword")
        base.check_gradient(updates, params)
        diameter = _diameter(domain, params)
        gradients = mixing.replicate(updates, _NUM_EXPERTS)
        step_sizes, is_used = _step_size_grid(diameter, horizon, gradient_bound)
        centres = _step_experts(domain, state.centres, step_sizes, gradients)
        weights = _step_experts(domain, centres, step_sizes, gradients)

        def linear_losses(experts: PyTree) -> jax.Array:
            return jax.vmap(optax.tree.vdot, in_axes=(None, 0))(updates, experts)

        moves = _squared_norms(optax.tree.sub(weights, state.weights))
        losses = state.losses + linear_losses(state.weights) + 2 * smoothness * moves
        losses = _subtract_min(losses, is_used).astype(state.losses.dtype)

        change = optax.tree.norm(optax.tree.sub(updates, state.gradient), squared=True)
        variation = (state.variation + change).astype(state.variation.dtype)
        temperature = jnp.maximum(
            8 * diameter**2 * smoothness,
            diameter * jnp.sqrt((variation + 1e-30) / jnp.log(is_used.sum())),
        )
        prior = is_used / is_used.sum()
        mixture_weights, _ = mixing.reweight(prior, losses + linear_losses(weights), temperature)
        largest = _update_max_norm(state.max_gradient_norm, optax.tree.norm(updates, squared=True))
        new_state = SwordState(
            state.count + 1, weights, centres, losses, updates, variation, largest
        )
        return _step_to_mean(mixture_weights, weights, params), new_state

    recipe = base.Recipe(sword, (domain, horizon, gradient_bound, smoothness))
    return base.make_rule(init, update, recipe)


def saol(
    domain: domains.Domain, horizon: int, gradient_bound: float
) -> optax.GradientTransformationExtraArgs:
    """The strongly adaptive learner (Daniely, Gonen and Shalev-Shwartz, 2015).

    For each power of two n, from `log2(T)^2` to T, an expert starts afresh every n samples, with
    the wealth `eta = min(1/2, 1 / sqrt n)`. It plays their mean, weighted by wealth::

        w_i <- project(w_i - D grad f(w_i) / (2 sqrt(G^2 + its squared gradients so far)))
        wealth_i <- wealth_i (1 + eta_i (f(w) - f(w_i)) / (G D))

    For convex losses, the regret in any window of N samples that ends by sample t is at most
    `G D ((20 + 40 log2(t + 1)) sqrt N + 4 log2(T)^2)`; the last term is for its two ends, which are
    too short for any expert.

    Args:
        domain: The set of weights, whose diameter is D.
        horizon: The number of samples T, up to 2^24.
        gradient_bound: G, the largest norm of a gradient.

    Returns:
        An optax transformation, whose `update` needs `value_fn`. The scan passes it.

    Examples:
        >>> data = np.ones((500, 1)), np.full(500, 0.5)
        >>> optimizer = rr.saol(rr.Ball(1.0), horizon=500, gradient_bound=2.0)
        >>> round(float(rr.run(optimizer, rr.Linear("squared", 1), data).params[0, 0]), 3)
        0.5
    """
    _check_settings("saol", domain, horizon, gradient_bound)

    def init(params: PyTree) -> SAOLState:
        zeros = jnp.zeros(_NUM_EXPERTS)
        _, rates = _plan_intervals(horizon)
        return SAOLState(
            count=base.new_counter(),
            start=jax.tree.map(jnp.array, params),
            weights=_init_experts("saol", params),
            squares=zeros,
            wealth=rates + zeros,  # The sum has the type of the other arrays.
            max_gradient_norm=jnp.zeros(()),
        )

    def update(
        updates: PyTree,
        state: SAOLState,
        params: PyTree | None = None,
        *,
        value_fn: base.ValueFn | None = None,
        **extra_args: object,
    ) -> tuple[PyTree, SAOLState]:
        del extra_args
        params, value_fn = mixing.require_params_and_value_fn("saol", updates, params, value_fn)
        lengths, rates = _plan_intervals(horizon)
        diameter = _diameter(domain, params)
        values, gradients = jax.vmap(jax.value_and_grad(value_fn))(state.weights)
        regrets = jnp.clip((value_fn(params) - values) / (gradient_bound * diameter), -1, 1)
        squares = state.squares + _squared_norms(gradients)
        count = state.count + 1
        step_sizes = diameter / 2 * jax.lax.rsqrt(gradient_bound**2 + squares)
        weights = _step_experts(domain, state.weights, step_sizes, gradients)
        wealth = state.wealth * (1 + rates * regrets)

        interval_ends = count & (lengths - 1) == 0  # The lengths are powers of two.
        restart = jax.vmap(optax.tree.where)
        weights = restart(interval_ends, mixing.replicate(state.start, _NUM_EXPERTS), weights)
        squares = restart(interval_ends, jnp.zeros_like(squares), squares)
        wealth = restart(interval_ends, rates, wealth)

        dtype = state.wealth.dtype
        largest = _update_max_norm(state.max_gradient_norm, (rates > 0) * _squared_norms(gradients))
        state = SAOLState(
            count, state.start, weights, squares.astype(dtype), wealth.astype(dtype), largest
        )
        return _step_to_mean(wealth / wealth.sum(), weights, params), state

    return base.make_rule(init, update, base.Recipe(saol, (domain, horizon, gradient_bound)))


def get_max_gradient_norm(opt_state: PyTree) -> float | None:
    """Returns the largest gradient that one of these learners has met. None for any other."""
    if isinstance(opt_state, AderState | SwordState | SAOLState):
        return float(opt_state.max_gradient_norm)
    return None


def _update_max_norm(before: jax.Array, squared_norms: ArrayLike) -> jax.Array:
    norm = jnp.sqrt(jax.lax.stop_gradient(jnp.max(squared_norms)))
    return jnp.maximum(before, norm).astype(before.dtype)


def _plan_intervals(horizon: int) -> tuple[jax.Array, jax.Array]:
    """Returns each SAOL expert's length of interval, and its rate, which is 0 if it is unused."""
    log_horizon = jnp.log2(jnp.maximum(horizon, 2) * 1.0)
    # The margin keeps rounding from pushing a whole number up to the next.
    min_exponent = jnp.ceil(2 * jnp.log2(log_horizon) - 1e-4).astype(jnp.int32)
    lengths = 1 << (min_exponent + _INDICES.astype(np.int32))
    is_used = (lengths <= horizon) | (_INDICES == 0)
    return lengths, is_used * jnp.minimum(1 / 2, jax.lax.rsqrt(1.0 * lengths))


def _check_settings(name: str, domain: object, horizon: object, gradient_bound: object) -> None:
    if not isinstance(domain, domains.Domain):
        raise errors.InputError(
            f"{name} needs a domain, such as Ball(1.0), or domain.kind=ball in a config."
        )
    errors.check_number("horizon", horizon, positive=True, below=_MAX_HORIZON + 1)
    errors.check_number("gradient_bound", gradient_bound, positive=True)


def _init_experts(name: str, params: PyTree) -> PyTree:
    mixing.refuse_masks(name, params)
    return mixing.replicate(params, _NUM_EXPERTS)


def _diameter(domain: domains.Domain, params: PyTree) -> base.Scalar:
    return 2 * domain.reach(optax.tree.size(params))


def _step_size_grid(
    diameter: base.Scalar, horizon: int, gradient_bound: float
) -> tuple[jax.Array, jax.Array]:
    """Returns the step sizes, and which are used: all up to the first that is past `D / G`."""
    relative_steps = jnp.asarray(2.0**_INDICES) / horizon**0.5
    return relative_steps * diameter / gradient_bound, relative_steps <= 2


def _step_experts(
    domain: domains.Domain, weights: PyTree, step_sizes: jax.Array, gradients: PyTree
) -> PyTree:
    """Returns each expert's weights after a projected gradient step."""

    def step_expert(params: PyTree, step_size: jax.Array, gradient: PyTree) -> PyTree:
        return domain.project(optax.tree.add(params, base.descend(gradient, step_size)))

    return jax.vmap(step_expert)(weights, step_sizes, gradients)


def _squared_norms(experts: PyTree) -> jax.Array:
    return jax.vmap(lambda tree: optax.tree.norm(tree, squared=True))(experts)


def _subtract_min(losses: jax.Array, is_used: jax.Array) -> jax.Array:
    """Keeps only the losses' differences, which would be rounded away as the totals grow."""
    min_loss = jnp.where(is_used, losses, jnp.inf).min()
    return jnp.where(is_used, losses - min_loss, 0)


def _step_to_mean(mixture_weights: jax.Array, experts: PyTree, params: PyTree) -> PyTree:
    """Returns the update that takes `params` to the experts' weighted mean."""
    return optax.tree.sub(mixing.weighted_mean(mixture_weights, [experts]), params)
