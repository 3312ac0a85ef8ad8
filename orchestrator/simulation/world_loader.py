"""Loads a world's code: a World class by its name, or the code that replaces a run's own."""

import importlib.util
import pkgutil
import re
import sys
import traceback
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, get_args, get_origin

import townsim
from townsim import protocol as p
from townsim.errors import TownsimError, UsageError
from townsim.kernel.serialization.modules import imports_of, own_sources, read_source
from townsim.state.schema import schema_of
from townsim.state.world import World
from townsim.storage.journal import JournalRecord
from townsim.util import PathLike, did_you_mean

BUILT_IN = {
    "town": "townsim.worlds.town:Town",
    "commons": "townsim.worlds.commons:Lake",
    "naming": "townsim.worlds.naming:Naming",
    "feed": "townsim.worlds.feed:Feed",
    "feed-contagion": "townsim.worlds.feed:Contagion",
    "feed-confidence": "townsim.worlds.feed:Confidence",
}

ReplacementCode = type[World] | PathLike | None
"""A class or a file to run in place of the world's code that a run file holds."""


class StoredCode(NamedTuple):
    """A world's code as a run file holds it: the class's name, and the modules' source."""

    world: str
    sources: list[p.Source]


def find_world(name: str) -> type[World]:
    """The World class that `name` means: a built-in world, `FILE.py` or `FILE.py:Class`."""
    if name in BUILT_IN:
        world: type[World] = pkgutil.resolve_name(BUILT_IN[name])
        return world
    parts = re.fullmatch(r"(.+\.py)(?::([^/]*))?", name, re.DOTALL)
    if parts is None:
        beside = [file.name for file in Path().glob("*.py")]
        hint = did_you_mean(name, [*BUILT_IN, *beside])
        raise UsageError(
            f"there is no world named {name!r}.{hint} "
            f"Give a built-in one ({', '.join(BUILT_IN)}) or a FILE.py."
        )
    return _choose(_import(parts[1]), parts[1], parts[2])


def read_personas(world: type[World], path: Path, encoding: str | None) -> list[Any]:
    """The rows of a CSV or TOML file, as the world's field `personas` wants them."""
    field = schema_of(world).fields.get("personas")
    if field is None:
        raise UsageError(
            f"{world.__name__} has no field for personas. Add `personas: list[dict] = "
            "private(default=[])`, and make a character of each row in setup()."
        )
    if any(f"{cls.__module__}.".startswith("townsim.worlds.town.") for cls in world.__mro__):
        load = pkgutil.resolve_name("townsim.worlds.town:load_personas")
    else:
        row = next(iter(get_args(field.hint)), dict) if get_origin(field.hint) is list else dict
        load = partial(pkgutil.resolve_name("townsim.worlds.tables:read_table"), row=row)
    rows: list[Any] = load(path, encoding=encoding)
    return rows


def _import(file: str) -> ModuleType:
    try:
        path = Path(file).expanduser()
        source = path.read_bytes()
    except FileNotFoundError:
        raise UsageError(f"there is no file {file}. `townsim new` writes a world.") from None
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot read {file}: {getattr(error, 'strerror', error)}.") from None
    path = path.resolve()
    # Last, so that a file such as random.py cannot take the place of the real module.
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(_module_name(path), path)
    if spec is None:
        raise UsageError(f"{file} leads to {path}, whose name does not end in .py.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the loader, whose cached bytecode can miss an edit made within a second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(_explain(error, file, path)) from None
    return module


def _module_name(path: Path) -> str:
    """The file's own name where `import` would find it by that, so its siblings can import it."""
    name = path.stem
    if name.isidentifier() and name not in sys.modules and name not in sys.stdlib_module_names:
        found = importlib.util.find_spec(name)
        if found is not None and found.origin == str(path):
            return name
    return "townsim_world_" + re.sub(r"\W", "_", name, flags=re.ASCII)


def _explain(error: BaseException, file: str, path: Path) -> str:
    """The error, at the innermost line of the user's own code."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    cause = str(error)
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
        cause = error.msg
    if "null bytes" in cause:
        return f"{file} is not UTF-8 text. Save it as UTF-8."
    if not isinstance(error, TownsimError):
        cause = f"{type(error).__name__}: {cause}".removesuffix(": ")
    package = Path(townsim.__file__).parent
    for filename, line in reversed(places):
        place = Path(filename)
        installed = "site-packages" in place.parts or place.is_relative_to(package)
        if line and (place == path or (place.is_relative_to(path.parent) and not installed)):
            shown = Path(file).parent / place.relative_to(path.parent)
            return f"{file if place == path else shown}, line {line}: {cause}"
    return f"{file}: {cause}"


def _choose(module: ModuleType, file: str, wanted: str | None) -> type[World]:
    worlds = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, World) and value is not World
    }
    if not worlds:
        raise UsageError(f"{file} has no World class. Add one: class Village(World): ...")
    if wanted:
        if wanted not in worlds:
            raise UsageError(f"{file} has no World class {wanted}. It has: {', '.join(worlds)}.")
        return worlds[wanted]
    own = {name: cls for name, cls in worlds.items() if cls.__module__ == module.__name__} or worlds
    leaves = {
        cls: name
        for name, cls in own.items()
        if not any(other is not cls and issubclass(other, cls) for other in own.values())
    }
    if len(leaves) > 1:
        choices = " or ".join(f"{file}:{name}" for name in leaves.values())
        raise UsageError(f"{file} has several worlds. Say which: {choices}")
    return next(iter(leaves))


def stored_sources(definitions: list[JournalRecord]) -> dict[str, p.Source]:
    """The source of each module that a run file holds, by the module's name."""
    sources: dict[str, p.Source] = {}
    for record in definitions:
        for source in getattr(record.entry, "modules", ()):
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


def replacement_code(
    world: ReplacementCode, stored_name: str, definitions: list[JournalRecord]
) -> list[Any]:
    """The class or the modules that `world` puts in place of the stored definitions."""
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
