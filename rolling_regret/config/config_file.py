"""Loads a config file, which defines any of the `HOOKS`, and tells what each depends on."""

import ast
import contextlib
import copy
import dataclasses
import functools
import inspect
import pathlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rolling_regret._core import errors
from rolling_regret.config import keys

HOOKS = ("get_config", "sweep", "learners", "losses", "models", "streams")
_ALWAYS_USED = frozenset({"*"})  # A star may import any name.


class _Explained(errors.InputError):
    """It names its place in the file already."""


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
        if not set(HOOKS) & set(file._shared):
            lines = [f"{path} defines none of {errors.listing(HOOKS)}.", *file.near_misses()]
            raise errors.InputError(" ".join(lines))
        return file

    @property
    def name(self) -> str:
        """What `read` takes to give this file."""
        return self.path if self.argument is None else f"{self.path}:{self.argument}"

    def config(self, overrides: keys.Settings) -> keys.Config:
        """The defaults, then the file's values, then the overrides."""
        get_config = self._executed().get("get_config", dict)
        with self.explained():
            given = get_config() if self.argument is None else get_config(self.argument)
            if not hasattr(given, "items"):
                raise TypeError(f"get_config() must return a ConfigDict, not {given!r}")
            return keys.Config.of(overridden(given, overrides))

    def sweep(self, overrides: keys.Settings) -> list[keys.Settings]:
        """The changes of each call to `add`; a single empty one without a sweep."""
        points: list[keys.Settings] = []

        def add(changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
            points.append(keys.parsed({**(changes or {}), **more}))

        sweep = self._executed().get("sweep", lambda add: add())
        config = keys.as_config_dict(self.config(overrides)) if takes_config(sweep) else None
        with self.explained():
            sweep(add) if config is None else sweep(add, config)
        if not points:
            raise errors.InputError(f"{self.path}: sweep(add) never calls add.")
        return points

    def learners(self) -> dict[str, Callable[..., Any]]:
        return self._tables["learners"]

    def losses(self) -> dict[str, Callable[..., Any]]:
        return self._tables["losses"]

    def models(self) -> dict[str, Callable[..., Any]]:
        return self._tables["models"]

    def stream_names(self) -> list[str]:
        return list(self._tables["streams"])

    def streams(self) -> dict[str, Callable[..., Any]]:
        """From a fresh run of the file, so that an iterator at its top starts again."""
        return self._table(self._executed().get("streams"))

    def near_misses(self) -> list[str]:
        """A sentence for each function that nothing calls, and whose name is nearly a hook's."""
        unused = _unused_functions(self.source)
        lacking = [hook for hook in HOOKS if hook not in self._shared]
        lines = [
            f"{self.path} defines {name}(), which is never called.{hint}"
            for name in sorted(unused - set(HOOKS))
            if (
                hint := errors.suggestion(name.lower().removeprefix("get_"), lacking, 0.75)
                or errors.suggestion(f"get_{name.removeprefix('get_')}", lacking, 0.85)
            )
        ]
        return lines + [
            f"{self.path}: {hook} is ignored, unless {hook}() returns a dict of functions."
            for hook in ("losses", "models", "streams")
            if hook in unused and not self._tables[hook]
        ]

    @functools.cached_property
    def _shared(self) -> dict[str, Any]:
        """One run of the file serves all groups, whose functions then share compilations."""
        return self._executed()

    @functools.cached_property
    def _tables(self) -> dict[str, dict[str, Callable[..., Any]]]:
        tables = {x: self._table(self._shared.get(x)) for x in ("losses", "models", "streams")}
        namespace = self._shared
        with self.explained():
            return tables | {"learners": dict(namespace.get("learners", dict)())}

    def _table(self, function: object) -> dict[str, Callable[..., Any]]:
        """What a hook names. A file may also use a hook's name for something else of its own."""
        if not inspect.isfunction(function) or _required_arguments(function):
            return {}
        with self.explained():
            found = function()
        return {x: y for x, y in found.items() if callable(y)} if isinstance(found, Mapping) else {}

    def __reduce__(self) -> tuple[type, tuple[str, str, str | None]]:
        """Only the text travels."""
        return ConfigFile, (self.path, self.source, self.argument)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turns an exception in the user's code into a message with its line."""
        try:
            yield
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == self.path]
            if isinstance(error, _Explained):
                raise
            place = f"{self.path}, line {lines[-1]}" if lines else self.path
            kind = "" if isinstance(error, errors.InputError) else f"{type(error).__name__}: "
            raise _Explained(f"{place}: {kind}{' '.join(str(error).split())}") from error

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


def takes_config(function: object) -> bool:
    """Whether a sweep, or a learner, asks for the config after its first argument."""
    return _required_arguments(function) == 2


def _required_arguments(function: object) -> int:
    """An argument with a default is the file's own."""
    with contextlib.suppress(TypeError, ValueError):  # Not everything has a signature.
        parameters = inspect.signature(function).parameters.values()  # type: ignore[arg-type]
        return sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters)
    return 0


def _set_if_present(config: Any, name: str, value: Any) -> None:
    """Sets the file's own field, so that fields derived from it with `get_ref` follow."""
    *sections, field = name.split(".")
    holder = functools.reduce(lambda node, section: node.get(section, {}), sections, config)
    if field in holder and value is not None and hasattr(holder, "ignore_type"):
        with holder.ignore_type(), contextlib.suppress(TypeError):
            holder[field] = value


def source_of(source: str, function: str) -> str:
    """The code that a function depends on in this file, to notice a change on resuming."""
    return "\n".join(map(ast.unparse, _needed(ast.parse(source).body, function, _defined)))


def imports_of(source: str, function: str) -> str:
    """What `source_of` leaves out: where the names that it uses are imported from."""
    body = ast.parse(source).body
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


def _unused_functions(source: str) -> set[str]:
    """Those at its top that it never mentions."""
    tree = ast.parse(source)
    return {x.name for x in tree.body if isinstance(x, ast.FunctionDef)} - _mentioned(tree)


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
