"""The examples in the docs run, and the package keeps its shape."""

import ast
import contextlib
import doctest
import importlib
import inspect
import pathlib
import pkgutil
import re
import shlex
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import rolling_regret as rr
from rolling_regret.config import keys

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = [
    line
    for page in PAGES
    for line in re.findall(r"(?m)^rolling-regret .*", page.read_text().replace("\\\n", ""))
]
READERS_FILES = {
    "prices.csv": "volume price",
    "experts.csv": "a b c",
    "targets.csv": "load",
    "sales.csv": "day shop sales",
    "flights_log.csv.gz": "time hour monthly late",
    "bike_hourly.csv": "instant dteday hr temp casual registered cnt",
}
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
    ["pipeline"],
    ["streams"],
    ["metrics"],
    ["monitoring", "evaluation"],
    ["workdir"],
    ["serving"],
    ["report", "sklearn"],
    ["experiment"],
    ["cli"],
]


@pytest.mark.usefixtures("quick_compilation")
def test_docstring_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = (x.name for x in pkgutil.walk_packages(rr.__path__, "rolling_regret."))
    modules = [importlib.import_module(name) for name in names if "__main__" not in name]
    known = {"rr": rr, "np": np, "jnp": jnp, "optax": optax}
    results = [doctest.testmod(module, extraglobs=known) for module in modules]
    assert sum(x.attempted for x in results) > 40 and not sum(x.failed for x in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, names = page.read_text(), {}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            if "nnx" not in code or imports("flax.nnx"):  # It can lag behind JAX.
                exec(code, names)


def imports(module):
    with contextlib.suppress(ImportError):
        return importlib.import_module(module)


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_in_the_docs_runs(line, command):
    """On the stream's first samples. Files that the reader would bring are made up."""
    rng, count = np.random.default_rng(0), 2100
    pathlib.Path("configs").symlink_to(ROOT / "configs")
    for name, columns in READERS_FILES.items():
        table = pd.DataFrame({x: rng.integers(1, 99, count) / 2 for x in columns.split()})
        table = table.assign(**{x: table[x] // 25 for x in {"shop", "late"} & {*table}})
        table = table.assign(**{x: table[x] / 50 for x in {"monthly"} & {*table}})
        hours = pd.date_range("2024", periods=count, freq="h")
        table.assign(**dict.fromkeys({"time", "dteday", "day"} & {*table}, hours)).to_csv(
            name, index=False
        )
    if "orders.csv" in line:
        exec(
            re.search(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)[1], {}
        )
    arguments = [x for x in shlex.split(line, comments=True)[1:] if "scheduler" not in x]
    small = ["--config.regret.enabled=False", "--config.step_sizes=0.01"]
    small += [f"--config.data.limit={3000 if 'portfolio' in line else count}"]
    small += ["--config.window=100"] * ("mnist8m" in line)
    runs = command(*arguments, *small, "--workdir=out")["runs"]
    assert any(run["status"] == "ok" for run in runs)


def test_the_river_example():
    shown = subprocess.check_output([sys.executable, "-m", "experiments.score_river"], cwd=ROOT)
    lower, upper = map(float, re.search(rb"River: worst regret (\S+) to ([\d.]+)", shown).groups())
    assert 0 < lower <= upper <= 1.011 * lower


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs/keys.md").read_text()
    assert [name for name in keys.KEYS if f"`{name}`" not in manual] == []


def test_the_reference_lists_every_public_name():
    modules = {x: getattr(rr, x) for x in ("evaluation", "losses", "streams", "theory")}
    names = [f"{prefix}.{name}" for prefix, module in modules.items() for name in module.__all__]
    page = (ROOT / "docs/reference.md").read_text()
    names += [name for name in rr.__all__ if name not in modules]
    assert [name for name in names if f"`{name}`" not in page] == []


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


def test_each_public_function_has_a_formula_or_an_example():
    modules = (rr, rr.evaluation, rr.streams, rr.theory)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    docs = {name: x.__doc__ for name, x in public.items() if inspect.isroutine(x)}
    assert [name for name, text in docs.items() if not re.search(">>>| = |<=", text)] == []


def test_importing_has_no_side_effects():
    code = (
        "import sys, jax, optax; from absl import flags;"
        "before = dict(jax.config.values), set(flags.FLAGS); from rolling_regret import *;"
        "assert before == (dict(jax.config.values), set(flags.FLAGS));"
        "heavy = {'matplotlib', 'pyarrow', 'jinja2', 'safetensors', 'rich', 'ml_collections'};"
        "assert not heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
