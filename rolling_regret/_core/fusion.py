"""Makes a whole loop one CPU kernel, where what it computes allows that.

XLA otherwise dispatches each operation of each step, which costs more than a small step's
arithmetic. But a kernel cannot hold a call into XLA's runtime, such as a sort, a scatter, a
factorisation or a callback, and XLA may crash if asked to try. So the traced program is read
first. One primitive that is not known to be plain arithmetic means an ordinary compilation.
"""

import functools
import math
from collections.abc import Callable

import jax
from jax.experimental import xla_metadata
from jax.extend import core

from rolling_regret._core.pytrees import PyTree

_FUSIBLE_PRIMITIVES = frozenset(
    """
    abs add add_any and argmax argmin atan2 bitcast_convert_type broadcast_in_dim cbrt ceil clamp
    concatenate convert_element_type copy cos div dynamic_slice dynamic_update_slice eq erf erf_inv
    exp exp2 expm1 floor gather ge gt integer_pow iota is_finite le log log1p logistic lt max min
    mul ne neg not optimization_barrier or pad pow reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum rem reshape rev round rsqrt select_n shift_left shift_right_logical sign
    sin slice split sqrt square squeeze stack stop_gradient sub tanh tile transpose unstack xor
    shift_right_arithmetic random_bits random_fold_in random_seed random_split
    random_unwrap random_wrap closed_call cond custom_jvp_call custom_vjp_call jit scan while
    """.split()  # noqa: SIM905
)
# A product of matrices with more multiplications than this is worth a call to a library.
_MAX_FUSED_PRODUCT = 2**18
# How XLA itself marks a small loop.
_ONE_KERNEL = {"xla_cpu_small_call": "true", "inlineable": "false"}


def as_one_kernel(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Wraps a function so that XLA compiles it to one kernel, if it is fusible.

    A version of XLA that ignores the mark is only slower.
    """

    def call(*args: PyTree) -> PyTree:
        jitted = jax.jit(function)
        if not is_fusible(jitted.trace(*args).jaxpr.jaxpr):
            return jitted(*args)
        return xla_metadata.set_xla_metadata(jitted(*args), **_ONE_KERNEL)

    return call


def scan(step: Callable[..., PyTree], carry: PyTree, rows: PyTree) -> PyTree:
    """Runs `lax.scan` as one kernel, if it is fusible."""
    return as_one_kernel(functools.partial(jax.lax.scan, step))(carry, rows)


def is_fusible(jaxpr: core.Jaxpr) -> bool:
    """Tells whether every operation, at any depth, is plain arithmetic."""
    for equation in jaxpr.eqns:
        if not _is_plain_arithmetic(equation):
            return False
        if not all(is_fusible(inner) for inner in core.jaxprs_in_params(equation.params)):
            return False
    return True


def _is_plain_arithmetic(equation: core.JaxprEqn) -> bool:
    operands = (*equation.invars, *equation.outvars)
    if any(0 in getattr(operand.aval, "shape", ()) for operand in operands):
        return False  # An empty array has no buffer, which also crashes XLA.
    if equation.primitive.name == "dot_general":
        return _is_cheap_product(equation)
    return equation.primitive.name in _FUSIBLE_PRIMITIVES


def _is_cheap_product(equation: core.JaxprEqn) -> bool:
    """Tells whether a `dot_general` is with a vector, an outer product, or small."""
    left, right = (operand.aval.shape for operand in equation.invars)  # type: ignore[attr-defined]
    (contracting_axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    contracted_size = math.prod(left[axis] for axis in contracting_axes)
    shared_size = contracted_size * math.prod(left[axis] for axis in batch_axes)
    has_vector = shared_size in (math.prod(left), math.prod(right))
    multiplications = math.prod(left) * math.prod(right) // max(shared_size, 1)
    return has_vector or contracted_size == 1 or multiplications <= _MAX_FUSED_PRODUCT
