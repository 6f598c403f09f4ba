"""An audit of one logged model along a stream, as functions from state to state."""

from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from rolling_regret._core import chunks, errors
from rolling_regret.evaluation import challenger, logged, verdicts
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.scan import driver, late_labels, learner
from rolling_regret.scan.state import RunState
from rolling_regret.streams.features import scaling

CADENCES = (1, 2, 4, 8, 16, 32, 64)  # In periods.
REFITS = tuple(f"refit_every_{cadence}" for cadence in CADENCES)
COLUMNS = ("loss", "weight", *verdicts.Verdict._fields, "time", "end_time", *REFITS)

Periods: TypeAlias = dict[str, np.ndarray]  # "start" and the `COLUMNS`, with a value per period.


class Plan(NamedTuple):
    """What stays fixed. `setup` is the challenger's."""

    model: linear.Linear
    window: int
    setup: driver.Setup


class AuditState(NamedTuple):
    """What is carried from one chunk to the next.

    Attributes:
        scaling: The statistics of the logged scores.
        refits: `(cadences, rows, width)`: the correction as each cadence last refitted it.
        held: A row for each sample of the unfinished period, as `_settled` takes them.
    """

    position: int
    challenger: RunState
    waiting: late_labels.Waiting
    scaling: np.ndarray
    refits: np.ndarray
    held: np.ndarray


def plan(model: models.Model, window: int, delay: int) -> Plan:
    """`delay` is the labels' usual one, in samples."""
    model = logged.check_model(model)
    errors.check_count("window", window, least=2)
    errors.check_count("label_delay", delay, least=0)
    correction = challenger.model_of(model)
    optimizer = challenger.optimizer_of(correction.num_features, window, delay)
    return Plan(model, window, driver.setup_of(optimizer, correction, correction.init()))


def init(plan: Plan) -> AuditState:
    """The state before any sample."""
    with jax.enable_x64(True):
        first = learner.initial_state(plan.setup.recipe.build(), plan.setup.model, None, 0)
    refits, held = np.zeros((len(CADENCES), *first.params.shape)), np.zeros((0, 5 + len(CADENCES)))
    return AuditState(0, first, late_labels.Waiting(), _scaler(plan).statistics, refits, held)


def update(
    plan: Plan,
    state: AuditState,
    scores: np.ndarray,
    chunk: chunks.Chunk,
    delay: int | np.ndarray,
    times: np.ndarray | None = None,
) -> tuple[AuditState, Periods]:
    """The state after a checked chunk and its logged scores, and the periods that it ends.

    `delay` is as for `late_labels.interleave`.
    """
    count, first, ended = len(scores), state.position, []
    if not count:
        return state, _as_columns([], first, plan.window)
    telling = scores[:, challenger.telling_scores(plan.model)]
    scaler, scaled = _scaler(plan, state.scaling).update(telling)
    samples = challenger.samples_of(chunk, scores, scaled)
    delays = np.broadcast_to(delay, count + 1)
    times = np.full(count, np.nan) if times is None else times
    with jax.enable_x64(True):
        progress = driver.start(plan.setup, state.challenger)
        while (begin := state.position - first) < count:
            end = min(begin + plan.window - len(state.held), count)
            rows, own = slice(begin, end), chunks.sliced(samples, slice(begin, end))
            waiting, played, learn, kept = late_labels.played(
                state.waiting, own, delays[begin : end + 1]
            )
            progress, outputs = driver.advance(plan.setup, progress, played, learn)
            losses = _fixed_losses(plan, state, scores[rows], own[0], chunks.sliced(chunk, rows))
            weights = own[2] if own[2:] else np.ones(end - begin)
            series = [outputs.losses[kept], weights, delays[rows], times[rows], *losses]
            held = np.vstack([state.held, np.transpose(series)])
            state = state._replace(position=first + end, waiting=waiting, held=held)
            if len(held) == plan.window:
                ended.append(_settled(plan, held))
                state = _refitted(plan, state, driver.state_of(plan.setup, progress))
        state = state._replace(challenger=driver.state_of(plan.setup, progress))
    return state._replace(scaling=scaler.statistics), _as_columns(ended, first, plan.window)


def _scaler(plan: Plan, statistics: Any = None) -> scaling.Scaler:
    width = len(range(plan.model.shape[0])[challenger.telling_scores(plan.model)])
    return scaling.Scaler("standard", width, True, statistics)


def _fixed_losses(
    plan: Plan, state: AuditState, scores: np.ndarray, features: chunks.Rows, chunk: chunks.Chunk
) -> np.ndarray:
    """`(1 + cadences, n)`: the logged model's own losses, and those under each refit."""
    corrected = np.vstack([scores, *(scores + features @ weights.T for weights in state.refits)])
    repeated = chunks.joined([chunk[1:]] * (1 + len(CADENCES)))
    return logged.losses_of(plan.model, corrected, *repeated).reshape(-1, len(scores))


def _settled(plan: Plan, held: np.ndarray) -> list[float]:
    """A period's `COLUMNS`."""
    challenged, weights, delays, times, losses, *refits = np.ascontiguousarray(held.T)
    # A log loss is in nats. For another loss, take the noise to be what its mean suggests.
    unit = weights.max() if plan.model.classifies else 2 * abs(losses.mean())
    verdict = verdicts.of(losses - challenged, int(delays.max()), unit)
    return [losses.sum(), weights.sum(), *verdict, times[0], times[-1], *np.sum(refits, axis=1)]


def _refitted(plan: Plan, state: AuditState, now: RunState) -> AuditState:
    due = state.position // plan.window % np.array(CADENCES) == 0
    refits = np.where(due[:, None, None], challenger.refitted(now), state.refits)
    return state._replace(refits=refits, held=state.held[:0])


def _as_columns(ended: list[list[float]], position: int, window: int) -> Periods:
    starts = (position // window + np.arange(len(ended))) * window
    columns = np.array(ended, np.float64).reshape(-1, len(COLUMNS)).T
    return {"start": starts} | dict(zip(COLUMNS, columns, strict=True))
