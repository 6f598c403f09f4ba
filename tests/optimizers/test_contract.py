"""What every optimizer in the package must do."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from benchmarks import field
from rolling_regret.optimizers import adabound

pytestmark = pytest.mark.usefixtures("quick_compilation")


def window_of(learning_rate):
    return 0.2 / learning_rate


FACTORIES = {
    "ogd": rr.ogd,
    "convg_adam": rr.convg_adam,
    "convg_adam in a ball": lambda learning_rate: rr.convg_adam(learning_rate, domain=rr.Ball(9.0)),
    "convg_adam with memory": lambda learning_rate: rr.convg_adam(learning_rate, memory=2),
    "scale_by_convg_adam": lambda learning_rate: optax.chain(
        rr.scale_by_convg_adam(), optax.scale_by_learning_rate(learning_rate)
    ),
    "dnn_gd": rr.dnn_gd,
    "dnn_adam": lambda learning_rate: rr.dnn_adam(learning_rate, xi=0.0, b12=2 / 3),
    # It has no step size, so its window takes the number that is injected, scheduled or batched.
    "self_tuning": lambda learning_rate: rr.self_tuning(window_of(learning_rate)),
    "kalman": lambda learning_rate: rr.kalman(learning_rate),
    "kalman in a ball": lambda learning_rate: rr.kalman(learning_rate, rr.Ball(9.0)),
    "fixed_share": lambda learning_rate: rr.fixed_share(
        [rr.ogd(learning_rate), rr.convg_adam(learning_rate)], 20
    ),
    "auto": lambda learning_rate: rr.auto(window_of(learning_rate), rr.Ball(60 * learning_rate)),
    "adabound": adabound.adabound,
}
every_optimizer = pytest.mark.parametrize("make", FACTORIES.values(), ids=FACTORIES)


def start(dtype=jnp.float32):
    return {"w1": jnp.array([1.0, 0.5, 0.5], dtype), "w2": jnp.full((3, 2), 0.25, dtype)}


def loss(params):
    """Convex, as all but the network rules assume."""
    return jnp.sum((start()["w1"] @ params["w2"] - jnp.array([1.0, -1.0])) ** 2)


def descend(optimizer, steps=6, dtype=jnp.float32, loss=loss, resume=None):
    optimizer = optax.with_extra_args_support(optimizer)

    def step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grad, state, params, value=value, value_fn=loss)
        return (optax.apply_updates(params, updates), state), None

    # A scan refuses a state whose structure, shapes or dtypes change.
    return jax.lax.scan(step, resume or (start(dtype), optimizer.init(start(dtype))), length=steps)[
        0
    ]


def assert_close(first, second):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5), first, second)


def test_the_suite_covers_every_public_optimizer():
    functions = {name: getattr(rr, name) for name in rr.__all__}
    optimizers = {
        name
        for name, function in functions.items()
        if inspect.isfunction(function)
        and function.__annotations__.get("return") is optax.GradientTransformationExtraArgs
    }
    # Those of the field have fewer freedoms, and meet the contract for named learners.
    assert "ogd" in optimizers and optimizers <= {*FACTORIES, *field.LEARNERS, "continual_backprop"}


@every_optimizer
def test_learns_with_a_named_tuple_of_arrays(make):
    params, state = descend(make(0.03), steps=300)
    assert loss(params) < 0.01 * loss(start())
    assert hasattr(state, "_fields") or hasattr(state[0], "_fields")
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state))


@every_optimizer
def test_wrappers_and_vmap_change_nothing(make):
    expected = descend(make(0.05))[0]
    wrapped = [
        optax.inject_hyperparams(make)(learning_rate=0.05),
        optax.apply_if_finite(make(0.05), 3),
        optax.masked(make(0.05), {"w1": True, "w2": True}),
        optax.chain(optax.clip_by_global_norm(1e9), make(0.05)),
    ]
    for found in jax.jit(lambda: [descend(optimizer)[0] for optimizer in wrapped])():
        assert_close(found, expected)
    in_pairs = optax.MultiSteps(make(0.05), 2)
    in_pairs = optax.GradientTransformationExtraArgs(in_pairs.init, in_pairs.update)
    assert_close(descend(in_pairs, steps=12)[0], expected)
    batched = jax.vmap(lambda eta: descend(make(eta))[0])(jnp.array([0.01, 0.05]))
    for row, wanted in enumerate([descend(make(0.01))[0], expected]):
        assert_close(jax.tree.map(lambda x, row=row: x[row], batched), wanted)
    assert np.abs(batched["w2"][0] - batched["w2"][1]).max() > 1e-3


@every_optimizer
def test_a_schedule_is_followed(make):
    def schedule(count):
        return jnp.where(count < 2, 0.01, 0.05)

    params, state = descend(make(0.01), steps=2)
    expected = descend(make(0.05), steps=4, resume=(params, state))[0]
    assert np.abs(expected["w2"] - descend(make(0.01))[0]["w2"]).max() > 1e-3
    assert_close(descend(optax.inject_hyperparams(make)(learning_rate=schedule))[0], expected)
    if make not in (
        adabound.adabound,
        FACTORIES["self_tuning"],
        FACTORIES["auto"],
    ):  # No schedules.
        assert_close(descend(make(schedule))[0], expected)


@every_optimizer
def test_a_gradient_of_another_shape_is_refused(make):
    optimizer, gradient = make(0.05), start() | {"w1": jnp.ones((3, 1))}
    with pytest.raises(rr.InputError, match=r"The gradient must have .*\(3, 1\)"):
        optimizer.update(gradient, optimizer.init(start()), start(), value_fn=loss)


@every_optimizer
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_a_zero_gradient_is_a_zero_step(make, dtype):
    params, state = descend(make(0.1), 1, dtype, loss=lambda params: 0 * params["w1"].sum())
    assert all(leaf.dtype == dtype for leaf in jax.tree.leaves(params))
    assert all(np.isfinite(np.float32(leaf)).all() for leaf in jax.tree.leaves(state))
    for name, values in start().items():
        np.testing.assert_allclose(np.float32(params[name]), values, rtol=2 * jnp.finfo(dtype).eps)


@every_optimizer
def test_a_masked_leaf_is_left_to_others(make):
    params = start() | {"bias": jnp.ones(2)}
    optimizer = optax.masked(make(0.05), {"w1": True, "w2": True, "bias": False})
    if make in (FACTORIES[name] for name in ("self_tuning", "fixed_share", "auto")):
        with pytest.raises(rr.InputError, match="mask none"):
            optimizer.init(params)
        return
    updates, _ = optimizer.update(jax.grad(loss)(params), optimizer.init(params), params)
    assert_close(optax.apply_updates(params, updates), params | descend(make(0.05), steps=1)[0])


def test_every_hyperparameter_can_be_injected():
    for factory, more in ((rr.convg_adam, {"memory": 2, "domain": rr.Box(0.9)}), (rr.dnn_adam, {})):
        injected = optax.inject_hyperparams(factory)(learning_rate=0.05, **more)
        assert_close(descend(injected)[0], descend(factory(0.05, **more))[0])


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: rr.ogd(-0.1), "learning_rate"),
        (lambda: rr.ogd(0.1, domain=1.0), "domain"),
        (lambda: rr.Box([1, 2]), "radius"),
        (lambda: rr.convg_adam(0.1, b1=1.0), "b1"),
        (lambda: rr.convg_adam(0.1, memory=0), "memory"),
        (lambda: rr.dnn_adam(0.1, gamma1=2), "gamma1"),
        (lambda: rr.self_tuning(0), "window"),
        (lambda: rr.ogd(0.1, rr.Box(1)).update(jnp.ones(1), rr.ogd(0.1).init(None)), "params"),
    ],
)
def test_bad_arguments_are_named(call, named):
    with pytest.raises(rr.InputError, match=named):
        call()
