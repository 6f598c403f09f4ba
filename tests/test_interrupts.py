"""A Ctrl-C anywhere in an update leaves the object as it was."""

import contextlib
import pathlib
import sys

import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret.scan import journal
from tests import reference
from tests.scan import test_lazy_updates
from tests.scan.test_run import DATA, MODEL, cut, uneven_rows

PACKAGE = str(pathlib.Path(rr.__file__).parent)


@contextlib.contextmanager
def interrupted_at(line):
    """Raises KeyboardInterrupt before so many of the package's lines have run. Counts them."""
    seen = [0]

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        seen[0] += event == "line"
        if event == "line" and seen[0] == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield seen
    finally:
        sys.settrace(before)


def interrupt_everywhere(make, update, places):
    """Yields objects whose update was interrupted at one of some places before its last line."""
    for _ in range(2):  # The first call also traces and compiles.
        subject = make()
        with interrupted_at(None) as lines:
            update(subject)
    for line in np.linspace(1, lines[0] - 1, places).astype(int):
        subject = make()
        with pytest.raises(KeyboardInterrupt), interrupted_at(line):
            update(subject)
        yield subject


@pytest.mark.parametrize(
    ("model", "data", "call_bytes"),
    [
        (MODEL, DATA, 2**20),
        (test_lazy_updates.MODEL, test_lazy_updates.DATA, 2**20),
        (rr.Linear("logistic", 1500, 3), uneven_rows(12), 2**20),
        (rr.Linear("logistic", 1500, 3), uneven_rows(12), -(2**20)),
    ],
    ids=["dense", "lazy updates", "sparse", "sparse, with chunks smaller than the state"],
)
@pytest.mark.parametrize("num_places", [7, pytest.param(25, marks=pytest.mark.exhaustive)])
def test_a_learner(model, data, call_bytes, num_places, monkeypatch):
    monkeypatch.setattr(journal, "_CALL_BYTES", call_bytes)
    optimizer, chunks = rr.convg_adam(0.01), cut(data, len(data[1]) // 4)
    whole = rr.run(optimizer, model, data)

    def make():
        learner = rr.Learner(optimizer, model)
        for chunk in chunks[:2]:
            learner.update(chunk)
        return learner

    for learner in interrupt_everywhere(make, lambda x: x.update(chunks[2]), num_places):
        assert learner.state.position == len(data[1]) // 2
        rest = np.hstack([learner.update(chunk).losses for chunk in chunks[2:]])
        np.testing.assert_array_equal(rest, whole.losses[len(rest) :])
        np.testing.assert_array_equal(learner.params, whole.params)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(rr.Linear("squared", 3, l2=0.01), id="squared"),
        pytest.param(rr.Linear("hinge", 3, 2, l2=0.01), id="hinge", marks=pytest.mark.exhaustive),
    ],
)
def test_a_tracker(model):
    data = reference.random_data(0, 9000, 3, classes=model.num_classes)
    losses = rr.run(rr.ogd(0.03), model, data).losses
    whole, (first, *_) = rr.window_regret(losses, model, data, 200), cut(data, 100)
    rest = losses[100:], (data[0][100:], data[1][100:])

    def make():
        tracker = rr.RegretTracker(model, 200)
        tracker.update(losses[:100], first)
        return tracker

    for tracker in interrupt_everywhere(make, lambda x: x.update(*rest), 8):
        settled, last = tracker.update(*rest), tracker.result()
        np.testing.assert_array_equal(np.append(settled.upper, last.upper), whole.upper)
        assert (last.worst, last.solves) == (whole.worst, whole.solves)
