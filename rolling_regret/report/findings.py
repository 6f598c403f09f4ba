"""Puts a comparison's answer into sentences: who won, where it did worst, and by how much."""

import math

from rolling_regret.metrics import scores
from rolling_regret.report import wording
from rolling_regret.report.wording import format_number
from rolling_regret.workdir import across_streams, ranking, summaries

_MAX_ENSEMBLE_FEATURES = 256  # The ensemble is not suggested for wider data.
_POOR_ERROR_RATIO = 0.75  # An error above this share of a naive baseline's is poor.
# Rows look sorted by class if the last label errs less than this share as often as the majority.
_SORTED_ERROR_RATIO = 1 / 20
_MAX_EXPONENT = 700  # `math.exp` overflows soon after.


def data_of(
    comparison: ranking.Comparison, summary: summaries.Summary
) -> summaries.DataDescription | None:
    """Returns the description of a comparison's data, once some of it has been read."""
    return next(iter(_descriptions(comparison, summary)), None)


def _descriptions(
    comparison: ranking.Comparison, summary: summaries.Summary
) -> list[summaries.DataDescription]:
    groups = [summary.groups[run.group] for run in comparison.runs]
    return [data for data in groups if data]


def describe_status(summary: summaries.Summary) -> list[str]:
    """Says what a reader must know before any result: that it is partial, or skipped some data."""
    lines = []
    if not summary.complete:
        samples = max(run.samples for run in summary.runs)
        lines.append(
            f"These are the results so far, after {samples:,} samples: the stream has not ended. "
            "Run the same command to go on."
        )
    for data in summary.groups:
        if data:
            lines += [f"{data.name}: {count:,} {what}." for what, count in data.counts.items()]
    return list(dict.fromkeys(lines))


def describe_outliers(comparison: ranking.Comparison, summary: summaries.Summary) -> str | None:
    """Says how many rows the ranking leaves out, if it leaves out any."""
    winner = comparison.winner
    if winner is None or not winner.ranks_without_outliers:
        return None
    counts = {data.num_outliers for data in _descriptions(comparison, summary)}
    count = max(counts, default=0)
    rows = "1 outlying row" if count == 1 else f"{count:,} outlying rows"
    if not count:  # Only labels and weights are counted.
        rows = "the rows with an outlying feature"
    elif len(counts) > 1:  # The seeds have streams of their own.
        rows = f"up to {rows}"
    sentence = f"The ranking leaves out {rows}"
    if winner.rank_by != winner.runs[0].rank_by:
        sentence += ", and so goes by worst window loss in place of regret"
    return f"{sentence}; a figure is of all rows unless it says otherwise."


def describe_passed_over(comparison: ranking.Comparison) -> str | None:
    """Says why a run is not the winner, if it would be by its worst window alone."""
    winner = comparison.winner
    passed_over = comparison.passed_over
    if winner is None or not passed_over or passed_over[0].measure >= winner.measure:
        return None
    idle = passed_over[0]
    measure = ranking.without_outliers("mean_loss")
    idle_loss = format_number(idle.mean(measure))
    return (
        f"{idle.name} had a better worst window, but is passed over as it has not learnt: it did "
        "more like a trivial predictor than like the best run, with a mean loss of "
        f"{idle_loss} for the winner's {format_number(winner.mean(measure))}."
    )


def describe_answer(
    comparison: ranking.Comparison, data: summaries.DataDescription | None
) -> list[str]:
    """Says who won, where its worst window was, and by how much. The first line can stand alone."""
    winner = comparison.winner
    if winner is None:
        return [_explain_no_winner(comparison, data)]
    run = winner.runs[0]

    lines = [_announce_winner(winner, len(comparison.contenders) > 1, data)]
    if winner.ranks_without_outliers:
        name = winner.rank_by.replace("_", " ")
        lines.append(f"Without the outliers, its {name} was {format_number(winner.measure)}.")
    rivals = comparison.best_of_each[1:] or comparison.contenders[1:2]
    lines += [_describe_margin(winner, rival) for rival in rivals if rival.status == "ok"]
    if winner.skips_start:
        overall = wording.format_spread(winner.values(ranking.worst_loss))
        lines.append(
            f"The windows that begin in the first {run.window:,} samples mostly show who starts "
            f"fastest, so they are not ranked. With them, its worst window lost {overall}."
        )
    lines += _describe_regret(winner, data)
    lines += [_describe_metric(winner, name) for name in winner.metric_names]
    if not math.isfinite(winner.error().mean):  # Nothing is predicted, or has any weight.
        return lines
    if run.quantile:
        lines.append(_describe_coverage(winner, run.quantile))
    lines += _compare_with_baselines(winner, classifies=bool(data and data.classes))
    if data:
        lines += suggest_next_run(comparison, data)
    return lines


def _explain_no_winner(
    comparison: ranking.Comparison, data: summaries.DataDescription | None
) -> str:
    if any(contender.status == "pending" for contender in comparison.contenders):
        return "There is no result yet: these runs have not seen a whole window."
    runs = comparison.runs
    diverged = sum(run.status == "diverged" for run in runs)
    if diverged == len(runs):
        cause = "Every run diverged."
    else:
        cause = (
            f"No learner got through all its seeds: {diverged:,} of {len(runs):,} runs diverged."
        )
    if data and data.label_warning:
        return f"{cause} See the warning about the labels' size."

    remedies = []
    if any(run.step_size for run in runs):
        remedies.append("smaller step_sizes")
    if data is None or data.scale not in ("peak", "robust"):
        remedies.append("data.scale=peak")
    if not remedies:
        return cause
    return f"{cause} Try {', or '.join(remedies)}."


def _announce_winner(
    winner: ranking.Contender, has_rivals: bool, data: summaries.DataDescription | None
) -> str:
    """Names the winner, what it won by, and its worst window. The figures are of all rows."""
    run = winner.runs[0]
    worst = winner.worst_window(run)
    loss = wording.format_spread([winner.worst_window(each).value for each in winner.runs])
    where = wording.format_window(worst.start, run.window, worst.span)
    where += wording.format_duration(run.window, worst.span, data)
    if len(winner.runs) > 1:
        loss += f" (mean and standard deviation over {len(winner.runs)} seeds)"
        where += f" for seed {run.seed}"

    if winner.rank_by != "worst_loss":
        name = winner.rank_by.removeprefix("-").replace("_", " ")
        value = winner.mean(ranking.ranked_by(winner.rank_by))
        if winner.rank_by.startswith("-"):
            value = -value
        return (
            f"{winner.name} had the best {name}: {format_number(value)}, "
            f"with a loss of {loss} in its worst window, {where}."
        )
    if run.logged and not has_rivals:
        loss = wording.format_spread(winner.values(ranking.worst_loss))
        return f"Its worst window, wherever that may start, had a loss of {loss}, {where}."
    subject = f"The {winner.name}" if run.logged else winner.name
    which = "worst window after the start" if winner.skips_start else "worst window"
    return f"{subject} had the best {which}: a loss of {loss}, {where}."


def _describe_margin(winner: ranking.Contender, rival: ranking.Contender) -> str:
    """Says how far the winner leads a rival, and with several seeds whether that may be chance."""
    lead = rival.measure - winner.measure
    if lead < 0 and not rival.has_learnt:
        return f"{rival.name} has not learnt, so its worst window is no rival."
    if lead:
        amount = format_number(lead)
        if winner.measure > 0:
            amount += f" ({lead / rival.measure:.1%})"
        direction = "more" if winner.rank_by.startswith("-") else "less"
        text = f"That is {amount} {direction} than {rival.name}."
    else:
        text = f"That ties with {rival.name}."

    differences = ranking.paired_differences(winner, rival)
    if len(differences) < 2:
        return text
    mean, half_width = across_streams.estimate(differences)
    low = mean - half_width
    high = mean + half_width
    wins = sum(difference > 0 for difference in differences)
    text += (
        f" Paired by seed: {wording.format_spread(differences)}, lower in {wins} of "
        f"{len(differences)}. The 95% interval is {format_number(low)} to {format_number(high)}"
    )
    if low <= 0:
        text += ", so it may be chance"
    return f"{text}."


def _describe_regret(
    winner: ranking.Contender, data: summaries.DataDescription | None
) -> list[str]:
    """Gives the winner's worst regret and what it means, if it has one."""
    run = winner.runs[0]
    regret = run.scored.worst_regret
    bounds = wording.format_regret(winner)
    if not regret or not bounds:
        return []
    if len(winner.runs) > 1:  # Each seed has a worst window of its own.
        where = ""
    elif regret.span:
        where = f", {wording.format_window(regret.start, run.window, regret.span)}"
        where += wording.format_duration(run.window, regret.span, data)
    else:
        where = f", in the window from sample {regret.start:,}"

    lines = [f"Its worst regret was {bounds}{where}. Comparator: {run.comparator}."]
    if winner.expected_regret:
        lines.append(_describe_expected_regret(winner.expected_regret, run.window))
    lines.append(_explain_regret(regret))
    if run.is_portfolio and max(abs(regret.lower), abs(regret.upper)) < _MAX_EXPONENT:
        lines.append(_describe_wealth(run, regret))
    return lines


def _describe_expected_regret(regret: scores.WorstRegret, window: int) -> str:
    bounds = wording.format_interval(regret.lower, regret.upper)
    where = wording.format_window(regret.start, window, regret.span)
    return (
        "That is the mean of the seeds' worst windows. The worst window of their mean, which "
        f"estimates the paper's equation 3, had {bounds}, {where}."
    )


def _explain_regret(regret: scores.WorstRegret) -> str:
    """Says what regret is, and how much of it noise alone would give."""
    text = (
        "Regret is the loss beyond that of the fixed weights that were best in that window, in "
        "hindsight, on the features as they were scaled at the time. Those weights fit the "
        "window's noise too, so"
    )
    if not regret.lower > 0:
        return f"{text} it does not measure staleness. Nor does a regret below zero rule that out."
    if regret.noise is None:
        return f"{text} even a model that is right has some: it is no proof of staleness."
    share = "all" if regret.noise >= regret.lower else f"{regret.noise / regret.lower:.0%}"
    noise = format_number(regret.noise)
    return f"{text} even a model that is right would have up to about {noise}, or {share} of it."


def _describe_wealth(run: summaries.RunSummary, regret: scores.WorstRegret) -> str:
    """Tells a portfolio's regret as the ratio of wealths whose logarithm it is."""
    start = wording.format_start(regret.start, regret.span)
    ratio = wording.format_interval(math.exp(regret.lower), math.exp(regret.upper))
    no_window = "No window after the burn-in" if run.burn_in else "No window"
    return (
        f"In wealth: over the {run.window:,} samples from {start} (seed {run.seed}), the best "
        f"portfolio in hindsight that is rebalanced to fixed shares ended with {ratio} times the "
        f"learner's wealth, from an equal start and without trading costs. {no_window} gave a "
        "lead beyond that."
    )


def _describe_metric(contender: ranking.Contender, name: str) -> str:
    def format_field(field: str) -> str:
        values = contender.values(ranking.metric(name, field))
        return wording.format_spread(values) or "not a number"

    return (
        f"Its {name} was {format_field('mean')} overall, and from {format_field('lowest')} to "
        f"{format_field('highest')} by window."
    )


def _describe_coverage(winner: ranking.Contender, quantile: float) -> str:
    run = winner.runs[0]
    coverage = run.scored.error
    name = wording.error_name(run, classifies=False)
    if len(winner.runs) > 1:
        name += f" for seed {run.seed}"
    text = (
        f"Its {name}, the share of labels at or below the prediction, was "
        f"{coverage.mean:.1%}, for an aim of {100 * quantile:g}%."
    )
    if coverage.start is None or not math.isfinite(coverage.worst):
        return text
    where = wording.format_window(coverage.start, run.window, coverage.span).removeprefix("in ")
    return f"{text} In the window furthest from that, {where}, it was {coverage.worst:.1%}."


def _compare_with_baselines(winner: ranking.Contender, classifies: bool) -> list[str]:
    run = winner.runs[0]
    baselines = [
        f"{wording.format_error(winner.fair_error(key).mean, run, classifies)} for {name}"
        for key, name in wording.baseline_names(run, classifies).items()
    ]
    if not baselines:
        return []
    subject = "Without the outliers, its" if winner.compares_without_outliers else "Its"
    name = wording.error_name(run, classifies)
    error = wording.format_error(winner.fair_error().mean, run, classifies)
    return [f"{subject} {name} was {error}, against {wording.join_with_and(baselines)}."]


def suggest_next_run(comparison: ranking.Comparison, data: summaries.DataDescription) -> list[str]:
    """Suggests a shuffle, or the ensemble, if the linear models did badly.

    The ensemble is too slow to be a default.
    """
    winner = comparison.contenders[0]
    run = winner.runs[0]
    if data.format == "generated" or data.outputs or data.features > _MAX_ENSEMBLE_FEATURES:
        return []
    has_ensemble = any(contender.learner == "ensemble" for contender in comparison.contenders)
    if run.logged or not run.mean_is or has_ensemble or not math.isfinite(winner.error().mean):
        return []

    naive = {
        key: winner.fair_error(key).mean for key in wording.baseline_names(run, bool(data.classes))
    }
    looks_sorted = naive.get("last_label", 1) < _SORTED_ERROR_RATIO * naive.get("running_guess", 0)
    if data.classes and looks_sorted:
        return ["If the file was only sorted by class, add --config.data.shuffle=True."]
    if winner.fair_error().mean > _POOR_ERROR_RATIO * min(naive.values(), default=0) > 0:
        return [
            "The data may not be linear. To try networks too, add --config.learners=auto,ensemble."
        ]
    return []
