"""`--config=FILE` and `--config.KEY=VALUE`, in any order, beside absl's own flags."""

import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

from absl import app, flags

from rolling_regret._core import errors, machine
from rolling_regret.config import config_file, keys, values

USAGE = """\
Streams data through online learners, and reports each one's worst window.

  rolling-regret --workdir=out
  rolling-regret --workdir=out --config.data.path=prices.csv
  rolling-regret --workdir=out --config=configs/mnist8m.py --config.window=10000

Run the same command again to resume. Ctrl-C saves and writes the report.
"""
_MISTAKE, _INTERRUPTED = 2, 130
_OUT_OF_MEMORY = (
    "out of memory, or of threads. What was saved is intact. Raise the limit, or use fewer runs or "
    "a smaller window."
)


class ConfigFlags(NamedTuple):
    """The config file, the overrides, and the arguments that are left for absl."""

    file: config_file.ConfigFile
    overrides: keys.Settings
    rest: list[str]

    @property
    def file_name(self) -> str | None:
        """The value of `--config`, if it was given."""
        return self.file.name if self.file.source else None


def run(program: Callable[[ConfigFlags], None], argv: Sequence[str]) -> None:
    """Parses the flags, calls the program, and exits. A user's mistake becomes one line."""
    try:
        given = split(argv)
        app.run(lambda _: program(given), given.rest, flags_parser=parse_rest)
    except Exception as error:
        if machine.ran_out(error):
            message = _OUT_OF_MEMORY
        elif isinstance(error, errors.InputError):
            message = errors.printable(str(error))
        else:
            raise
        print(f"rolling-regret: {message}", file=sys.stderr)
        sys.exit(_MISTAKE)
    except KeyboardInterrupt:
        print("rolling-regret: interrupted. Run the same command to go on.", file=sys.stderr)
        sys.exit(_INTERRUPTED)


def split(argv: Sequence[str]) -> ConfigFlags:
    """Takes the config's flags out of the arguments."""
    file_name, overrides, rest, waiting = None, {}, [], _with_flagfiles(argv)
    while waiting:
        argument = waiting.pop(0)
        name, has_value, value = argument.lstrip("-").partition("=")
        if not argument.startswith("-") or name.split(".")[0] not in ("config", "noconfig"):
            rest.append(argument)
            continue
        dotted = name.partition(".")[2]
        is_users = dotted.startswith(values.USER)
        key = keys.field_of(dotted) if "." in name and not is_users else None
        if not has_value:
            if waiting and not waiting[0].startswith("--"):
                value = waiting.pop(0)
            elif key and key.annotation in (bool, bool | None):
                value = str(not name.startswith("no"))
            else:
                raise errors.InputError(f"--{name} needs a value, as in --{name}=VALUE.")
        if is_users:
            overrides[dotted] = values.Text(value)
        elif key:
            overrides |= keys.parsed({dotted: value})
        else:
            file_name = value
    # Only now, as the file is likely to import JAX, and a mistyped key should not wait for that.
    file = config_file.ConfigFile() if file_name is None else config_file.ConfigFile.read(file_name)
    if any(isinstance(value, values.Text) for value in overrides.values()):
        overrides = values.with_user_types(overrides, file.config({}).settings())
    return ConfigFlags(file, overrides, rest)


def _with_flagfiles(argv: Sequence[str]) -> list[str]:
    """The arguments, with each `--flagfile` replaced by its lines."""
    try:
        return flags.FLAGS.read_flags_from_files(list(argv), force_gnu=True)
    except (flags.Error, UnicodeDecodeError) as error:
        cause = str(error).removeprefix("ERROR:: ")
        raise errors.InputError(f"A --flagfile cannot be read: {cause}.") from None


def parse_rest(argv: Sequence[str]) -> list[str]:
    """Parses absl's flags. A wrong one is a user's mistake like any other."""
    try:
        left = flags.FLAGS(list(argv))
    except flags.UnrecognizedFlagError as error:
        known = [*flags.FLAGS, *(f"config.{name}" for name in keys.KEYS)]
        hint = errors.suggestion(f"config.{error.flagname}", known[-len(keys.KEYS) :])
        hint = errors.suggestion(error.flagname, known[: -len(keys.KEYS)]) or hint
        raise errors.InputError(f"There is no flag --{error.flagname}.{hint} See --help.") from None
    except flags.Error as error:
        raise errors.InputError(f"{error} See --help.") from None
    if len(left) > 1:
        raise errors.InputError(
            f"Unexpected argument {left[1]!r}. Name a data file with --config.data.path=, and put "
            "a glob in quotes."
        )
    return left


def help_text(module: str) -> str:
    """The usage, a module's flags, and every key."""
    entries = [(f"--{x.name}", x.help) for x in flags.FLAGS.get_flags_for_module(module)]
    entries.append(("--config", "A config file. Without one, the defaults below apply."))
    entries += [(f"--config.{key}", meaning) for key, meaning in meanings().items()]
    entries.append(("--config.user.KEY", "A key of the config file's own."))
    width = min(os.get_terminal_size().columns if sys.stdout.isatty() else 100, 100)
    lines = (
        textwrap.fill(f"  {name:29} {text}", max(width, 60), subsequent_indent=" " * 32)
        for name, text in entries
    )
    return "\n".join([USAGE, *lines])


def meanings() -> dict[str, str]:
    """Each key's, with its choices and its default."""
    from rolling_regret.data import formats
    from rolling_regret.experiment import plan

    choices = plan.choices(config_file.ConfigFile()) | {
        "data.format": list(formats.BY_NAME),
        "model.name": [],
    }

    def meaning(key: str) -> str:
        field, names = keys.KEYS[key], ", ".join(choices.get(key, ()))
        default = ",".join(map(str, field.default)) if keys.is_list(key) else field.default
        parts = [*field.description.split(), names and f"From: {names}."]
        return " ".join(
            filter(None, [*parts, "" if default in (None, "") else f"Default: {default}."])
        )

    return {key: meaning(key) for key in keys.KEYS}
