"""A second process, which loads matplotlib while the runs go on, and then draws the report.

It forks for each figure. Threads would not do, as drawing holds Python's lock, and the command
cannot fork, as JAX has threads. If the process fails, only time is lost.
"""

import contextlib
import gc
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rolling_regret import frames
from rolling_regret._core import machine

if TYPE_CHECKING:
    from rolling_regret.results import stored

Draw = Callable[["stored.Results"], None]
_OBJECTS_PER_COLLECTION = 200_000
_JOBS_PER_CORE = 3  # Figures differ in cost, so with one each a core would idle at the end.


def unaided(results: "stored.Results") -> None:
    """Draws the report in this process."""
    from rolling_regret.report import page

    page.write(results)


@contextlib.contextmanager
def started() -> Iterator[Draw]:
    """It is not started with one core, or if a config file may have set matplotlib's style."""
    process = None
    if machine.usable_cores() > 1 and hasattr(os, "fork") and "matplotlib" not in sys.modules:
        with contextlib.suppress(OSError):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,  # It ends only with the last fork.
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Out of Ctrl-C's reach, as the report follows that.
            )
    if process is None:
        yield unaided
        return

    def draw(results: "stored.Results") -> None:
        process.communicate(os.fsencode(results.workdir.absolute()))
        if process.returncode:
            unaided(results)

    with process:
        try:
            yield draw
        finally:
            if process.returncode is None:
                with contextlib.suppress(OSError):  # It may have ended already.
                    os.killpg(process.pid, signal.SIGKILL)


class _Forks:
    """Runs each job in a copy of this process, and only a few for each core at once."""

    def __init__(self) -> None:
        self._running: list[int] = []

    def start(self, job: Callable[[], None]) -> Callable[[], None]:
        self._wait(leaving=_JOBS_PER_CORE * machine.usable_cores() - 1)
        if child := os.fork():
            self._running.append(child)
            return self._wait
        try:
            job()
            os._exit(0)
        finally:
            os._exit(1)

    def _wait(self, leaving: int = 0) -> None:
        while len(self._running) > leaving:
            if os.waitpid(self._running.pop(0), 0)[1]:
                raise ChildProcessError


def _main() -> None:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    frames.hide_pandas()
    import jinja2  # noqa: F401
    import pyarrow.parquet  # noqa: F401

    from rolling_regret.report import page, style
    from rolling_regret.results import stored

    with style.applied():  # Loads the fonts and both backends.
        blank, _ = style.new_figure("")
        style.rendered(blank, "png"), style.rendered(blank, "pdf")
    gc.freeze()  # Or each fork would copy every page that a collection visits.
    if workdir := os.fsdecode(sys.stdin.buffer.read()):  # Empty if the command has died.
        page.write(stored.load(workdir), _Forks().start)
    os._exit(0)  # Every file is on disk, and the command is waiting.


if __name__ == "__main__":
    _main()
