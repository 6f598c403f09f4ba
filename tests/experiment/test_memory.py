import gc
import json
import os
import pathlib
import resource
import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import sparse

import rolling_regret as rr
from rolling_regret._core import machine
from rolling_regret.experiment import capacity, checkpointing

PAGE = os.sysconf("SC_PAGE_SIZE")


def system(root, files):
    for name, text in ({"proc/self/statm": "5000 1000 0 0 0 2000 0"} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "limits"),
    [
        ("0::/", {"memory.max": 10**8}),
        ("0::/a/b", {"a/memory.max": 10**8, "a/b/memory.max": "max", "c/memory.max": 1}),
        ("5:cpu:/x\n4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": 10**8}),
        ("4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": 10**8}),
    ],
)
def test_a_cgroups_limit_counts_less_what_is_in_use(tmp_path, cgroup, limits):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    root = system(tmp_path, files | {"proc/self/cgroup": cgroup})
    assert machine.available_bytes(root) == 10**8 - 1000 * PAGE


@pytest.mark.parametrize(
    ("kind", "pages"), [(resource.RLIMIT_AS, 5000), (resource.RLIMIT_DATA, 2000)]
)
def test_a_ulimit_counts(tmp_path, monkeypatch, kind, pages):
    limits = {kind: (10**10, 10**10)}
    unlimited = (resource.RLIM_INFINITY, resource.RLIM_INFINITY)
    monkeypatch.setattr(os, "sysconf", lambda name: PAGE if name == "SC_PAGE_SIZE" else 10**9)
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    monkeypatch.setattr(resource, "getrlimit", lambda x: limits.get(x, unlimited))
    used = 10**10 - machine.available_bytes(system(tmp_path, {})) - pages * PAGE
    assert used == 0 if kind == resource.RLIMIT_DATA else 10**8 < used < 10**10 / 2  # For threads.


def test_the_regret_is_judged_by_the_rows_and_not_by_their_width(monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 4e9)
    budget = capacity.measure_budget([(rr.ogd(0.1), rr.Linear("squared", 200_000))], [1000])
    capacity.check(budget, sparse.eye_array(3, 200_000, format="csr"))
    with pytest.raises(rr.InputError, match="Lower window"):
        capacity.check(budget, np.ones((3, 200_000), np.float32))  # A segment alone takes 4 GB.


def test_the_raw_rows_that_are_kept_count(monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 8e8)
    learners, rows = [(rr.ogd(0.1), rr.Linear("squared", 200_000))], np.ones((1, 200_000))
    needed = {
        scale: capacity.estimate(capacity.measure_budget(learners, [], scale), rows).total
        for scale in ("none", "maxabs", "robust")
    }
    assert needed["robust"] - needed["maxabs"] > 256 * rows.nbytes
    with pytest.raises(rr.InputError, match=r"data\.scale"):
        capacity.check(capacity.measure_budget(learners, [], "robust"), rows)
    capacity.check(capacity.measure_budget(learners, [], "none"), rows)


def test_twenty_learners_of_a_million_features_do_not_fit_in_two_gigabytes(monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 2e9)
    model = rr.Linear("hinge", 2**20, num_classes=2)
    learners = [(rr.ogd(0.1), model), (rr.convg_adam(0.1), model)] * 10
    with pytest.raises(rr.InputError, match="20 learners of 2 x 1,048,576 weights"):
        capacity.check(capacity.measure_budget(learners, [1000]))


def write_wide_file(path, features):
    """A LIBSVM file of two classes, whose few rows leave the learners as the only large thing."""
    rows = (f"{row % 2} {row + 1}:1 {features}:1\n" for row in range(40))
    path.write_text("".join(rows))


@pytest.mark.exhaustive
def test_the_estimate_covers_the_arrays_that_a_group_holds_as_it_saves(
    command, tmp_path, monkeypatch
):
    def device_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    estimates = []
    held = []
    save = checkpointing.Store.save

    def measure_and_save(self, snapshot):
        on_host = sum(array.nbytes for array in snapshot.checkpoint.arrays.values())
        held.append(device_bytes() - held_before + on_host)
        save(self, snapshot)

    monkeypatch.setattr(checkpointing.Store, "save", measure_and_save)
    monkeypatch.setattr(capacity, "check", lambda *x: estimates.append(capacity.estimate(*x)))
    write_wide_file(tmp_path / "wide.svm", 100_000)
    held_before = device_bytes()
    command(
        data__path="wide.svm",
        learners="convg_adam",
        step_sizes="0.01,0.02,0.03,0.04",
        window=20,
        regret__enabled=False,
    )
    # The rest is for scratch space and the allocator, which only the process's peak shows.
    assert max(held) < estimates[-1].learning < 2 * max(held)


def test_the_estimate_of_the_regret_covers_the_rows_that_a_tracker_holds():
    model = rr.Linear("logistic", 300, 40)
    rows = np.ones((4000, 300))
    tracker = rr.RegretTracker(model, 1000)
    tracker.update(np.ones(4000), (rows, np.zeros(4000, int)))
    held = sum(array.nbytes for array in tracker.to_arrays().values())
    # Most of the estimate is for solves, which the test of the peak takes in.
    assert (
        held
        < capacity.estimate(capacity.measure_budget([(rr.ogd(0.1), model)], [1000]), rows).regret
    )


MEASURE_PEAK = """
import json, pathlib, re, sys
import rolling_regret as rr
from rolling_regret.experiment import capacity

def resident_bytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\\s*(\\d+)", status)[1])

checks = []
capacity.check = lambda *x: checks.append((resident_bytes("VmRSS"), capacity.estimate(*x).total))
rr.run_config(json.loads(sys.argv[1]), "out")
print(json.dumps({"growth": resident_bytes("VmHWM") - checks[0][0], "estimate": checks[-1][1]}))
"""
LEARNING = {"data.path": "wide.svm", "window": 20, "regret.enabled": False}
LEARNING |= {"learners": "convg_adam", "step_sizes": "0.01,0.02,0.03,0.04"}
REGRET = {"data.path": "dense.csv", "window": 1000, "regret.max_solves": 2}
REGRET |= {"learners": "ogd", "step_sizes": 0.01, "model.loss": "logistic"}


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("config", [LEARNING, REGRET], ids=["learning", "regret"])
def test_the_estimate_covers_the_growth_of_the_process(config, tmp_path):
    write_wide_file(tmp_path / "wide.svm", 2_000_000)
    rows = np.c_[np.random.default_rng(0).normal(size=(3000, 300)), np.arange(3000) % 10]
    header = ",".join(f"x{column}" for column in range(301))
    np.savetxt(tmp_path / "dense.csv", rows, "%.3g", ",", header=header, comments="")
    done = subprocess.run(
        [sys.executable, "-c", MEASURE_PEAK, json.dumps(config)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(pathlib.Path(rr.__file__).parent.parent)},
        stdout=subprocess.PIPE,
        check=True,
    )
    measured = json.loads(done.stdout)
    # It is about 1.7 and 2.3 times the growth. The second is mostly what any run is allowed.
    assert measured["growth"] < measured["estimate"] < 3 * measured["growth"]
