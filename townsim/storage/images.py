"""Stores each image once, for all the cells and messages that hold it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from townsim.errors import UsageError
from townsim.protocol.images import Image
from townsim.storage.file import RunFile

ImageKey = tuple[str, str]
"""An image's digest and description."""


def store_images(file: RunFile, images: Iterable[Image]) -> list[ImageKey]:
    keys = []
    for image in images:
        keys.append((image.digest, image.description))
        file.run("INSERT OR IGNORE INTO images VALUES (?, ?)", keys[-1][0], image.data)
    return keys


def load_images(query: Callable[..., list[Any]], keys: Iterable[ImageKey]) -> tuple[Image, ...]:
    select = "SELECT data FROM images WHERE digest = ?"
    try:
        return tuple(Image(query(select, digest)[0][0], words) for digest, words in keys)
    except (IndexError, ValueError):
        raise UsageError("an image in the run file is missing or damaged.") from None


def figure_keys(
    query: Callable[..., list[Any]], first: int, last: int
) -> dict[int, list[ImageKey]]:
    """The figures of the entries from `first` to `last`, by entry."""
    found = defaultdict(list)
    select = "SELECT entry, image, description FROM figures WHERE entry BETWEEN ? AND ?"
    for entry, digest, words in query(f"{select} ORDER BY entry, position", first, last):
        found[entry].append((digest, words))
    return dict(found)


def store_stage_figures(
    file: RunFile, agent: str, figures: Iterable[Image], asides: Iterable[str]
) -> None:
    """A pipeline's file has no cells, so figures go with the agent's latest call but `asides`."""
    file.commit()
    select = "SELECT id, purpose FROM calls WHERE agent = ? ORDER BY id DESC"
    call = next(number for number, purpose in file.query(select, agent) if purpose not in asides)
    keys = enumerate(store_images(file, figures))
    file.put("stage_figures", *((call, at, *key) for at, key in keys))
    file.commit()


def stage_figures(query: Callable[..., list[Any]], call: int) -> tuple[Image, ...]:
    """In a pipeline's file, the figures of the cell that a call's reply became."""
    select = "SELECT image, description FROM stage_figures WHERE call = ? ORDER BY position"
    return load_images(query, query(select, call))
