"""The scans over dense and over sparse rows, and the choice among them."""

import jax.numpy as jnp

from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan.engines import batched, dense, lazy, sparse

# Up to this size, updating every weight costs less than finding the few that change.
_WIDEST_ALWAYS_DENSE = 1024
_LEAST_LAZY_WEIGHTS = 1024


def choose(
    optimizer: object,
    model: models.Model,
    params: PyTree,
    *,
    sparse_rows: bool,
    branches: bool,
    batch_size: int = 1,
) -> dense.Engine:
    """The quickest engine that takes exactly the optimizer's steps."""
    if batch_size > 1:
        return batched.Batched(batch_size)
    loss = model.separable_loss()
    if loss is None or not isinstance(optimizer, optimizers.Rule) or optimizer.skip is None:
        return dense.Dense()
    if jnp.result_type(params).itemsize < 4:  # Idle steps are counted in the weights' type.
        return dense.Dense()
    if sparse_rows and params.shape[-1] > _WIDEST_ALWAYS_DENSE:
        return sparse.Sparse() if optimizer.separable else sparse.Gathering()
    if branches and optimizer.coast and loss.often_flat and params.size >= _LEAST_LAZY_WEIGHTS:
        return lazy.LazyUpdates()
    return dense.Dense()
