"""Does a network go on learning, when the digits' pixels are permuted anew for each of 200 tasks?

Two controls, three cures and DnnAdam. Each step is chosen on the first 40 tasks of another seed.
"""

import functools
import runpy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from scipy import stats

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style

_TASKS = flags.DEFINE_integer("tasks", 200, "The number of tasks.", 50)
_SEEDS = flags.DEFINE_integer("seeds", 3, "The seeds to report on.", 2)
_PERIOD, _BATCH, _WINDOW, _HIDDEN = 3008, 16, 1000, 32
_TUNING_SEED, _TUNING_TASKS, _EARLY, _LATE = 100, 40, slice(10, 30), slice(-20, None)


def _init(key: jax.Array, sizes: tuple[int, ...]) -> tuple[Any, None]:
    def layer(key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
        return {
            "kernel": jax.nn.initializers.lecun_uniform()(key, (inputs, outputs)),
            "bias": jnp.zeros(outputs),
        }

    return list(map(layer, jax.random.split(key), sizes, sizes[1:])), None


def _loss(layers: Any, state: None, rows: jax.Array, labels: jax.Array, key: jax.Array) -> Any:
    """Its value is whether the prediction was wrong, and its gradient that of the log loss."""
    active = [jax.nn.relu(rows @ x["kernel"] + x["bias"][None]) for x in layers[:-1]]
    scores = [rows, *active][-1] @ layers[-1]["kernel"] + layers[-1]["bias"][None]
    loss = optax.softmax_cross_entropy_with_integer_labels(scores, labels)
    return loss - jax.lax.stop_gradient(loss) + (scores.argmax(axis=1) != labels), state, active


_NETWORK, _LINEAR = (
    rr.Stateful(functools.partial(_init, sizes=x), _loss) for x in ((784, _HIDDEN, 10), (784, 10))
)
_PAPERS = rr.Network(784, "dnn_adam", _HIDDEN, "relu", loss="logistic", num_classes=10, bias=True)


def _decayed(rate: float, rule: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(rate), rule)


class _Learner(NamedTuple):
    make: Callable[[Any], optax.GradientTransformation]
    model: Any = _NETWORK
    steps: tuple[float, ...] = (0.03, 0.1, 0.3)
    resets: bool = False


_LEARNERS = {
    "SGD": _Learner(optax.sgd, steps=(0.01, 0.03, 0.1, 0.3)),
    "control: reset at each task": _Learner(optax.sgd, resets=True, steps=(0.1, 0.3, 1.0)),
    "control: linear": _Learner(optax.sgd, _LINEAR, (0.1, 0.3, 1.0)),
    "weight decay": _Learner(lambda step: _decayed(0.02, optax.sgd(step))),
    "shrink and perturb": _Learner(
        lambda step: optax.chain(
            _decayed(0.02, optax.sgd(step)), optax.add_noise(1e-6, 0.0, jax.random.key(0))
        )
    ),
    "continual backprop": _Learner(
        lambda step: optax.chain(optax.sgd(step), rr.continual_backprop(1e-3))
    ),
    "DnnAdam": _Learner(rr.dnn_adam, _PAPERS, (0.003, 0.01, 0.03)),
    "DnnAdam, weight decay": _Learner(
        lambda step: _decayed(0.01, rr.dnn_adam(step)), _PAPERS, (0.003, 0.01, 0.03)
    ),
}


def _tasks(seed: int, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    config = rr.default_config()
    config.data.seed, config.data.period = seed, _PERIOD
    stream = runpy.run_path(str(common.CONFIGS / "permuted_digits.py"))["streams"]()["permuted"](
        config
    )
    for task in range(count):
        parts = stream.take((task + 1) * _PERIOD).chunks_from(task * _PERIOD)
        rows, labels = map(np.concatenate, zip(*parts, strict=True))
        yield rows, labels


@functools.partial(jax.jit, static_argnums=0)
def _task(name: str, step: float, state: rr.RunState, data: Any) -> tuple[rr.RunState, jax.Array]:
    """The state after it; its worst window's accuracy, and the share of dead units at its end."""
    make, model, *_ = _LEARNERS[name]
    state, outputs = rr.scan_stream(make(step), model, state, data, batch_size=_BATCH)
    if model is _PAPERS:
        wrong = outputs.predictions != data[1]
        kernel = state.params["w2"].T
        bias = state.params["b2"]
    else:
        wrong, (first, *_) = outputs.losses, state.params.params
        kernel, bias = first["kernel"], first["bias"]
    dead = (data[0] @ kernel + bias[None] <= 0).all(axis=0).mean() * (model is not _LINEAR)
    return state, jnp.array([1 - rr.window_sums(1.0 * wrong, _WINDOW).max() / _WINDOW, dead])


def _curves(runs: Sequence[tuple[str, float]], seed: int, count: int) -> np.ndarray:
    """`(runs, tasks, 2)`, in percent."""
    states, found = {}, []
    for task, data in enumerate(_tasks(seed, count)):
        for name, step in runs:
            make, model, _, resets = _LEARNERS[name]
            if resets or not task:
                states[name, step] = rr.init_state(
                    make(step), model, key=jax.random.key(1000 * seed + task)
                )
            states[name, step], measures = _task(name, step, states[name, step], data)
            found.append(measures)
    return 100 * np.reshape(found, (count, len(runs), 2)).swapaxes(0, 1)


def _interval(values: np.ndarray) -> str:
    """The mean over seeds, and half its 95% interval."""
    return f"{values.mean():.1f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


def main(_: Sequence[str]) -> None:
    grid = [(name, step) for name, learner in _LEARNERS.items() for step in learner.steps]
    scores = dict(
        zip(grid, _curves(grid, _TUNING_SEED, _TUNING_TASKS)[:, 10:, 0].mean(axis=1), strict=True)
    )
    chosen = [max((x for x in grid if x[0] == name), key=scores.__getitem__) for name in _LEARNERS]
    curves = np.stack([_curves(chosen, seed, _TASKS.value) for seed in range(_SEEDS.value)], axis=1)
    parts = ((_EARLY, 0), (_LATE, 0), (_LATE, 1))
    rows = (
        (*run, *(_interval(own[:, tasks, x].mean(axis=1)) for tasks, x in parts))
        for run, own in zip(chosen, curves, strict=True)
    )
    common.print_table(("learner", "step", "tasks 11 to 30", "the last 20", "dead units, %"), rows)
    with style.applied():
        figure, axes = style.new_figure(
            "Permuted digits, as means over the seeds and 10 tasks", 1, 2
        )
        for place, (name, own) in enumerate(zip(dict(chosen), curves, strict=True)):
            means = rr.window_sums(own.mean(axis=0), 10, axis=0) / 10
            dashes = "--" if "control" in name else "-"
            for column, each in enumerate(axes):
                each.plot(
                    np.arange(len(means)) + 10,
                    means[:, column],
                    dashes,
                    color=f"C{place}",
                    label=name * (not column),
                )
        axes[0].set(xlabel="task", ylabel="worst window's accuracy, %")
        axes[1].set(xlabel="task", ylabel="dead units, %")
        style.add_legend(figure)
        common.save(figure, "permuted_digits")


if __name__ == "__main__":
    app.run(main)
