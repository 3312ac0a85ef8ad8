"""Writes train.py, a script that rebuilds a search's model with no townsim."""

import ast
import inspect
import math
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from string import Template
from typing import Any

import numpy as np
import pandas as pd

from townsim.worlds.automl.problem import Problem
from townsim.worlds.automl.result import PORTABLE, ROWS, portable_source

_WIDTH = 100
_SCRIPT = Template('''\
"""Trains the model that `townsim automl` chose. It needs no townsim.

    python train.py             learns from the same rows as model.pkl did, in $rows
    python train.py DATA        learns from all rows of a CSV or Parquet file with the same columns

Either way it saves a scikit-learn Pipeline, from raw rows to predictions, as retrained.pkl or as
--out. The model is defined first. The steps that it is made of follow below `main`.
"""

$imports

TARGET = $target
LABELS = $labels
"""The classes. There are none in a regression."""
METRIC = $metric
"""scikit-learn's name for the search's metric, if it has one."""
ALL_ROWS = $all_rows
"""Whether the held-out rows are learnt from too."""


$model


def reader():
    """The first step, which parses each column that the model uses."""
    return $reader


def saved_rows():
    """The search's table, already parsed: its rows, their targets, and which were held out."""
    table = pd.read_parquet(Path(__file__).with_name("$rows"))
    y, held_out = (table.pop(name).to_numpy() for name in table.columns[-2:])
    words = {name: object for name in table if table[name].dtype.kind == "O"}
    return table.astype(words), y, held_out


def new_rows(file):
    """Those rows of a file that have a target, parsed, and their targets. None is held out."""
    if file.suffix == ".parquet":
        table = pd.read_parquet(file)
    else:
        table = pd.read_csv(file, sep=None, engine="python", dtype=str, keep_default_na=False)
    cells = table.rename(columns=lambda name: tidy(name))[TARGET]
    y = as_labels(cells, LABELS) if LABELS else $target_parser(cells)
    table, y = table[y.notna()], y.dropna().infer_objects().to_numpy()
    return reader().transform(table), y, np.zeros(len(y), dtype=bool)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default=Path("retrained.pkl"))
    options = parser.parse_args()
    rows, y, held_out = new_rows(options.data) if options.data else saved_rows()
    held_out = held_out & (not ALL_ROWS)
    fitted = fit(rows[~held_out].reset_index(drop=True), y[~held_out])
    carry_source(globals(), Path(__file__).read_text(encoding="utf-8"))
    options.out.write_bytes(pickle.dumps(Pipeline([("read", reader()), ("blend", fitted)])))
    print(f"Learnt from {np.sum(~held_out):,} rows, and saved {options.out}")
    if METRIC and held_out.any():
        score = get_scorer(METRIC)(fitted, rows[held_out].reset_index(drop=True), y[held_out])
        print(f"{METRIC} on {held_out.sum():,} held-out rows: {score:.4f}")


$steps


if __name__ == "__main__":
    main()
''')
_IMPORTS = (
    "import argparse",
    "import pickle",
    "from pathlib import Path",
    "from sklearn.metrics import get_scorer",
    "from sklearn.pipeline import Pipeline",
)
_BLEND = Template('''\
def candidates():
    """Each candidate's weight, the most rows that there was time to fit it on, and its steps."""
    return $candidates


def fit(rows, y):
    """The weighted mean of the candidates, fitted on parsed rows."""
    weights, most_rows, members = zip(*candidates())
    if LABELS:
        y = pd.Index(LABELS).get_indexer(y)
    for member, most in zip(members, most_rows):
        picked = np.sort(np.random.default_rng($seed).permutation(len(rows))[:most])
        member.fit(rows.iloc[picked], y[picked])
    return $blend''')


@dataclass
class Source:
    """Python source that is being written, with the imports that it needs."""

    imports: set[str] = field(default_factory=set)

    def of(self, value: Any, indent: int = 0, taken: int = 0) -> str:
        """An expression for the value. `taken` characters of its first line are in use."""
        if (parts := self._parts(value)) is None:
            return self._atom(value)
        start, items, end = parts
        inner = [key + self.of(item, indent + 4, len(key)) for key, item in items]
        line = start + ", ".join(inner) + "," * (start == "(" and len(inner) == 1) + end
        if "\n" not in line and indent + taken + len(line) < _WIDTH:
            return line
        margin = " " * indent
        return start + "".join(f"\n{margin}    {item}," for item in inner) + f"\n{margin}{end}"

    def _parts(self, value: Any) -> tuple[str, list[tuple[str, Any]], str] | None:
        if type(value) in (list, tuple):
            start, end = "[]" if type(value) is list else "()"
            return start, [("", item) for item in value], end
        if type(value) is dict:
            return "{", [(f"{self.of(key)}: ", item) for key, item in value.items()], "}"
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return "np.array(", [("", value.tolist())], ")"
        if not isinstance(value, type) and (hasattr(value, "get_params") or is_dataclass(value)):
            changed = [(f"{name}=", item) for name, item in _settings(value)]
            return f"{self._atom(type(value))}(", changed, ")"
        return None

    def _atom(self, value: Any) -> str:
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        name, module = getattr(value, "__name__", ""), getattr(value, "__module__", "") or ""
        if getattr(np, name, None) is value:
            return f"np.{name}"
        if inspect.getmodule(value) in PORTABLE:
            return name
        path = module.split(".")
        for package in (".".join(path[: at + 1]) for at in range(len(path))):
            if getattr(sys.modules.get(package), name, None) is value:
                self.imports.add(f"from {package} import {name}")
                return name
        return f"pickle.loads({pickle.dumps(value)!r})"


def _settings(value: Any) -> Iterator[tuple[str, Any]]:
    """The arguments that it was made with, without those that are the defaults."""
    if is_dataclass(value):
        given = {each.name: getattr(value, each.name) for each in fields(value)}
    else:
        given = value.get_params(deep=False)
    defaults = inspect.signature(type(value)).parameters
    for name, setting in given.items():
        if name not in defaults or repr(defaults[name].default) != repr(setting):
            yield name, setting


def blend_source(source: Source, blend: Any, most_rows: list[int | None], seed: int) -> str:
    """The definition of `fit` for a blend, whose members learn from at most these many rows."""
    candidates = list(zip(blend.weights, most_rows, blend.members, strict=True))
    labels = ""
    if len(blend.labels):
        labels = ", np.array(LABELS" + (", dtype=object)" if blend.labels.dtype == object else ")")
    return _BLEND.substitute(
        candidates=source.of(candidates, 4, len("return ")),
        seed=seed,
        blend=f"{type(blend).__name__}(list(members), list(weights){labels})",
    )


def training_script(
    source: Source, model: str, problem: Problem, reader: Any, *, metric: str | None, refit: bool
) -> str:
    """The text of train.py. `model` defines `fit(rows, y)`, which returns a fitted estimator."""
    steps = portable_source()
    lines = steps.split("\n")
    imports = {*_IMPORTS}
    for node in reversed(ast.parse(steps).body):
        if isinstance(node, ast.Import):
            imports.add(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom):
            imports |= {f"from {node.module} import {ast.unparse(name)}" for name in node.names}
        else:
            continue
        del lines[node.lineno - 1 : node.end_lineno]
    parts = {
        "target": repr(problem.target),
        "labels": source.of(problem.labels.tolist(), 0, len("LABELS = ")),
        "reader": source.of(reader, 4, len("return ")),
        "target_parser": source.of(problem.target_parser),
    }
    return _SCRIPT.substitute(
        parts,
        rows=ROWS,
        imports=_import_lines(imports | source.imports),
        metric=repr(metric),
        all_rows=refit,
        model=model,
        steps=_squeezed("\n".join(lines)),
    )


def _import_lines(imports: set[str]) -> str:
    """Sorted and merged, with the standard library's first."""
    merged: dict[str, list[str]] = {}
    for line in sorted(imports, key=lambda line: (line.startswith("from"), line)):
        start, _, name = line.partition(" import ")
        merged.setdefault(start, []).append(name)
    groups: tuple[list[str], list[str]] = ([], [])
    for start, names in merged.items():
        standard = start.split()[1].partition(".")[0] in sys.stdlib_module_names
        groups[not standard].append(f"{start} import {', '.join(names)}" if names[0] else start)
    return "\n\n".join("\n".join(group) for group in groups)


def _squeezed(text: str) -> str:
    while "\n\n\n\n" in text:
        text = text.replace("\n\n\n\n", "\n\n\n")
    return text.strip()


def parsed_table(problem: Problem, columns: list[str], hold_out: Any) -> pd.DataFrame:
    """What train.py learns from: these columns, the target, and whether each row was held out."""
    table, everyone = problem.rows[columns].copy(), np.arange(len(problem.y))
    flag = "held_out"
    while flag in (*columns, problem.target):
        flag += "_"
    table[problem.target], table[flag] = problem.truth(everyone), np.isin(everyone, hold_out)
    return table
