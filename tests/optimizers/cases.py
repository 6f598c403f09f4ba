"""Helpers that several of the optimizers' tests use."""

import functools

import rolling_regret as rr


@functools.cache
def generate(name):
    """Returns 12,000 samples of a generator. They are cached, so copy them before any change."""
    return rr.streams.generate(name, seed=11).take(12_000).scaled("none").arrays()
