"""`auto` and `self_tuning` beside the paper's rules tuned in hindsight, and other tools' learners.

The streams that `auto` was designed on and those that were held out are reported apart.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import optax
from absl import app, flags

import rolling_regret as rr
from benchmarks import rivals
from experiments import common
from rolling_regret._core import chunks

_SETS = {
    "Design": ("Elec2", "bike", "MNIST", "yeast", "Phishing", "TrumpApproval"),
    "Held-out": ("weather", "MSLR", "RCV1", "ChickWeights", "Bananas", "ImageSegments"),
}
_RIVER_WINDOWS = {
    "Phishing": 200,
    "TrumpApproval": 100,
    "ChickWeights": 100,
    "Bananas": 500,
    "ImageSegments": 200,
}
_ALL_STREAMS = [name for names in _SETS.values() for name in names]
_ALL_PARTS = ["ratios", "peers", "cost"]
_SPARSE, _WIDE = ("RCV1",), ("MNIST", "RCV1")
_DELAY = 24
_MNIST_SAMPLES, _PEER_SAMPLES, _WIDE_PEER_SAMPLES, _TIMED_SAMPLES = 5000, 4000, 1000, 30_000

_SCALES = flags.DEFINE_list("scales", ["none", "peak", "maxabs", "standard", "robust"], "To try.")
_STREAMS = flags.DEFINE_list("streams", _ALL_STREAMS, "The streams to run.")
_PARTS = flags.DEFINE_list("parts", _ALL_PARTS, "The tables to print.")
_LIMIT = flags.DEFINE_integer("limit", None, "At most so many samples of each stream.", 2)
flags.register_validator(_STREAMS, set(_ALL_STREAMS).issuperset, f"Choose from {_ALL_STREAMS}.")
flags.register_validator(_PARTS, set(_ALL_PARTS).issuperset, f"Choose from {_ALL_PARTS}.")


class _Ratios(NamedTuple):
    """Worst window losses over the best tuned rule's, for one stream, loss and scaling."""

    auto: float
    auto_late: float
    self_tuning: float


@functools.cache
def _stream(name: str) -> rr.streams.Stream:
    stream = common.river_stream(name) if name in _RIVER_WINDOWS else common.real_stream(name)
    if name == "MNIST":
        stream = stream.take(_MNIST_SAMPLES)
    return stream.take(_LIMIT.value) if _LIMIT.value else stream


def _window(name: str) -> int:
    """It shrinks where `--limit` leaves no whole window after the first half."""
    window = _RIVER_WINDOWS.get(name) or common.REAL_STREAMS[name].window
    return min(window, 2 * _LIMIT.value // 3) if _LIMIT.value else window


def _models(name: str) -> dict[str, rr.Linear]:
    """By their losses, the smooth one first. The width counts the intercept."""
    width, classes = _stream(name).num_features + 1, _stream(name).classes
    if classes is None:
        return {"squared": rr.Linear("squared", width)}
    return {loss: rr.Linear(loss, width, len(classes)) for loss in ("logistic", "hinge")}


def _ratios(model: rr.Linear, data: chunks.Chunk, window: int) -> _Ratios:
    def worst(optimizer: optax.GradientTransformation, delay: int) -> float:
        losses = rr.run(optimizer, model, data, label_delay=delay).losses.astype(np.float64)
        if not np.isfinite(losses).all():
            return np.inf
        return float(rr.window_sums(losses[window // 2 :], window).max())

    def tuned(delay: int) -> float:
        rules = (rr.ogd, rr.convg_adam)
        return min(worst(rule(step), delay) for rule in rules for step in common.STEP_SIZES)

    at_once, delay = tuned(0), _DELAY
    return _Ratios(
        worst(rr.auto(window), 0) / at_once,
        worst(rr.auto(window, label_delay=delay), delay) / tuned(delay),
        worst(rr.self_tuning(window), 0) / at_once,
    )


def _shown(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.095 <= ratio < 100 else f"{ratio:.2g}"


def _ranges(cases: Sequence[_Ratios]) -> list[str]:
    if not cases:
        return [""] * len(_Ratios._fields)
    return [f"{_shown(min(x))} to {_shown(max(x))}" for x in zip(*cases, strict=True)]


def _print_ratios(title: str, names: Sequence[str]) -> None:
    smooth: list[_Ratios] = []
    hinge: list[_Ratios] = []

    def rows() -> Iterator[Sequence[object]]:
        for name in names:
            models, window = _models(name), _window(name)
            cases: dict[str, list[_Ratios]] = {loss: [] for loss in models}
            for scale in _SCALES.value:
                if scale == "standard" and name in _SPARSE:
                    continue
                data = _stream(name).scaled(scale).arrays()
                for loss, model in models.items():
                    cases[loss].append(_ratios(model, data, window))
            hinged = cases.pop("hinge", [])
            ((loss, found),) = cases.items()
            smooth.extend(found)
            hinge.extend(hinged)
            yield name, window, loss, *_ranges(found), *_ranges(hinged)

    print(f"\n## {title} streams: worst window loss over that of the best OGD or ConvgAdam")
    print("\nAfter half a window, as a range over the scalings. Late: by 24 samples.")
    learners = ("auto", "auto, late", "self_tuning")
    headings = ("stream", "window", "loss", *learners, *(f"hinge: {x}" for x in learners))
    common.print_table(headings, rows())
    summary = {
        "geometric mean, logistic and squared": np.exp(np.log(smooth).mean(axis=0)),
        "maximum, all losses": np.max(smooth + hinge, axis=0),
    }
    common.print_table(("", *learners), ((k, *map(_shown, x)) for k, x in summary.items()))


def _peer_row(name: str) -> tuple[Sequence[object], bool]:
    """The table's row, and whether `auto`'s loss is at most every peer's."""
    head = _stream(name).take(_WIDE_PEER_SAMPLES if name in _WIDE else _PEER_SAMPLES)
    data = head.scaled("maxabs" if name in _SPARSE else "standard").arrays()
    model, window = next(iter(_models(name).values())), _window(name)
    delay = _DELAY

    def mean(optimizer: optax.GradientTransformation, label_delay: int = 0) -> float:
        return rivals.mean_loss(rr.run(optimizer, model, data, label_delay=label_delay).losses)

    auto = mean(rr.auto(window))
    tools = (rivals.best_of_river, rivals.best_of_vowpal, rivals.best_of_optax)
    peers = [best(model, data) for best in tools]
    scores = (
        auto,
        mean(rr.self_tuning(window)),
        *peers,
        rivals.running_average(model, data[1]),
        None if model.classifies else rivals.last_label(data[1]),
        mean(rr.auto(window, label_delay=delay), delay),
        rivals.best_of_optax(model, data, delay),
    )
    return (name, len(data[1]), *map(_cell, scores)), auto <= min(peers).loss


def _cell(score: rivals.Score | float | None) -> str:
    if isinstance(score, rivals.Score):
        return f"{_cell(score.loss)} ({score.learner})"
    if score is None:
        return ""
    return f"{score:,.0f}" if 1e3 <= score < 1e9 else f"{score:.4g}"


def _print_peers(title: str, names: Sequence[str]) -> None:
    wins = []

    def rows() -> Iterator[Sequence[object]]:
        for name in names:
            row, won = _peer_row(name)
            wins.append(won)
            yield row

    print(
        f"\n## {title} streams: mean logistic or squared loss on the first {_PEER_SAMPLES:,} "
        f"samples ({' and '.join(_WIDE)}: {_WIDE_PEER_SAMPLES:,})"
    )
    print("\nAll get the same rows, with standard scaling (RCV1: maxabs). Peers are at their best.")
    learners = ("auto", "self_tuning", "River", "Vowpal Wabbit", "optax")
    others = ("running average", "last label", "auto, late", "optax, late")
    common.print_table(("stream", "samples", *learners, *others), rows())
    print(f"\nauto's loss is at most the best peer's on {sum(wins)} of {len(wins)} streams.")


def _cost_rows() -> Iterator[Sequence[str]]:
    random, count = np.random.default_rng(0), min(_LIMIT.value or _TIMED_SAMPLES, _TIMED_SAMPLES)
    features = random.standard_normal((count, 10), np.float32)
    labels = (features.sum(axis=1) + random.logistic(size=count) > 0).astype(np.int32)
    small = functools.partial(rr.run, rr.auto(), rr.Linear("logistic", 10, 2), (features, labels))
    microseconds = 1e6 * common.seconds(small, repeats=4) / count
    yield "auto's us per sample: 10 features, two classes, logistic", f"{microseconds:.1f}"
    if "MNIST" in _STREAMS.value:
        model, data = _models("MNIST")["hinge"], _stream("MNIST").scaled().arrays()
        learners = {"auto": rr.auto(), "self_tuning": rr.self_tuning()}
        calls = {k: functools.partial(rr.run, x, model, data) for k, x in learners.items()}
        times = common.race(dict(calls), rounds=3)
        ratio = times["auto"] / times["self_tuning"]
        yield "auto's time over self_tuning's: MNIST, hinge", f"{ratio:.2f}"


def main(_: Sequence[str]) -> None:
    common.print_machine("optax", *(("river", "vowpalwabbit") if "peers" in _PARTS.value else ()))
    with common.scratch():  # So that the readers leave no cache.
        for part, print_part in (("ratios", _print_ratios), ("peers", _print_peers)):
            for title, members in _SETS.items():
                names = [name for name in members if name in _STREAMS.value]
                if names and part in _PARTS.value:
                    print_part(title, names)
        if "cost" in _PARTS.value:
            print("\n## Cost")
            common.print_table(("measure", "value"), _cost_rows())


if __name__ == "__main__":
    app.run(main)
