"""The manual's examples and commands run as they are printed, and its lists are whole."""

import contextlib
import importlib
import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys

import jax
import pytest

import rolling_regret as rr
from rolling_regret.config import keys

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INDEXES = [ROOT / "experiments/README.md", ROOT / "benchmarks/README.md"]
# `make test` follows these pages, and `make test-all` the rest.
MAIN_PAGES = ("README.md", "docs/tutorial_production.md")
# These run elsewhere: `make` in `.ci/run`, and `curl` in tests/serving/test_safety.py.
RUN_ELSEWHERE = ("make ", "curl ")
PROGRAM = re.compile(r"python -m (?:experiments|benchmarks)\.[a-z][^`\n]*")
PROGRAMS = sorted({line for page in PAGES + INDEXES for line in PROGRAM.findall(page.read_text())})


def name(page):
    return page.relative_to(ROOT).as_posix()


def read_examples(page):
    return re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", page.read_text())


def can_import(module):
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def run_python(code, names):
    """Runs an example, or saves it if its first line is a comment with a file's name."""
    file_name = re.match(r"# (\w+\.py)\n", code)
    if file_name:
        pathlib.Path(file_name[1]).write_text(code)
    elif "nnx" not in code or can_import("flax.nnx"):  # It can lag behind JAX.
        with jax.numpy_rank_promotion("allow"):
            exec(code, names)


@contextlib.contextmanager
def in_background(words):
    program = pathlib.Path(sys.executable).with_name(words[0])
    with subprocess.Popen([program, *words[1:]], start_new_session=True) as process:
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def run_commands(text, command, request):
    with contextlib.ExitStack() as background:
        for line in text.replace("\\\n", "").splitlines():
            if line.startswith(RUN_ELSEWHERE):
                continue
            line, _, on_alert = line.partition(" || ")
            program, *words = shlex.split(line, comments=True)
            if words[-1] == "&":
                background.enter_context(in_background([program, *words[:-1]]))
                continue
            assert program == "rolling-regret"
            if words == ["--help"]:
                subprocess.run([sys.executable, "-m", "rolling_regret", *words], check=True)
                continue
            if re.search("forecast_combination|quantile.py", line):
                link_public_data(request.getfixturevalue("real_data"))
            summary = command(*words, workdir=find_workdir(words), status=3 if on_alert else 0)
            assert on_alert or any(run["status"] == "ok" for run in summary["runs"])


def find_workdir(words):
    return next(word for word in words if word.startswith("--workdir=")).split("=")[1]


def link_public_data(folder):
    for path in [folder / "bike_hourly.csv", *folder.glob("electricity_experts/*.csv")]:
        if not pathlib.Path(path.name).exists():
            pathlib.Path(path.name).symlink_to(path)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if name(page) in MAIN_PAGES else [pytest.mark.exhaustive])
        for page in PAGES
        if read_examples(page)
    ],
    ids=name,
)
def test_a_page_can_be_followed_from_top_to_bottom(page, command, request):
    pathlib.Path("configs").symlink_to(ROOT / "configs")
    names = {}
    for language, text in read_examples(page):
        if language == "python":
            run_python(text, names)
        else:
            run_commands(text, command, request)


@pytest.mark.exhaustive
@pytest.mark.parametrize("line", PROGRAMS)
def test_a_study_or_a_benchmark_takes_the_printed_flags(line):
    """They take minutes each, and most need the peers, so they are not run to their end."""
    arguments = shlex.split(line)[1:]
    checked = subprocess.run(
        [sys.executable, *arguments, "--only_check_args"], cwd=ROOT, capture_output=True, text=True
    )
    if "benchmarks" in line and re.search("No module named '(?!benchmarks)", checked.stderr):
        pytest.skip("It needs pip install '.[bench]'")
    assert checked.returncode == 0, checked.stderr


@pytest.mark.exhaustive
def test_the_river_example():
    shown = subprocess.check_output([sys.executable, "-m", "experiments.score_river"], cwd=ROOT)
    lower, upper = map(float, re.search(rb"River: worst regret (\S+) to ([\d.]+)", shown).groups())
    assert 0 < lower <= upper <= 1.011 * lower


@pytest.mark.parametrize("page", PAGES + INDEXES, ids=name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("index", INDEXES, ids=name)
def test_an_index_lists_every_script_in_its_folder(index):
    scripts = [path.name for path in index.parent.glob("[!_]*.py")]
    assert [script for script in scripts if f"`{script}`" not in index.read_text()] == []


def test_the_contents_and_the_site_list_the_same_pages_in_the_same_order():
    in_site = re.findall(r"file: docs/(\w+)\n", (ROOT / "docs/toc.yml").read_text())
    in_contents = re.findall(r"\]\((\w+)\.md\)", (ROOT / "docs/README.md").read_text())
    assert in_site == ["README", *in_contents]


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs/keys.md").read_text()
    assert [key for key in keys.KEYS if f"`{key}`" not in manual] == []


def test_every_public_name_is_listed_and_has_its_entry():
    modules = {x: getattr(rr, x) for x in ("evaluation", "losses", "streams", "theory")}
    names = [f"{prefix}.{x}" for prefix, module in modules.items() for x in module.__all__]
    names += [x for x in rr.__all__ if x not in modules]
    listed = (ROOT / "docs/reference.md").read_text()
    entries = "".join(path.read_text() for path in ROOT.glob("docs/api/*.rst"))
    assert [x for x in names if f"`{x}`" not in listed] == []
    assert [x for x in names if f":: rolling_regret.{x}\n" not in entries] == []
