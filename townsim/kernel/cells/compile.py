"""Turns a cell's source into code. A cell is Python with top-level `await`, `x?` and `x??`."""

import ast
import io
import re
import threading
import tokenize
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from townsim.kernel.cells.awaiting import mark_awaited_calls
from townsim.state.objects.statics import global_names
from townsim.state.permissions.rights import CELL_MODULE

FILENAME = "<cell>"
SHOW = "__show__"
"""Called with the value of a cell's last expression."""
RESUME = "__resume__"
"""Called wherever the cell may have caught `finish` or its time limit, to raise it again."""

ASK = "__ask__"
"""Called with the question's text, whether it wants all, the object, and perhaps an attribute."""
CLASS = "__stable_hash__"
"""The outermost decorator of every class."""
HELPER = "__helper__"
"""Called with the name of a helper that a variable hides, to get the helper."""


Check = Callable[[str, Callable[[], ast.Module]], None]
"""Raises if a cell breaks a rule. It is given the source, and a function that parses it."""

ONE_PARSER = threading.RLock()
"""Python 3.11 can raise SystemError when two threads build a syntax tree at once."""


_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_ONLY_CELLS = re.compile(f"{FILENAME}$")
_ONE_EXPRESSION = re.compile(r"[\w.]+\([^\r\n;]*\)\s*")

_MARKS = "question_marks"
_Position = tuple[int, int]


class Compiled(NamedTuple):
    """A cell's code, and the global and attribute names that it uses."""

    code: CodeType
    """It gives the value of a cell that is one expression. Any other passes its last to `SHOW`."""
    names: tuple[str, ...]


class HelperNames(NamedTuple):
    """The helpers that a cell can still call if a variable, such as `finish = 17`, hides them."""

    all: frozenset[str] = frozenset()
    hidden: frozenset[str] = frozenset()
    """Those that are hidden before the cell begins."""


_NO_HELPERS = HelperNames()


@lru_cache(maxsize=2048)
def compile_cell(
    source: str, check: Check | None = None, helpers: HelperNames = _NO_HELPERS
) -> Compiled:
    """Compile a cell. `check` sees the cell as it was written, and may raise."""
    try:
        code = None if helpers.hidden else _one_line(source, check)
        code = code or _compile(source, check, helpers)
    except (RecursionError, MemoryError):  # how the parser says that its stack is full
        raise SyntaxError("the cell is nested too deeply. Write it as several steps") from None
    return Compiled(code, names_in(code))


def _one_line(source: str, check: Check | None) -> CodeType | None:
    """Compile a cell that is one call, as most are. With no tree, it takes a third of the time."""
    if not _ONE_EXPRESSION.fullmatch(source) or "await" in source or "asyncio" in source:
        return None
    _silence_compiler()
    try:
        code: CodeType = compile(source, FILENAME, "eval", dont_inherit=True)
    except SyntaxError:
        return None
    if check is not None:
        check(source, partial(_parse, source))
    return code


def _compile(source: str, check: Check | None, helpers: HelperNames) -> CodeType:
    tree = parse_cell(source)
    if check is not None:
        check(source, lambda: tree)
    if "?" in source:
        ask_questions(tree)
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        tree.body[-1] = _call(SHOW, last, last.value)
    for step in tree.body if "__main__" in source else ():
        # Models write whole scripts, and the guarded part would be skipped in silence.
        if isinstance(step, ast.If) and ast.unparse(step.test) == "__name__ == '__main__'":
            step.test = ast.copy_location(ast.Constant(True), step.test)
    if "try" in source or "with" in source:
        _Uncatchable().visit(tree)
    for node in ast.walk(tree) if "class" in source else ():
        if isinstance(node, ast.ClassDef):
            first = next(iter(node.decorator_list), node)
            node.decorator_list.insert(0, ast.copy_location(ast.Name(CLASS, ast.Load()), first))
    if "await" in source or "asyncio" in source:
        mark_awaited_calls(tree)
    if any(name in source for name in helpers.all):
        _reach_hidden_helpers(tree, helpers)
    code: CodeType = compile(tree, FILENAME, "exec", _FLAGS, dont_inherit=True)
    return code


def names_in(code: CodeType) -> tuple[str, ...]:
    if CodeType in map(type, code.co_consts):
        return tuple(dict.fromkeys(global_names(code)))
    return code.co_names


def parse_cell(source: str) -> ast.Module:
    """Parse Python's own grammar, and `x?` as a statement."""
    try:
        return _parse(source)
    except SyntaxError:
        if "?" in source and (questions := find_questions(source)).marks:
            tree = _parse(questions.source)
            if mark_questions(tree, questions.marks):
                return tree
        raise


def _parse(source: str) -> ast.Module:
    _silence_compiler()
    flags = _FLAGS | ast.PyCF_ONLY_AST
    with ONE_PARSER:
        tree: ast.Module = compile(source, FILENAME, "exec", flags, dont_inherit=True)
    return tree


def _silence_compiler() -> None:
    """Hide the compiler's warnings, which would show only the first time that a source is seen.

    Running code has another module's name, so its warnings still show.
    """
    if not warnings.filters or warnings.filters[0][3] != _ONLY_CELLS:
        warnings.filterwarnings("ignore", module=_ONLY_CELLS.pattern)


def _call(name: str, at: ast.stmt, *args: ast.expr) -> ast.stmt:
    position: Any = {"lineno": at.lineno, "col_offset": at.col_offset}
    position.update(end_lineno=at.end_lineno, end_col_offset=at.end_col_offset)
    return ast.Expr(
        ast.Call(ast.Name(name, ast.Load(), **position), list(args), [], **position), **position
    )


def _reach_hidden_helpers(tree: ast.AST, helpers: HelperNames) -> None:
    """Make a call go to the helper if the variable of its name cannot take that call."""
    nodes = list(ast.walk(tree))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    hidden = helpers.hidden | (helpers.all & stored)

    def either(name: ast.Name, needs: str) -> ast.expr:
        source = f"{name.id} if hasattr({name.id}, {needs!r}) else {HELPER}({name.id!r})"
        [statement] = _parse(source).body
        assert isinstance(statement, ast.Expr)
        for node in ast.walk(statement.value):
            ast.copy_location(node, name)
        return statement.value

    for node in nodes if hidden else ():
        match node:
            case ast.Call(func=ast.Name() as name) if name.id in hidden:
                node.func = either(name, "__call__")
            case ast.Attribute(ast.Name("history") as name, "search") if name.id in hidden:
                node.value = either(name, "search")


class _Uncatchable(ast.NodeTransformer):
    """A rewrite that calls `RESUME` wherever a cell could swallow `finish` or its time limit."""

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, _call(RESUME, node.body[0]))
        return node

    def visit_With(self, node: ast.With | ast.AsyncWith) -> list[ast.AST]:
        return [self.generic_visit(node), _call(RESUME, node)]

    def visit_AsyncWith(self, node: ast.AsyncWith) -> list[ast.AST]:
        return self.visit_With(node)

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        # Leaving a `finally` block early drops the exception that was passing through.
        leaves = (ast.Continue, ast.Break, ast.Return)
        if any(isinstance(part, leaves) for step in node.finalbody for part in ast.walk(step)):
            node.finalbody.insert(0, _call(RESUME, node.finalbody[0]))
        return node


# Questions: `x?` and `x??`


class Questions(NamedTuple):
    """A cell's source with its question marks taken out, and where they stood."""

    source: str
    """The source with spaces for the question marks, so that lines and columns stay the same."""
    marks: dict[_Position, int]
    """The number of question marks after each position (line, byte) where a statement ends."""


def find_questions(source: str) -> Questions:
    lines = re.sub(r"\r\n?", "\n", source).split("\n")
    marks: dict[_Position, int] = {}
    end = (0, 0)
    with suppress(tokenize.TokenError, SyntaxError):  # compiling will say what is wrong
        for token in tokenize.generate_tokens(io.StringIO("\n".join(lines)).readline):
            if token.string == "?" and token.type in (tokenize.OP, tokenize.ERRORTOKEN):
                row, column = token.start
                lines[row - 1] = f"{lines[row - 1][:column]} {lines[row - 1][column + 1 :]}"
                marks[end] = marks.get(end, 0) + 1
            elif token.string.strip():
                end = token.end
    in_bytes = {
        (row, len(lines[row - 1][:column].encode())): count
        for (row, column), count in marks.items()
    }
    return Questions("\n".join(lines), in_bytes)


def mark_questions(tree: ast.AST, marks: dict[_Position, int]) -> bool:
    """Note the marks on the statements that they follow. False if one is anywhere else."""
    left = dict(marks)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr):
            vars(node)[_MARKS] = left.pop((node.end_lineno or 0, node.end_col_offset or 0), 0)
    return not left and max(marks.values()) <= 2


def is_question(node: ast.AST) -> bool:
    return bool(vars(node).get(_MARKS))


def ask_questions(tree: ast.AST) -> None:
    """Replace each question with a call of `ASK`.

    An attribute is passed by name, so that asking about a property does not run it.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and is_question(node):
            subject, full = node.value, vars(node)[_MARKS] == 2
            text = ast.unparse(subject)[:80]
            arguments: list[ast.expr] = [ast.Constant(text), ast.Constant(full), subject]
            if isinstance(subject, ast.Attribute):
                arguments[2:] = subject.value, ast.Constant(subject.attr)
            call = ast.Call(ast.Name(ASK, ast.Load()), arguments, [])
            node.value = ast.fix_missing_locations(ast.copy_location(call, subject))


def is_cell_frame(frame: FrameType) -> bool:
    """Also for a cell's function that came from a checkpoint, in which it lost its file name."""
    file = frame.f_code.co_filename
    return file == FILENAME or (
        file == "<dynamic-code>" and frame.f_globals.get("__name__") == CELL_MODULE
    )
