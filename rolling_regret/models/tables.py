"""The checks of the models that take a table: a row of numbers and one label per sample."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from rolling_regret import chunks, errors, shapes


def check_shapes(
    features: Any, labels: Any, num_features: int, label: tuple[int, ...] = ()
) -> None:
    """Requires `(n, num_features)` and `(n, *label)`."""
    shapes.check("features", features, (None, num_features))
    shapes.check("labels", labels, (jnp.shape(features)[0], *label))


def checked(chunk: Any, check: Callable[[Any, Any], None], num_classes: int | None) -> chunks.Chunk:
    """A chunk of float rows whose shapes pass the `check`, with class numbers or float labels."""
    features, labels, *weights = chunks.checked(chunk)
    check(features, labels)
    if features.dtype not in (np.float32, np.float64):
        features = features.astype(np.float32 if features.dtype.itemsize <= 2 else np.float64)
    if labels.dtype.kind in "OUS":
        raise errors.InputError(
            "labels must be numbers. np.unique(labels, return_inverse=True) numbers classes."
        )
    if num_classes is None:
        return features, labels.astype(np.float64, copy=False), *weights
    wrong = ~((labels >= 0) & (labels < num_classes) & (labels == np.floor(labels)))
    if wrong.any():
        row = int(wrong.argmax())
        raise errors.InputError(
            f"labels must be class numbers from 0 to {num_classes - 1}, but row {row} of the "
            f"chunk has {labels[row]}."
        )
    return features, labels.astype(np.int32, copy=False), *weights
