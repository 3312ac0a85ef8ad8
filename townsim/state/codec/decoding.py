"""Reads the tagged encoding: back into objects, or into plain data without running any code."""

import base64
from collections.abc import Callable
from enum import Flag
from typing import Any

from townsim.errors import UsageError
from townsim.state.codec.encoding import READERS
from townsim.state.ordered_set import OrderedSet
from townsim.state.records import Encoded

_UNFINISHED = object()


def tag_of(encoded: dict[str, Any]) -> str | None:
    key = next(iter(encoded), "")
    return key if key[:1] == "$" else None


class _Reader:
    """The base of both decoders. It reads scalars, containers and references within a box."""

    def __init__(self, entity: Callable[[int], Any]) -> None:
        self.entity = entity
        self._seen: list[Any] | None = None

    def decode(self, encoded: Encoded) -> Any:
        if type(encoded) is list:
            items = self._note([])
            items.extend(self._all(encoded))
            return items
        if type(encoded) is not dict:
            return encoded
        if "$entity" in encoded:  # the commonest tag
            return self._read_entity(encoded["$entity"])
        tag = tag_of(encoded)
        if tag is None:
            mapping = self._note({})
            mapping.update({key: self.decode(value) for key, value in encoded.items()})
            return mapping
        if tag in READERS:
            return READERS[tag](encoded[tag])
        read = getattr(self, f"_read_{tag[1:]}", None)
        if read is None:
            raise UsageError(f"a value is tagged {tag!r}, which this townsim does not know.")
        return read(encoded[tag])

    def _all(self, encoded: list[Encoded]) -> list[Any]:
        return [self.decode(item) for item in encoded]

    def _key(self, encoded: Encoded) -> Any:
        return self.decode(encoded)

    def _note(self, value: Any) -> Any:
        if self._seen is not None:
            self._seen.append(value)
        return value

    def _read_entity(self, number: int) -> Any:
        return self.entity(number)

    def _read_tuple(self, items: list[Encoded]) -> Any:
        return tuple(self._all(items))

    def _read_frozenset(self, members: list[Encoded]) -> Any:
        return frozenset(map(self._key, members))

    def _read_set(self, members: list[Encoded]) -> Any:
        result = self._note(set())
        result.update(map(self._key, members))
        return result

    def _read_dict(self, pairs: list[list[Encoded]]) -> Any:
        mapping = self._note({})
        mapping.update((self._key(key), self.decode(value)) for key, value in pairs)
        return mapping

    def _read_box(self, content: Encoded) -> Any:
        outer, self._seen = self._seen, []
        try:
            return self.decode(content)
        finally:
            self._seen = outer

    def _read_same(self, index: int) -> Any:
        assert self._seen is not None
        if self._seen[index] is _UNFINISHED:
            raise ValueError("it is among the arguments that it is made from")
        return self._seen[index]

    def _read_array(self, parts: list[Any]) -> Any:
        return self._note(_array(*parts).copy())


def _array(dtype: str, shape: list[int], data: str) -> Any:
    import numpy

    return numpy.frombuffer(base64.b64decode(data), dtype).reshape(shape)


class Decoder(_Reader):
    """A decoder that rebuilds objects. Like unpickling, it calls whatever `resolve` returns."""

    def __init__(
        self,
        resolve: Callable[[str], Any],
        entity: Callable[[int], Any],
        *,
        for_fields: bool = False,
    ) -> None:
        super().__init__(entity)
        self.resolve = resolve
        self.for_fields = for_fields

    def _read_set(self, members: list[Encoded]) -> Any:
        if self.for_fields and self._seen is None:
            return OrderedSet(self._all(members))
        return super()._read_set(members)

    def _read_named(self, name: str) -> Any:
        return self.resolve(name)

    def _read_enum(self, parts: list[Any]) -> Any:
        kind = self.resolve(parts[0])
        member = self.decode(parts[1])
        return kind(member) if issubclass(kind, Flag) else kind[member]

    def _read_numpy(self, parts: list[Any]) -> Any:
        import numpy

        return numpy.dtype(parts[0]).type(self.decode(parts[1]))

    def _read_record(self, parts: list[Any]) -> Any:
        kind = self.resolve(parts[0])
        values = self._read_tuple(list(parts[1].values()))
        if issubclass(kind, tuple):
            return tuple.__new__(kind, values)
        record = object.__new__(kind)
        for name, value in zip(parts[1], values, strict=True):
            object.__setattr__(record, name, value)
        return record

    def _read_object(self, parts: dict[str, Any]) -> Any:
        assert self._seen is not None
        if "global" in parts:
            return self._note(self.resolve(parts["global"]))
        index = len(self._seen)
        self._seen.append(_UNFINISHED)
        value = self._seen[index] = self.make(self.decode(parts["make"]), self._all(parts["args"]))
        if "state" in parts:
            self.set_state(value, self.decode(parts["state"]))
        self.fill(value, parts)
        return value

    def make(self, maker: Any, args: list[Any]) -> Any:
        return maker(*args)

    def set_state(self, value: Any, state: Any) -> None:
        _set_state(value, state)

    def fill(self, value: Any, parts: dict[str, Any]) -> None:
        for item in parts.get("items", ()):
            value.append(self.decode(item))
        for pair in parts.get("pairs", ()):
            key, item = self._all(pair)
            value[key] = item


def _set_state(value: Any, state: Any) -> None:
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(value).update(attributes)
    for name, item in (slots or {}).items():
        object.__setattr__(value, name, item)


class PlainDecoder(_Reader):
    """A decoder that gives plain data, which has no cycles and so can be compared and printed.

    An enum becomes its member's name, a record or an object a dict, and an array lists.
    """

    def __init__(self, entity: Callable[[int], Any]) -> None:
        super().__init__(entity)
        self._unfinished: set[int] = set()

    def decode(self, encoded: Encoded) -> Any:
        nests = type(encoded) is list or (
            type(encoded) is dict and tag_of(encoded) in (None, "$dict")
        )
        if self._seen is None or not nests:
            return super().decode(encoded)
        index = len(self._seen)
        self._unfinished.add(index)
        try:
            return super().decode(encoded)
        finally:
            self._unfinished.discard(index)

    def _read_same(self, index: int) -> Any:
        return "…" if index in self._unfinished else super()._read_same(index)

    def _read_array(self, parts: list[Any]) -> Any:
        return self._note(_array(*parts).tolist())

    def _key(self, encoded: Encoded) -> Any:
        key = self.decode(encoded)
        try:
            hash(key)
        except TypeError:
            return repr(key)
        return key

    def _read_named(self, name: str) -> Any:
        return name

    def _read_opaque(self, text: str) -> Any:
        return f"<{text}>"

    def _read_ref(self, number: int) -> Any:
        return f"<object #{-number}>"

    def _read_frame(self, parts: dict[str, Any]) -> Any:
        names = map(self._key, parts["columns"])
        return dict(zip(names, map(self._all, parts["data"]), strict=True))

    def _read_enum(self, parts: list[Any]) -> Any:
        return self.decode(parts[1])

    def _read_numpy(self, parts: list[Any]) -> Any:
        return self.decode(parts[1])

    def _read_record(self, parts: list[Any]) -> Any:
        return {name: self.decode(value) for name, value in parts[1].items()}

    def _read_object(self, parts: dict[str, Any]) -> Any:
        assert self._seen is not None
        index, stub = len(self._seen), self._note({"class": parts["class"]})
        if "global" not in parts:
            self._seen[index] = self._content(parts, stub)
        return self._seen[index]

    def _content(self, parts: dict[str, Any], stub: dict[str, Any]) -> Any:
        """Every part is read, wanted or not, because later references count them all."""
        self.decode(parts["make"])
        args = self._all(parts["args"])
        state = self.decode(parts.get("state"))
        items, pairs = self._all(parts.get("items", [])), self._pairs(parts.get("pairs", []))
        if "items" in parts or "pairs" in parts:
            return pairs if "pairs" in parts else items
        if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:
            state = {**(state[0] or {}), **state[1]}
        if type(state) is dict:
            return state.get("__dict__", state)
        if state is None and len(args) == 1:
            return args[0]
        return {**stub, "args": args, "state": state}

    def _pairs(self, pairs: list[list[Encoded]]) -> dict[Any, Any]:
        return {self._key(key): self.decode(value) for key, value in pairs}
