"""The paper's claims on each optimizer's worst streams: growth, Table 1, and the bounds' slack.

The losses are `g_t * w` on [-1, 1], with `|g_t| <= 1`. Every regret is attained by a replay, so it
is a lower bound on the worst case.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from matplotlib.axes import Axes

import rolling_regret as rr
from experiments import common
from rolling_regret import theory
from rolling_regret.optimizers import base as optimizers
from rolling_regret.optimizers import wrappers
from rolling_regret.report import style

AUTO = flags.DEFINE_bool("auto", False, "Also search against auto, which takes two more minutes.")
BOX = rr.Box(1.0)
WINDOWS = (16, 64, 256)
AUTO_WINDOWS = (16, 64)
SHOWN_WINDOW = 64
STEP = 2.0  # Over root N, this is the best step size for B1.
_ROUNDING = 1e-5


class Learner(NamedTuple):
    """A rule, called as `rule(step_size, b1, b2)`, and its decays."""

    name: str
    rule: Callable[..., optax.GradientTransformation]
    b1: float = 0.0
    b2: float = 0.0


def _ogd(step_size: optax.Schedule, b1: float, b2: float) -> optax.GradientTransformation:
    del b1, b2
    return rr.ogd(step_size)


OGD = Learner("OGD", _ogd)
CONVG_ADAM = Learner("ConvgAdam", rr.convg_adam, 0.8, 0.81)
ADAM = Learner("Adam", optax.adam, 0.9, 0.999)
AMSGRAD = Learner("AMSGrad", optax.amsgrad, 0.9, 0.999)
LEARNERS = (OGD, CONVG_ADAM, ADAM, AMSGRAD)
SHORT_CONVG_ADAM = CONVG_ADAM._replace(b1=0.0, b2=0.1)
SHORT_ADAM = ADAM._replace(b1=0.0, b2=0.1)
BOUNDS = {
    "B1": theory.ogd_bound,
    "B2": theory.convg_adam_paper_bound,
    "B3": theory.convg_adam_bound,
}
_COLOURS = dict(zip([*(x.name for x in LEARNERS), "auto"], style.COLOURS, strict=False))


class Series(NamedTuple):
    """One learner's worst regrets, at the first so many of `WINDOWS`."""

    name: str
    regrets: list[float]

    @property
    def windows(self) -> Sequence[int]:
        """The windows that it has regrets for."""
        return WINDOWS[: len(self.regrets)]

    @property
    def slope(self) -> float:
        """The power of the window by which the regret grows."""
        return common.slope(self.windows, self.regrets)


@dataclasses.dataclass(frozen=True)
class _Scheduled:
    """Makes a rule with a step of `step / t^power`, as it is after `age` zero gradients.

    Those change nothing but its counters. All the numbers are traced, and so share a compilation.
    """

    rule: Callable[..., optax.GradientTransformation]

    def __call__(
        self, step: float, power: float, age: int, b1: float, b2: float
    ) -> optax.GradientTransformation:
        inner = self.rule(lambda count: step / (count + 1.0) ** power, b1, b2)

        def init(params: optax.Params) -> optax.OptState:
            return optax.tree.set(inner.init(params), count=jnp.int32(age))

        return optax.GradientTransformation(init, inner.update)


def _make(learner: Learner, step: float, power: float, age: int) -> optax.GradientTransformation:
    factory = wrappers.Projected(_Scheduled(learner.rule))
    return optimizers.from_recipe(factory, BOX, step, power, age, learner.b1, learner.b2)


@functools.cache
def find_constant(learner: Learner, window: int, step: float, length: int) -> rr.WorstCase:
    """Finds the worst stream for a constant step size."""
    return rr.worst_case(_make(learner, step, 0.0, 0), window, length)


def find_usual(learner: Learner, window: int) -> rr.WorstCase:
    """Finds the worst stream of three windows, for a step of `STEP / sqrt(N)`."""
    return find_constant(learner, window, STEP / window**0.5, 3 * window)


def _regret_late(learner: Learner, window: int) -> float:
    """Finds the regret of a step of `STEP / sqrt(t)`, on a stream that opens with N^2 zeros."""
    age = window**2
    found = rr.worst_case(_make(learner, STEP, 0.5, age), window)
    gradients = np.vstack([np.zeros((age, 1)), found.data[0]])
    data = gradients, np.ones(len(gradients))
    # The search skipped the zeros, so the whole stream is run from the rule's true start.
    fresh = _make(learner, STEP, 0.5, 0)
    losses = rr.run(fresh, found.model, data).losses
    return rr.window_regret(losses, found.model, data, window, domain=BOX).worst.lower


def _measure(learner: Learner, regret: Callable[[Learner, int], float]) -> Series:
    return Series(learner.name, [regret(learner, window) for window in WINDOWS])


def _regret_usual(learner: Learner, window: int) -> float:
    return find_usual(learner, window).regret


def _regret_standard(learner: Learner, window: int) -> float:
    return find_constant(learner, window, STEP / window**0.5, window).regret


def _regret_standard_diminishing(learner: Learner, window: int) -> float:
    return rr.worst_case(_make(learner, STEP, 0.5, 0), window, window).regret


def _setting(learner: Learner, window: int) -> theory.Setting:
    return theory.Setting(window, 1, 2 * BOX.radius, 1.0, b1=learner.b1, b2=learner.b2)


def _bound(name: str, learner: Learner, window: int) -> float:
    return BOUNDS[name](_setting(learner, window), STEP / window**0.5)


def _compare_bounds() -> Iterator[common.Row]:
    """Gives the share of each bound that is attained, and stops at a stream that breaks one."""
    cases = [
        ("B1", OGD, False),
        ("B2", CONVG_ADAM, False),
        ("B3", CONVG_ADAM, False),
        ("B3", CONVG_ADAM, True),
        ("B2", SHORT_CONVG_ADAM, False),
        ("B3", SHORT_CONVG_ADAM, False),
    ]
    for name, learner, at_best_step in cases:
        cells = []
        for window in WINDOWS:
            setting = _setting(learner, window)
            step = STEP / window**0.5
            if at_best_step:
                step = theory.best_step_size(BOUNDS[name], setting)
            bound = BOUNDS[name](setting, step)
            regret = find_constant(learner, window, step, 3 * window).regret
            if regret > (1 + _ROUNDING) * bound:
                raise AssertionError(f"{learner} breaks {name} = {bound} with {regret}.")
            cells.append(f"{regret:.1f} of {bound:,.1f} ({regret / bound:.0%})")
        yield name, learner.name, learner.b1, learner.b2, f"{step * window**0.5:.2f}/√N", *cells


def _print_series(groups: dict[str, list[Series]]) -> None:
    rows = []
    for title, group in groups.items():
        for series in group:
            cells = [f"{regret:.1f}" for regret in series.regrets]
            cells += [""] * (len(WINDOWS) - len(cells))
            rows.append((title, series.name, *cells, f"{series.slope:.2f}"))
    common.print_table(("setting", "learner", *(f"N = {x}" for x in WINDOWS), "slope"), rows)


def _draw_growth(groups: dict[str, list[Series]]) -> None:
    title = "The worst regret found · linear losses on [-1, 1], gradients of at most 1"
    figure, panels = style.new_figure(title, 1, 3, sharey=True)
    for axes, (name, group) in zip(panels, groups.items(), strict=True):
        for series in group:
            colour = _COLOURS[series.name]
            axes.loglog(series.windows, series.regrets, "o-", color=colour, ms=4, label=series.name)
        axes.plot(
            WINDOWS, 2 * np.array(WINDOWS), ":", color=style.GREY, label="2N, for any learner"
        )
        axes.set(title=name, xlabel="window, N")
    constant, _, short = panels
    for axes, name, learner, line in (
        (constant, "B1", OGD, "--"),
        (constant, "B2", CONVG_ADAM, "-."),
        (constant, "B3", CONVG_ADAM, "--"),
        (short, "B3", SHORT_CONVG_ADAM, "--"),
    ):
        bounds = [_bound(name, learner, window) for window in WINDOWS]
        axes.plot(WINDOWS, bounds, line, color=_COLOURS[learner.name], lw=1, label=name)
    constant.set(ylabel="regret")
    style.add_legend(figure)
    common.save(figure, "worst_case_growth")


def _draw_stream(axes: Axes, name: str, found: rr.WorstCase) -> None:
    gradients = found.data[0][:, 0]
    losses = rr.run(found.optimizer, found.model, found.data).losses
    # A loss is the weight times the gradient.
    weights = losses / np.where(gradients == 0, np.nan, gradients)
    samples = np.arange(len(gradients))
    axes.axvspan(found.start - 0.5, found.start + SHOWN_WINDOW - 0.5, color=style.GREY, alpha=0.15)
    axes.plot(samples, gradients, ".", color=style.COLOURS[1], ms=3, label="gradient")
    axes.plot(samples, weights, color=style.COLOURS[0], lw=1.2, label="weight")
    axes.set(title=f"{name}: regret {found.regret:.1f}")


def _draw_streams(streams: dict[str, rr.WorstCase]) -> None:
    title = f"The worst streams found · the worst window of {SHOWN_WINDOW} samples is shaded"
    figure, panels = style.new_figure(title, 2, 3, sharex=True, sharey=True)
    for axes, (name, found) in zip(panels, streams.items(), strict=True):
        _draw_stream(axes, name, found)
    for axes in panels[3:]:
        axes.set(xlabel="sample")
    style.add_legend(figure)
    common.save(figure, "worst_case_streams")


def _draw_curve() -> None:
    """Draws every length's worst regret on Adam's worst stream, for Adam and for ConvgAdam."""
    window = WINDOWS[-1]
    step = STEP / window**0.5
    found = find_usual(SHORT_ADAM, window)
    title = f"Every window length on Adam's worst stream for N = {window} · β = (0, 0.1)"
    figure, (axes,) = style.new_figure(title)
    for learner in (SHORT_ADAM, SHORT_CONVG_ADAM):
        losses = rr.run(_make(learner, step, 0.0, 0), found.model, found.data).losses
        curve = rr.regret_curve(losses, found.model, found.data, shortest=4, domain=BOX)
        axes.loglog(curve.window, curve.lower, color=_COLOURS[learner.name], label=learner.name)
    settings = [_setting(SHORT_CONVG_ADAM, int(length)) for length in curve.window]
    bounds = [theory.convg_adam_bound(setting, step) for setting in settings]
    axes.plot(curve.window, bounds, "--", color=_COLOURS[CONVG_ADAM.name], lw=1, label="B3")
    axes.set(xlabel="window length", ylabel="worst regret")
    style.add_legend(figure)
    common.save(figure, "worst_case_curve")


def main(argv: list[str]) -> None:
    """Runs the searches, prints the tables and draws the figures."""
    del argv
    auto = {}
    if AUTO.value:
        auto = {window: rr.worst_case(rr.auto(window, BOX), window) for window in AUTO_WINDOWS}
    constant = [_measure(learner, _regret_usual) for learner in LEARNERS]
    if auto:
        constant.append(Series("auto", [found.regret for found in auto.values()]))
    streaming = {
        "streaming, 2/√N": constant,
        "streaming, 2/√t": [_measure(learner, _regret_late) for learner in LEARNERS],
        "2/√N, β1 = 0, β2 = 0.1": [
            _measure(learner, _regret_usual) for learner in (SHORT_CONVG_ADAM, SHORT_ADAM)
        ],
    }
    standard = {
        "standard, 2/√N": [_measure(x, _regret_standard) for x in (OGD, CONVG_ADAM)],
        "standard, 2/√t": [_measure(x, _regret_standard_diminishing) for x in (OGD, CONVG_ADAM)],
    }
    _print_series(standard | streaming)
    headings = ("bound", "learner", "β1", "β2", "step size", *(f"N = {x}" for x in WINDOWS))
    common.print_table(headings, _compare_bounds())

    streams = {learner.name: find_usual(learner, SHOWN_WINDOW) for learner in LEARNERS}
    streams["Adam, β = (0, 0.1)"] = find_usual(SHORT_ADAM, SHOWN_WINDOW)
    if auto:
        streams["auto"] = auto[SHOWN_WINDOW]
    else:
        streams["ConvgAdam, β = (0, 0.1)"] = find_usual(SHORT_CONVG_ADAM, SHOWN_WINDOW)
    with style.apply():
        _draw_growth(streaming)
        _draw_streams(streams)
        _draw_curve()


if __name__ == "__main__":
    app.run(main)
