import dataclasses
import json
import math
import pathlib
import shutil

import pytest

import rolling_regret as rr
from rolling_regret._core import codec
from rolling_regret.report import tables
from rolling_regret.workdir import files, migrate, ranking, summaries
from tests.test_release import assert_holds

FIXTURES = pathlib.Path(__file__).parent.parent / "fixtures"
WORKDIRS = sorted(path.parent for path in FIXTURES.rglob("summary.json"))
HEADING = {"learner": "ogd", "step_size": 0.1, "window": 9, "burn_in": 0, "seed": 0, "group": 0}
NO_SCORES = {"overrides": {}, "mean_loss": None, "worst_loss": None, "worst_regret": None}


@pytest.mark.parametrize("workdir", WORKDIRS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_all_that_was_stored_passes_through_the_records(workdir):
    stored = json.loads((workdir / "summary.json").read_text())
    assert_holds(
        codec.to_json(rr.load(workdir).record) | {"format": stored["format"]}, stored, rel=0
    )
    stored, _ = files.read_arrays(path := files.checkpoint_path(workdir, 0))
    again = codec.to_json(migrate.read_checkpoint(path).metadata)
    assert_holds(
        again, {key: stored[key] for key in ("runs", "data", "samples", "identity")}, rel=0
    )


@pytest.mark.parametrize(
    "outcome",
    [
        {"samples": 0, "status": "pending"},
        {"samples": 9, "loss": "hinge", "comparator": "x", "status": "diverged", "diverged_at": 0},
    ],
)
def test_a_run_without_scores_keeps_its_keys(outcome):
    stored = HEADING | NO_SCORES | outcome | {"predicts": True, "penalised": False}
    run = codec.from_json(summaries.RunSummary, stored)
    assert run.scores is None
    assert codec.to_json(run) == stored | {"bound": None}


@pytest.mark.parametrize(
    ("fields", "predicts", "penalised"),
    [
        ({"loss": "hinge"}, True, False),
        ({"loss": "linear with l2 = 0.1"}, False, True),
        ({"loss": "linear with l2 = 0.1", "predicts": True, "penalised": False}, True, False),
    ],
)
def test_a_losss_name_is_read_only_where_the_fields_are_missing(
    fields, predicts, penalised, tmp_path
):
    (tmp_path / "summary.json").write_text(json.dumps({"format": 1, "runs": [fields]}))
    (run,) = migrate.read_summary(tmp_path / "summary.json")["runs"]
    assert (run["predicts"], run["penalised"]) == (predicts, penalised)


def test_the_report_goes_by_the_fields_and_not_by_the_name():
    run = rr.load(FIXTURES / "release_0_1/late_labels").record.runs[0]
    for changes, shown in (({"loss": "linear spline"}, True), ({"predicts": False}, False)):
        (comparison,) = ranking.compare_runs([dataclasses.replace(run, **changes)])
        table = tables.make_ranking_table(comparison, classifies=True)
        assert ("error" in table.headings) == shown


def test_numbers_that_json_lacks_are_null_and_come_back_as_nan():
    content = codec.to_json(summaries.EffectiveStep([1, 2, 3], [0.5, math.inf, math.nan]))
    assert content == {"samples": [1, 2, 3], "values": [0.5, None, None]}
    values = codec.from_json(summaries.EffectiveStep, content).values
    assert values[0] == 0.5 and all(map(math.isnan, values[1:]))


@pytest.mark.parametrize(("old", "new"), [('"window": 20', '"window": "many"'), ('"error"', '"x"')])
def test_a_summary_of_another_shape_is_called_damaged(tmp_path, old, new):
    path = shutil.copytree(FIXTURES / "release_0_1/late_labels", tmp_path / "out") / files.SUMMARY
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(rr.InputError, match=r"summary\.json is damaged"):
        _ = rr.load(path.parent).best
