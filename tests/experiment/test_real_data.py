"""Values from other solvers on public data sets, which are not part of the project."""

import numpy as np
import pytest

import rolling_regret as rr
from experiments import common
from tests.cases import exhaustive


@pytest.mark.exhaustive
def test_two_whole_runs_on_elec2(command, real_data):
    settings = {"model__loss": "logistic", "model__l2": 1e-3, "data__scale": "none"}
    runs = command(
        data__path=real_data / "elec2.csv.gz",
        step_sizes="0.1,0.03",
        regret__curve=False,
        **settings,
    )["runs"]
    for run, mean, loss, start, regret in (
        (runs[0], 0.491319, 583.338, 8, 32.870),
        (runs[3], 0.568253, 693.957, 30831, 107.343),
    ):
        assert run["mean_loss"] == pytest.approx(mean, abs=2e-6)
        assert run["worst_loss"] == {"value": pytest.approx(loss, abs=2e-3), "start": start}
        worst = run["worst_regret"]
        assert worst["converged"] and worst["lower"] - 1e-3 <= regret <= worst["upper"] + 1e-3


@pytest.mark.parametrize(
    ("name", "loss", "l2", "domain", "optima"),
    [
        exhaustive("Elec2", "hinge", 1e-3, None, {0: 589.2695, 30_000: 716.9129}),
        exhaustive("Elec2", "hinge", 0, None, {0: 466.8853, 30_000: 508.5370}),
        exhaustive("Elec2", "hinge", 0, rr.Box(1.0), {0: 747.2690, 30_000: 717.7162}),
        exhaustive("Elec2", "logistic", 1e-3, None, {0: 552.6972, 30_000: 592.0814}),
        exhaustive("Elec2", "logistic", 0, None, {0: 444.9856, 30_000: 475.9530}),
        ("bike", "squared", 0, None, {0: 987_113.29, 10_000: 13_015_949.58}),
        exhaustive("MNIST", "hinge", 1e-2, None, {0: 111.785}),
        exhaustive("MNIST", "hinge", 1e-3, None, {0: 11.975}),
    ],
)
def test_known_optima_lie_inside_their_intervals(real_data, name, loss, l2, domain, optima):
    file, options, _ = common.REAL_STREAMS[name]
    stream = rr.streams.read(real_data / file, **options).take(max(optima) + 1000)
    features, labels = stream.scaled("none", intercept=name != "MNIST").arrays()
    features = features / np.float64(255 if name == "MNIST" else 1)
    model = rr.Linear(loss, features.shape[1], len(stream.classes or ()) or None, l2)
    for start, optimum in optima.items():
        data = features[start : start + 1000], labels[start : start + 1000]
        worst = rr.window_regret(np.zeros(1000), model, data, domain=domain, rtol=1e-3).worst
        rounding = 10.0 ** -len(str(optimum).split(".")[1]) / 2
        assert worst.converged and worst.lower - rounding <= -optimum <= worst.upper + rounding


def test_readers(real_data):
    features, labels = rr.streams.read(real_data / "mslr_train_5k.txt.xz").arrays()
    assert np.count_nonzero(features) == 425_741
    assert np.bincount(labels.astype(int)).tolist() == [2792, 1458, 665, 55, 30]
    features, _ = rr.streams.read(real_data / "rcv1_1500.svm.bz2").arrays()
    assert (features.nnz, features.sum()) == (117_187, pytest.approx(10671.642, abs=0.01))
    csv, arff = (rr.streams.read(real_data / f"elec2.{x}.gz").arrays() for x in ("csv", "arff"))
    np.testing.assert_allclose(np.column_stack(csv), np.column_stack(arff), atol=1e-12)
