"""The table of endless, seeded streams."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks, errors
from rolling_regret.streams import base, digits, synthetic

# Each block has its own random numbers, so a stream can start anywhere at no cost.
_BLOCK = 2048


class Generator(NamedTuple):
    """A stream's title, its `sampler(seed, width, period)`, and the defaults that suit it."""

    title: str
    sampler: Callable[..., synthetic.Sampler]
    width: int
    classes: int | None = None
    loss: str = "squared"


def _digits(seed: int, width: int, period: int) -> synthetic.Sampler:
    if width != digits.PIXELS:
        raise errors.InputError(f"The digits have {digits.PIXELS} features, not {width}.")
    return digits.sampler(seed)


GENERATORS = {
    "digits": Generator("MNIST8M-like digits", _digits, digits.PIXELS, 10, "hinge"),
    "teacher": Generator("generated teacher network", synthetic.teacher, 4),
    "heavy_tails": Generator("generated heavy tails", synthetic.heavy_tails, 10),
    "prices": Generator("generated price ratios", synthetic.prices, 5, loss="log_wealth"),
    "targeting": Generator("generated sparse stand-in", synthetic.targeting, 13_346, 3, "hinge"),
}
for _kind in ("abrupt", "gradual", "recurring"):
    _title, _drift = f"generated {_kind} drift", partial(synthetic.drift, kind=_kind)
    GENERATORS[f"{_kind}_regression"] = Generator(_title, partial(_drift, classes=False), 10)
    GENERATORS[f"{_kind}_classes"] = Generator(
        _title, partial(_drift, classes=True), 10, synthetic.DRIFT_CLASSES, "hinge"
    )
for _kind in ("alternating", "flip", "cycle"):
    _slopes = partial(synthetic.adversary, kind=_kind)
    GENERATORS[_kind] = Generator(f"generated {_kind} slopes", _slopes, 1, loss="linear")


def generate(
    name: str = "digits",
    *,
    seed: int = 0,
    num_features: int | None = None,
    period: int = 5000,
    target: int | None = None,
) -> base.Stream:
    """An endless stream that depends only on its arguments.

    Args:
        name: "digits" (real MNIST images, deformed); "abrupt_classes", "gradual_classes",
            "recurring_classes" and the same with "_regression"; "heavy_tails"; "teacher";
            "targeting" (sparse); "prices" (ratios, for a portfolio); or, for the linear loss,
            "alternating", "flip" and "cycle".
        seed: Chooses among the streams of this kind.
        num_features: The width, where it can vary.
        period: The samples between changes of concept, or before the flip.
        target: Which of the labels of "targeting" to use, from 1.

    >>> features, labels = rr.streams.generate("digits", seed=1).take(6000).arrays()
    >>> features.shape, float(features.max())
    ((6000, 784), 1.0)
    """
    errors.check_choice("The generator", name, GENERATORS)
    generator = GENERATORS[name]
    width = generator.width if num_features is None else num_features
    errors.check_count("seed", seed, least=0)
    errors.check_count("num_features", width)
    errors.check_count("period", period)
    if target is not None:
        errors.check_count("target", target)
        if name != "targeting":
            raise errors.InputError(f"The {name} stream has one label, so target does not apply.")
    sample = generator.sampler(seed, width, period, **({"label": target} if target else {}))

    def chunks_from(start: int) -> Iterator[chunks.Chunk]:
        blocks = (
            sample(np.random.default_rng([seed, block]), block * _BLOCK + np.arange(_BLOCK))
            for block in itertools.count(start // _BLOCK)
        )
        return base.skipped(blocks, start % _BLOCK)

    classes = tuple(map(str, range(generator.classes))) if generator.classes else None
    return base.Stream(generator.title, width, classes, None, chunks_from)
