"""Scores the predictions that deployed models logged, as if learners had made them."""

from rolling_regret._core import errors
from rolling_regret.data.batch import Batch
from rolling_regret.experiment.setup import Entry, GroupSetup
from rolling_regret.monitoring import logged_scores
from rolling_regret.scan.step import Outputs


def score_all(setup: GroupSetup, batch: Batch, first: int) -> list[Outputs]:
    """Gives each logged model's outputs on the rows from `first`, with its scores as `aux`."""
    return [_score(entry, batch, first) for entry in setup.entries if entry.run.logged is not None]


def _score(entry: Entry, batch: Batch, first: int) -> Outputs:
    assert entry.run.logged is not None and batch.logged is not None
    deployed = entry.spec.schema.deployed[entry.run.logged]
    predictions = batch.logged[:, deployed.columns]
    if deployed.of_first_class:
        predictions = 1 - predictions
    if len(deployed.columns) == 1:
        predictions = predictions[:, 0]
    model = logged_scores.check_model(entry.model)
    try:
        scores = logged_scores.scores_of(model, predictions, first)
    except errors.InputError as error:
        raise errors.InputError(f"In the {entry.run.learner}: {error}") from None
    losses = logged_scores.losses_of(model, scores, batch.labels, batch.weights)
    return Outputs(losses, logged_scores.predictions_of(model, scores), scores)
