"""The challenger's audit of one logged model, as functions from state to state.

The challenger learns a correction to the logged scores from earlier labels only. A period is stale
if the loss that it saves there is more than luck.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret._core import errors, serialise
from rolling_regret.data.batch import Batch, concatenate
from rolling_regret.metrics.monitor_records import FALSE_ALARMS
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.monitoring import challenger_model, logged_scores, periods
from rolling_regret.pipeline import links, scale
from rolling_regret.scan import driver, late_labels, learner
from rolling_regret.scan.state import RunState

CADENCES = (1, 2, 4, 8, 16, 32, 64)  # The periods between refits of a correction that is held.
_MIN_BLOCKS = 8  # A standard error needs at least so many.
_TYPICAL_PERIODS = 32  # The memory of the typical loss.


class AuditSetup(NamedTuple):
    """What stays fixed. `model` names the logged model's loss, and `scan` is the challenger's."""

    model: linear.Linear
    window: int
    scan: driver.ScanSetup


@serialise.stored("loss", "challenger_loss", "refit_losses", "weight", "delay", "time")
class AuditRows(NamedTuple):
    """What a period is judged by, for each of its samples. Losses are weighted.

    Attributes:
        loss: The logged model's.
        refit_losses: `(n, cadences)`: the loss with the correction that each cadence holds.
        delay: The number of labels that were outstanding.
        time: NaN in a stream without times.
    """

    loss: np.ndarray
    challenger_loss: np.ndarray
    refit_losses: np.ndarray
    weight: np.ndarray
    delay: np.ndarray
    time: np.ndarray


@serialise.stored("challenger", "waiting", "scaling", "refits", "buffer", "typical_loss")
class AuditState(NamedTuple):
    """What is carried from one chunk to the next.

    Attributes:
        waiting: The samples whose labels the challenger may not learn yet.
        scaling: The statistics of the logged scores.
        refits: `(cadences, scores, width)`: the correction as each cadence last refitted it.
        typical_loss: The size of the logged model's loss per sample, in the latest periods.
    """

    challenger: RunState
    waiting: late_labels.Waiting
    scaling: np.ndarray
    refits: np.ndarray
    buffer: periods.PeriodBuffer[AuditRows]
    typical_loss: float


@serialise.stored(
    "start",
    "loss",
    "weight",
    "recoverable",
    "standard_error",
    "stale",
    "time",
    "end_time",
    "refit_losses",
)
class AuditPeriod(NamedTuple):
    """The totals of one period, with the times of its first and last samples."""

    start: int
    loss: float
    weight: float
    recoverable: float
    standard_error: float
    stale: bool
    time: float
    end_time: float
    refit_losses: np.ndarray


class GainTest(NamedTuple):
    """The challenger's total gain in a period, and whether that is more than luck."""

    total: float
    standard_error: float
    is_significant: bool


def setup_of(model: models.Model, window: int, delay: int) -> AuditSetup:
    """Checks an audit's arguments, and sets it up. `delay` is the typical one, in samples."""
    model = logged_scores.check_model(model)
    errors.check_count("window", window, least=2)
    errors.check_count("label_delay", delay, least=0)
    correction = challenger_model.make_model(model)
    optimizer = challenger_model.make_optimizer(correction.num_features, window, delay)
    return AuditSetup(model, window, driver.make_setup(optimizer, correction, correction.init()))


def init(setup: AuditSetup) -> AuditState:
    """Returns the state before any sample."""
    with jax.enable_x64(True):
        challenger = learner.initial_state(setup.scan.recipe.build(), setup.scan.model, None, 0)
    empty = np.zeros(0)
    no_rows = AuditRows(
        loss=empty,
        challenger_loss=empty,
        refit_losses=np.zeros((0, len(CADENCES))),
        weight=empty,
        delay=empty,
        time=empty,
    )
    return AuditState(
        challenger=challenger,
        waiting=late_labels.Waiting(),
        scaling=_make_scaler(setup).statistics,
        refits=np.zeros((len(CADENCES), *challenger.params.shape)),
        buffer=periods.PeriodBuffer(0, no_rows),
        typical_loss=0.0,
    )


def update(
    setup: AuditSetup,
    state: AuditState,
    batch: Batch,
    scores: np.ndarray,
    delay: int | np.ndarray,
    clock: np.ndarray | None = None,
) -> tuple[AuditState, list[AuditPeriod]]:
    """Audits the next rows, and returns the new state and the periods that they end.

    Args:
        setup: From `setup_of`.
        state: After the rows before these.
        batch: Its features, labels and weights have been checked.
        scores: The logged ones.
        delay: As for `late_labels.interleave`.
        clock: Each row's time, if the stream has times.
    """
    if batch.size == 0:
        return state, []
    if clock is None:
        clock = np.full(batch.size, np.nan)
    delays = np.broadcast_to(delay, batch.size + 1)
    score_features = challenger_model.score_features(setup.model, scores)
    scaler, score_features = _make_scaler(setup, state.scaling).update(score_features)
    examples = challenger_model.make_batch(batch, scores, score_features)

    audited = []
    with jax.enable_x64(True):
        progress = driver.start(setup.scan, state.challenger)
        # A period's end may refit the corrections that the next rows are scored with.
        for rows in periods.split_at_ends(state.buffer, batch.size, setup.window):
            piece = examples.take(rows)
            waiting, played, learn, scored = late_labels.order_rows(
                state.waiting, piece.chunk, delays[rows.start : rows.stop + 1]
            )
            progress, outputs = driver.advance(setup.scan, progress, played, learn)
            corrections = [piece.features @ weights.T for weights in state.refits]
            loss, refit_losses = _fixed_losses(setup, batch.take(rows), scores[rows], corrections)
            new_rows = AuditRows(
                loss=loss,
                challenger_loss=np.asarray(outputs.losses[scored]),
                refit_losses=refit_losses,
                weight=piece.weights_or_ones,
                delay=delays[rows],
                time=clock[rows],
            )
            buffer, finished = periods.push(state.buffer, new_rows, setup.window)
            state = state._replace(waiting=waiting, buffer=buffer)
            for period in finished:
                totals = _judge_period(setup, period, state.typical_loss)
                state = _end_period(setup, state, totals, driver.get_state(setup.scan, progress))
                audited.append(totals)
        challenger = driver.get_state(setup.scan, progress)
    return state._replace(challenger=challenger, scaling=scaler.statistics), audited


def judge_gains(gains: np.ndarray, delay: int, unit: float) -> GainTest:
    """Tests whether the challenger's gains in a period are more than luck.

    Args:
        gains: `(n,)`: each sample's logged loss less the challenger's.
        delay: The most labels that were outstanding. So many neighbours may share their luck.
        unit: The loss that one nat of evidence stands for.
    """
    from scipy import special  # Slow to load, and most launches audit nothing.

    total = float(gains.sum())
    num_blocks = min(max(len(gains) // (delay + 1), _MIN_BLOCKS), len(gains))
    if num_blocks < 2:
        return GainTest(total, math.nan, False)
    blocks = np.add.reduceat(gains, np.arange(num_blocks) * len(gains) // num_blocks)
    standard_error = math.sqrt(num_blocks * blocks.var(ddof=1))
    # Half the rate, as gains are skewed and Student's quantile is only near the truth.
    quantile = special.stdtrit(num_blocks - 1, 1 - FALSE_ALARMS / 2)
    is_surprising = total > quantile * standard_error
    is_large = total > -math.log(FALSE_ALARMS) * unit
    return GainTest(total, standard_error, bool(is_surprising and is_large))


def _make_scaler(setup: AuditSetup, statistics: np.ndarray | None = None) -> scale.Scaler:
    """Makes the scaler of the logged scores, which also appends the constant feature."""
    width = challenger_model.num_score_features(setup.model)
    if statistics is None:
        return scale.Scaler("standard", width, True)
    return scale.Scaler("standard", width, True, statistics)


def _fixed_losses(
    setup: AuditSetup, batch: Batch, scores: np.ndarray, corrections: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the logged model's losses, `(n,)`, and those with each correction, `(n, k)`."""
    # One call for all, as each has a cost that does not depend on its size.
    variants = [scores, *(scores + correction for correction in corrections)]
    without_features = Batch(np.zeros((batch.size, 0)), batch.labels, batch.weights)
    repeated = concatenate([without_features] * len(variants))
    losses = logged_scores.losses_of(
        setup.model, np.vstack(variants), repeated.labels, repeated.weights
    )
    logged_losses, *refit_losses = np.split(losses, len(variants))
    return logged_losses, np.column_stack(refit_losses)


def _judge_period(
    setup: AuditSetup, period: periods.PeriodBuffer[AuditRows], typical_loss: float
) -> AuditPeriod:
    """Totals a whole period, and decides whether it is stale."""
    rows = period.rows
    gains = rows.loss - rows.challenger_loss
    test = judge_gains(gains, int(rows.delay.max()), _loss_per_nat(setup.model, rows, typical_loss))
    # Weights that follow the label favour the challenger, so it must also win without them.
    unweighted_gain = np.sum(gains / np.where(rows.weight > 0, rows.weight, np.inf))
    return AuditPeriod(
        start=period.start,
        loss=float(rows.loss.sum()),
        weight=float(rows.weight.sum()),
        recoverable=test.total,
        standard_error=test.standard_error,
        stale=bool(test.is_significant and unweighted_gain > 0),
        time=float(rows.time[0]),
        end_time=float(rows.time[-1]),
        # Contiguous rows are added pairwise, as the logged model's losses are.
        refit_losses=np.ascontiguousarray(rows.refit_losses.T).sum(axis=1),
    )


def _loss_per_nat(model: linear.Linear, rows: AuditRows, typical_loss: float) -> float:
    """Returns the loss that one nat of evidence stands for."""
    # A log loss is in nats, times the sample's weight.
    max_weight = float(rows.weight.max())
    if model.classifies:
        return max_weight
    # For another loss, take the noise to be what its mean suggests. That collapses in a period
    # without events, so it is never less than it has typically been.
    noise = 2 * max(abs(float(rows.loss.mean())), typical_loss)
    if links.link_of(model) == "exp":
        return max(max_weight, noise)
    return noise


def _end_period(
    setup: AuditSetup, state: AuditState, period: AuditPeriod, challenger: RunState
) -> AuditState:
    """Updates the typical loss, and refits the corrections that are due."""
    earlier_periods = period.start // setup.window
    rate = 1 / min(earlier_periods + 1, _TYPICAL_PERIODS)
    mean_loss = abs(period.loss) / setup.window
    typical_loss = state.typical_loss + rate * (mean_loss - state.typical_loss)
    # All have their first refit together, so that they are compared on the same periods.
    is_due = earlier_periods % np.array(CADENCES) == 0
    weights = challenger_model.steadiest_weights(challenger)
    refits = np.where(is_due[:, None, None], weights, state.refits)
    return state._replace(typical_loss=typical_loss, refits=refits)
