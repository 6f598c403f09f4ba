import json
import os
import pathlib
import platform

import chex
import jax
import pytest
from absl.testing import flagsaver

import rolling_regret as rr
from rolling_regret.cli import compile_cache, main
from rolling_regret.report import blocks, findings, page, sections
from rolling_regret.workdir import ranking

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory, pytestconfig):
    """Keeps caches out of the home folder. Compiled code is kept until `--cache-clear`."""
    folder = tmp_path_factory.getbasetemp().parent if "PYTEST_XDIST_WORKER" in os.environ else None
    folder = folder or tmp_path_factory.getbasetemp()
    kept = pytestconfig.cache.mkdir("compiled")
    compile_cache.trim(kept, 2**30)
    compiled = str(kept / platform.node())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        for option, value in (
            ("jax_compilation_cache_dir", jax.config.jax_compilation_cache_dir or compiled),
            ("jax_persistent_cache_min_compile_time_secs", 0),
        ):
            patch.setenv(option.upper(), str(value))
            jax.config.update(option, value)
        yield


@pytest.fixture(autouse=True)
def few_executables():
    """Each holds many memory maps, and a process that reaches Linux's limit on those crashes."""
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def fresh_trace_counts():
    chex.clear_trace_counter()


@pytest.fixture
def real_data():
    """The folder of public data sets that docs/benchmarks.md describes."""
    folder = pathlib.Path(os.environ.get("ROLLING_REGRET_DATA", "no such folder"))
    if not folder.is_dir():
        pytest.skip("ROLLING_REGRET_DATA does not name the folder of real streams")
    return folder


@pytest.fixture
def compilations():
    """A list that grows by one for each XLA compilation."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def read_page(workdir):
    """The page's headings, sentences and tables, without drawing its figures."""
    summary = rr.load(workdir).record
    texts = findings.describe_status(summary)
    for comparison in ranking.compare_runs(summary.runs):
        for section in sections.make_problem_sections(comparison, summary):
            texts.append(section.heading)
            for block in section.blocks:
                is_line = isinstance(block, blocks.Line)
                texts += [block.text] if is_line else map(" ".join, [block.headings, *block.rows])
    return "\n".join(texts)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and gives the summary. Figures only on request."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, workdir="out", status=0, draw=False, **settings):
        keys = [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]
        with (
            flagsaver.flagsaver(),
            monkeypatch.context() as patch,
            pytest.raises(SystemExit) as end,
        ):
            if not draw:
                patch.setattr(page, "write", lambda results: None)
            main.main(["rolling-regret", f"--workdir={workdir}", *keys, *arguments])
        command.out, command.err = capsys.readouterr()
        assert (end.value.code or 0) == status, command.err
        command.said = " ".join(command.out.split())
        command.read_page = lambda: read_page(tmp_path / workdir)
        if status:
            return command.err.splitlines()[-1]
        return json.loads(
            (tmp_path / workdir / "summary.json").read_text(), parse_constant=pytest.fail
        )

    return command
