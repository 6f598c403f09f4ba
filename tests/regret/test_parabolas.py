"""Bounds from sums alone, with no solver to fall back on, against optima found independently."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

import rolling_regret as rr
from rolling_regret.data.batch import Batch
from rolling_regret.losses import classification
from rolling_regret.regret import anchors, bounds, comparators, segments
from tests import reference
from tests.cases import exhaustive, product

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
LOSSES = {"two": ("logistic", 2), "three": ("logistic", 3), "poisson": ("poisson", None)}
LOSSES |= {"huber": ("huber", None)}
STREAMS = ("plain", "separable", "collinear", "drift", "huge", "weighted")
WINDOW = 128
WIDTH = 4


def stream(kind, loss, classes, count):
    rng = np.random.default_rng(STREAMS.index(kind))
    features = rng.normal(size=(count, WIDTH))
    if kind == "collinear":
        features[:, 0], features[:, 1] = 1, 2 * features[:, 2]
    scores = features @ rng.normal(size=(WIDTH, classes or 1)) / 2
    scores[count // 2 :] *= -1 if kind == "drift" else 1
    noise = 0 if kind == "separable" else 1
    if classes:
        labels = (scores + noise * rng.gumbel(size=scores.shape)).argmax(axis=1)
    elif loss == "poisson":
        labels = rng.poisson(np.exp(scores[:, 0] / 2)).astype(float)
    else:
        labels = scores[:, 0] + noise * rng.standard_t(3, count)
    features[:, 0] *= 1e6 if kind == "huge" else 1
    return (
        features,
        labels,
        rng.choice([0, 1, 3.0], count) if kind == "weighted" else np.ones(count),
    )


def pose(model, data, window, domain):
    comparator = comparators.choose(model, domain, 100.0)
    return segments.SegmentProblems(comparator, Batch.from_chunk(data), window, window)


def summed(model, data, window, domain=None, dtype=np.float64):
    """The walk's bounds and weights, and the share of windows that it made tight."""
    count = len(data[1]) - window + 1
    with jax.enable_x64(True):
        problems = pose(model, data, window, domain)
        first = problems.first_bounds()
        wanted = bounds.Tolerance(np.zeros((1, count)), np.full((1, count), 20.0), 2e-3)
        arguments = problems.segment, first, wanted.pad(problems.capacity)
        arguments = jax.tree.map(
            lambda x: x.astype(dtype) if getattr(x, "dtype", 0) == np.float64 else x, arguments
        )
    with jax.enable_x64(dtype == np.float64):
        found = bounds.to_host(anchors.walk(*jax.device_get(arguments), 10**6).bounds, count)
    return found, np.mean(found.upper - found.lower <= wanted.max_gap(found))


def derivatives(loss, scores, labels):
    if loss == "logistic":
        p, hot = special.softmax(scores, axis=1), np.eye(scores.shape[1])[labels]
        bend = p[:, :, None] * (np.eye(scores.shape[1]) - p[:, None])
        return special.logsumexp(scores, axis=1) - (scores * hot).sum(axis=1), p - hot, bend
    s = scores[:, 0]
    if loss == "poisson":
        value = np.exp(s) - labels * s + special.xlogy(labels, labels) - labels
        return value, (np.exp(s) - labels)[:, None], np.exp(s)[:, None, None]
    inside = (abs(s - labels) <= 1)[:, None, None] + 1e-6
    return special.huber(1, s - labels), np.clip(s - labels, -1, 1)[:, None], inside


def newton_optima(loss, classes, l2, data, window):
    weights, optima = np.zeros((classes or 1, data[0].shape[1])), []
    for start in range(len(data[1]) - window + 1):
        z, y, c = (x[start : start + window] for x in data)

        def objective(w, z=z, y=y, c=c):
            return c @ derivatives(loss, z @ w.T, y)[0] + window * l2 / 2 * np.sum(w * w)

        for _ in range(200):
            _, slope, bend = derivatives(loss, z @ weights.T, y)
            gradient = ((slope.T * c) @ z + window * l2 * weights).ravel()
            hessian = np.einsum(
                "nkl,nij->kilj", bend * c[:, None, None], z[:, :, None] * z[:, None]
            )
            hessian = hessian.reshape(weights.size, -1) + window * l2 * np.eye(weights.size)
            scale = np.diag(hessian) ** -0.5
            step = scale * np.linalg.lstsq(hessian * np.outer(scale, scale), scale * gradient)[0]
            if step @ gradient < 1e-10:
                break
            step, now = step.reshape(weights.shape), objective(weights)
            while not objective(weights - step) <= now:
                step /= 2
            weights = weights - step
        optima.append(objective(weights))
    return np.array(optima)


def assert_holds(found, optima, starts=slice(None), accuracy=1e-9):
    slack = accuracy * (1 + abs(optima))
    assert (found.lower[starts] <= optima + slack).all()
    assert (optima <= found.upper[starts] + slack).all()


@pytest.mark.parametrize(("name", "windows"), product(LOSSES, [60, 900], usual=[("three", 60)]))
def test_with_a_penalty_every_window_holds_newtons_optimum(name, windows):
    loss, classes = LOSSES[name]
    model = rr.Linear(loss, WIDTH, classes, 1e-3)
    for kind in STREAMS:
        data = stream(kind, loss, classes, WINDOW + windows - 1)
        found, tight = summed(model, data, WINDOW)
        assert_holds(found, newton_optima(loss, classes, 1e-3, data, WINDOW))
        assert tight > 0.95 or kind == "huge", kind


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["elec2.csv.gz", "weather.csv"])
def test_real_streams(real_data, name):
    features, labels = rr.streams.read(real_data / name).scaled().take(3000).arrays()
    data = np.float64(features), labels, np.ones(len(labels))
    found, tight = summed(rr.Linear("logistic", features.shape[1], 2, 1e-3), data, 500)
    assert_holds(found, newton_optima("logistic", 2, 1e-3, data, 500))
    assert tight == 1


DOMAINS = {
    "wide ball": rr.Ball(100.0),
    "small ball": rr.Ball(0.5),
    "box": rr.Box(0.3),
    "l1 ball": rr.L1Ball(0.8),
    "simplex": rr.Simplex(1.0),
}


@pytest.mark.parametrize(
    ("name", "domain_name"),
    product(LOSSES, DOMAINS, usual=[("huber", "l1 ball")]),
)
def test_in_a_domain_windows_hold_cvxpys_optimum(name, domain_name):
    loss, classes = LOSSES[name]
    domain = DOMAINS[domain_name]
    starts = np.arange(0, 200, 33)
    model = rr.Linear(loss, WIDTH, classes)
    for kind in set(STREAMS) - {"huge"}:  # CVXPY's solvers fail on that.
        data = stream(kind, loss, classes, WINDOW + 199)
        found, tight = summed(model, data, WINDOW, domain)
        assert_holds(found, reference.optima(model, data, WINDOW, domain, starts), starts, 2e-6)
        assert tight > 0.9 or kind != "plain"


@pytest.mark.exhaustive
def test_by_default_every_window_of_a_narrow_smooth_problem_is_tight():
    data, model = stream("drift", "logistic", 2, 1000), rr.Linear("logistic", WIDTH, 2)
    regret = rr.window_regret(rr.run(rr.ogd(0.1), model, data).losses, model, data, WINDOW)
    assert (
        regret.upper - regret.lower <= 0.01 * np.maximum(abs(regret.lower), regret.loss / 100)
    ).all()


@pytest.mark.exhaustive
def test_log_wealth():
    ratios = np.exp(np.random.default_rng(0).normal(0, 0.2, (WINDOW + 199, WIDTH)))
    model, data = rr.Linear("log_wealth", WIDTH), (ratios, np.zeros(len(ratios)))
    found, tight = summed(model, data, WINDOW, rr.Simplex(1.0))
    starts = np.arange(0, 200, 9)
    assert_holds(
        found, reference.optima(model, data, WINDOW, rr.Simplex(1.0), starts), starts, 2e-6
    )
    assert tight > 0.9


def test_in_float32_the_bounds_allow_for_its_rounding():
    model = rr.Linear("logistic", WIDTH, 2, 1e-2)
    for kind in STREAMS:
        features, *rest = stream(kind, "logistic", 2, WINDOW + 59)
        data = np.float64(np.float32(features)), *rest
        found, tight = summed(model, data, WINDOW, dtype=np.float32)
        assert found.lower.dtype == np.float32 and (tight > 0.9 or kind != "plain")
        assert_holds(found, newton_optima("logistic", 2, 1e-2, data, WINDOW))


@pytest.mark.parametrize(
    ("loss", "rows"),
    [
        (classification.BinaryLogistic(), 1),
        (rr.losses.Logistic(), 4),
        (rr.losses.Poisson(), 2),
        (rr.losses.Huber(0.7), 2),
        (rr.losses.Squared(), 1),
        (rr.losses.LogWealth(), 1),
    ],
)
def test_a_loss_is_below_its_upper_parabola_and_above_every_tangent_of_its_lower(loss, rows):
    rng, count = np.random.default_rng(0), 20_000
    scores, distance = rng.normal(0, 3, (rows, count)), 10 ** rng.uniform(-2, 1, count)
    scores = abs(scores) if loss.name == "log_wealth" else scores
    labels = rng.integers(0, 2, count if loss.classifies or rows == 1 else (rows, count))
    near, far = (
        distance * rng.uniform(-1.5, 1.5, scores.shape).clip(-1, 1),
        rng.normal(size=scores.shape),
    )
    with jax.enable_x64(True):
        scores, labels = (
            jnp.asarray(scores),
            jnp.asarray(labels if loss.classifies else 1.0 * labels),
        )
        least, greatest = jax.vmap(loss.curvature_range, -1, -1)(scores, labels, distance)

        def rise(move):
            tangent = np.sum(np.asarray(loss.gradient(scores, labels)) * move, axis=0)
            return (
                np.asarray(loss.value(scores + move, labels) - loss.value(scores, labels)) - tangent
            )

        def pull(bend):
            return (
                np.einsum("kln,ln->kn", bend, near) if bend.ndim == 3 else np.asarray(bend) * near
            )

        assert (rise(near) <= np.sum(pull(greatest) * near, axis=0) / 2 * (1 + 1e-9) + 1e-9).all()
        for move in (near, near * rng.uniform(0, 3, count), far * distance, far * 5):
            assert (rise(move) >= np.sum(pull(least) * (move - near / 2), axis=0) - 1e-8).all()


@dataclasses.dataclass(frozen=True)
class LogCosh(rr.Loss):
    greatest: float = 1.0
    nonnegative = True

    def __call__(self, scores, label):
        return jnp.logaddexp(scores[0] - label, label - scores[0]) - jnp.log(2.0)

    def curvature_range(self, scores, label, distance):
        furthest = abs(scores - label) + distance
        nearest = jnp.maximum(abs(scores - label) - distance, 0)
        return jnp.cosh(furthest) ** -2, self.greatest * jnp.cosh(nearest) ** -2


@pytest.mark.exhaustive
def test_a_loss_of_ones_own_joins_by_its_curvature():
    z, y, _ = data = stream("plain", "huber", None, WINDOW + 99)
    found, tight = summed(rr.Linear(LogCosh(), WIDTH), data, WINDOW)
    best = optimize.minimize(
        lambda w: np.log(np.cosh(z[50:178] @ w - y[50:178])).sum(), np.zeros(4)
    )
    assert tight == 1 and found.lower[50] <= best.fun <= found.upper[50] + 1e-7


@pytest.mark.exhaustive
def test_the_curvature_of_ones_own_loss_is_checked():
    data = stream("plain", "huber", None, WINDOW + 99)
    with pytest.raises(rr.InputError, match="curvature_range"):
        rr.window_regret(np.ones(WINDOW + 99), rr.Linear(LogCosh(0.2), WIDTH), data, WINDOW)


@pytest.mark.parametrize("domain", [exhaustive(None), rr.Box(1.0)])
def test_lapack_gets_one_matrix_at_a_time(domain):
    """Batches wait for XLA's thread pool from inside it, so two walks at once would hang."""
    model, data = rr.Linear("logistic", WIDTH, 2), stream("plain", "logistic", 2, 200)
    with jax.enable_x64(True):
        problems = pose(model, data, WINDOW, domain)
        wanted = bounds.Tolerance(*np.ones((2, 1, problems.capacity)), 0.01)
        text = (
            jax.jit(anchors.walk)
            .lower(problems.segment, problems.first_bounds(), wanted, 9)
            .as_text()
        )
    calls = [line.split(") -> ")[0] for line in text.splitlines() if "@lapack_" in line]
    assert calls and not [x for x in calls if re.search(r"tensor<(\d+x){3}", x)]
