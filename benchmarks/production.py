"""From raw files, by one command each, beside River and Vowpal Wabbit; and one event's cost."""

import functools
import pathlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from absl import app, flags
from scipy import special

import rolling_regret as rr
from experiments import common

_PARTS = flags.DEFINE_list("parts", ["accuracy", "events"], "The tables to print.")
_USERS, _CLICKS, _EVENTS = 15_000, 200_000, 5000
_DELAY = np.timedelta64(24, "h")
_VOWPAL_RATES = (0.05, 0.15, 0.5, 1.5, 5, 15, 50, 150)


class Task(NamedTuple):
    """The command's settings, and the same features for the peers.

    `known[t]` is how many labels have arrived when row t is predicted.
    """

    settings: dict[str, Any]
    rows: list[dict[str, float]]
    labels: np.ndarray
    known: np.ndarray

    @property
    def classifies(self) -> bool:
        return self.labels.dtype == bool

    def score(self, predict: Callable[[int], float], learn: Callable[[int], object]) -> float:
        """A peer's progressive log loss or RMSE."""
        predictions, learnt = np.zeros(len(self.labels)), 0
        for row, known in enumerate(self.known.tolist()):
            for arrived in range(learnt, known):
                learn(arrived)
            predictions[row], learnt = predict(row), known
        if not self.classifies:
            return float(np.sqrt(np.mean((predictions - self.labels) ** 2)))
        return float(
            -np.log(np.where(self.labels, predictions, 1 - predictions).clip(1e-15)).mean()
        )


def clicks(count: int = _CLICKS, seed: int = 0) -> pd.DataFrame:
    """Users, adverts and sites of very different popularity, each with an effect. 4% are clicks."""
    rng, columns, effects = np.random.default_rng(seed), {}, np.zeros(count)
    for name, size, spread in (("user", _USERS, 0.9), ("advert", 500, 0.6), ("site", 50, 0.4)):
        popularity = 1 / (np.arange(size) + size / 100)
        chosen = rng.choice(size, count, p=popularity / popularity.sum())
        columns[name] = np.strings.add(name[0], chosen.astype(str))
        effects += rng.normal(0, spread, size)[chosen]
    odds = effects + rng.logistic(size=count)
    return pd.DataFrame(columns | {"click": 1 * (odds > np.quantile(odds, 0.96))})


def _sms(folder: pathlib.Path) -> Task:
    path = common.real_path("bike").with_name("sms_spam.tsv")
    lines = [line.split("\t", 1) for line in path.read_text("utf-8").splitlines()]
    rows = [dict.fromkeys(re.findall(r"[^\W_]+|\S", text.lower()), 1.0) for _, text in lines]
    settings = {"data.path": path, "data.target": 0, "data.text": 1, "model.loss": "logistic"}
    return Task(settings, rows, np.array([x == "spam" for x, _ in lines]), np.arange(len(rows)))


def _clicks(folder: pathlib.Path) -> Task:
    frame = clicks()
    frame.to_csv(path := folder / "clicks.csv", index=False)
    rows = [dict.fromkeys(row, 1.0) for row in frame.iloc[:, :3].to_numpy().tolist()]
    settings = {"data.path": path, "data.hashed": "user,advert,site", "model.loss": "logistic"}
    return Task(settings, rows, frame["click"].to_numpy(bool), np.arange(len(rows)))


def _bike(folder: pathlib.Path) -> Task:
    hours = pd.read_csv(path := common.real_path("bike"))
    times = (pd.to_datetime(hours["dteday"]) + pd.to_timedelta(hours["hr"], "h")).to_numpy()
    numbers = hours.drop(columns=["instant", "dteday", "hr", "casual", "registered", "cnt"])
    for days in (1, 7):
        places = np.searchsorted(times, times - days * _DELAY, side="right") - 1
        numbers[f"lag{days}"] = np.append(hours["cnt"], 0)[places]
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
    return Task(
        settings,
        rows,
        hours["cnt"].to_numpy(float),
        np.searchsorted(times, times - _DELAY, "right"),
    )


def _ours(task: Task, workdir: pathlib.Path, **more: str) -> float:
    """The best run's, as the peers get their best setting."""
    settings = task.settings | {"regret.enabled": False} | more
    common.measured_process(common.command(workdir, *common.config_flags(settings)))
    loss = min(run.summary["mean_loss"] or np.inf for run in rr.load(workdir).runs)
    return loss if task.classifies else float(np.sqrt(2 * loss))


def _river(task: Task, rule: str, rate: float) -> float:
    from river import linear_model, optim

    optimizer, rows, labels = getattr(optim, rule)(rate), task.rows, task.labels.tolist()
    kind = linear_model.LogisticRegression if task.classifies else linear_model.LinearRegression
    model: Any = kind(optimizer)

    def predict(t: int) -> float:
        return (
            model.predict_proba_one(rows[t])[True]
            if task.classifies
            else model.predict_one(rows[t])
        )

    with np.errstate(all="ignore"):
        return task.score(predict, lambda t: model.learn_one(rows[t], labels[t]))


def _vowpal(task: Task, options: str) -> float:
    import vowpalwabbit

    loss = "--loss_function logistic" if task.classifies else ""
    model, names = vowpalwabbit.Workspace(f"--quiet -b 22 {loss} {options}"), dict[str, int]()
    lines = [
        " ".join(f"f{names.setdefault(x, len(names))}:{row[x]}" for x in row) for row in task.rows
    ]
    labels = 2 * task.labels - 1 if task.classifies else task.labels
    link = special.expit if task.classifies else float
    return task.score(
        lambda t: link(model.predict(f"| {lines[t]}")),
        lambda t: model.learn(f"{labels[t]} | {lines[t]}"),
    )


def _best(scores: Mapping[str, float]) -> str:
    name = min(scores, key=lambda name: np.nan_to_num(scores[name], nan=np.inf))
    return f"{scores[name]:.4g} ({name})"


def _accuracy_rows(folder: pathlib.Path) -> Iterator[Sequence[str]]:
    for name, make in {"SMS spam": _sms, "bike demand": _bike, "clicks": _clicks}.items():
        task = make(folder)
        ours = _ours(task, folder / f"{name} auto", learners="auto"), _ours(task, folder / name)
        rules = [(x, y) for x in ("SGD", "AdaGrad") for y in (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)]
        river = {f"{rule} {rate}": _river(task, rule, rate) for rule, rate in rules}
        vowpal = {x: _vowpal(task, x) for x in ("--coin", *(f"-l {y}" for y in _VOWPAL_RATES))}
        measure = "log loss" if task.classifies else "RMSE"
        yield name, measure, *(f"{x:.4g}" for x in ours), _best(river), _best(vowpal)


def _event_rows(folder: pathlib.Path) -> Iterator[Sequence[str]]:
    from river import linear_model, optim, preprocessing

    values = np.random.default_rng(0).normal(size=(_EVENTS, 65))
    dense = pd.DataFrame(values).add_prefix("x").assign(y=1 * (values.sum(axis=1) > 0))
    hashed = {"data.hashed": "user,advert,site", "data.hash_bits": 20}
    many = pd.concat(
        [clicks(_EVENTS, x).iloc[:, :3].add_suffix(f"{x}") + f".{x}" for x in range(10)], axis=1
    )
    cases = {
        "65 dense": (dense, {}),
        "2^20 hashed, 3 per row": (clicks(_EVENTS), hashed),
        "2^20 hashed, 30 per row": (
            many.assign(y=dense["y"]),
            hashed | {"data.hashed": list(many)},
        ),
    }
    for name, (frame, more) in cases.items():
        rows, labels = frame.iloc[:, :-1].to_dict("records"), frame.iloc[:, -1].tolist()
        config = {"data.path": frame, "model.loss": "logistic", "regret.enabled": False} | more
        config |= {"learners": "ogd,convg_adam,auto", "step_sizes": 0.1}
        models: dict[str, Any] = {
            x.learner: x.live() for x in rr.run_config(config, folder / name).runs
        }
        river: Any = linear_model.LogisticRegression(optim.SGD(0.1))
        first = preprocessing.FeatureHasher(2**20, 0) if more else preprocessing.MaxAbsScaler()
        # Alone, River's model needs no table, and takes each identifier as a feature's name.
        bare = [dict.fromkeys(row.values(), 1.0) for row in rows] if more else rows
        players = {"River": (river, bare), "pipeline": (first | river.clone(), rows)}
        players |= {learner: (model, rows) for learner, model in models.items()}
        plays = {x: functools.partial(_play, *pair, labels) for x, pair in players.items()}
        times = common.race(dict(plays), rounds=7)
        yield name, *(f"{1e6 * seconds / _EVENTS:.0f} µs" for seconds in times.values())


def _play(model: Any, rows: Sequence[Any], labels: Sequence[int]) -> None:
    for row, label in zip(rows, labels, strict=True):
        model.predict_one(row)
        model.learn_one(row, label)


def main(_: Sequence[str]) -> None:
    common.print_machine("river", "vowpalwabbit")
    tables = {
        "accuracy": (
            ("task", "measure", "auto", "default sweep", "River", "Vowpal Wabbit"),
            _accuracy_rows,
        ),
        "events": (("features", "River", "its pipeline", "ogd", "convg_adam", "auto"), _event_rows),
    }
    if unknown := set(_PARTS.value) - set(tables):
        sys.exit(f"There is no part {unknown.pop()!r}. Choose from {list(tables)}.")
    with common.scratch() as folder:
        for part in _PARTS.value:
            common.print_table(tables[part][0], tables[part][1](folder))


if __name__ == "__main__":
    app.run(main)
