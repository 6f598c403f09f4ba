"""Progress for a person: a bar on a terminal and plain lines elsewhere; and their Ctrl-C."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

from rich import console, progress

from rolling_regret.experiment import runner
from rolling_regret.metrics import monitor_records
from rolling_regret.report import audits, terminal
from rolling_regret.workdir import records

_LINE_SECONDS = 3.0
_GRACE_SECONDS = 1.0  # For so long after a signal, solves may still finish.


class ConsoleObserver(runner.Observer):
    """Reports on standard error."""

    def __init__(self) -> None:
        self._console = console.Console(stderr=True)
        columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn())
        self._bar = progress.Progress(
            *columns,
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("Starting", total=None)
        self._stopped_at = math.inf
        self._position = 0
        self._total: int | None = None
        self._next_line = time.monotonic() + 1  # A short first pass needs no line.
        self._said: list[str] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Shows the bar. A first Ctrl-C or SIGTERM asks to stop, and a second does so at once."""

        def on_signal(number: int, frame: object) -> None:
            if self.stopping():
                raise KeyboardInterrupt
            self._stopped_at = time.monotonic()
            with contextlib.suppress(OSError):  # Unbuffered, as the handler may interrupt a print.
                os.write(2, b"\nStopping: saving what is done. Repeat to quit now.\n")

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, on_signal))
            if not self._bar.disable:
                stack.enter_context(self._bar)
            yield

    def say(self, line: str) -> None:
        self._console.print(terminal.plain(line), soft_wrap=True)

    def stopping(self) -> bool:
        return self._stopped_at < math.inf

    def out_of_time(self) -> bool:
        return time.monotonic() > self._stopped_at + _GRACE_SECONDS

    def surveyed(self, rows: int) -> None:
        self._show(f"First pass: {rows:,} rows so far", 0, None)

    def started(self, description: records.DataDescription, position: int) -> None:
        self.describe(description)
        self._total, self._next_line = description.rows, 0.0
        if position:
            self.say(f"Resuming from sample {position:,}.")
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task("Compiling", total=self._total, completed=position)
        self._show_samples(position)

    def describe(self, description: records.DataDescription) -> None:
        """Prints what was understood, unless the group before was the same."""
        lines = terminal.description(description)
        for line in lines if lines != self._said else ():
            self.say(line)
        self._said = lines

    def advanced(self, position: int) -> None:
        self._show_samples(position)

    def audited(self, name: str, periods: list[monitor_records.Period]) -> None:
        for period in periods:
            self.say(f"{name}: {audits.verdict_line(period)}")

    def solved(self, solves: int) -> None:
        self._show(f"Certifying regret: {solves:,} solves", self._position, self._total)

    def _show_samples(self, position: int) -> None:
        self._position = position
        of = f" of {self._total:,}" if self._total else ""
        self._show(f"Learning: {position:,}{of} samples", position, self._total)

    def _show(self, text: str, done: int, total: int | None) -> None:
        self._bar.update(self._task, description=text, completed=done, total=total)
        if self._bar.disable and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            self.say(text)
