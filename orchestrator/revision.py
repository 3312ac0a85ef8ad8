"""Finds the code that is to run in place of what a run file holds."""

import sys
from pathlib import Path
from typing import Any

from townsim.errors import UsageError
from townsim.kernel import protocol as p
from townsim.kernel.modules import read_source
from townsim.runs.database import PathLike
from townsim.runtime.journal import Logged
from townsim.runtime.sources import imports_of, own_sources
from townsim.state.world import World

Revision = type[World] | PathLike | None


def stored_sources(definitions: list[Logged]) -> dict[str, p.Source]:
    sources: dict[str, p.Source] = {}
    for logged in definitions:
        for source in getattr(logged.entry, "modules", ()):
            sources.setdefault(source.name, source)
    return sources


def edited_sources(
    stored: dict[str, p.Source], moved: dict[str, Path] | None = None
) -> list[p.Source]:
    """The user's stored modules that now differ on disk, and any that they newly import."""
    edited, seen = [], set(stored)
    for name, source in stored.items():
        path = (moved or {}).get(name) or Path(source.path)
        is_ours = name.startswith("townsim.") and name not in (moved or {})
        text = None if is_ours else read_source(str(path))
        if text is not None and text != source.text:
            edited.append(p.Source(name, text, str(path), source.is_package, edited=True))
            sys.path.insert(0, str(path.parents[name.count(".") + source.is_package]))
            try:
                for module in list(imports_of(edited[-1])):
                    edited.extend(own_sources(module, seen))
            finally:
                del sys.path[0]
    return edited


def revised_code(world: Revision, stored_name: str, definitions: list[Logged]) -> list[Any]:
    if world is None:
        return []
    module = stored_name.partition(":")[0]
    if isinstance(world, type):
        if f"{world.__module__}:{world.__qualname__}" != stored_name.partition("#")[0]:
            raise UsageError(
                f"this run's world is {stored_name.replace(':', '.')}, not {world.__module__}."
                f"{world.__qualname__}. To use another file for it, give that file's path."
            )
        return [world]
    path, stored = Path(world).expanduser().absolute(), stored_sources(definitions)
    if read_source(str(path)) is None:
        raise UsageError(f"{world} is not a readable Python file.")
    if module not in stored:
        raise UsageError("this run's world came from a script, not a file. Give its class instead.")
    return list(edited_sources(stored, {module: path}))
