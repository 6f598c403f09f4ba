"""Compiles a scan for the hardware at hand."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import xla_metadata


@functools.cache
def compiled(scan: Callable[..., Any], *, stacked: bool, fuse: bool) -> Callable[..., Any]:
    """`scan(recipe, model, carry, block)` under jit, updating its carry in place.

    Args:
        scan: The dense, coasting or sparse scan.
        stacked: The first three arguments have a leading axis of runs.
        fuse: The step is plain arithmetic. On a CPU the whole loop then becomes one kernel, where
            XLA would otherwise dispatch each operation of each step.
    """
    on_cpu = jax.default_backend() == "cpu"
    function: Callable[..., Any] = functools.partial(scan, branch=branches(stacked))
    options = _cpu_options() if on_cpu else {}
    if stacked:
        function = jax.vmap(function, in_axes=(0, 0, 0, None))
    elif fuse and options:
        function = _as_one_kernel(function)
    return jax.jit(function, donate_argnums=2, compiler_options=options or None)


def branches(stacked: bool) -> bool:
    """Whether a step can cheaply skip work. Under vmap or on an accelerator it cannot."""
    return jax.default_backend() == "cpu" and not stacked


@functools.cache
def _cpu_options() -> dict[str, Any]:
    """Wide vectors, and no library calls, which one kernel cannot hold; if XLA knows of both."""
    options = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_experimental_ynn_fusion_type": ""}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def _as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks the call as XLA itself marks small loops. A version that ignores it is only slower."""

    def marked(*args: Any) -> Any:
        result = jax.jit(function)(*args)
        return xla_metadata.set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    return marked
