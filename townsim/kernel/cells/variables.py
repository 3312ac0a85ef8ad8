"""Lets a cell list its variables, see which are stale, and drop them."""

import ast
import builtins
import sys
from typing import Any, NamedTuple

from townsim.kernel.cells.compile import parse_cell
from townsim.kernel.sessions import SessionState, SessionTable
from townsim.protocol import Origin
from townsim.state.objects.paths import Paths
from townsim.state.objects.strategies import WORD, layout_of, parts_of, walk
from townsim.state.store import Store

MAX_READS = 200
"""How many of the fields that a cell read are watched for its variables."""


class Variable(NamedTuple):
    """One line of `variables()`."""

    name: str
    type: str
    size: int
    """Bytes, roughly."""
    age: int
    """Cells since it was set."""
    stale: str
    """What it was computed from that has changed since. Empty if nothing has."""


class Variables(list[Variable]):
    """The list that `variables()` returns."""

    def __repr__(self) -> str:
        return "\n".join(map(_line, self)) or "You have no variables."


def _line(variable: Variable) -> str:
    name, kind, size, age, stale = variable
    unit, scale = next(
        x for x in (("MB", 10**6), ("kB", 10**3), ("B", 1)) if size >= x[1] or x[1] == 1
    )
    line = f"{name}: {kind}, {size // scale} {unit}, {age} {'cell' if age == 1 else 'cells'} old"
    return f"{line}, stale: {stale} changed" if stale else line


def _size(value: Any) -> int:
    """A value's rough size. The answer of `sys.getsizeof` depends on how the object was built."""
    pandas = sys.modules.get("pandas")
    total = len(value) if type(value) in (str, bytes) else WORD
    for obj in walk([value]).values():
        if pandas is not None and isinstance(obj, pandas.DataFrame | pandas.Series):
            usage = obj.memory_usage()
            total += int(usage if obj.ndim == 1 else usage.sum())
        else:
            texts = (part for part in parts_of(obj) if type(part) in (str, bytes))
            total += sum(x.size(obj) for x in layout_of(type(obj))[:2] if x) + sum(map(len, texts))
    return total


def _sets(statement: ast.stmt, name: str) -> bool:
    return any(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
        for node in ast.walk(statement)
    )


class _Inputs(NamedTuple):
    """The names and attributes that some statements read, and whether they call anything."""

    names: list[str]
    attributes: set[str]
    calls: bool


def _inputs(source: str, name: str) -> _Inputs:
    """What the statements that set a variable read."""
    try:
        body = parse_cell(source).body
    except (SyntaxError, ValueError):
        body = []
    nodes = [node for statement in body if _sets(statement, name) for node in ast.walk(statement)]
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return _Inputs(
        [n.id for n in nodes if isinstance(n, ast.Name) and n.id not in stored],
        {n.attr for n in nodes if isinstance(n, ast.Attribute)},
        any(
            isinstance(n, ast.Call) and not hasattr(builtins, getattr(n.func, "id", ""))
            for n in nodes
        ),
    )


class VariableLister:
    """One listing of a session's variables, which works out what has made each stale."""

    def __init__(self, sessions: SessionTable, session: SessionState, store: Store) -> None:
        self.sessions = sessions
        self.session = session
        self.store = store
        self._stale: dict[str, str] = {}

    def all(self) -> Variables:
        session = self.session
        listed = Variables()
        for name, value in session.variables().items():
            if not name.startswith("__") and name != "me" and not isinstance(value, type(sys)):
                origin = session.origins.get(name)
                age = session.cells_run - origin.cell if origin else 0
                listed.append(
                    Variable(name, value.__class__.__name__, _size(value), age, self.stale(name))
                )
        return listed

    def stale(self, name: str) -> str:
        origin = self.session.origins.get(name)
        if origin is not None and name not in self._stale:
            self._stale[name] = ""  # ends a cycle
            self._stale[name] = self._cause(origin, _inputs(origin.source, name))
        return self._stale.get(name, "")

    def _cause(self, origin: Origin, inputs: _Inputs) -> str:
        for used in inputs.names:
            own = used in self.session.namespace
            versions = self.session.versions if own else self.sessions.versions
            if versions.get(used, 0) > origin.entry:
                return used
            if own and (cause := self.stale(used)):
                return cause
        for number, field in origin.reads:
            node = self.store.objects.heap.numbered.get(number)
            writer = node and (node.writers or {}).get(field)
            if node and writer and field in inputs.attributes and writer.entry > origin.entry:
                return f"{Paths(self.store.objects.heap).of(node)}.{field}"
            record = self.store.records.get(number)
            # A field that the cell's text never names was read by something that it called.
            used_it = field in inputs.attributes or (inputs.calls and field not in origin.source)
            if record and used_it and record.writers[field].entry > origin.entry:
                return f"{record.label}.{field}"
        return ""


def drop(session: SessionState, names: tuple[Any, ...]) -> None:
    wanted = [name.name if isinstance(name, Variable) else name for name in names]
    for name in wanted:
        if not isinstance(name, str):
            raise TypeError("drop takes the names of variables, as text")
        if name not in session.variables():
            raise NameError(f"you have no variable {name!r}")
    for name in wanted:
        session.namespace.pop(name, None)
        session.origins.pop(name, None)
        session.versions.pop(name, None)
