"""`townsim report`: writes a run, a pipeline or an experiment as one HTML page."""

from pathlib import Path
from typing import Annotated

import typer

from townsim.cli import options as o

app = typer.Typer()


@app.command()
def report(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="A run file, or an experiment's or AutoML's folder.",
            readable=False,
        ),
    ],
    other: Annotated[
        Path | None,
        typer.Argument(
            metavar="PARENT",
            help="A fork's parent. [default: the file that it came from]",
            readable=False,
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="PAGE.html", help="Where to write. [default: beside FILE]", readable=False
        ),
    ] = None,
    start: Annotated[
        int | None, typer.Option(metavar="TICK", help="Keep turns and influence from this tick.")
    ] = None,
    end: Annotated[
        int | None, typer.Option(metavar="TICK", help="Keep turns and influence up to this tick.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace --out even if it is not a report.")
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Write one HTML page that works offline."""
    from townsim.cli.display.text import printable, short_path, to_json
    from townsim.runs.report import write_report

    page = write_report(source, out, parent=other, start=start, end=end, overwrite=overwrite)
    if as_json:
        print(to_json({"report": page.absolute(), "bytes": page.stat().st_size}))
    else:
        print(printable(f"Wrote {short_path(page.absolute())}. Open it in a browser."))
