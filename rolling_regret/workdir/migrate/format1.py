"""Reads what was stored in any format, as the current one. No other file knows an earlier format.

Format 1 was written by releases 0.1 and 0.2. Nothing is rewritten until a run goes on.
"""

import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rolling_regret._core import chunks, codec, errors, serialise
from rolling_regret._core.codec import Json
from rolling_regret._core.serialise import Arrays
from rolling_regret.config import keys
from rolling_regret.data import checksums
from rolling_regret.data.readers import inputs
from rolling_regret.data.schema import MISSING_WORDS, WIDEST_ALWAYS_DENSE
from rolling_regret.data.source import Source
from rolling_regret.metrics import base
from rolling_regret.pipeline import robust, scale
from rolling_regret.workdir import files, records
from rolling_regret.workdir.migrate import format2_schema

_SCORING_KEYS = ("window", "burn_in", "stride", "regret.")
_FIRST_DEFAULTS = {
    "learners": ["ogd", "convg_adam"],
    "data.scale": "maxabs",
    "data.clip_labels": False,
}
_TRAINING_NAMES = {
    "totals": "divergence/totals",
    "diverged_at": "divergence/diverged_at",
    "waiting": "waiting/features",
    "labels": "waiting/labels",
    "waiting_weights": "waiting/weights",
}


def summary(path: pathlib.Path) -> Json:
    content = files.read_json(path)
    with files.reading(path):
        return content | {"runs": list(map(_outcome, content["runs"]))}


def defaults(workdir: pathlib.Path) -> keys.Settings:
    """Those that a workdir began with, where they are not today's."""
    try:
        content = json.loads((workdir / files.CONFIG).read_bytes())
        if content["format"] > 1:
            return content.get("defaults", {})
        saved = (files.read_arrays(x)[0] for x in (workdir / files.CHECKPOINT).glob("group-*"))
        classifies = any(each["data"]["classes"] for each in saved)
        return _FIRST_DEFAULTS | _first_loss(content["runs"][0], classifies)
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
    ):  # The store says what is wrong, if anything.
        return {}


def identity(stored: list[Json], planned: list[Json], defaults: keys.Settings) -> list[Json]:
    """Format 1 left some defaults unsaid; and release 0.1 also what `learners()` imports."""
    unsaid = {key: defaults[key] for key in defaults.keys() & {"model.loss", "data.clip_labels"}}
    now = next(({"imports": run["imports"]} for run in planned if "imports" in run), {})
    return [unsaid | (now | run if "learners()" in run else run) for run in stored]


def _first_loss(settings: Json, classifies: bool) -> keys.Settings:
    return {"model.loss": "hinge"} if classifies and not settings.get("data.logged") else {}


def model(path: pathlib.Path, run: int) -> tuple[Json, Arrays]:
    """A file in a workdir's `models`. Format 1 left its settings to the workdir's other files."""
    content, arrays = files.read_arrays(path)
    if content["format"] > 1:
        return content, arrays
    workdir = path.parent.parent
    found = summary(workdir / files.SUMMARY)
    settings = files.read_json(workdir / files.CONFIG)["runs"][run]
    data = found["groups"][group := found["runs"][run]["group"]] or {}
    schema = _schema(content["columns"], content["classes"], settings, data)
    if "weights/w2" in arrays and (saved := files.checkpoint_path(workdir, group)).exists():
        # The networks' unit is the factor, a power of two, between stored and exported weights.
        metadata, state = checkpoint(saved)
        metadata["learners"] = {int(x): y for x, y in metadata["learners"].items()}
        own = state[f"learners/{metadata['learners'][run]}/params/w2"]
        with np.errstate(all="ignore"):
            unit = np.exp2(
                np.round(np.log2(np.abs(arrays["weights/w2"]).sum() / np.abs(own).sum()))
            )
        schema["label_size"] = (
            metadata["schema"].get("label_size", 1.0) if metadata["schema"] else float(unit)
        )
    custom = [hook for hook in ("learners", "losses", "models") if f"{hook}()" in settings]
    pipeline = _pipeline(schema, settings, settings["learners"], settings["step_sizes"], custom)
    weights = _moved(arrays, {"weights": "weights"})
    return content | {"pipeline": pipeline}, weights | _features(arrays, settings, 0)


def live(path: pathlib.Path) -> tuple[Json, Arrays]:
    """What `Live.save` wrote."""
    content, arrays = files.read_arrays(path)
    if content["format"] > 1 or "live" not in content:
        return content, arrays
    old, settings = content["live"], content["live"]["settings"]
    schema = _schema(old["columns"], old["classes"], settings, old)
    schema["label_size"] = old.get("label_size", 1.0)
    custom = ["learners", "losses"] if old.get("own_code") else []
    state = _moved(arrays, {"learner": "learner", "waiting": "waiting"})
    state |= _features(arrays, settings, arrays["position"], block="block")
    pipeline = _pipeline(schema, settings, old["learner"], old["step_size"], custom)
    return {"live": pipeline}, state | {"unknown": np.array(0)}


def checkpoint(path: pathlib.Path) -> tuple[Json, Arrays]:
    """Its learners and its features are ready at once. To resume from it, call `completed`."""
    content, arrays = files.read_arrays(path)
    if content["format"] == 1:
        with files.reading(path):
            content, arrays = _checkpoint(content, arrays)
    return content, arrays


def completed(
    saved: records.Checkpoint, source: Source, scopes: Sequence[base.Scope]
) -> records.Checkpoint:
    """With what only the data and the runs' models can tell: the checksum, and the metrics' states.

    It raises a `ChangedError` if the data is not what was learnt.
    """
    metadata, arrays = saved
    if (old := metadata.unmigrated) is None:
        return saved
    marks = metadata.checksums or _checksums(old, metadata, arrays, source, scopes[0].config)
    logged = sorted(run.index for scope in scopes for run in scope.runs if run.logged)
    for number, scope in enumerate(scopes):
        states = _metrics(
            arrays, serialise.under(f"board{number}", arrays), scope, metadata, logged
        )
        arrays = arrays | {f"metrics/{number}/{name}": values for name, values in states.items()}
    return records.Checkpoint(
        dataclasses.replace(metadata, checksums=marks, unmigrated=None), arrays
    )


def _outcome(run: Json) -> Json:
    """Release 0.1 told of these properties only in the loss's name."""
    loss = run.get("loss", "")
    return {"predicts": not loss.startswith("linear"), "penalised": " with l2 = " in loss} | run


def _pipeline(
    schema: Json, settings: Json, learner: str, step: float | None, custom: list[str]
) -> Json:
    own = (x for x in settings if x in keys.KEYS or x.startswith("user."))
    settings = {key: settings[key] for key in own if key not in ("learners", "step_sizes")}
    settings |= {} if settings.get("model.loss") else _first_loss(settings, schema["classes"])
    return {
        "schema": schema,
        "settings": settings,
        "learner": learner,
        "step_size": step,
        "custom": custom,
    }


def _schema(columns: Json, classes: list[str] | None, settings: Json, data: Json) -> Json:
    schema = columns | (columns.get("derived") or {}) | {"classes": classes}
    schema |= {name: data[name] for name in ("outputs", "spacing", "target") if name in data}
    given = [word.strip().lower() for word in settings.get("data.missing", ())]
    known = {word.lower() for words in columns["categories"].values() for word in words}
    guessed = () if data.get("format") in ("parquet", "arff") else MISSING_WORDS
    schema["missing_words"] = [x for x in (["", *given] if given else guessed) if x not in known]
    schema["lags"] = settings.get("data.lags", [])
    width = codec.from_json(records.Schema, format2_schema.upgrade(schema)).num_features
    return schema | {"dense": width <= WIDEST_ALWAYS_DENSE}


def _features(
    arrays: Arrays, settings: Json, position: Any, block: str = "scaling_block"
) -> Arrays:
    statistics = arrays["scaling"]
    if settings.get("data.scale") == "robust":
        statistics = robust.statistics_of(statistics)
    state = {"features/history/disordered": np.array(0), "features/scaler/statistics": statistics}
    state["features/scaler/counts"] = np.array([arrays.get("missing", 0), position])
    return (
        state
        | _moved(arrays, {block: "features/scaler/block"})
        | _history(arrays, "features/history")
    )


def _history(arrays: Arrays, folder: str) -> Arrays:
    """Format 1 had one series, whose only mark was its time."""
    moved = _moved(arrays, {"history": folder})
    if (labels := moved.get(f"{folder}/labels")) is not None:
        clock = moved.pop(f"{folder}/clock", zeros := np.zeros(len(labels)))
        moved[f"{folder}/marks"] = np.column_stack(
            [clock, clock, clock, np.arange(len(labels)), zeros]
        )
    return moved


def _moved(arrays: Arrays, folders: dict[str, str]) -> Arrays:
    """Those in these folders, or of these names, under the new ones."""
    return {
        new + name.removeprefix(old): values
        for old, new in folders.items()
        for name, values in arrays.items()
        if name == old or name.startswith((f"{old}/", f"{old}."))
    }


def _checkpoint(old: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    runs = {int(index): _outcome(run) for index, run in old["runs"].items()}
    settings, aside = old["identity"][min(runs)], old.get("asides") or {}
    schema, origin = None, old.get("origin") or old["pipe"]
    if origin:
        schema = _schema(origin["columns"], origin["classes"], settings, old["data"])
        schema |= {"logged": aside.get("names", []), "logged_models": aside.get("logged", [])}
        schema |= {
            name: origin[name]
            for name in ("label_size", "weighted", "first_index", "notes")
            if name in origin
        }
        schema["dense"] = origin.get(
            "dense", schema["dense"] or not old["pipe"] or old["data"]["format"] == "csv"
        )
    batches, checksum = None, {old["samples"]: old["checksum"]}
    if old["pipe"]:  # One that lists no batches still has the checksum of all its rows.
        batches = old.get("batches", [checksum] * (0 < old["samples"] <= 10_000))
    has_checksum = old["pipe"] or (origin or {}).get("has_checksum")
    learners = _learner_numbers(old["identity"], runs)
    content = old | {"runs": runs, "schema": schema, "learners": learners, "batches": batches}
    content |= {"checksums": checksum if has_checksum else {}, "unmigrated": old}

    names = {f"training/{x}": f"training/{y}" for x, y in _TRAINING_NAMES.items()}
    names |= {f"training/{number}": f"learners/{number}" for number in learners.values()}
    arrays = arrays | _moved(
        arrays,
        names
        | {
            "watched/largest_label": "diagnostics/largest_label",
            "watched/leaps": "diagnostics/leaps",
        },
    )
    arrays |= _features(arrays, settings, old["samples"])
    return content, {
        x: arrays[x] for x in arrays if x != "training/waiting" and "/waiting." not in x
    }


def _learner_numbers(identities: list[Json], runs: dict[int, Json]) -> dict[int, int]:
    """Runs that differed only in how they were scored shared a learner. Logged models came last."""

    def key(index: int) -> str | int:
        settings = identities[index]
        unread = () if "config()" in settings else _SCORING_KEYS
        learning = sorted(x for x in settings.items() if not x[0].startswith(unread))
        return (
            index
            if runs[index].get("logged")
            else repr((settings["step_sizes"] or settings.get("window"), learning))
        )

    distinct = sorted(dict.fromkeys(map(key, sorted(runs))), key=lambda x: isinstance(x, int))
    return {index: distinct.index(key(index)) for index in runs}


def _checksums(
    old: Json,
    metadata: records.CheckpointMetadata,
    arrays: Arrays,
    source: Source,
    config: keys.Config,
) -> checksums.Marks:
    """Format 1 knew most data by its bytes. If those are the same, today's rows are taken."""
    digest = old["content"].partition("/")[0]
    if source.first_row:
        if (
            hashlib.sha256(
                b"".join(chunks.dense(x).tobytes() for x in source.first_row.chunk)
            ).hexdigest()
            != digest
        ):
            raise checksums.ChangedError(-1)
        return checksums.marks_at([1], source.first_row)
    if not config.data.path:
        return {}
    from rolling_regret.data import formats

    found = formats.data_files(inputs.find(config.data.path))
    companions = (x for file in found for x in formats.BY_NAME[source.format].companions(file.path))
    found += (
        inputs.find(config.data.labels) if config.data.labels else map(inputs.Input, companions)
    )
    extents = (old.get("origin") or {}).get("extents", [])
    for file, extent in zip(found, extents, strict=False):
        file.size = extent["size"]
    read = (x.digest() for x in found[: len(extents) or None] if not x.is_frame)
    if not found[0].is_frame and hashlib.sha256(b"".join(read)).hexdigest() != digest:
        raise checksums.ChangedError(-1)
    seen = checksums.Seen({})
    scaler = scale.Scaler(config.data.scale or "none", source.schema.num_features, False)
    labels = 0.0
    is_first_release = old.get("reading", 1) == 1
    for chunk in source.take(metadata.samples) if metadata.samples else ():
        seen = seen.including(chunk)
        if is_first_release:
            scaler, labels = (
                scaler.update(chunk.features)[0],
                labels + float(chunk.labels.sum(dtype=float)),
            )
    if is_first_release and not _reads_alike(old, arrays, source, scaler, labels):
        raise errors.InputError(
            f"Release 0.1 began this workdir, and read other rows from {source.name} than "
            "are read now, so it cannot go on. Nothing was changed: its results and models still "
            "open. Use another --workdir."
        )
    return seen.marks


def _reads_alike(
    old: Json, arrays: Arrays, source: Source, scaler: scale.Scaler, labels: float
) -> bool:
    """By all that release 0.1 kept of its rows: their layout and scaling, and the labels' sum."""
    schema, counts = source.schema, arrays["baselines/counts"]
    names, order = (x if x is None else list(x) for x in (schema.names, schema.order))
    layout = (schema.width, names, schema.categories, order), schema.classes
    total = counts @ np.arange(len(counts)) if schema.classes else arrays["baselines/total"].sum()
    return (
        old["content"].endswith(hashlib.sha256(repr(layout).encode()).hexdigest())
        and not schema.weighted
        and (scaler.position, scaler.missing) == (old["samples"], arrays["missing"])
        and np.allclose(scaler.statistics, arrays["scaling"], rtol=1e-9, atol=0)
        and bool(np.isclose(labels, total, rtol=1e-9))
    )


def _metrics(
    arrays: Arrays,
    board: Arrays,
    scope: base.Scope,
    metadata: records.CheckpointMetadata,
    logged: list[int],
) -> Arrays:
    """A scoreboard's series were the losses, the errors, the baselines', the custom metrics, those
    negated, and last any weights."""
    runs, window, own = len(scope.runs), scope.window, len(scope.aux)
    baselines = 2 * runs + np.arange(2 + bool(scope.period))[:, None]
    custom = baselines.max() + 1 + np.arange(runs * own).reshape(runs, own).T
    held = board.get("held.series", np.zeros((0, len(board["total"]))))
    spans = board.get("spans", np.full((len(board["total"]), 2), np.nan))
    weighted, first = scope.schema.weighted, board["place"][0]
    shared: dict[str, Any] = {
        "buffer/place": board["place"],
        "weight": np.float64(board["total"][-1] if weighted else first),
    }
    shared |= {"buffer/held.weights": held[:, -1]} if weighted else {}
    shared |= _moved(board, {"held.times": "buffer/held.times"})

    def windowed(
        name: str, rows: np.ndarray, size: int, negated: np.ndarray | None = None
    ) -> Arrays:
        both = np.array([rows, rows if negated is None else negated])
        extreme = board["worst"][both] / size
        extreme[1] *= 1 if negated is None else -1
        extreme[1][board["start"][both[1]] < 0] = np.inf
        state = {
            "total": board["total"][rows],
            "extreme": extreme,
            "buffer/held.values": held[:, rows],
        }
        state |= {"start": board["start"][both], "span": spans[both]}
        return {f"{name}/{part}": values for part, values in (shared | state).items()}

    states = windowed("loss", np.arange(runs)[None], 1) | windowed(
        "error", runs + np.arange(runs)[None], window
    )
    states |= windowed("baselines", baselines, window) | windowed(
        "custom", custom, window, custom + runs * own
    )
    states["baselines/carry/1/disordered"] = np.array(0)
    states |= _moved(arrays, {"baselines": "baselines/carry/0", "extremes": "bound"})
    states |= _history(arrays, "baselines/carry/1")
    if scope.regret:
        states |= _moved(
            board, {"regret": "regret/tracker", "held.times": "regret/times/held.times"}
        )
        states["regret/times/place"] = board["place"] * ("held.times" in board)
        rows = len(board["regret/lower"]) or runs
        states["regret/span"] = board.get("regret_spans", np.full((rows, 2), np.nan))
    if "ranks" in arrays:
        states["auc"] = arrays["ranks"][[metadata.learners[run.index] for run in scope.runs]]
    for place, run in enumerate(x for x in scope.runs if x.logged):
        audit = f"audits/{logged.index(run.index)}"
        states |= _moved(
            arrays, {f"{audit}/audit": f"audit/{place}/0", f"{audit}/totals": f"audit/{place}/1"}
        )
    return states
