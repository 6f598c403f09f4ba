"""Times whole commands, in units of `python -c "import jax, optax"`. They take turns."""

import compileall
import itertools
import os
import pathlib
import subprocess
import sys
from collections.abc import Callable, Sequence

from absl import app

import rolling_regret
from experiments import common

_ROUNDS = 3


def main(_: Sequence[str]) -> None:
    common.print_machine("matplotlib")
    compileall.compile_dir(rolling_regret.__path__[0], quiet=1)  # As installing it would.
    with common.scratch() as folder:
        fresh = (folder / str(count) for count in itertools.count())

        def command(*arguments: str, status: int = 0, first: bool = False) -> Callable[[], object]:
            def run() -> None:
                cache = {"XDG_CACHE_HOME": str(next(fresh) if first else folder)}
                call = common.command(next(fresh), *arguments)
                done = subprocess.run(call, env=os.environ | cache | fonts, capture_output=True)
                assert done.returncode == status, done.stderr.decode()

            return run

        fonts = {"MPLCONFIGDIR": str(pathlib.Path(folder, "fonts"))}  # Listed once for all.
        weather = f"--config.data.path={common.real_path('weather')}"
        entrants = {
            "import": lambda: subprocess.check_call([sys.executable, "-c", "import jax, optax"]),
            "--help": command("--help"),
            "a mistyped key": command("--config.windwo=5", status=2),
            "weather.csv, with no compiled code": command(weather, first=True),
            "weather.csv, again in a new workdir": command(weather),
            "the demo, with no compiled code": command(first=True),
        }
        command(weather)()
        times = common.race(entrants, _ROUNDS)
    rows = ((name, f"{x:.2f}", f"{x / times['import']:.2f}") for name, x in times.items())
    common.print_table(("process", "seconds", "imports"), rows)


if __name__ == "__main__":
    app.run(main)
