"""The engines, which are the scans over dense and over sparse rows, and the choice among them."""

import jax.numpy as jnp

from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan.engines import batched, dense, lazy, prefixes, sparse

# Up to this many features, updating every weight costs less than finding the few that change.
_MAX_ALWAYS_DENSE_FEATURES = 1024
# With fewer weights, a step is too cheap to be worth putting off.
_MIN_LAZY_WEIGHTS = 1024


def choose(
    optimizer: object,
    model: models.Model,
    params: PyTree,
    *,
    sparse_rows: bool,
    branches: bool,
    batch_size: int = 1,
) -> dense.Engine:
    """Picks the quickest engine that takes exactly the optimizer's steps.

    Args:
        optimizer: The run's optimizer. Only a `Rule` can put off steps.
        model: The run's model.
        params: Its weights, of which only the shapes and types count.
        sparse_rows: Whether the engine is for sparse rows.
        branches: Whether a step can cheaply skip work.
        batch_size: Samples per update.
    """
    if batch_size > 1 and model.mixes_samples:
        return prefixes.Prefixes(batch_size)
    if batch_size > 1:
        return batched.Batched(batch_size)

    loss = model.separable_loss()
    if loss is None or not isinstance(optimizer, optimizers.Rule) or optimizer.skip is None:
        return dense.Dense()
    if jnp.result_type(params).itemsize < 4:  # Pending steps are counted in the weights' type.
        return dense.Dense()

    if sparse_rows and params.shape[-1] > _MAX_ALWAYS_DENSE_FEATURES:
        if optimizer.separable:
            return sparse.Sparse()
        return sparse.Gathering()
    if (
        branches
        and optimizer.lazy_distance
        and loss.often_flat
        and params.size >= _MIN_LAZY_WEIGHTS
    ):
        return lazy.LazyUpdates()
    return dense.Dense()
