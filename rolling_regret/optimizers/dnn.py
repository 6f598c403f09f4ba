"""Algorithms 3 and 4, DnnGD and DnnAdam, with the projections of appendix A.1.

Both train a two-layer network `{"w1": (n,), "w2": (n, d)}`, whose function stays the same when
`w1` is multiplied and `w2` divided by one positive number. Beyond the paper, `w1` may have a row
for each of k outputs, and there may be biases: `b2` is one more column of `w2`, and `b1` is never
rescaled. `layers.py` finds all of those in a Flax or Equinox module.
"""

import numbers
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from rolling_regret import domains
from rolling_regret._core import errors, numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base

Layers: TypeAlias = dict[str, jax.Array]

_LETTERS = {"kernel": "w", "weight": "w", "bias": "b"}  # Flax's names, and Equinox's.
_HIDDEN = ("w2", "b2")


class _Place(NamedTuple):
    name: str
    transposed: bool = False


def _layers_of(tree: PyTree) -> Layers:
    """`w2` is `(hidden, features)`, and `w1` `(hidden,)` or `(outputs, hidden)`."""
    return _arranged(tree, _places(tree))


def _as_tree_like(tree: PyTree, found: Layers) -> PyTree:
    """The inverse of `of`, in the structure of this tree."""
    leaves = [found[x.name].T if x.transposed else found[x.name] for x in _places(tree)]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _arranged(tree: PyTree, places: list[_Place]) -> Layers:
    pairs = zip(places, jax.tree.leaves(tree), strict=True)
    return {place.name: leaf.T if place.transposed else leaf for place, leaf in pairs}


def _places(tree: PyTree) -> list[_Place]:
    """Of each leaf. If either layer could come first, the one that is first in the tree does."""
    paths = [
        [jax.tree_util.keystr((key,), simple=True) for key in path]
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
    readings = [[_Place("/".join(path)) for path in paths]]
    kinds = [next((x for x in reversed(path) if x in _LETTERS), "") for path in paths]
    if all(kinds):
        owners = [tuple(path[: path.index(x)]) for path, x in zip(paths, kinds, strict=True)]
        readings = [
            [
                _Place(_LETTERS[kind] + ("2" if owner == hidden else "1"), kind == "kernel")
                for owner, kind in zip(owners, kinds, strict=True)
            ]
            for hidden in dict.fromkeys(owners)
        ]
    for places in readings:
        if len(found := _arranged(tree, places)) == len(places) and _is_network(found):
            return places
    raise errors.InputError(
        'The weights must be {"w1": (n,), "w2": (n, d)}, for n hidden units and d features; with k '
        'outputs, "w1" is (k, n), and the biases are "b1": (k,) and "b2": (n,). Two dense layers '
        f"of Flax or Equinox will do too, but not {jax.tree.map(jnp.shape, tree)}."
    )


def _is_network(found: Layers) -> bool:
    w1, w2 = (jnp.shape(found.get(name, 0)) for name in ("w1", "w2"))
    due = {"w1": w1, "w2": w2, "b1": w1[:-1], "b2": w2[:1]}
    chained = len(w1) in (1, 2) and len(w2) == 2 and w1[-1] == w2[0]
    return chained and all(jnp.shape(leaf) == due.get(name) for name, leaf in found.items())


class DnnGDState(NamedTuple):
    """State of `dnn_gd`: the number of updates so far, for schedules."""

    count: jax.Array  # type: ignore[assignment]


class DnnAdamState(NamedTuple):
    """State of `dnn_adam`, as ConvgAdam's. `vhat["w2"]` has one entry per feature (step 10)."""

    count: jax.Array  # type: ignore[assignment]
    m: Layers
    v: Layers
    vhat: Layers


def dnn_gd(
    learning_rate: optax.ScalarOrSchedule,
    xi: float = 1.0,
    domain: domains.Domain | None = None,
    alpha: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Deep network gradient descent (Fang and Klabjan 2019, Algorithm 3). Goes last in a chain.

    After a gradient step, `w1` is rescaled to the radius `r = sqrt(1/2 + xi)`, and `w2` inversely.
    With k outputs the radius is `r * sqrt(k)`. The weights are a `Network`'s, or two dense layers
    of Flax or Equinox with a ReLU between them.

    Args:
        learning_rate: The step size eta, or a schedule.
        xi: Sets the radius of `w1`.
        domain: A set for the network's linear map, `theta = w2^T w1`.
        alpha: A limit on the Frobenius norm of `w2`. It needs a domain within `alpha * r` of zero.

    >>> params = {"w1": jnp.array([3.0, 4.0]), "w2": jnp.ones((2, 1))}
    >>> optimizer = rr.dnn_gd(0.1, xi=0.5)
    >>> updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
    >>> optax.apply_updates(params, updates)["w2"].tolist()
    [[5.0], [5.0]]
    """
    _check_settings(learning_rate, xi, domain, alpha)
    radius = (0.5 + xi) ** 0.5

    def init(params: Any) -> DnnGDState:
        _check_params(params, radius, domain, alpha)
        return DnnGDState(base.new_counter())

    def update(
        updates: PyTree, state: DnnGDState, params: PyTree | None = None, **extra_args: Any
    ) -> tuple[PyTree, DnnGDState]:
        del extra_args
        eta = base.step_size(learning_rate, state.count)
        steps = _move(params, _gradient(updates, params), eta, radius, domain, alpha, metric=None)
        return steps, DnnGDState(jnp.asarray(optax.safe_increment(state.count)))

    return base.rule(init, update, base.Recipe(dnn_gd, (learning_rate, xi, domain, alpha)))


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
    """Deep network Adam (Fang and Klabjan 2019, Algorithm 4). Goes last in a chain.

    Each layer takes ConvgAdam's step, except that momentum fades and that all hidden units of `w2`
    share one `vhat` per feature. Then `w1` is rescaled to `r = sqrt((1/2 + xi) / (1 - b12))`.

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

    >>> state = rr.dnn_adam(0.01).init({"w1": jnp.ones(8), "w2": jnp.zeros((8, 3))})
    >>> state.v["w2"].shape, state.vhat["w2"].shape
    ((8, 3), (3,))
    """
    _check_settings(learning_rate, xi, domain, alpha)
    for name, decay in {"b11": b11, "b12": b12, "b21": b21, "b22": b22}.items():
        base.check_decay(name, decay)
    for name, fade in {"gamma1": gamma1, "gamma2": gamma2}.items():
        errors.check_number(name, fade, positive=True)
        base.check_decay(name, fade)
    radius = ((0.5 + xi) / (1 - b12)) ** 0.5

    def init(params: Any) -> DnnAdamState:
        _check_params(params, radius, domain, alpha)
        m, v, vhat = (base.zero_moments(_layers_of(params)) for _ in range(3))
        return DnnAdamState(base.new_counter(), m, v, _shared(vhat))

    def update(
        updates: PyTree, state: DnnAdamState, params: PyTree | None = None, **extra_args: Any
    ) -> tuple[PyTree, DnnAdamState]:
        del extra_args
        gradient = _gradient(updates, params)
        k = state.count.astype(state.m["w1"].dtype)
        momentum = {x: b12 * gamma2**k if x in _HIDDEN else b11 * gamma1**k for x in gradient}
        decay = {x: b22 if x in _HIDDEN else b21 for x in gradient}
        m = jax.tree.map(base.first_moment, state.m, gradient, momentum)
        v = jax.tree.map(base.second_moment, state.v, gradient, decay)
        vhat = jax.tree.map(jnp.maximum, state.vhat, _shared(v))
        direction = {x: base.normalised(m[x], jnp.broadcast_to(vhat[x], m[x].shape)) for x in m}
        eta = base.step_size(learning_rate, state.count)
        steps = _move(params, direction, eta, radius, domain, alpha, numerics.sqrt(vhat["w2"]))
        return steps, DnnAdamState(jnp.asarray(optax.safe_increment(state.count)), m, v, vhat)

    args = (learning_rate, b11, b12, b21, b22, gamma1, gamma2, xi, domain, alpha)
    return base.rule(init, update, base.Recipe(dnn_adam, args))


def _gradient(updates: PyTree, params: PyTree | None) -> Layers:
    base.check_gradient(updates, base.require_params(params, "The rescaling"))
    return _layers_of(updates)


def _shared(v: Layers) -> Layers:
    """Step 10: all hidden units take the largest."""
    return {name: entry.max(axis=0) if name in _HIDDEN else entry for name, entry in v.items()}


def _move(
    params: PyTree,
    direction: Layers,
    eta: Any,
    radius: float,
    domain: domains.Domain | None,
    alpha: float | None,
    metric: jax.Array | None,
) -> PyTree:
    """The update that steps, rescales and projects."""
    old = jax.tree.map(jnp.asarray, _layers_of(params))
    wide = jnp.promote_types(old["w1"].dtype, jnp.float32)
    new = {name: (old[name] - eta * direction[name]).astype(wide) for name in old}
    factor = numerics.norm(new["w1"]) / (radius * _outputs(old) ** 0.5)
    # At w1 = 0 the network computes zero, which the old w1 and w2 = 0 do too.
    new["w1"] = jnp.where(factor == 0, old["w1"], new["w1"] / jnp.where(factor == 0, 1, factor))
    new |= {name: new[name] * factor for name in _HIDDEN if name in new}
    if domain is not None:
        new["w2"] = _project(new["w1"].ravel(), new["w2"], domain, alpha, metric)
    return _as_tree_like(params, {x: (new[x] - old[x]).astype(old[x].dtype) for x in old})


def _outputs(found: Layers) -> int:
    return jnp.shape(found["w1"])[0] if jnp.ndim(found["w1"]) == 2 else 1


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
    lift = w1 / jnp.where(squared_norm == 0, 1, squared_norm)
    along, across = jnp.outer(lift, domain.project(theta, metric)), w2 - jnp.outer(lift, theta)
    if alpha is None:
        return along + across
    room = numerics.sqrt(jnp.maximum(alpha**2 - jnp.sum(along * along), 0))
    excess = numerics.norm(across)
    return along + across * jnp.where(excess > room, room / numerics.above_zero(excess), 1)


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


def _check_params(
    params: Any, radius: float, domain: domains.Domain | None, alpha: float | None
) -> None:
    found = _layers_of(params)
    if domain is not None and _outputs(found) > 1:
        raise errors.InputError("A domain is for a network with one output, as in appendix A.1.")
    if domain is None or alpha is None:
        return
    if all(isinstance(x, numbers.Real) for x in (radius, alpha, domain.radius)):
        reach = domain.reach(jnp.shape(found["w2"])[1])
        if reach > alpha * radius:
            raise errors.InputError(
                f"{domain} reaches {reach:.4g} from zero, but with alpha = {alpha:g} theta can "
                f"reach only alpha * r = {alpha * radius:.4g}. Raise alpha or shrink the domain."
            )
