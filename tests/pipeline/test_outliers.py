"""Outlying labels are judged by the earlier ones alone, and those that recur are learnt."""

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from rolling_regret.pipeline import outliers

ORDINARY = np.resize([1.0, 2.0, 3.0], 30)


def clip(values):
    return outliers.clip_column(outliers.Range(), np.asarray(values), outliers.LABEL_FACTOR)


def test_a_peak_is_clipped_once_and_then_learnt():
    _, learnt = clip([*ORDINARY, 900, *ORDINARY, 950, *ORDINARY])
    assert learnt[30] == 3
    assert learnt[61] == 950


def test_an_absurd_value_does_not_excuse_the_next():
    _, learnt = clip([*ORDINARY, 1e12, 1e12])
    assert learnt[30:].tolist() == [3, 3]


def test_an_outlier_among_the_first_values_is_found_and_left_out_of_the_range():
    seen, _ = clip([1e6, *ORDINARY])
    assert seen.opened_badly
    assert (seen.low, seen.high) == (1, 3)


@pytest.mark.parametrize("seed", range(5))
def test_a_column_is_clipped_as_its_values_are_one_by_one(seed):
    values = np.random.default_rng(seed).standard_cauchy(300) ** 3
    seen = outliers.Range()
    expected = []
    for value in values.tolist():
        seen, learnt = outliers.clip_value(seen, value, outliers.LABEL_FACTOR)
        expected.append(learnt)
    assert expected != values.tolist()
    after, found = clip(values)
    assert after == seen
    assert found.tolist() == expected


def test_a_yearly_peak_that_a_column_marks_is_learnt(command):
    is_sale = np.arange(365 * 8) % 365 == 330
    labels = np.where(is_sale, 400, 10) + np.random.default_rng(0).normal(size=len(is_sale))
    pd.DataFrame({"sale": is_sale * 1.0, "y": labels}).to_csv("d.csv", index=False)
    command(data__path="d.csv", learners="auto", regret__enabled=False)
    predicted = rr.load("out").best.predict(pd.DataFrame({"sale": [0.0, 1.0]}))
    np.testing.assert_allclose(predicted, [10, 400], rtol=0.25)
