"""Scores on the host: from exported weights, and as probabilities."""

from typing import Any

import numpy as np

from rolling_regret import errors


def forward(weights: dict[str, np.ndarray], rho: float | None, features: Any) -> np.ndarray:
    """The scores of scaled rows, from a model's `export`."""
    if "w" in weights:
        return features @ weights["w"].T
    hidden = features @ weights["w2"].T + weights.get("b2", 0)
    passed = hidden * rho if rho else np.maximum(hidden, 0)
    return passed @ np.atleast_2d(weights["w1"]).T + weights.get("b1", 0)


def probabilities(scores: np.ndarray, loss: str) -> np.ndarray:
    """Along the last axis, if the loss of that name makes the scores their logarithms."""
    if (name := loss.split()[0]) != "logistic":
        raise errors.InputError(
            f"The {name} loss gives scores, but no probabilities. For those, learn classes with "
            "the logistic loss (model.loss=logistic)."
        )
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
    return odds / odds.sum(axis=-1, keepdims=True)
