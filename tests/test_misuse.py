"""Uses of the library that could give a wrong answer get the right one, or a refusal."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from rolling_regret.config import keys
from rolling_regret.pipeline import learners
from tests import reference
from tests.cases import exhaustive
from tests.scan.test_run import cut, uneven_rows

MODEL = rr.Linear("squared", 3)
DATA = (X := np.random.default_rng(0).normal(size=(600, 3))), X @ [1.0, -2.0, 0.5]


def in_the_command(make):
    settings = keys.Config.of({"optimizer.clip": 50.0, "domain.kind": "ball", "domain.radius": 9})
    return learners.build_optimizer("own", 0.1, settings, make)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.contrib.sam(optax.sgd(0.05), optax.sgd(0.01)),
        lambda: optax.contrib.sam(optax.sgd(0.05), optax.sgd(0.01), opaque_mode=True),
        lambda: optax.chain(optax.clip(9.0), optax.contrib.sam(optax.sgd(0.05), optax.sgd(0.01))),
        lambda: optax.contrib.sophia(0.01),
        lambda: in_the_command(lambda step: optax.MultiSteps(optax.polyak_sgd(step), 1)),
    ],
)
def test_optimizers_with_needs_of_their_own_learn(make):
    assert rr.run(make(), MODEL, DATA).losses[-100:].mean() < 0.02  # From 2.6.


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: optax.lookahead(optax.sgd(0.1), 5, 0.5), "fast and slow weights"),
        (lambda: optax.contrib.dpsgd(0.1, 1.0, 0.0, 0), "not a batch"),
        (lambda: optax.chain(optax.MultiSteps(optax.polyak_sgd(), 1)), "hides them"),
    ],
)
def test_optimizers_that_cannot_learn_a_stream_are_refused(make, cause):
    with pytest.raises(rr.InputError, match=cause):
        rr.run(make(), MODEL, DATA)


def test_a_beta_that_rounds_to_one_is_refused_with_its_cure():
    params = jnp.zeros((1, 3), jnp.bfloat16)
    with pytest.raises(rr.InputError, match="hyperparam_dtype"):
        optax.inject_hyperparams(rr.convg_adam)(0.1, b2=0.999).init(params)
    cured = optax.inject_hyperparams(rr.convg_adam, hyperparam_dtype=jnp.float32)(0.02, b2=0.999)
    assert np.float32(rr.run(cured, MODEL, DATA, params=params).losses[-100:]).mean() < 0.02


@pytest.mark.exhaustive
def test_a_subclass_learns_its_own_loss_and_gets_no_certificate_for_another():
    class Absolute(rr.Linear):
        def __call__(self, params, features, label):
            return jnp.abs(params[0] @ features - label)

    class Renamed(rr.Linear):
        pass

    losses = rr.run(rr.ogd(0.0), Absolute("squared", 3), DATA).losses
    np.testing.assert_allclose(losses, np.abs(DATA[1]), rtol=1e-6)
    with pytest.raises(rr.InputError, match="Absolute has its own __call__"):
        rr.window_regret(losses, Absolute("squared", 3), DATA, 600)
    regret = rr.window_regret(losses, Renamed("squared", 3), DATA, 600)
    assert regret.worst.upper == pytest.approx(losses.sum())


@pytest.mark.parametrize(
    ("l2", "domain", "regret"), [exhaustive(0, rr.Box(1.0), 1), (1, None, 1 / 6)]
)
def test_linear_losses_that_cancel(l2, domain, regret):
    model, ones = rr.Linear("linear", 1, l2=l2), np.ones((4, 1))
    with pytest.warns(RuntimeWarning, match="valid but wider"):
        found = rr.window_regret([0] * 3, model, (ones[:3], [1e17, 1, -1e17]), 3, domain=domain)
    assert found.worst.lower <= regret <= found.worst.upper and not found.worst.converged
    exact = rr.window_regret([0] * 4, model, (ones, [1, -1, 1, -1]), 4, domain=domain).worst
    assert exact.converged and exact.lower <= 0 <= exact.upper < 1e-12


@pytest.mark.parametrize("kind", ["feature", "label"])
def test_a_nan_gets_a_warning_whose_advice_works(kind):
    features, labels = (part.copy() for part in DATA)
    (features if kind == "feature" else labels)[7] = np.nan
    with pytest.warns(RuntimeWarning, match=f"Row 7 .* {kind} .* learn="):
        rr.Learner(rr.ogd(0.1), MODEL).update((features, labels))
    learner = rr.Learner(rr.ogd(0.1), MODEL)
    learner.update((features, labels), learn=np.arange(600) != 7)
    np.testing.assert_allclose(learner.params, [[1, -2, 0.5]], atol=1e-3)


@pytest.mark.parametrize("later", [0.2, lambda count: 0.2])
def test_saved_pending_steps_stay_those_of_their_own_optimizer(later):
    (features, labels), model = uneven_rows(20), rr.Linear("logistic", 1500, 3)
    state = rr.run(rr.convg_adam(0.02), model, (features, labels)).state
    restored = rr.RunState.from_arrays(state.to_arrays(), like=state)
    rule = reference.ConvgAdam(0.02)
    _, expected = reference.run(rule, "logistic", model.shape, features.toarray(), labels)
    found = rr.Learner(rr.convg_adam(later), model, state=restored).params
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "other",
    [
        {"window": 21},
        {"burn_in": 5},
        {"domain": rr.Ball(1.0)},
        {"model": rr.Linear("squared", 3, l2=1)},
    ],
)
def test_another_trackers_state_is_refused(other):
    tracker = rr.RegretTracker(MODEL, 20)
    tracker.update(np.ones(100), cut(DATA, 100)[0])
    with pytest.raises(rr.InputError, match="for window 20, burn_in 0, squared on"):
        rr.RegretTracker(**({"model": MODEL, "window": 20} | other)).restore(tracker.to_arrays())
