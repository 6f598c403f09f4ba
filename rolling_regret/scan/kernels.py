"""Compiles an engine's scan for the hardware at hand."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from rolling_regret import fusion, hardware
from rolling_regret.scan.engines import base


@hardware.once
def compiled(engine: base.Engine, device: hardware.Hardware, stacked: bool) -> Callable[..., Any]:
    """`engine.scan(recipe, model, carry, block)` under jit, updating its carry in place.

    If `stacked`, the first three arguments have a leading axis of runs.
    """
    options = hardware.fusing_options() if device.fuses() else None
    loop = base.Loop(
        fusion.scan if options and not stacked else jax.lax.scan, branches(device, stacked)
    )
    function: Callable[..., Any] = functools.partial(engine.scan, loop=loop)
    if stacked:
        function = jax.vmap(function, in_axes=(0, 0, 0, None))
    return jax.jit(function, donate_argnums=2, compiler_options=options)


def branches(device: hardware.Hardware, stacked: bool) -> bool:
    """Whether a step can cheaply skip work. Under vmap or on an accelerator it cannot."""
    return device.sequential and not stacked
