"""A whole stream through one learner, keeping a value per sample."""

import dataclasses

import numpy as np
import optax

from rolling_regret import chunks
from rolling_regret.domains import PyTree
from rolling_regret.models import base as models
from rolling_regret.scan.learner import Learner, joined
from rolling_regret.scan.state import RunState


@dataclasses.dataclass(frozen=True)
class RunResult:
    """What `run` returns.

    Attributes:
        losses: Each sample's loss, from before it was learnt.
        predictions: Each sample's predicted class or number. None for a loss function.
        params: The final weights.
        state: Continues the run when passed as `state=`.
    """

    losses: np.ndarray
    predictions: np.ndarray | None
    params: PyTree
    state: RunState


def run(
    optimizer: optax.GradientTransformation,
    model: models.Model | models.LossFunction,
    data: chunks.Data,
    *,
    params: PyTree | None = None,
    state: RunState | None = None,
    seed: int = 0,
) -> RunResult:
    """Streams data through an optimizer: each sample is scored, and then learnt from.

    Args:
        optimizer: Any optax transformation. It is also passed `value`, `grad` and `value_fn`.
        model: A `Linear`, a `Network`, or a function `loss(params, features, label)` of one sample.
        data: `(features, labels)`, or an iterable of such chunks. Features are a NumPy or JAX array
            or a SciPy sparse matrix. How the stream is cut into chunks does not affect the result.
        params: The initial weights. A loss function needs them; a model has its own.
        state: An earlier result's state, to continue that run.
        seed: Seeds a `Network`'s initial weights and draws.

    >>> data = np.ones((3, 1)), np.full(3, 4.0)
    >>> rr.run(rr.ogd(0.5), rr.Linear("squared", num_features=1), data).losses.tolist()
    [8.0, 2.0, 0.5]
    """
    learner = Learner(optimizer, model, params=params, state=state, seed=seed)
    scored = joined(learner.update(chunk) for chunk in chunks.iterate(data))
    state = learner.state
    return RunResult(*scored, params=learner._caught_up(state).params, state=state)
