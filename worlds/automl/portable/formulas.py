"""Checks and computes a feature's formula, such as `df["a"] / df["b"]`.

A formula is read by the small interpreter below and is never run as Python. All that it can say is
computed from one row's own cells, so it reaches no other row, no index, no target and no file.
"""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

MAX_FORMULA = 300
FUNCTIONS = (
    "abs arccos arcsin arctan arctan2 cbrt ceil clip cos deg2rad degrees exp expm1 floor hypot "
    "isnan log log10 log1p log2 maximum minimum power radians round sign sin sqrt square tan "
    "tanh where"
)
METHODS = "abs between clip fillna isin isna isnull notna notnull replace round"
TEXT_METHODS = "contains endswith get len lower slice split startswith strip upper"
DATE_PARTS = (
    "day day_of_week day_of_year dayofweek dayofyear days days_in_month hour is_month_end "
    "is_month_start minute month quarter second seconds weekday year "
    "day_name() isocalendar().week month_name() normalize() total_seconds()"
)
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_LOGIC: dict[type, Callable[..., Any]] = {
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.BitXor: np.logical_xor,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def compute(formula: str, frame: pd.DataFrame) -> "pd.Series[Any]":
    """The formula's value in each row. A ValueError says what is wrong with it."""
    if len(formula) > MAX_FORMULA:
        raise ValueError(f"a formula may have {MAX_FORMULA} characters.")
    try:
        with np.errstate(all="ignore"):
            value = _value(ast.parse(formula.strip(), mode="eval").body, frame)
    except (SyntaxError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None
    if not isinstance(value, pd.Series):
        raise ValueError("a formula must use a column, as in df['name'].")
    column: pd.Series[Any] = value.dt.total_seconds() / 86_400 if value.dtype.kind == "m" else value
    return column


def _value(node: ast.expr, df: pd.DataFrame) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() as constant):
            return constant
        case (
            ast.Subscript(value=ast.Name(id="df"), slice=ast.Constant(value=str() as name))
            | ast.Attribute(value=ast.Name(id="df"), attr=name)
        ):
            if name not in df.columns:
                raise ValueError(f"there is no column {name!r} to use.")
            return df[name]
        case ast.Attribute(value=ast.Name(id="np"), attr="pi" | "nan" as name):
            return getattr(np, name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_number(_value(operand, df))
        case ast.UnaryOp(op=ast.Invert(), operand=operand):
            return np.logical_not(_value(operand, df))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _LOGIC:
            return _LOGIC[type(op)](_value(left, df), _value(right, df))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            return _ARITHMETIC[type(op)](_number(_value(left, df)), _number(_value(right, df)))
        case ast.Compare(left=left, ops=[test], comparators=[right]) if type(test) in _COMPARISONS:
            return _COMPARISONS[type(test)](_value(left, df), _value(right, df))
        case ast.Attribute(value=ast.Attribute(value=of, attr="dt"), attr=part) if (
            part in DATE_PARTS.split()
        ):
            name = "day_of_week" if part == "weekday" else part.replace("dayof", "day_of_")
            return getattr(_value(of, df).dt, name)
        case ast.Attribute(
            value=ast.Call(
                func=ast.Attribute(value=ast.Attribute(value=of, attr="dt"), attr="isocalendar")
            ),
            attr="week",
        ):
            return _value(of, df).dt.isocalendar().week.astype(float)
        case ast.Subscript(value=ast.Attribute(value=of, attr="str"), slice=at):
            if isinstance(at, ast.Slice):
                ends = (end and _constant(end) for end in (at.lower, at.upper, at.step))
                return _text(_value(of, df)).slice(*ends)
            return _text(_value(of, df)).get(_constant(at))
        case ast.Call():
            return _call(node, df)
    raise _refusal(node)


def _call(node: ast.Call, df: pd.DataFrame) -> Any:
    match node.func:
        case ast.Attribute(value=ast.Name(id="np"), attr="clip" | "round" as name) if node.args:
            method = ast.Attribute(node.args[0], name)
            return _call(ast.Call(method, node.args[1:], node.keywords), df)
        case ast.Attribute(value=ast.Name(id="pd"), attr="Timedelta" | "Timestamp" as name):
            named = {str(k.arg): _constant(k.value) for k in node.keywords}
            if name == "Timedelta" or re.match(r"\d{4}", str(next(map(_constant, node.args), ""))):
                return getattr(pd, name)(*map(_constant, node.args), **named)
        case ast.Attribute(value=ast.Name(id="pd"), attr="to_datetime") if len(node.args) == 1:
            if getattr(dates := _value(node.args[0], df), "dtype", np.dtype(object)).kind == "M":
                return dates
        case ast.Attribute(value=ast.Attribute(value=of, attr="dt"), attr=name) if (
            f"{name}()" in DATE_PARTS.split() and not node.args and not node.keywords
        ):
            return getattr(_value(of, df).dt, name)()
        case ast.Attribute(value=ast.Name(id="np"), attr=name) | ast.Name(id="abs" as name) if (
            name in FUNCTIONS.split() and not node.keywords
        ):
            values = [_value(argument, df) for argument in node.args]
            if name == "where" and len(values) == 3:
                return pd.Series(np.where(*values), index=df.index)
            # One argument more would be the array that numpy writes its result into.
            if name != "where" and len(values) == getattr(np, name).nin:
                return getattr(np, name)(*map(_number, values))
        case ast.Attribute(value=of, attr="astype") if len(node.args) == 1:
            kind = ast.unparse(node.args[0]).strip("'")
            if kind in ("int", "float"):
                numbers = pd.to_numeric(_value(of, df), errors="coerce").astype(float)
                return np.trunc(numbers) if kind == "int" else numbers
        case ast.Attribute(value=ast.Attribute(value=of, attr="str"), attr=name) if (
            name in TEXT_METHODS.split() and not node.keywords
        ):
            # A regular expression can take for ever on a row that it has not met yet.
            options = {"regex": False} if name in ("contains", "split") else {}
            options |= {"na": False} if name in ("contains", "startswith", "endswith") else {}
            made = getattr(_text(_value(of, df)), name)(*map(_constant, node.args), **options)
            return made.astype(float) if name == "len" else made
        case ast.Attribute(value=of, attr=name) if name in METHODS.split():
            named = {str(k.arg): _constant(k.value) for k in node.keywords}
            if name == "isin" and len(node.args) == 1 and isinstance(node.args[0], ast.List):
                return _value(of, df).isin([*map(_constant, node.args[0].elts)])
            # With one argument, replace fills from the row above in some versions of pandas.
            if named.keys() <= {"lower", "upper"} and (name != "replace" or len(node.args) == 2):
                return getattr(_value(of, df), name)(*map(_constant, node.args), **named)
    raise _refusal(node)


def _constant(node: ast.expr) -> Any:
    """No dict, which could say something of each row by its index, nor a list, by its position."""
    if ast.unparse(node) == "np.nan":
        return np.nan
    if not isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant):
        raise ValueError(f"a method takes a plain number or text, not {ast.unparse(node)}.")
    return ast.literal_eval(node)


def _number(value: Any) -> Any:
    """As floats, which overflow at once where Python's integers and texts would fill the memory."""
    if isinstance(value, pd.Timedelta | pd.Timestamp):
        return value
    if not isinstance(value, pd.Series):
        return np.float64(value)
    if value.dtype.kind not in "biufMm":
        raise ValueError("arithmetic needs numbers. For digits in a text, use .astype(float).")
    return value if value.dtype.kind in "Mm" else value.astype(float)


def _text(column: "pd.Series[Any]") -> Any:
    """Where no row has a text, as may be in one new row, pandas has made the column floats."""
    return column.astype(object).str


def _refusal(node: ast.expr) -> ValueError:
    """Names the operation at fault, which is the outermost one: its operands are read later."""
    operation = node.func if isinstance(node, ast.Call) else node
    if not isinstance(operation, ast.Attribute):
        why = "a formula has only df's columns, numbers, texts, arithmetic and single comparisons"
    else:
        why = f"{operation.attr}, used in this way, is not among the operations that a formula has"
    return ValueError(f"{ast.unparse(node)} is not allowed: {why}.")
