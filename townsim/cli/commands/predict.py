"""`townsim predict`: applies a model that `townsim automl` saved to new rows."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from townsim.cli import options as o
from townsim.errors import UsageError
from townsim.util import count

app = typer.Typer()


@app.command()
def predict(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="FOLDER",
            help="A result of townsim automl, or its model.pkl. Loading it runs the code in it.",
            readable=False,
        ),
    ],
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A CSV, xlsx or Parquet file.", readable=False)
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A .csv, .tsv or .parquet file. [default: print CSV]",
            readable=False,
        ),
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column for each class.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    sheet: o.Sheet = None,
    encoding: o.TableEncoding = None,
    decimal: o.DecimalMark = None,
    dates: o.DateOrder = None,
    as_json: o.Json = False,
) -> None:
    """Predict for new rows, with a model that automl saved."""
    from townsim.cli.display.text import one_line, printable, short_path, to_json
    from townsim.util import check_target, write_file
    from townsim.worlds.automl import predict  # names the extra, if that is not installed
    from townsim.worlds.automl.prediction import as_file, check_suffix

    if out is not None:
        out = out.expanduser()
        check_suffix(out)
        check_target(out, overwrite=overwrite)
        if os.path.realpath(out) == os.path.realpath(data.expanduser()):
            raise UsageError(f"{out} holds the rows themselves. Name another --out.")
    elif as_json:
        raise UsageError("--json says what was saved, so it needs --out.")
    notes: list[str] = []
    table = predict(
        folder,
        data,
        probabilities=probabilities,
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
        dates=dates,
        on_note=notes.append,
    )
    content, marked = as_file(table, out.suffix if out else ".csv")
    if marked:
        notes.append(
            f"An apostrophe was put before {count(marked, 'text')} that a spreadsheet would run as "
            "a formula. A .parquet file keeps them as they are."
        )
    for note in () if as_json else notes:
        print(one_line(note), file=sys.stderr)
    if out is None:
        text = content.decode().replace("\r\n", "\n")
        print(printable(text) if sys.stdout.isatty() else text, end="")
        return
    saved = write_file(out, content, overwrite=overwrite).absolute()
    if as_json:
        print(to_json({"out": saved, "rows": len(table), "notes": notes}))
    else:
        print(printable(f"Wrote {count(len(table), 'prediction')} to {short_path(saved)}."))
