"""Upgrades the stored state of the monitoring of logged models from format 2.

Format 2 had two metrics, "audit" and "monitor", which kept rows and totals as the columns of
matrices. A workdir that was begun in format 1 has only the first.
"""

from collections.abc import Sequence

import jax
import numpy as np

from rolling_regret._core import migrate_audit, serialise
from rolling_regret._core.serialise import Arrays
from rolling_regret.metrics import base
from rolling_regret.monitoring import challenger_totals, cusum, cusum_detector, cusum_errors, slices

# The first columns of a period's row. The losses of the refits followed them.
_PERIOD_COLUMNS = (
    "start",
    "loss",
    "weight",
    "recoverable",
    "standard_error",
    "stale",
    "time",
    "end_time",
)
_SUMS = ("rows", "predicted", "residual", "slope", "variance", "squares")
_STRETCH_SUMS = ("rows", "predicted", "residual", "slope")
# Today's name of each of the detector's arrays whose content is unchanged, and its name then.
_DETECTOR_NAMES = {
    "sums/num_periods": "sums/periods",
    "sums/burstiness/latest": "sums/latest",
    "sums/variances": "sums/scales",
    "sums/has_negative_labels": "sums/signed",
    "sums/cusums": "sums/cusums",
    "sums/evidence": "sums/evidence",
    "sums/lasting": "sums/lasting",
    "sums/last_zero/period": "sums/since",
    "sums/last_zero/overall_effect": "sums/overall",
    "member_bits": "sampled",
    "sums/zero_times": "dates",
    "sums/stretch_times": "edges",
    "degraded_periods": "recovered",
}


def upgrade(states: Arrays, scope: base.Scope) -> Arrays:
    """Returns the states of a scope's metrics, such as "audit/0/0/position", in today's layout."""
    result = {
        name: values
        for name, values in states.items()
        if not name.startswith(("audit/", "monitor/"))
    }
    logged_runs = [run for run in scope.runs if run.logged]
    for index in range(len(logged_runs)):
        audit = serialise.under(f"audit/{index}/0", states)
        totals = serialise.under(f"audit/{index}/1", states)
        detector = serialise.under(f"monitor/{index}", states)
        setup = cusum_detector.setup_of(scope)
        result |= _within(f"monitor/{index}/audit", migrate_audit.upgrade(audit))
        result |= _within(f"monitor/{index}/totals", _upgrade_totals(totals))
        if detector:
            result |= _within(f"monitor/{index}/detector", _upgrade_detector(detector, setup))
        else:
            # The sums have missed the rows so far, so they begin with the next.
            fresh = cusum_detector.init(setup, start=int(audit["position"]))
            result |= serialise.to_arrays(fresh, f"monitor/{index}/detector")
    return result


def _upgrade_totals(old: Arrays) -> Arrays:
    """Names the audit's totals. A period that did not exist yet was a row of NaN."""
    new = serialise.to_arrays(challenger_totals.RunningTotals())
    new["num_periods"] = old["periods"]
    new["num_stale"] = np.array(round(old["sums"][_PERIOD_COLUMNS.index("stale")]))
    new |= _within("sums", _name_loss_sums(old["sums"]))
    for name in ("worst", "latest", "first_stale"):
        if not np.isnan(old[name]).all():
            new |= _within(name, _name_period(old[name]))
    if "streak" in old:
        # Each of the two counts filled a whole row.
        length, earlier_periods, first, sums = old["streak"]
        new["streak/length"] = np.array(int(length[0]))
        new["streak/earlier_periods"] = np.array(int(earlier_periods[0]))
        new |= _within("streak/first", _name_period(first))
        new |= _within("streak/sums", _name_loss_sums(sums))
    return new


def _name_period(row: np.ndarray) -> Arrays:
    totals, refit_losses = np.split(row, [len(_PERIOD_COLUMNS)])
    period = _name_rows(_PERIOD_COLUMNS, totals)
    period["start"] = period["start"].astype(int)
    period["stale"] = period["stale"].astype(bool)
    period["refit_losses"] = refit_losses
    return period


def _name_loss_sums(row: np.ndarray) -> Arrays:
    period = _name_period(row)
    return {name: period[name] for name in ("weight", "loss", "recoverable", "refit_losses")}


def _upgrade_detector(old: Arrays, setup: cusum_detector.DetectorSetup) -> Arrays:
    """Names the parts of the cumulative sums' state."""
    new = serialise.to_arrays(cusum_detector.init(setup, start=int(old["position"])))
    if "held" in old:
        new |= _within("buffer/rows", _name_held_rows(old["held"], setup))
    if old["sums/periods"] == 0:
        return new

    new |= {name: old[old_name] for name, old_name in _DETECTOR_NAMES.items()}
    new |= _within("slices/bands", _name_rows(("column", "low", "high"), old["parts/conditions"].T))
    new["slices/bands/column"] = new["slices/bands/column"].astype(int)
    new |= _within("slices", _name_rows(("main", "within"), old["parts/pairs"].T))
    new |= _within("sums/totals", _name_rows(_SUMS, old["sums/totals"]))
    new |= _within("sums/recent", _name_rows(_SUMS, old["sums/recent"]))
    new |= _within("sums/last_zero/totals", _name_rows(_SUMS, old["sums/before"]))
    new |= _within("sums/burstiness", _name_rows(("squared_jumps", "num_jumps"), old["sums/jumps"]))
    stretches = old["sums/stretches"].swapaxes(0, 1)
    new |= _within("sums/stretches", _name_rows(_STRETCH_SUMS, stretches))
    state = serialise.from_arrays(new, cusum_detector.init(setup))
    return serialise.to_arrays(_begin_new_sums(state, setup))


def _begin_new_sums(
    state: cusum_detector.DetectorState, setup: cusum_detector.DetectorSetup
) -> cusum_detector.DetectorState:
    """Adds the slices of blank categories, hours and weekdays, and the sums of the errors' sizes.

    Their columns come between the earlier ones and the prediction.
    """
    bands, main, within = state.slices
    first_new = bands.column.max()
    added = np.arange(first_new, len(setup.columns))
    is_of_prediction = bands.column == first_new
    every_slice = slices.Slices(
        bands=slices.Bands(
            column=np.append(np.where(is_of_prediction, len(setup.columns), bands.column), added),
            low=np.append(bands.low, np.full(len(added), 0.5)),
            high=np.append(bands.high, np.full(len(added), 1.5)),
        ),
        main=np.append(main, len(bands.column) + np.arange(len(added))),
        within=np.append(within, np.full(len(added), slices.ALL_ROWS)),
    )

    # The means gain only the times, as blanks that were always there would pass for new.
    is_blank = every_slice.flag_blanks(setup.columns)
    is_old = np.arange(every_slice.size) < len(main)
    of_means = every_slice.select(is_old | ~is_blank)

    def extend(values: np.ndarray) -> np.ndarray:
        """Gives an array that ends in `(slices, events)` zeros for the new slices."""
        if np.ndim(values) < 2:
            return values
        return np.insert(values, np.full(of_means.size - len(main), len(main)), 0, axis=-2)

    sums = jax.tree.map(extend, state.sums._replace(variances=np.zeros(0)))
    sums.burstiness.latest[len(main) :] = np.nan
    sums = cusum.restart(sums, np.arange(of_means.size)[:, None] >= len(main))
    return state._replace(
        slices=of_means,
        sums=sums._replace(variances=state.sums.variances),
        errors=cusum_errors.init(setup.events, every_slice, is_blank),
        member_bits=extend(state.member_bits),
    )


def _name_held_rows(held: np.ndarray, setup: cusum_detector.DetectorSetup) -> Arrays:
    """Splits the rows of the unfinished period. What was not kept of them is NaN."""
    num_events = len(setup.events.names)
    old_table = held[:, 2 : -2 * num_events]
    table = np.full((len(held), len(setup.columns) + 1), np.nan)
    table[:, : old_table.shape[1] - 1] = old_table[:, :-1]
    table[:, -1] = old_table[:, -1]
    return {
        "counts": held[:, 0] > 0,
        "time": held[:, 1],
        "table": table,
        "predicted": held[:, -2 * num_events : -num_events],
        "observed": held[:, -num_events:],
        "scores": np.full((len(held), setup.num_scores), np.nan),
        "labels": np.full((len(held), len(setup.events.error_names)), np.nan),
    }


def _name_rows(names: Sequence[str], rows: np.ndarray) -> Arrays:
    """Splits an array along its first axis. The parts are copied, so each is contiguous."""
    return {name: np.array(row) for name, row in zip(names, rows, strict=True)}


def _within(folder: str, arrays: Arrays) -> Arrays:
    return {f"{folder}/{name}": values for name, values in arrays.items()}
