"""The `rolling-regret` command. JAX is loaded only once the flags are known to be right."""

import os
import pathlib
import sys
from collections.abc import Sequence
from logging import INFO, getLogger
from typing import TYPE_CHECKING

from absl import flags, logging

from rolling_regret._core import errors, machine
from rolling_regret.cli import flags as config_flags
from rolling_regret.config import keys

if TYPE_CHECKING:
    from rolling_regret.workdir import reader

_EXIT_DEGRADED = 3
_EXIT_UNCHECKED = 4
_WORKDIR = flags.DEFINE_string("workdir", None, "The folder for results and checkpoints. Required.")
_SCHEDULER = flags.DEFINE_string("scheduler", None, "A Dask scheduler to send the sweep to.")
_APPEND = flags.DEFINE_bool(
    "append", False, "On resuming, the piped data follows on from what was learnt before."
)
_OVERWRITE = flags.DEFINE_bool(
    "overwrite",
    False,
    "If the data or config has changed, start again. The old results stay until the new are whole.",
)
_ALERT = flags.DEFINE_bool(
    "alert",
    False,
    "Exit with status 3 if a logged model is degraded now, or 4 if its latest rows are unchecked.",
)
_REPORT_ONLY = flags.DEFINE_bool("report_only", False, "Redraw the report from stored results.")
_SAVE_SECONDS = flags.DEFINE_float(
    "save_seconds", keys.SAVE_SECONDS, "The least time between checkpoints.", lower_bound=0
)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command on these arguments, or on `sys.argv`, and exits."""
    argv = list(sys.argv if argv is None else argv)
    if {"--help", "-help", "-h", "--helpshort"} & set(argv):
        print(config_flags.help_text(__name__))
        return
    # On some processors, XLA logs a false error for all cached code (jax-ml/jax#38445).
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    config_flags.run(_run_command, argv)


def _run_command(given: config_flags.ConfigFlags) -> None:
    """Does what the parsed flags ask for."""
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(logging.WARNING)
        getLogger("rolling_regret").setLevel(INFO)  # It says which device does what.
    if not _WORKDIR.value:
        raise errors.InputError("Name a folder for the results, as in --workdir=out. See --help.")
    workdir = pathlib.Path(_WORKDIR.value).expanduser()

    from rolling_regret.workdir import files

    results = _redraw_report(workdir) if _REPORT_ONLY.value else _run_sweep(given, workdir)
    print(f"Report: {errors.printable(str(workdir / files.REPORT))}")
    if _ALERT.value:
        _exit_on_alert(results)


def _redraw_report(workdir: pathlib.Path) -> "reader.StoredResults":
    """Shows the stored results, and writes their report again."""
    from rolling_regret.report import page, terminal
    from rolling_regret.workdir import reader

    results = reader.load(workdir)
    results.check_curves()
    terminal.show(results.record)
    page.write(results)
    return results


def _run_sweep(given: config_flags.ConfigFlags, workdir: pathlib.Path) -> "reader.StoredResults":
    """Starts or resumes the config's runs, and reports them."""
    from rolling_regret.cli import compile_cache
    from rolling_regret.experiment import launcher, plan
    from rolling_regret.report import terminal
    from rolling_regret.workdir import migrate

    compile_cache.enable()
    fresh = plan.make(given.file, given.overrides) if _OVERWRITE.value else None
    with machine.one_blas_thread():
        results, _ = launcher.launch(
            plan.make(given.file, given.overrides, migrate.read_defaults(workdir)),
            workdir,
            overwrite_with=fresh,
            scheduler=_SCHEDULER.value,
            append=_APPEND.value,
            save_seconds=_SAVE_SECONDS.value,
            show=lambda results: terminal.show(results.record),
        )
    return results


def _exit_on_alert(results: "reader.StoredResults") -> None:
    """Exits with the status of `--alert` if a logged model is degraded, or cannot be checked."""
    audits = [run.audit for run in results.record.runs if run.audit]
    if not audits:
        raise errors.InputError("--alert needs a deployed model's predictions, in data.logged.")
    if any(audit.verdict == "degraded" for audit in audits):
        sys.exit(_EXIT_DEGRADED)
    if any(audit.unchecked for audit in audits):
        sys.exit(_EXIT_UNCHECKED)
