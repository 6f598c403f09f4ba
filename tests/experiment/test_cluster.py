import contextlib
import json
import pathlib
import subprocess
import sys

import pytest

import rolling_regret as rr
from experiments import common
from rolling_regret.config import config_file
from rolling_regret.experiment import cluster, plan, runner
from tests.experiment.test_resume import content, wait_for

distributed = pytest.importorskip("distributed")
CONFIG = """
import optax
from neighbour import MOMENTUM
def get_config():
    return {"data": {"generator": "gradual_regression", "limit": 20_000}, "window": 100,
            "learners": "convg_adam,mine", "step_sizes": 0.01}
def learners():
    return {"mine": lambda step: optax.sgd(step, momentum=MOMENTUM)}
def sweep(add):
    for seed in range(3):
        add(seed=seed)
"""


@contextlib.contextmanager
def running(arguments, **options):
    with subprocess.Popen(arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.exhaustive
def test_results_equal_the_local_ones_though_workers_are_elsewhere_and_one_is_killed(command):
    pathlib.Path("c.py").write_text(CONFIG)
    pathlib.Path("neighbour.py").write_text("MOMENTUM = 0.5")
    pathlib.Path("elsewhere").mkdir()
    dask = [sys.executable, "-m", "dask"]
    local = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        card = pathlib.Path("scheduler.json")
        server = stack.enter_context(
            running([*dask, "scheduler", *local, "--port=0", f"--scheduler-file={card}"])
        )
        wait_for(lambda: card.exists() and card.read_text().endswith("}"), server)
        address = json.loads(card.read_text())["address"]
        alone = [*local, "--no-nanny", "--nthreads=1", "--memory-limit=0"]
        workers = [
            stack.enter_context(
                running([*dask, "worker", address, *alone, f"--name={i}"], cwd="elsewhere")
            )
            for i in range(2)
        ]
        client = stack.enter_context(distributed.Client(address))
        client.wait_for_workers(2, timeout=120)
        victim = next(
            k for k, v in client.scheduler_info()["workers"].items() if str(v["name"]) == "0"
        )
        flags = ["--config=c.py", f"--scheduler={address}", "--save_seconds=0"]
        launcher = stack.enter_context(running(common.command("remote", *flags)))
        summary = pathlib.Path("remote/summary.json")
        wait_for(lambda: summary.exists() and client.processing()[victim], launcher)
        workers[0].kill()
        assert not json.loads(summary.read_text())["complete"]
        assert launcher.wait(240) == 0
    command("--config=c.py", workdir="local")
    assert content("remote") == content("local")


def test_a_lost_scheduler_is_a_message(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 2)
    groups, observer = plan.make(config_file.ConfigFile(), {}).groups, runner.Observer()
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with distributed.LocalCluster(n_workers=0, **local) as server:
        observer.stopping = server.close  # It is first asked once the tasks are sent.
        with pytest.raises(rr.InputError, match="was lost"):
            list(
                cluster.snapshots(
                    server.scheduler_address, list(map(runner.GroupJob, groups)), observer, 1
                )
            )


def test_a_small_group_gives_the_local_results(command):
    settings = {"data__generator": "teacher", "data__limit": 300, "window": 100}
    settings |= {"learners": "ogd", "step_sizes": "0.01,0.1"}
    # The workers share this process and its compiled code, but tasks still reach them as bytes.
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "protocol": "tcp://"}
    with distributed.LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as local:
        command(f"--scheduler={local.scheduler_address}", workdir="remote", **settings)
    command(workdir="local", **settings)
    assert content("remote") == content("local")


@pytest.mark.exhaustive
def test_one_group_spreads_its_runs_and_its_segments_with_the_same_results(command):
    settings = {"data__generator": "abrupt_classes", "data__limit": 20_000, "window": 200}
    settings |= {"model__loss": "logistic", "learners": "ogd,auto", "step_sizes": "0.01,0.1"}
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(dashboard_address=None, **options) as local,
        distributed.Client(local) as client,
        distributed.get_task_stream(client) as tasks,
    ):
        command(f"--scheduler={local.scheduler_address}", workdir="remote", **settings)
    workers_by_function = {}
    for task in tasks.data:
        workers_by_function.setdefault(task["key"].split("-")[0], set()).add(task["worker"])
    workers_by_function.pop("_Task", None)  # The group's own, which hands on the others.
    # One function advances runs, and one opens segments.
    assert sum(len(workers) == 2 for workers in workers_by_function.values()) >= 2
    command(workdir="local", **settings)
    assert content("remote") == content("local")
