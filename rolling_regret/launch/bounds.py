"""The theorems' bound for a run in a box, with the gradient bound taken from the data."""

import math

import numpy as np
from scipy import sparse

from rolling_regret import theory
from rolling_regret._core import chunks
from rolling_regret.launch import keys
from rolling_regret.models import base as models

_BOUNDS = {"ogd": theory.ogd_bound, "convg_adam": theory.convg_adam_bound}


def extremes(chunk: chunks.Chunk) -> np.ndarray:
    """The largest `|z|_inf`, `|z|_inf |z|_1` and `|z|_inf |y|` of any sample, times its weight."""
    _, labels, weights = chunks.parts(chunk)
    sizes = abs(chunk[0]).astype(np.float64)
    largest = sizes.max(axis=1).toarray().ravel() if sparse.issparse(sizes) else sizes.max(axis=1)
    largest = largest if weights is None else largest * weights
    label = np.abs(labels).reshape(len(labels), -1).max(axis=1)
    return np.max([largest, largest * sizes.sum(axis=1), largest * label], axis=1)


def for_run(
    name: str | None,
    step: float | None,
    settings: keys.Settings,
    model: models.Model,
    seen: np.ndarray,
) -> float | None:
    """The bound on every window's regret, if a theorem covers the run."""
    plain = not (settings["optimizer.clip"] or settings["data.label_delay"])
    plain &= settings["batch_size"] == 1
    if not (plain and settings["domain.kind"] == "box" and name in _BOUNDS and step):
        return None
    if (convex := model.comparator()) is None:
        return None
    model = convex.linear
    if model.score_loss.slope_growth is None:
        return None
    constant, per_score, per_label = model.score_loss.slope_growth
    radius = settings["domain.radius"]
    slope = constant * seen[0] + per_score * radius * seen[1] + per_label * seen[2]
    setting = theory.Setting(
        settings["window"],
        math.prod(model.shape),
        2 * radius,
        float(slope + model.l2 * radius),
        model.l2,
        *(settings[f"optimizer.{key}"] for key in ("b1", "b2", "memory")),
    )
    return _BOUNDS[name](setting, step)
