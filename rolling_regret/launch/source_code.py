"""What a config file's functions depend on, from its text alone."""

import ast
from collections.abc import Callable

_ALWAYS_USED = frozenset({"*"})  # A star may import any name.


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


def unused_functions(source: str) -> set[str]:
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
