"""The report's words and numbers: the answer, the warnings and the table's cells."""

import math
import statistics

from rolling_regret.metrics import scores
from rolling_regret.report import wording
from rolling_regret.report.wording import number
from rolling_regret.workdir import ranking, records

_MODEST_WIDTH, _POOR = 256, 0.75  # That share of a naive baseline's error.
_SORTED = 1 / 20  # The last label's errors, as a share of the most common class's.
_MEASURES = {"coverage": "coverage", "loss": "mean loss of prediction"}
_LARGEST_EXPONENT = 700


def interval(lower: float, upper: float) -> str:
    """Rounded outwards, so that it is still true; or one number if it is exact."""
    if not math.isfinite(lower + upper):
        return f"at least {number(lower - 1e-3 * abs(lower))}" if math.isfinite(lower) else ""
    size = max(abs(lower), abs(upper))
    if upper - lower <= 1e-6 * size:
        return number(upper)
    unit = 10 ** min(math.floor(math.log10(size)) - 3, 0 if size < 1e9 else math.inf)
    return f"{number(math.floor(lower / unit) * unit)} to {number(math.ceil(upper / unit) * unit)}"


def mean_and_spread(values: list[float]) -> str:
    if len(values) < 2 or not math.isfinite(sum(values)):
        return number(statistics.fmean(values))
    return f"{number(statistics.fmean(values))} ± {number(statistics.stdev(values))}"


def error_text(value: float, run: records.RunSummary, classifies: bool) -> str:
    is_share = classifies or run.measure == "coverage"
    return f"{value:.1%}" if is_share and math.isfinite(value) else number(value)


def error_name(run: records.RunSummary, classifies: bool) -> str:
    usual = "error rate" if classifies else "mean squared error"
    name = _MEASURES[run.measure] if run.measure else usual
    return f"weighted {name}" if run.weighted else name


def baseline_names(run: records.RunSummary, classifies: bool) -> dict[str, str]:
    """The baselines that mean something for this loss. Neither of them aims at a quantile."""
    if not run.predicts or run.measure == "coverage":
        return {}
    guess = "the running majority" if classifies else "the running mean"
    names = {"last_label": "repeating the last label", "running_guess": guess}
    timed = run.scores and "period_ago" in run.scores.baselines
    return names | ({"period_ago": "the same time one period ago"} if timed else {})


def answer(comparison: ranking.Comparison, data: records.DataDescription | None) -> list[str]:
    """Who won, where its worst window was, and by how much."""
    winner, classifies = comparison.winner, bool(data and data.classes)
    if winner is None:
        return [_no_winner(comparison, data)]
    run, seeds = winner.runs[0], len(winner.runs)
    worst, loss = run.scored.worst_loss, mean_and_spread(winner.values(ranking.worst_loss))
    over = f" (mean and standard deviation over {seeds} seeds)" if seeds > 1 else ""
    where = wording.stretch(worst.start, run.window, worst.span)
    where += wording.true_span(run.window, worst.span, data) + f" for seed {run.seed}" * bool(over)
    lead = f"{'The ' * run.logged}{winner.name} had the best worst window: a loss of {loss}{over}"
    if run.logged and not comparison.contenders[1:]:
        lead = f"Its worst window, wherever that may start, had a loss of {loss}"
    if run.rank_by != "worst_loss":
        name = run.rank_by.removeprefix("-")
        value = winner.measure * (-1 if run.rank_by[0] == "-" else 1)
        lead = f"{winner.name} had the best {name.replace('_', ' ')}: {number(value)}"
        where = f"with a loss of {loss}{over} in its worst window, {where}"
    lines = [f"{lead}, {where}."]
    for rival in comparison.best_of_each[1:] or comparison.contenders[1:2]:
        if rival.status == "ok":
            lines.append(_margin(winner, rival))
    if (regret := run.scored.worst_regret) and (bounds := _regret_interval(winner)):
        where = f", in the window from sample {regret.start:,}"
        if regret.span:
            where = f", {wording.stretch(regret.start, run.window, regret.span)}"
            where += wording.true_span(run.window, regret.span, data)
        where = "" if over else where
        lines.append(f"Its worst regret was {bounds}{where}. Comparator: {run.comparator}.")
        lines += _expected_regret(winner)
        lines.append(_meaning_of_regret(regret))
        lines += _in_wealth(run) if run.is_portfolio else []
    lines += [_metric(winner, name) for name in winner.metric_names]
    if not math.isfinite(winner.error().mean):  # Nothing is predicted, or has any weight.
        return lines
    if run.quantile:
        lines.append(_coverage(run, run.quantile, seeds))
    if names := baseline_names(run, classifies):
        others = wording.joined(
            [f"{error_text(winner.error(x).mean, run, classifies)} for {names[x]}" for x in names]
        )
        own = error_text(winner.error().mean, run, classifies)
        lines.append(f"Its {error_name(run, classifies)} was {own}, against {others}.")
    return lines + _offer(comparison, data)


def _expected_regret(winner: ranking.Contender) -> list[str]:
    if not (regret := winner.expected_regret):
        return []
    where = wording.stretch(regret.start, winner.runs[0].window, regret.span)
    return [
        f"That is the mean of the seeds' worst windows. The worst window of their mean, which "
        f"estimates the paper's equation 3, had {interval(regret.lower, regret.upper)}, {where}."
    ]


def _metric(contender: ranking.Contender, name: str) -> str:
    mean, lowest, highest = (
        mean_and_spread(contender.values(ranking.metric(name, field))) or "not a number"
        for field in ("mean", "lowest", "highest")
    )
    return f"Its {name} was {mean} overall, and from {lowest} to {highest} by window."


def _meaning_of_regret(regret: scores.WorstRegret) -> str:
    text = (
        "Regret is the loss beyond that of the fixed weights that were best in that window, in "
        "hindsight, on the features as they were scaled at the time. Those weights fit the "
        "window's noise too, so"
    )
    if not regret.lower > 0:
        return f"{text} it does not measure staleness. Nor does a regret below zero rule that out."
    if regret.noise is None:
        return f"{text} even a model that is right has some: it is no proof of staleness."
    share = (
        "all of it" if regret.noise >= regret.lower else f"{regret.noise / regret.lower:.0%} of it"
    )
    noise = number(regret.noise)
    return f"{text} even a model that is right would have up to about {noise}, or {share}."


def _coverage(run: records.RunSummary, quantile: float, seeds: int) -> str:
    error, which = run.scored.error, f" for seed {run.seed}" if seeds > 1 else ""
    text = (
        f"Its {error_name(run, False)}{which}, the share of labels at or below the prediction, was "
        f"{error.mean:.1%}, for an aim of {100 * quantile:g}%."
    )
    if error.start is None or not math.isfinite(error.worst):
        return text
    where = wording.stretch(error.start, run.window, error.span).removeprefix("in ")
    return f"{text} In the window furthest from that, {where}, it was {error.worst:.1%}."


def _in_wealth(run: records.RunSummary) -> list[str]:
    """Regret is the logarithm of a ratio of wealths."""
    regret = run.scored.worst_regret
    if not regret or not max(abs(regret.lower), abs(regret.upper)) < _LARGEST_EXPONENT:
        return []
    return [
        f"In wealth: over the {run.window:,} samples from "
        f"{wording.beginning(regret.start, regret.span)} (seed {run.seed}), the "
        "best portfolio in hindsight that is rebalanced to fixed shares ended with "
        f"{interval(math.exp(regret.lower), math.exp(regret.upper))} times the learner's wealth, "
        "from an equal start and without trading costs. No window"
        f"{' after the burn-in' if run.burn_in else ''} gave a lead beyond that."
    ]


def _no_winner(comparison: ranking.Comparison, data: records.DataDescription | None) -> str:
    if any(each.status == "pending" for each in comparison.contenders):
        return "There is no result yet: these runs have not seen a whole window."
    runs = [run for each in comparison.contenders for run in each.runs]
    lost = sum(run.status == "diverged" for run in runs)
    what = "Every run diverged."
    if lost < len(runs):
        what = f"No learner got through all its seeds: {lost:,} of {len(runs):,} runs diverged."
    if data and data.label_warning:
        return f"{what} See the warning about the labels' size."
    cures = ["smaller step_sizes"] if any(run.step_size for run in runs) else []
    cures += [] if data and data.scale in ("peak", "robust") else ["data.scale=peak"]
    return f"{what} Try {', or '.join(cures)}." if cures else what


def _regret_interval(contender: ranking.Contender) -> str:
    return interval(contender.mean(ranking.regret_lower), contender.mean(ranking.regret_upper))


def _margin(winner: ranking.Contender, rival: ranking.Contender) -> str:
    lead = rival.measure - winner.measure
    share = f" ({lead / rival.measure:.1%})" if winner.measure > 0 else ""
    paired = ranking.paired_differences(winner, rival)
    detail = ""
    if len(paired) > 1:
        low, high = _confidence_interval(paired)
        wins = sum(difference > 0 for difference in paired)
        detail = (
            f" Paired by seed: {mean_and_spread(paired)}, lower in {wins} of {len(paired)}. The "
            f"95% interval is {number(low)} to "
            f"{number(high)}{', so it may be chance' * bool(low <= 0)}."
        )
    word = "more" if winner.runs[0].rank_by.startswith("-") else "less"
    verdict = f"is {number(lead)}{share} {word} than" if lead else "ties with"
    return f"That {verdict} {rival.name}.{detail}"


def _confidence_interval(values: list[float]) -> tuple[float, float]:
    """Student's, for their mean."""
    from scipy import special  # Slow to load, and most reports have one seed.

    half = (
        special.stdtrit(len(values) - 1, 0.975) * statistics.stdev(values) / math.sqrt(len(values))
    )
    return statistics.fmean(values) - half, statistics.fmean(values) + half


def _offer(comparison: ranking.Comparison, data: records.DataDescription | None) -> list[str]:
    """The ensemble is too slow to be a default, and is what to try when linear models do badly."""
    winner, run = comparison.contenders[0], comparison.contenders[0].runs[0]
    if not data or data.format == "generated" or data.outputs or data.features > _MODEST_WIDTH:
        return []
    if run.logged or not run.mean_is or any(x.learner == "ensemble" for x in comparison.contenders):
        return []
    naive = {x: winner.error(x).mean for x in baseline_names(run, bool(data.classes))}
    if data.classes and naive.get("last_label", 1) < _SORTED * naive.get("running_guess", 0):
        return ["If the file was only sorted by class, add --config.data.shuffle=True."]
    least = min(naive.values(), default=0)
    text = "The data may not be linear. To try networks too, add --config.learners=auto,ensemble."
    return [text] * (winner.error().mean > _POOR * least > 0)


def share_of_seeds(contender: ranking.Contender) -> str:
    return f"{len(contender.diverged_runs)} of {len(contender.runs)}"


def table(comparison: ranking.Comparison, classifies: bool) -> tuple[list[str], list[list[str]]]:
    """The ranking's headings and rows, without columns that are empty."""
    rows = [_cells(each, classifies) for each in comparison.contenders]
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    headings = [name for name in names if any(row.get(name) for row in rows)]
    return headings, [[row.get(name, "") for name in headings] for row in rows]


def _cells(contender: ranking.Contender, classifies: bool) -> dict[str, str]:
    step = "" if contender.step_size is None else f"{contender.step_size:.3g}"
    cells = {"learner": contender.family, "step size": step}
    if contender.status == "pending":
        return cells | {"worst loss": "pending"}
    if contender.status == "diverged":
        if len(contender.runs) > 1:
            return cells | {"worst loss": f"{share_of_seeds(contender)} diverged"}
        run = contender.runs[0]
        return cells | {
            "worst loss": f"diverged at {run.diverged_on or format(run.diverged_at, ',')}"
        }
    runs, first = contender.runs, contender.runs[0].scored
    single, regret = len(runs) == 1, first.worst_regret
    tight = all(x.scored.worst_regret.converged for x in runs if x.scored.worst_regret)
    bound = statistics.fmean(
        math.nan if run.scored.bound is None else run.scored.bound for run in runs
    )
    error = error_text(contender.error().mean, runs[0], classifies)
    mean = contender.expected_regret
    cells |= {
        "worst loss": mean_and_spread(contender.values(ranking.worst_loss)),
        "from": wording.beginning(first.worst_loss.start, first.worst_loss.span) if single else "",
        "worst regret": _regret_interval(contender) + ("" if tight else " (not tight)"),
        "from ": wording.beginning(regret.start, regret.span) if single and regret else "",
        "expected regret": interval(mean.lower, mean.upper) if mean else "",
        "bound": number(bound),
        "mean loss": mean_and_spread(contender.values(lambda scores: scores.mean_loss)),
        "coverage" if runs[0].quantile else "error": error if runs[0].predicts else "",
        "AUC": "" if first.auc is None else f"{contender.mean(lambda x: x.auc or 0):.3f}",
    }
    for name in contender.metric_names:  # The spaces keep a user's name apart from ours.
        windows = (contender.mean(ranking.metric(name, end)) for end in ("lowest", "highest"))
        cells[f"  {name}"] = mean_and_spread(contender.values(ranking.metric(name)))
        cells[f"  {name} by window "] = " to ".join(filter(None, map(number, windows)))
    return cells


def status(summary: records.Summary) -> list[str]:
    """What a reader must know before any result: that it is partial, or skipped some data."""
    lines = []
    if not summary.complete:
        samples = max(run.samples for run in summary.runs)
        lines.append(
            f"These are the results so far, after {samples:,} samples: the stream has not ended. "
            "Run the same command to go on."
        )
    for data in filter(None, summary.groups):
        lines += [f"{data.name}: {count:,} {what}." for what, count in data.counts.items()]
    return list(dict.fromkeys(lines))


def data_of(
    comparison: ranking.Comparison, summary: records.Summary
) -> records.DataDescription | None:
    """The description of a comparison's data, once some of it has been read."""
    groups = (summary.groups[run.group] for each in comparison.contenders for run in each.runs)
    return next(filter(None, groups), None)
