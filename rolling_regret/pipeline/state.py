"""`PipelineState`: all that a prediction depends on, beside its own row."""

from typing import Generic, NamedTuple, TypeVar

from rolling_regret._core import serialise
from rolling_regret.pipeline.history import History, merge
from rolling_regret.pipeline.label_queue import LabelQueue
from rolling_regret.pipeline.scale import Scaler
from rolling_regret.pipeline.target import TargetState

Learner = TypeVar("Learner", covariant=True)
Other = TypeVar("Other")


@serialise.stored("position", "scaler", "history", "target", "queue", "learner")
class PipelineState(NamedTuple, Generic[Learner]):
    """The state of a `Pipeline`.

    Attributes:
        position: The number of rows so far.
        scaler: The features' scaling.
        history: The earlier labels that lags need, and the clock.
        target: What the target's transform has learnt.
        queue: The rows that wait for their labels.
        learner: A `Trainer` or a `Scorer`. It is stored apart, as a `RunState` or as weights.
    """

    position: int
    scaler: Scaler
    history: History
    target: TargetState
    queue: LabelQueue
    learner: Learner


def with_learner(state: PipelineState[Learner], learner: Other) -> PipelineState[Other]:
    """Returns the same state with another learner."""
    return PipelineState(
        state.position, state.scaler, state.history, state.target, state.queue, learner
    )


def to_arrays(state: PipelineState[Learner]) -> serialise.Arrays:
    """Gives all but the learner as named arrays, in the folder "pipeline"."""
    state = state._replace(history=merge(state.history))
    return serialise.to_arrays(with_learner(state, None), "pipeline")


def from_arrays(arrays: serialise.Arrays, like: PipelineState[Learner]) -> PipelineState[Learner]:
    """Inverts `to_arrays`, and keeps the learner of `like`."""
    restored = serialise.from_arrays(arrays, with_learner(like, None), "pipeline")
    return with_learner(restored, like.learner)
