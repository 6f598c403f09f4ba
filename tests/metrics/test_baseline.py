import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret.metrics import baselines

LABELS = np.random.default_rng(0).integers(0, 4, 200)


def first_to_the_highest_count(labels):
    highest = np.bincount(labels).max()
    return next(y for t, y in enumerate(labels) if np.sum(labels[: t + 1] == y) == highest)


@pytest.mark.parametrize("delay", [0, 2, 300])
@pytest.mark.parametrize("classes", [None, 4])
def test_baselines_use_only_known_labels(classes, delay):
    guesses = rr.evaluation.baselines(LABELS, classes, delay)
    guess = first_to_the_highest_count if classes else np.mean
    known = [LABELS[: max(t - delay, 0)] for t in range(len(LABELS))]
    np.testing.assert_array_equal(guesses.last_label, [x[-1] if len(x) else 0 for x in known])
    np.testing.assert_allclose(guesses.running_guess, [guess(x) if len(x) else 0 for x in known])


@pytest.mark.parametrize("classes", [None, 4])
def test_chunks_do_not_matter_and_an_old_state_stays_as_it_was(classes):
    first = state = baselines.init(classes)
    parts = []
    for labels in np.split(LABELS, [1, 1, 50]):
        state, guesses = baselines.update(state, labels)
        parts.append(guesses)
    np.testing.assert_array_equal(np.hstack(parts), baselines.update(first, LABELS)[1])
    assert not any(map(np.any, first))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([0, 2], 2), "label 1 is 2"),
        (([0.5], 2), "whole numbers"),
        (([1.0, np.nan],), "finite"),
        ((["a"],), "numbers"),
        (([[1.0]],), r"\(n,\)"),
        (([0], 1), "num_classes"),
        (([0], None, -1), "label_delay"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(rr.InputError, match=cause):
        rr.evaluation.baselines(*arguments)


def test_the_running_majority_goes_by_weight():
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(3, size=200), rng.random(200)
    state, first = baselines.update(baselines.init(3, 0), labels[:70], weights[:70])
    _, rest = baselines.update(state, labels[70:], weights[70:])
    expected = [np.bincount(labels[:t], weights[:t], 3).argmax() for t in range(200)]
    assert [*first.running_guess, *rest.running_guess] == expected
