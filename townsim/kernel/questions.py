"""Reads `x?` and `x??` in a cell's source."""

import ast
import io
import re
import tokenize
from contextlib import suppress
from typing import NamedTuple

ASK = "__ask__"
"""Called with the question's text, whether it wants all, the object, and perhaps an attribute."""

_MARKS = "question_marks"
_Position = tuple[int, int]


class Questions(NamedTuple):
    source: str
    """With spaces for the question marks, so that lines and columns are as they were."""
    marks: dict[_Position, int]
    """How many follow the line and byte at which a statement must end."""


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
    """An attribute is passed by name, so that asking about a property does not run it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and is_question(node):
            subject, full = node.value, vars(node)[_MARKS] == 2
            text = ast.unparse(subject)[:80]
            arguments: list[ast.expr] = [ast.Constant(text), ast.Constant(full), subject]
            if isinstance(subject, ast.Attribute):
                arguments[2:] = subject.value, ast.Constant(subject.attr)
            call = ast.Call(ast.Name(ASK, ast.Load()), arguments, [])
            node.value = ast.fix_missing_locations(ast.copy_location(call, subject))
