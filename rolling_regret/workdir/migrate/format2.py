"""Upgrades what format 2 stored to format 3.

Format 2 named its arrays by the paths of internal records, and kept several as the columns of one
matrix. Rows that waited for their labels had no numbers, since they were always the latest.
"""

from collections.abc import Sequence

import numpy as np

from rolling_regret._core import serialise
from rolling_regret._core.codec import Json
from rolling_regret._core.serialise import Arrays
from rolling_regret.pipeline import outliers
from rolling_regret.workdir.migrate import format2_schema, names

_FEATURE_NAMES = {
    "features/scaler": "pipeline/scaler",
    "features/history": "pipeline/history",
    "features/sizes": "pipeline/target/scales",
}
_TRAINING_NAMES = {
    "training/position": "pipeline/position",
    "training/waiting": "pipeline/queue",
    "training/divergence": "health/divergence",
    "training/diverged_on": "health/diverged_on",
}
_METRIC_NAMES = {
    "baselines/carry/0": "baselines/carry/state",
    "baselines/carry/1": "baselines/carry/history",
    "intervals/carry/waiting": "intervals/carry/waiting/series",
    "intervals/carry/misses": "intervals/carry/waiting/misses",
    "intervals/carry/given": "intervals/carry/waiting/given",
}
_SCALED_LIMIT = 30.0  # Of a label in a series' own scale.
_PENDING_COLUMNS = ("series", "number_in_series", "middle", "half_width", "offset", "scale")


def upgrade_model(content: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    """Upgrades a file in a workdir's `models`, so that it predicts as it did.

    It scaled every row by the statistics as they stood, and learnt no label that had become due.
    """
    spec = _upgrade_spec(content["pipeline"])
    is_logistic = spec["settings"].get("model.loss") in (None, "logistic")
    has_scores = content.get("link") != "no scores"
    classifies = bool(spec["schema"]["label"].get("classes"))
    arrays = _upgrade_features(arrays, content["pipeline"]["schema"])
    content = {"link": None} | content
    content |= {
        "pipeline": spec,
        "has_probabilities": classifies and is_logistic and has_scores,
        "awaits_labels": False,
    }
    arrays["pipeline/position"] = np.array(0)
    arrays["pipeline/scaler/is_fixed"] = np.array(True)
    return content, arrays


def upgrade_live(content: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    """Upgrades what `Live.save` wrote."""
    arrays = _upgrade_features(arrays, content["live"]["schema"])
    arrays = names.rename(arrays, {"waiting": "pipeline/queue"})
    waiting_errors = len(arrays.get("intervals/1", ()))
    position = max(len(arrays.get("pipeline/queue/labels", ())), waiting_errors)
    arrays["pipeline/position"] = np.array(position)
    _number_queue(arrays)
    if "pending/numbers" in arrays:
        arrays |= _name_parts("pending", _PENDING_COLUMNS, arrays.pop("pending/numbers").T)
        limit = _SCALED_LIMIT if "pipeline/target/scales/series" in arrays else np.inf
        arrays["pending/limit"] = np.full(len(arrays["pending/series"]), limit)
        arrays["pending/number"] = np.zeros(len(arrays["pending/series"]), np.int64)
    if "intervals/0" in arrays:
        columns = ("series", "level", "least", "labels")
        arrays |= _name_parts("intervals", columns, arrays.pop("intervals/0").T)
        columns_waiting = ("series", "error", "half_width")
        arrays |= _name_parts("intervals/waiting", columns_waiting, arrays.pop("intervals/1").T)
        arrays["intervals/waiting/number"] = np.arange(position - waiting_errors, position)
    return content | {"live": _upgrade_spec(content["live"])}, arrays


def upgrade_checkpoint(content: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    """Upgrades a checkpoint, but for its monitor, which needs the runs' models."""
    arrays = names.rename(_upgrade_features(arrays, content["schema"] or {}), _TRAINING_NAMES)
    _number_queue(arrays)
    probes = arrays.pop("training/probes")
    arrays["probes/positions"] = probes[:, 0].astype(np.int64)
    arrays["probes/steps"] = probes[:, 1:]
    for name in ("diagnostics/features", "diagnostics/labels"):
        if name in arrays:
            arrays |= _name_parts(name, ("nonzero", "exponents", "low", "high"), arrays.pop(name))
    schema = content["schema"] and format2_schema.upgrade(content["schema"])
    runs = {index: upgrade_outcome(outcome) for index, outcome in content["runs"].items()}
    return content | {"schema": schema, "runs": runs}, upgrade_metrics(arrays)


def upgrade_metrics(arrays: Arrays) -> Arrays:
    """Upgrades the states of each scope's metrics, which are in the folder "metrics"."""
    scopes = {name.partition("/")[0] for name in serialise.under("metrics", arrays)}
    for scope in scopes:
        folder = f"metrics/{scope}"
        renamed = {f"{folder}/{old}": f"{folder}/{new}" for old, new in _METRIC_NAMES.items()}
        arrays = names.rename(arrays, renamed)
        baselines = f"{folder}/baselines/carry"
        if f"{baselines}/state/waiting" in arrays:
            guesses = arrays.pop(f"{baselines}/state/waiting")
            columns = ("last_label", "running_guess")
            arrays |= _name_parts(f"{baselines}/state/guesses", columns, guesses)
        if f"{folder}/bound" in arrays:
            magnitudes = arrays.pop(f"{folder}/bound")
            arrays |= _name_parts(f"{folder}/bound", ("feature", "score", "label"), magnitudes)
        if f"{folder}/series" in arrays:
            arrays |= _name_series_totals(f"{folder}/series", arrays.pop(f"{folder}/series"))
            arrays |= names.select(arrays, {f"{baselines}/history": f"{folder}/series/history"})
    return arrays


def _upgrade_features(arrays: Arrays, schema: Json) -> Arrays:
    """Moves the features' state. The labels had one range for all series, so theirs open anew."""
    arrays = names.rename(arrays, _FEATURE_NAMES)
    if "features/ranges" not in arrays:
        return arrays
    table = arrays.pop("features/ranges").tolist()
    seen = [outliers.Range(low, high, opened=outliers.OPENING) for low, high, *_ in table]
    ranges = {(outliers.WEIGHTS, 0.0): seen.pop()}
    if not schema.get("series"):
        ranges |= {(column, 0.0): each for column, each in enumerate(seen)}
    clipping = outliers.ClipState(ranges, clipped=int(sum(clipped for *_, clipped in table)))
    return arrays | serialise.to_arrays(clipping, "pipeline/target/clipping")


def _name_series_totals(folder: str, totals: np.ndarray) -> Arrays:
    """After three shared rows came each run's losses and squared errors, in turn."""
    shared = _name_parts(folder, ("series", "weight", "last_value_squares"), totals[:3])
    return shared | {
        f"{folder}/losses": totals[3::2],
        f"{folder}/squares": totals[4::2],
        f"{folder}/history/disordered": np.array(0),
    }


def _upgrade_spec(spec: Json) -> Json:
    return spec | {"schema": format2_schema.upgrade(spec["schema"]), "needs_unit_labels": False}


def _number_queue(arrays: Arrays) -> None:
    if "pipeline/queue/labels" in arrays:
        position = int(arrays["pipeline/position"])
        count = len(arrays["pipeline/queue/labels"])
        arrays["pipeline/queue/numbers"] = np.arange(position - count, position)


def _name_parts(folder: str, parts: Sequence[str], array: np.ndarray) -> Arrays:
    """Splits an array along its first axis."""
    return {f"{folder}/{name}": np.array(part) for name, part in zip(parts, array, strict=True)}


def upgrade_outcome(outcome: Json) -> Json:
    """Adds the `loss_ratio` where it is known: under the hinge, zero weights lose 1 a sample."""
    is_hinge = outcome.get("loss", "").partition(" ")[0] == "hinge"
    if not is_hinge or outcome.get("logged") or not outcome.get("mean_loss"):
        return outcome
    return {"loss_ratio": outcome["mean_loss"] / (outcome.get("mean_weight") or 1)} | outcome
