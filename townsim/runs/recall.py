"""Finds, in a run file, a function that an earlier process injected."""

from typing import Any, NoReturn

from townsim.errors import UsageError
from townsim.kernel import protocol as p
from townsim.kernel.pickling import Unpickler
from townsim.runs.entries import Query
from townsim.runtime.vetted import MISSING
from townsim.state.catalog import Catalog

_MESSAGE = "SELECT message FROM entries WHERE number = ?"
_CARRIERS = (
    "SELECT number FROM entries WHERE kind IN ('Inject', 'OpenSession', 'RefCell', 'Setup') "
    "AND instr(message, ?) ORDER BY number DESC"
)


class _LeftBehind:
    """Stands for an entity or a Ref that came along with the function."""

    def __init__(self, *address: Any) -> None: ...

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UsageError("this function uses an object in the runtime. Call it through its Ref.")


def recall_function(query: Query, catalog: Catalog, name: str) -> Any:
    """From the host's own entry, not from the kernel's copy, which a cell could have altered."""
    for (number,) in query(_CARRIERS, name.encode()) if "@" in name else ():
        entry: Any = p.decode_entry(query(_MESSAGE, number)[0][0])
        parcel = entry.settings if isinstance(entry, p.Setup) else entry.values
        unpickler = Unpickler(parcel, catalog, entity=_LeftBehind, ref=_LeftBehind)
        unpickler.load()
        functions = unpickler.load()
        if name in functions:
            catalog.add(name, functions[name])
            return functions[name]
    return MISSING
