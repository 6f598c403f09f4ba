"""The examples in the docs run, and the package keeps its shape."""

import ast
import doctest
import importlib
import pathlib
import pkgutil
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from rolling_regret.config import keys

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PLAIN = {"errors", "chunks", "durations", "scores", "frames", "cores"}
BASE = PLAIN | {
    "pytrees",
    "shapes",
    "numerics",
    "serialise",
    "hardware",
    "fusion",
    "domains",
    "losses",
}
MAY_IMPORT = {
    "errors": set(),
    "durations": set(),
    "escaping": set(),
    "cores": set(),
    "frames": {"errors"},
    "scores": {"errors"},
    "chunks": {"errors"},
    "pytrees": set(),
    "shapes": {"errors", "pytrees"},
    "numerics": {"pytrees"},
    "hardware": {"pytrees"},
    "fusion": {"pytrees"},
    "serialise": PLAIN | {"pytrees"},
    "domains": {"errors", "pytrees", "numerics"},
    "losses": {"errors", "numerics"},
    "theory": {"errors"},
    "optimizers": BASE - {"losses"},
    "models": BASE,
    "streams": PLAIN,
    "scan": BASE | {"optimizers", "models"},
    "regret": BASE | {"models"},
    "results": PLAIN | {"serialise", "streams"},
    "evaluation": BASE | {"models", "optimizers", "scan", "regret", "results", "streams"},
    "report": {"errors", "durations", "escaping", "cores", "frames", "results"},
}


@pytest.mark.usefixtures("quick_compilation")
def test_docstring_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = (x.name for x in pkgutil.walk_packages(rr.__path__, "rolling_regret."))
    modules = [importlib.import_module(name) for name in names if "__main__" not in name]
    known = {"rr": rr, "np": np, "jnp": jnp, "optax": optax}
    results = [doctest.testmod(module, extraglobs=known) for module in modules]
    assert sum(x.attempted for x in results) > 40 and not sum(x.failed for x in results)


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, names = page.read_text(), {}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
    if "nnx" in text:
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind JAX.
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(code, names)


def test_the_river_example():
    shown = subprocess.check_output([sys.executable, "-m", "experiments.score_river"], cwd=ROOT)
    lower, upper = map(float, re.search(rb"River: worst regret (\S+) to ([\d.]+)", shown).groups())
    assert 0 < lower <= upper <= 1.011 * lower


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs/command.md").read_text()
    assert [name for name in keys.KEYS if f"`{name}`" not in manual] == []


def test_the_reference_lists_every_public_name():
    modules = {x: getattr(rr, x) for x in ("evaluation", "losses", "streams", "theory")}
    names = [f"{prefix}.{name}" for prefix, module in modules.items() for name in module.__all__]
    page = (ROOT / "docs/reference.md").read_text()
    names += [name for name in rr.__all__ if name not in modules]
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    paths = [*ROOT.glob(f"rolling_regret/{part}.py"), *ROOT.glob(f"rolling_regret/{part}/**/*.py")]
    imported = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {prefix + alias.name for alias in node.names}
    ours = {name.split(".")[1] for name in imported if name.startswith("rolling_regret.")}
    assert paths and ours - {part} <= MAY_IMPORT[part]
    if part in ("streams", "results", "report"):
        assert not any(name.startswith("jax") for name in imported)


def test_importing_has_no_side_effects():
    code = (
        "import sys, jax, optax; from absl import flags;"
        "before = dict(jax.config.values), set(flags.FLAGS); from rolling_regret import *;"
        "assert before == (dict(jax.config.values), set(flags.FLAGS));"
        "heavy = {'matplotlib', 'pyarrow', 'jinja2', 'safetensors', 'rich', 'ml_collections'};"
        "assert not heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
