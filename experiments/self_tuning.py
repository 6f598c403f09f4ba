"""`self_tuning` beside OGD and ConvgAdam tuned in hindsight, and optax's parameter-free methods."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optax
from absl import app, flags

import rolling_regret as rr
from experiments import common
from rolling_regret import chunks

_SEED = flags.DEFINE_integer("seed", 11, "For the generated streams.")
_GENERATED_SAMPLES = _TIMED_SAMPLES = 30_000


def _streams() -> Iterator[tuple[str, chunks.Chunk, int]]:
    for name, stream in common.REAL_STREAMS.items() if common.DATA.value else ():
        yield name, common.real_arrays(name), stream.window
    yield "digits", rr.streams.generate(seed=_SEED.value).take(3000).arrays(), 1000
    drifts = [
        f"{x}_{y}" for x in ("abrupt", "gradual", "recurring") for y in ("classes", "regression")
    ]
    for name in (*drifts, "heavy_tails"):
        generated = rr.streams.generate(name, seed=_SEED.value).take(_GENERATED_SAMPLES)
        yield name, generated.scaled("none").arrays(), 1000


def _costs(data: chunks.Chunk, window: int) -> list[str]:
    head = chunks.dense(data[0][:_TIMED_SAMPLES]), data[1][:_TIMED_SAMPLES]
    every_step: Any = rr.convg_adam(3e-3)
    every_step.coast = None
    timed = {"ours": rr.self_tuning(window), "every step": every_step, "usual": rr.convg_adam(3e-3)}
    calls = {k: functools.partial(common.worst_loss, x, head, window) for k, x in timed.items()}
    ours, *others = common.race(dict(calls), rounds=4).values()
    return [f"{ours / other:.0f}" for other in others]


def main(_: Sequence[str]) -> None:
    common.print_machine("optax")
    rivals = (optax.contrib.cocob(), optax.contrib.dog())
    ratios = []

    def rows() -> Iterator[Sequence[str]]:
        for name, data, window in _streams():
            ogd, adam = (common.tuned(rule, data, window)[0] for rule in (rr.ogd, rr.convg_adam))
            free = [common.worst_loss(x, data, window) for x in (rr.self_tuning(window), *rivals)]
            ratios.append(np.array(free) / min(ogd, adam))
            shown = (f"{ratio:.2f}" if ratio < 1e3 else "> 1,000" for ratio in ratios[-1])
            yield name, f"{ogd:,.0f}", f"{adam:,.0f}", *shown, *_costs(data, window)
        means = np.exp(np.log(ratios).mean(axis=0))
        yield "geometric mean", "", "", *(f"{mean:.2f}" for mean in means), "", ""

    headings = ("stream", "OGD", "ConvgAdam", "self_tuning", "COCOB", "DoG", "cost", "in practice")
    common.print_table(headings, rows())
    print("\nOGD and ConvgAdam: the worst window loss at the best step size. The next three: worst")
    print("window loss over the better of those. Cost: self_tuning's time in ConvgAdam runs that")
    print("take every step. In practice: in runs that put off zero gradients, on dense rows.")


if __name__ == "__main__":
    app.run(main)
