"""Times certified regret beside solving every window with scikit-learn or statsmodels."""

import functools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from absl import app
from sklearn import svm
from statsmodels.regression import rolling

import rolling_regret as rr
from experiments import common
from rolling_regret import chunks

_WINDOW, _SAMPLED_WINDOWS = 1000, 12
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
        model, step = (
            common.linear_model(data, l2),
            common.tuned(rr.convg_adam, data, _WINDOW, l2)[1],
        )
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
        yield name, f"{l2:g}", f"{burn_in:,}", f"{windows:,}", regret.solves, *times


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


def main(_: Sequence[str]) -> None:
    warnings.filterwarnings("ignore", module="sklearn")
    common.print_machine("scikit-learn", "statsmodels")
    ours = ("stream", "l2", "burn-in", "windows", "solves", "compile, s", "ours, s")
    theirs = f"liblinear, s ({_SAMPLED_WINDOWS} windows, multiplied up)"
    common.print_table((*ours, theirs, "times faster"), _hinge_rows())
    headings = ("squared loss, µs per window", "RollingOLS", "times faster")
    common.print_table(headings, [_squared_row()])
    common.print_table(("default comparator", "runs converged", "solves"), _default_rows())


if __name__ == "__main__":
    app.run(main)
