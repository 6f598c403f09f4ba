"""Tunes ConvgAdam's step size and betas by the gradient of its worst window's regret.

The whole experiment is one differentiable function: learn the stream, sum each window's losses,
subtract the certified optima, and take the largest. The result is then checked on a new stream.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from absl import app

import rolling_regret as rr
from experiments import common

_WINDOW = 200
_MODEL = rr.Linear("squared", num_features=10)


class _Problem(NamedTuple):
    """A stream, and a lower bound on each window's least loss."""

    data: common.Data
    optima: jax.Array


def _make_problem(seed: int) -> _Problem:
    data = rr.streams.generate("gradual_regression", seed=seed, period=1000).take(5000).arrays()
    return _Problem(data, rr.window_optima(_MODEL, data, _WINDOW).lower)


def _to_settings(free: jax.Array) -> tuple[jax.Array, ...]:
    """Maps three unconstrained numbers to a positive step size, and two betas between 0 and 1."""
    return jnp.exp(free[0]), *jax.nn.sigmoid(free[1:])


def _worst_regret(free: jax.Array, problem: _Problem) -> jax.Array:
    optimizer = rr.convg_adam(*_to_settings(free))  # type: ignore[arg-type]
    state = rr.init_state(optimizer, _MODEL)
    _, outputs = rr.scan_stream(optimizer, _MODEL, state, problem.data)
    return jnp.max(rr.window_sums(outputs.losses, _WINDOW) - problem.optima)


def main(_: Sequence[str]) -> None:
    """Takes 60 steps of Adam on the settings, and prints every fifteenth."""
    training = _make_problem(seed=0)
    held_out = _make_problem(seed=1)
    regret_and_gradient = jax.jit(jax.value_and_grad(_worst_regret))
    free = jnp.append(jnp.log(0.003), jax.scipy.special.logit(jnp.array([0.8, 0.81])))
    tuner = optax.adam(0.15)
    state = tuner.init(free)
    rows = []
    for step in range(61):
        regret, gradient = regret_and_gradient(free, training)
        if step % 15 == 0:
            held_out_regret, _gradient = regret_and_gradient(free, held_out)
            numbers = (*_to_settings(free), regret, held_out_regret)
            rows.append((step, *(f"{number:.3g}" for number in numbers)))
        updates, state = tuner.update(gradient, state)
        free += updates
    common.print_table(("step", "eta", "b1", "b2", "worst regret", "on a new stream"), rows)


if __name__ == "__main__":
    app.run(main)
