"""Accuracy from raw files, by one command each, and the cost of one event.

Both are compared with River, and the accuracy with Vowpal Wabbit too.
"""

import functools
import itertools
import pathlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from absl import app
from scipy import special

import rolling_regret as rr
from experiments import common

_USERS = 15_000
_CLICKS = 200_000
_EVENTS = 2000
_ROUNDS = 5
_DAY = np.timedelta64(24, "h")
_RIVER_RATES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
_VOWPAL_RATES = (0.05, 0.15, 0.5, 1.5, 5, 15, 50, 150)


class _Task(NamedTuple):
    """The command's settings, and the same features for the peers.

    `known[t]` is how many labels have arrived when row t is predicted.
    """

    settings: Mapping[str, object]
    rows: list[dict[str, float]]
    labels: np.ndarray
    known: np.ndarray

    @property
    def classifies(self) -> bool:
        """Whether the labels are two classes, rather than numbers."""
        return self.labels.dtype == bool

    def score(self, predict: Callable[[int], float], learn: Callable[[int], object]) -> float:
        """Returns a peer's progressive log loss or RMSE. Both functions take a row's index."""
        predictions = np.zeros(len(self.labels))
        learnt = 0
        for row, known in enumerate(self.known.tolist()):
            for arrived in range(learnt, known):
                learn(arrived)
            learnt = known
            predictions[row] = predict(row)
        if not self.classifies:
            return float(np.sqrt(np.mean((predictions - self.labels) ** 2)))
        of_true_class = np.where(self.labels, predictions, 1 - predictions)
        return float(-np.log(of_true_class.clip(1e-15)).mean())


def _generate_clicks(count: int = _CLICKS, seed: int = 0) -> pd.DataFrame:
    """Draws users, adverts and sites of very different popularity, each with an effect.

    4% of the rows are clicks.
    """
    rng = np.random.default_rng(seed)
    columns = {}
    effects = np.zeros(count)
    for name, size, spread in (("user", _USERS, 0.9), ("advert", 500, 0.6), ("site", 50, 0.4)):
        popularity = 1 / (np.arange(size) + size / 100)
        chosen = rng.choice(size, count, p=popularity / popularity.sum())
        columns[name] = np.strings.add(name[0], chosen.astype(str))
        effects += rng.normal(0, spread, size)[chosen]
    odds = effects + rng.logistic(size=count)
    return pd.DataFrame(columns | {"click": (odds > np.quantile(odds, 0.96)).astype(int)})


def _spam_task() -> _Task:
    path = common.data_file("sms_spam.tsv")
    lines = [line.split("\t", 1) for line in path.read_text("utf-8").splitlines()]
    rows = [dict.fromkeys(re.findall(r"[^\W_]+|\S", text.lower()), 1.0) for _, text in lines]
    labels = np.array([kind == "spam" for kind, _ in lines])
    settings = {"data.path": path, "data.target": 0, "data.text": 1, "model.loss": "logistic"}
    return _Task(settings, rows, labels, np.arange(len(rows)))


def _click_task(path: pathlib.Path) -> _Task:
    frame = _generate_clicks()
    frame.to_csv(path, index=False)
    rows = [dict.fromkeys(row, 1.0) for row in frame.drop(columns="click").to_numpy().tolist()]
    settings = {"data.path": path, "data.hashed": "user,advert,site", "model.loss": "logistic"}
    return _Task(settings, rows, frame["click"].to_numpy(bool), np.arange(len(rows)))


def _bike_task() -> _Task:
    path = common.real_path("bike")
    hours = pd.read_csv(path)
    times = (pd.to_datetime(hours["dteday"]) + pd.to_timedelta(hours["hr"], "h")).to_numpy()
    numbers = hours.drop(columns=["instant", "dteday", "hr", "casual", "registered", "cnt"])
    for days in (1, 7):
        earlier = np.searchsorted(times, times - days * _DAY, side="right") - 1
        numbers[f"lag{days}"] = np.append(hours["cnt"], 0)[earlier]  # Row -1 is the added zero.
    numbers /= numbers.cummax().clip(lower=1e-9)  # As the command scales them.
    rows = [
        row | {f"hour{hour}": 1.0, f"working{hour}": row["workingday"]}
        for row, hour in zip(numbers.to_dict("records"), hours["hr"], strict=True)
    ]
    settings = {
        "data.path": path,
        "data.time": "dteday,hr",
        "data.ignore": "instant,hr,casual,registered",
        "data.calendar": "hour",
        "data.cross": "hour*workingday",
        "data.lags": "24h,7d",
        "data.label_delay": "24h",
    }
    known = np.searchsorted(times, times - _DAY, side="right")
    return _Task(settings, rows, hours["cnt"].to_numpy(float), known)


def _score_ours(task: _Task, workdir: pathlib.Path, **keys: str) -> float:
    """Returns the best run's score, as the peers get their best setting."""
    common.measure_command(workdir, {**task.settings, "regret.enabled": False, **keys})
    loss = min(run.summary["mean_loss"] or np.inf for run in rr.load(workdir).runs)
    if task.classifies:
        return loss
    return float(np.sqrt(2 * loss))


def _score_river(task: _Task, rule: str, rate: float) -> float:
    from river import linear_model, optim

    kind = linear_model.LogisticRegression if task.classifies else linear_model.LinearRegression
    model: Any = kind(getattr(optim, rule)(rate))
    labels = task.labels.tolist()

    def predict(t: int) -> float:
        if task.classifies:
            return model.predict_proba_one(task.rows[t])[True]
        return model.predict_one(task.rows[t])

    with np.errstate(all="ignore"):
        return task.score(predict, lambda t: model.learn_one(task.rows[t], labels[t]))


def _score_vowpal(task: _Task, options: str) -> float:
    import vowpalwabbit

    labels = task.labels
    if task.classifies:
        options = f"--loss_function logistic {options}"
        labels = 2 * labels - 1
    model = vowpalwabbit.Workspace(f"--quiet -b 22 {options}")
    # Features are numbered, as their names can hold signs that its format reserves.
    numbers: dict[str, int] = {}
    lines = [
        " ".join(f"f{numbers.setdefault(name, len(numbers))}:{x}" for name, x in row.items())
        for row in task.rows
    ]
    link = special.expit if task.classifies else float
    return task.score(
        lambda t: link(model.predict(f"| {lines[t]}")),
        lambda t: model.learn(f"{labels[t]} | {lines[t]}"),
    )


def _describe_best(scores: Mapping[str, float]) -> str:
    name = min(scores, key=lambda name: np.nan_to_num(scores[name], nan=np.inf))
    return f"{scores[name]:.4g} ({name})"


def _accuracy_row(name: str, task: _Task, folder: pathlib.Path) -> common.Row:
    auto = _score_ours(task, folder / f"{name} auto", learners="auto")
    default = _score_ours(task, folder / name)
    river_grid = itertools.product(("SGD", "AdaGrad"), _RIVER_RATES)
    river = {f"{rule} {rate}": _score_river(task, rule, rate) for rule, rate in river_grid}
    vowpal_grid = ("--coin", *(f"-l {rate}" for rate in _VOWPAL_RATES))
    vowpal = {options: _score_vowpal(task, options) for options in vowpal_grid}
    measure = "log loss" if task.classifies else "RMSE"
    return name, measure, f"{auto:.4g}", f"{default:.4g}", *map(_describe_best, (river, vowpal))


def _accuracy_rows() -> Iterator[common.Row]:
    with common.scratch() as folder:
        yield _accuracy_row("SMS spam", _spam_task(), folder)
        yield _accuracy_row("bike demand", _bike_task(), folder)
        yield _accuracy_row("clicks", _click_task(folder / "clicks.csv"), folder)


def _play(model: Any, rows: Sequence[Mapping[str, object]], labels: Sequence[int]) -> None:
    for row, label in zip(rows, labels, strict=True):
        model.predict_one(row)
        model.learn_one(row, label)


def _time_events(frame: pd.DataFrame, hashed: bool) -> list[str]:
    """Times one prediction and one update: by River, by its pipeline, and by three of ours."""
    from river import linear_model, optim, preprocessing

    features = frame.iloc[:, :-1]
    rows = features.to_dict("records")
    labels = frame.iloc[:, -1].tolist()
    config = {
        "data.path": frame,
        "model.loss": "logistic",
        "regret.enabled": False,
        "learners": "ogd,convg_adam,auto",
        "step_sizes": 0.1,
    }
    river = linear_model.LogisticRegression(optim.SGD(0.1))
    if hashed:
        config |= {"data.hashed": list(features), "data.hash_bits": 20}
        pipeline = preprocessing.FeatureHasher(2**20, 0) | river.clone()
        # Alone, River's model needs no table, and takes each identifier as a feature's name.
        river_rows = [dict.fromkeys(row.values(), 1.0) for row in rows]
    else:
        pipeline = preprocessing.MaxAbsScaler() | river.clone()
        river_rows = rows
    plays = {
        "River": functools.partial(_play, river, river_rows, labels),
        "pipeline": functools.partial(_play, pipeline, rows, labels),
    }
    with common.scratch() as folder:
        for run in rr.run_config(config, folder / "out").runs:
            plays[run.learner] = functools.partial(_play, run.live(), rows, labels)
        times = common.race(plays, _ROUNDS)
    return [f"{1e6 * seconds / _EVENTS:.0f} µs" for seconds in times.values()]


def _event_rows() -> Iterator[common.Row]:
    values = np.random.default_rng(0).normal(size=(_EVENTS, 65))
    labels = (values.sum(axis=1) > 0).astype(int)
    dense = pd.DataFrame(values).add_prefix("x").assign(y=labels)
    identifiers = [
        _generate_clicks(_EVENTS, seed).drop(columns="click").add_suffix(str(seed)) + f".{seed}"
        for seed in range(10)
    ]
    wide = pd.concat(identifiers, axis=1).assign(y=labels)
    yield "65 dense", *_time_events(dense, hashed=False)
    yield "2^20 hashed, 3 per row", *_time_events(_generate_clicks(_EVENTS), hashed=True)
    yield "2^20 hashed, 30 per row", *_time_events(wide, hashed=True)


def _series_event_rows() -> Iterator[common.Row]:
    """Times an event of 50 daily series, with default lags and intervals, beside a plain one."""
    rng = np.random.default_rng(0)
    shops = 50
    days = np.repeat(pd.date_range("2020", periods=(_ROUNDS + 4) * _EVENTS // shops), shops)
    frame = pd.DataFrame({"day": days, "shop": np.resize(np.arange(shops), len(days)).astype(str)})
    frame["price"] = rng.random(len(frame))
    frame["y"] = rng.gamma(20, size=len(frame))
    config = {"learners": "ogd", "step_sizes": 0.01, "regret.enabled": False}
    panel = {"data.time": "day", "data.series": "shop", "coverage": 0.9}
    past = frame[: 4 * _EVENTS]

    def prepare(live: rr.Live, predict: str, by_id: bool) -> Callable[[], None]:
        rows = iter(frame[len(past) :].to_dict("records"))

        def play() -> None:
            for row in itertools.islice(rows, _EVENTS):
                getattr(live, predict)(row, 0 if by_id else None)
                if by_id:
                    live.label(0, row["y"])
                else:
                    live.learn_one(row, row["y"])

        return play

    with common.scratch() as folder:
        run = common.run_without_report(config | panel | {"data.path": past}, folder / "panel").best
        # The plain model has as many weights: a shop's and a weekday's indicators, and the lags.
        _, width = run.params.shape
        numbers = pd.DataFrame(rng.normal(size=(_EVENTS, width - 1))).add_prefix("x")
        plain = config | {"data.path": numbers.assign(y=rng.normal(size=_EVENTS))}
        plain_live = common.run_without_report(plain, folder / "plain").best.live()
        labels = past.y[:_EVENTS].tolist()
        plays: dict[str, Callable[[], object]] = {
            "plain": functools.partial(_play, plain_live, numbers.to_dict("records"), labels),
            "series, lags and an interval": prepare(run.live(), "predict_interval_one", False),
            "the same, by id": prepare(run.live(), "predict_interval_one", by_id=True),
        }
        times = common.race(plays, _ROUNDS)
    for name, seconds in times.items():
        yield name, f"{1e6 * seconds / _EVENTS:.0f}", f"{seconds / times['plain']:.1f}"


_TABLES = {
    "accuracy": common.PrintedTable(
        ("task", "measure", "auto", "default sweep", "River", "Vowpal Wabbit"), _accuracy_rows
    ),
    "events": common.PrintedTable(
        ("features", "River", "its pipeline", "ogd", "convg_adam", "auto"), _event_rows
    ),
    "series": common.PrintedTable(("event", "µs", "over a plain one"), _series_event_rows),
}
_PARTS = common.define_choices("parts", _TABLES, "The tables to print.")


def main(_: Sequence[str]) -> None:
    """Prints the tables that `--parts` names."""
    common.print_machine("river", "vowpalwabbit")
    common.print_tables(_TABLES, _PARTS.value)


if __name__ == "__main__":
    app.run(main)
