"""`townsim why`: prints a field's last write, and the writes that led to it, as a tree."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from townsim.cli import options as o
from townsim.util import count

if TYPE_CHECKING:
    from townsim.runs.why import Write
    from townsim.runtime.results import Change


app = typer.Typer()

_WIDTH = 160
_CODE_LINES, _CHANGES, _QUERIES = 6, 4, 3


@app.command()
def why(
    file: o.RunFile,
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A field or an object, such as town.weather.")
    ],
    tick: Annotated[
        int | None, typer.Option(metavar="N", help="As of the end of this tick. [default: now]")
    ] = None,
    depth: Annotated[int, typer.Option(metavar="N", help="How many steps back, up to 6.")] = 2,
    as_json: o.Json = False,
) -> int:
    """Show who wrote a field, and whose writes they had read."""
    from townsim.cli.display.text import printable, to_json
    from townsim.runs.run import Run

    write = Run.open(file).why(path, tick, depth=depth)
    if as_json:
        print(to_json({"path": path, **asdict(write)}))
    else:
        print(*map(printable, _lines(write, "", set())), sep="\n")
    return 0


def _lines(write: "Write", lead: str, told: set[int]) -> Iterator[str]:
    """Whatever an agent wrote is kept to its line, behind a mark, so it cannot pose as a branch."""
    from townsim.cli.display.text import fit

    changes = [fit(_told(change, write), _WIDTH) for change in write.changes]
    if len(changes) > _CHANGES + 1:
        changes[_CHANGES:] = [f"and {count(len(changes) - _CHANGES, 'more field')}"]
    when = f"tick {write.tick}" + (f", round {write.round}" if write.round else "")
    origin = f"{when}, cell {write.entry}, by {fit(write.author, 60)}"
    known = write.entry in told
    yield lead + origin + (" (as above)" if known else "")
    branches = [] if known else write.causes
    if branches:
        told.add(write.entry)
    stem = "│  " if branches else "   "
    yield from (stem + change for change in changes)
    if known:
        return
    yield from (f"{stem}> {line}" for line in _code(write.code))
    for prompt, reply in write.queries[:_QUERIES]:
        yield f"{stem}asked: {fit(prompt, _WIDTH)}"
        yield f"{stem}was told: {fit(reply, _WIDTH)}"
    if len(write.queries) > _QUERIES:
        yield f"{stem}and {count(len(write.queries) - _QUERIES, 'more prompt')}"
    for number, cause in enumerate(branches, 1):
        last = number == len(branches) and not write.more_causes
        first, *rest = _lines(cause, "had read: ", told)
        yield ("└─ " if last else "├─ ") + first
        yield from (("   " if last else "│  ") + line for line in rest)
    if branches and write.more_causes:
        yield f"└─ and {count(write.more_causes, 'more write')}"


def _told(change: "Change", write: "Write") -> str:
    from townsim.runtime.results import short_repr

    if change.entity in write.created and not change.edits:
        return f"began {change.path} as {short_repr(change.new)}"
    return f"wrote {change}"


def _code(code: str) -> list[str]:
    from townsim.cli.display.text import fit

    lines = [line for line in code.expandtabs(4).splitlines() if line.strip()]
    shown = [
        " " * min(len(line) - len(line.lstrip()), 24) + fit(line, _WIDTH)
        for line in lines[: _CODE_LINES + 1]
    ]
    if len(lines) > len(shown):
        shown[-1] = f"… {count(len(lines) - _CODE_LINES, 'more line')}"
    return shown
