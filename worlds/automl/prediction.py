"""`predict`: applies a saved model to new rows, which may be written unlike the training table."""

import json
import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.exceptions import InconsistentVersionWarning

from townsim import UsageError
from townsim.worlds.automl import need
from townsim.worlds.automl.confinement import ScriptFailed, confined
from townsim.worlds.automl.portable.parsers import (
    ColumnParser,
    amount,
    distinct,
    name_key,
    tidy,
    unread,
)
from townsim.worlds.automl.portable.script import CODE_FILE
from townsim.worlds.automl.problem import DATE_ORDERS, DECIMALS, adapted_parsers, read_columns
from townsim.worlds.automl.result import FORMAT, MODEL, REPORT, ROWS
from townsim.worlds.automl.table import Table, from_frame, read_table

SEPARATORS = {"": ",", ".csv": ",", ".txt": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[=+\-@\t\r].*[^\s=+\-@]", re.DOTALL)


def predict(
    folder: str | os.PathLike[str],
    data: pd.DataFrame | str | os.PathLike[str],
    *,
    probabilities: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: Literal["point", "comma"] | None = None,
    dates: Literal["day-first", "month-first"] | None = None,
    on_note: Callable[[str], object] | None = None,
) -> pd.DataFrame:
    """The rows of `data`, with a column `prediction` from the model in a result's `folder`.

    With `probabilities`, a column follows for each class. What was skipped or assumed goes to
    `on_note`, or else is a warning. A model is a pickle, so loading one runs the code in it.
    """
    for name, value, choices in (("decimal", decimal, DECIMALS), ("dates", dates, DATE_ORDERS)):
        if value is not None and value not in choices:
            raise UsageError(f"{name} must be {' or '.join(choices)}, not {value!r}.")
    if not isinstance(data, pd.DataFrame | str | os.PathLike):
        raise UsageError(f"the data is a DataFrame or a file's path, not a {type(data).__name__}.")
    file = Path(folder).expanduser()
    file, notes = file / MODEL if file.is_dir() else file, list[str]()
    model = _loaded(file, notes)
    if probabilities and not hasattr(model, "predict_proba"):
        raise UsageError("this model predicts numbers, not classes, so it has no probabilities.")
    names = list(model[0].readings)
    try:
        if isinstance(data, pd.DataFrame):
            table = from_frame(data, names)
        else:
            table = read_table(Path(data).expanduser(), names, sheet, encoding)
        rows = _parsed(table, model[0], decimal, dates)
    except UsageError as error:
        raise UsageError(
            str(error) if isinstance(data, pd.DataFrame) else f"{data}: {error}"
        ) from None
    notes += [*table.notes, *_new_categories(table, rows, model[0], file.with_name(ROWS))]
    with confined(model) as safe:
        try:
            made = _predicted(safe, rows, probabilities)
        except ScriptFailed as error:
            raise UsageError(f"the model's {CODE_FILE} failed on these rows. {error}") from None
    whole = data.copy() if isinstance(data, pd.DataFrame) else table.cells.reset_index(drop=True)
    for name, values in made.items():
        free = name
        while free in whole:
            free = f"new_{free}"
        if free != name:
            notes.append(f"The rows already have a column {name!r}, so the model's is {free!r}.")
        whole[free] = values
    for note in notes:
        if on_note is None:
            warnings.warn(note, stacklevel=2)
        else:
            on_note(note)
    return whole


def _loaded(file: Path, notes: list[str]) -> Any:
    try:
        written = json.loads(file.with_name(REPORT).read_bytes())["format"]
    except (OSError, ValueError, LookupError, TypeError):  # a model.pkl is enough by itself
        written = FORMAT
    if isinstance(written, int) and written > FORMAT:
        raise UsageError(f"{file.parent} was saved by a newer townsim. Upgrade this one.")
    try:
        with file.open("rb") as stream, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            # Any text might pass for a pickle of the oldest kind.
            model = pickle.load(stream) if stream.peek(1)[:1] == pickle.PROTO else None
    except OSError as error:
        raise UsageError(
            f"{file} cannot be read: {error.strerror}. Name a folder that townsim automl wrote."
        ) from None
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{file} needs {error.name}. Install the versions that its {REPORT} lists."
        ) from None
    except Exception as error:  # a pickle raises whatever its contents do
        raise UsageError(
            f"{file} is damaged, or needs other versions than these (see its {REPORT}): {error}"
        ) from None
    if not hasattr(getattr(model, "named_steps", {}).get("read"), "readings"):
        raise UsageError(
            f"{file} is not a model that townsim automl saved. Its folder comes first."
        )
    for each in (x.message for x in caught):
        if isinstance(each, InconsistentVersionWarning):
            notes.append(
                f"The model was fitted with scikit-learn {each.original_sklearn_version}, and this "
                f"is {each.current_sklearn_version}, so its predictions may differ."
            )
            break
    return model


def _parsed(table: Table, reader: Any, decimal: str | None, dates: str | None) -> pd.DataFrame:
    """The model's columns under its own names: numbers and dates parsed, and words as written."""
    if table.cells.empty:
        raise UsageError("it has no rows below its headings.")
    found = _columns(list(table.cells.columns), reader)
    used = Table(
        table.cells[list(found.values())].set_axis(list(found), axis=1),
        table.place,
        table.separator,
        table.notes,
    )
    known = {name: ColumnParser(**vars(each)) for name, each in reader.readings.items()}
    parsers = adapted_parsers(used, known, decimal, dates)
    typed = read_columns(used, {n: each for n, each in parsers.items() if each.kind != "words"})
    for name in map(str, typed):
        if len(odd := unread(used.cells[name], typed[name])) > len(typed) / 2:
            unit = f" in {known[name].unit}" if known[name].unit else ""
            raise UsageError(
                f"{table.place} {odd.index[0]}: the model learnt {name!r} as {known[name].kind}s"
                f"{unit}, and most of its cells here are not, such as {odd.iloc[0]!r:.40}."
            )
    rows = pd.DataFrame(
        {name: typed[name] if name in typed else used.cells[name] for name in found}
    )
    gaps = pd.DataFrame({name: parsers[name](rows[name]).isna() for name in found})
    if empty := [name for name in found if gaps[name].all()]:
        table.notes.append(f"No row has a value of {_listed(empty)}.")
    if len(blank := gaps.index[gaps.all(axis=1)]):
        table.notes.append(
            f"Rows that have no value for the model get its prediction all the same: "
            f"{len(blank):,}, such as {table.place} {blank[0]}."
        )
    return rows


def _columns(names: list[str], reader: Any) -> dict[str, str]:
    """The table's name for each column that the model needs."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(name_key(name), []).append(name)
    found, absent = {}, []
    for wanted in reader.readings:
        fitting = [wanted] if wanted in names else alike.get(name_key(wanted), [])
        repeats = [f"{name}.1" for name in fitting if f"{name}.1" not in reader.order]
        if len(fitting) > 1 or not set(repeats).isdisjoint(names):
            raise UsageError(f"two columns could be {wanted!r}. Rename the one that is not.")
        if fitting:
            found[wanted] = fitting[0]
        else:
            absent.append(wanted)
    if absent:
        spare = [name for name in names if name not in (*found.values(), *reader.order)]
        others = f" Its other columns are {_listed(spare)}." if spare else ""
        raise UsageError(f"the model needs columns that the rows lack: {_listed(absent)}.{others}")
    return found


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
    return ", ".join(f"{name!r:.40}" for name in names[:8]) + more


def _new_categories(table: Table, rows: pd.DataFrame, reader: Any, saved: Path) -> Iterator[str]:
    """A note for each column that has categories which the model's table had not."""
    words = [name for name, parser in reader.readings.items() if parser.kind == "words"]
    try:
        learnt = pd.read_parquet(saved, columns=words)
    except (OSError, ValueError, ImportError):  # the model may have been shared without its rows
        return
    for name in words:
        known, values = learnt[name].dropna().unique(), reader.readings[name](rows[name])
        new = rows[name][values.notna() & ~values.isin(list(known))]
        if len(new) and len(known) <= len(learnt) / 5:  # free text is always new
            yield (
                f"Cells of {name!r} hold categories that the model never saw: {len(new):,}, such "
                f"as {tidy(new.iloc[0])!r:.40} in {table.place} {new.index[0]}."
            )


def _predicted(model: Any, rows: pd.DataFrame, probabilities: bool) -> dict[str, Any]:
    if not probabilities:
        return {"prediction": model.predict(rows)}
    chances, labels = model.predict_proba(rows), np.asarray(model.classes_)
    columns = {f"probability_{label}": chances[:, at] for at, label in enumerate(labels)}
    return {"prediction": labels[chances.argmax(axis=1)], **columns}


def check_suffix(file: Path) -> None:
    if file.suffix.lower() not in (*SEPARATORS, ".parquet"):
        raise UsageError(f"{file}: predictions are saved as .csv, .tsv or .parquet.")


def as_file(table: pd.DataFrame, suffix: str) -> tuple[bytes, int]:
    """The table as a file with this suffix, and how many texts got an apostrophe in front."""
    if suffix.lower() == ".parquet":
        need("pyarrow")
        mixed = [n for n in table if pd.api.types.infer_dtype(table[n]).startswith("mixed")]
        flat = [n for n in mixed if any(isinstance(cell, str) for cell in table[n])]
        return table.astype(dict.fromkeys(flat, str)).to_parquet(index=False), 0
    table, marked = table.copy(), 0
    for name in [name for name in table if table[name].dtype.kind == "O"]:
        if runs := [cell for cell in distinct(table[name])[1] if _inert(cell) is not cell]:
            marked += int(table[name].isin(runs).sum())
            table[name] = table[name].astype(object).map(_inert)
    header = [_inert(name) for name in table]
    text = table.to_csv(index=False, header=header, sep=SEPARATORS[suffix.lower()])
    return text.encode(errors="replace"), marked


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. -3.5 and a lone + are none."""
    runs = isinstance(cell, str) and _FORMULA.match(cell) and not amount(cell.strip())
    return f"'{cell}" if runs else cell
