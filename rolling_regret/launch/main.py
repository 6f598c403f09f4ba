"""The `rolling-regret` command. JAX is loaded only once the flags are known to be right."""

import atexit
import functools
import gc
import os
import pathlib
import sys
from collections.abc import Sequence

from absl import flags, logging

from rolling_regret import frames
from rolling_regret._core import errors
from rolling_regret.launch import flags as config_flags
from rolling_regret.launch import keys
from rolling_regret.report import assistant

_OBJECTS_PER_COLLECTION = 50_000
_WORKDIR = flags.DEFINE_string("workdir", None, "The folder for results and checkpoints. Required.")
_SCHEDULER = flags.DEFINE_string("scheduler", None, "A Dask scheduler to send the sweep to.")
_APPEND = flags.DEFINE_bool(
    "append", False, "On resuming, the piped data follows on from what was learnt before."
)
_REPORT_ONLY = flags.DEFINE_bool("report_only", False, "Redraw the report from stored results.")
_SAVE_SECONDS = flags.DEFINE_float(
    "save_seconds", keys.SAVE_SECONDS, "The least time between checkpoints.", lower_bound=0
)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command, and exits."""
    if own_process := argv is None:  # It would spend a tenth of a short run on collecting.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)
    argv = list(sys.argv if argv is None else argv)
    if {"--help", "-help", "-h", "--helpshort"} & set(argv):
        print(config_flags.help_text(__name__))
        return
    # On some processors, XLA logs a false error for all cached code (jax-ml/jax#38445).
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    config_flags.run(functools.partial(_launch, own_process=own_process), argv)


def _launch(given: config_flags.ConfigFlags, own_process: bool) -> None:
    if own_process and not (given.file_name or _SCHEDULER.value):
        frames.hide_pandas()
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(logging.WARNING)
    if not _WORKDIR.value:
        raise errors.InputError("Name a folder for the results, as in --workdir=out. See --help.")
    workdir = pathlib.Path(_WORKDIR.value).expanduser()
    with assistant.started() as draw:
        _run(given, workdir, draw)


def _run(given: config_flags.ConfigFlags, workdir: pathlib.Path, draw: assistant.Draw) -> None:
    import threadpoolctl

    from rolling_regret.launch import compile_cache, launcher, plan
    from rolling_regret.report import terminal
    from rolling_regret.results import files, stored

    if _REPORT_ONLY.value:
        results = stored.load(workdir)
        results.check_curves()
        terminal.show(results)
        draw(results)
    else:
        compile_cache.enable()
        # BLAS threads spin while they wait, which starves them and all else on a busy machine.
        with threadpoolctl.threadpool_limits(1, user_api="blas"):
            launcher.launch(
                plan.make(given.file, given.overrides),
                workdir,
                scheduler=_SCHEDULER.value,
                append=_APPEND.value,
                save_seconds=_SAVE_SECONDS.value,
                show=terminal.show,
                draw=draw,
            )
    print(f"Report: {errors.printable(str(workdir / files.REPORT))}")
