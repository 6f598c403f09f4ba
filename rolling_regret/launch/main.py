"""The `rolling-regret` command."""

import pathlib
import sys
from collections.abc import Sequence

from absl import app, flags, logging

from rolling_regret import errors
from rolling_regret.launch import flags as config_flags
from rolling_regret.launch import launcher, plan
from rolling_regret.report import page, terminal
from rolling_regret.results import files, stored

_WORKDIR = flags.DEFINE_string("workdir", None, "The folder for results and checkpoints. Required.")
_SCHEDULER = flags.DEFINE_string("scheduler", None, "A Dask scheduler to send the sweep to.")
_APPEND = flags.DEFINE_bool(
    "append", False, "On resuming, the piped data follows on from what was learnt before."
)
_REPORT_ONLY = flags.DEFINE_bool("report_only", False, "Redraw the report from stored results.")
_SAVE_SECONDS = flags.DEFINE_float(
    "save_seconds", launcher.SAVE_SECONDS, "The least time between checkpoints.", lower_bound=0
)

_MISTAKE, _INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command, and exits."""
    argv = list(sys.argv if argv is None else argv)
    if {"--help", "-help", "-h", "--helpshort"} & set(argv):
        print(config_flags.help_text(__name__))
        return
    try:
        given = config_flags.split(argv)
        app.run(lambda _: _launch(given), given.rest, flags_parser=config_flags.parse_rest)
    except errors.InputError as error:
        print(f"rolling-regret: {terminal.printable(str(error))}", file=sys.stderr)
        sys.exit(_MISTAKE)
    except MemoryError:
        print("rolling-regret: out of memory. Use fewer runs or a smaller window.", file=sys.stderr)
        sys.exit(_MISTAKE)
    except KeyboardInterrupt:
        print("rolling-regret: interrupted. Run the same command to go on.", file=sys.stderr)
        sys.exit(_INTERRUPTED)


def _launch(given: config_flags.ConfigFlags) -> None:
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(logging.WARNING)
    if not _WORKDIR.value:
        raise errors.InputError("Name a folder for the results, as in --workdir=out. See --help.")
    workdir = pathlib.Path(_WORKDIR.value).expanduser()
    if _REPORT_ONLY.value:
        _report(workdir)
        return
    planned = plan.make(given.file, given.overrides)
    with files.locked(workdir):
        launcher.run(
            planned,
            workdir,
            scheduler=_SCHEDULER.value,
            append=_APPEND.value,
            save_seconds=_SAVE_SECONDS.value,
        )
        _report(workdir)


def _report(workdir: pathlib.Path) -> None:
    results = stored.load(workdir)
    terminal.show(results)
    page.write(results)
    print(f"Report: {terminal.printable(str(workdir / files.REPORT))}")
