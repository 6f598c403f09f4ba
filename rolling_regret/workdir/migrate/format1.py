"""Upgrades what format 1 stored to format 2. Releases 0.1 and 0.2 wrote it."""

import pathlib

import numpy as np

from rolling_regret._core import codec
from rolling_regret._core.codec import Json
from rolling_regret._core.serialise import Arrays
from rolling_regret.config import keys
from rolling_regret.data.schema import MISSING_WORDS, WIDEST_ALWAYS_DENSE, Schema
from rolling_regret.pipeline import robust
from rolling_regret.workdir import files
from rolling_regret.workdir.migrate import format2_schema, names

_SCORING_KEYS = ("window", "burn_in", "stride", "regret.")
_DEFAULTS = {"learners": ["ogd", "convg_adam"], "data.scale": "maxabs", "data.clip_labels": False}
_CHECKPOINT_NAMES = {
    "training/totals": "training/divergence/totals",
    "training/diverged_at": "training/divergence/diverged_at",
    "training/waiting": "training/waiting/features",
    "training/labels": "training/waiting/labels",
    "training/waiting_weights": "training/waiting/weights",
    "watched/largest_label": "diagnostics/largest_label",
    "watched/leaps": "diagnostics/leaps",
}
_UNMONITORED = "this workdir was last run without the monitor. Run it again"
_MAX_PIPED_ROWS = 10_000  # Of a batch whose checksum is kept.


def find_defaults(workdir: pathlib.Path, config: Json) -> keys.Settings:
    """Gives the defaults of format 1 that differ from today's, for this workdir."""
    classifies = False
    for path in (workdir / files.CHECKPOINT).glob("group-*"):
        content, _ = files.read_arrays(path)
        classifies |= bool(content["data"]["classes"])
    return _DEFAULTS | _default_loss(config["runs"][0], classifies)


def upgrade_identity(
    stored: list[Json], planned: list[Json], defaults: keys.Settings
) -> list[Json]:
    """Adds the defaults that were left unsaid; and for release 0.1, what `learners()` imports."""
    unsaid = {key: defaults[key] for key in defaults.keys() & {"model.loss", "data.clip_labels"}}
    imports = next(({"imports": run["imports"]} for run in planned if "imports" in run), {})
    return [unsaid | (imports | run if "learners()" in run else run) for run in stored]


def upgrade_outcome(run: Json) -> Json:
    """Adds the properties that release 0.1 told of only in the loss's name; and a verdict."""
    if run.get("audit") and not run["audit"].get("verdict"):
        run = run | {"audit": run["audit"] | {"verdict": "undecided", "cause": _UNMONITORED}}
    loss = run.get("loss", "")
    return {"predicts": not loss.startswith("linear"), "penalised": " with l2 = " in loss} | run


def upgrade_model(
    content: Json, arrays: Arrays, workdir: pathlib.Path, run: int
) -> tuple[Json, Arrays]:
    """Upgrades a file in `models`, which left its settings to the workdir's other files."""
    summary = files.read_json(workdir / files.SUMMARY)
    settings = files.read_json(workdir / files.CONFIG)["runs"][run]
    group = summary["runs"][run]["group"]
    data = summary["groups"][group] or {}
    schema = _make_schema(content["columns"], content["classes"], settings, data)
    checkpoint = files.checkpoint_path(workdir, group)
    if "weights/w2" in arrays and checkpoint.exists():
        schema["label_size"] = _find_label_size(checkpoint, run, arrays["weights/w2"])
    custom = [hook for hook in ("learners", "losses", "models") if f"{hook}()" in settings]
    spec = _make_spec(schema, settings, settings["learners"], settings["step_sizes"], custom)
    weights = names.select(arrays, {"weights": "weights"})
    return content | {"pipeline": spec}, weights | _upgrade_features(arrays, settings, 0)


def upgrade_live(content: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    """Upgrades what `Live.save` wrote."""
    old = content["live"]
    settings = old["settings"]
    schema = _make_schema(old["columns"], old["classes"], settings, old)
    schema["label_size"] = old.get("label_size", 1.0)
    custom = ["learners", "losses"] if old.get("own_code") else []
    state = names.select(arrays, {"learner": "learner", "waiting": "waiting"})
    state |= _upgrade_features(arrays, settings, int(arrays["position"]), block="block")
    state["unknown"] = np.array(0)
    return {"live": _make_spec(schema, settings, old["learner"], old["step_size"], custom)}, state


def upgrade_checkpoint(old: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    """Upgrades a checkpoint, but for its metrics and perhaps its checksum."""
    runs = {int(index): upgrade_outcome(run) for index, run in old["runs"].items()}
    settings = old["identity"][min(runs)]
    checksum = {old["samples"]: old["checksum"]}
    batches = None
    if old["pipe"]:  # One that lists no batches still has the checksum of all its rows.
        batches = old.get("batches", [checksum] if 0 < old["samples"] <= _MAX_PIPED_ROWS else [])
    has_checksum = old["pipe"] or (old.get("origin") or {}).get("has_checksum")
    learners = _number_learners(old["identity"], runs)
    content = old | {
        "runs": runs,
        "schema": _find_checkpoint_schema(old, settings),
        "learners": learners,
        "batches": batches,
        "checksums": checksum if has_checksum else {},
    }
    of_learners = {f"training/{number}": f"learners/{number}" for number in learners.values()}
    arrays = names.rename(arrays, _CHECKPOINT_NAMES | of_learners)
    return content, arrays | _upgrade_features(arrays, settings, old["samples"])


def upgrade_history(arrays: Arrays, folder: str) -> Arrays:
    """Moves the history to a folder. It had one series, whose only timestamp was its time."""
    history = names.select(arrays, {"history": folder})
    history[f"{folder}/disordered"] = history.get(f"{folder}/disordered", np.array(0))
    if f"{folder}/labels" in history:
        zeros = np.zeros(len(history[f"{folder}/labels"]))
        clock = history.pop(f"{folder}/clock", zeros)
        columns = [clock, clock, clock, np.arange(len(zeros)), zeros]
        history[f"{folder}/marks"] = np.column_stack(columns)
    return history


def _default_loss(settings: Json, classifies: bool) -> keys.Settings:
    if classifies and not settings.get("data.logged"):
        return {"model.loss": "hinge"}
    return {}


def _find_label_size(checkpoint: pathlib.Path, run: int, exported: np.ndarray) -> float:
    """A network's unit is also the factor, a power of two, between stored and exported weights."""
    content, arrays = upgrade_checkpoint(*files.read_arrays(checkpoint))
    if content["schema"]:
        return content["schema"].get("label_size", 1.0)
    stored = arrays[f"learners/{content['learners'][run]}/params/w2"]
    with np.errstate(all="ignore"):
        return float(np.exp2(np.round(np.log2(np.abs(exported).sum() / np.abs(stored).sum()))))


def _make_spec(
    schema: Json, settings: Json, learner: str, step: float | None, custom: list[str]
) -> Json:
    settings = {
        key: value
        for key, value in settings.items()
        if (key in keys.KEYS or key.startswith("user.")) and key not in ("learners", "step_sizes")
    }
    if not settings.get("model.loss"):
        settings |= _default_loss(settings, schema["classes"])
    return {
        "schema": schema,
        "settings": settings,
        "learner": learner,
        "step_size": step,
        "custom": custom,
    }


def _make_schema(columns: Json, classes: list[str] | None, settings: Json, data: Json) -> Json:
    schema = columns | (columns.get("derived") or {}) | {"classes": classes}
    schema |= {name: data[name] for name in ("outputs", "spacing", "target") if name in data}
    missing = [] if data.get("format") in ("parquet", "arff") else list(MISSING_WORDS)
    if settings.get("data.missing"):
        missing = ["", *(word.strip().lower() for word in settings["data.missing"])]
    categories = {word.lower() for words in columns["categories"].values() for word in words}
    schema["missing_words"] = [word for word in missing if word not in categories]
    schema["lags"] = settings.get("data.lags", [])
    width = codec.from_json(Schema, format2_schema.upgrade(schema)).num_features
    return schema | {"dense": width <= WIDEST_ALWAYS_DENSE}


def _find_checkpoint_schema(old: Json, settings: Json) -> Json | None:
    """Release 0.1 kept a schema only for a pipe."""
    origin = old.get("origin") or old["pipe"]
    if not origin:
        return None
    schema = _make_schema(origin["columns"], origin["classes"], settings, old["data"])
    logs = old.get("asides") or {}
    schema |= {"logged": logs.get("names", []), "logged_models": logs.get("logged", [])}
    kept = ("label_size", "weighted", "first_index", "notes")
    schema |= {name: origin[name] for name in kept if name in origin}
    was_dense = schema["dense"] or not old["pipe"] or old["data"]["format"] == "csv"
    return schema | {"dense": origin.get("dense", was_dense)}


def _upgrade_features(
    arrays: Arrays, settings: Json, position: int, block: str = "scaling_block"
) -> Arrays:
    statistics = arrays["scaling"]
    if settings.get("data.scale") == "robust":
        statistics = robust.statistics_of(statistics)
    scaler = names.select(arrays, {block: "features/scaler/block"})
    scaler["features/scaler/statistics"] = statistics
    scaler["features/scaler/counts"] = np.array([arrays.get("missing", 0), position])
    return scaler | upgrade_history(arrays, "features/history")


def _number_learners(identities: list[Json], runs: dict[int, Json]) -> dict[int, int]:
    """Runs that differed only in how they were scored shared a learner. Logged models came last."""

    def key(index: int) -> str | int:
        if runs[index].get("logged"):
            return index
        settings = identities[index]
        unread = () if "config()" in settings else _SCORING_KEYS
        learning = sorted((x, value) for x, value in settings.items() if not x.startswith(unread))
        return repr((settings["step_sizes"] or settings.get("window"), learning))

    distinct = sorted(dict.fromkeys(map(key, sorted(runs))), key=lambda x: isinstance(x, int))
    return {index: distinct.index(key(index)) for index in runs}
