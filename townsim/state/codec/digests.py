"""Hashes large lists, dicts and texts in parts, so that only a part that changed is hashed again.

A digest depends on the value alone, never on how it came about, or a restored world would have
another state hash than the one that was saved.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from itertools import count, islice
from typing import Any

LARGE = 512
"""A container with more items is hashed in chunks."""
LONG = 10_000
"""A text with more characters is hashed apart from what holds it."""
_CHUNK = 128
_OPENING = 64


def digest_of(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


class TextDigests:
    """The long texts of one entity or object, each with a hash that an append can continue."""

    def __init__(self) -> None:
        self._earlier: dict[str, tuple[str, Any]] = {}
        self._current: dict[str, tuple[str, Any]] = {}

    def of(self, text: str) -> str:
        known, hasher = self._earlier.pop(text[:_OPENING], ("", None))
        if hasher is None or not (text is known or text.startswith(known)):
            known, hasher = "", hashlib.blake2b(digest_size=16)
        hasher.update(text[len(known) :].encode(errors="surrogatepass"))
        self._current[text[:_OPENING]] = text, hasher
        return str(hasher.hexdigest())

    def finished(self) -> TextDigests | None:
        """Forget the texts that were not asked for this time. None if that leaves none."""
        self._earlier, self._current = self._current, {}
        return self if self._earlier else None


class Chunks:
    """The digests of a large container's items, in runs of equal length.

    A note of a change only makes a chunk stale, so it does no harm if the change is then undone.
    """

    def __init__(self) -> None:
        self._digests: list[bytes] = []
        self._links: dict[int, list[int]] = {}
        """The entities in each chunk that has any."""
        self._objects: dict[int, list[int]] = {}
        """The tracked objects in each chunk that has any."""
        self._holders: dict[int, tuple[int, ...]] = {}
        """The chunks that hold each tracked object."""
        self._keys: list[Any] = []
        self._positions: dict[Any, int] = {}
        self._in_place = 0
        """How many items at the start have kept their positions."""
        self._stale: set[int] = set()

    def note_splice(self, start: int, removed: int, added: int) -> None:
        if removed == added:
            self._stale.update(range(start // _CHUNK, (start + added - 1) // _CHUNK + 1))
        else:
            self._in_place = min(self._in_place, start)

    def note_key(self, key: Any, *, removed: bool = False) -> None:
        """A new key needs no note, as it comes last."""
        if (position := self._positions.get(key)) is not None:
            self.note_splice(position, 1, not removed)

    def note_object(self, number: int) -> None:
        self._stale.update(self._holders.get(number, ()))

    def stale(self, data: Any, base: Any) -> dict[int, list[Any]]:
        """The items, or for a dict the pairs, of each chunk that must be given to `update`."""
        size = base.__len__(data)
        start = min(self._in_place, size)
        end = -(-size // _CHUNK)
        for index in range(end, len(self._digests)):
            self._forget(index)
        self._digests[end:] = []
        self._digests += [b""] * (end - len(self._digests))
        self._stale = {x for x in self._stale if x < end} | {*range(start // _CHUNK, end)}
        spans = {x: slice(x * _CHUNK, (x + 1) * _CHUNK) for x in sorted(self._stale)}
        if not issubclass(base, dict):
            items = data if base is list else list(base.__iter__(data))
            self._in_place = size
            return {x: list.__getitem__(items, span) for x, span in spans.items()}
        for key in self._keys[start:]:
            self._positions.pop(key, None)
        self._keys[start:] = [*islice(base.__reversed__(data), size - start)][::-1]
        self._positions.update(zip(self._keys[start:], count(start)))
        self._in_place = size
        return {
            x: [(key, dict.get(data, key)) for key in self._keys[span]] for x, span in spans.items()
        }

    def update(
        self, index: int, text: bytes, links: list[int], objects: Iterable[int] = ()
    ) -> None:
        self._forget(index)
        self._digests[index] = digest_of(text)
        if links:
            self._links[index] = links
        if objects := list(set(objects)):
            self._objects[index] = objects
            for number in objects:
                self._holders[number] = (*self._holders.get(number, ()), index)
        self._stale.discard(index)

    def _forget(self, index: int) -> None:
        self._links.pop(index, None)
        for number in self._objects.pop(index, ()):
            if others := tuple(x for x in self._holders.pop(number, ()) if x != index):
                self._holders[number] = others

    def digest(self) -> str:
        return digest_of(b"".join(self._digests)).hex()

    def links(self) -> list[int]:
        return [number for index in sorted(self._links) for number in self._links[index]]
