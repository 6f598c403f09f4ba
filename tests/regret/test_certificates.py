"""Every window's interval against a brute-force solve.

Most tests have 40 samples of 3 features and windows of 16, so that they share their compilations.
"""

import numpy as np
import pytest
from scipy import sparse

import rolling_regret as rr
from tests import reference
from tests.cases import exhaustive, product

# XLA's optimisations stay on here, as they could undo an allowance for rounding.
pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
COMPARATORS = {
    "penalty": (0.05, None),
    "default ball": (0.0, rr.Ball(100.0)),
    "small ball": (0.01, rr.Ball(0.7)),
    "box": (0.0, rr.Box(0.8)),
}


def assert_certified(regret, losses, optima, window, rtol=None, starts=slice(None)):
    loss = reference.sums(np.float64(losses), window)[starts]
    truth, slack = loss - optima, 2e-6 * (1 + np.abs(optima))  # The reference solver's accuracy.
    lower, upper = regret.lower[starts], regret.upper[starts]
    assert (lower <= truth + slack).all() and (truth <= upper + slack).all()
    if rtol:
        assert (upper - lower <= rtol * np.maximum(np.abs(lower), np.abs(loss) / 100) + 1e-7).all()
    return truth


@pytest.mark.parametrize(
    ("loss", "comparator"),
    product(
        ["hinge", "logistic", "squared"],
        COMPARATORS,
        usual=[("logistic", "default ball"), ("squared", "box")],
    ),
)
def test_no_interval_misses(loss, comparator):
    l2, domain = COMPARATORS[comparator]
    classes = None if loss == "squared" else 3
    model, negative = rr.Linear(loss, 3, classes, l2), False
    for seed, noise in enumerate((0.0, 2.0)):  # Without noise, many windows are separable.
        data = reference.random_data(seed, 40, 3, classes, noise)
        optima = reference.optima(model, data, 16, domain)
        learnt = rr.run(rr.ogd(0.1), rr.Linear(loss, 3, classes, l2), data).losses
        for losses in (learnt, learnt / 50):
            regret = rr.window_regret(losses, model, data, 16, domain=domain, curve=bool(seed))
            truth, worst = assert_certified(regret, losses, optima, 16), regret.worst
            assert worst.converged and worst.lower - 1e-4 <= truth.max() <= worst.upper + 1e-4
            assert truth[worst.start] >= worst.lower - 1e-4
            negative |= truth.min() < 0
        every = rr.window_regret(
            learnt, model, data, 16, domain=domain, every_window=True, rtol=1e-4
        )
        assert_certified(every, learnt, optima, 16, rtol=1e-4)
    assert negative


@pytest.mark.exhaustive
@pytest.mark.parametrize(("loss", "window"), [("hinge", 1), ("logistic", 1), ("hinge", 30)])
def test_the_shortest_and_the_longest_window(loss, window):
    data, model = reference.random_data(3, 30, 3, 2), rr.Linear(loss, 3, 2, 0.1)
    losses = rr.run(rr.ogd(0.1), model, data).losses
    regret = rr.window_regret(losses, model, data, window, every_window=True)
    assert_certified(regret, losses, reference.optima(model, data, window, None), window, 0.01)


@pytest.mark.parametrize("budget", [0, 1])
def test_out_of_budget_is_wider_valid_and_marked(budget):
    data, model = reference.random_data(1, 40, 3, 3, 2.0), rr.Linear("hinge", 3, 3, 0.05)
    with pytest.warns(RuntimeWarning, match="Raise max_solves"):
        regret = rr.window_regret(np.ones(40), model, data, 16, max_solves=budget, curve=True)
    assert not regret.worst.converged and regret.solves == budget
    assert_certified(regret, np.ones(40), reference.optima(model, data, 16, None), 16)


@pytest.mark.parametrize(
    ("loss", "l2", "domain", "density"),
    [
        ("hinge", 0.05, None, 1),
        exhaustive("logistic", 0, rr.Ball(1.0), 1),
        exhaustive("squared", 0, rr.Box(0.02), 1),
        exhaustive("hinge", 0, rr.Box(0.1), 0.02),
        exhaustive("logistic", 0.01, None, 0.02),
        exhaustive("squared", 0, rr.Ball(2.0), 0.02),
    ],
)
def test_wide_data_dense_and_sparse(loss, l2, domain, density):
    classes = None if loss == "squared" else 3
    features, labels = reference.random_data(4, 44, 520, classes)
    features *= np.random.default_rng(0).random(features.shape) < density
    model, losses, starts = rr.Linear(loss, 520, classes, l2), np.ones(44), [0, 11, 20]
    data = (features if density == 1 else sparse.csr_array(features), labels)
    regret = rr.window_regret(losses, model, data, 24, domain=domain, every_window=True)
    optima = reference.optima(model, (features, labels), 24, domain, starts)
    assert_certified(regret, losses, optima, 24, 0.01, starts)


@pytest.mark.parametrize(
    ("offset", "converges"), [(1e7, {True}), exhaustive(1.7e9, {True, False}), (1e11, {False})]
)
@pytest.mark.filterwarnings("ignore:The regret of the worst window is valid but wider")
def test_labels_far_from_zero_do_not_pass_a_wide_interval_as_converged(offset, converges):
    features, labels = reference.random_data(5, 40, 3)
    features[:, 0], model = 1, rr.Linear("squared", 3)
    box, losses = rr.Box(2 * offset), np.full(40, 2.0)
    worst = rr.window_regret(losses, model, (features, labels + offset), 16, domain=box).worst
    truth = 32 - reference.optima(model, (features, labels), 16, None).min()
    assert worst.lower - 1e-4 <= truth <= worst.upper + 1e-4
    # The truth is from the centred labels. Only an interval that pins it down may say so.
    error = max(truth - worst.lower, worst.upper - truth)
    assert error <= 0.0101 * abs(truth) if worst.converged else error > 0.005 * abs(truth)
    assert worst.converged in converges


@pytest.mark.parametrize("zero", [0, np.float32(0), np.int64(0)])
def test_a_penalty_of_zero_is_none_in_any_type(zero):
    assert rr.RegretTracker(rr.Linear("hinge", 3, 2, zero), 16).domain == rr.Ball(100.0)


def test_features_near_1e8_beside_features_near_1():
    features, labels = reference.random_data(5, 40, 3, 3, 2.0)
    model, scale = rr.Linear("hinge", 3, 3), np.array([1e8, 1, 1])
    regret = rr.window_regret(np.ones(40), model, (features * scale, labels), 16, radius=1e3)
    # The large column's weights cost nothing, so this lies between two scaled problems.
    wide, narrow = (reference.optima(model, (features, labels), 16, rr.Ball(r)) for r in (1e6, 1e3))
    assert (regret.lower <= 16 - wide + 1e-4).all() and (regret.upper >= 16 - narrow - 1e-4).all()


@pytest.mark.parametrize(("l2", "domain"), COMPARATORS.values(), ids=COMPARATORS)
def test_linear_losses_have_a_closed_form(l2, domain):
    data, model = reference.random_data(6, 20, 3), rr.Linear("linear", 3, l2=l2)
    regret = rr.window_regret(-np.ones(20), model, data, 8, domain=domain)
    assert regret.solves == 0
    assert_certified(regret, -np.ones(20), reference.optima(model, data, 8, domain), 8, 1e-6)
