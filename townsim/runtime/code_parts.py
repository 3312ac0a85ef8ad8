"""Digests of a world's code, part by part, by which an experiment names what has been edited."""

import ast
import hashlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from townsim.kernel.cells.compile import ONE_PARSER
from townsim.kernel.serialization.modules import own_sources
from townsim.protocol import PYTHON
from townsim.runtime.marshal.fingerprint import fingerprints_by_name

PYTHON_PART = "the version of Python"
"""The part that stands beside any code of a script or a notebook, which is known as bytecode."""
_MODULE = "the module "
_MOST_NAMED = 5


def code_parts(roots: Iterable[Any]) -> dict[str, str]:
    """A digest for each module, class, function and variable of the user's that `roots` use."""
    parts, modules = fingerprints_by_name(roots)
    if parts:
        parts[PYTHON_PART] = PYTHON
    return parts | _module_parts(modules)


def _module_parts(modules: Iterable[str]) -> dict[str, str]:
    seen: set[str] = set()
    sources = [source for module in modules for source in own_sources(module, seen)]
    own = (source for source in sources if not source.name.startswith("townsim."))
    return {_MODULE + source.name: _digest(source.text) for source in own}


@lru_cache(maxsize=256)
def _digest(text: str) -> str:
    """A digest of a module's source, in which comments and layout do not count."""
    try:
        with ONE_PARSER:
            text = ast.unparse(ast.parse(text))
    except SyntaxError:
        text = f"unparsed {text}"
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def changed_parts(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    """The parts that differ, in words. One that came or went shows in the part that uses it."""
    changed = [name for name in sorted(then.keys() & now.keys()) if then[name] != now[name]]
    if PYTHON_PART in changed:
        return PYTHON_PART
    more = f" and {len(changed) - _MOST_NAMED} more" if len(changed) > _MOST_NAMED else ""
    return ", ".join(changed[:_MOST_NAMED]) + more


def edited_modules(parts: Mapping[str, str]) -> str:
    """The modules among the parts whose files have been edited since, in words."""
    names = [name.removeprefix(_MODULE) for name in parts if name.startswith(_MODULE)]
    return changed_parts(parts, _module_parts(names))
