import numpy as np
import pytest

import rolling_regret as rr

SETTINGS = {"data__path": "d.csv", "window": 100, "learners": "ogd", "step_sizes": 0.1}


def write(unit=1.0):
    values = np.random.default_rng(0).normal(size=(900, 2))
    labels = unit * (values @ [1, 0.5])
    values[0, 0] = 999999
    np.savetxt("d.csv", np.c_[values, labels], delimiter=",", header="a,b,y", comments="")
    return values, labels


def test_robust_scaling_cures_a_wild_value_resumes_exactly_and_predicts(command):
    values, labels = write()
    settings = SETTINGS | {"regret__enabled": False}
    command(workdir="maxabs", data__scale="maxabs", data__limit=300, **settings)
    command(workdir="maxabs", data__scale="maxabs", **settings)
    assert "silences 'a'" in command.said
    whole = command(workdir="whole", data__scale="robust", **settings)
    command(data__scale="robust", data__limit=300, **settings)
    assert command(data__scale="robust", **settings)["runs"] == whole["runs"]
    assert "silences" not in command.said
    with pytest.warns(UserWarning, match="beyond twice their range"):  # The normal's far tails.
        predictions = rr.load("out").best.predict(values[1:])
    assert np.mean((predictions - labels[1:]) ** 2) < 0.02


@pytest.mark.parametrize(("unit", "words"), [(1e-20, "underflow"), (1e20, "overflow")])
def test_losses_out_of_range_are_put_down_to_the_labels(command, unit, words):
    write(unit)
    (run,) = command(data__scale="robust", **SETTINGS)["runs"]
    assert command.said.count(f"in size, so losses can {words}") == 1
    assert "Try" not in command.said
    assert run["status"] == "diverged" or not run["worst_regret"]["converged"]
