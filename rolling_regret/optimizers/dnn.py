"""DnnGD and DnnAdam, the paper's Algorithms 3 and 4, with the projections of its appendix A.1.

Both train a two-layer network `{"w1": (n,), "w2": (n, d)}`, whose function stays the same when
`w1` is multiplied and `w2` divided by one positive number. Beyond the paper, `w1` may have a row
for each of k outputs, and there may be biases: `b2` is one more column of `w2`, and `b1` is never
rescaled. `layers.py` finds all of those in a Flax or Equinox module.
"""

import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret import domains
from rolling_regret._core import errors, numerics, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import averages, base, layers
from rolling_regret.optimizers.layers import Layers

_HIDDEN_LAYER = ("w2", "b2")


@serialise.stored("count")
class DnnGDState(NamedTuple):
    """State of `dnn_gd`.

    Attributes:
        count: Updates so far, for schedules.
    """

    count: jax.Array  # type: ignore[assignment]


@serialise.stored("count", "m", "v", "vhat")
class DnnAdamState(NamedTuple):
    """State of `dnn_adam`.

    Attributes:
        count: Updates so far, for schedules and the fading momentum.
        m: Moving average of the gradient.
        v: Moving average of its square.
        vhat: The largest `v` so far. `vhat["w2"]` has one entry per feature (step 10).
    """

    count: jax.Array  # type: ignore[assignment]
    m: Layers
    v: Layers
    vhat: Layers


class _Constraints(NamedTuple):
    """The norm of `w1` for one output, the set for `theta`, and the limit on the norm of `w2`."""

    radius: float
    domain: domains.Domain | None
    alpha: float | None


def dnn_gd(
    learning_rate: optax.ScalarOrSchedule,
    xi: float = 1.0,
    domain: domains.Domain | None = None,
    alpha: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Deep network gradient descent (Fang and Klabjan 2019, Algorithm 3).

    After a gradient step, `w1` is rescaled to a fixed radius, and `w2` inversely::

        w1, w2 <- w1 - eta * g1, w2 - eta * g2
        c       = |w1| / r      with r = sqrt(1/2 + xi)
        w1, w2 <- w1 / c, w2 * c

    With k outputs the radius is `r * sqrt(k)`. The weights are a `Network`'s, or two dense layers
    of Flax or Equinox with a ReLU between them.

    Args:
        learning_rate: The step size eta, or a schedule.
        xi: Sets the radius of `w1`.
        domain: A set for the network's linear map, `theta = w2^T w1`.
        alpha: A limit on the Frobenius norm of `w2`. It needs a domain within `alpha * r` of zero.

    Returns:
        An optax transformation, whose state is a `DnnGDState`. Put it last in a chain.

    Examples:
        >>> params = {"w1": jnp.array([3.0, 4.0]), "w2": jnp.ones((2, 1))}
        >>> optimizer = rr.dnn_gd(0.1, xi=0.5)
        >>> gradient = optax.tree.zeros_like(params)
        >>> updates, _ = optimizer.update(gradient, optimizer.init(params), params)
        >>> optax.apply_updates(params, updates)["w2"].tolist()
        [[5.0], [5.0]]
    """
    _check_settings(learning_rate, xi, domain, alpha)
    constraints = _Constraints(radius=(0.5 + xi) ** 0.5, domain=domain, alpha=alpha)

    def init(params: PyTree) -> DnnGDState:
        _check_params(params, constraints)
        return DnnGDState(count=base.new_counter())

    def update(
        updates: PyTree, state: DnnGDState, params: PyTree | None = None, **extra_args: object
    ) -> tuple[PyTree, DnnGDState]:
        del extra_args
        step_size = base.value_at(learning_rate, state.count)
        gradient = _read_gradient(updates, params)
        steps = _descend(params, gradient, step_size, constraints, metric=None)
        return steps, DnnGDState(count=base.increment(state.count))

    return base.make_rule(init, update, base.Recipe(dnn_gd, (learning_rate, xi, domain, alpha)))


def dnn_adam(
    learning_rate: optax.ScalarOrSchedule,
    b11: float = 0.8,
    b12: float = 0.8,
    b21: float = 0.81,
    b22: float = 0.81,
    gamma1: float = 0.99,
    gamma2: float = 0.99,
    xi: float = 1.0,
    domain: domains.Domain | None = None,
    alpha: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Deep network Adam (Fang and Klabjan 2019, Algorithm 4).

    Each layer takes ConvgAdam's step, except that momentum fades, and that all hidden units of `w2`
    share one `vhat` per feature. At update k, with that layer's b1, b2 and gamma::

        m    <- b1 gamma^k * m + (1 - b1 gamma^k) * g
        v    <- b2 * v + (1 - b2) * g^2
        vhat <- max(vhat, v)
        w    <- w - eta * m / sqrt(vhat)

    Then the layers are rescaled as in `dnn_gd`, with `r = sqrt((1/2 + xi) / (1 - b12))`.

    Args:
        learning_rate: The step size eta, or a schedule.
        b11: Momentum of `w1` at the first update. At update k it is `b11 * gamma1**k`.
        b12: The same for `w2`, with `gamma2`.
        b21: Decay of the squared gradient's average for `w1`.
        b22: The same for `w2`.
        gamma1: How fast the momentum of `w1` fades.
        gamma2: The same for `w2`.
        xi: Sets the radius of `w1`.
        domain: A set for `theta = w2^T w1`, projected onto in the norm weighted by `sqrt(vhat)`.
        alpha: A limit on the Frobenius norm of `w2`. It needs a domain within `alpha * r` of zero.

    Returns:
        An optax transformation, whose state is a `DnnAdamState`. Put it last in a chain.

    Examples:
        >>> state = rr.dnn_adam(0.01).init({"w1": jnp.ones(8), "w2": jnp.zeros((8, 3))})
        >>> state.v["w2"].shape, state.vhat["w2"].shape
        ((8, 3), (3,))
    """
    _check_settings(learning_rate, xi, domain, alpha)
    for name, decay in {"b11": b11, "b12": b12, "b21": b21, "b22": b22}.items():
        averages.check_decay(name, decay)
    for name, fade in {"gamma1": gamma1, "gamma2": gamma2}.items():
        errors.check_number(name, fade, positive=True)
        averages.check_decay(name, fade)
    constraints = _Constraints(radius=((0.5 + xi) / (1 - b12)) ** 0.5, domain=domain, alpha=alpha)

    def init(params: PyTree) -> DnnAdamState:
        _check_params(params, constraints)
        weights = layers.from_tree(params)
        return DnnAdamState(
            count=base.new_counter(),
            m=averages.zeros_like(weights),
            v=averages.zeros_like(weights),
            vhat=_max_over_hidden_units(averages.zeros_like(weights)),
        )

    def update(
        updates: PyTree, state: DnnAdamState, params: PyTree | None = None, **extra_args: object
    ) -> tuple[PyTree, DnnAdamState]:
        del extra_args
        gradient = _read_gradient(updates, params)
        k = state.count.astype(state.m["w1"].dtype)
        momenta = {}
        decays = {}
        for name in gradient:
            if name in _HIDDEN_LAYER:
                momenta[name] = b12 * gamma2**k
                decays[name] = b22
            else:
                momenta[name] = b11 * gamma1**k
                decays[name] = b21

        m = jax.tree.map(averages.update_first_moment, state.m, gradient, momenta)
        v = jax.tree.map(averages.update_second_moment, state.v, gradient, decays)
        vhat = jax.tree.map(jnp.maximum, state.vhat, _max_over_hidden_units(v))
        direction = {
            name: averages.normalise(m[name], jnp.broadcast_to(vhat[name], m[name].shape))
            for name in m
        }
        step_size = base.value_at(learning_rate, state.count)
        steps = _descend(params, direction, step_size, constraints, numerics.sqrt(vhat["w2"]))
        return steps, DnnAdamState(base.increment(state.count), m, v, vhat)

    args = (learning_rate, b11, b12, b21, b22, gamma1, gamma2, xi, domain, alpha)
    return base.make_rule(init, update, base.Recipe(dnn_adam, args))


def _read_gradient(updates: PyTree, params: PyTree | None) -> Layers:
    base.check_gradient(updates, base.require_params(params, "The rescaling"))
    return layers.from_tree(updates)


def _max_over_hidden_units(v: Layers) -> Layers:
    """Takes step 10 of Algorithm 4, by which all hidden units share their largest `v`."""
    result = dict(v)
    for name in v:
        if name in _HIDDEN_LAYER:
            result[name] = v[name].max(axis=0)
    return result


def _descend(
    params: PyTree,
    direction: Layers,
    step_size: base.Scalar,
    constraints: _Constraints,
    metric: jax.Array | None,
) -> PyTree:
    """Returns the update that steps against the direction, rescales the layers, and projects."""
    old = jax.tree.map(jnp.asarray, layers.from_tree(params))
    dtype = jnp.promote_types(old["w1"].dtype, jnp.float32)
    new = {name: (old[name] - step_size * direction[name]).astype(dtype) for name in old}

    factor = numerics.norm(new["w1"]) / (constraints.radius * layers.count_outputs(old) ** 0.5)
    # At w1 = 0 the network computes zero, which the old w1 and w2 = 0 do too.
    is_zero = factor == 0
    new["w1"] = jnp.where(is_zero, old["w1"], new["w1"] / jnp.where(is_zero, 1, factor))
    for name in _HIDDEN_LAYER:
        if name in new:
            new[name] = new[name] * factor

    if constraints.domain is not None:
        w1 = new["w1"].ravel()
        new["w2"] = _project(w1, new["w2"], constraints.domain, constraints.alpha, metric)
    steps = {name: (new[name] - old[name]).astype(old[name].dtype) for name in old}
    return layers.to_tree(steps, like=params)


def _project(
    w1: jax.Array,
    w2: jax.Array,
    domain: domains.Domain,
    alpha: float | None,
    metric: jax.Array | None,
) -> jax.Array:
    """Projects theta, then shrinks only the part of `w2` that theta does not depend on."""
    theta = numerics.product(w1, w2)
    squared_norm = jnp.sum(w1 * w1)
    pseudoinverse = w1 / jnp.where(squared_norm == 0, 1, squared_norm)
    parallel = jnp.outer(pseudoinverse, domain.project(theta, metric))
    orthogonal = w2 - jnp.outer(pseudoinverse, theta)
    if alpha is None:
        return parallel + orthogonal
    max_norm = numerics.sqrt(jnp.maximum(alpha**2 - jnp.sum(parallel * parallel), 0))
    norm = numerics.norm(orthogonal)
    shrink = jnp.where(norm > max_norm, max_norm / numerics.above_zero(norm), 1)
    return parallel + orthogonal * shrink


def _check_settings(
    learning_rate: object, xi: float, domain: domains.Domain | None, alpha: float | None
) -> None:
    errors.check_number("learning_rate", learning_rate)
    errors.check_number("xi", xi)
    domains.check_domain(domain)
    if alpha is not None:
        errors.check_number("alpha", alpha, positive=True)
        if domain is None:
            raise errors.InputError("alpha needs a domain for theta, or w2 could not obey it.")


def _check_params(params: PyTree, constraints: _Constraints) -> None:
    """Requires a two-layer network that can meet the constraints."""
    weights = layers.from_tree(params)
    domain = constraints.domain
    alpha = constraints.alpha
    if domain is None:
        return
    if layers.count_outputs(weights) > 1:
        raise errors.InputError("A domain is for a network with one output, as in appendix A.1.")
    if alpha is None:
        return
    if not all(isinstance(x, numbers.Real) for x in (constraints.radius, alpha, domain.radius)):
        return  # Traced numbers cannot be judged.
    _, num_features = jnp.shape(weights["w2"])
    reach = domain.reach(num_features)
    max_reach = alpha * constraints.radius
    if reach > max_reach:
        raise errors.InputError(
            f"{domain} reaches {reach:.4g} from zero, but with alpha = {alpha:g} theta can "
            f"reach only alpha * r = {max_reach:.4g}. Raise alpha or shrink the domain."
        )
