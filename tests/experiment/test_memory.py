import os
import resource

import numpy as np
import pytest
from scipy import sparse

import rolling_regret as rr
from rolling_regret._core import machine
from rolling_regret.experiment import capacity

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
    monkeypatch.setattr(os, "sysconf", lambda name: PAGE if name == "SC_PAGE_SIZE" else 10**9)
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    monkeypatch.setattr(resource, "getrlimit", lambda x: limits.get(x, [resource.RLIM_INFINITY]))
    used = 10**10 - machine.available_bytes(system(tmp_path, {})) - pages * PAGE
    assert used == 0 if kind == resource.RLIMIT_DATA else 10**8 < used < 10**10 / 2  # For threads.


def test_the_regret_is_judged_by_the_rows_and_not_by_their_width(monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 4e9)
    budget = capacity.budget([(rr.ogd(0.1), rr.Linear("squared", 200_000))], [1000])
    capacity.check(budget, sparse.eye_array(3, 200_000, format="csr"))
    with pytest.raises(rr.InputError, match="Lower window"):
        capacity.check(budget, np.ones((3, 200_000), np.float32))  # A segment alone takes 4 GB.


def test_the_raw_rows_that_are_kept_count(monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 8e8)
    learners, rows = [(rr.ogd(0.1), rr.Linear("squared", 200_000))], np.ones((1, 200_000))
    needed = {
        scale: sum(capacity.needs(capacity.budget(learners, [], scale), rows))
        for scale in ("none", "maxabs", "robust")
    }
    assert needed["robust"] - needed["maxabs"] > 256 * rows.nbytes
    with pytest.raises(rr.InputError, match=r"data\.scale"):
        capacity.check(capacity.budget(learners, [], "robust"), rows)
    capacity.check(capacity.budget(learners, [], "none"), rows)


def test_twenty_learners_of_a_million_features_do_not_fit_in_two_gigabytes(monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 2e9)
    model = rr.Linear("hinge", 2**20, num_classes=2)
    learners = [(rr.ogd(0.1), model), (rr.convg_adam(0.1), model)] * 10
    with pytest.raises(rr.InputError, match="20 learners of 2 x 1,048,576 weights"):
        capacity.check(capacity.budget(learners, [1000]))


def test_the_estimate_covers_the_arrays_that_a_run_really_holds():
    optimizer, model = rr.convg_adam(0.1), rr.Linear("logistic", 300, 40)
    rows, labels = np.ones((4000, 300)), np.zeros(4000, int)
    tracker = rr.RegretTracker(model, 1000)
    tracker.update(np.ones(4000), (rows, labels))
    states = rr.init_state(optimizer, model).to_arrays(), tracker.to_arrays()
    learner, held = (sum(x.nbytes for x in state.values()) for state in states)
    one, more = (
        capacity.needs(capacity.budget([(optimizer, model)] * n, [1000]), rows) for n in (1, 11)
    )
    assert 2 * learner < (more[0] - one[0]) / 10 < 10 * learner
    assert held < one[1] < 20 * held
