"""Prediction intervals whose width follows the paper's constant-step OGD, on a pinball loss."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rolling_regret._core import errors, shapes

_STEP = 1.5  # Over the root of the window.
_MOST_IN_FLIGHT = 2.0  # The furthest that the labels still to come can move a logarithm of a width.


class Rule(NamedTuple):
    """`delay` is the labels' usual one."""

    coverage: Any
    window: Any
    delay: Any


class Width(NamedTuple):
    """The logarithms of the half-width and of the least error so far, and the labels so far.

    Both are infinite until a prediction has been off.
    """

    level: Any = math.inf
    least: Any = math.inf
    labels: Any = 0.0


def step_size(rule: Rule, labels: Any, xp: Any = jnp) -> Any:
    """It is larger during the first window, to find the errors' scale."""
    constant = _STEP / xp.sqrt(xp.minimum(labels, rule.window))
    return xp.minimum(constant, _MOST_IN_FLIGHT / (rule.delay + 1))


def updated(rule: Rule, state: Width, error: Any, given: Any, xp: Any = jnp) -> Width:
    """After a label whose prediction was off by `error`, and had been `given` that half-width."""
    size = xp.where(error > 0, xp.log(xp.where(error > 0, error, 1)), xp.inf)
    least, labels = xp.minimum(state.least, size), state.labels + xp.isfinite(error)
    step = step_size(rule, xp.maximum(labels, 1), xp) * ((error > given) - (1 - rule.coverage))
    level = xp.maximum(state.level + xp.where(xp.isfinite(error), step, 0), least)
    return Width(xp.where(xp.isinf(state.level), size, level), least, labels)


@jax.jit
def half_widths(
    rule: Rule,
    state: Width,
    series: jax.Array,
    misses: jax.Array,
    given: jax.Array,
    first: Any,
    arrived: jax.Array,
) -> tuple[Width, jax.Array]:
    """The state after some samples, and all the half-widths.

    Args:
        rule: The coverage and the step.
        state: That before them, with a row for each series.
        series: Each sample's row.
        misses: By how much each prediction was off, with the samples on the first axis.
        given: The half-widths of the `first` samples, whose labels were still to come.
        first: How many of those there are.
        arrived: For each sample, how many labels have come before it; or -1 to pass it over.
    """

    def learn(label: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        table, given = carry
        after = updated(rule, Width(*table[series[label]]), misses[label], given[label])
        return table.at[series[label]].set(jnp.stack(after)), given

    def step(carry: tuple[Any, ...], place: jax.Array) -> tuple[tuple[Any, ...], None]:
        table, given = jax.lax.fori_loop(done := carry[2], arrived[place], learn, carry[:2])
        own = jnp.where(place < first, given[place], jnp.exp(table[series[place], 0]))
        return (table, given.at[place].set(own), jnp.maximum(done, arrived[place])), None

    start = (jnp.stack(state, axis=1), given, jnp.zeros((), arrived.dtype))
    table, given, _ = jax.lax.scan(step, start, jnp.arange(len(arrived)))[0]
    return Width(*table.swapaxes(0, 1)), given


def conformal(
    predictions: ArrayLike,
    labels: ArrayLike,
    coverage: float = 0.9,
    window: int = 1000,
    label_delay: int = 0,
) -> tuple[jax.Array, jax.Array]:
    """Intervals around any predictions, each made before its label is seen. It can be traced.

    With `u` the logarithm of the half-width, each label takes the step

        u <- max(u + eta * (missed - (1 - coverage)), log of the least error so far)

    where `eta = min(1.5 / sqrt(window), 2 / (label_delay + 1))`. After the first window, the share
    missed in any `N` consecutive samples is at most `1 - coverage + (u_end - u_start) / (eta * N)`,
    whatever the data.

    Args:
        predictions: `(n,)` numbers, or `(n, outputs)`.
        labels: The same shape. A NaN teaches nothing.
        coverage: The share of labels that the intervals should hold.
        window: The samples over which that should be so. A shorter one follows changes sooner.
        label_delay: How many more samples are predicted before a sample's label arrives.

    Returns:
        `lower` and `upper`. They are infinite until a label has come that differs from its
        prediction.

    >>> labels = np.random.default_rng(0).normal(size=5000)
    >>> lower, upper = rr.conformal(np.zeros(5000), labels)
    >>> round(float(np.mean((lower <= labels) & (labels <= upper))), 2)
    0.9
    """
    errors.check_number("coverage", coverage, positive=True, below=1)
    errors.check_count("window", window)
    errors.check_count("label_delay", label_delay, least=0)
    predictions, labels = jnp.asarray(predictions), jnp.asarray(labels)
    shapes.check("The labels", labels, predictions.shape)
    if not predictions.ndim:
        raise errors.InputError("predictions must have the samples on their first axis.")
    misses = jnp.abs(labels - predictions * 1.0)
    state = Width(*(jnp.full((1, *misses.shape[1:]), x, misses.dtype) for x in Width()))
    arrived = np.arange(len(misses)) - label_delay
    _, widths = half_widths(
        Rule(float(coverage), float(window), float(label_delay)),
        state,
        0 * arrived,
        misses,
        misses,
        0,
        arrived,
    )
    return predictions - widths, predictions + widths
