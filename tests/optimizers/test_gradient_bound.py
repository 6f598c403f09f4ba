"""`ader`, `sword` and `saol` keep the largest gradient, and the command checks their bound."""

import re

import jax
import numpy as np
import pytest

import rolling_regret as rr

FACTORIES = {"ader": rr.ader, "sword": lambda *x: rr.sword(*x, 1.0), "saol": rr.saol}


@pytest.mark.parametrize("name", FACTORIES)
def test_the_largest_gradient_is_kept_and_a_released_state_opens(name):
    rows = np.random.default_rng(0).normal(size=(50, 3))
    optimizer = FACTORIES[name](rr.Ball(1.0), 50, 0.5)
    model = rr.Custom(lambda key: np.zeros(3), lambda weights, row, label, key: weights @ row)
    state = rr.run(optimizer, model, (rows, np.zeros(50))).state
    assert state.opt_state.max_gradient_norm == pytest.approx(np.linalg.norm(rows, axis=1).max())

    arrays = state.to_arrays()
    del arrays["opt_state/max_gradient_norm"]
    opened = rr.RunState.from_arrays(arrays, like=state)
    expected = state.opt_state._replace(max_gradient_norm=0)
    jax.tree.map(np.testing.assert_array_equal, opened.opt_state, expected)


def test_the_command_gives_a_figure_that_settles_it(command):
    settings = {"data__generator": "abrupt_classes", "data__limit": 300, "window": 100}
    settings |= {"learners": "sword", "domain__kind": "ball", "optimizer__smoothness": 1}
    settings |= {"regret__enabled": False}
    command(optimizer__gradient_bound=0.1, **settings)
    (figure,) = re.findall(r"Set --config.optimizer.gradient_bound=([\d.]+)\.", command.said)
    # A hinge gradient has a row's features in two classes.
    rows, _ = rr.streams.generate("abrupt_classes").take(300).arrays()
    largest = 2**0.5 * np.linalg.norm(rows, axis=1).max()
    assert largest / 2 < float(figure) < 1.1 * largest
    command(optimizer__gradient_bound=1.1 * largest, workdir="again", **settings)
    assert "gradient_bound" not in command.said


def test_without_bounds_the_fields_learners_measure_them(command):
    keys = {"data__generator": "stationary_regression", "data__limit": 2000, "burn_in": 1000}
    keys |= {"domain__kind": "ball", "domain__radius": 3, "regret__enabled": False}
    _, targets = rr.streams.generate("stationary_regression").take(2000).arrays()
    for run in command(learners="ader,sword,saol", **keys)["runs"]:
        loss_of_zero_weights = 0.5 * np.sum(targets[-run["window"] :] ** 2)
        assert run["worst_loss"]["value"] < loss_of_zero_weights / 10


def test_all_that_cannot_be_derived_is_asked_for_at_once(command):
    message = command(learners="ogd,ader,sword", data__generator="abrupt_classes", status=2)
    assert "domain.kind=ball" in message and "ader, sword" in message
    assert "optimizer.smoothness" in message
