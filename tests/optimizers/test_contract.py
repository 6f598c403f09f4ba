"""What every optimizer in the package must do."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from benchmarks import field
from tests.cases import exhaustive, exhaustive_except

# Where an optimizer has no step size, its window takes the number that is injected or batched.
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
    "self_tuning": lambda learning_rate: rr.self_tuning(0.2 / learning_rate),
    "kalman": lambda learning_rate: rr.kalman(learning_rate),
    "kalman in a ball": lambda learning_rate: rr.kalman(learning_rate, rr.Ball(9.0)),
    "fixed_share": lambda learning_rate: rr.fixed_share(
        [rr.ogd(learning_rate), rr.convg_adam(learning_rate)], 20
    ),
    "auto": lambda learning_rate: rr.auto(0.2 / learning_rate, rr.Ball(60 * learning_rate)),
    "adabound": rr.adabound,
}
MIXTURES = ("self_tuning", "fixed_share", "auto")
WITHOUT_SCHEDULES = ("adabound", "self_tuning", "auto")

every_optimizer = pytest.mark.parametrize("name", FACTORIES)
one_of_each_kind = pytest.mark.parametrize(
    "name", exhaustive_except(FACTORIES, ["ogd", "convg_adam", "dnn_gd"])
)


def initial_params(dtype=jnp.float32):
    return {"w1": jnp.array([1.0, 0.5, 0.5], dtype), "w2": jnp.full((3, 2), 0.25, dtype)}


def convex_loss(params):
    """All but the networks' optimizers assume a convex loss, so this one holds `w1` fixed."""
    return jnp.sum((initial_params()["w1"] @ params["w2"] - jnp.array([1.0, -1.0])) ** 2)


def train(optimizer, steps=6, dtype=jnp.float32, loss=convex_loss, resume=None):
    """Returns the weights and the state after some steps, all compiled as one program."""
    optimizer = optax.with_extra_args_support(optimizer)

    def step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grad, state, params, value=value, value_fn=loss)
        return (optax.apply_updates(params, updates), state), None

    @jax.jit
    def run(params):
        # A scan refuses a state whose structure, shapes or dtypes change.
        carry, _ = jax.lax.scan(step, resume or (params, optimizer.init(params)), length=steps)
        return carry

    return run(initial_params(dtype))


def final_params(optimizer, **options):
    params, _ = train(optimizer, **options)
    return params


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
    assert "ogd" in optimizers
    # Those of the field have fewer freedoms, and meet the contract for named learners.
    assert optimizers <= {*FACTORIES, *field.LEARNERS, "continual_backprop"}


@every_optimizer
def test_learns_with_a_named_tuple_of_arrays(name):
    optimizer = FACTORIES[name](0.03)
    params, state = train(optimizer, steps=300)
    assert convex_loss(params) < 0.01 * convex_loss(initial_params())
    assert hasattr(state, "_fields") or hasattr(state[0], "_fields")
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state))


@one_of_each_kind
def test_wrappers_and_vmap_change_nothing(name):
    make = FACTORIES[name]
    expected = final_params(make(0.05))
    for wrapped in [
        optax.inject_hyperparams(make)(learning_rate=0.05),
        optax.apply_if_finite(make(0.05), 3),
        optax.masked(make(0.05), {"w1": True, "w2": True}),
        optax.chain(optax.clip_by_global_norm(1e9), make(0.05)),
    ]:
        assert_close(final_params(wrapped), expected)

    in_pairs = optax.MultiSteps(make(0.05), 2)
    in_pairs = optax.GradientTransformationExtraArgs(in_pairs.init, in_pairs.update)
    assert_close(final_params(in_pairs, steps=12), expected)

    batched = jax.jit(jax.vmap(lambda eta: final_params(make(eta))))(jnp.array([0.01, 0.05]))
    slow = jax.tree.map(lambda leaf: leaf[0], batched)
    fast = jax.tree.map(lambda leaf: leaf[1], batched)
    assert_close(slow, final_params(make(0.01)))
    assert_close(fast, expected)
    assert np.abs(slow["w2"] - fast["w2"]).max() > 1e-3


@one_of_each_kind
def test_a_schedule_is_followed(name):
    def schedule(count):
        return jnp.where(count < 2, 0.01, 0.05)

    make = FACTORIES[name]
    expected = final_params(make(0.05), steps=4, resume=train(make(0.01), steps=2))
    assert np.abs(expected["w2"] - final_params(make(0.01))["w2"]).max() > 1e-3
    assert_close(final_params(optax.inject_hyperparams(make)(learning_rate=schedule)), expected)
    if name not in WITHOUT_SCHEDULES:
        assert_close(final_params(make(schedule)), expected)


@every_optimizer
def test_a_gradient_of_another_shape_is_refused(name):
    optimizer = FACTORIES[name](0.05)
    params = initial_params()
    state = jax.eval_shape(optimizer.init, params)
    gradient = params | {"w1": jnp.ones((3, 1))}
    with pytest.raises(rr.InputError, match=r"The gradient must have .*\(3, 1\)"):
        jax.eval_shape(lambda x: optimizer.update(gradient, x, params, value_fn=convex_loss), state)


@every_optimizer
@pytest.mark.parametrize("dtype", [jnp.float16, exhaustive(jnp.bfloat16), exhaustive(jnp.float32)])
def test_a_zero_gradient_is_a_zero_step(name, dtype):
    def flat_loss(params):
        return 0 * params["w1"].sum()

    params, state = train(FACTORIES[name](0.1), steps=1, dtype=dtype, loss=flat_loss)
    assert all(leaf.dtype == dtype for leaf in jax.tree.leaves(params))
    assert all(np.isfinite(np.float32(leaf)).all() for leaf in jax.tree.leaves(state))
    for layer, values in initial_params().items():
        np.testing.assert_allclose(np.float32(params[layer]), values, rtol=2 * jnp.finfo(dtype).eps)


def mask_bias(optimizer):
    return optax.masked(optimizer, {"w1": True, "w2": True, "bias": False})


@pytest.mark.parametrize(
    "name",
    exhaustive_except(
        [name for name in FACTORIES if name not in MIXTURES], ["convg_adam", "dnn_gd", "kalman"]
    ),
)
def test_a_masked_leaf_is_left_to_others(name):
    optimizer = FACTORIES[name](0.05)
    masked = mask_bias(optimizer)
    params = initial_params() | {"bias": jnp.ones(2)}

    @jax.jit
    def step(params):
        updates, _ = masked.update(jax.grad(convex_loss)(params), masked.init(params), params)
        return optax.apply_updates(params, updates)

    assert_close(step(params), params | final_params(optimizer, steps=1))


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_refuses_a_mask(name):
    with pytest.raises(rr.InputError, match="mask none"):
        mask_bias(FACTORIES[name](0.05)).init(initial_params() | {"bias": jnp.ones(2)})


@pytest.mark.parametrize(
    ("make", "settings"), [(rr.convg_adam, {"memory": 2, "domain": rr.Box(0.9)}), (rr.dnn_adam, {})]
)
def test_every_hyperparameter_can_be_injected(make, settings):
    injected = optax.inject_hyperparams(make)(learning_rate=0.05, **settings)
    assert_close(final_params(injected), final_params(make(0.05, **settings)))


@pytest.mark.parametrize(
    ("call", "argument"),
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
def test_bad_arguments_are_named(call, argument):
    with pytest.raises(rr.InputError, match=argument):
        call()
