"""An audit of one logged model along a stream, as functions from state to state."""

import math
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from rolling_regret._core import chunks, errors
from rolling_regret.metrics import measures
from rolling_regret.metrics.monitor_records import FALSE_ALARMS
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.monitoring import challenger
from rolling_regret.pipeline import scale
from rolling_regret.scan import driver, late_labels, learner
from rolling_regret.scan.state import RunState

_FEWEST_BLOCKS, _USUAL_PERIODS = 8, 32


class Verdict(NamedTuple):
    recoverable: float
    standard_error: float
    stale: bool


CADENCES = (1, 2, 4, 8, 16, 32, 64)  # In periods.
REFITS = tuple(f"refit_every_{cadence}" for cadence in CADENCES)


def verdict_of(gains: np.ndarray, delay: int, unit: float) -> Verdict:
    """Judges a period by each sample's logged loss less the challenger's.

    Args:
        gains: `(n,)`.
        delay: The most labels that were outstanding. So many neighbours may share their luck.
        unit: The loss that one nat of evidence stands for.
    """
    from scipy import special  # Slow to load, and most launches audit nothing.

    count = min(max(len(gains) // (delay + 1), _FEWEST_BLOCKS), len(gains))
    blocks = np.add.reduceat(gains, np.arange(count) * len(gains) // count)
    total = float(gains.sum())
    if count < 2:
        return Verdict(total, math.nan, False)
    error = math.sqrt(count * blocks.var(ddof=1))
    # Half the rate, as gains are skewed and Student's quantile is only near the truth.
    surprising = total > special.stdtrit(count - 1, 1 - FALSE_ALARMS / 2) * error
    return Verdict(total, error, bool(surprising and total > -math.log(FALSE_ALARMS) * unit))


COLUMNS = ("loss", "weight", *Verdict._fields, "time", "end_time", *REFITS)

Periods: TypeAlias = dict[str, np.ndarray]  # "start" and the `COLUMNS`, with a value per period.


class AuditSetup(NamedTuple):
    """What stays fixed. `scan` is the challenger's."""

    model: linear.Linear
    window: int
    scan: driver.Setup


class AuditState(NamedTuple):
    """What is carried from one chunk to the next.

    Attributes:
        scaling: The statistics of the logged scores.
        refits: `(cadences, rows, width)`: the correction as each cadence last refitted it.
        held: A row for each sample of the unfinished period, as `_settled` takes them.
        usual: The logged model's mean loss in the latest periods.
    """

    position: int
    challenger: RunState
    waiting: late_labels.Waiting
    scaling: np.ndarray
    refits: np.ndarray
    held: np.ndarray
    usual: np.ndarray | None = None


def setup_of(model: models.Model, window: int, delay: int) -> AuditSetup:
    """`delay` is the labels' usual one, in samples."""
    model = challenger.check_model(model)
    errors.check_count("window", window, least=2)
    errors.check_count("label_delay", delay, least=0)
    correction = challenger.model_of(model)
    optimizer = challenger.optimizer_of(correction.num_features, window, delay)
    return AuditSetup(model, window, driver.setup_of(optimizer, correction, correction.init()))


def init(setup: AuditSetup) -> AuditState:
    """The state before any sample."""
    with jax.enable_x64(True):
        first = learner.initial_state(setup.scan.recipe.build(), setup.scan.model, None, 0)
    refits, held = np.zeros((len(CADENCES), *first.params.shape)), np.zeros((0, 5 + len(CADENCES)))
    return AuditState(0, first, late_labels.Waiting(), _scaler(setup).statistics, refits, held)


def update(
    setup: AuditSetup,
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
        return state, _as_columns([], first, setup.window)
    telling = scores[:, challenger.telling_scores(setup.model)]
    scaler, scaled = _scaler(setup, state.scaling).update(telling)
    samples = challenger.samples_of(chunk, scores, scaled)
    delays = np.broadcast_to(delay, count + 1)
    times = np.full(count, np.nan) if times is None else times
    with jax.enable_x64(True):
        progress = driver.start(setup.scan, state.challenger)
        while (begin := state.position - first) < count:
            end = min(begin + setup.window - len(state.held), count)
            rows, own = slice(begin, end), chunks.sliced(samples, slice(begin, end))
            waiting, played, learn, kept = late_labels.played(
                state.waiting, own, delays[begin : end + 1]
            )
            progress, outputs = driver.advance(setup.scan, progress, played, learn)
            losses = _fixed_losses(setup, state, scores[rows], own[0], chunks.sliced(chunk, rows))
            weights = own[2] if own[2:] else np.ones(end - begin)
            series = [outputs.losses[kept], weights, delays[rows], times[rows], *losses]
            held = np.vstack([state.held, np.transpose(series)])
            state = state._replace(position=first + end, waiting=waiting, held=held)
            if len(held) == setup.window:
                usual = 0.0 if state.usual is None else float(state.usual)
                ended.append(_settled(setup, held, usual))
                share = 1 / min(state.position // setup.window, _USUAL_PERIODS)
                usual += share * (abs(ended[-1][0]) / setup.window - usual)
                state = state._replace(usual=np.array(usual))
                state = _refitted(setup, state, driver.state_of(setup.scan, progress))
        state = state._replace(challenger=driver.state_of(setup.scan, progress))
    return state._replace(scaling=scaler.statistics), _as_columns(ended, first, setup.window)


def _scaler(setup: AuditSetup, statistics: Any = None) -> scale.Scaler:
    width = len(range(setup.model.shape[0])[challenger.telling_scores(setup.model)])
    return scale.Scaler("standard", width, True, statistics)


def _fixed_losses(
    setup: AuditSetup,
    state: AuditState,
    scores: np.ndarray,
    features: chunks.Rows,
    chunk: chunks.Chunk,
) -> np.ndarray:
    """`(1 + cadences, n)`: the logged model's own losses, and those under each refit."""
    corrected = np.vstack([scores, *(scores + features @ weights.T for weights in state.refits)])
    repeated = chunks.joined([chunk[1:]] * (1 + len(CADENCES)))
    return challenger.losses_of(setup.model, corrected, *repeated).reshape(-1, len(scores))


def _settled(setup: AuditSetup, held: np.ndarray, usual: float) -> list[float]:
    """A period's `COLUMNS`. `usual` is the size of a sample's loss in those before."""
    challenged, weights, delays, times, losses, *refits = np.ascontiguousarray(held.T)
    # A log loss is in nats. For another loss, take the noise to be what its mean suggests.
    # That collapses in a period without events, so it is never less than it has usually been.
    in_nats = setup.model.classifies or measures.link_of(setup.model) == "exp"
    unit = max(
        weights.max() * in_nats, 2 * max(abs(losses.mean()), usual) * (not setup.model.classifies)
    )
    verdict = verdict_of(losses - challenged, int(delays.max()), unit)
    # Weights that follow the label favour the challenger, so it must also win without them.
    plain = np.sum((losses - challenged) / np.where(weights > 0, weights, np.inf))
    verdict = verdict._replace(stale=verdict.stale and plain > 0)
    return [losses.sum(), weights.sum(), *verdict, times[0], times[-1], *np.sum(refits, axis=1)]


def _refitted(setup: AuditSetup, state: AuditState, now: RunState) -> AuditState:
    # All have their first refit together, so that they are compared on the same periods.
    due = (state.position // setup.window - 1) % np.array(CADENCES) == 0
    refits = np.where(due[:, None, None], challenger.refitted(now), state.refits)
    return state._replace(refits=refits, held=state.held[:0])


def _as_columns(ended: list[list[float]], position: int, window: int) -> Periods:
    starts = (position // window + np.arange(len(ended))) * window
    columns = np.array(ended, np.float64).reshape(-1, len(COLUMNS)).T
    return {"start": starts} | dict(zip(COLUMNS, columns, strict=True))
