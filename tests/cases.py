"""Keeps a few cases of a cross product in `make test`, as each costs its own compilation."""

import itertools

import pytest


def exhaustive(*values):
    """Makes a case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def exhaustive_except(names, representatives):
    """Returns a case for each name, of which `make test` runs only the representatives."""
    assert set(representatives) <= set(names)
    return [name if name in representatives else exhaustive(name) for name in names]


def product(*axes, usual):
    """Lists every combination. All but the `usual` ones are exhaustive."""
    cases = list(itertools.product(*axes))
    assert set(usual) <= set(cases)
    return [case if case in usual else exhaustive(*case) for case in cases]
