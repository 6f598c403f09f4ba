"""Table 1 and Theorems 1 and 2, as slopes of the worst regret against the window.

The losses are `s_t * w` on [-1, 1]. The standard setting is one window in which `s` alternates. In
the streaming one `s` flips once, after N^2 samples: any earlier, and a diminishing step works.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import ml_collections
from absl import app
from ml_collections import config_flags

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style

RULES: dict[str, Any] = {"OGD": rr.ogd, "ConvgAdam": rr.convg_adam}
_BOX, _MODEL = rr.Box(1.0), rr.Linear("linear", num_features=1)


def measure(config: ml_collections.ConfigDict) -> dict[tuple[str, str, str], list[float]]:
    """The worst regret at each window, by setting, step size and learner."""
    eta1 = config.eta1

    def diminishing(count: jnp.ndarray) -> jnp.ndarray:
        return eta1 / jnp.sqrt(count + 1.0)

    regrets: dict[tuple[str, str, str], list[float]] = {}
    for window in config.windows:
        flipping = rr.streams.generate("flip", period=window**2).take(window**2 + 4 * window)
        streams = {
            "standard": rr.streams.generate("alternating").take(window),
            "streaming": flipping,
        }
        steps = {"constant": eta1 / window**0.5, "diminishing": diminishing}
        for setting, step, name in itertools.product(streams, steps, RULES):
            losses = rr.run(RULES[name](steps[step], domain=_BOX), _MODEL, streams[setting]).losses
            regret = rr.window_regret(losses, _MODEL, streams[setting], window, domain=_BOX)
            regrets.setdefault((setting, step, name), []).append(regret.worst.upper)
    return regrets


def _draw(windows: Sequence[int], regrets: dict[tuple[str, str, str], list[float]]) -> None:
    figure, panels = style.new_figure(
        "Table 1 · generated linear losses on [-1, 1]", 1, 2, sharey=True
    )
    for (setting, step, name), values in regrets.items():
        panels[int(setting == "streaming")].loglog(
            windows,
            values,
            "o-" if step == "constant" else "s--",
            color=style.COLOURS[list(RULES).index(name)],
            label=f"{name}, {step}: {common.slope(windows, values):.2f}",
        )
    for axes, title in zip(panels, ("Standard setting", "Streaming"), strict=True):
        axes.set(title=title, xlabel="window")
        axes.legend(title="slope", alignment="left")
    panels[0].set(ylabel="worst regret")
    common.save(figure, "table1")


def main(_: Sequence[str]) -> None:
    config = _CONFIG.value
    regrets = measure(config)
    rows = ((*key, f"{common.slope(config.windows, x):.2f}") for key, x in regrets.items())
    common.print_table(("setting", "step size", "learner", "slope"), rows)
    with style.applied():
        _draw(config.windows, regrets)


if __name__ == "__main__":
    _CONFIG = config_flags.DEFINE_config_file("config", str(common.CONFIGS / "theorems/table1.py"))
    app.run(main)
