"""Loads a config file, and finds the code in it that each of its hooks depends on.

A config file is Python. Its hooks are the functions that it defines under the names in `HOOKS`.
"""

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
from typing import Any, NamedTuple

from rolling_regret._core import errors
from rolling_regret.config import keys

HOOKS = ("get_config", "sweep", "learners", "losses", "models", "streams")
_ALWAYS_USED = frozenset({"*"})  # A star may import any name.


class _LocatedError(errors.InputError):
    """An error whose message already says where in the file it arose."""


class _Registries(NamedTuple):
    """The functions that a file offers by name, under the hook that returns them."""

    losses: dict[str, Callable]
    models: dict[str, Callable]
    streams: dict[str, Callable]
    learners: dict[str, Callable]


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """A config file. The default one is empty, and so gives the default config.

    Attributes:
        path: Where it was read from.
        source: Its text, which is what travels to a cluster's workers.
        argument: What followed the colon in `file.py:argument`, for its `get_config`.
    """

    path: str = "<default>"
    source: str = ""
    argument: str | None = None

    @classmethod
    def read(cls, name: str) -> "ConfigFile":
        """Reads and runs `file.py` or `file.py:argument`, which must define a hook."""
        stem, separator, argument = name.partition(".py:")
        path = f"{stem}.py" if separator else name
        try:
            source = pathlib.Path(path).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise errors.InputError(f"The config file {path} cannot be read: {error}.") from error
        file = cls(path, source, argument if separator else None)
        if not any(hook in file._namespace for hook in HOOKS):
            lines = [f"{path} defines none of {errors.listing(HOOKS)}.", *file.near_misses()]
            raise errors.InputError(" ".join(lines))
        return file

    @property
    def name(self) -> str:
        """What `read` takes to give this file."""
        if self.argument is None:
            return self.path
        return f"{self.path}:{self.argument}"

    def config(self, overrides: keys.Settings) -> keys.Config:
        """Builds the config from the defaults, then the file's values, then the overrides."""
        get_config = self._execute().get("get_config", dict)
        with self.explain_errors():
            given = get_config() if self.argument is None else get_config(self.argument)
            if not hasattr(given, "items"):
                raise TypeError(f"get_config() must return a ConfigDict, not {given!r}")
            return keys.Config.of(apply_overrides(given, overrides))

    def sweep(self, overrides: keys.Settings) -> list[keys.Settings]:
        """Lists the changes that the file's `sweep` passes to `add`, one entry for each call.

        A file without a sweep has a single entry, which changes nothing.
        """
        namespace = self._execute()
        if "sweep" not in namespace:
            return [{}]
        points: list[keys.Settings] = []

        def add(changes: Mapping[str, object] | None = None, /, **more: object) -> None:
            points.append(keys.parse_settings({**(changes or {}), **more}))

        sweep = namespace["sweep"]
        arguments = [add]
        if takes_config(sweep):
            arguments.append(keys.as_config_dict(self.config(overrides)))
        with self.explain_errors():
            sweep(*arguments)
        if not points:
            raise errors.InputError(f"{self.path}: sweep(add) never calls add.")
        return points

    def learners(self) -> dict[str, Callable]:
        """Returns the file's own learners by name."""
        return self._registries.learners

    def losses(self) -> dict[str, Callable]:
        """Returns the file's own losses by name."""
        return self._registries.losses

    def models(self) -> dict[str, Callable]:
        """Returns the file's own models by name."""
        return self._registries.models

    def stream_names(self) -> list[str]:
        """Lists the names of the file's own streams."""
        return list(self._registries.streams)

    def streams(self) -> dict[str, Callable]:
        """Returns the file's own streams by name.

        They come from a fresh run of the file, so that an iterator at its top starts again.
        """
        return self._call_hook(self._execute().get("streams"))

    def near_misses(self) -> list[str]:
        """Describes each function that nothing calls and that was probably meant as a hook."""
        unused = _find_unused_functions(self.source)
        undefined_hooks = [hook for hook in HOOKS if hook not in self._namespace]
        lines = []
        for name in sorted(unused - set(HOOKS)):
            hint = _suggest_hook(name, undefined_hooks)
            if hint:
                lines.append(f"{self.path} defines {name}(), which is never called.{hint}")
        for hook in ("losses", "models", "streams"):
            if hook in unused and not getattr(self._registries, hook):
                lines.append(
                    f"{self.path}: {hook} is ignored, unless {hook}() returns a dict of functions."
                )
        return lines

    @contextlib.contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Turns an exception in the user's code into an `InputError` that names its line."""
        try:
            yield
        except _LocatedError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line_numbers = [frame.lineno for frame in frames if frame.filename == self.path]
            location = self.path
            if line_numbers:
                location += f", line {line_numbers[-1]}"
            message = " ".join(str(error).split())
            if not isinstance(error, errors.InputError):
                message = f"{type(error).__name__}: {message}"
            raise _LocatedError(f"{location}: {message}") from error

    def __reduce__(self) -> tuple[type, tuple[str, str, str | None]]:
        """Pickles only the text, and none of the functions that it defines."""
        return ConfigFile, (self.path, self.source, self.argument)

    @functools.cached_property
    def _namespace(self) -> dict[str, object]:
        """One run of the file, which serves all groups so that they share compilations."""
        return self._execute()

    @functools.cached_property
    def _registries(self) -> _Registries:
        losses = self._call_hook(self._namespace.get("losses"))
        models = self._call_hook(self._namespace.get("models"))
        streams = self._call_hook(self._namespace.get("streams"))
        with self.explain_errors():
            learners = dict(self._namespace.get("learners", dict)())  # type: ignore[operator]
        return _Registries(losses, models, streams, learners)

    def _call_hook(self, hook: object) -> dict[str, Callable]:
        """Collects the functions that a hook returns by name.

        A file may use a hook's name for something else of its own, which gives none.
        """
        if not inspect.isfunction(hook) or _count_required_arguments(hook):
            return {}
        with self.explain_errors():
            result = hook()
        if not isinstance(result, Mapping):
            return {}
        return {name: value for name, value in result.items() if callable(value)}

    def _execute(self) -> dict[str, Any]:
        """Runs the file in a fresh namespace, so that nothing leaks from one file into the next."""
        namespace = {"__name__": __name__, "__file__": self.path}
        folder = str(pathlib.Path(self.path).expanduser().resolve().parent)
        sys.path.append(folder)  # A config may import its neighbours.
        try:
            with self.explain_errors():
                exec(compile(self.source, self.path, "exec"), namespace)
        finally:
            sys.path.remove(folder)
        return namespace


def apply_overrides(config: keys.Nested, overrides: keys.Settings) -> keys.Settings:
    """Applies overrides to a copy of a ConfigDict or a dict, and returns its checked values."""
    if isinstance(config, Mapping):
        config = dict(config)
    config = copy.deepcopy(config)
    for key, value in overrides.items():
        _set_if_present(config, key, value)
    return keys.parse_settings(config) | overrides


def _set_if_present(config: Any, key: str, value: object) -> None:
    """Sets a ConfigDict's own field, so that fields derived from it with `get_ref` follow."""
    *section_names, field = key.split(".")
    section = config
    for name in section_names:
        section = section.get(name, {})
    if field in section and value is not None and hasattr(section, "ignore_type"):
        with section.ignore_type(), contextlib.suppress(TypeError):
            section[field] = value


def takes_config(function: object) -> bool:
    """Tells whether a sweep, or a learner, asks for the config after its first argument."""
    return _count_required_arguments(function) == 2


def _count_required_arguments(function: object) -> int:
    """Counts the positional arguments without a default. One with a default is the file's own."""
    try:
        parameters = inspect.signature(function).parameters.values()  # type: ignore[arg-type]
    except (TypeError, ValueError):  # Not everything has a signature.
        return 0
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return len([x for x in parameters if x.default is x.empty and x.kind in positional])


def _suggest_hook(name: str, hooks: list[str]) -> str:
    """Offers the hook whose name is nearest, with or without a "get_" before it."""
    without_prefix = errors.suggestion(name.lower().removeprefix("get_"), hooks, cutoff=0.75)
    with_prefix = errors.suggestion(f"get_{name.removeprefix('get_')}", hooks, cutoff=0.85)
    return without_prefix or with_prefix


def source_of(source: str, function: str) -> str:
    """Extracts the code in a file that a function depends on, to notice a change on resuming."""
    statements = _find_dependencies(ast.parse(source).body, function, _names_set_by)
    return "\n".join(ast.unparse(statement) for statement in statements)


def imports_of(source: str, function: str) -> str:
    """Extracts what `source_of` leaves out: where a function's names are imported from."""

    def names_set_or_imported_by(statement: ast.stmt) -> set[str]:
        return _names_set_by(statement) | set(_imports_in(statement))

    body = ast.parse(source).body
    dependencies = _find_dependencies(body, function, names_set_or_imported_by)
    used = _ALWAYS_USED.union([function], *map(_names_in, dependencies))
    in_source = _find_dependencies(body, function, _names_set_by)
    lines = []
    for statement in dependencies:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            imports = _imports_in(statement)
            lines += [f"{name} = {origin}" for name, origin in imports.items() if name in used]
        elif statement not in in_source:
            lines.append(ast.unparse(statement))
    # Only the order of a name's own imports matters.
    return "\n".join(sorted(dict.fromkeys(lines), key=lambda line: line.split(" = ")[0]))


def _find_unused_functions(source: str) -> set[str]:
    """Finds the functions at the top of a file that it never mentions."""
    tree = ast.parse(source)
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    return functions - _names_in(tree)


def _find_dependencies(
    body: list[ast.stmt], function: str, names_set_by: Callable[[ast.stmt], set[str]]
) -> list[ast.stmt]:
    """Finds the statements that define a function, or in turn a name that one of those mentions."""
    wanted = _ALWAYS_USED | {function}
    while True:
        statements = [statement for statement in body if names_set_by(statement) & wanted]
        mentioned = wanted.union(*map(_names_in, statements))
        if mentioned == wanted:
            return statements
        wanted = mentioned


def _imports_in(statement: ast.stmt) -> dict[str, str]:
    """Maps the names that a statement at the top of a file imports to what each stands for."""
    if isinstance(statement, ast.FunctionDef):
        return {}
    imports = {}
    for node in ast.walk(statement):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imports[alias.asname or alias.name] = f"{node.module}.{alias.name}"
        elif isinstance(node, ast.Import):
            for alias in node.names:
                if alias.asname:
                    imports[alias.asname] = alias.name
                else:
                    package, _, _ = alias.name.partition(".")
                    imports[package] = package
    return imports


def _names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _names_set_by(statement: ast.stmt) -> set[str]:
    """Finds the names whose value a statement at the top of a file may set."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign):
        return set().union(*map(_names_in, statement.targets))
    if isinstance(statement, ast.AnnAssign):
        return _names_in(statement.target)
    return _names_in(statement)
