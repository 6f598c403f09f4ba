"""Parses `--config=FILE` and `--config.KEY=VALUE`, in any order, beside absl's own flags."""

import os
import sys
import textwrap
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from absl import app, flags

from rolling_regret._core import errors, machine
from rolling_regret.cli import choices
from rolling_regret.config import config_file, keys, values

USAGE = """\
Streams data through online learners, and reports each one's worst window.

  rolling-regret --workdir=out
  rolling-regret --workdir=out --config.data.path=prices.csv
  rolling-regret --workdir=out --config=configs/mnist8m.py --config.window=10000

Run the same command again to resume. Ctrl-C saves and writes the report.
"""
_EXIT_MISTAKE = 2
_EXIT_INTERRUPTED = 130  # As a shell reports SIGINT.
_MIN_HELP_WIDTH = 60
_MAX_HELP_WIDTH = 100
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
        if self.file.source:
            return self.file.name
        return None


def run(program: Callable[[ConfigFlags], None], argv: Sequence[str]) -> None:
    """Parses the flags, calls the program, and exits. A user's mistake becomes one line."""
    try:
        given = split(argv)
        app.run(lambda _: program(given), given.rest, flags_parser=_parse_absl_flags)
    except Exception as error:
        if machine.ran_out(error):
            message = _OUT_OF_MEMORY
        elif isinstance(error, errors.InputError):
            message = errors.printable(str(error))
        else:
            raise
        print(f"rolling-regret: {message}", file=sys.stderr)
        sys.exit(_EXIT_MISTAKE)
    except KeyboardInterrupt:
        print("rolling-regret: interrupted. Run the same command to go on.", file=sys.stderr)
        sys.exit(_EXIT_INTERRUPTED)


def split(argv: Sequence[str]) -> ConfigFlags:
    """Takes the config's flags out of the arguments, and reads the config file."""
    file_name = None
    overrides: keys.Settings = {}
    rest = []
    remaining = _expand_flagfiles(argv)
    while remaining:
        argument = remaining.pop(0)
        name, has_value, value = argument.lstrip("-").partition("=")
        prefix, has_key, key = name.partition(".")
        if not argument.startswith("-") or prefix not in ("config", "noconfig"):
            rest.append(argument)
            continue
        is_user_key = key.startswith(values.USER)
        is_boolean = False
        if has_key and not is_user_key:
            is_boolean = keys.field_of(key).annotation in (bool, bool | None)
        if not has_value:
            value = _take_value(name, remaining, is_boolean)
        if is_user_key:
            overrides[key] = values.Text(value)
        elif has_key:
            overrides |= keys.parse_settings({key: value})
        else:
            file_name = value

    # Only now, as the file is likely to import JAX, and a mistyped key should not wait for that.
    file = config_file.ConfigFile()
    if file_name is not None:
        file = config_file.ConfigFile.read(file_name)
    if any(isinstance(value, values.Text) for value in overrides.values()):
        overrides = values.parse_user_flags(overrides, file.config({}).settings())
    return ConfigFlags(file, overrides, rest)


def _take_value(name: str, remaining: list[str], is_boolean: bool) -> str:
    """Finds the value of a flag without "=". If that is the next argument, it is removed."""
    if remaining and not remaining[0].startswith("--"):
        return remaining.pop(0)
    if is_boolean:
        return str(not name.startswith("no"))
    raise errors.InputError(f"--{name} needs a value, as in --{name}=VALUE.")


def _expand_flagfiles(argv: Sequence[str]) -> list[str]:
    """Replaces each `--flagfile` among the arguments by its lines."""
    try:
        return flags.FLAGS.read_flags_from_files(list(argv), force_gnu=True)
    except (flags.Error, UnicodeDecodeError) as error:
        cause = str(error).removeprefix("ERROR:: ")
        raise errors.InputError(f"A --flagfile cannot be read: {cause}.") from None


def _parse_absl_flags(argv: Sequence[str]) -> list[str]:
    """Parses absl's flags. A wrong one is a user's mistake like any other."""
    try:
        program, *positional = flags.FLAGS(list(argv))
    except flags.UnrecognizedFlagError as error:
        hint = _suggest_flag(error.flagname)
        raise errors.InputError(f"There is no flag --{error.flagname}.{hint} See --help.") from None
    except flags.Error as error:
        raise errors.InputError(f"{error} See --help.") from None
    if positional:
        raise errors.InputError(
            f"Unexpected argument {positional[0]!r}. Name a data file with --config.data.path=, "
            "and put a glob in quotes."
        )
    return [program]


def _suggest_flag(name: str) -> str:
    """Offers the nearest of absl's flags, or else the nearest config key."""
    config_flags = [f"config.{key}" for key in keys.KEYS]
    return errors.suggestion(name, flags.FLAGS) or errors.suggestion(f"config.{name}", config_flags)


def help_text(module: str) -> str:
    """Writes the help: the usage, the flags that a module defines, and every config key."""
    entries = [(f"--{flag.name}", flag.help) for flag in flags.FLAGS.get_flags_for_module(module)]
    entries.append(("--config", "A config file. Without one, the defaults below apply."))
    entries += [(f"--config.{key}", text) for key, text in describe_keys().items()]
    entries.append(("--config.user.KEY", "A key of the config file's own."))
    width = _MAX_HELP_WIDTH
    if sys.stdout.isatty():
        width = max(min(os.get_terminal_size().columns, _MAX_HELP_WIDTH), _MIN_HELP_WIDTH)
    lines = [
        textwrap.fill(f"  {name:29} {text}", width, subsequent_indent=" " * 32)
        for name, text in entries
    ]
    return "\n".join([USAGE, *lines])


def describe_keys() -> dict[str, str]:
    """Writes each config key's help, with its choices and its default."""
    return {key: _describe_key(key, choices.BY_KEY.get(key, ())) for key in keys.KEYS}


def _describe_key(key: str, names: Collection[str]) -> str:
    field = keys.KEYS[key]
    words = str(field.description).split()
    if names:
        words.append(f"From: {', '.join(names)}.")
    default = field.default
    if keys.is_list(key):
        default = ",".join(map(str, default))
    if default not in (None, ""):
        words.append(f"Default: {default}.")
    return " ".join(words)
