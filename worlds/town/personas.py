"""Reads a user's personas from a CSV or TOML file, and checks them."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from townsim import UsageError
from townsim.worlds.tables import Entry, read_entries, tidy

MAX_NAME = 80
MAX_PERSONA = 10_000
"""Characters in all that is said of one resident."""
MAX_MONEY = 10**12

_HEADINGS = {
    "name": "name, names, full name, resident, nombre, nom, nome, naam, namn, navn, nimi, imię, "
    "jméno, név, isim, ad, nama, tên, имя, фио, ім'я, όνομα, الاسم, اسم, שם, नाम, ชื่อ, 名前, 氏名, "
    "姓名, 名字, 이름",
    "first name": "first name, firstname, given name, vorname, prénom",
    "surname": "surname, last name, lastname, family name, nachname, apellido, фамилия",
    "job": "job, occupation, profession, beruf, métier, trabajo, oficio, profesión, profissão, "
    "lavoro, beroep, zawód, meslek, профессия, работа, المهنة, 職業, 职业, 직업",
    "money": "money, coins, geld, argent, dinero, dinheiro, soldi, деньги, 所持金, 金钱, 돈",
    "about": "about, persona, description, bio, beschreibung, descripción, descrição, описание",
    "home": "home",
    "workplace": "workplace",
    "lives with": "lives with",
}
_KEYS = {word: key for key, words in _HEADINGS.items() for word in words.split(", ")}
_THOUSANDS = re.compile(r"([1-9]\d{0,2}([,.'’ ])\d{3}(?:\2\d{3})*)(?:[.,]00?)?")


def load_personas(
    path: str | os.PathLike[str], *, encoding: str | None = None
) -> list[dict[str, Any]]:
    """The personas in a CSV or TOML file, for the town's `personas` setting.

    Each has a `name`, and perhaps `job`, `money`, `about`, `home`, `workplace`, `lives with` and
    any other keys. Give the file's `encoding` if the one that is guessed is wrong.
    """
    file = Path(path)
    try:
        no_header = 'no column is headed "name". Add a row such as: name,job,about'
        personas = checked(read_entries(file, encoding, _known_headings, no_header))
        if not personas:
            raise UsageError("it lists no one. Give each resident a row, or a [[residents]] table.")
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    return personas


def checked(entries: Iterable[Entry]) -> list[dict[str, Any]]:
    """The personas with their standard keys, text for values, and whole coins for `money`."""
    personas = []
    seen: dict[str, str] = {}
    for where, entry in entries:
        try:
            persona = _persona(entry)
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
        name = persona["name"]
        if (first := seen.get(name.casefold())) is not None:
            raise UsageError(
                f"{where}: {name!r} is already the name at {first}. Names must differ."
            )
        seen[name.casefold()] = where
        personas.append(persona)
    return personas


def _persona(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        raise UsageError(f"a persona is a table with a name, not {type(entry).__name__}.")
    persona: dict[str, Any] = {}
    for heading, value in entry.items():
        key, text = _key(str(heading)), _text(value)
        if text:
            persona[tidy(str(heading)) + " (2)" if key in persona else key] = text
    if sum(len(key) + len(text) for key, text in persona.items()) > MAX_PERSONA:
        raise UsageError(f"this persona is longer than {MAX_PERSONA:,} characters. Shorten it.")
    parts = (persona.pop(key, "") for key in ("first name", "name", "surname"))
    name = " ".join(" ".join(parts).split())
    if not name:
        raise UsageError("the name is missing.")
    if len(name) > MAX_NAME:
        raise UsageError(f"the name {name[:20]!r}… is longer than {MAX_NAME} characters.")
    if "job" in persona:
        persona["job"] = " ".join(persona["job"].split())
    if "money" in persona:
        persona["money"] = _money(persona["money"])
    return {"name": name, **persona}


@lru_cache(maxsize=256)
def _key(heading: str) -> str:
    heading = " ".join(tidy(heading).split())
    plain = unicodedata.normalize("NFKC", heading).lower().replace("_", " ").replace("-", " ")
    return _KEYS.get(re.sub(r"\(.*\)$", "", plain).strip(" *:#"), heading)


def _text(value: Any, depth: int = 0) -> str:
    if depth > 10:
        raise UsageError("a value is nested more than 10 deep.")
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_text(item, depth + 1)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(_text(item, depth + 1) for item in value)
    return "" if value is None else tidy(str(value))


def _money(text: str) -> int:
    bare = "".join(
        c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Sc"
    )
    bare = bare.removesuffix("coins").strip()
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", bare):
        raise UsageError(f"money {text!r} can be read in two ways. Write it without the point.")
    if grouped := _THOUSANDS.fullmatch(bare):
        bare = re.sub(r"\D", "", grouped[1])
    with contextlib.suppress(ValueError):
        coins = float(bare.replace(",", "."))
        if coins.is_integer() and 0 <= coins <= MAX_MONEY:
            return int(coins)
    raise UsageError(f"money must be a whole number from 0 to {MAX_MONEY:,}, not {text[:40]!r}.")


def _known_headings(cells: list[str]) -> int:
    """How many standard keys the row names, or 0 if it has no heading for the name."""
    keys = set(map(_key, cells)) & _HEADINGS.keys()
    return len(keys) if keys & {"name", "first name"} else 0
