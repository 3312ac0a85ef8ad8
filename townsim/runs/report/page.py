"""Puts the page's code, its chart library and its data into one file."""

import base64
import gzip
import hashlib
import html
import json
import math
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from townsim.errors import UsageError

MARK = b'<meta name="generator" content="townsim report">'
_FIRST = ("base.js", "address.js", "page.css", "views.css")
_LAST = ("main.js", "media.css")


def as_json(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=str)
    except UnicodeEncodeError:
        return json.dumps(_finite(value), default=str).encode()


def pack(value: Any) -> str:
    """As gzipped JSON in base64: small, and nothing in it can be taken for markup."""
    return _zipped(as_json(value))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _zipped(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 5, mtime=0)).decode()


def _digest(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


@cache
def _plotly() -> tuple[str, str]:
    """The library, packed, and its digest. Its Python side is never imported."""
    spec = find_spec("plotly")
    path = Path(spec.origin).parent / "package_data/plotly.min.js" if spec and spec.origin else None
    if path is None or not path.is_file():
        raise UsageError("a report needs the plotly package. Install it: pip install plotly")
    script = path.read_text(encoding="utf-8")
    return _zipped(script.encode()), _digest(script)


def _asset(name: str) -> str:
    return files("townsim.runs.report").joinpath("static", name).read_text(encoding="utf-8")


def _joined(suffix: str) -> str:
    """All the static files of one kind. Between the first and the last, they go by name."""
    found = {each.name for each in files("townsim.runs.report").joinpath("static").iterdir()}
    names = (*_FIRST, *sorted(found.difference(_FIRST, _LAST)), *_LAST)
    return "\n".join(_asset(name) for name in names if name.endswith(suffix))


def render(title: str, parts: Mapping[str, str], *, live: bool = False) -> bytes:
    """`parts` are packed. The page opens `main` at once, and the others when it needs them.

    A `live` page has none, and may ask its own server for data.
    """
    script = '"use strict";\n' + _joined(".js")
    plotly, plotly_digest = _plotly()
    blocks = (
        f'<script type="text/plain" id="part-{name}">{content}</script>'
        for name, content in {**parts, "plotly": plotly}.items()
    )
    page = Template(_asset("page.html")).substitute(
        title=html.escape(title),
        digests=f"{_digest(script)} {plotly_digest}",
        server="'self'" if live else "'none'",
        style=_joined(".css"),
        parts="\n".join(blocks),
        script=script,
    )
    return page.encode(errors="replace")
