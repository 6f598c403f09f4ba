"""Times whole commands, in units of `python -c "import jax, optax"`. They take turns."""

import compileall
import itertools
import os
import subprocess
import sys
from collections.abc import Sequence

from absl import app

import rolling_regret
from experiments import common

_ROUNDS = 3


def main(_: Sequence[str]) -> None:
    """Prints each process's least time."""
    common.print_machine("matplotlib")
    compileall.compile_dir(rolling_regret.__path__[0], quiet=1)  # As installing it would.
    weather = f"--config.data.path={common.real_path('weather')}"
    with common.scratch() as folder:
        new_folders = (folder / str(count) for count in itertools.count())

        def run_command(*arguments: str, status: int = 0, cold: bool = False) -> None:
            environment = os.environ | {
                "XDG_CACHE_HOME": str(next(new_folders) if cold else folder),
                "MPLCONFIGDIR": str(folder / "fonts"),  # The fonts are listed once for all.
            }
            call = common.command(next(new_folders), *arguments)
            done = subprocess.run(call, env=environment, capture_output=True)
            assert done.returncode == status, done.stderr.decode()

        processes = {
            "import": lambda: subprocess.check_call([sys.executable, "-c", "import jax, optax"]),
            "--help": lambda: run_command("--help"),
            "a mistyped key": lambda: run_command("--config.windwo=5", status=2),
            "weather.csv, with no compiled code": lambda: run_command(weather, cold=True),
            "weather.csv, again in a new workdir": lambda: run_command(weather),
            "the demo, with no compiled code": lambda: run_command(cold=True),
        }
        run_command(weather)  # This fills the caches.
        times = common.race(processes, _ROUNDS)
    rows = ((name, f"{x:.2f}", f"{x / times['import']:.2f}") for name, x in times.items())
    common.print_table(("process", "seconds", "imports"), rows)


if __name__ == "__main__":
    app.run(main)
