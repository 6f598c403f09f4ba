"""Loads a config file: any of `get_config()`, `sweep(add[, config])`, `learners()`, `losses()`."""

import ast
import contextlib
import copy
import dataclasses
import inspect
import pathlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rolling_regret import errors
from rolling_regret.launch import keys

_ALWAYS_USED = frozenset({"*"})  # A star may import any name.


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """A file's text, which travels to a cluster's workers, and the argument after its colon."""

    path: str = "<default>"
    source: str = ""
    argument: str | None = None

    @classmethod
    def read(cls, name: str) -> "ConfigFile":
        path, colon, argument = name.partition(".py:")
        path += ".py" if colon else ""
        try:
            source = pathlib.Path(path).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise errors.InputError(f"The config file {path} cannot be read: {error}.") from error
        file = cls(path, source, argument if colon else None)
        if not {"get_config", "sweep", "learners", "losses"} & set(file._executed()):
            raise errors.InputError(
                f"{path} defines none of get_config, sweep, learners and losses."
            )
        return file

    @property
    def name(self) -> str:
        """What `read` takes to give this file."""
        return self.path if self.argument is None else f"{self.path}:{self.argument}"

    def settings(self, overrides: keys.Settings) -> keys.Settings:
        """The defaults, then the file's values, then the overrides."""
        get_config = self._executed().get("get_config", dict)
        with self.explained():
            config = get_config() if self.argument is None else get_config(self.argument)
            if not hasattr(config, "items"):
                raise TypeError(f"get_config() must return a ConfigDict, not {config!r}")
            return keys.defaults() | overridden(config, overrides)

    def sweep(self, overrides: keys.Settings) -> list[keys.Settings]:
        """The changes of each call to `add`; a single empty one without a sweep."""
        points: list[keys.Settings] = []

        def add(changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
            points.append(keys.parsed({**(changes or {}), **more}))

        sweep = self._executed().get("sweep", lambda add: add())
        config = (
            keys.as_config(self.settings(overrides)) if _required_arguments(sweep) == 2 else None
        )
        with self.explained():
            sweep(add) if config is None else sweep(add, config)
        if not points:
            raise errors.InputError(f"{self.path}: sweep(add) never calls add.")
        return points

    def learners(self) -> dict[str, Callable[[float], Any]]:
        with self.explained():
            return dict(self._executed().get("learners", dict)())

    def losses(self) -> dict[str, Callable[..., Any]]:
        """What `losses()` names. A file may also use that name for something else of its own."""
        function = self._executed().get("losses")
        if not inspect.isfunction(function) or _required_arguments(function):
            return {}
        with self.explained():
            found = function()
        return {x: y for x, y in found.items() if callable(y)} if isinstance(found, Mapping) else {}

    def source_of(self, function: str) -> str:
        """The code that a function depends on in this file, to notice a change on resuming."""
        return "\n".join(map(ast.unparse, _needed(ast.parse(self.source).body, function, _defined)))

    def imports_of(self, function: str) -> str:
        """What `source_of` leaves out: where the names that it uses are imported from."""
        body = ast.parse(self.source).body
        needed = _needed(body, function, lambda node: _defined(node) | set(_imported(node)))
        used = _ALWAYS_USED.union([function], *map(_mentioned, needed))
        covered = _needed(body, function, _defined)
        lines = []
        for statement in needed:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                lines += [f"{x} = {y}" for x, y in _imported(statement).items() if x in used]
            elif statement not in covered:
                lines.append(ast.unparse(statement))
        # Only the order of a name's own imports matters.
        return "\n".join(sorted(dict.fromkeys(lines), key=lambda line: line.split(" = ")[0]))

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turns an exception in the user's code into a message with its line."""
        try:
            yield
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == self.path]
            place = f"{self.path}, line {lines[-1]}" if lines else self.path
            kind = "" if isinstance(error, errors.InputError) else f"{type(error).__name__}: "
            raise errors.InputError(f"{place}: {kind}{' '.join(str(error).split())}") from error

    def _executed(self) -> dict[str, Any]:
        """A fresh namespace each time, so that nothing leaks from one file into the next."""
        namespace = {"__name__": __name__, "__file__": self.path}
        folder = str(pathlib.Path(self.path).expanduser().resolve().parent)
        sys.path.append(folder)  # A config may import its neighbours.
        try:
            with self.explained():
                exec(compile(self.source, self.path, "exec"), namespace)
        finally:
            sys.path.remove(folder)
        return namespace


def overridden(config: Any, overrides: keys.Settings) -> keys.Settings:
    """The checked values of a ConfigDict or dict after the overrides. It is left as it was."""
    config = copy.deepcopy(dict(config) if isinstance(config, Mapping) else config)
    for name, value in overrides.items():
        _set_if_present(config, name, value)
    return keys.parsed(config) | overrides


def _required_arguments(function: object) -> int:
    """An argument with a default is the file's own."""
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    return sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters)


def _needed(
    body: list[ast.stmt], function: str, defined: Callable[[ast.stmt], set[str]]
) -> list[ast.stmt]:
    """The statements that define a function, or in turn a name that such a statement mentions."""
    wanted = _ALWAYS_USED | {function}
    kept: list[ast.stmt] = []
    while kept != (found := [node for node in body if defined(node) & wanted]):
        kept = found
        wanted = wanted.union(*map(_mentioned, kept))
    return kept


def _imported(statement: ast.stmt) -> dict[str, str]:
    """The names that a statement at the top of a file imports, and what each stands for."""
    names: dict[str, str] = {}
    for node in () if isinstance(statement, ast.FunctionDef) else ast.walk(statement):
        if isinstance(node, ast.ImportFrom):
            names |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
        elif isinstance(node, ast.Import):
            for alias in node.names:
                module = alias.name if alias.asname else alias.name.partition(".")[0]
                names[alias.asname or module] = module
    return names


def _mentioned(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _defined(statement: ast.stmt) -> set[str]:
    """The names whose value a statement at the top of a file may set."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign):
        return set().union(*map(_mentioned, statement.targets))
    if isinstance(statement, ast.AnnAssign):
        return _mentioned(statement.target)
    return _mentioned(statement)


def _set_if_present(config: Any, name: str, value: Any) -> None:
    """Sets the file's own field, so that fields derived from it with `get_ref` follow."""
    section, _, field = name.rpartition(".")
    holder = config.get(section, {}) if section else config
    if field in holder and value is not None and hasattr(holder, "ignore_type"):
        with holder.ignore_type(), contextlib.suppress(TypeError):
            holder[field] = value
