"""A group's logged models: their losses, which are scored like a learner's, and their audits."""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks, errors
from rolling_regret.evaluation import audit_totals, auditing, logged
from rolling_regret.launch.group_setup import Audited, Setup
from rolling_regret.results import curves, files, records
from rolling_regret.scan import step


class AuditedState(NamedTuple):
    audit: auditing.AuditState
    totals: audit_totals.Totals


class Ended(NamedTuple):
    """The periods that a chunk has ended for one logged model."""

    name: str
    rows: curves.Rows
    periods: list[records.Period]


def init(setup: Setup) -> list[AuditedState]:
    return [AuditedState(auditing.init(x.plan), audit_totals.init()) for x in setup.audited]


def scores_of(setup: Setup, asides: np.ndarray | None, first: int) -> list[np.ndarray]:
    """Each logged model's, or a refusal that names the model."""

    def scores(audited: Audited) -> np.ndarray:
        assert asides is not None and audited.run.logged is not None
        predictions = setup.source.asides.predictions(asides, audited.run.logged)
        try:
            return logged.scores_of(audited.plan.model, predictions, first)
        except errors.InputError as error:
            raise errors.InputError(f"In the {audited.run.learner}: {error}") from None

    return list(map(scores, setup.audited))


def outputs(audited: Audited, scores: np.ndarray, chunk: chunks.Chunk) -> step.Outputs:
    """As a learner gives them, with its scores as `aux`."""
    model = audited.plan.model
    losses = logged.losses_of(model, scores, *chunk[1:])
    return step.Outputs(losses, logged.predictions_of(model, scores), scores)


def update(
    audited: Audited,
    state: AuditedState,
    scores: np.ndarray,
    chunk: chunks.Chunk,
    delay: int | np.ndarray,
    times: np.ndarray | None,
) -> tuple[AuditedState, Ended]:
    run = audited.run
    audit, periods = auditing.update(audited.plan, state.audit, scores, chunk, delay, times)
    totals = audit_totals.update(state.totals, periods, run.settings["burn_in"])
    names = [x for x in auditing.COLUMNS if times is not None or not x.endswith("time")]
    values = np.array([periods[name] for name in names])[:, None]
    stride = audited.plan.window
    rows = curves.Rows([run.index], stride, periods["start"], values, names, files.PERIODS)
    return AuditedState(audit, totals), Ended(run.learner, rows, audit_totals.as_records(periods))
