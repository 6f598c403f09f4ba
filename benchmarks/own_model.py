"""What the command adds to a hand-written `lax.scan` that trains configs/flax_mlp.py's network.

Compilation and the report are the same for any length, so the command's cost is the difference
between a long run and a short one. Both sides take their chunks from memory.
"""

import functools
import itertools
import pathlib
import runpy
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app

import rolling_regret as rr
from experiments import common

_EXAMPLE = common.CONFIGS / "flax_mlp.py"
_CHUNK, _STEP, _ROUNDS = 4096, 1e-3, 3
_CHUNKS = {1: 60, 32: 400}  # By batch size: some seconds' worth.
_FROM_MEMORY = f"""
import itertools
def streams():
    chunk = rr.streams.generate("digits").take({_CHUNK}).arrays()
    return {{"turning": lambda config: itertools.repeat(chunk)}}
def sweep(add):
    add()
"""


def _by_hand(size: int) -> Callable[[], object]:
    images, labels = rr.streams.generate("digits").take(_CHUNK).arrays()
    batches = images.reshape(-1, size, 784), labels.reshape(-1, size)
    config = types.SimpleNamespace(user=types.SimpleNamespace(dropout=0.1))
    stream = types.SimpleNamespace(classes=range(10), example=images[0])
    model = runpy.run_path(str(_EXAMPLE))["models"]()["mlp"](config, stream)
    optimizer = rr.convg_adam(_STEP)

    def mean(params: Any, batch: Any, key: jax.Array) -> Any:
        found = jax.vmap(model.loss, (None, 0, 0, 0))(params, *batch, jax.random.split(key, size))
        return found[0].mean(), found

    def step(carry: Any, batch: Any) -> Any:
        params, state, key = carry
        key, drawn = jax.random.split(key)
        gradient, found = jax.grad(mean, has_aux=True)(params, batch, drawn)
        updates, state = optimizer.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state, key), found

    scan = jax.jit(functools.partial(jax.lax.scan, step))

    def train() -> None:
        params = model.init(jax.random.key(0))
        carry = params, optimizer.init(params), jax.random.key(1)
        for _ in range(_CHUNKS[size]):
            carry, (_, metrics) = scan(carry, batches)
        assert jnp.mean(metrics["accuracy"]) > 0.9

    train()
    return train


def _by_command(size: int, chunks: int, folder: pathlib.Path) -> Callable[[], object]:
    settings = {"batch_size": size, "step_sizes": _STEP, "data.limit": chunks * _CHUNK}
    workdirs = (folder / f"{size}-{chunks}-{count}" for count in itertools.count())
    return lambda: rr.run_config(folder / "config.py", next(workdirs), overrides=settings)


def main(_: Sequence[str]) -> None:
    common.print_machine("flax")
    rows = []
    with common.scratch() as folder:
        (folder / "config.py").write_text(_EXAMPLE.read_text() + _FROM_MEMORY)
        for size, chunks in _CHUNKS.items():
            entrants = {x: _by_command(size, n, folder) for x, n in (("1", 1), ("n", chunks + 1))}
            times = common.race(entrants | {"hand": _by_hand(size)}, _ROUNDS)
            each = 1e6 * np.array([times["hand"], times["n"] - times["1"]]) / (chunks * _CHUNK)
            rows.append((size, *(f"{x:.2f}" for x in (*each, each[1] / each[0]))))
    common.print_table(("batch size", "by hand, µs per sample", "the command", "ratio"), rows)


if __name__ == "__main__":
    app.run(main)
