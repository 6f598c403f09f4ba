"""Times certified regret, beside solving every window with other tools."""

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

_RELEASE = flags.DEFINE_string("release", None, "A checkout of an earlier release, to time too.")
_WINDOW = 1000
_SAMPLED_WINDOWS = 12  # liblinear solves so many, and its time is multiplied up.
_WARM_STARTS = range(5000, 5200)  # The windows that the warm-started peers solve.
_RELEASE_WINDOWS = 4096  # The earlier release solves so many, or twice that for two classes.
_PEER_GAP = 0.1  # About the tolerance that ours is certified to. The peers certify nothing.
_EVERY_WINDOW_L2 = 1e-3

_TIME_STORED_CASE = """
import ast, sys, timeit, numpy as np, rolling_regret as rr
path, loss, l2, options = sys.argv[1:]
features, labels, losses = (np.load(path)[name] for name in ("features", "labels", "losses"))
options = ast.literal_eval(options)
classes = int(labels.max()) + 1 if labels.dtype.kind == "i" else None
model = rr.Linear(loss, features.shape[1], classes, float(l2))
def certify():
    rr.window_regret(losses, model, (features, labels), **options)
print(min(timeit.repeat(certify, number=1, repeat=2)))
"""
_TIME_LONG_STREAM = """
import pathlib, sys, time, numpy as np, rolling_regret as rr
window, count, path = sys.argv[1:]
rng = np.random.default_rng(0)
tracker = rr.RegretTracker(rr.Linear("logistic", 10, 2, 1e-3), int(window), every_window=True)
weights = rng.normal(size=10) / 3
times = []
for _ in range(int(count) // 20_000):
    features = rng.normal(size=(20_000, 10))
    labels = (features @ weights + rng.logistic(size=20_000) > 0).astype(int)
    losses = np.logaddexp(0, (1 - 2 * labels) * (features @ weights))
    start = time.perf_counter()
    windows = len(tracker.update(losses, (features, labels)).loss)
    if windows:
        times.append((time.perf_counter() - start) / windows)
pathlib.Path(path).write_text(f"{1e6 * np.median(times):.1f}")
"""


def _time_in_release(
    data: common.Data, losses: np.ndarray, loss: str, l2: float, windows: int, **options: object
) -> float:
    """Returns the µs per window of the same call in `--release`, on so many first windows."""
    features, labels = data
    rows = slice(windows + _WINDOW - 1)
    with common.scratch() as folder:
        path = folder / "case.npz"
        np.savez(path, features=features[rows], labels=labels[rows], losses=losses[rows])
        arguments = [str(path), loss, str(l2), repr(options | {"window": _WINDOW})]
        call = [sys.executable, "-c", _TIME_STORED_CASE, *arguments]
        return 1e6 * float(subprocess.check_output(call, cwd=_RELEASE.value)) / windows


def _time_liblinear(data: common.Data, l2: float, start: int, regret: rr.Regret) -> float:
    """Returns the seconds for one window, whose solution must respect our certificate."""
    features, labels = (part[start : start + _WINDOW] for part in data)
    solver = svm.LinearSVC(
        multi_class="crammer_singer", C=1 / (_WINDOW * l2), fit_intercept=False, tol=0.01
    )
    seconds = common.seconds(lambda: solver.fit(features, labels))
    weights = solver.coef_
    if len(weights) == 1:  # For two classes it keeps only the difference of their weights.
        weights = np.vstack([-weights, weights]) / 2
    model = common.linear_model(data, l2)
    against_zero = rr.comparator_regret(np.zeros(_WINDOW), model, (features, labels), weights)
    their_loss = -against_zero.upper[0]
    lower_bound = regret.loss[start] - regret.upper[start]
    assert their_loss >= lower_bound * (1 - 1e-5)
    return seconds


def _worst_window_row(name: str, l2: float, burn_in: int) -> common.Row:
    data = common.real_arrays(name)
    model = common.linear_model(data, l2)
    step_size = common.tune_step_size(rr.convg_adam, data, _WINDOW, l2).step_size
    losses = rr.run(rr.convg_adam(step_size), model, data).losses
    certify = functools.partial(rr.window_regret, losses, model, data, _WINDOW, burn_in=burn_in)
    with_compilation = common.seconds(certify)
    regret = certify()
    assert regret.worst.converged
    ours = common.seconds(certify, repeats=2)

    all_windows = len(regret.loss)
    windows = all_windows - burn_in
    starts = np.linspace(burn_in, all_windows - 1, _SAMPLED_WINDOWS).astype(int)
    theirs = windows * np.mean([_time_liblinear(data, l2, start, regret) for start in starts])
    over_release = ""
    if _RELEASE.value:
        before = _time_in_release(data, losses, "hinge", l2, all_windows, burn_in=burn_in)
        over_release = f"{1e6 * ours / all_windows / before:.2f}"
    return (
        name,
        f"{l2:g}",
        f"{burn_in:,}",
        f"{windows:,}",
        regret.solves,
        f"{max(with_compilation - ours, 0):.1f}",
        f"{ours:.2f}",
        f"{theirs:,.0f}",
        f"{theirs / ours:,.0f}",
        over_release,
    )


def _worst_window_rows() -> Iterator[common.Row]:
    yield _worst_window_row("MNIST", l2=1e-2, burn_in=0)
    yield _worst_window_row("MNIST", l2=1e-2, burn_in=5000)
    yield _worst_window_row("Elec2", l2=1e-3, burn_in=0)
    yield _worst_window_row("weather", l2=1e-3, burn_in=0)


def _signed_rows(data: common.Data) -> np.ndarray:
    """Negates the rows of the first of two classes, so that each margin is `row @ weights`."""
    features, labels = data
    return features * (2.0 * labels - 1)[:, None]


def _solve_by_newton(data: common.Data, l2: float, starts: range) -> np.ndarray:
    """Finds two-class logistic optima by Newton's method, each from the last window's weights."""
    signed = _signed_rows(data)
    weights = np.zeros(signed.shape[1])
    ridge = _WINDOW * l2 / 2  # One row of weights stands for the two.
    optima = []
    for start in starts:
        rows = signed[start : start + _WINDOW]
        decrement = np.inf
        while decrement > _PEER_GAP:
            wrong = special.expit(-rows @ weights)
            gradient = ridge * weights - wrong @ rows
            hessian = (rows.T * (wrong * (1 - wrong))) @ rows + ridge * np.eye(len(weights))
            step = np.linalg.solve(hessian, gradient)
            weights = weights - step
            decrement = step @ gradient
        optima.append(np.logaddexp(0, -rows @ weights).sum() + ridge / 2 * weights @ weights)
    return np.array(optima)


def _solve_by_osqp(data: common.Data, l2: float, starts: range) -> np.ndarray:
    """Finds two-class hinge optima by OSQP. Each window replaces one sample of the last.

    The variables are the weights, and then a slack for each sample.
    """
    signed = _signed_rows(data)
    width = signed.shape[1]
    ridge = _WINDOW * l2 / 2
    placeholder = np.ones((_WINDOW, width))  # Each window writes its rows here.
    identity = sparse.eye(_WINDOW)
    constraints = sparse.csc_matrix(sparse.bmat([[placeholder, identity], [None, identity]]))
    linear = np.append(np.zeros(width), np.ones(_WINDOW))
    quadratic = sparse.csc_matrix(sparse.diags(np.where(linear == 0, ridge, 0.0)))
    lower = np.repeat([1.0, 0.0], _WINDOW)
    upper = np.full(2 * _WINDOW, np.inf)
    solver = osqp.OSQP()
    optima = []
    for start in starts:
        rows = np.roll(signed[start : start + _WINDOW], start, axis=0)
        constraints.data[: rows.size] = rows.T.ravel()
        if start == starts.start:
            solver.setup(quadratic, linear, constraints, lower, upper, verbose=False)
        else:
            solver.update(Ax=constraints.data)
        weights = solver.solve(raise_error=False).x[:width]
        optima.append(np.maximum(1 - rows @ weights, 0).sum() + ridge / 2 * weights @ weights)
    return np.array(optima)


_WARM_PEERS = {"logistic": _solve_by_newton, "hinge": _solve_by_osqp}


def _generate(loss: str, classes: int | None, count: int = 9191) -> common.Data:
    """Draws ten Gaussian features, and labels from a model of that loss."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(count, 10)).astype(np.float32)
    scores = features @ rng.normal(size=(10, classes or 1)) / 3
    if classes:
        return features, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    if loss == "poisson":
        return features, rng.poisson(np.exp(scores[:, 0] / 2)).astype(np.float32)
    return features, (scores[:, 0] + rng.standard_t(3, count)).astype(np.float32)


def _every_window_row(name: str, data: common.Data, loss: str, classes: int | None) -> common.Row:
    features, _ = data
    model = rr.Linear(loss, features.shape[1], classes, _EVERY_WINDOW_L2)
    losses = rr.run(rr.convg_adam(0.03), model, data).losses
    certify = functools.partial(rr.window_regret, losses, model, data, _WINDOW, every_window=True)
    regret = certify()
    assert regret.message is None
    ours = 1e6 * common.seconds(certify, repeats=2) / len(regret.loss)

    peer_over_ours = ""
    if classes == 2:
        solve = functools.partial(_WARM_PEERS[loss], data, _EVERY_WINDOW_L2, _WARM_STARTS)
        assert (solve() >= (regret.loss - regret.upper)[_WARM_STARTS]).all()
        theirs = 1e6 * common.seconds(solve, repeats=2) / len(_WARM_STARTS)
        peer_over_ours = f"{theirs / ours:.1f}"
    release_over_ours = ""
    if _RELEASE.value:
        windows = min(len(regret.loss), _RELEASE_WINDOWS * (2 if classes == 2 else 1))
        before = _time_in_release(data, losses, loss, _EVERY_WINDOW_L2, windows, every_window=True)
        release_over_ours = f"{before / ours:.1f}"
    return name, loss, classes or "", f"{ours:.1f}", peer_over_ours, release_over_ours


def _every_window_rows() -> Iterator[common.Row]:
    for name, loss in itertools.product(("Elec2", "weather"), _WARM_PEERS):
        yield _every_window_row(name, common.real_arrays(name), loss, classes=2)
    for loss, classes in (("logistic", 3), ("logistic", 10), ("poisson", None), ("huber", None)):
        yield _every_window_row("generated", _generate(loss, classes), loss, classes)


def _long_stream_rows() -> Iterator[common.Row]:
    for window, count in ((1000, 200_000), (1000, 2_000_000), (100_000, 2_000_000)):
        with common.scratch() as folder:
            timing = folder / "time"
            call = [sys.executable, "-c", _TIME_LONG_STREAM, str(window), str(count), str(timing)]
            cost = common.measure_process(call)
            yield f"{window:,}", f"{count:,}", timing.read_text(), f"{cost.megabytes:.0f}"


def _squared_loss_rows() -> Iterator[common.Row]:
    count = 50_000
    stream = rr.streams.generate("gradual_regression", num_features=16)
    features, labels = stream.take(count).arrays()
    model = rr.Linear("squared", 16)
    zeros = np.zeros(count)

    def ours() -> np.ndarray:
        return -rr.window_regret(zeros, model, (features, labels), _WINDOW).upper

    def theirs() -> np.ndarray:
        return rolling.RollingOLS(labels, features, window=_WINDOW).fit().ssr[_WINDOW - 1 :] / 2

    np.testing.assert_allclose(ours(), theirs(), rtol=1e-6)
    times = common.race({"ours": ours, "theirs": theirs}, rounds=2)
    per_window = (f"{1e6 * seconds / (count - _WINDOW + 1):.1f}" for seconds in times.values())
    yield *per_window, f"{times['theirs'] / times['ours']:.0f}"


def _default_comparator_rows() -> Iterator[common.Row]:
    for name, stream in common.REAL_STREAMS.items():
        data = common.real_arrays(name)
        model = common.linear_model(data)
        grid = itertools.product((rr.ogd, rr.convg_adam), common.STEP_SIZES)
        runs = [rr.run(rule(step), model, data).losses for rule, step in grid]
        finite = np.array([losses for losses in runs if np.isfinite(losses).all()])
        regret = rr.window_regret(finite, model, data, stream.window)
        yield name, f"{regret.worst.converged.sum()} of {len(finite)}", regret.solves


def _many_classes_rows() -> Iterator[common.Row]:
    """Times the default command with no compiled code, on Gaussian features and a noisy teacher."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(5000, 20))
    import_jax = functools.partial(
        subprocess.check_call, [sys.executable, "-c", "import jax, optax"]
    )
    for classes in (10, 30):
        scores = features @ rng.normal(size=(20, classes)) / np.sqrt(20)
        labels = (scores + 0.5 * rng.normal(size=scores.shape)).argmax(axis=1)
        with common.scratch() as folder:
            path = folder / "data.npz"
            np.savez(path, X=features, y=np.char.add("c", labels.astype(str)))
            seconds = common.measure_command(folder / "out", {"data.path": path}).seconds
            runs = rr.load(folder / "out").runs
        converged = sum(run.summary["worst_regret"]["converged"] for run in runs)
        imports = seconds / common.seconds(import_jax, repeats=3)
        yield classes, f"{converged} of {len(runs)}", f"{seconds:.0f}", f"{imports:.1f}"


_TABLES = {
    "worst": common.PrintedTable(
        (
            *("stream", "l2", "burn-in", "windows", "solves", "compile, s", "ours, s"),
            f"liblinear, s ({_SAMPLED_WINDOWS} windows, multiplied up)",
            *("times faster", "share of the release's"),
        ),
        _worst_window_rows,
    ),
    "every": common.PrintedTable(
        (
            *("all windows", "loss", "classes", "µs each"),
            *("times faster than a warm peer", "than the release"),
        ),
        _every_window_rows,
    ),
    "long": common.PrintedTable(
        ("window", "samples", "µs per window", "peak MB"), _long_stream_rows
    ),
    "squared": common.PrintedTable(
        ("squared loss, µs per window", "RollingOLS", "times faster"), _squared_loss_rows
    ),
    "default": common.PrintedTable(
        ("default comparator", "runs converged", "solves"), _default_comparator_rows
    ),
    "classes": common.PrintedTable(
        ("classes", "runs converged", "the command, s", "imports"), _many_classes_rows
    ),
}
_PARTS = common.define_choices("parts", _TABLES, "The tables to print.")


def main(_: Sequence[str]) -> None:
    """Prints the tables that `--parts` names."""
    warnings.filterwarnings("ignore", module="sklearn")
    common.print_machine("scikit-learn", "statsmodels")
    common.print_tables(_TABLES, _PARTS.value)


if __name__ == "__main__":
    app.run(main)
