"""`run` on dense and on sparse rows. Other tests borrow its data and helpers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import sparse

import rolling_regret as rr
from tests import reference

DATA = reference.random_data(0, 300, 5, classes=3)
MODEL = rr.Linear("logistic", 5, 3, l2=0.01)


def cut(data, size):
    return [(data[0][i : i + size], data[1][i : i + size]) for i in range(0, len(data[1]), size)]


@pytest.mark.parametrize(
    ("loss", "ours", "rule"),
    [
        ("hinge", rr.ogd, reference.OGD),
        ("logistic", rr.convg_adam, reference.ConvgAdam),
        ("squared", rr.convg_adam, reference.ConvgAdam),
        pytest.param("hinge", rr.convg_adam, reference.ConvgAdam, marks=pytest.mark.exhaustive),
        pytest.param("logistic", rr.ogd, reference.OGD, marks=pytest.mark.exhaustive),
        pytest.param("squared", rr.ogd, reference.OGD, marks=pytest.mark.exhaustive),
    ],
)
def test_matches_a_float64_loop(loss, ours, rule):
    model = rr.Linear(loss, 5, None if loss == "squared" else 3, l2=0.01)
    losses, weights = reference.run(rule(0.05), loss, model.shape, *DATA, l2=0.01)
    with jax.enable_x64(True):
        result = rr.run(ours(0.05), model, DATA)
    np.testing.assert_allclose(result.losses, losses, atol=1e-10)
    np.testing.assert_allclose(result.params, weights, atol=1e-10)


@pytest.mark.parametrize("model", [MODEL, rr.Network(5, "dnn_adam")])
def test_chunk_size_and_resuming_change_nothing(model):
    optimizer = rr.convg_adam(0.05)
    whole = rr.run(optimizer, model, DATA).losses
    for size in (1, 128, 150):
        np.testing.assert_array_equal(rr.run(optimizer, model, cut(DATA, size)).losses, whole)
    first, second = cut(DATA, 170)
    state = rr.run(optimizer, model, first).state
    for _ in range(2):  # A state can be used more than once.
        np.testing.assert_array_equal(
            rr.run(optimizer, model, second, state=state).losses, whole[170:]
        )


@pytest.mark.parametrize("num_calls", [30, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_step_sizes_calls_and_short_chunks_share_one_compilation(compilations, num_calls):
    chain = optax.chain(optax.clip(1.0), rr.ogd(0.1))
    for optimizer in (rr.convg_adam(0.1), chain):
        rr.run(optimizer, MODEL, DATA)
    assert compilations
    compilations.clear()
    arrays = len(jax.live_arrays())
    for count, step in enumerate(np.geomspace(1e-3, 1, 50).tolist(), 1):
        rr.run(rr.convg_adam(step), rr.Linear("logistic", 5, 3, l2=step), cut(DATA, 250 + count))
    for _ in range(num_calls):
        rr.run(chain, MODEL, cut(DATA, 7)[0])
    assert not compilations
    assert len(jax.live_arrays()) <= arrays


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(optax.polyak_sgd(), marks=pytest.mark.exhaustive),
        optax.MultiSteps(optax.polyak_sgd(), 1),
        pytest.param(optax.MultiSteps(optax.sgd(0.05), 2), marks=pytest.mark.exhaustive),
        pytest.param(rr.self_tuning(100), marks=pytest.mark.exhaustive),
    ],
)
def test_a_loss_function_over_a_pytree_with_extra_arguments(optimizer):
    features = np.random.default_rng(0).normal(size=(400, 2, 2))
    labels = features.sum(axis=(1, 2)) + 3

    def loss(params, x, y):
        return (jnp.sum(params["w"] * x) + params["b"][0] - y) ** 2

    result = rr.run(
        optimizer, loss, (features, labels), params={"w": jnp.zeros((2, 2)), "b": [0.0]}
    )
    assert result.losses[0] == pytest.approx(labels[0] ** 2)
    assert result.params["b"][0] == pytest.approx(3, abs=0.05)


def test_a_feature_that_is_not_a_number_is_pointed_out():
    features = np.where(np.arange(300)[:, None] == 7, np.nan, DATA[0])
    with pytest.warns(RuntimeWarning, match="Row 7 "):
        rr.run(rr.ogd(0.1), MODEL, (features, DATA[1]))


def test_whole_numbers_serve_as_initial_weights():
    found = rr.run(rr.ogd(0.1), MODEL, DATA, params=np.zeros((3, 5), int))
    np.testing.assert_array_equal(found.losses, rr.run(rr.ogd(0.1), MODEL, DATA).losses)


@pytest.mark.parametrize("other", [rr.ogd(0.1), rr.convg_adam(0.1, memory=5)])
def test_another_optimizers_state_is_refused(other):
    state = rr.run(rr.convg_adam(0.1), MODEL, DATA).state
    with pytest.raises(rr.InputError, match="another kind of optimizer"):
        rr.run(other, MODEL, DATA, state=state)


def test_a_line_search_gets_the_samples_loss_function():
    same_sample = np.ones((5, 2)), np.full(5, 700.0)
    losses = rr.run(optax.lbfgs(), rr.Linear("squared", 2), same_sample).losses
    assert losses[0] == 700**2 / 2 and losses[-1] < 1e-6


def test_draws_differ_by_seed_and_stay_distinct_past_2_to_the_32():
    model, optimizer = rr.Network(5, "dnn_gd"), rr.dnn_gd(0.01)
    state = rr.run(optimizer, model, []).state

    def losses(position, data=DATA):
        return rr.run(optimizer, model, data, state=state._replace(position=position)).losses

    runs = [losses(position) for position in (0, 2**24, 2**31, 2**32)]
    runs.append(rr.run(optimizer, model, DATA, params=state.params, seed=1).losses)
    assert len({run.tobytes() for run in runs}) == 5
    np.testing.assert_array_equal(losses(2**32 - 100, cut(DATA, 70)), losses(2**32 - 100))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((DATA[0], DATA[1][1:]), "one label per row"),
        ((DATA[0][:, 1:], DATA[1]), r"\(n, 5\)"),
        ((DATA[0], DATA[1] - 1), "from 0 to 2"),
        ((DATA[0], DATA[1] + 0.5), "from 0 to 2"),
        ((DATA[0], DATA[1].astype(str)), "must be numbers"),
        (DATA[0], r"\(features, labels\)"),
    ],
)
def test_bad_data_is_explained(data, cause):
    with pytest.raises(rr.InputError, match=cause):
        rr.run(rr.ogd(0.1), MODEL, data)


def uneven_rows(count=240, width=1500):
    rng = np.random.default_rng(0)
    lengths = rng.choice([0, 1, 20, 64, 65, 128, 700], count)
    rows = rng.normal(size=(count, width)) * (
        rng.random((count, width)).argsort() < lengths[:, None]
    )
    return sparse.csr_array(rows / 4), rng.integers(0, 3, count)


class TestSparse:
    data, model = uneven_rows(), rr.Linear("logistic", 1500, 3)

    @pytest.mark.parametrize(
        ("optimizer", "rule"),
        [
            pytest.param(rr.ogd(0.1), reference.OGD(0.1), marks=pytest.mark.exhaustive),
            (rr.convg_adam(0.02, 0.95, 0.9), reference.ConvgAdam(0.02, 0.95, 0.9)),
            (rr.convg_adam(0.02, b1=0.0), reference.ConvgAdam(0.02, b1=0.0)),
        ],
    )
    def test_is_exactly_the_dense_algorithm(self, optimizer, rule):
        features, labels = self.data
        losses, weights = reference.run(rule, "logistic", (3, 1500), features.toarray(), labels)
        with jax.enable_x64(True):
            result = rr.run(optimizer, self.model, self.data)
        assert result.state.idle is not None and result.state.opt_state.count == 240
        np.testing.assert_allclose(result.losses, losses, atol=1e-10)
        np.testing.assert_allclose(result.params, weights, atol=1e-10)

    @pytest.mark.parametrize(
        "position",
        [0, 2**24 - 100, pytest.param(2**31 - 100, marks=pytest.mark.exhaustive), 2**40 + 5],
    )
    def test_chunks_and_late_positions(self, position):
        optimizer = rr.convg_adam(0.02)
        start = rr.run(optimizer, self.model, []).state._replace(position=position)
        whole = rr.run(optimizer, self.model, self.data, state=start)
        state, losses = start, []
        for chunk in cut(self.data, 50):
            result = rr.run(optimizer, self.model, chunk, state=state)
            state, losses = result.state, [*losses, *result.losses]
        np.testing.assert_array_equal(losses, whole.losses)
        assert state.position == position + 240
        mixed = [(x.toarray() if i % 2 else x, y) for i, (x, y) in enumerate(cut(self.data, 50))]
        for data in (mixed, (self.data[0].toarray(), self.data[1])):
            np.testing.assert_allclose(
                rr.run(optimizer, self.model, data).losses, losses, atol=1e-4
            )

    @pytest.mark.parametrize(
        ("optimizer", "l2"),
        [
            (rr.convg_adam(0.02), 0.1),
            (rr.ogd(0.1, rr.Ball(1.0)), 0),
            pytest.param(optax.adagrad(0.1), 0, marks=pytest.mark.exhaustive),
        ],
    )
    def test_others_take_the_dense_update(self, optimizer, l2):
        model = rr.Linear("logistic", 1500, 3, l2)
        dense = rr.run(optimizer, model, (self.data[0].toarray(), self.data[1]))
        np.testing.assert_array_equal(rr.run(optimizer, model, self.data).losses, dense.losses)

    @pytest.mark.parametrize(
        "later",
        [
            rr.convg_adam(0.1),
            pytest.param(rr.convg_adam(0.0, domain=rr.Box(9.0)), marks=pytest.mark.exhaustive),
        ],
    )
    def test_pending_steps_belong_to_the_optimizer_that_left_them(self, later):
        def losses(data):
            state = rr.run(rr.convg_adam(0.02), self.model, data).state
            return rr.run(later, self.model, data, state=state).losses

        dense = self.data[0].toarray(), self.data[1]
        with jax.enable_x64(True):
            np.testing.assert_allclose(losses(self.data), losses(dense), atol=1e-9)

    def test_half_precision_weights(self):
        params = jnp.zeros((3, 1500), jnp.float16)
        found = rr.run(rr.ogd(0.1), self.model, self.data, params=params).losses
        np.testing.assert_allclose(found, rr.run(rr.ogd(0.1), self.model, self.data).losses, 0.03)

    def test_rows_that_are_only_scored(self):
        learn = np.arange(240) % 3 > 0
        found = rr.Learner(rr.convg_adam(0.02), self.model).update(self.data, learn=learn).losses
        kept = rr.run(rr.convg_adam(0.02), self.model, tuple(x[learn] for x in self.data))
        np.testing.assert_array_equal(found[learn], kept.losses)
