"""Typed results that no learner produced."""

import math

import numpy as np

from rolling_regret.metrics import scores
from rolling_regret.workdir import summaries

WINDOW = 100


def data(**changes):
    names = {"name": "d.csv", "format": "CSV", "target": "y", "scale": "maxabs"}
    lists = {"loss": ["squared"], "comparator": ["all weights"], "notes": []}
    sizes = {"rows": 1000, "features": 3, "classes": None, "counts": {}}
    return summaries.DataDescription(**names | lists | sizes | changes)


def summary(runs, **changes):
    return summaries.Summary(resumed_at=None, complete=True, groups=[data(**changes)], runs=runs)


def run(learner, step_size, loss=1.0, *, status="ok", gap=0.001, error=0.1, **changes):
    """`gap` is the regret's width as a share of the loss, or None for no regret."""
    fields = {"window": WINDOW, "burn_in": 0, "seed": 0, "overrides": {}, "group": 0}
    fields |= {"samples": 1000, "predicts": True, "penalised": False} | changes
    if status == "diverged":
        fields["diverged_at"] = 25
    if status == "ok":
        start, lower = fields["samples"] - fields["window"], loss - abs(loss) / 2
        regret = gap and scores.WorstRegret(lower, lower + gap * abs(loss), start, gap < 0.01)
        baselines = {
            "last_label": scores.Error(0.08, 0.2),
            "running_guess": scores.Error(0.04, 0.1),
        }
        worst, own = scores.WorstLoss(loss, start), scores.Error(error, error, start)
        fields["scores"] = scores.Scores(loss / WINDOW, worst, regret, own, baselines, None)
        step = math.nan if learner == "adabound" else step_size or 0.1
        fields["effective_step"] = summaries.EffectiveStep([fields["samples"]], [step])
    return summaries.RunSummary(learner=learner, step_size=step_size, status=status, **fields)


def curve(run, rng):
    start = np.arange(0, run.samples - run.window + 1, 40)
    worst, regret = run.scored.worst_loss.value, run.scored.worst_regret
    loss = worst - abs(worst) * rng.random(len(start)) / 2
    lower = loss - abs(worst) / 2 if regret else np.full(len(start), np.nan)
    upper = lower + (regret.upper - regret.lower if regret else 0)
    errors = ("error", "last_label_error", "running_guess_error")
    return {name: rng.random(len(start)) * run.scored.error.mean for name in errors} | {
        "start": start,
        "count": np.ones(len(start)),
        "window_loss": loss,
        "peak": loss,
        "regret_lower": lower,
        "regret_upper": np.where(np.isfinite(upper), upper, np.nan),
        "running_max": np.where(start < run.burn_in, np.nan, np.maximum.accumulate(loss)),
    }
