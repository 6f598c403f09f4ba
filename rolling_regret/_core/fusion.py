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

_PLAIN = frozenset(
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
# A larger product of matrices is worth a call to a library.
_MOST_MATRIX_PRODUCT = 2**18


def as_one_kernel(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Marks a call as XLA itself marks small loops. A version that ignores that is only slower."""

    def marked(*args: PyTree) -> PyTree:
        inner = jax.jit(function)
        if not is_fusible(inner.trace(*args).jaxpr.jaxpr):
            return inner(*args)
        mark = {"xla_cpu_small_call": "true", "inlineable": "false"}
        return xla_metadata.set_xla_metadata(inner(*args), **mark)

    return marked


def scan(step: Callable[..., PyTree], carry: PyTree, rows: PyTree) -> PyTree:
    """`lax.scan` as one kernel."""
    return as_one_kernel(functools.partial(jax.lax.scan, step))(carry, rows)


def is_fusible(jaxpr: core.Jaxpr) -> bool:
    """Whether every operation, at any depth, is plain arithmetic."""
    return all(
        _is_plain(equation) and all(map(is_fusible, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _is_plain(equation: core.JaxprEqn) -> bool:
    operands = (*equation.invars, *equation.outvars)
    if any(0 in getattr(operand.aval, "shape", ()) for operand in operands):
        return False  # An empty array has no buffer, which also crashes XLA.
    if equation.primitive.name != "dot_general":
        return equation.primitive.name in _PLAIN
    left, right = (operand.aval.shape for operand in equation.invars)  # type: ignore[attr-defined]
    (summed, _), (batched, _) = equation.params["dimension_numbers"]
    depth, shared = (
        math.prod(left[axis] for axis in axes) for axes in (summed, (*summed, *batched))
    )
    has_vector = shared in (math.prod(left), math.prod(right))
    work = math.prod(left) * math.prod(right) // max(shared, 1)
    return has_vector or depth == 1 or work <= _MOST_MATRIX_PRODUCT
