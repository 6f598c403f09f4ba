"""Every program lowers for CUDA, and keeps the rules that an accelerator needs.

No product may be rounded to TF32, no sample's step may wait for the host, and a solver takes a
batch of iterations between the host's reads. The programs are traced as they would be on a GPU.
"""

import functools
import importlib
import inspect
import pkgutil

import jax
import numpy as np
import pytest
from jax.extend import core

import rolling_regret as rr
from rolling_regret._core import hardware, numerics, pytrees
from rolling_regret.adversary import game
from rolling_regret.config.keys import Config
from rolling_regret.models import ensemble
from rolling_regret.pipeline import learners
from rolling_regret.regret.solvers import batches
from rolling_regret.scan import driver
from rolling_regret.scan.engines import dense
from tests import reference
from tests.cases import exhaustive_except
from tests.scan.test_run import uneven_rows

# No other test has this width, so nothing here reuses a trace that was made for a CPU.
WIDTH = 37
DOMAINS = {"ball": rr.Ball(1.0), "simplex": rr.Simplex(), "l1_ball": rr.L1Ball(1.0)}


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR)
    monkeypatch.setattr(numerics, "precision", lambda: "highest")


def list_equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        yield from list_inner(equation)


def list_inner(equation):
    for inner in core.jaxprs_in_params(equation.params):
        yield from list_equations(inner)


def names_of(equations):
    return {equation.primitive.name for equation in equations}


def waits_for_host(equation):
    """JAX's own choices between platforms are made as a program is lowered."""
    is_branch = equation.primitive.name == "cond" and not equation.params.get("branches_platforms")
    return is_branch or equation.primitive.name == "while"


def export(function, *arguments):
    """Lowers a program for CUDA, checks its products, and returns its equations at any depth."""
    traced = jax.jit(function).trace(*arguments)
    assert "stablehlo" in traced.lower(lowering_platforms=("cuda",)).as_text()
    equations = list(list_equations(traced.jaxpr.jaxpr))
    for equation in equations:
        if equation.primitive.name == "dot_general":
            assert equation.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2, equation
    return equations


def check_scan(optimizer, model, data, batch_size=1):
    """Exports the scan that `run` compiles for this data."""
    state = rr.init_state(optimizer, model)
    setup = driver.make_setup(optimizer, model, state.params, batch_size=batch_size)
    engine = setup.for_dense_rows if isinstance(data[0], np.ndarray) else setup.for_sparse_rows
    chunk = model.checked(data)
    block, _ = next(engine.blocks(chunk, np.ones(len(data[1]), bool), 0))
    scan = functools.partial(engine.scan, loop=dense.Loop(jax.lax.scan, branches=False))
    equations = export(scan, setup.recipe, model, engine.pack(setup.recipe, state), block)
    assert "scan" in names_of(equations)
    assert [x for x in equations if waits_for_host(x)] == []


@pytest.mark.parametrize("name", exhaustive_except(learners.LEARNERS, ["convg_adam", "auto"]))
def test_no_learners_step_waits_for_the_host(name):
    settings = {"optimizer.gradient_bound": 1, "optimizer.smoothness": 1, "domain.kind": "ball"}
    model = rr.Linear("logistic", WIDTH, 4)
    if name == "hedge":
        settings["domain.kind"] = "simplex"
    if name in ("hedge", "discounted_vaw"):
        model = rr.Linear("squared", WIDTH)
    if name in learners.NETWORK_LEARNERS:
        model = rr.Network(WIDTH, name)
    if name == "ensemble":
        model = ensemble.Ensemble(WIDTH, 4)
        settings["domain.kind"] = "none"
    optimizer = learners.build_optimizer(name, 0.1, Config.of(settings), custom=None)
    labels = np.zeros(8, int if model.classifies else float)
    check_scan(optimizer, model, (np.ones((8, WIDTH)), labels))


@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize("rule", [rr.convg_adam, rr.ons])
def test_no_projection_waits_for_the_host(rule, domain):
    data = np.ones((8, WIDTH)), np.zeros(8)
    check_scan(rule(0.1, domain=DOMAINS[domain]), rr.Linear("squared", WIDTH), data)


def test_batches_and_sparse_rows_do_not_wait_for_the_host():
    data = np.ones((8, WIDTH)), np.zeros(8)
    check_scan(rr.ogd(0.1), rr.Linear("squared", WIDTH), data, batch_size=4)
    check_scan(rr.convg_adam(0.1), rr.Linear("hinge", 1500, 3), uneven_rows(8))


@pytest.mark.parametrize("domain", DOMAINS)
def test_a_projection_without_a_loop_finds_the_same_point(domain, monkeypatch):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(50, WIDTH + 1)) * 10 ** rng.uniform(-2, 2, (50, 1))
    weights = 10 ** rng.uniform(-6, 0, points.shape)
    with jax.enable_x64(True):
        without_loop = jax.vmap(DOMAINS[domain].project)(points, weights)
        monkeypatch.undo()
        with jax.disable_jit():  # Or the trace that was just made would serve again.
            expected = jax.vmap(DOMAINS[domain].project)(points, weights)
    np.testing.assert_allclose(without_loop, expected, atol=1e-7)


def find_programs():
    """Finds each compiled function of the certificates, by its module and its name."""
    for package in ("regret", "models"):
        parent = importlib.import_module(f"rolling_regret.{package}")
        for found in pkgutil.walk_packages(parent.__path__, f"{parent.__name__}."):
            module = importlib.import_module(found.name)
            for name, value in vars(module).items():
                is_ours = inspect.isfunction(value) and value.__code__.co_filename.endswith(
                    "hardware.py"
                )
                if is_ours or isinstance(value, jax.stages.Wrapped):
                    yield module, name


def certify_in_every_way():
    features, labels = reference.random_data(0, 150, 7, classes=3)
    numbers = features.sum(axis=1)
    zeros = np.zeros(150)
    for loss in ("logistic", "hinge"):
        model = rr.Linear(loss, 7, 3, l2=0.01)
        rr.window_regret(zeros, model, (features, labels), 40, every_window=True)
    rr.regret_curve(zeros, model, (features, labels), shortest=140)
    rr.comparator_regret(zeros, model, (features, labels), np.ones((3, 7)), 40)
    rr.regret_curve(zeros, rr.Linear("huber", 7, l2=0.01), (features, numbers), shortest=100)
    rr.window_regret(zeros, rr.Linear("linear", 7), (features, numbers), 40, domain=rr.Box(1.0))
    lopsided = (
        np.c_[features[:, :6], features[:, 0]] * np.where(np.arange(150) == 9, 1e14, 1)[:, None]
    )
    rr.window_regret(zeros, rr.Linear("squared", 7), (lopsided, numbers), 40)
    wide, labels = uneven_rows(60)
    rr.window_regret(zeros[:60], rr.Linear("hinge", 1500, 3, l2=0.01), (wide, labels), 40)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:The regret of")
def test_every_certificates_program_is_exported(monkeypatch):
    programs = list(find_programs())
    programs.remove((batches, "_with_fusion"))  # Only a CPU fuses.
    exported = {}

    def watch(module, name):
        compiled = getattr(module, name)

        def call(*arguments):
            if not pytrees.is_traced(arguments):
                leaves, structure = jax.tree.flatten(arguments)
                arrays = [x if isinstance(x, np.ndarray | jax.Array) else None for x in leaves]

                def program(arrays):
                    merged = [x if y is None else y for x, y in zip(leaves, arrays, strict=True)]
                    return compiled.__wrapped__(*jax.tree.unflatten(structure, merged))

                key = module, name, str(jax.tree.map(np.shape, arrays))
                if key not in exported:
                    exported[key] = export(program, arrays)
            return compiled(*arguments)

        monkeypatch.setattr(module, name, call)

    for module, name in programs:
        watch(module, name)
    certify_in_every_way()
    assert set(programs) - {key[:2] for key in exported} == set()

    for (_, name, _), equations in exported.items():
        loops = [x for x in equations if x.primitive.name == "while"]
        if name in ("walk", "solve_group", "_with_libraries"):
            assert loops and all("scan" in names_of(list_inner(loop)) for loop in loops), name


def test_the_adversarys_ascent_is_exported():
    optimizer = rr.convg_adam(0.1, domain=DOMAINS["ball"])
    model = rr.Linear("squared", WIDTH)
    state = rr.init_state(optimizer, model)
    played = game.Game(optimizer.recipe, model, state, DOMAINS["ball"], 1.0, window=4, length=8)
    ascent = jax.grad(game.estimate_regret, argnums=1)
    assert not any(map(waits_for_host, export(ascent, played, np.zeros(played.shape))))
