"""Tunes ConvgAdam's step size and betas by the gradient of its worst window's regret.

The whole experiment is one differentiable function: learn the stream, sum each window's losses,
subtract the certified optima, and take the largest. The result is then checked on a new stream.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from absl import app

import rolling_regret as rr
from experiments import common

_WINDOW, _MODEL = 200, rr.Linear("squared", num_features=10)


def settings_of(free: jax.Array) -> tuple[jax.Array, ...]:
    """A positive step size, and two betas between 0 and 1."""
    return jnp.exp(free[0]), *jax.nn.sigmoid(free[1:])


def worst_regret(free: jax.Array, data: tuple[jax.Array, jax.Array], best: jax.Array) -> jax.Array:
    optimizer = rr.convg_adam(*settings_of(free))  # type: ignore[arg-type]
    _, outputs = rr.scan_stream(optimizer, _MODEL, rr.init_state(optimizer, _MODEL), data)
    return jnp.max(rr.window_sums(outputs.losses, _WINDOW) - best)


def main(_: Sequence[str]) -> None:
    problems = []
    for seed in (0, 1):
        data = rr.streams.generate("gradual_regression", seed=seed, period=1000).take(5000).arrays()
        problems.append((data, rr.window_optima(_MODEL, data, _WINDOW).lower))
    free = jnp.append(jnp.log(0.003), jax.scipy.special.logit(jnp.array([0.8, 0.81])))
    tuner, value_and_grad = optax.adam(0.15), jax.jit(jax.value_and_grad(worst_regret))
    state, rows = tuner.init(free), []
    for step in range(61):
        regret, gradient = value_and_grad(free, *problems[0])
        if step % 15 == 0:
            numbers = (*settings_of(free), regret, value_and_grad(free, *problems[1])[0])
            rows.append((step, *(f"{number:.3g}" for number in numbers)))
        updates, state = tuner.update(gradient, state)
        free += updates
    common.print_table(("step", "eta", "b1", "b2", "worst regret", "on a new stream"), rows)


if __name__ == "__main__":
    app.run(main)
