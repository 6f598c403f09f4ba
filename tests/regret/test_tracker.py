import gc
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret.regret import streaming
from tests import reference
from tests.scan.test_run import cut

MODEL = rr.Linear("hinge", 3, 2, l2=0.01)
DATA = reference.random_data(0, 9000, 3, classes=2)


@pytest.fixture(scope="module")
def losses():
    return np.array([rr.run(rr.ogd(step), MODEL, DATA).losses for step in (0.02, 0.03, 0.05)])


def test_chunks_and_a_checkpoint_change_nothing(losses):
    whole = rr.window_regret(losses, MODEL, DATA, 200)
    tracker, parts = rr.RegretTracker(MODEL, 200), []
    for first, chunk in zip(range(0, 9000, 1500), cut(DATA, 1500), strict=True):
        parts.append(tracker.update(losses[:, first : first + 1500], chunk))
        last, saved = tracker.result(), tracker.to_arrays()
        tracker = rr.RegretTracker(MODEL, 200)
        tracker.restore(saved)
    for field in ("lower", "upper"):
        found = np.hstack([getattr(part, field) for part in [*parts, last]])
        np.testing.assert_array_equal(found, getattr(whole, field))
        np.testing.assert_array_equal(getattr(last.worst, field), found.max(axis=1))


def test_a_state_of_the_first_format_is_restored_unless_its_window_cannot_be_the_same():
    model = rr.Linear("squared", 3)
    data = reference.random_data(0, 4200, 3)
    tracker = rr.RegretTracker(model, 16)
    tracker.update(np.ones(4200), data)
    arrays = tracker.to_arrays()
    del arrays["problem"]
    restored = rr.RegretTracker(model, 16)
    restored.restore(arrays)
    assert restored.result().worst == tracker.result().worst and "problem" not in arrays
    with pytest.raises(rr.InputError, match="another window"):
        rr.RegretTracker(model, 5000).restore(arrays)


@pytest.mark.exhaustive
def test_runs_share_their_solves(losses):
    together = rr.window_regret(losses, MODEL, DATA, 200)
    alone = [rr.window_regret(row, MODEL, DATA, 200) for row in losses]
    assert together.solves < min(sum(each.solves for each in alone), 8801 / 10)
    optima = reference.optima(MODEL, DATA, 200, None, together.worst.start)
    truth = together.loss[range(3), together.worst.start] - optima
    assert (together.worst.lower - 1e-4 <= truth).all() and (truth <= together.worst.upper).all()


def test_burn_in_and_the_curve(losses):
    regret = rr.window_regret(losses[0], MODEL, DATA, 200, burn_in=5000, curve=True)
    assert regret.worst.start >= 5000 and regret.worst.upper == regret.upper[5000:].max()
    assert regret.lower.max() > regret.worst.upper and regret.worst.converged
    assert np.median((regret.upper - regret.lower) / regret.loss) < 0.1


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_bad_loss_touches_only_its_run_and_windows(losses, bad):
    losses = losses.copy()
    losses[1, 700] = bad
    regret = rr.window_regret(losses, MODEL, DATA, 200)
    assert np.argwhere(~np.isfinite(regret.upper)).tolist() == [[1, x] for x in range(501, 701)]
    assert regret.worst.converged.tolist() == [True, False, True] and regret.worst.start[1] == 501


@pytest.mark.exhaustive
@pytest.mark.parametrize("chunks", [32, 64])
def test_memory_does_not_grow_with_the_stream(chunks):
    model = rr.Linear("squared", 10)
    learner, tracker, sizes = rr.Learner(rr.ogd(0.01), model), rr.RegretTracker(model, 100), []
    for index, chunk in enumerate(rr.streams.generate("gradual_regression").take(chunks * 2048)):
        if index == 8:
            tracemalloc.start()
        tracker.update(learner.update(chunk).losses, chunk)
        if index in (15, chunks - 1):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < (chunks - 16) * 2048  # Less than a byte per sample.


def test_a_comparator_of_ones_own_fixed_or_moving():
    features, labels = data = reference.random_data(1, 2100, 2)
    path, losses = np.random.default_rng(0).normal(size=(2100, 2)), np.ones((2, 2100))

    def loss(params, x, y):
        return jnp.abs(params["w"] @ x - y)

    moving = (lambda t: {"w": jnp.asarray(path)[t]}, path)
    for comparator, weights in (({"w": path[0]}, path[:1]), moving):
        expected = reference.sums(1 - np.abs((weights * features).sum(axis=1) - labels), 50)
        regret = rr.comparator_regret(losses, loss, cut(data, 1500), comparator, 50, burn_in=900)
        np.testing.assert_allclose(regret.upper[1], expected, atol=1e-3)
        assert regret.worst.start.tolist() == [900 + expected[900:].argmax()] * 2


def test_a_networks_comparator_is_least_squares_in_the_expected_output():
    data, model = reference.random_data(2, 40, 3), rr.Network(3, "dnn_gd", rho=0.5)
    regret = rr.window_regret(np.zeros(40), model, data, 16, domain=rr.Box(0.4), every_window=True)
    optima = reference.optima(rr.Linear("squared", 3), (data[0] / 2, data[1]), 16, rr.Box(0.4))
    np.testing.assert_allclose(-regret.upper, optima, rtol=0.011)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"losses": np.ones(8999)}, "8,999 losses but at least 9,000 samples"),
        ({"data": iter([])}, "made again"),
        ({"window": 9001}, "fewer than the window"),
        ({"burn_in": 8801}, "Lower burn_in"),
        ({"rtol": 0}, "rtol"),
        ({"model": rr.Network(3, "dnn_gd", activation="relu")}, "comparator_regret"),
        (
            {"data": (np.where(np.arange(9000)[:, None] == 7, np.nan, DATA[0]), DATA[1])},
            "Sample 7 ",
        ),
    ],
)
def test_bad_arguments_are_explained(changes, cause):
    arguments = {
        "losses": np.ones(9000),
        "model": MODEL,
        "data": DATA,
        "window": 200,
        "max_solves": 0,
    }
    with pytest.raises(rr.InputError, match=cause):
        rr.window_regret(**(arguments | changes))


def test_a_networks_domain_is_reported_as_given():
    assert rr.RegretTracker(rr.Network(3, "dnn_gd"), 9, domain=rr.Ball(2.0)).domain == rr.Ball(2.0)


def test_a_comparator_is_scored_in_float64():
    noise = np.random.default_rng(0).normal(size=50)
    data, weights = (np.ones((50, 1)), 1.7e9 + noise), np.full((1, 1), 1.7e9)
    regret = rr.comparator_regret(noise**2 / 2, rr.Linear("squared", 1), data, weights, 20)
    np.testing.assert_allclose(regret.upper, 0, atol=1e-4)


def test_a_quick_look_is_wider_and_changes_nothing(monkeypatch):
    monkeypatch.setattr("rolling_regret.regret.streaming._QUICK_LOOK_WEIGHTS", 0)
    data, model = reference.random_data(1, 400, 3, 3, 2.0), rr.Linear("hinge", 3, 3, 0.05)
    tracker = rr.RegretTracker(model, 16)
    tracker.update(np.ones(400), data)
    quick, full = tracker.result(quick=True), tracker.result()
    assert quick.solves == 8 and not quick.worst.converged and "quick look" in quick.message
    assert quick.worst.lower <= full.worst.upper and full.worst.lower <= quick.worst.upper
    assert full.worst == rr.window_regret(np.ones(400), model, data, 16).worst


def test_a_quick_look_at_a_smooth_loss_compiles_no_second_solver(compilations):
    tracker = rr.RegretTracker(rr.Linear("logistic", 3, 2, l2=0.01), 200, curve=True)
    tracker.update(np.ones(400), cut(DATA, 400)[0])
    full, count = tracker.result(), len(compilations)
    assert tracker.result(quick=True).worst.lower == full.worst.lower
    assert len(compilations) == count


@pytest.mark.parametrize(
    ("width", "samples", "options", "advice"),
    [
        (785, 10_000, {}, None),  # The demo.
        (785, 60_000, {}, "may take minutes"),
        (785, None, {}, "may take minutes"),
        (785, None, {"max_solves": 0}, None),
        (785, 2000, {"every_window": True}, "Turn it off"),
        (8, None, {"every_window": True}, None),
    ],
)
def test_only_long_work_is_announced(width, samples, options, advice):
    plan = streaming.Options(rr.Linear("hinge", width, 10, l2=0.01), 1000, **options)
    found = streaming.describe_long_work(plan, samples)
    assert advice in found if advice else found is None
