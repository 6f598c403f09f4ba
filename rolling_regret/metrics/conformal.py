"""Prediction intervals whose width follows the paper's constant-step OGD, on a pinball loss."""

import math
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rolling_regret._core import errors, serialise, shapes

_STEP = 1.5  # Over the root of the window.
_MAX_IN_FLIGHT = 2.0  # The furthest that the labels still to come can move a logarithm of a width.


class WidthRule(NamedTuple):
    """The share of labels to cover, over how many rows, and the labels' usual delay in rows."""

    coverage: float
    window: float
    delay: float


@serialise.stored("level", "least", "labels")
class Width(NamedTuple):
    """The logarithms of the half-width and of the least error so far, and the labels so far.

    Both are infinite until a prediction has been off.
    """

    level: ArrayLike = math.inf
    least: ArrayLike = math.inf
    labels: ArrayLike = 0.0


def update_width(
    rule: WidthRule,
    state: Width,
    error: ArrayLike,
    given: ArrayLike,
    xp: ModuleType | SimpleNamespace = jnp,
) -> Width:
    """Takes one step, after a prediction was off by `error` and had been `given` that half-width.

    `xp` is `jax.numpy`, or has its functions. An error of NaN teaches nothing.
    """
    is_off = xp.greater(error, 0)
    log_error = xp.where(is_off, xp.log(xp.where(is_off, error, 1)), xp.inf)
    least = xp.minimum(state.least, log_error)
    labels = state.labels + xp.isfinite(error)
    # The step is larger during the first window, to find the errors' scale.
    step_size = _STEP / xp.sqrt(xp.minimum(xp.maximum(labels, 1), rule.window))
    step_size = xp.minimum(step_size, _MAX_IN_FLIGHT / (rule.delay + 1))
    step = step_size * (xp.greater(error, given) - (1 - rule.coverage))
    level = xp.maximum(state.level + xp.where(xp.isfinite(error), step, 0), least)
    return Width(xp.where(xp.isinf(state.level), log_error, level), least, labels)


class _Carry(NamedTuple):
    """Each series' `Width` as a row of a table, each sample's half-width, and the labels learnt."""

    table: jax.Array
    given: jax.Array
    learnt: jax.Array


@jax.jit
def half_widths(
    rule: WidthRule,
    state: Width,
    series: jax.Array,
    misses: jax.Array,
    given: jax.Array,
    first: int,
    arrived: jax.Array,
) -> tuple[Width, jax.Array]:
    """Runs the rule over some samples, and gives the state after them and each one's half-width.

    Args:
        rule: The coverage and the step.
        state: That before them, with a row for each series.
        series: Each sample's row.
        misses: By how much each prediction was off, with the samples on the first axis.
        given: The half-widths of the `first` samples, whose labels were still to come.
        first: How many of those there are.
        arrived: For each sample, how many labels have come before it; or -1 to pass it over.
    """

    def learn(label: jax.Array, carry: _Carry) -> _Carry:
        before = Width(*carry.table[series[label]])
        after = update_width(rule, before, misses[label], carry.given[label])
        return carry._replace(table=carry.table.at[series[label]].set(jnp.stack(after)))

    def step(carry: _Carry, sample: jax.Array) -> tuple[_Carry, None]:
        carry = jax.lax.fori_loop(carry.learnt, arrived[sample], learn, carry)
        level = Width(*carry.table[series[sample]]).level
        half_width = jnp.where(sample < first, carry.given[sample], jnp.exp(level))
        learnt = jnp.maximum(carry.learnt, arrived[sample])
        return _Carry(carry.table, carry.given.at[sample].set(half_width), learnt), None

    start = _Carry(jnp.stack(state, axis=1), given, jnp.zeros((), arrived.dtype))
    end, _ = jax.lax.scan(step, start, jnp.arange(len(arrived)))
    return Width(*end.table.swapaxes(0, 1)), end.given


def conformal(
    predictions: ArrayLike,
    labels: ArrayLike,
    coverage: float = 0.9,
    window: int = 1000,
    label_delay: int = 0,
) -> tuple[jax.Array, jax.Array]:
    """Puts intervals around any predictions, each before its label is seen. It can be traced.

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
    predictions = jnp.asarray(predictions)
    labels = jnp.asarray(labels)
    shapes.check("The labels", labels, predictions.shape)
    if not predictions.ndim:
        raise errors.InputError("predictions must have the samples on their first axis.")
    misses = jnp.abs(labels - predictions * 1.0)
    state = Width(*(jnp.full((1, *misses.shape[1:]), x, misses.dtype) for x in Width()))
    arrived = np.arange(len(misses)) - label_delay
    _, widths = half_widths(
        WidthRule(float(coverage), float(window), float(label_delay)),
        state,
        0 * arrived,
        misses,
        misses,
        0,
        arrived,
    )
    return predictions - widths, predictions + widths
