"""Everything that is done differently on a CPU and on an accelerator."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from rolling_regret._core import placement, pytrees
from rolling_regret._core.pytrees import PyTree

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclasses.dataclass(frozen=True)
class Hardware:
    """How to use a kind of device. It is a static argument of whatever it changes under jit.

    Attributes:
        sequential: Loops and branches are cheap, so work that is not needed is skipped. An
            accelerator must ask the host which way to go, so it does all the work, in lockstep.
        stacks_runs: A sweep's runs go under vmap, sharded over the devices, and not into threads.
        cheap_solves: How many problems of a millisecond go into one call.
        costly_solves: The same for larger problems.
        lanes: How many such calls run side by side, when none needs the answer of another.
    """

    sequential: bool
    stacks_runs: bool
    cheap_solves: int
    costly_solves: int
    lanes: int

    def fuses(self) -> bool:
        """Whether `fusion.scan` can make a loop one kernel, under `fusing_options`."""
        return self.sequential and fusing_options() is not None

    def map(self, function: Callable[[PyTree], PyTree], items: PyTree) -> PyTree:
        """The function of each item along the first axis: one after another, or all at once."""
        return jax.lax.map(function, items) if self.sequential else jax.vmap(function)(items)


CPU = Hardware(sequential=True, stacks_runs=False, cheap_solves=4, costly_solves=1, lanes=2)
ACCELERATOR = Hardware(
    sequential=False, stacks_runs=True, cheap_solves=32, costly_solves=32, lanes=1
)


# That pass turns a sum, such as a gradient's norm, into a form that is not vectorised.
VECTORISING = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}


def current() -> Hardware:
    """What suits JAX's default devices."""
    if placement.platform() != "cpu":
        return ACCELERATOR
    return dataclasses.replace(CPU, stacks_runs=jax.local_device_count("cpu") > 1)


def free_bytes() -> float:
    """The room in the accelerators' own memory, when work is spread evenly. A CPU has no limit."""
    known = filter(None, (device.memory_stats() for device in jax.local_devices()))
    free = [x["bytes_limit"] - x["bytes_in_use"] for x in known if "bytes_limit" in x]
    return len(free) * min(free) if free else math.inf


def once(function: Callable[..., Any]) -> Callable[..., Any]:
    """A cache that gives racing threads one and the same result, so that they share one jit.

    It has no lock, which an interrupt could leave held.
    """
    kept: dict[tuple[Any, ...], Any] = {}

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return kept[args] if args in kept else kept.setdefault(args, function(*args))

    return call


def cpu_options(**options: Any) -> dict[str, Any] | None:
    """These compiler options, if the device is a CPU and XLA knows of them all."""
    return _if_known(**options) if placement.platform() == "cpu" else None


@functools.cache
def _if_known(**options: Any) -> dict[str, Any] | None:
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options


def fusing_options() -> dict[str, Any] | None:
    """The options that `fusion.scan` needs: one kernel cannot hold library calls."""
    return cpu_options(xla_cpu_experimental_ynn_fusion_type="", **VECTORISING)


def fusing_jit(*static: str) -> Decorator:
    """`jax.jit` for a function that uses `fusion.scan`, with these static arguments."""
    return functools.partial(_jit, static=static, options=fusing_options)


def certifying_jit(*static: str) -> Decorator:
    """`jax.jit` for a bound that must hold, with these static arguments.

    jaxlib 0.10.2 can get a product followed by a reduction wrong when it hands both to a library
    (jax-ml/jax#39103), so only lone products go there.
    """
    lone = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

    def options() -> dict[str, Any] | None:
        # Where XLA still has its older emitters, they compile the solvers in half the time.
        older = cpu_options(**lone, **VECTORISING, xla_cpu_use_fusion_emitters=False)
        return older or cpu_options(**lone, **VECTORISING)

    return functools.partial(_jit, static=static, options=options)


def _jit(
    function: Callable[..., Any],
    static: tuple[str, ...],
    options: Callable[[], dict[str, Any] | None],
) -> Callable[..., Any]:
    """Options are found at a platform's first call. In a caller's own jit, the caller's apply."""
    inner = jax.jit(function, static_argnames=static)
    outermost = once(
        lambda _: jax.jit(function, static_argnames=static, compiler_options=options())
    )

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if pytrees.is_traced(args):
            return inner(*args)
        with jax.core.eval_context():
            return outermost(placement.platform())(*args)

    return call
