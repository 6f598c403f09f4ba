"""Every window of every loss, domain and weighting, against CVXPY."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import rolling_regret as rr
from tests import reference
from tests.cases import exhaustive, product
from tests.regret.test_certificates import assert_certified
from tests.scan.test_run import cut

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def tilted_softplus(scores, label):
    return jnp.sum(jax.nn.softplus(2 * (scores - label)) - (scores - label) - 2)


def softmax_loss(scores, label):
    return jax.nn.logsumexp(scores) - scores[label]


@dataclasses.dataclass(frozen=True)
class Positive(rr.Domain):
    def project(self, point, weights=None):
        return jnp.clip(point, 0, self.radius)

    def best_response(self, slope, l2):
        return self.project(-slope / jnp.maximum(l2, 1e-30))


LOSSES = {
    "hinge": ("hinge", {"num_classes": 3}),
    "logistic": ("logistic", {"num_classes": 3}),
    "hinge, of two classes": ("hinge", {"num_classes": 2}),
    "logistic, of two classes": ("logistic", {"num_classes": 2}),
    "squared": ("squared", {"num_outputs": 2}),
    "linear": ("linear", {"num_outputs": 2}),
    "pinball": (rr.losses.Pinball(0.9), {"num_outputs": 2}),
    "huber": (rr.losses.Huber(0.3), {}),
    "poisson": (rr.losses.Poisson(), {}),
    "log_wealth": (rr.losses.LogWealth(), {}),
    "own": (tilted_softplus, {}),
    "own, of classes": (softmax_loss, {"num_classes": 2}),
}
COMPARATORS = {
    "penalty": (0.05, None),
    "ball": (0.0, rr.Ball(1.5)),
    "box": (0.0, rr.Box(0.6)),
    "simplex": (0.0, rr.Simplex()),
    "l1_ball": (0.02, rr.L1Ball(1.2)),
}


def make_problem(name, l2, seed, count=30, width=3):
    loss, shape = LOSSES[name]
    model, rng = rr.Linear(loss, width, l2=l2, **shape), np.random.default_rng(seed)
    features, labels = reference.random_data(seed, count, width, model.num_classes)
    if model.num_outputs:
        labels = np.column_stack([labels, rng.normal(size=count) + features[:, 0]])
    if name == "poisson":
        labels = rng.poisson(np.exp(labels / width)).astype(float)
    if name == "log_wealth":
        features = np.exp(0.3 * features)
    return model, (features, labels)


def weighted(data, seed):
    rng, count = np.random.default_rng(seed), len(data[1])
    return (*data, rng.lognormal(size=count) * (rng.random(count) > 0.15))


def assert_attained(regret, losses, model, data, window, domain):
    """The three lines of the docs."""
    worst = regret.worst
    own = tuple(part[worst.start : worst.start + window] for part in data)
    again = rr.comparator_regret(losses[worst.start :][:window], model, own, worst.weights, window)
    assert again.upper[0] == pytest.approx(worst.lower, rel=1e-7, abs=1e-7)
    with jax.enable_x64(True):
        assert not domain or np.allclose(domain.project(jnp.array(worst.weights)), worst.weights)


# With the other files' usual cases, these take every kind of loss and of comparator.
PAIRS = product(
    LOSSES,
    COMPARATORS,
    usual=[
        ("hinge, of two classes", "box"),
        ("squared", "penalty"),
        ("linear", "simplex"),
        ("log_wealth", "simplex"),
        ("own, of classes", "penalty"),
    ],
)


@pytest.mark.parametrize(("name", "comparator"), PAIRS)
def test_every_window_is_tight_and_none_misses(name, comparator):
    (l2, domain), losses = COMPARATORS[comparator], np.linspace(0.5, 2, 30)
    for seed in (0, 1):
        model, data = make_problem(name, l2, seed)
        data = weighted(data, seed) if seed else data
        regret = rr.window_regret(
            losses, model, data, 16, domain=domain, every_window=True, rtol=1e-3
        )
        assert_certified(regret, losses, reference.optima(model, data, 16, domain), 16, 1e-3)
        assert_attained(regret, losses, model, data, 16, domain)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "domain"),
    [
        ("hinge", rr.Ball(3.0)),
        ("logistic", rr.L1Ball(2.0)),
        ("pinball", rr.Simplex()),
        ("poisson", rr.Box(0.3)),
    ],
)
def test_long_windows_share_their_anchors_also_under_jit(name, domain):
    model, data = make_problem(name, 0.0, 2, count=1120)
    data = cut(data, 560)[0]  # Before the concept flips, where zero weights would be best.
    data, starts, zeros = weighted(data, 2), np.arange(0, 161, 16), np.zeros(560)
    truth = reference.optima(model, data, 400, domain, starts)
    regret = rr.window_regret(zeros, model, data, 400, domain=domain, every_window=True, rtol=1e-3)
    assert_certified(regret, zeros, truth, 400, 1e-3, starts)
    assert regret.solves <= 161 / 5
    with jax.enable_x64(True):
        traced = jax.jit(lambda data: rr.window_optima(model, data, 400, domain))(data)
    lower, upper = map(np.asarray, traced)
    assert (lower[starts] <= truth + 1e-4).all() and (truth <= upper[starts] + 1e-4).all()
    np.testing.assert_allclose(lower, upper, rtol=1.01e-3)


@pytest.mark.parametrize(
    ("name", "domain", "width", "density"),
    [
        ("huber", Positive(0.5), 3, 1),
        exhaustive("own", Positive(0.5), 3, 1),
        exhaustive("pinball", rr.L1Ball(1.0), 300, 0.02),
        exhaustive("poisson", rr.Ball(0.5), 300, 0.02),
        exhaustive("squared", rr.Simplex(), 300, 0.02),
        exhaustive("log_wealth", rr.Simplex(), 300, 1),
    ],
)
def test_the_worst_window_with_ones_own_domain_or_many_weights(name, domain, width, density):
    model, (features, labels) = make_problem(name, 0.0, 3, 24, width)
    features *= np.random.default_rng(0).random(features.shape) < density
    dense, losses = weighted((features, labels), 3), np.linspace(3, 2, 24)
    data = (features if density == 1 else sparse.csr_array(features), *dense[1:])
    regret = rr.window_regret(losses, model, data, 16, domain=domain)
    assert_certified(regret, losses, reference.optima(model, dense, 16, domain), 16)
    assert_attained(regret, losses, model, data, 16, domain)
    assert regret.worst.converged


def test_a_loss_that_is_not_convex_is_refused():
    _, data = make_problem("own", 0.0, 0)
    model = rr.Linear(lambda scores, label: jnp.log1p((scores[0] - label) ** 2), 3, l2=0.1)
    with pytest.raises(rr.InputError, match="not convex"):
        rr.window_regret(np.ones(30), model, data, 16)


def test_a_column_of_unix_seconds():
    features, labels = reference.random_data(0, 1100, 3, 2, 2.0)
    seconds = 1.7e9 + 3600 * np.arange(1100)
    data = np.column_stack([features, seconds, np.ones(1100)]), labels
    model, losses = rr.Linear("hinge", 5, 2), np.ones(1100)
    worst = rr.window_regret(losses, model, data, 1000).worst
    # The same problem for CVXPY, with that column in units of 1e9 and so free of the ball.
    import cvxpy as cp

    rows, free, rest = slice(worst.start, worst.start + 1000), cp.Variable(), cp.Variable(4)
    scores = np.delete(data[0][rows], 3, axis=1) @ rest + seconds[rows] / 1e9 * free
    total = cp.sum(cp.pos(1 - cp.multiply(2 * labels[rows] - 1, scores)))
    truth = 1000 - cp.Problem(cp.Minimize(total), [cp.norm(rest) <= 100 * 2**0.5]).solve(
        cp.CLARABEL
    )
    assert worst.converged and worst.lower - 1e-3 <= truth <= worst.upper + 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["squared", "logistic"])
def test_many_lengths_share_one_compilation(name, compilations):
    model, data = make_problem(name, 0.05, 4, count=60)
    losses = np.linspace(0.5, 2, 60)
    rr.adaptive_regret(losses, model, data, (2, 33))
    compilations.clear()
    found = rr.adaptive_regret(losses, model, iter(cut(data, 25)), (60, 1, 7, 20, 45))
    assert list(found) == [60, 1, 7, 20, 45] and not compilations
    for window, regret in found.items():
        truth = assert_certified(
            regret, losses, reference.optima(model, data, window, None), window
        )
        assert regret.worst.converged and regret.worst.lower <= truth.max() + 1e-5
