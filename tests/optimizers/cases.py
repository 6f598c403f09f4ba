"""Helpers that several of the optimizers' tests use."""

import functools

import pytest

import rolling_regret as rr


def exhaustive(*values):
    """Marks one case of a parametrised test as being for `make test-all` only."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def exhaustive_except(names, representatives):
    """Returns a case for each name, of which `make test` runs only the representatives."""
    assert set(representatives) <= set(names)
    return [name if name in representatives else exhaustive(name) for name in names]


@functools.cache
def generate(name):
    """Returns 12,000 samples of a generator. They are cached, so copy them before any change."""
    return rr.streams.generate(name, seed=11).take(12_000).scaled("none").arrays()
