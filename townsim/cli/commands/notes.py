"""`townsim notes`: lists a file of notes, and makes at most one change to it."""

import re
from pathlib import Path
from typing import Annotated

import typer

from townsim.cli import options as o
from townsim.errors import UsageError

app = typer.Typer()
_VERSIONED = "METHOD[@N]"


@app.command("notes")
def manage(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A YAML file of notes.")],
    learn: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Propose notes from a run file's errors.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model that writes them.")
    ] = None,
    models_file: o.ModelsFile = None,
    base_url: o.BaseUrl = None,
    temperature: o.Temperature = None,
    reply_tokens: o.ReplyTokens = None,
    approve: Annotated[
        str | None, typer.Option(metavar=_VERSIONED, help="Show version N, or the latest.")
    ] = None,
    reject: Annotated[
        str | None, typer.Option(metavar=_VERSIONED, help="Turn down version N, or the latest.")
    ] = None,
    roll_back: Annotated[
        str | None,
        typer.Option(metavar=_VERSIONED, help="Go back to version N (0: none), or by one."),
    ] = None,
    as_json: o.Json = False,
) -> int:
    """List, learn, approve, reject or roll back notes on methods."""
    import msgspec

    from townsim.agents.notes import Notes
    from townsim.cli.display.evaluation import note_lines
    from townsim.cli.display.text import to_json
    from townsim.cli.models import ModelFlags, Models
    from townsim.orchestrator.evaluation.note_learning import learn_notes

    models = ModelFlags(
        [] if model is None else [model], base_url, temperature, reply_tokens, models_file
    )
    if sum(flag is not None for flag in (learn, approve, reject, roll_back)) > 1:
        raise UsageError("give only one of --learn, --approve, --reject and --roll-back.")
    if (learn is None) != (not models.models):
        raise UsageError("--learn RUN and --model NAME go together.")
    notes, ending = Notes(file), "There are no notes yet."
    if learn is not None:
        listed = learn_notes(learn, notes, Models(models).all[0])
        ending = "No method raised an error in that run, or the model had nothing new to say."
    elif not notes.path.exists():
        raise UsageError(f"there is no file of notes {file}.")
    else:
        method = None
        changes = (approve, notes.approve), (reject, notes.reject), (roll_back, notes.roll_back)
        for flag, change in changes:
            if flag is not None:
                method, version = _versioned(flag)
                change(method, version)
        listed = notes.versions(method)
    if as_json:
        print(to_json({"notes": msgspec.to_builtins(listed), "shown": notes.shown}))
        return 0
    print("\n".join(note_lines(listed)) or ending)
    if any(note.status == "proposed" for note in listed):
        print("No agent sees a proposed note until you give --approve METHOD.")
    return 0


def _versioned(flag: str) -> tuple[str, int | None]:
    parts = re.fullmatch(r"([^@]+)(?:@([0-9]{1,9}))?", flag)
    if parts is None:
        raise UsageError(f"give METHOD or METHOD@N, such as Shop.refund@2, not {flag!r}.")
    return parts[1], None if parts[2] is None else int(parts[2])
