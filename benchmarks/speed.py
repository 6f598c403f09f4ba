"""Times learning beside Vowpal Wabbit, scikit-learn, River and a C loop, on the same data.

Every learner must also show that it learnt. This runs unchanged on an accelerator.
"""

import contextlib
import functools
import inspect
import itertools
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import optax
from absl import app, flags
from scipy import sparse
from sklearn import datasets

import rolling_regret as rr
from benchmarks import peers
from experiments import common
from rolling_regret._core import fusion, hardware
from rolling_regret.optimizers import wrappers
from rolling_regret.regret.solvers import batches
from rolling_regret.scan import driver, sweep

_ROUNDS = flags.DEFINE_integer("rounds", 5, "Each time is the least of so many.")
_RIVER_SAMPLES = 1000  # It is too slow for more.
_GENERATED_SAMPLES = 200_000
_MILLION = 1_000_000
_NEVER_FUSED = {"xla_disable_hlo_passes": "small-while-loop-hoisting,tree_reduction_rewriter"}
_MAX_FUSED_SHARE = 0.75  # A loop that takes more of its unfused time than this is not one kernel.
_SWEEP_STEPS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3)
_SGD = "Vowpal Wabbit, sgd"
_ADAPTIVE = "Vowpal Wabbit, adaptive"


class _Ratio(NamedTuple):
    """One time over another: a row of the last table."""

    title: str
    value: float


class _Entrant(NamedTuple):
    """A learner that is ready to run, the labels that it sees, and whether JAX compiles it."""

    run: peers.Peer
    labels: np.ndarray
    compiles: bool = False


def _ours(
    optimizer: optax.GradientTransformation, data: common.Data, model: rr.Linear | None = None
) -> _Entrant:
    _, labels = data
    model = model or common.linear_model(data)

    def run() -> float:
        return float(np.mean(rr.run(optimizer, model, data).predictions != labels))

    return _Entrant(run, labels, compiles=True)


def _vowpal_pair(data: common.Data, path: pathlib.Path, sgd_step: str) -> dict[str, _Entrant]:
    _, labels = data
    peers.write_vowpal(path, data)
    adaptive = peers.vowpal_arguments(path, int(labels.max()) + 1, "--cache")
    sgd = [*adaptive, "--sgd", "--learning_rate", sgd_step]
    return {
        _SGD: _Entrant(peers.prepare_vowpal(sgd), labels),
        _ADAPTIVE: _Entrant(peers.prepare_vowpal(adaptive), labels),
    }


def _race(title: str, entrants: Mapping[str, _Entrant]) -> dict[str, float]:
    """Checks that each entrant learns. Prints and returns their microseconds per sample."""
    errors = {}
    first_seconds = {}
    for name, entrant in entrants.items():
        start = time.perf_counter()
        errors[name] = entrant.run()
        first_seconds[name] = time.perf_counter() - start
        guessing = 1 - np.bincount(entrant.labels).max() / len(entrant.labels)
        assert errors[name] < guessing - 0.05, f"{name} did not learn: {errors[name]:.0%} wrong"
    seconds = common.race({name: x.run for name, x in entrants.items()}, _ROUNDS.value)
    microseconds = {}
    rows = []
    for name, entrant in entrants.items():
        microseconds[name] = 1e6 * seconds[name] / len(entrant.labels)
        compiling = f"{first_seconds[name] - seconds[name]:.1f}" if entrant.compiles else ""
        rows.append((name, f"{microseconds[name]:,.2f}", f"{errors[name]:.1%}", compiling))
    common.print_table((title, "µs per sample", "error", "compile, s"), rows)
    return microseconds


def _dense(data: common.Data, folder: pathlib.Path) -> Iterator[_Ratio]:
    """Races all the tools on images."""
    features, labels = data
    as_csr = (sparse.csr_matrix(features), labels)
    first_labels = labels[:_RIVER_SAMPLES]
    river = peers.prepare_river((features[:_RIVER_SAMPLES], first_labels))
    entrants = {
        "OGD": _ours(rr.ogd(0.003), data),
        "ConvgAdam": _ours(rr.convg_adam(0.003), data),
        **_vowpal_pair(data, folder / "images.vw", "0.02"),
        "scikit-learn, CSR": _Entrant(peers.prepare_scikit_learn(as_csr), labels),
        "River": _Entrant(river, first_labels),
        "C loop": _Entrant(peers.prepare_c_loop(data, 0.003, folder), labels),
    }
    times = _race("784 pixels, 10 classes", entrants)
    for ours, theirs in (
        ("OGD", _SGD),
        ("OGD", "scikit-learn, CSR"),
        ("ConvgAdam", _ADAPTIVE),
        ("ConvgAdam", "C loop"),
    ):
        yield _Ratio(f"{ours} / {theirs}", times[ours] / times[theirs])
    digits = rr.streams.generate("digits").take(len(labels))
    making = 1e6 * common.seconds(lambda: sum(1 for _ in digits), _ROUNDS.value) / len(labels)
    for name in ("OGD", "ConvgAdam"):
        yield _Ratio(f"making a digit / {name}", making / times[name])


def _every_step(data: common.Data, folder: pathlib.Path) -> Iterator[_Ratio]:
    """Races the C loop in the cases where no step can be put off."""
    features, labels = data
    rule = rr.convg_adam(0.003)
    clipped = optax.chain(optax.clip_by_global_norm(10), rule)
    for title, loss, l2 in (("logistic", "logistic", 0.0), ("penalised hinge", "hinge", 0.01)):
        model = rr.Linear(loss, features.shape[1], 10, l2)
        entrants = {
            "OGD": _ours(rr.ogd(0.003), data, model),
            "ConvgAdam": _ours(rule, data, model),
            "ConvgAdam, clipped": _ours(clipped, data, model),
            "C loop": _Entrant(peers.prepare_c_loop(data, 0.003, folder, loss, l2), labels),
        }
        times = _race(title, entrants)
        yield _Ratio(f"ConvgAdam / C loop, {title}", times["ConvgAdam"] / times["C loop"])
        yield _Ratio(
            f"chain(clip_by_global_norm, convg_adam) / convg_adam, {title}",
            times["ConvgAdam, clipped"] / times["ConvgAdam"],
        )
        if hardware.current().sequential and not l2 and times["OGD"] > times["C loop"]:
            sys.exit(
                "FAILED: OGD is slower than ConvgAdam in C. XLA no longer vectorises the scores."
            )


def _measure_fusion(
    run: Callable[[], object], *patches: contextlib.AbstractContextManager[object]
) -> float:
    """Returns a function's time over its time with fusion off, and these patches on.

    The two take turns, or a change in the machine's load could pass for a change in XLA.
    """

    def run_without_fusion() -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(fusion, "as_one_kernel", jax.jit))
            for patch in patches:
                stack.enter_context(patch)
            run()

    times = common.race({"fused": run, "unfused": run_without_fusion}, 1 + _ROUNDS.value)
    return times["fused"] / times["unfused"]


def _scan_fusion(data: common.Data, folder: pathlib.Path) -> Iterator[_Ratio]:
    """Fails if XLA has stopped making a scan one kernel."""
    del data, folder
    if not hardware.current().sequential:
        return
    if not hardware.current().fuses():
        sys.exit("FAILED: XLA does not know the options in hardware.fusing_options().")
    unfused = hardware.cache_without_lock(inspect.unwrap(driver._compiled_scan))
    for kind, generator, rule in (
        ("narrow", "abrupt_classes", rr.convg_adam(0.01)),
        ("sparse", "targeting", rr.ogd(0.01)),
    ):
        ratio = _measure_fusion(
            _ours(rule, rr.streams.generate(generator).take(_GENERATED_SAMPLES).arrays()).run,
            mock.patch.object(driver, "_compiled_scan", unfused),
            mock.patch.object(hardware, "fusing_options", lambda: _NEVER_FUSED),
        )
        yield _Ratio(f"a scan of {kind} rows as one kernel / as many", ratio)
        if ratio > _MAX_FUSED_SHARE:
            sys.exit(f"FAILED: XLA no longer makes a scan of {kind} rows one kernel.")


def _solver_fusion(data: common.Data, folder: pathlib.Path) -> Iterator[_Ratio]:
    """Fails if XLA has stopped making the coordinate solver's loop one kernel."""
    del folder
    if not hardware.current().fuses():
        return
    features, labels = (part[:3000] for part in data)
    model = rr.Linear("hinge", features.shape[1], 10, l2=0.01)
    losses = rr.run(rr.convg_adam(0.003), model, (features, labels)).losses
    run = functools.partial(rr.window_regret, losses, model, (features, labels), 1000, burn_in=1000)
    unfused = jax.jit(
        functools.partial(batches._propose),  # A new function, so that it is traced anew.
        static_argnames=("solver", "shape"),
        compiler_options=(hardware.fusing_options() or {}) | _NEVER_FUSED,
    )
    ratio = _measure_fusion(run, mock.patch.object(batches, "_with_fusion", unfused))
    yield _Ratio("the coordinate solver as one kernel / as many", ratio)
    if ratio > _MAX_FUSED_SHARE:
        sys.exit("FAILED: XLA no longer makes the solver's loop one kernel.")


def _sparse(_: common.Data, folder: pathlib.Path) -> Iterator[_Ratio]:
    """Races Vowpal Wabbit on sparse rows, and ourselves on far wider ones."""
    data = rr.streams.generate("targeting").take(_GENERATED_SAMPLES).arrays()
    wide = rr.streams.generate("targeting", num_features=_MILLION).take(_GENERATED_SAMPLES).arrays()
    clipped = wrappers.Clipped(rr.convg_adam)(10.0, 0.01)  # As optimizer.clip makes it.
    entrants = {
        "OGD": _ours(rr.ogd(0.01), data),
        "ConvgAdam": _ours(rr.convg_adam(0.01), data),
        "ConvgAdam, clipped": _ours(clipped, data),
        **_vowpal_pair(data, folder / "sparse.vw", "0.1"),
        "OGD, a million features": _ours(rr.ogd(0.01), wide),
        "ConvgAdam, a million features": _ours(rr.convg_adam(0.01), wide),
    }
    times = _race("13,346 features, 64 per row", entrants)
    for ours, theirs in (
        ("OGD", _SGD),
        ("ConvgAdam", _ADAPTIVE),
        ("ConvgAdam, clipped", _ADAPTIVE),
    ):
        yield _Ratio(f"sparse {ours} / {theirs}", times[ours] / times[theirs])
    for ours in ("OGD", "ConvgAdam"):
        wider = f"{ours}, a million features"
        yield _Ratio(f"{wider} / 13,346", times[wider] / times[ours])


def _time_our_sweep(path: pathlib.Path, workdir: pathlib.Path) -> float:
    settings = {
        "data.path": path,
        "data.cache": False,
        "data.num_features": 784,
        "data.classes": tuple(range(10)),
        "model.loss": "hinge",
        "learners": "ogd,convg_adam",
        "step_sizes": _SWEEP_STEPS,
        "regret.enabled": False,
    }
    cost = common.measure_command(workdir, settings)
    assert rr.load(workdir).best.summary["error"]["mean"] < 0.3
    return cost.seconds


def _run_vowpal_sweep(path: pathlib.Path) -> None:
    grid = itertools.product((["--sgd"], []), _SWEEP_STEPS)
    runs = (peers.vowpal_arguments(path, 10, *rule, "-l", str(step)) for rule, step in grid)
    assert min(map(peers.run_vowpal_process, runs)) < 0.3


def _sweep(data: common.Data, folder: pathlib.Path) -> Iterator[_Ratio]:
    """Times 16 runs from a text file: one command of ours, and 16 of Vowpal Wabbit."""
    features, labels = data
    our_file = folder / "images.svm"
    their_file = folder / "sweep.vw"
    rounded = features.astype(float).round(4)
    datasets.dump_svmlight_file(rounded, labels, str(our_file), zero_based=False)
    peers.write_vowpal(their_file, data)
    contents = {file: file.read_bytes() for file in (our_file, their_file)}
    rows = []
    for copies in (1, 10):
        for file, content in contents.items():
            file.write_bytes(content * copies)
        ours = _time_our_sweep(our_file, folder / f"sweep-{copies}")
        theirs = common.seconds(functools.partial(_run_vowpal_sweep, their_file))
        length = f"{copies * len(labels):,}"
        rows.append((length, f"{ours:.1f}", f"{theirs:.1f}"))
        yield _Ratio(f"a sweep / 16 Vowpal Wabbit processes, {length} rows", ours / theirs)
    common.print_table(("16 runs from text: rows", "ours, s", "Vowpal Wabbit, s"), rows)


def _time_bare_scans(optimizers: Sequence[optax.GradientTransformation]) -> float:
    """Times the compiled scans alone on a million digits: one chunk, again and again."""
    features, labels = next(iter(rr.streams.generate("digits").scaled("none")))
    model = rr.Linear("hinge", 785, 10, l2=0.01)
    runs = sweep.Sweep([sweep.Member(x, model, rr.init_state(x, model)) for x in optimizers])
    runs.update((features, labels))  # This compiles them.
    chunks = _MILLION // len(labels)
    return common.seconds(lambda: [runs.update((features, labels)) for _ in range(chunks)])


def _time_command(workdir: pathlib.Path, settings: Mapping[str, object]) -> tuple[float, float]:
    """Returns the seconds until the command ends, and until it first shows progress."""
    arguments = common.command(workdir, *common.config_flags(settings))
    start = time.perf_counter()
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr is not None
        shown = [time.perf_counter() for line in process.stderr if line.startswith(b"Learning")]
    assert process.returncode == 0
    return time.perf_counter() - start, shown[0] - start


def _overhead(_: common.Data, folder: pathlib.Path) -> Iterator[_Ratio]:
    """Times the whole command beside its scans alone."""
    rows = []
    for names, steps in ((["convg_adam"], (0.003,)), (["ogd", "convg_adam"], common.STEP_SIZES)):
        optimizers = [getattr(rr, name)(step) for name in names for step in steps]
        bare = _time_bare_scans(optimizers)
        settings = {
            "data.limit": _MILLION,
            "regret.enabled": False,
            "learners": ",".join(names),
            "step_sizes": steps,
        }
        runs = len(optimizers)
        whole, first_progress = _time_command(folder / f"overhead-{runs}", settings)
        rows.append((runs, f"{bare:.1f}", f"{whole:.1f}", f"{first_progress:.1f}"))
        yield _Ratio(f"the command / bare scans, {runs} run(s)", whole / bare)
    headings = ("a million digits: runs", "bare scans, s", "the command, s", "first progress, s")
    common.print_table(headings, rows)


_COMPARISONS: dict[str, Callable[[common.Data, pathlib.Path], Iterator[_Ratio]]] = {
    "fusion": _scan_fusion,
    "solver": _solver_fusion,
    "dense": _dense,
    "every_step": _every_step,
    "sparse": _sparse,
    "sweep": _sweep,
    "overhead": _overhead,
}
_PARTS = common.define_choices("parts", _COMPARISONS, "What to time.")


def main(_: Sequence[str]) -> None:
    """Prints each part's times, and then all the ratios."""
    common.print_machine("vowpalwabbit", "scikit-learn", "river")
    if common.DATA.value:
        print("Images: MNIST")
        images = common.real_arrays("MNIST")
    else:
        print("Images: MNIST8M-like digits")
        images = rr.streams.generate("digits").take(60_000).arrays()
    with common.scratch() as folder:
        ratios = [ratio for name in _PARTS.value for ratio in _COMPARISONS[name](images, folder)]
    common.print_table(("times compared", "ratio"), ((x.title, f"{x.value:.2f}") for x in ratios))


if __name__ == "__main__":
    app.run(main)
