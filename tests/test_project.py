"""The examples in the docstrings run, and the package keeps its shape."""

import ast
import doctest
import importlib
import inspect
import pathlib
import pkgutil
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from tests.cases import exhaustive_except

ROOT = pathlib.Path(__file__).parent.parent
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT / "rolling_regret").with_suffix("").parts)
    for path in sorted(ROOT.glob("rolling_regret/**/*.py"))
    if ">>> " in path.read_text()
]
# `make test` runs the examples of these modules, and `make test-all` the rest.
MAIN_MODULES = (
    "config.keys",
    "domains.sets",
    "experiment.launcher",
    "experiment.results",
    "losses.regression",
    "metrics.baselines",
    "metrics.divergence",
    "models.linear",
    "optimizers.ogd",
    "regret.windows",
    "scan.learner",
    "serving.live",
    "streams",
    "theory",
)
# Each may import only from the lines above its own.
LAYERS = [
    ["_core"],
    ["config"],
    ["losses", "domains"],
    ["models"],
    ["optimizers", "theory"],
    ["scan"],
    ["data"],
    ["regret"],
    ["adversary", "pipeline"],
    ["streams"],
    ["metrics"],
    ["monitoring", "evaluation"],
    ["workdir"],
    ["serving"],
    ["report", "sklearn"],
    ["experiment"],
    ["cli"],
]


@pytest.mark.parametrize("name", exhaustive_except(MODULES_WITH_EXAMPLES, MAIN_MODULES))
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(f"rolling_regret.{name}")
    result = doctest.testmod(module, extraglobs={"rr": rr, "np": np, "jnp": jnp, "optax": optax})
    assert result.attempted and not result.failed


def test_every_module_can_be_imported():
    for module in pkgutil.walk_packages(rr.__path__, "rolling_regret."):
        if "__main__" not in module.name:
            importlib.import_module(module.name)


def test_imports_run_one_way():
    ranks = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}
    for path in ROOT.glob("rolling_regret/**/*.py"):
        own = path.relative_to(ROOT / "rolling_regret").parts[0].removesuffix(".py")
        for node in () if own.startswith("__") else ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, part, *_ in (f"{prefix}{x.name}.".split(".") for x in node.names):
                    if package == "rolling_regret" and part != own:
                        assert ranks[part] < ranks[own], f"{path} imports {part}"


def public_functions():
    modules = (rr, rr.evaluation, rr.streams, rr.theory)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    return {name: value for name, value in public.items() if inspect.isroutine(value)}


def has_formula_or_example(docstring):
    """A formula is a block that is indented outside the sections, and states a relation."""
    prose = re.sub(r"(?m)^(Args|Returns|Yields|Raises):\n(?:(?: .*)?\n)*", "\n", docstring + "\n")
    blocks = re.findall(r"(?:\n\n|:\n)((?: +\S.*\n)+)", prose)
    return ">>> " in docstring or any(re.search("[=<>≤≥]", block) for block in blocks)


@pytest.mark.parametrize(
    ("docstring", "expected"),
    [
        ("Steps.\n\n    w = w - step * g\n\nArgs:\n  step: The size.", True),
        ("Steps.\n\nArgs:\n  step: The size.\n\nThe rule is:\n\n    w = w - step * g", True),
        ("Steps.\n\n>>> step(1)\n2", True),
        ("Steps, where b = 0 is allowed.", False),
        ("Steps.\n\nArgs:\n  a: With a = 0, none.\n\n  b: With b = 0, none.", False),
    ],
)
def test_an_equals_sign_in_prose_is_no_formula(docstring, expected):
    assert has_formula_or_example(docstring) == expected


def test_each_public_function_has_a_formula_or_an_example():
    docstrings = {name: inspect.getdoc(x) or "" for name, x in public_functions().items()}
    lacking = [name for name, text in docstrings.items() if not has_formula_or_example(text)]
    assert not lacking, " ".join(lacking)


def test_each_public_function_describes_its_arguments():
    lacking = [
        name
        for name, function in public_functions().items()
        if inspect.signature(function).parameters
        and not re.search(r"(?m)^Args:\n +\S", inspect.getdoc(function) or "")
    ]
    assert not lacking, " ".join(lacking)


def test_importing_has_no_side_effects():
    code = (
        "import sys, jax, optax; from absl import flags;"
        "before = dict(jax.config.values), set(flags.FLAGS); from rolling_regret import *;"
        "assert before == (dict(jax.config.values), set(flags.FLAGS));"
        "heavy = {'matplotlib', 'pyarrow', 'jinja2', 'safetensors', 'rich', 'ml_collections'};"
        "assert not heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
