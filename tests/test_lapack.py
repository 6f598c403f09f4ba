"""No factorisation reaches LAPACK as a batch, which can hang. `numerics.lapack` sees to that."""

import ast
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core

import rolling_regret as rr
from rolling_regret._core import numerics, placement
from rolling_regret.regret.solvers import batches, least_squares
from tests import reference

LAPACK = {"cholesky", "eig", "eigh", "geqrf", "householder_product", "lu", "qr", "svd"}
LAPACK |= {"triangular_solve"}


@pytest.fixture(autouse=True)
def as_on_a_cpu(monkeypatch):
    monkeypatch.setattr(placement, "platform", lambda: "cpu")


def list_calls(jaxpr, guarded=False):
    """Yields each LAPACK call's name, and whether it is of one matrix and within the guard."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in LAPACK:
            yield name, guarded and equation.invars[0].aval.ndim == 2
        for inner in core.jaxprs_in_params(equation.params):
            yield from list_calls(inner, guarded or name == "custom_vmap_call")


def assert_guarded(function, *arguments, expected):
    calls = set(list_calls(jax.make_jaxpr(function)(*arguments).jaxpr))
    assert expected <= {name for name, _ in calls}
    assert [name for name, is_safe in calls if not is_safe] == []


def test_the_walk_tells_a_bare_call_from_a_guarded_one():
    matrices = jnp.ones((3, 2, 2))
    assert_guarded(jax.vmap(numerics.cholesky), matrices, expected={"cholesky"})
    for unsafe in (jax.vmap(jnp.linalg.cholesky), numerics.cholesky):
        with pytest.raises(AssertionError):
            assert_guarded(unsafe, matrices, expected=set())


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (rr.ons(0.1, rr.Ball(1.0)), {"lu"}),
        (rr.ons(0.1, rr.Box(1.0)), {"lu"}),
        (rr.discounted_vaw(0.9), set()),
        (rr.auto(100, rr.Ball(1.0)), set()),
    ],
)
def test_the_optimizers_under_vmap(optimizer, expected):
    model = rr.Linear("squared", 3)
    state = rr.init_state(optimizer, model)

    def learn(features, labels):
        return rr.scan_stream(optimizer, model, state, (features, labels))[1].losses

    assert_guarded(jax.vmap(learn), jnp.ones((2, 5, 3)), jnp.ones((2, 5)), expected=expected)


class TracedError(Exception):
    """Ends a solve once it has been traced, which saves compiling it."""


@pytest.mark.parametrize(
    ("solver", "width", "expected"),
    [
        (batches.NEWTON, 70, {"cholesky", "triangular_solve"}),
        (batches.QUICK_PRIMAL_DUAL, 70, {"eigh"}),
        (batches.QUICK_PRIMAL_DUAL, 1100, {"eigh", "qr"}),
    ],
)
def test_the_iterative_solvers_under_vmap(solver, width, expected, monkeypatch):
    def trace(segment, tasks, solver, sizes):
        def propose(tasks):
            return batches._propose(segment, tasks, solver, sizes)

        assert_guarded(jax.vmap(propose), batches._stack([tasks] * 2), expected=expected)
        raise TracedError

    monkeypatch.setattr(batches, "solvers_for", lambda segment: [solver])
    monkeypatch.setattr(batches, "_with_libraries", trace)
    data = reference.random_data(0, 40, width, 2)
    with pytest.raises(TracedError):
        rr.window_optima(rr.Linear("hinge", width, 2, l2=0.1), data, 20)


def test_least_squares_under_vmap():
    def solve(rows):
        fit = least_squares._fit(rows[:4], rows[0], 4)
        return least_squares._solve_group(fit, rows, 3), least_squares._balanced_rank(rows)

    with jax.enable_x64():
        assert_guarded(jax.vmap(solve), np.ones((2, 5, 4)), expected={"svd", "cholesky"})


def test_no_function_of_the_package_calls_lapack_without_the_guard():
    """This covers the paths that no trace above takes."""
    bare = []
    for path in pathlib.Path(rr.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            decorators = set(map(ast.unparse, getattr(node, "decorator_list", ())))
            if decorators & {"lapack", "numerics.lapack"}:
                continue
            calls = [ast.unparse(x.func) for x in ast.walk(node) if isinstance(x, ast.Call)]
            of_jax = [x for x in calls if x.startswith(("jnp.", "jax.")) and ".linalg." in x]
            bare += [(path.name, name) for name in of_jax if ".linalg.norm" not in name]
    assert bare == []
