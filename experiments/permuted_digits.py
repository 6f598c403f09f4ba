"""Does a network go on learning, when the digits' pixels are permuted anew for each of 200 tasks?

Plain SGD is compared with two controls, three cures and DnnAdam. Each learner's step size is chosen
on the first 40 tasks of another seed.
"""

import functools
import runpy
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from scipy import stats

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style

_TASKS = flags.DEFINE_integer("tasks", 200, "The number of tasks.", lower_bound=50)
_SEEDS = flags.DEFINE_integer("seeds", 3, "The seeds to report on.", lower_bound=2)
_TASK_SAMPLES = 3008  # A whole number of batches.
_BATCH_SIZE = 16
_WINDOW = 1000
_HIDDEN = 32
_TUNING_SEED = 100
_TUNING_TASKS = 40
_WARM_UP_TASKS = 10  # Tuning does not count these.
_EARLY_TASKS = slice(10, 30)
_LATE_TASKS = slice(-20, None)
_SMOOTHING_TASKS = 10

_Layers: TypeAlias = list[dict[str, jax.Array]]


def _init(key: jax.Array, sizes: tuple[int, ...]) -> tuple[_Layers, None]:
    def init_layer(key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
        kernel = jax.nn.initializers.lecun_uniform()(key, (inputs, outputs))
        return {"kernel": kernel, "bias": jnp.zeros(outputs)}

    return list(map(init_layer, jax.random.split(key), sizes, sizes[1:])), None


def _loss(
    layers: _Layers, state: None, rows: jax.Array, labels: jax.Array, key: jax.Array
) -> tuple[jax.Array, None, list[jax.Array]]:
    """Returns a loss whose value is 1 for a mistake, and whose gradient is the log loss's."""
    *hidden_layers, last = layers
    activations = []
    for layer in hidden_layers:
        rows = jax.nn.relu(rows @ layer["kernel"] + layer["bias"][None])
        activations.append(rows)
    scores = rows @ last["kernel"] + last["bias"][None]
    loss = optax.softmax_cross_entropy_with_integer_labels(scores, labels)
    wrong = scores.argmax(axis=1) != labels
    return loss - jax.lax.stop_gradient(loss) + wrong, state, activations


def _score(*arguments: object) -> jax.Array:
    """Scores each sample alone, which is quicker. No loss here depends on the rest of its batch."""
    losses, _, _ = _loss(*arguments)  # type: ignore[arg-type]
    return losses


_NETWORK = rr.Stateful(functools.partial(_init, sizes=(784, _HIDDEN, 10)), _loss, _score)
_LINEAR = rr.Stateful(functools.partial(_init, sizes=(784, 10)), _loss, _score)
_PAPERS_NETWORK = rr.Network(
    784, "dnn_adam", _HIDDEN, "relu", loss="logistic", num_classes=10, bias=True
)


def _sgd_with_decay(step: float) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(0.02), optax.sgd(step))


def _shrink_and_perturb(step: float) -> optax.GradientTransformation:
    return optax.chain(_sgd_with_decay(step), optax.add_noise(1e-6, 0.0, jax.random.key(0)))


def _continual_backprop(step: float) -> optax.GradientTransformation:
    return optax.chain(optax.sgd(step), rr.continual_backprop(1e-3))


def _dnn_adam_with_decay(step: float) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(0.01), rr.dnn_adam(step))


class _Method(NamedTuple):
    """An optimizer by its step size, its model, the steps to try, and whether tasks reset it."""

    optimizer: Callable[[float], optax.GradientTransformation]
    model: rr.Stateful | rr.Network = _NETWORK
    steps: tuple[float, ...] = (0.03, 0.1, 0.3)
    resets: bool = False


class _Run(NamedTuple):
    """One of `_METHODS` at one step size."""

    name: str
    step: float


class _Curves(NamedTuple):
    """Each task's worst window's accuracy, and the share of dead units at its end, in percent."""

    accuracy: np.ndarray
    dead: np.ndarray


_METHODS = {
    "SGD": _Method(optax.sgd, steps=(0.01, 0.03, 0.1, 0.3)),
    "control: reset at each task": _Method(optax.sgd, steps=(0.1, 0.3, 1.0), resets=True),
    "control: linear": _Method(optax.sgd, _LINEAR, (0.1, 0.3, 1.0)),
    "weight decay": _Method(_sgd_with_decay),
    "shrink and perturb": _Method(_shrink_and_perturb),
    "continual backprop": _Method(_continual_backprop),
    "DnnAdam": _Method(rr.dnn_adam, _PAPERS_NETWORK, (0.003, 0.01, 0.03)),
    "DnnAdam, weight decay": _Method(_dnn_adam_with_decay, _PAPERS_NETWORK, (0.003, 0.01, 0.03)),
}


def _tasks(seed: int, count: int) -> Iterator[common.Data]:
    config = rr.default_config()
    config.data.seed = seed
    config.data.period = _TASK_SAMPLES
    config_file = runpy.run_path(str(common.CONFIGS / "permuted_digits.py"))
    stream = config_file["streams"]()["permuted"](config)
    for task in range(count):
        parts = stream.take((task + 1) * _TASK_SAMPLES).chunks_from(task * _TASK_SAMPLES)
        rows, labels = map(np.concatenate, zip(*parts, strict=True))
        yield rows, labels


@functools.partial(jax.jit, static_argnums=0)
def _learn_task(
    name: str, step: float, state: rr.RunState, data: common.Data
) -> tuple[rr.RunState, jax.Array]:
    """Returns the new state, and the pair of the task's accuracy and share of dead units."""
    method = _METHODS[name]
    rows, labels = data
    optimizer = method.optimizer(step)
    state, outputs = rr.scan_stream(optimizer, method.model, state, data, batch_size=_BATCH_SIZE)
    if method.model is _PAPERS_NETWORK:
        wrong = outputs.predictions != labels
        kernel = state.params["w2"].T
        bias = state.params["b2"]
    else:
        wrong = outputs.losses
        first_layer = state.params.params[0]
        kernel = first_layer["kernel"]
        bias = first_layer["bias"]
    accuracy = 1 - rr.window_sums(1.0 * wrong, _WINDOW).max() / _WINDOW
    dead = 0.0
    if method.model is not _LINEAR:
        dead = (rows @ kernel + bias[None] <= 0).all(axis=0).mean()
    return state, jnp.array([accuracy, dead])


def _learn(runs: Sequence[_Run], seed: int, count: int) -> dict[_Run, _Curves]:
    """Takes each run through so many tasks of one seed's stream."""
    states = {}
    measures: dict[_Run, list[jax.Array]] = {run: [] for run in runs}
    for task, data in enumerate(_tasks(seed, count)):
        for run in runs:
            method = _METHODS[run.name]
            if task == 0 or method.resets:
                key = jax.random.key(1000 * seed + task)
                states[run] = rr.init_state(method.optimizer(run.step), method.model, key=key)
            states[run], pair = _learn_task(run.name, run.step, states[run], data)
            measures[run].append(pair)
    return {run: _Curves(*(100 * np.array(pairs).T)) for run, pairs in measures.items()}


def _choose_steps() -> list[_Run]:
    """Finds each method's most accurate step size, on the tuning seed."""
    grid = [_Run(name, step) for name, method in _METHODS.items() for step in method.steps]
    curves = _learn(grid, _TUNING_SEED, _TUNING_TASKS)

    def accuracy(run: _Run) -> float:
        return curves[run].accuracy[_WARM_UP_TASKS:].mean()

    return [max((run for run in grid if run.name == name), key=accuracy) for name in _METHODS]


def _format_interval(by_seed: Sequence[float]) -> str:
    """Gives the mean over seeds, and half its 95% interval."""
    half_width = stats.t.ppf(0.975, len(by_seed) - 1) * stats.sem(by_seed)
    return f"{np.mean(by_seed):.1f} ± {half_width:.1f}"


def _row(run: _Run, seeds: Sequence[_Curves]) -> common.Row:
    early = [curves.accuracy[_EARLY_TASKS].mean() for curves in seeds]
    late = [curves.accuracy[_LATE_TASKS].mean() for curves in seeds]
    dead = [curves.dead[_LATE_TASKS].mean() for curves in seeds]
    return run.name, run.step, *map(_format_interval, (early, late, dead))


def _smooth(by_seed: Sequence[np.ndarray]) -> np.ndarray:
    return rr.window_sums(np.mean(by_seed, axis=0), _SMOOTHING_TASKS) / _SMOOTHING_TASKS


def _draw(results: dict[_Run, list[_Curves]]) -> None:
    title = f"Permuted digits, as means over the seeds and {_SMOOTHING_TASKS} tasks"
    figure, (accuracy_axes, dead_axes) = style.new_figure(title, 1, 2)
    for index, (run, seeds) in enumerate(results.items()):
        accuracy = _smooth([curves.accuracy for curves in seeds])
        dead = _smooth([curves.dead for curves in seeds])
        tasks = np.arange(len(accuracy)) + _SMOOTHING_TASKS
        dashes = "--" if run.name.startswith("control") else "-"
        accuracy_axes.plot(tasks, accuracy, dashes, color=f"C{index}", label=run.name)
        dead_axes.plot(tasks, dead, dashes, color=f"C{index}")
    accuracy_axes.set(xlabel="task", ylabel="worst window's accuracy, %")
    dead_axes.set(xlabel="task", ylabel="dead units, %")
    style.add_legend(figure)
    common.save(figure, "permuted_digits")


def main(_: Sequence[str]) -> None:
    """Tunes each method, runs it from every seed, prints the table and draws the figure."""
    runs = _choose_steps()
    by_seed = [_learn(runs, seed, _TASKS.value) for seed in range(_SEEDS.value)]
    results = {run: [curves[run] for curves in by_seed] for run in runs}
    rows = (_row(run, seeds) for run, seeds in results.items())
    common.print_table(("learner", "step", "tasks 11 to 30", "the last 20", "dead units, %"), rows)
    with style.apply():
        _draw(results)


if __name__ == "__main__":
    app.run(main)
