"""Holds everything that is done differently on a CPU and on an accelerator."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import TypeAlias, TypeVar

import jax

from rolling_regret._core import placement, pytrees
from rolling_regret._core.pytrees import PyTree

Decorator: TypeAlias = Callable[[Callable[..., PyTree]], Callable[..., PyTree]]
CompilerOptions: TypeAlias = dict[str, bool | int | str]
Result = TypeVar("Result")

_VECTORISING_OPTIONS: CompilerOptions = {
    "xla_cpu_prefer_vector_width": 512,
    # This pass turns a sum, such as a gradient's norm, into a form that is not vectorised.
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}


@dataclasses.dataclass(frozen=True)
class Hardware:
    """How to use a kind of device. It is a static argument of whatever it changes under jit.

    Attributes:
        sequential: Loops and branches are cheap, so work that is not needed is skipped. An
            accelerator must ask the host which way to go, so it does all the work, in lockstep.
        stacks_runs: A sweep's runs go under vmap, sharded over the devices, and not into threads.
        cheap_solves: How many problems of a millisecond go into one call.
        costly_solves: How many larger problems go into one call.
        lanes: How many such calls run side by side, when none needs the answer of another.
    """

    sequential: bool
    stacks_runs: bool
    cheap_solves: int
    costly_solves: int
    lanes: int

    def fuses(self) -> bool:
        """Tells whether `fusion.scan` can make a loop one kernel, under `fusing_options`."""
        return self.sequential and fusing_options() is not None

    def map(self, function: Callable[[PyTree], PyTree], items: PyTree) -> PyTree:
        """Applies a function along the first axis: to one item after another, or to all at once."""
        if self.sequential:
            return jax.lax.map(function, items)
        return jax.vmap(function)(items)


CPU = Hardware(sequential=True, stacks_runs=False, cheap_solves=4, costly_solves=1, lanes=2)
ACCELERATOR = Hardware(
    sequential=False, stacks_runs=True, cheap_solves=32, costly_solves=32, lanes=1
)


def current() -> Hardware:
    """Returns the settings that suit JAX's default devices."""
    if placement.platform() != "cpu":
        return ACCELERATOR
    return dataclasses.replace(CPU, stacks_runs=jax.local_device_count("cpu") > 1)


def free_bytes() -> float:
    """Measures the room in the accelerators' memory for work that is spread evenly over them.

    A CPU has no limit here.
    """
    free = []
    for device in jax.local_devices():
        stats = device.memory_stats()
        if stats and "bytes_limit" in stats:
            free.append(stats["bytes_limit"] - stats["bytes_in_use"])
    if not free:
        return math.inf
    return len(free) * min(free)


def cache_without_lock(function: Callable[..., Result]) -> Callable[..., Result]:
    """Caches a function so that racing threads get the very same result, and so share one jit.

    It has no lock, which an interrupt could leave held.
    """
    results: dict[tuple[Hashable, ...], Result] = {}

    @functools.wraps(function)
    def call(*args: Hashable) -> Result:
        if args in results:
            return results[args]
        return results.setdefault(args, function(*args))

    return call


def fusing_options() -> CompilerOptions | None:
    """Returns the options that `fusion.scan` needs, or None where it cannot fuse.

    They turn off calls to libraries, which one kernel cannot hold.
    """
    return _cpu_options(xla_cpu_experimental_ynn_fusion_type="", **_VECTORISING_OPTIONS)


def _certifying_options() -> CompilerOptions | None:
    """Returns options under which only lone products are handed to a library.

    jaxlib 0.10.2 can get a product followed by a reduction wrong when it hands both to a library
    (jax-ml/jax#39103).
    """
    options: CompilerOptions = {
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        **_VECTORISING_OPTIONS,
    }
    # Where XLA still has its older emitters, they compile the solvers in half the time.
    return _cpu_options(**options, xla_cpu_use_fusion_emitters=False) or _cpu_options(**options)


def _cpu_options(**options: bool | int | str) -> CompilerOptions | None:
    """Returns these compiler options if the device is a CPU and XLA knows them all, or None."""
    if placement.platform() == "cpu" and _xla_knows(**options):
        return options
    return None


@functools.cache
def _xla_knows(**options: bool | int | str) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def fusing_jit(*static: str) -> Decorator:
    """Makes a `jax.jit` for a function that uses `fusion.scan`, with these static arguments."""
    return functools.partial(_jit, static=static, find_options=fusing_options)


def certifying_jit(*static: str) -> Decorator:
    """Makes a `jax.jit` for a bound that must hold, with these static arguments."""
    return functools.partial(_jit, static=static, find_options=_certifying_options)


def _jit(
    function: Callable[..., PyTree],
    static: tuple[str, ...],
    find_options: Callable[[], CompilerOptions | None],
) -> Callable[..., PyTree]:
    """Jits a function with compiler options that are found at its first call on each platform.

    Inside a caller's own jit, the caller's options apply.
    """
    without_options = jax.jit(function, static_argnames=static)

    @cache_without_lock
    def with_options(platform: str) -> Callable[..., PyTree]:
        del platform  # It is only the cache's key.
        return jax.jit(function, static_argnames=static, compiler_options=find_options())

    @functools.wraps(function)
    def call(*args: PyTree) -> PyTree:
        if pytrees.is_traced(args):
            return without_options(*args)
        with jax.core.eval_context():
            return with_options(placement.platform())(*args)

    return call
