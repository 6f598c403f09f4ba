"""Times certified regret beside solving every window with scikit-learn or statsmodels."""

import functools
import itertools
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import osqp
from absl import app, flags
from scipy import sparse, special
from sklearn import svm
from statsmodels.regression import rolling

import rolling_regret as rr
from experiments import common
from rolling_regret._core import chunks

_RELEASE = flags.DEFINE_string(
    "release", None, "A checkout of an earlier release, to time as well."
)
_PARTS = flags.DEFINE_list(
    "parts", ["worst", "every", "long", "squared", "default", "classes"], "What to time."
)
_WINDOW, _SAMPLED_WINDOWS, _WARM_WINDOWS = 1000, 12, 200
_RELEASE_WINDOWS = 4096
_PEER_GAP = 0.1  # About the tolerance that ours is certified to. The peers certify nothing.
_TIMED = """
import ast, sys, timeit, numpy as np, rolling_regret as rr
case, (loss, l2, options) = np.load(sys.argv[1]), sys.argv[2:]
data, losses, options = (case["x"], case["y"]), case["losses"], ast.literal_eval(options)
classes = int(data[1].max()) + 1 if data[1].dtype.kind == "i" else None
model = rr.Linear(loss, data[0].shape[1], classes, float(l2))
certify = lambda: rr.window_regret(losses, model, data, **options)
print(min(timeit.repeat(certify, number=1, repeat=2)))
"""
_LONG = """
import pathlib, sys, time, numpy as np, rolling_regret as rr
window, count, rng = int(sys.argv[1]), int(sys.argv[2]), np.random.default_rng(0)
tracker = rr.RegretTracker(rr.Linear("logistic", 10, 2, 1e-3), window, every_window=True)
weights, times = rng.normal(size=10) / 3, []
for _ in range(count // 20_000):
    features = rng.normal(size=(20_000, 10))
    labels = features @ weights + rng.logistic(size=20_000) > 0
    losses, began = np.logaddexp(0, (1 - 2 * labels) * (features @ weights)), time.perf_counter()
    if windows := len(tracker.update(losses, (features, 1 * labels)).loss):
        times.append((time.perf_counter() - began) / windows)
pathlib.Path(sys.argv[3]).write_text(f"{1e6 * np.median(times):.1f}")
"""
_CASES = (("MNIST", 1e-2, 0), ("MNIST", 1e-2, 5000), ("Elec2", 1e-3, 0), ("weather", 1e-3, 0))


def _liblinear(data: chunks.Chunk, l2: float, start: int, regret: rr.Regret) -> float:
    """The seconds for one window, whose solution must respect the certificate."""
    features, labels = (part[start : start + _WINDOW] for part in data)
    solver = svm.LinearSVC(
        multi_class="crammer_singer", C=1 / (_WINDOW * l2), fit_intercept=False, tol=0.01
    )
    seconds = common.seconds(lambda: solver.fit(features, labels))
    weights = (
        solver.coef_ if len(solver.coef_) > 1 else np.vstack([-solver.coef_, solver.coef_]) / 2
    )
    window = (features, labels)
    own = rr.comparator_regret(np.zeros(_WINDOW), common.linear_model(data, l2), window, weights)
    assert -own.upper[0] >= (regret.loss[start] - regret.upper[start]) * (1 - 1e-5)
    return seconds


def _hinge_rows() -> Iterator[Sequence[object]]:
    for name, l2, burn_in in _CASES:
        data = common.real_arrays(name)
        model = common.linear_model(data, l2)
        step = common.tuned(rr.convg_adam, data, _WINDOW, l2)[1]
        losses = rr.run(rr.convg_adam(step), model, data).losses
        certify = functools.partial(rr.window_regret, losses, model, data, _WINDOW, burn_in=burn_in)
        first, regret = common.seconds(certify), certify()
        assert regret.worst.converged
        ours, windows = common.seconds(certify, repeats=2), len(regret.loss) - burn_in
        starts = np.linspace(burn_in, len(regret.loss) - 1, _SAMPLED_WINDOWS).astype(int)
        theirs = windows * np.mean([_liblinear(data, l2, start, regret) for start in starts])
        times = (
            f"{max(first - ours, 0):.1f}",
            f"{ours:.2f}",
            f"{theirs:,.0f}",
            f"{theirs / ours:,.0f}",
        )
        before = _in_release(data, losses, "hinge", l2, len(regret.loss), burn_in=burn_in)
        share = "" if before is None else f"{1e6 * ours / len(regret.loss) / before:.2f}"
        yield name, f"{l2:g}", f"{burn_in:,}", f"{windows:,}", regret.solves, *times, share


def _warm_newton(data: chunks.Chunk, l2: float, starts: range) -> np.ndarray:
    """Two-class logistic optima by Newton's method in NumPy, from the last window's weights."""
    rows, weights, optima = data[0] * (2.0 * data[1] - 1)[:, None], np.zeros(data[0].shape[1]), []
    ridge = _WINDOW * l2 / 2  # One row of weights stands for the two.
    for start in starts:
        own, decrement = rows[start : start + _WINDOW], np.inf
        while decrement > _PEER_GAP:
            wrong = special.expit(-own @ weights)
            gradient = ridge * weights - wrong @ own
            hessian = (own.T * (wrong * (1 - wrong))) @ own + ridge * np.eye(len(weights))
            step = np.linalg.solve(hessian, gradient)
            weights, decrement = weights - step, step @ gradient
        optima.append(np.logaddexp(0, -own @ weights).sum() + ridge / 2 * weights @ weights)
    return np.array(optima)


def _warm_osqp(data: chunks.Chunk, l2: float, starts: range) -> np.ndarray:
    """Two-class hinge optima by OSQP. Each window replaces one sample, and starts from the last."""
    rows, width = data[0] * (2.0 * data[1] - 1)[:, None], data[0].shape[1]
    ridge, held, identity = _WINDOW * l2 / 2, np.ones((_WINDOW, width)), sparse.eye(_WINDOW)
    constraints = sparse.csc_matrix(sparse.bmat([[held, identity], [None, identity]]))
    cost, solver = np.append(np.zeros(width), np.ones(_WINDOW)), osqp.OSQP()
    quadratic = sparse.csc_matrix(sparse.diags(ridge * (cost == 0)))
    least, most = np.repeat([1.0, 0.0], _WINDOW), np.full(2 * _WINDOW, np.inf)
    optima: list[float] = []
    for start in starts:
        own = np.roll(rows[start : start + _WINDOW], start, axis=0)
        constraints.data[: own.size] = own.T.ravel()
        if optima:
            solver.update(Ax=constraints.data)
        else:
            solver.setup(quadratic, cost, constraints, least, most, verbose=False)
        weights = solver.solve(raise_error=False).x[:width]
        optima.append(np.maximum(1 - own @ weights, 0).sum() + ridge / 2 * weights @ weights)
    return np.array(optima)


_WARM_PEERS = {"logistic": _warm_newton, "hinge": _warm_osqp}


def _generated(loss: str, classes: int | None, count: int = 9191) -> chunks.Chunk:
    """Ten Gaussian features, and labels from a model of that loss."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(count, 10)).astype(np.float32)
    scores = features @ rng.normal(size=(10, classes or 1)) / 3
    if classes:
        return features, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    mean = scores[:, 0]
    labels = rng.poisson(np.exp(mean / 2)) if loss == "poisson" else mean + rng.standard_t(3, count)
    return features, labels.astype(np.float32)


def _every_window_rows() -> Iterator[Sequence[object]]:
    real = itertools.product(("Elec2", "weather"), _WARM_PEERS, [2])
    made = [("logistic", 3), ("logistic", 10), ("poisson", None), ("huber", None)]
    for name, loss, classes in (*real, *(("generated", *x) for x in made)):
        data = _generated(loss, classes) if name == "generated" else common.real_arrays(name)
        model = rr.Linear(loss, data[0].shape[1], classes, l2 := 1e-3)
        losses = rr.run(rr.convg_adam(0.03), model, data).losses
        certify = functools.partial(
            rr.window_regret, losses, model, data, _WINDOW, every_window=True
        )
        regret, starts, peer = certify(), range(5000, 5000 + _WARM_WINDOWS), ""
        assert regret.message is None
        ours = 1e6 * common.seconds(certify, repeats=2) / len(regret.loss)
        if classes == 2:
            solve = functools.partial(_WARM_PEERS[loss], data, l2, starts)
            assert (solve() >= (regret.loss - regret.upper)[starts]).all()
            peer = f"{1e6 * common.seconds(solve, repeats=2) / len(starts) / ours:.1f}"
        windows = min(len(regret.loss), _RELEASE_WINDOWS * (2 if classes == 2 else 1))
        before = _in_release(data, losses, loss, l2, every_window=True, windows=windows)
        yield (
            name,
            loss,
            classes or "",
            f"{ours:.1f}",
            peer,
            f"{before / ours:.1f}" if before else "",
        )


def _long_rows() -> Iterator[Sequence[object]]:
    for window, count in ((1000, 200_000), (1000, 2_000_000), (100_000, 2_000_000)):
        with common.scratch() as folder:
            call = [sys.executable, "-c", _LONG, str(window), str(count), str(folder / "time")]
            _, peak = common.measured_process(call)
            yield f"{window:,}", f"{count:,}", (folder / "time").read_text(), f"{peak:.0f}"


def _in_release(
    data: chunks.Chunk, losses: np.ndarray, loss: str, l2: float, windows: int, **options: object
) -> float | None:
    """Microseconds per window of the same call in `--release`, on so many first windows."""
    if not _RELEASE.value:
        return None
    rows = slice(windows + _WINDOW - 1)
    with common.scratch() as folder:
        np.savez(folder / "case.npz", x=data[0][rows], y=data[1][rows], losses=losses[rows])
        call = [
            sys.executable,
            "-c",
            _TIMED,
            str(folder / "case.npz"),
            loss,
            str(l2),
            repr(options | {"window": _WINDOW}),
        ]
        return 1e6 * float(subprocess.check_output(call, cwd=_RELEASE.value)) / windows


def _squared_row() -> Sequence[str]:
    data = rr.streams.generate("gradual_regression", num_features=16).take(50_000).arrays()
    model, zeros = rr.Linear("squared", 16), np.zeros(50_000)

    def ours() -> np.ndarray:
        return -rr.window_regret(zeros, model, data, _WINDOW).upper

    def theirs() -> np.ndarray:
        return rolling.RollingOLS(data[1], data[0], window=_WINDOW).fit().ssr[_WINDOW - 1 :] / 2

    np.testing.assert_allclose(ours(), theirs(), rtol=1e-6)
    times = common.race({"ours": ours, "theirs": theirs}, rounds=2)
    each = (f"{1e6 * value / (len(zeros) - _WINDOW + 1):.1f}" for value in times.values())
    return *each, f"{times['theirs'] / times['ours']:.0f}"


def _default_rows() -> Iterator[Sequence[object]]:
    for name, stream in common.REAL_STREAMS.items():
        data = common.real_arrays(name)
        model, rules = common.linear_model(data), (rr.ogd, rr.convg_adam)
        runs = [
            rr.run(rule(step), model, data).losses for rule in rules for step in common.STEP_SIZES
        ]
        losses = np.array([losses for losses in runs if np.isfinite(losses).all()])
        regret = rr.window_regret(losses, model, data, stream.window)
        yield name, f"{regret.worst.converged.sum()} of {len(losses)}", regret.solves


def _class_rows() -> Iterator[Sequence[object]]:
    """The default command with no compiled code, on Gaussian features and a noisy teacher."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(5000, 20))
    for classes in (10, 30):
        scores = features @ rng.normal(size=(20, classes)) / np.sqrt(20)
        labels = (scores + 0.5 * rng.normal(size=scores.shape)).argmax(axis=1)
        with common.scratch() as folder:
            np.savez(path := folder / "d.npz", X=features, y=np.char.add("c", labels.astype(str)))
            call = common.command(folder / "out", f"--config.data.path={path}")
            seconds, _ = common.measured_process(call)
            runs = rr.load(folder / "out").runs
        bare = functools.partial(subprocess.check_call, [sys.executable, "-c", "import jax, optax"])
        converged = sum(run.summary["worst_regret"]["converged"] for run in runs)
        imports = seconds / common.seconds(bare, repeats=3)
        yield classes, f"{converged} of {len(runs)}", f"{seconds:.0f}", f"{imports:.1f}"


def main(_: Sequence[str]) -> None:
    warnings.filterwarnings("ignore", module="sklearn")
    common.print_machine("scikit-learn", "statsmodels")
    ours = ("stream", "l2", "burn-in", "windows", "solves", "compile, s", "ours, s")
    theirs = f"liblinear, s ({_SAMPLED_WINDOWS} windows, multiplied up)"
    every = ("all windows", "loss", "classes", "µs each", "times faster than a warm peer")
    tables = {
        "worst": ((*ours, theirs, "times faster", "share of the release's"), _hinge_rows),
        "every": ((*every, "than the release"), _every_window_rows),
        "long": (("window", "samples", "µs per window", "peak MB"), _long_rows),
        "squared": (
            ("squared loss, µs per window", "RollingOLS", "times faster"),
            lambda: [_squared_row()],
        ),
        "classes": (("classes", "runs converged", "the command, s", "imports"), _class_rows),
        "default": (("default comparator", "runs converged", "solves"), _default_rows),
    }
    for headings, rows in map(tables.__getitem__, _PARTS.value):
        common.print_table(headings, rows())


if __name__ == "__main__":
    app.run(main)
