import concurrent.futures
import copy
import pathlib
import shutil

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from tests.cases import exhaustive_except
from tests.test_release import CASES, RELEASE

BASE = {"data.target": "y", "window": 50, "regret.enabled": False, "step_sizes": 0.1}
BASE |= {"learners": "convg_adam", "model.loss": "logistic", "data.ignore": "id,note,when,n,w"}
TIMED = {"data.time": "when", "data.calendar": "hour", "data.cross": "weekend*a,kind*hour"}
HASHED = {"data.hashed": "id", "data.text": "note", "data.hash_bits": 11, "data.ignore": "when,n,w"}
NUMBERS = {"data.target": "n", "model.loss": "squared", "data.ignore": "id,note,when,y,w"}
SETTINGS = {
    "plain": {},
    "standard and weighted": {"data.scale": "standard", "data.weight": "w", "learners": "kalman"},
    "robust and late": {"data.scale": "robust", "data.label_delay": 7, "data.lags": "1,9"},
    "by the clock": TIMED | {"data.label_delay": "5h", "data.lags": "6h,1d"},
    "hashed": HASHED,
    "hashed mixture": HASHED | {"learners": "auto"},
    "hashed and penalised": HASHED | {"model.l2": 0.01, "data.cross": "id*kind"},
    "network": NUMBERS | {"learners": "dnn_adam", "step_sizes": 0.01},
}


@pytest.fixture
def frame(command):
    rng, count = np.random.default_rng(0), 330
    a = rng.normal(size=count) * np.linspace(1, 3, count)
    words = np.array(["Buy", "now", "£5", "naïve", "a-b", "7.0"])
    frame = pd.DataFrame(
        {
            "a": np.where(rng.random(count) < 0.05, np.nan, a),
            "flag": rng.random(count) < 0.5,
            "kind": rng.choice(["x", "y", "z"], count),
            "id": rng.integers(10**6, size=40)[rng.integers(40, size=count)],
            "note": [" ".join(rng.choice(words, rng.integers(1, 5))) for _ in range(count)],
            "when": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(rng.integers(1, 3, count).cumsum(), "h"),
            "w": rng.random(count),
            "n": 40 * a + rng.normal(size=count),
            "y": np.where(a + rng.logistic(size=count) > 0, "yes", "no"),
        }
    )
    frame.assign(flag=1 * frame.flag).to_csv("all.csv", index=False)
    return frame


def launched(command, workdir, settings, **more):
    command(*(f"--config.{key}={x}" for key, x in settings.items()), workdir=workdir, **more)
    return rr.load(workdir).best


@pytest.mark.parametrize(
    "case",
    exhaustive_except(
        SETTINGS, ["plain", "standard and weighted", "robust and late", "by the clock", "hashed"]
    ),
)
@pytest.mark.filterwarnings("ignore:Feature values beyond")  # The frame's spread grows.
def test_learning_the_next_rows_equals_the_command_on_the_longer_file(command, frame, case):
    settings = BASE | SETTINGS[case] | {"data.path": "all.csv"}
    whole, head = (launched(command, f"to{x}", settings, data__limit=x) for x in (330, 240))
    labels, rest = frame[settings["data.target"]], frame[240:]
    weights = frame.w if "data.weight" in settings else pd.Series(np.ones(330))
    live, losses = head.live(), []
    np.testing.assert_allclose(live.scores(rest), head.scores(rest), rtol=1e-4, atol=1e-5)
    batched = copy.deepcopy(live)
    for place, row in rest.to_dict("index").items():
        if head.classes:
            losses.append(-weights[place] * np.log(live.predict_proba_one(row)[labels[place]]))
        else:
            losses.append((live.predict_one(row) - labels[place]) ** 2 / 2)
        live.learn_one(row, row[labels.name], float(weights[place]))
        if place == 300:
            live.save("live.safetensors")
            live = rr.Live.load("live.safetensors")
    expected = 330 * whole.summary["mean_loss"] - 240 * head.summary["mean_loss"]
    assert case == "hashed and penalised" or sum(losses) == pytest.approx(expected, rel=1e-3)
    for part in (rest[:3], rest[3:]):
        batched.learn(part, labels[part.index], weights[part.index])
    for each in (live, batched):
        np.testing.assert_allclose(each.scores(rest), whole.scores(rest), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("hashed", [{}, HASHED])
def test_a_bad_row_is_refused_and_does_no_harm(command, frame, hashed):
    live = launched(command, "out", BASE | hashed | {"data.path": "all.csv"}).live()
    row = frame.iloc[1].to_dict()
    live.save("before")
    for wrong, label, cause in [
        ({"flag": 1}, "yes", "lack the columns 'a', 'kind'"),
        (row | {"a": "much"}, "yes", "'a': 'much' is not a number"),
        (row | {"a": np.inf}, "yes", "infinite"),
        (row | {"a": [1, 2]}, "yes", "one value per row"),
        (row, "maybe", "'maybe' is not among no, yes"),
        (row, None, "label is missing"),
    ]:
        with pytest.raises(rr.InputError, match=cause):
            live.learn_one(wrong, label)
    with pytest.raises(rr.InputError, match="at least 0"):
        live.learn_one(row, "yes", -1)
    with pytest.raises(rr.InputError, match="not among"):
        live.learn(frame[:30], ["yes"] * 29 + ["maybe"])
    live.predict_one(row | {"a": 1e6})
    live.save("after")
    assert pathlib.Path("before").stat().st_size
    np.testing.assert_equal(_arrays("before"), _arrays("after"))
    shuffled = {name.upper(): row[name] for name in reversed(row)}
    assert live.predict_proba_one(shuffled) == pytest.approx(live.predict_proba_one(row))


def _arrays(path):
    from safetensors import numpy

    return {name: values.tolist() for name, values in numpy.load_file(path).items()}


def test_threads_lose_no_update(command, frame):
    run = launched(command, "out", BASE | HASHED | {"data.path": "all.csv"})
    shared, alone, row = run.live(), run.live(), frame.iloc[1].to_dict()

    def event(live):
        live.predict_one(row)
        live.learn_one(row, "no")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(event, [shared] * 400))
    list(map(event, [alone] * 400))
    np.testing.assert_array_equal(shared.params, alone.params)


@pytest.mark.parametrize("case", exhaustive_except(CASES, ["own_optimizer"]))
def test_the_first_releases_workdirs_go_live(command, case):
    shutil.copytree(RELEASE / case, "out")
    config, runs = f"{RELEASE}/config.py:{case}", rr.load("out").runs
    if case == "own_optimizer":
        with pytest.raises(rr.InputError, match="code is never stored"):
            [run.live() for run in runs]
    lives = [run.live(config) for run in runs]
    data = rr.load("out").config["config"]["data"]
    stream = rr.streams.generate(
        data["generator"], num_features=data["num_features"], period=data["period"]
    )
    features, labels = stream.take(260).arrays()
    command(f"--config={config}", data__limit=260)
    for live, run in zip(lives, rr.load("out").runs, strict=True):
        live.learn(features[150:], labels[150:])
        np.testing.assert_allclose(
            live.scores(features), run.scores(features), rtol=2e-3, atol=2e-3
        )


def test_probabilities_agree_everywhere_and_the_hinge_has_none(command, frame):
    data = frame[["n", "flag"]], 1 * (frame.y == "yes")
    result = rr.run(rr.ogd(1e-3), rr.Linear("logistic", 2, 2), data, scores=True)
    np.testing.assert_allclose(
        -np.log(result.probabilities[np.arange(330), data[1]]), result.losses, atol=1e-5
    )
    run = launched(command, "out", BASE | {"data.path": "all.csv"})
    found = run.predict_proba(frame)
    assert (np.array(run.classes)[found.argmax(axis=1)] == run.predict(frame)).all()
    np.testing.assert_allclose(found.sum(axis=1), 1)
    hinge = launched(command, "hinge", BASE | {"data.path": "all.csv", "model.loss": "hinge"})
    for call in (
        lambda: hinge.predict_proba(frame),
        lambda: hinge.live().predict_proba_one(frame.iloc[0]),
        lambda: rr.run(rr.ogd(0.1), rr.Linear("hinge", 2, 2), data, scores=True).probabilities,
    ):
        with pytest.raises(rr.InputError, match=r"model\.loss=logistic"):
            call()
