"""The examples in the docs run, and the package keeps its shape."""

import ast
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
from tests.cases import exhaustive_except

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = [
    line
    for page in PAGES
    for line in re.findall(r"(?m)^rolling-regret .*", page.read_text().replace("\\\n", ""))
]
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT / "rolling_regret").with_suffix("").parts)
    for path in sorted(ROOT.glob("rolling_regret/**/*.py"))
    if ">>> " in path.read_text()
]
# `make test` runs the examples of these modules and pages, and the first command that holds each of
# these texts: a plain file, a table with times, and a config file. `make test-all` runs the rest.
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
MAIN_PAGES = ("README.md",)
MAIN_COMMANDS = [
    next(line for line in COMMANDS if text in line)
    for text in ("prices.csv", "sales.csv", "configs/quantile.py")
]
INDEXES = [ROOT / "experiments/README.md", ROOT / "benchmarks/README.md"]
# The files that the commands expect a reader to bring, and their columns.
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


def exhaustive_unless(is_main, value):
    return pytest.param(value, marks=[] if is_main else [pytest.mark.exhaustive])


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


def python_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def can_import(module):
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


@pytest.mark.parametrize("page", PAGES + INDEXES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "page",
    [exhaustive_unless(page.name in MAIN_PAGES, page) for page in PAGES if python_examples(page)],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with jax.numpy_rank_promotion("allow"):
        for code in python_examples(page):
            if "nnx" not in code or can_import("flax.nnx"):  # It can lag behind JAX.
                exec(code, names)


def write_readers_files(count):
    rng = np.random.default_rng(0)
    for name, columns in READERS_FILES.items():
        table = pd.DataFrame({x: rng.integers(1, 99, count) / 2 for x in columns.split()})
        for column in table.columns:
            if column in ("shop", "late"):
                table[column] //= 25
            elif column == "monthly":
                table[column] /= 50
            elif column in ("time", "dteday", "day"):
                table[column] = pd.date_range("2024", periods=count, freq="h")
        table.to_csv(name, index=False)


@pytest.mark.parametrize("line", [exhaustive_unless(x in MAIN_COMMANDS, x) for x in COMMANDS])
def test_a_command_in_the_docs_runs(line, command):
    """On the stream's first samples. Files that the reader would bring are made up."""
    count = 2100
    pathlib.Path("configs").symlink_to(ROOT / "configs")
    write_readers_files(count)
    if "orders.csv" in line:
        exec(python_examples(ROOT / "docs/tutorial.md")[0], {})
    arguments = [x for x in shlex.split(line, comments=True)[1:] if "scheduler" not in x]
    small = ["--config.regret.enabled=False", "--config.step_sizes=0.01"]
    small.append(f"--config.data.limit={3000 if 'portfolio' in line else count}")
    if "mnist8m" in line:
        small.append("--config.window=100")
    runs = command(*arguments, *small, "--workdir=out")["runs"]
    assert any(run["status"] == "ok" for run in runs)


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: index.parent.name)
def test_an_index_lists_every_script_in_its_folder(index):
    scripts = [path.name for path in index.parent.glob("[!_]*.py")]
    assert [name for name in scripts if f"`{name}`" not in index.read_text()] == []


@pytest.mark.exhaustive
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
