"""Mixtures of gradient descents for a drifting comparator: Ader and Sword++, and SAOL.

Each has room for a fixed number of experts, and those that the horizon does not call for have no
share. So the horizon can be traced.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base, mixing

_EXPERTS = 16
_LONGEST = 2**24
_RUNGS = np.arange(_EXPERTS)


class AderState(NamedTuple):
    """The experts' weights along a leading axis, and their losses times the mixture's rate."""

    count: jax.Array  # type: ignore[assignment]
    weights: PyTree
    losses: jax.Array


class SwordState(NamedTuple):
    """State of `sword`.

    Attributes:
        weights: Those that the experts play, and `centres` those before their optimistic step.
        losses: Their total surrogate losses, with each one's latest move paid for.
        gradient: The last, and `variation` the sum of its squared changes.
    """

    count: jax.Array  # type: ignore[assignment]
    weights: PyTree
    centres: PyTree
    losses: jax.Array
    gradient: PyTree
    variation: jax.Array


class SAOLState(NamedTuple):
    """Per length of interval: its expert's weights, squared gradients and wealth.

    All begin at `start`.
    """

    count: jax.Array  # type: ignore[assignment]
    start: PyTree
    weights: PyTree
    squares: jax.Array
    wealth: jax.Array


def ader(
    domain: domains.Domain,
    horizon: int,
    gradient_bound: float,
    meta_rate: optax.ScalarOrSchedule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Ader (Zhang, Lu and Zhou, 2018): Hedge over OGDs, whose steps double from `D / (G sqrt T)`.

        w_i <- project(w_i - eta_i grad f(w_i))
        p_i <- p_i exp(-alpha f(w_i)) / Z,  from p_i = C / (i (i + 1))

    For convex losses, the regret of T samples against any path of length P is at most
    `3 G sqrt(T (7 D^2 + 4 D P)) / 2 + G D sqrt(2 T) (1 + 2 ln(K + 1)) / 4`, with K experts. The
    steps go on past `D / G`. It needs `value_fn`, which the scan passes.

    Args:
        domain: The set of weights, whose diameter is D.
        horizon: T, up to 2^24.
        gradient_bound: G, the largest norm of a gradient.
        meta_rate: alpha. The default is the paper's `sqrt(8 / T) / (G D)`, which the bound is for.

    >>> data, rule = (np.ones((500, 1)), np.full(500, 0.5)), rr.ader(rr.Ball(1.0), 500, 2.0)
    >>> round(float(rr.run(rule, rr.Linear("squared", 1), data).params[0, 0]), 3)
    0.5
    """
    _check("ader", domain, horizon, gradient_bound)

    def init(params: PyTree) -> AderState:
        return AderState(base.new_counter(), _experts("ader", params), jnp.zeros(_EXPERTS))

    def update(
        updates: PyTree,
        state: AderState,
        params: PyTree = None,
        *,
        value_fn: Callable[..., Any] | None = None,
        **_: Any,
    ) -> tuple[PyTree, AderState]:
        params, value_fn = mixing.required_value_fn("ader", updates, params, value_fn)
        diameter = _diameter(domain, params)
        steps, used = _ladder(diameter, horizon, gradient_bound)
        values, gradients = jax.vmap(jax.value_and_grad(value_fn))(state.weights)
        usual = (8 / horizon) ** 0.5 / (gradient_bound * diameter)
        rate = usual if meta_rate is None else base.step_size(meta_rate, state.count)
        losses = _from_least(state.losses + rate * values, used).astype(state.losses.dtype)
        weights = _descended(domain, state.weights, steps, gradients)
        shares, _mix = mixing.posterior(
            used / jnp.asarray((_RUNGS + 1.0) * (_RUNGS + 2)), losses, 1.0
        )
        return _towards(shares, weights, params), AderState(_next(state.count), weights, losses)

    return base.rule(init, update, base.Recipe(ader, (domain, horizon, gradient_bound, meta_rate)))


def sword(
    domain: domains.Domain, horizon: int, gradient_bound: float, smoothness: float
) -> optax.GradientTransformationExtraArgs:
    """Sword++ (Zhao, Zhang, Zhang and Zhou, 2024): optimistic Hedge over optimistic OGDs.

        c_i <- project(c_i - eta_i g);  w_i <- project(c_i - eta_i g)
        p_i ~ exp(-epsilon (sum of l_i + m_i)),  l_i = <g, w_i> + 2 L |w_i - its last|^2

    All use the one gradient g at the mixture, and m is the next l if g stayed. The steps are
    `ader`'s, and `epsilon = min(1 / (8 D^2 L), sqrt(ln K / V) / D)`, where V sums the squared
    changes of g. For smooth convex losses, the regret against a path of length P is of the order
    `sqrt((1 + P + V) (1 + P))`, so it is small where the losses change slowly.

    Args:
        domain: As for `ader`, and likewise `horizon` and `gradient_bound`.
        horizon: T.
        gradient_bound: G.
        smoothness: L, the Lipschitz constant of the gradients.

    >>> data, rule = (np.ones((500, 1)), np.full(500, 0.5)), rr.sword(rr.Ball(1.0), 500, 2.0, 1.0)
    >>> round(float(rr.run(rule, rr.Linear("squared", 1), data).params[0, 0]), 2)
    0.5
    """
    _check("sword", domain, horizon, gradient_bound)
    errors.check_number("smoothness", smoothness, positive=True)

    def init(params: PyTree) -> SwordState:
        weights, zeros = _experts("sword", params), optax.tree.zeros_like(params)
        return SwordState(
            base.new_counter(),
            weights,
            _experts("sword", params),
            jnp.zeros(_EXPERTS),
            zeros,
            jnp.zeros(()),
        )

    def update(
        updates: PyTree, state: SwordState, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, SwordState]:
        base.check_gradient(updates, base.require_params(params, "sword"))
        diameter, gradients = _diameter(domain, params), mixing.repeated(updates, _EXPERTS)
        steps, used = _ladder(diameter, horizon, gradient_bound)
        centres = _descended(domain, state.centres, steps, gradients)
        weights = _descended(domain, centres, steps, gradients)
        along = jax.vmap(optax.tree.vdot, (None, 0))
        moves = _squares(optax.tree.sub(weights, state.weights))
        losses = state.losses + along(updates, state.weights) + 2 * smoothness * moves
        losses = _from_least(losses, used).astype(state.losses.dtype)
        change = optax.tree.norm(optax.tree.sub(updates, state.gradient), squared=True)
        variation = (state.variation + change).astype(state.variation.dtype)
        temperature = jnp.maximum(
            8 * diameter**2 * smoothness,
            diameter * jnp.sqrt((variation + 1e-30) / jnp.log(used.sum())),
        )
        shares, _mix = mixing.posterior(
            used / used.sum(), losses + along(updates, weights), temperature
        )
        after = SwordState(_next(state.count), weights, centres, losses, updates, variation)
        return _towards(shares, weights, params), after

    return base.rule(
        init, update, base.Recipe(sword, (domain, horizon, gradient_bound, smoothness))
    )


def saol(
    domain: domains.Domain, horizon: int, gradient_bound: float
) -> optax.GradientTransformationExtraArgs:
    """The strongly adaptive learner (Daniely, Gonen and Shalev-Shwartz, 2015).

    For each power of two n, from `log2(T)^2` to T, an expert starts afresh every n samples, with
    the wealth `eta = min(1/2, 1 / sqrt n)`. It plays their mean, weighted by wealth:

        w_i <- project(w_i - D grad f(w_i) / (2 sqrt(G^2 + its squared gradients so far)))
        wealth_i <- wealth_i (1 + eta_i (f(w) - f(w_i)) / (G D))

    For convex losses, the regret in any window of N samples that ends by sample t is at most
    `G D ((20 + 40 log2(t + 1)) sqrt N + 4 log2(T)^2)`; the last term is for its two ends, which are
    too short for any expert. It needs `value_fn`, which the scan passes.

    Args:
        domain: The set of weights, whose diameter is D.
        horizon: T, up to 2^24.
        gradient_bound: G, the largest norm of a gradient.

    >>> data, rule = (np.ones((500, 1)), np.full(500, 0.5)), rr.saol(rr.Ball(1.0), 500, 2.0)
    >>> round(float(rr.run(rule, rr.Linear("squared", 1), data).params[0, 0]), 3)
    0.5
    """
    _check("saol", domain, horizon, gradient_bound)

    def intervals() -> tuple[jax.Array, jax.Array]:
        """Each one's length, and its rate; which is 0 if the horizon does not call for it."""
        least = jnp.ceil(2 * jnp.log2(jnp.log2(jnp.maximum(horizon, 2) * 1.0)) - 1e-4).astype(
            jnp.int32
        )
        lengths = 1 << (least + _RUNGS.astype(np.int32))
        return lengths, ((lengths <= horizon) | (_RUNGS == 0)) * jnp.minimum(
            1 / 2, jax.lax.rsqrt(1.0 * lengths)
        )

    def init(params: PyTree) -> SAOLState:
        start, zeros = jax.tree.map(jnp.array, params), jnp.zeros(_EXPERTS)
        return SAOLState(
            base.new_counter(), start, _experts("saol", params), zeros, intervals()[1] + zeros
        )

    def update(
        updates: PyTree,
        state: SAOLState,
        params: PyTree = None,
        *,
        value_fn: Callable[..., Any] | None = None,
        **_: Any,
    ) -> tuple[PyTree, SAOLState]:
        params, value_fn = mixing.required_value_fn("saol", updates, params, value_fn)
        (lengths, rates), diameter = intervals(), _diameter(domain, params)
        values, gradients = jax.vmap(jax.value_and_grad(value_fn))(state.weights)
        regrets = jnp.clip((value_fn(params) - values) / (gradient_bound * diameter), -1, 1)
        squares, count = state.squares + _squares(gradients), _next(state.count)
        weights = _descended(
            domain,
            state.weights,
            diameter / 2 * jax.lax.rsqrt(gradient_bound**2 + squares),
            gradients,
        )
        going = weights, squares, state.wealth * (1 + rates * regrets)
        fresh = mixing.repeated(state.start, _EXPERTS), jnp.zeros_like(squares), rates
        weights, squares, wealth = jax.vmap(optax.tree.where)(
            count & (lengths - 1) == 0, fresh, going
        )
        after = SAOLState(
            count, state.start, weights, *(x.astype(state.wealth.dtype) for x in (squares, wealth))
        )
        return _towards(wealth / wealth.sum(), weights, params), after

    return base.rule(init, update, base.Recipe(saol, (domain, horizon, gradient_bound)))


def _check(name: str, domain: Any, horizon: Any, gradient_bound: Any) -> None:
    if not isinstance(domain, domains.Domain):
        raise errors.InputError(
            f"{name} needs a domain, such as Ball(1.0), or domain.kind=ball in a config."
        )
    errors.check_number("horizon", horizon, positive=True, below=_LONGEST + 1)
    errors.check_number("gradient_bound", gradient_bound, positive=True)


def _experts(name: str, params: PyTree) -> PyTree:
    mixing.refuse_masks(name, params)
    return mixing.repeated(params, _EXPERTS)


def _diameter(domain: domains.Domain, params: PyTree) -> Any:
    return 2 * domain.reach(optax.tree.size(params))


def _ladder(diameter: Any, horizon: Any, gradient_bound: Any) -> tuple[jax.Array, jax.Array]:
    """The steps, and which are used: all up to the first that is past `D / G`."""
    shares = jnp.asarray(2.0**_RUNGS) / horizon**0.5
    return shares * diameter / gradient_bound, shares <= 2


def _descended(
    domain: domains.Domain, weights: PyTree, steps: jax.Array, gradients: PyTree
) -> PyTree:
    def one(own: PyTree, step: jax.Array, gradient: PyTree) -> PyTree:
        return domain.project(optax.tree.add(own, base.descend(gradient, step, None, None)))

    return jax.vmap(one)(weights, steps, gradients)


def _squares(trees: PyTree) -> jax.Array:
    return jax.vmap(lambda x: optax.tree.norm(x, squared=True))(trees)


def _from_least(losses: jax.Array, used: jax.Array) -> jax.Array:
    """Only their differences matter, and those would be rounded away as the totals grow."""
    return jnp.where(used, losses - jnp.where(used, losses, jnp.inf).min(), 0)


def _towards(shares: jax.Array, weights: PyTree, params: PyTree) -> PyTree:
    return optax.tree.sub(mixing.weighted_mean(shares, [weights]), params)


def _next(count: jax.Array) -> jax.Array:
    return count + 1  # It may wrap around: SAOL needs only its last bits.
