"""A second process, which loads matplotlib while the runs go on, and then draws half the figures.

Threads would not do: drawing holds Python's lock. If the process fails, only time is lost.
"""

import contextlib
import os
import pathlib
import subprocess
import sys
from collections.abc import Callable, Iterator

from rolling_regret import cores

# Sets it drawing a workdir's figures. The result waits for that, and says whether it succeeded.
Assistant = Callable[[pathlib.Path], Callable[[], bool]]


@contextlib.contextmanager
def started() -> Iterator[Assistant | None]:
    """None with one core, or if a config file has loaded matplotlib and may have set its style."""
    process = None
    if cores.usable() > 1 and "matplotlib" not in sys.modules:
        with contextlib.suppress(OSError):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Out of Ctrl-C's reach, as the report follows that.
            )
    if process is None:
        yield None
        return

    def assistant(workdir: pathlib.Path) -> Callable[[], bool]:
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin as pipe:
            pipe.write(os.fsencode(workdir.absolute()))
        return lambda: process.wait() == 0

    with process:
        try:
            yield assistant
        finally:
            process.kill()


def _main() -> None:
    from rolling_regret.report import page, style
    from rolling_regret.results import stored

    with style.applied():  # Loads the fonts and both backends.
        blank, _ = style.new_figure("")
        style.rendered(blank, "png"), style.rendered(blank, "pdf")
    if workdir := os.fsdecode(sys.stdin.buffer.read()):  # Empty if the command has died.
        page.draw_half(stored.load(workdir), 0)
    os._exit(0)  # Every file is on disk, and the command is waiting.


if __name__ == "__main__":
    _main()
