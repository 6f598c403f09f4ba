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
_SPARSE = ("RCV1",)  # Standard scaling would make these dense.
_WIDE = ("MNIST", "RCV1")  # The peers are slow on these, and get fewer samples.
_DELAY = 24
_MNIST_SAMPLES = 5000
_PEER_SAMPLES = 4000
_WIDE_PEER_SAMPLES = 1000
_TIMED_SAMPLES = 30_000

_SCALES = flags.DEFINE_list("scales", ["none", "peak", "maxabs", "standard", "robust"], "To try.")
_STREAMS = common.define_choices(
    "streams", (name for names in _SETS.values() for name in names), "The streams to run."
)
_PARTS = common.define_choices("parts", ("ratios", "peers", "cost"), "The tables to print.")
_LIMIT = flags.DEFINE_integer(
    "limit", None, "At most so many samples of each stream.", lower_bound=2
)


class _Ratios(NamedTuple):
    """Worst window losses over the best tuned rule's, for one stream, loss and scaling."""

    auto: float
    auto_late: float
    self_tuning: float


@functools.cache
def _stream(name: str) -> rr.streams.Stream:
    open_stream = common.river_stream if name in _RIVER_WINDOWS else common.real_stream
    stream = open_stream(name)
    if name == "MNIST":
        stream = stream.take(_MNIST_SAMPLES)
    if _LIMIT.value:
        stream = stream.take(_LIMIT.value)
    return stream


def _window(name: str) -> int:
    """Returns a stream's window, made shorter if `--limit` leaves none after the first half."""
    window = _RIVER_WINDOWS.get(name) or common.REAL_STREAMS[name].window
    if _LIMIT.value:
        return min(window, 2 * _LIMIT.value // 3)
    return window


def _smooth_loss(name: str) -> str:
    return "squared" if _stream(name).classes is None else "logistic"


def _model(name: str, loss: str) -> rr.Linear:
    stream = _stream(name)
    width = stream.num_features + 1  # Scaling adds the intercept.
    return rr.Linear(loss, width, len(stream.classes or ()) or None)


def _ratios(model: rr.Linear, data: common.Data, window: int) -> _Ratios:
    def worst(optimizer: optax.GradientTransformation, delay: int) -> float:
        losses = rr.run(optimizer, model, data, label_delay=delay).losses.astype(np.float64)
        if not np.isfinite(losses).all():
            return np.inf
        return float(rr.window_sums(losses[window // 2 :], window).max())

    def best_in_hindsight(delay: int) -> float:
        rules = (rr.ogd, rr.convg_adam)
        return min(worst(rule(step), delay) for rule in rules for step in common.STEP_SIZES)

    without_delay = best_in_hindsight(0)
    return _Ratios(
        auto=worst(rr.auto(window), 0) / without_delay,
        auto_late=worst(rr.auto(window, label_delay=_DELAY), _DELAY) / best_in_hindsight(_DELAY),
        self_tuning=worst(rr.self_tuning(window), 0) / without_delay,
    )


def _ratios_by_scale(name: str, loss: str) -> list[_Ratios]:
    model = _model(name, loss)
    scales = [scale for scale in _SCALES.value if scale != "standard" or name not in _SPARSE]
    return [_ratios(model, _stream(name).scaled(x).arrays(), _window(name)) for x in scales]


def _format_ratio(ratio: float) -> str:
    if 0.095 <= ratio < 100:
        return f"{ratio:.2f}"
    return f"{ratio:.2g}"


def _format_ranges(cases: Sequence[_Ratios]) -> list[str]:
    if not cases:
        return [""] * len(_Ratios._fields)
    columns = zip(*cases, strict=True)
    return [f"{_format_ratio(min(x))} to {_format_ratio(max(x))}" for x in columns]


def _print_ratios(title: str, names: Sequence[str]) -> None:
    all_smooth: list[_Ratios] = []
    all_hinge: list[_Ratios] = []

    def rows() -> Iterator[common.Row]:
        for name in names:
            loss = _smooth_loss(name)
            smooth = _ratios_by_scale(name, loss)
            hinge = []
            if _stream(name).classes is not None:
                hinge = _ratios_by_scale(name, "hinge")
            all_smooth.extend(smooth)
            all_hinge.extend(hinge)
            yield name, _window(name), loss, *_format_ranges(smooth), *_format_ranges(hinge)

    print(f"\n## {title} streams: worst window loss over that of the best OGD or ConvgAdam")
    print(f"\nAfter half a window, as a range over the scalings. Late: by {_DELAY} samples.")
    learners = ("auto", "auto, late", "self_tuning")
    headings = ("stream", "window", "loss", *learners, *(f"hinge: {x}" for x in learners))
    common.print_table(headings, rows())
    summary = {
        "geometric mean, logistic and squared": np.exp(np.log(all_smooth).mean(axis=0)),
        "maximum, all losses": np.max(all_smooth + all_hinge, axis=0),
    }
    summary_rows = ((name, *map(_format_ratio, ratios)) for name, ratios in summary.items())
    common.print_table(("", *learners), summary_rows)


def _format_score(score: rivals.BestSetting | float | None) -> str:
    if score is None:
        return ""
    if isinstance(score, rivals.BestSetting):
        return f"{_format_score(score.loss)} ({score.learner})"
    if 1e3 <= score < 1e9:
        return f"{score:,.0f}"
    return f"{score:.4g}"


def _peer_row(name: str) -> tuple[common.Row, bool]:
    """Returns the table's row, and whether `auto`'s loss is at most every peer's."""
    head = _stream(name).take(_WIDE_PEER_SAMPLES if name in _WIDE else _PEER_SAMPLES)
    data = head.scaled("maxabs" if name in _SPARSE else "standard").arrays()
    _, labels = data
    model = _model(name, _smooth_loss(name))
    window = _window(name)

    def mean_loss(optimizer: optax.GradientTransformation, delay: int = 0) -> float:
        return rivals.mean_loss(rr.run(optimizer, model, data, label_delay=delay).losses)

    auto = mean_loss(rr.auto(window))
    tools = (rivals.best_of_river, rivals.best_of_vowpal, rivals.best_of_optax)
    peers = [best_of(model, data) for best_of in tools]
    scores = (
        auto,
        mean_loss(rr.self_tuning(window)),
        *peers,
        rivals.running_average_loss(model, labels),
        None if model.classifies else rivals.last_label_loss(labels),
        mean_loss(rr.auto(window, label_delay=_DELAY), _DELAY),
        rivals.best_of_optax(model, data, _DELAY),
    )
    return (name, len(labels), *map(_format_score, scores)), auto <= min(peers).loss


def _print_peers(title: str, names: Sequence[str]) -> None:
    wins = []

    def rows() -> Iterator[common.Row]:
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


def _cost_rows() -> Iterator[common.Row]:
    rng = np.random.default_rng(0)
    count = min(_LIMIT.value or _TIMED_SAMPLES, _TIMED_SAMPLES)
    features = rng.standard_normal((count, 10), np.float32)
    labels = (features.sum(axis=1) + rng.logistic(size=count) > 0).astype(np.int32)
    small = functools.partial(rr.run, rr.auto(), rr.Linear("logistic", 10, 2), (features, labels))
    microseconds = 1e6 * common.seconds(small, repeats=4) / count
    yield "auto's us per sample: 10 features, two classes, logistic", f"{microseconds:.1f}"
    if "MNIST" in _STREAMS.value:
        model = _model("MNIST", "hinge")
        data = _stream("MNIST").scaled().arrays()
        calls = {
            "auto": functools.partial(rr.run, rr.auto(), model, data),
            "self_tuning": functools.partial(rr.run, rr.self_tuning(), model, data),
        }
        times = common.race(calls, rounds=3)
        ratio = times["auto"] / times["self_tuning"]
        yield "auto's time over self_tuning's: MNIST, hinge", f"{ratio:.2f}"


def main(_: Sequence[str]) -> None:
    """Prints the tables that `--parts` names, for each set of streams."""
    libraries = ["optax"]
    if "peers" in _PARTS.value:
        libraries += ["river", "vowpalwabbit"]
    common.print_machine(*libraries)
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
