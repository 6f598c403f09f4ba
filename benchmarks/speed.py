"""Times learning beside Vowpal Wabbit, scikit-learn, River and a C loop, on the same data.

Every learner must also show that it learnt. This runs unchanged on an accelerator.
"""

import functools
import inspect
import itertools
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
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
from rolling_regret._core import chunks, fusion, hardware
from rolling_regret.optimizers import wrappers
from rolling_regret.regret.solvers import batches
from rolling_regret.scan import driver, sweep

_PARTS = flags.DEFINE_list(
    "parts",
    ["fusion", "solver", "dense", "every_step", "sparse", "sweep", "overhead"],
    "What to time.",
)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Each time is the least of so many.")
_RIVER_SAMPLES, _MILLION = 1000, 1_000_000
_NEVER_FUSED = {"xla_disable_hlo_passes": "small-while-loop-hoisting,tree_reduction_rewriter"}
_SWEEP_STEPS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3)

Ratio = tuple[str, float]


def _ours(optimizer: Any, data: chunks.Chunk, model: rr.Linear | None = None) -> peers.Peer:
    model = model or common.linear_model(data)
    return lambda: float(np.mean(rr.run(optimizer, model, data).predictions != data[1]))


def _race(title: str, entrants: dict[str, peers.Peer], *streams: np.ndarray) -> dict[str, float]:
    """Prints and returns microseconds per sample. `streams` are the labels, the wide ones last."""
    first, errors = {}, {}
    for name, entrant in entrants.items():
        labels = streams[-1 if "million" in name else 0]
        guessing = 1 - np.bincount(labels).max() / len(labels)
        start = time.perf_counter()
        errors[name], first[name] = entrant(), time.perf_counter() - start
        assert errors[name] < guessing - 0.05, f"{name} did not learn: {errors[name]:.0%} wrong"
    times = common.race(dict(entrants), _ROUNDS.value)
    each = {
        x: 1e6 * t / (_RIVER_SAMPLES if x == "River" else len(labels)) for x, t in times.items()
    }
    compiling = {x: f"{first[x] - times[x]:.1f}" * x.startswith(("OGD", "Convg")) for x in times}
    rows = ((x, f"{each[x]:,.2f}", f"{errors[x]:.1%}", compiling[x]) for x in entrants)
    common.print_table((title, "µs per sample", "error", "compile, s"), rows)
    return each


def _vowpal_pair(data: chunks.Chunk, path: pathlib.Path, sgd_step: str) -> dict[str, peers.Peer]:
    peers.write_vowpal(path, data)
    cached = peers.vowpal_arguments(path, int(data[1].max()) + 1, "--cache")
    return {
        "Vowpal Wabbit, sgd": peers.vowpal([*cached, "--sgd", "--learning_rate", sgd_step]),
        "Vowpal Wabbit, adaptive": peers.vowpal(cached),
    }


def _dense(data: chunks.Chunk, folder: pathlib.Path) -> Iterator[Ratio]:
    entrants = {"OGD": _ours(rr.ogd(0.003), data), "ConvgAdam": _ours(rr.convg_adam(0.003), data)}
    entrants |= _vowpal_pair(data, folder / "images.vw", "0.02")
    entrants["scikit-learn, CSR"] = peers.scikit_learn((sparse.csr_matrix(data[0]), data[1]))
    entrants["River"] = peers.river((data[0][:_RIVER_SAMPLES], data[1][:_RIVER_SAMPLES]))
    entrants["C loop"] = peers.c_loop(data, 0.003, folder)
    each = _race("784 pixels, 10 classes", entrants, data[1])
    for ours, theirs in (
        ("OGD", "Vowpal Wabbit, sgd"),
        ("OGD", "scikit-learn, CSR"),
        ("ConvgAdam", "Vowpal Wabbit, adaptive"),
        ("ConvgAdam", "C loop"),
    ):
        yield f"{ours} / {theirs}", each[ours] / each[theirs]
    digits = rr.streams.generate("digits").take(len(data[1]))
    making = 1e6 * common.seconds(lambda: sum(1 for _ in digits), _ROUNDS.value) / len(data[1])
    for name in ("OGD", "ConvgAdam"):
        yield f"making a digit / {name}", making / each[name]


def _every_step(data: chunks.Chunk, folder: pathlib.Path) -> Iterator[Ratio]:
    """The cases in which no step can be put off."""
    rule = rr.convg_adam(0.003)
    for title, loss, l2 in (("logistic", "logistic", 0.0), ("penalised hinge", "hinge", 0.01)):
        model = rr.Linear(loss, data[0].shape[1], 10, l2)
        entrants = {
            "OGD": _ours(rr.ogd(0.003), data, model),
            "ConvgAdam": _ours(rule, data, model),
            "ConvgAdam, clipped": _ours(
                optax.chain(optax.clip_by_global_norm(10), rule), data, model
            ),
            "C loop": peers.c_loop(data, 0.003, folder, loss, l2),
        }
        ogd, bare, chained, in_c = _race(title, entrants, data[1]).values()
        yield f"ConvgAdam / C loop, {title}", bare / in_c
        yield f"chain(clip_by_global_norm, convg_adam) / convg_adam, {title}", chained / bare
        if hardware.current().sequential and not l2 and ogd > in_c:
            sys.exit(
                "FAILED: OGD is slower than ConvgAdam in C. XLA no longer vectorises the scores."
            )


def _over_unfused(run: Callable[[], object], *patches: Any) -> float:
    """The two take turns, or a change in the machine's load could pass for a change in XLA."""
    unfused = mock.patch.object(fusion, "as_one_kernel", jax.jit)(lambda: run())
    for patch in patches:
        unfused = patch(unfused)
    times = common.race({"fused": run, "unfused": unfused}, 1 + _ROUNDS.value)
    return times["fused"] / times["unfused"]


def _fusion(_: chunks.Chunk, folder: pathlib.Path) -> Iterator[Ratio]:
    """Fails if XLA has stopped making a scan one kernel."""
    if not hardware.current().sequential:
        return
    if not hardware.current().fuses():
        sys.exit("FAILED: XLA does not know the options in hardware.fusing_options().")
    unfused = hardware.once(inspect.unwrap(driver._compiled_scan))
    for rows, name, rule in (
        ("narrow", "abrupt_classes", rr.convg_adam(0.01)),
        ("sparse", "targeting", rr.ogd(0.01)),
    ):
        ratio = _over_unfused(
            _ours(rule, rr.streams.generate(name).take(200_000).arrays()),
            mock.patch.object(driver, "_compiled_scan", unfused),
            mock.patch.object(hardware, "fusing_options", lambda: _NEVER_FUSED),
        )
        yield f"a scan of {rows} rows as one kernel / as many", ratio
        if ratio > 0.75:
            sys.exit(f"FAILED: XLA no longer makes a scan of {rows} rows one kernel.")


def _solver_fusion(data: chunks.Chunk, folder: pathlib.Path) -> Iterator[Ratio]:
    """Fails if XLA has stopped making the coordinate solver's loop one kernel."""
    if not hardware.current().fuses():
        return
    first = data[0][:3000], data[1][:3000]
    model = rr.Linear("hinge", first[0].shape[1], 10, l2=0.01)
    losses = rr.run(rr.convg_adam(0.003), model, first).losses
    run = functools.partial(rr.window_regret, losses, model, first, 1000, burn_in=1000)
    unfused = jax.jit(
        functools.partial(batches._proposed),  # A new function, so that it is traced anew.
        static_argnames=("solver", "shape"),
        compiler_options=(hardware.fusing_options() or {}) | _NEVER_FUSED,
    )
    ratio = _over_unfused(run, mock.patch.object(batches, "_with_fusion", unfused))
    yield "the coordinate solver as one kernel / as many", ratio
    if ratio > 0.75:
        sys.exit("FAILED: XLA no longer makes the solver's loop one kernel.")


def _sparse(_: chunks.Chunk, folder: pathlib.Path) -> Iterator[Ratio]:
    data = rr.streams.generate("targeting").take(200_000).arrays()
    wide = rr.streams.generate("targeting", num_features=10**6).take(200_000).arrays()
    entrants = {"OGD": _ours(rr.ogd(0.01), data), "ConvgAdam": _ours(rr.convg_adam(0.01), data)}
    clipped = wrappers.Clipped(rr.convg_adam)(10.0, 0.01)  # As optimizer.clip makes it.
    entrants["ConvgAdam, clipped"] = _ours(clipped, data)
    entrants |= _vowpal_pair(data, folder / "sparse.vw", "0.1")
    entrants["OGD, a million features"] = _ours(rr.ogd(0.01), wide)
    entrants["ConvgAdam, a million features"] = _ours(rr.convg_adam(0.01), wide)
    each = _race("13,346 features, 64 per row", entrants, data[1], wide[1])
    yield (
        "sparse ConvgAdam, clipped / Vowpal Wabbit, adaptive",
        each["ConvgAdam, clipped"] / each["Vowpal Wabbit, adaptive"],
    )
    for ours, theirs in (("OGD", "Vowpal Wabbit, sgd"), ("ConvgAdam", "Vowpal Wabbit, adaptive")):
        yield f"sparse {ours} / {theirs}", each[ours] / each[theirs]
        yield (
            f"{ours}, a million features / 13,346",
            each[f"{ours}, a million features"] / each[ours],
        )


def _sweep(data: chunks.Chunk, folder: pathlib.Path) -> Iterator[Ratio]:
    path, text = folder / "images.svm", folder / "sweep.vw"
    rounded = data[0].astype(float).round(4)
    datasets.dump_svmlight_file(rounded, data[1], str(path), zero_based=False)
    peers.write_vowpal(text, data)
    contents, rows = {file: file.read_bytes() for file in (path, text)}, []
    for copies in (1, 10):
        for file, content in contents.items():
            file.write_bytes(content * copies)
        ours = _our_sweep(path, folder / f"sweep-{copies}")
        theirs = common.seconds(functools.partial(_their_sweep, text))
        rows.append((f"{copies * len(data[1]):,}", f"{ours:.1f}", f"{theirs:.1f}"))
        yield f"a sweep / 16 Vowpal Wabbit processes, {rows[-1][0]} rows", ours / theirs
    common.print_table(("16 runs from text: rows", "ours, s", "Vowpal Wabbit, s"), rows)


def _our_sweep(path: pathlib.Path, workdir: pathlib.Path) -> float:
    settings = {"data.path": path, "step_sizes": _SWEEP_STEPS, "regret.enabled": False}
    settings |= {"learners": "ogd,convg_adam", "model.loss": "hinge"}
    settings |= {"data.cache": False, "data.num_features": 784, "data.classes": tuple(range(10))}
    seconds, _ = common.measured_process(common.command(workdir, *common.config_flags(settings)))
    assert rr.load(workdir).best.summary["error"]["mean"] < 0.3
    return seconds


def _their_sweep(path: pathlib.Path) -> None:
    kinds = itertools.product((["--sgd"], []), _SWEEP_STEPS)
    runs = (peers.vowpal_arguments(path, 10, *kind, "-l", str(step)) for kind, step in kinds)
    assert min(map(peers.vowpal_process, runs)) < 0.3


def _overhead(data: chunks.Chunk, folder: pathlib.Path) -> Iterator[Ratio]:
    rows = []
    for names, steps in ((["convg_adam"], (0.003,)), (["ogd", "convg_adam"], common.STEP_SIZES)):
        runs = len(names) * len(steps)
        bare = _bare_scans([getattr(rr, name)(step) for name in names for step in steps])
        whole, first = _command_times(folder / f"overhead-{runs}", ",".join(names), steps)
        rows.append((runs, *(f"{seconds:.1f}" for seconds in (bare, whole, first))))
        yield f"the command / bare scans, {runs} run(s)", whole / bare
    headings = ("a million digits: runs", "bare scans, s", "the command, s", "first progress, s")
    common.print_table(headings, rows)


def _bare_scans(optimizers: Sequence[Any]) -> float:
    """The compiled scans alone, over one chunk again and again."""
    chunk = next(iter(rr.streams.generate("digits").scaled("none")))
    model = rr.Linear("hinge", 785, 10, l2=0.01)
    runs = sweep.Sweep([sweep.Member(x, model, rr.init_state(x, model)) for x in optimizers])
    runs.update(chunk)
    return common.seconds(lambda: [runs.update(chunk) for _ in range(_MILLION // len(chunk[1]))])


def _command_times(workdir: pathlib.Path, names: str, steps: Any) -> tuple[float, float]:
    """The seconds until the command ends, and until it first shows progress."""
    runs = {"learners": names, "step_sizes": steps}
    settings = {"data.limit": _MILLION, "regret.enabled": False, **runs}
    arguments = common.command(workdir, *common.config_flags(settings))
    start = time.perf_counter()
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        shown = [time.perf_counter() for x in process.stderr or () if x.startswith(b"Learning")]
    assert process.returncode == 0
    return time.perf_counter() - start, shown[0] - start


def main(_: Sequence[str]) -> None:
    common.print_machine("vowpalwabbit", "scikit-learn", "river")
    print("Images:", "MNIST" if common.DATA.value else "MNIST8M-like digits")
    digits = rr.streams.generate("digits").take(60_000)
    images = common.real_arrays("MNIST") if common.DATA.value else digits.arrays()
    parts = {
        "dense": _dense,
        "every_step": _every_step,
        "fusion": _fusion,
        "solver": _solver_fusion,
        "sparse": _sparse,
        "sweep": _sweep,
        "overhead": _overhead,
    }
    with common.scratch() as folder:
        ratios = [ratio for name in _PARTS.value for ratio in parts[name](images, folder)]
    common.print_table(("times compared", "ratio"), ((x, f"{ratio:.2f}") for x, ratio in ratios))


if __name__ == "__main__":
    app.run(main)
