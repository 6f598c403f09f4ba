"""The `rolling-regret` command. JAX is loaded only once the flags are known to be right."""

import functools
import os
import pathlib
import sys
from collections.abc import Sequence
from logging import INFO, getLogger
from typing import Any

from absl import flags, logging

from rolling_regret._core import errors
from rolling_regret.cli import flags as config_flags
from rolling_regret.config import keys

_DEGRADED = 3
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
_ALERT = flags.DEFINE_bool("alert", False, "Exit with status 3 if a logged model is degraded now.")
_REPORT_ONLY = flags.DEFINE_bool("report_only", False, "Redraw the report from stored results.")
_SAVE_SECONDS = flags.DEFINE_float(
    "save_seconds", keys.SAVE_SECONDS, "The least time between checkpoints.", lower_bound=0
)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command, and exits."""
    argv = list(sys.argv if argv is None else argv)
    if {"--help", "-help", "-h", "--helpshort"} & set(argv):
        print(config_flags.help_text(__name__))
        return
    # On some processors, XLA logs a false error for all cached code (jax-ml/jax#38445).
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    config_flags.run(_launch, argv)


def _launch(given: config_flags.ConfigFlags) -> None:
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(logging.WARNING)
        getLogger("rolling_regret").setLevel(INFO)  # It says which device does what.
    if not _WORKDIR.value:
        raise errors.InputError("Name a folder for the results, as in --workdir=out. See --help.")
    workdir = pathlib.Path(_WORKDIR.value).expanduser()

    from rolling_regret._core import machine
    from rolling_regret.cli import compile_cache
    from rolling_regret.experiment import launcher, overwriting, plan
    from rolling_regret.report import page, terminal
    from rolling_regret.workdir import files, migrate, stored

    if _REPORT_ONLY.value:
        results = stored.load(workdir)
        results.check_curves()
        terminal.show(results.record)
        page.write(results)
    else:
        compile_cache.enable()
        launch: Any = launcher.launch
        if _OVERWRITE.value:
            launch = functools.partial(overwriting.launch, plan.make(given.file, given.overrides))
        with machine.one_blas_thread():
            results, _ = launch(
                plan.make(given.file, given.overrides, migrate.defaults(workdir)),
                workdir,
                scheduler=_SCHEDULER.value,
                append=_APPEND.value,
                save_seconds=_SAVE_SECONDS.value,
                show=lambda results: terminal.show(results.record),
            )
    print(f"Report: {errors.printable(str(workdir / files.REPORT))}")
    audits = [run.audit for run in results.record.runs if run.audit]
    if _ALERT.value and not audits:
        raise errors.InputError("--alert needs a deployed model's predictions, in data.logged.")
    if _ALERT.value and any(audit.verdict == "degraded" for audit in audits):
        sys.exit(_DEGRADED)
