"""The worst regret of every length, against solving every window independently."""

import contextlib

import numpy as np
import pytest
from scipy import sparse

import rolling_regret as rr
from rolling_regret.regret.curve import ladder, tiles
from tests import reference
from tests.cases import exhaustive_except, product
from tests.regret import test_parabolas, test_problems

KINDS = ("plain", "separable", "collinear", "weighted", "huge", "repeating")
COMPARATORS = test_problems.COMPARATORS | {"default": (0.0, None)}
LOSSES = [name for name in test_problems.LOSSES if name not in ("log_wealth", "own, of classes")]
USUAL = [("squared", "default"), ("logistic, of two classes", "penalty"), ("linear", "box")]
PAIRS = [
    *product(LOSSES, COMPARATORS, usual=USUAL),
    *product(["log_wealth"], ["simplex"], usual=[]),
]


def make_stream(name, l2, kind, seed, count=18):
    model, (features, labels) = test_problems.make_problem(name, l2, seed, count)
    weights = np.ones(count)
    if kind == "separable" and model.num_classes:
        labels = features[:, : model.num_classes].argmax(axis=1)
    elif kind == "separable" and name != "poisson":
        labels = (np.ones_like(labels).T * features[:, 0]).T
    elif kind == "collinear":
        features[:, 2] = features[:, 0] + features[:, 1]
    elif kind == "weighted":
        *_, weights = test_problems.weighted((features, labels), seed)
        weights[4:9] = 0
    elif kind == "huge":
        features[:, 1] *= 1e6
    elif kind == "repeating":
        features, labels = (np.resize(x[:4], x.shape) for x in (features, labels))
    return model, (features, labels, weights)


def solve_accurately(problem):
    """Tries ever more cautious solvers, until one does not call its own answer inaccurate."""
    import cvxpy as cp

    attempts = [{"solver": cp.CLARABEL, "max_step_fraction": x} for x in (0.99, 0.9, 0.7, 0.5)]
    for options in [*attempts, {"solver": cp.SCS, "eps": 1e-9}]:
        with contextlib.suppress(cp.SolverError):
            problem.solve(canon_backend=cp.SCIPY_CANON_BACKEND, **options)
            if problem.status == cp.OPTIMAL:
                break
    return problem.value


def solve_every_window(model, data, domain):
    """Gives the optimum of each (start, end), by CVXPY. Its variables are of the features' size."""
    import cvxpy as cp

    features, labels, weights = data
    count = len(labels)
    sizes = np.maximum(np.abs(features).max(axis=0) / 10, 1)
    scaled = cp.Variable(model.shape)
    true = cp.multiply(scaled, np.tile(1 / sizes, (model.shape[0], 1)))
    # Rows outside the window get scores of 1. Weighting them by 0 would still let them overflow.
    inside = cp.Parameter((count, model.shape[0]))
    scores = cp.multiply(inside, (features / sizes) @ scaled.T) + (1 - inside)
    losses_outside = (
        weights * reference._losses(cp, model, cp.Constant(np.ones(inside.shape)), labels).value
    )
    l2 = cp.Parameter(nonneg=True)
    total = weights @ reference._losses(cp, model, scores, labels)
    if model.l2:
        total += l2 / 2 * cp.sum_squares(true)
    problem = cp.Problem(cp.Minimize(total), reference._constraints(cp, domain, true))
    optima = np.full((count + 1, count + 1), np.nan)
    for start, end in zip(*np.triu_indices(count + 1, 1), strict=True):
        is_inside = np.isin(np.arange(count), range(start, end)) & (weights > 0)
        inside.value = np.tile(1.0 * is_inside[:, None], model.shape[0])
        l2.value = (end - start) * model.l2
        optima[start, end] = solve_accurately(problem) - losses_outside[~is_inside].sum()
    return optima


def assert_holds(curve, losses, optima, accuracy):
    """Each length's worst regret is in its interval, and its window attains the lower end."""
    totals = np.append(0, np.cumsum(losses))
    regrets = totals[None] - totals[:, None] - optima
    worst = np.array([np.diagonal(regrets, length).max() for length in curve.window])
    slack = accuracy * (1 + np.abs(worst))
    assert (worst <= curve.upper + slack).all()
    assert (curve.lower <= regrets[curve.start, curve.start + curve.window] + slack).all()


def assert_tight(curve, losses, rtol=0.01):
    totals = np.append(0, np.cumsum(losses))
    loss = totals[curve.start + curve.window] - totals[curve.start]
    assert (curve.upper - curve.lower <= rtol * np.maximum(abs(curve.lower), loss / 100)).all()
    assert curve.converged.all() and curve.message is None


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("seed", exhaustive_except([0, 1], [0]))
@pytest.mark.parametrize(("name", "comparator"), PAIRS)
def test_no_length_misses_and_all_are_tight(name, comparator, seed):
    l2, domain = COMPARATORS[comparator]
    for kind in KINDS:
        model, data = make_stream(name, l2, kind, seed)
        losses = np.random.default_rng(seed).exponential(size=len(data[1]))
        if (name, comparator, kind) == ("poisson", "simplex", "huge"):  # exp(1e5) overflows.
            with pytest.raises(rr.InputError, match="finite at the initial weights"):
                rr.regret_curve(losses, model, data, shortest=1, domain=domain)
            continue
        curve = rr.regret_curve(losses, model, data, shortest=1, domain=domain)
        assert_holds(curve, losses, solve_every_window(model, data, curve.domain), 1e-5)
        assert_tight(curve, losses)


def least_squares_optima(features, labels):
    count = len(labels)
    optima = np.full((count + 1, count + 1), np.nan)
    for start, end in zip(*np.triu_indices(count + 1, 8), strict=True):
        rows = features[start:end]
        residuals = labels[start:end] - rows @ np.linalg.lstsq(rows, labels[start:end])[0]
        optima[start, end] = residuals @ residuals / 2
    return optima


@pytest.fixture(scope="module")
def drifting():
    """A stream with a rare feature and a stepped one, two runs, and all the optima."""
    features, labels = reference.random_data(0, 320, 4)
    features[:, 0] = 1
    features[:, 2] *= (np.arange(320) % 110) < 9
    features[:, 3] = 0.3 * (np.arange(320) // 100)
    model = rr.Linear("squared", 4)
    losses = [rr.run(rr.ogd(step), model, (features, labels)).losses for step in (0.01, 0.2)]
    return (
        model,
        (features, labels),
        np.array(losses, float),
        least_squares_optima(features, labels),
    )


@pytest.fixture
def boxes_alone(monkeypatch):
    monkeypatch.setattr(ladder.Ladder, "climb", lambda *_: 0)


def select_run(curve, run):
    by_run = {name: getattr(curve, name)[run] for name in ("lower", "upper", "start", "converged")}
    return rr.RegretCurve(**vars(curve) | by_run)


def test_boxes_settle_several_runs_with_far_fewer_solves_than_windows(drifting, boxes_alone):
    model, (features, labels), losses, optima = drifting
    shifted = features + np.array([0, 1.7e9, 0, 0]), labels + 1e5  # The intercept takes these up.
    curve = rr.regret_curve(losses, model, shifted, shortest=8)
    assert curve.window.tolist() == list(range(8, 321))
    assert curve.solves < np.isfinite(optima).sum() / 5
    for run, own in enumerate(losses):
        assert_holds(select_run(curve, run), own, optima, 1e-5)
        assert_tight(select_run(curve, run), own)


@pytest.mark.parametrize("name", exhaustive_except(["two", "three", "poisson"], ["two"]))
def test_boxes_settle_a_longer_stream_of_a_curved_loss(name, boxes_alone):
    loss, classes = test_parabolas.LOSSES[name]
    model, data = test_problems.make_problem(
        {"two": "logistic, of two classes", "three": "logistic"}.get(name, name), 0.05, 3, 400
    )
    data = test_problems.weighted(data, 3)
    step = 0.001 if name == "poisson" else 0.03  # A larger one diverges on its exponential.
    losses = rr.run(rr.ogd(step), model, data).losses.astype(float)
    curve = rr.regret_curve(losses, model, data)
    assert_tight(curve, losses)
    for length in (32, 77, 190, 333, 400):
        optima = test_parabolas.newton_optima(loss, classes, 0.05, data, length)
        regrets = reference.sums(losses, length) - optima
        assert regrets.max() <= curve.upper[length - 32] + 1e-8
        assert curve.lower[length - 32] <= regrets[curve.start[length - 32]] + 1e-8


@pytest.mark.parametrize("budget", [0, 20, 250])
def test_a_budget_gives_wider_intervals_and_never_wrong_ones(drifting, budget):
    model, data, (losses, _), optima = drifting
    with pytest.warns(RuntimeWarning, match="Raise max_solves"):
        curve = rr.regret_curve(losses, model, data, shortest=8, max_solves=budget)
    assert curve.solves <= budget
    assert np.isfinite(curve.upper).all() and not curve.converged.all()
    assert_holds(curve, losses, optima, 1e-9)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate", "ignore:The regret of")
@pytest.mark.parametrize("name", ["hinge, of two classes", "own"])
def test_the_lengths_between_those_that_were_solved_are_valid(name):
    model, data = make_stream(name, 0.05, "weighted", 0, count=50)
    losses = np.random.default_rng(0).exponential(size=50)
    curve = rr.regret_curve(losses, model, data, shortest=4, max_solves=60)
    assert 0 < curve.converged.sum() < len(curve.window)
    assert np.isfinite(curve.upper).all()
    assert_holds(curve, losses, solve_every_window(model, data, None), 1e-5)


def test_the_burn_in_chunks_sparse_rows_and_a_diverged_run(drifting):
    model, (features, labels), losses, optima = drifting
    losses = losses.copy()
    losses[1, 200] = np.inf
    chunks = [(sparse.csr_array(features[rows]), labels[rows]) for rows in np.s_[:150, 150:]]
    shares = []
    curve = rr.regret_curve(losses, model, chunks, burn_in=100, on_progress=shares.append)
    assert curve.window[-1] == 220 and curve.start.min() == 100
    optima = np.where(np.arange(321)[:, None] < 100, np.inf, optima)
    assert_holds(select_run(curve, 0), losses[0], optima, 1e-9)
    assert (curve.lower[1] == np.inf).all()
    assert ((curve.start[1] <= 200) & (curve.start[1] + curve.window > 200)).all()
    assert shares == sorted(shares) and 0 < shares[-1] <= 1


def test_the_peak_is_the_largest_regret_over_the_root_of_the_length(drifting):
    model, data, (losses, _), optima = drifting
    peak = rr.regret_curve(losses, model, data, shortest=8).peak()
    totals = np.append(0, np.cumsum(losses))
    lengths = np.abs(np.subtract.outer(np.arange(321), np.arange(321)))
    ratios = (totals[None] - totals[:, None] - optima) / np.sqrt(np.maximum(lengths, 1))
    assert peak.lower <= ratios[peak.start, peak.start + peak.window] + 1e-9
    assert np.nanmax(ratios) <= peak.upper <= 1.01 * peak.lower


@pytest.mark.parametrize("width", [1, 4, 32, 256])
def test_tiles_bound_every_length_and_pick_real_windows(width):
    rng = np.random.default_rng(width)
    terms = rng.normal(0.2, size=(6, 2, width)).cumsum(axis=-1)
    terms[0, 1, width // 3 + 1 :] = -np.inf
    tilts = rng.normal(0.2, 0.1, 6)
    sums = terms[:, 0, :, None] + terms[:, 1, None, :]
    beyond = np.add.outer(np.arange(width), np.arange(width))
    best = np.transpose([sums[:, beyond == n].max(axis=1) for n in range(2 * width - 1)])

    picks = tiles.pick_windows(terms, tilts)
    assert (picks.sums == sums[np.arange(6)[:, None], picks.left, picks.right]).all()
    assert width > 32 or (picks.sums == best).all()

    limits = np.quantile(best[1:], 0.9) + np.zeros((6, 2 * width))
    verdict = tiles.judge_boxes(terms, tilts, limits, np.zeros(6, bool))
    half = 2 * np.arange(width) // width
    is_settled = ~verdict.is_open[:, half[:, None], half]
    assert (sums <= verdict.bounds[:, beyond] + 1e-9)[is_settled].all()
    assert width == 1 or (verdict.is_open.any() and (verdict.bounds <= limits[:, 1:] + 1e-9).all())


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"shortest": 0}, "shortest"), ({}, "Lower shortest"), ({"shortest": 2, "rtol": 2}, "rtol")],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(rr.InputError, match=cause):
        rr.regret_curve(
            np.ones(5), rr.Linear("squared", 1), (np.ones((5, 1)), np.ones(5)), **options
        )
