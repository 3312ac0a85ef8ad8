"""Writes a function of a session as a module, with the imports and helpers that it needs."""

import ast
import dis
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NoReturn

from townsim.errors import Refused
from townsim.kernel.cells.compile import FILENAME
from townsim.kernel.sessions import SessionState
from townsim.state.codec.encoding import PRIMITIVE_TYPES
from townsim.state.permissions.rights import CELL_MODULE

MAX_CONSTANT = 20_000
"""Characters of one value that is written out."""
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    """All that run in the cell's own scope, in order."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, _Definition | ast.expr):
            yield from _statements(child)


def _reads(code: CodeType, *, now: bool = True) -> Iterator[tuple[str, bool]]:
    """Each global that is read, and whether that is at once or only in a later call."""
    stored = set()
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME":
            stored.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval not in stored:
            yield step.argval, now
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            is_function = inner.co_flags & inspect.CO_NEWLOCALS
            deferred = is_function and not inner.co_name.endswith(("comp>", "genexpr>"))
            yield from _reads(inner, now=now and not deferred)


def _is_plain(value: Any, depth: int = 20) -> bool:
    kind = type(value)
    if kind in (list, tuple, set, dict):
        parts = [*value, *value.values()] if kind is dict else value
        short = len(parts) <= MAX_CONSTANT
        return depth > 0 and short and all(_is_plain(part, depth - 1) for part in parts)
    return kind in PRIMITIVE_TYPES or kind is bytes


def _literal(value: Any) -> str:
    if type(value) is float and repr(value) in ("inf", "-inf", "nan"):
        return f"float('{value}')"
    try:
        text = repr(value) if _is_plain(value) else ""
        return text if len(text) <= MAX_CONSTANT and ast.literal_eval(text) == value else ""
    except (SyntaxError, ValueError):
        return ""


class FunctionExtractor:
    """The writer of one module, which follows the names that a session's function reads."""

    def __init__(
        self, session: SessionState, source_of: Callable[[str], str], provided: Collection[str]
    ) -> None:
        """`source_of` gives the cell that set a variable. Any session has the `provided` names."""
        self.session = session
        self.source_of = source_of
        self.provided = provided
        self._seen: set[str] = set()
        self._later: list[str] = []
        self._imports: list[str] = []
        self._parts: list[str] = []

    def module(self, function: Any) -> tuple[str, str]:
        """The function's name, and the module's source."""
        namespace = self.session.namespace
        names = [name for name, value in namespace.items() if value is function]
        names.sort(key=lambda name: name != getattr(function, "__name__", ""))
        written = getattr(function, "__module__", None) == CELL_MODULE
        if not (callable(function) and written and names) or names[0] in self.session.descriptions:
            raise Refused("save_skill takes a function that you defined at the top of a cell.")
        self._later.append(names[0])
        while self._later:
            self._add(self._later.pop(0))
        parts = ["\n".join(dict.fromkeys(self._imports)), *self._parts]
        parts.append(f"__exports__ = [{names[0]!r}]\n")
        return names[0], "\n\n\n".join(filter(None, parts))

    def _add(self, name: str) -> None:
        namespace = self.session.namespace
        if name in self._seen or name.startswith("__") or name == "me":
            return
        self._seen.add(name)
        if name not in namespace:
            if name not in self.session.builtins and name not in self.provided:
                _refuse(name, "which is not defined")
        elif name in self.session.descriptions:
            _refuse(name, "which was given to you alone")
        elif literal := _literal(namespace[name]):
            self._parts.append(f"{name} = {literal}")
        else:
            self._add_statement(name, namespace[name])

    def _add_statement(self, name: str, value: Any) -> None:
        source = self.source_of(name)
        try:
            statements = list(_statements(ast.parse(source)))
        except SyntaxError:  # a cell may have `x?` in it
            source = re.sub(r"(?m)^(\s*[\w.]+)\?{1,2}[ \t]*$", r"\1", source)
            statements = list(_statements(ast.parse(source)))
        found = [node for node in statements if _binds(node, name)]
        if type(value) is FunctionType:
            line = value.__code__.co_firstlineno
            found = [node for node in found if _first_line(node) == line] or found
        match found[-1] if found else None:
            case ast.Import(aliases):
                self._imports.extend(f"import {ast.unparse(a)}" for a in aliases if _as(a) == name)
            case ast.ImportFrom(module, aliases):
                alias = next((ast.unparse(a) for a in aliases if _as(a) == name), name)
                self._imports.append(f"from {module} import {alias}")
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() as node:
                self._add_text(_text_of(node, source))
            case ast.Assign() | ast.AnnAssign() as node if _cannot_change(value):
                self._add_text(ast.unparse(node))
            case None if name not in self.provided and (home := _home_of(name, value)):
                self._imports.append(f"from {home} import {name}")  # it came with a *
            case _ if name not in self.provided:
                _refuse(name, f"a {type(value).__name__} that cannot be written out")

    def _add_text(self, text: str) -> None:
        for name, now in _reads(compile(text, FILENAME, "exec", dont_inherit=True)):
            if now:
                self._add(name)
            else:
                self._later.append(name)
        self._parts.append(text)


def _cannot_change(value: Any) -> bool:
    """Then the statement that made it makes it again."""
    is_constant = type(value).__module__ in ("re", "decimal", "fractions", "datetime")
    return is_constant or isinstance(value, type | FunctionType | partial)


def _home_of(name: str, value: Any) -> str:
    home = str(getattr(value, "__module__", ""))
    return home if getattr(sys.modules.get(home), name, None) is value else ""


def _refuse(name: str, why: str) -> NoReturn:
    raise Refused(f"the function uses {name}, {why}. Make that a parameter, and save it again.")


def _as(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _binds(node: ast.stmt, name: str) -> bool:
    match node:
        case ast.Import(aliases) | ast.ImportFrom(_, aliases):
            return any(_as(alias) == name for alias in aliases)
        case ast.Assign([ast.Name(target)]) | ast.AnnAssign(ast.Name(target)):
            return target == name
    return isinstance(node, _Definition) and node.name == name


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _text_of(node: ast.stmt, source: str) -> str:
    """With its comments, where it can be cut out as it stands."""
    if node.col_offset:
        return ast.unparse(node)
    lines = re.split(r"\r\n?|\n", source)[_first_line(node) - 1 : node.end_lineno]
    return "\n".join(lines)
