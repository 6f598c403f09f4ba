"""Shows a person a run's progress, and stops the run when they ask.

Progress is a bar on a terminal, and plain lines elsewhere.
"""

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
from rolling_regret.workdir import summaries

_SECONDS_TO_FIRST_LINE = 1.0  # A short first pass needs no line.
_SECONDS_BETWEEN_LINES = 3.0
_GRACE_SECONDS = 1.0  # For so long after a signal, solves may still finish.
_STANDARD_ERROR = 2  # Its file descriptor.


class ConsoleObserver(runner.Observer):
    """Reports a run's progress on standard error."""

    def __init__(self) -> None:
        self._console = console.Console(stderr=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("Starting", total=None)
        self._position = 0
        self._total: int | None = None
        self._last_description: list[str] = []
        # These are times on the monotonic clock.
        self._stopped_at = math.inf
        self._next_line_at = time.monotonic() + _SECONDS_TO_FIRST_LINE

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Shows the bar. A first Ctrl-C or SIGTERM asks to stop, and a second does so at once."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous_handler = signal.signal(number, self._handle_signal)
                    stack.callback(signal.signal, number, previous_handler)
            if not self._bar.disable:
                stack.enter_context(self._bar)
            yield

    def describe(self, description: summaries.DataDescription) -> None:
        """Prints what was understood of the data, unless the group before was the same."""
        lines = terminal.describe_data(description)
        if lines != self._last_description:
            for line in lines:
                self.say(line)
        self._last_description = lines

    def say(self, line: str) -> None:
        self._console.print(terminal.escape(line), soft_wrap=True)

    def stopping(self) -> bool:
        return self._stopped_at < math.inf

    def out_of_time(self) -> bool:
        return time.monotonic() > self._stopped_at + _GRACE_SECONDS

    def on_survey(self, rows: int) -> None:
        self._show_progress(f"First pass: {rows:,} rows so far", done=0, total=None)

    def on_start(self, description: summaries.DataDescription, position: int) -> None:
        self.describe(description)
        if position:
            self.say(f"Resuming from sample {position:,}.")
        self._total = description.rows
        self._next_line_at = 0.0
        # A new task forgets the speed of the last.
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task("Compiling", total=self._total, completed=position)
        self._show_samples(position)

    def on_progress(self, position: int) -> None:
        self._show_samples(position)

    def on_periods(self, name: str, periods: list[monitor_records.Period]) -> None:
        for period in periods:
            self.say(f"{name}: {audits.describe_period(period)}")

    def on_solves(self, solves: int) -> None:
        self._show_progress(f"Certifying regret: {solves:,} solves", self._position, self._total)

    def on_lengths(self, share: float) -> None:
        self._show_progress(f"Certifying every length: {share:.0%}", round(100 * share), 100)

    def _handle_signal(self, number: int, frame: object) -> None:
        if self.stopping():
            raise KeyboardInterrupt
        self._stopped_at = time.monotonic()
        with contextlib.suppress(OSError):  # Unbuffered, as the handler may interrupt a print.
            os.write(_STANDARD_ERROR, b"\nStopping: saving what is done. Repeat to quit now.\n")

    def _show_samples(self, position: int) -> None:
        self._position = position
        count = f"{position:,} of {self._total:,}" if self._total else f"{position:,}"
        self._show_progress(f"Learning: {count} samples", position, self._total)

    def _show_progress(self, text: str, done: int, total: int | None) -> None:
        self._bar.update(self._task, description=text, completed=done, total=total)
        if self._bar.disable and time.monotonic() >= self._next_line_at:
            self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
            self.say(text)
