"""Turns an exception into a `Failure`: a short message that a model, or a world's author, can act
on, and the method that is to blame.
"""

import errno
import inspect
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType

from townsim.errors import LawBroken, Refused, TownsimError, UsageError
from townsim.kernel.cells.compile import FILENAME, is_cell_frame
from townsim.kernel.cells.proxies import Tool
from townsim.kernel.guard.paths import TOWNSIM_FOLDER
from townsim.kernel.guard.rules import RuleBroken
from townsim.protocol import Failure
from townsim.state.actions import Action
from townsim.state.codec.encoding import valid_text
from townsim.state.permissions.rights import current
from townsim.state.records import is_entity
from townsim.state.schema import schema_of
from townsim.util import did_you_mean

MAX_MESSAGE = 800
_OWN_KINDS = ("LawBroken", "RuleBroken")
_STDLIB = sysconfig.get_path("stdlib")
_NOT_THE_USERS = (
    *(str(TOWNSIM_FOLDER / layer) for layer in ("state", "protocol", "kernel")),
    _STDLIB,
    "<",
)
"""Files whose lines a world's author is not pointed to. The built-in worlds are not among them."""
_NEVER_BLAMED = (f"{TOWNSIM_FOLDER}{os.sep}", _STDLIB, "<frozen", "<string")
"""Files whose functions `blamed_method` does not name."""


def cell_failure(
    error: BaseException,
    source: str,
    names: Iterable[str],
    own_cells: Iterable[tuple[str, CodeType]] = (),
) -> Failure:
    """A failure for a model: the line of its cell, the error, and advice.

    If a function from one of `own_cells` raised the error, its line is shown too.
    """
    kind = type(error).__name__
    kind = "Refused" if isinstance(error, Refused) and kind not in _OWN_KINDS else kind
    line = error.lineno if isinstance(error, SyntaxError) and error.filename == FILENAME else None
    line = error.line if type(error) is RuleBroken else line
    frames = traceback.walk_tb(error.__traceback__)
    places = [(f.f_code, number) for f, number in frames if is_cell_frame(f)]
    line = places[0][1] if places else line
    text = error_text(error)
    message = sentence(f"{kind}: {text}" if text else kind) + _advice(error, names)
    lines = _lines(source)
    if len(places) > 1:
        message = _inner_line(*places[-1], own_cells, (source, line)) + message
    if line is not None and len(lines) > 1 and 0 < line <= len(lines):
        message = f"Line {line}: {lines[line - 1]}\n{message}"
    return Failure(kind, message, line, method=blamed_method(error, source))


def _lines(source: str) -> list[str]:
    return [line.strip()[:120] for line in re.split(r"\r\n?|\n", source.rstrip())]


def _inner_line(
    code: CodeType,
    number: int,
    own_cells: Iterable[tuple[str, CodeType]],
    shown: tuple[str, int | None],
) -> str:
    """A line of a function, if the session wrote it and it is not `shown` already."""
    source = next((text for text, whole in own_cells if _holds(whole, code)), None)
    if source is None or (source, number) == shown or not 0 < number <= len(_lines(source)):
        return ""
    function = code.co_qualname.partition(".<")[0]
    return f"In {function}, line {number}: {_lines(source)[number - 1]}\n"


def _holds(outer: CodeType, code: CodeType) -> bool:
    inner = (each for each in outer.co_consts if type(each) is CodeType)
    return any(each == code or _holds(each, code) for each in inner)


def hook_failure(error: BaseException, what: str) -> Failure:
    """A failure for a world's author: the error, and the line of their code where it arose."""
    kind, text = type(error).__name__, " ".join(error_text(error).split())
    said = text if isinstance(error, TownsimError) else f"{kind}: {text}".removesuffix(": ")
    locations = [
        (frame.f_code.co_filename, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS)
    ]
    if locations and not isinstance(error, UsageError):
        file, line = locations[-1]
        said = f"{said.removesuffix('.')} ({os.path.basename(file)}, line {line})"
    if advice := _grant_advice(error):
        said = sentence(said) + advice
    return Failure(kind, f"{what}: {said}" if what else said)


def error_text(error: BaseException) -> str:
    try:
        text = error.msg if isinstance(error, SyntaxError) else str(error)
    except Exception:
        text = ""
    text = re.sub(r" at 0x[0-9a-f]+", "", str(text)[: 2 * MAX_MESSAGE])
    return valid_text(text if len(text) <= MAX_MESSAGE else text[:MAX_MESSAGE] + "…")


def sentence(text: str) -> str:
    text = text.rstrip()
    return text if text.endswith((".", "?", "!", "…", ".)")) else text + "."


def _suggestion(wrong: str, known: Iterable[str], intro: str) -> str:
    names = [name for name in known if not name.startswith("_")]
    return did_you_mean(wrong, names) or (f" {intro}: {', '.join(names[:20])}." if names else "")


def _grant_advice(error: BaseException) -> str:
    """Advice for what the operating system refused. The audit's refusals name their own grant."""
    if isinstance(error, TownsimError):
        return ""
    if not isinstance(error, OSError) or error.errno not in (errno.EACCES, errno.EPERM):
        return ""
    grant = "a Guard network=True or processes=True"
    if error.errno == errno.EACCES:  # which is Landlock's, and C code may name no file
        path = repr(error.filename[:200]) if isinstance(error.filename, str) else "..."
        grant = f'workspace="folder" for relative paths, or a Guard read=[{path}] or write=[...]'
    return f" If that is the runtime's confinement, its owner can give {grant}."


def _advice(error: BaseException, names: Iterable[str]) -> str:
    if isinstance(error, NameError) and error.name:
        return _suggestion(error.name, names, "You have")
    if isinstance(error, AttributeError) and error.name and is_entity(error.obj):
        schema, known = schema_of(type(error.obj)), dir(error.obj)
        names = [name for name in (*schema.actions, *schema.views, *schema.fields) if name in known]
        return _suggestion(error.name, names, "It has")
    if isinstance(error, SystemExit):
        return " A cell cannot exit; let it end, or call finish(value)."
    if isinstance(error, RecursionError):
        return " A function calls itself without end."
    if isinstance(error, TypeError) and re.search(r"Tracked(List|Dict|Set)", error_text(error)):
        return " That is a field's container; pass a copy, such as list(x)."
    return _grant_advice(error)


def blamed_method(error: BaseException, source: str) -> str:
    """The method whose call made a cell fail, so that notes can be kept with that method.

    It is `Class.method`, `bridge.method` or a function's name, and empty for the cell's own
    mistake.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [at for at, frame in enumerate(frames) if is_cell_frame(frame)]
    if not own:
        return _only_action(source) if isinstance(error, LawBroken) else ""
    called = frames[own[-1] + 1 :]
    return _name_of(called[0]) if called else ""


def _name_of(frame: FrameType) -> str:
    code, values = frame.f_code, frame.f_locals
    if code is Action.__call__.__code__:
        return f"{type(values['entity']).__name__}.{values['self'].name}"
    tool = values.get("self")
    if code.co_filename == Tool.map.__code__.co_filename and type(tool) is Tool:
        return f"{tool._bridge.name}.{tool._method.name}".rstrip(".")
    is_library = code.co_filename.startswith(_NEVER_BLAMED) or "-packages" in code.co_filename
    if is_library or not re.fullmatch(r"[^\W_]\w*", code.co_name):
        return ""
    is_method = inspect.getargs(code).args[:1] == ["self"] and "self" in values
    return f"{type(values['self']).__name__}.{code.co_name}" if is_method else code.co_name


def _only_action(source: str) -> str:
    """A law is checked after the cell, so it can be blamed on an action only if there was one."""
    txn, called = current.get(), set(re.findall(r"\.(\w+)\(", source))
    classes = {type(record.entity) for record in txn.store.records.values()} if txn else set()
    found = [f"{c.__name__}.{name}" for c in classes for name in called & {*schema_of(c).actions}]
    return found[0] if len(found) == 1 else ""
