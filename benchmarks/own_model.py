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
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from absl import app

import rolling_regret as rr
from experiments import common

_EXAMPLE = common.CONFIGS / "flax_mlp.py"
_CHUNK_ROWS = 4096
_STEP_SIZE = 1e-3
_ROUNDS = 3
_CHUNKS_BY_BATCH_SIZE = {1: 60, 32: 400}  # Some seconds' worth.
# Added to the example, this replaces its stream by one chunk in memory, and its sweep by one run.
_FROM_MEMORY = f"""
import itertools
def streams():
    chunk = rr.streams.generate("digits").take({_CHUNK_ROWS}).arrays()
    return {{"turning": lambda config: itertools.repeat(chunk)}}
def sweep(add):
    add()
"""


class _Training(NamedTuple):
    """What the hand-written scan carries."""

    params: optax.Params
    optimizer_state: optax.OptState
    key: jax.Array


class _Scores(NamedTuple):
    """What it records of each sample, as the command does."""

    losses: jax.Array
    metrics: dict[str, jax.Array]


def _prepare_by_hand(batch_size: int, chunks: int) -> Callable[[], object]:
    images, labels = rr.streams.generate("digits").take(_CHUNK_ROWS).arrays()
    batches = (images.reshape(-1, batch_size, 784), labels.reshape(-1, batch_size))
    config = types.SimpleNamespace(user=types.SimpleNamespace(dropout=0.1))
    stream = types.SimpleNamespace(classes=range(10), example=images[0])
    model = runpy.run_path(str(_EXAMPLE))["models"]()["mlp"](config, stream)
    optimizer = rr.convg_adam(_STEP_SIZE)

    def mean_loss(
        params: optax.Params, batch: common.Data, key: jax.Array
    ) -> tuple[jax.Array, _Scores]:
        keys = jax.random.split(key, batch_size)
        scores = _Scores(*jax.vmap(model.loss, (None, 0, 0, 0))(params, *batch, keys))
        return scores.losses.mean(), scores

    def step(state: _Training, batch: common.Data) -> tuple[_Training, _Scores]:
        key, dropout_key = jax.random.split(state.key)
        gradient, scores = jax.grad(mean_loss, has_aux=True)(state.params, batch, dropout_key)
        updates, optimizer_state = optimizer.update(gradient, state.optimizer_state, state.params)
        return _Training(optax.apply_updates(state.params, updates), optimizer_state, key), scores

    scan = jax.jit(functools.partial(jax.lax.scan, step))

    def train() -> None:
        params = model.init(jax.random.key(0))
        state = _Training(params, optimizer.init(params), jax.random.key(1))
        for _ in range(chunks):
            state, scores = scan(state, batches)
        assert jnp.mean(scores.metrics["accuracy"]) > 0.9

    train()  # This compiles it.
    return train


def _prepare_command(batch_size: int, chunks: int, folder: pathlib.Path) -> Callable[[], object]:
    keys = {"batch_size": batch_size, "step_sizes": _STEP_SIZE, "data.limit": chunks * _CHUNK_ROWS}
    workdirs = (folder / f"{batch_size}-{chunks}-{count}" for count in itertools.count())
    return lambda: rr.run_config(folder / "config.py", next(workdirs), overrides=keys)


def _row(batch_size: int, chunks: int, folder: pathlib.Path) -> common.Row:
    entrants = {
        "short": _prepare_command(batch_size, 1, folder),
        "long": _prepare_command(batch_size, chunks + 1, folder),
        "by hand": _prepare_by_hand(batch_size, chunks),
    }
    times = common.race(entrants, _ROUNDS)
    samples = chunks * _CHUNK_ROWS
    by_hand = 1e6 * times["by hand"] / samples
    by_command = 1e6 * (times["long"] - times["short"]) / samples
    return batch_size, f"{by_hand:.2f}", f"{by_command:.2f}", f"{by_command / by_hand:.2f}"


def main(_: Sequence[str]) -> None:
    """Prints one table, with a row for each batch size."""
    common.print_machine("flax")
    with common.scratch() as folder:
        (folder / "config.py").write_text(_EXAMPLE.read_text() + _FROM_MEMORY)
        rows = [_row(size, chunks, folder) for size, chunks in _CHUNKS_BY_BATCH_SIZE.items()]
    common.print_table(("batch size", "by hand, µs per sample", "the command", "ratio"), rows)


if __name__ == "__main__":
    app.run(main)
