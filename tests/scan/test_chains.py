"""What composes, and which steps become one kernel. XLA's optimisations are on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from rolling_regret._core import fusion
from rolling_regret.optimizers import wrappers
from rolling_regret.scan import driver, engines
from tests.scan.test_run import DATA, MODEL, cut, uneven_rows


def plain_loop(optimizer, data):
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def step(params, state, features, label):
        loss, gradient = jax.value_and_grad(MODEL)(params, features, label)
        updates, state = optimizer.update(gradient, state, params, value=loss)
        return optax.apply_updates(params, updates), state, loss

    params, losses = jnp.zeros(MODEL.shape), []
    state = optimizer.init(params)
    for sample in zip(*data, strict=True):
        params, state, loss = step(params, state, *sample)
        losses.append(loss)
    return losses


def before_ours(function):
    return optax.chain(optax.stateless(lambda g, _: function(g)), rr.convg_adam(0.05))


def on_the_host(gradient):
    return jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(gradient.shape, "float32"), gradient)


CHAINS = {
    "clipped": (True, optax.chain(optax.clip_by_global_norm(1.0), rr.convg_adam(0.05))),
    "adamw": (True, optax.adamw(optax.cosine_decay_schedule(0.1, 30))),
    "noise": (True, optax.chain(optax.add_noise(0.1, 0.5, key=0), rr.ogd(0.1, rr.Ball(1.0)))),
    "after ours": (True, optax.chain(rr.convg_adam(0.05), optax.ema(0.5), optax.clip(0.02))),
    "sort": (False, before_ours(lambda g: jnp.where(abs(g) > jnp.median(abs(g)), g, 0))),
    "scatter": (False, before_ours(lambda g: g.at[jnp.argsort(g[0]) % 3].mul(0.5))),
    "top_k": (False, before_ours(lambda g: g * jax.lax.top_k(g, 2)[0][:, 1:])),
    "svd": (False, before_ours(lambda g: g / (1 + jnp.linalg.norm(g, 2)))),
    "callback": (False, before_ours(on_the_host)),
}
QUICK_CHAINS = ("clipped", "sort", "callback")


@pytest.mark.parametrize(
    "name",
    [x if x in QUICK_CHAINS else pytest.param(x, marks=pytest.mark.exhaustive) for x in CHAINS],
)
def test_a_chain_takes_optaxs_own_steps_fused_or_not(name, monkeypatch):
    fused, optimizer = CHAINS[name]

    def compiled_scan(*setup, make=driver._compiled_scan):
        def scan(*arguments):
            programs.append(make(*setup).lower(*arguments).compile().as_text())
            return make(*setup)(*arguments)

        return scan

    programs, data = [], cut(DATA, 30)[0]
    monkeypatch.setattr(driver, "_compiled_scan", compiled_scan)
    found = rr.run(optimizer, MODEL, data).losses
    np.testing.assert_allclose(found, plain_loop(optimizer, data), rtol=1e-4, atol=1e-5)
    # XLA's runtime dispatches each step of a loop that is left in the entry computation.
    dispatched = " while(" in programs[-1].partition("ENTRY")[2]
    assert jax.default_backend() != "cpu" or dispatched != fused


def test_a_step_with_an_empty_array_is_never_marked_as_one_kernel():
    """The mark is ours. XLA may still drop the array, and then fuse the loop of its own accord."""

    def is_marked(function):
        program = jax.jit(fusion.as_one_kernel(function)).lower(jnp.ones(3)).as_text()
        return "xla_cpu_small_call" in program

    assert is_marked(lambda g: g + g[:1].sum()) and not is_marked(lambda g: g + g[:0].sum())
    optimizer, data = before_ours(lambda g: g + g[:0].sum()), cut(DATA, 30)[0]
    found = rr.run(optimizer, MODEL, data).losses
    np.testing.assert_allclose(found, plain_loop(optimizer, data), rtol=1e-4, atol=1e-5)


@pytest.mark.exhaustive
def test_a_sort_in_a_domain_of_our_own_rule_falls_back():
    class Sorted(rr.Box):
        def project(self, point, weights=None):
            return jnp.clip(point, max=jnp.sort(point.ravel())[-2])

    optimizer, data = rr.ogd(0.1, Sorted(1.0)), cut(DATA, 30)[0]
    found = rr.run(optimizer, MODEL, data).losses
    np.testing.assert_allclose(found, plain_loop(optimizer, data), rtol=1e-4)


@pytest.mark.parametrize(
    ("rows", "engine"),
    [("sparse", "Gathering"), pytest.param("dense", "LazyUpdates", marks=pytest.mark.exhaustive)],
)
def test_a_clipped_rule_still_takes_lazy_updates(rows, engine):
    features, labels = uneven_rows(120)
    model, dense = rr.Linear("hinge", 1500, 3), features.toarray()
    twice = np.tile(np.arange(120), 2)  # So that some samples have no loss.
    features, dense, labels = features[twice], dense[twice], labels[twice]
    clipped = wrappers.Clipped(rr.convg_adam)(0.5, 0.05)
    chosen = engines.choose(
        clipped, model, model.init(), sparse_rows=rows == "sparse", branches=True
    )
    found = rr.run(clipped, model, (features if rows == "sparse" else dense, labels))
    chain = optax.chain(optax.clip_by_global_norm(0.5), rr.convg_adam(0.05))
    expected = rr.run(chain, model, (dense, labels))
    assert type(chosen).__name__ == engine and (expected.losses == 0).sum() > 20
    np.testing.assert_allclose(found.losses, expected.losses, atol=1e-4)
    np.testing.assert_allclose(found.params, expected.params, atol=1e-4)
