"""`Ref`: a handle on an object inside a runtime."""

from __future__ import annotations

import ast
import keyword
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

from townsim.errors import UsageError
from townsim.protocol.names import variable_for

if TYPE_CHECKING:
    from townsim.protocol import RefValue
    from townsim.runtime.client import KernelClient


@dataclass(frozen=True)
class Address:
    """The location of an object: an entity, a name or a call's result, and steps from there."""

    client: KernelClient
    root: tuple[Any, ...]
    label: str
    steps: tuple[tuple[str, Any], ...] = ()
    handle: object = None
    """A call's result is kept in the runtime for as long as this object lives."""
    class_name: str | None = None
    """Known only for an entity."""

    def then(self, kind: str, key: Any) -> Address:
        return replace(self, steps=(*self.steps, (kind, key)), class_name=None)

    def value(self, found: RefValue) -> Any:
        """What the user gets for what is at this address."""
        if found.kind == "scalar":
            return self.client.marshaller.scalar(found)
        return Ref(self.anchored(found))

    def anchored(self, found: RefValue) -> Address:
        """An entity is held by its number, so that its Ref follows it wherever it moves."""
        if found.kind == "entity":
            self.client.pinned.add(found.number)
            return Address(
                self.client, ("entity", found.number), found.label, class_name=found.value
            )
        if found.kind == "kept":
            return Address(
                self.client, ("kept", found.number), "result", (), self.client.keep(found)
            )
        return self

    def get(self) -> Any:
        return self.value(self.client.look("value", self))

    def ask(self, question: str, other: Any = None) -> Any:
        return self.value(self.client.look(question, self, other))


class _Statement:
    """The text of the cell that a Ref runs, and the objects that its names stand for."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.values: dict[str, Any] = {}

    def text(self, value: Any) -> str:
        address = address_of(value) if type(value) is Ref else value
        if type(address) is not Address:
            return repr(value) if _is_literal(value) else self._bind("value", value)
        text = self._bind(variable_for(address.label), replace(address, steps=()))
        for kind, key in address.steps:
            if kind == "attribute":
                text = f"{text}.{key}"
            else:
                text = f"{text}[{self.text(key)}]" if kind == "item" else f"[*{text}][{key}]"
        return text

    def _bind(self, wanted: str, value: Any) -> str:
        name, count = wanted, 1
        while name in self.values and not _same_root(self.values[name], value):
            count += 1
            name = f"{wanted}_{count}"
        self.values[name] = value
        return name

    def run(self, source: str) -> Any:
        return self.address.value(self.address.client.run(source, self.values))


def _same_root(left: Any, right: Any) -> bool:
    return type(left) is type(right) is Address and left.root == right.root


def _same_place(left: Address, right: Address) -> bool:
    """Keys are compared by identity, since `==` on an array or a Ref is no simple question."""
    return (
        left.client is right.client
        and left.root == right.root
        and [(kind, id(key)) for kind, key in left.steps]
        == [(kind, id(key)) for kind, key in right.steps]
    )


def _is_literal(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple, dict) and depth < 3 and len(value) <= 10:
        parts = [*value, *value.values()] if type(value) is dict else value
        return all(_is_literal(part, depth + 1) for part in parts)
    if type(value) not in (str, int, float, bool, type(None)):
        return False
    try:
        return len(text := repr(value)) <= 200 and bool(ast.literal_eval(text) == value)
    except ValueError:
        return False


def _assign(target: Address, value: Any) -> None:
    # After `ref.items += [x]`, Python assigns the result back to where it already is.
    if type(value) is not Ref or not _same_place(address_of(value), target):
        statement = _Statement(target)
        statement.run(f"{statement.text(target)} = {statement.text(value)}")


def _delete(target: Address) -> None:
    statement = _Statement(target)
    statement.run(f"del {statement.text(target)}")


def _in_place(operator: str) -> Any:
    def method(self: Ref, other: Any) -> Any:
        address = address_of(self)
        statement = _Statement(address)
        target = statement.text(address)
        source = f"{target} {operator} {statement.text(other)}"
        if not address.steps:  # nothing in the runtime would hold a result that is a new object
            return statement.run(f"{source}\n{target}")
        statement.run(source)
        return self

    return method


class Ref:
    """A live view of an object in a runtime.

    Scalars come out as values, and everything else as further Refs. Assigning to a Ref or calling
    it runs a cell of the orchestrator. `Runtime.retrieve(ref)` gives a copy of the object itself.
    """

    __slots__ = ("_address",)

    def __init__(self, address: Address) -> None:
        object.__setattr__(self, "_address", address)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance(ref, Farmer)` holds for a Ref to a Farmer."""
        address = address_of(self)
        if address.class_name is not None:
            with suppress(UsageError):  # a class that only the kernel can import
                return address.client.marshaller.entity_class(address.class_name)
        return Ref

    def __getattr__(self, name: str) -> Any:
        # Notebooks and libraries probe for these, and must not take the object's for the Ref's.
        if name.startswith(("__", "_ipython", "_repr_")) or not name.isidentifier():
            raise AttributeError(name)
        return address_of(self).then("attribute", name).get()

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.isidentifier():
            raise AttributeError(f"{name!r} cannot be an attribute's name")
        _assign(address_of(self).then("attribute", name), value)

    def __delattr__(self, name: str) -> None:
        if not name.isidentifier():
            raise AttributeError(name)
        _delete(address_of(self).then("attribute", name))

    def __getitem__(self, key: Any) -> Any:
        return address_of(self).then("item", key).get()

    def __setitem__(self, key: Any, value: Any) -> None:
        _assign(address_of(self).then("item", key), value)

    def __delitem__(self, key: Any) -> None:
        _delete(address_of(self).then("item", key))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        statement = _Statement(address_of(self))
        callee = statement.text(self)
        parts = [statement.text(value) for value in args]
        for name, value in kwargs.items():
            text = statement.text(value)
            usable = name.isidentifier() and not keyword.iskeyword(name)
            parts.append(f"{name}={text}" if usable else f"**{{{name!r}: {text}}}")
        return statement.run(f"{callee}({', '.join(parts)})")

    def __iter__(self) -> Iterator[Any]:
        address = address_of(self)
        found = address.client.look("items", address)
        return iter([address.then(found.kind, i).value(x) for i, x in enumerate(found.items)])

    def __len__(self) -> int:
        return int(address_of(self).ask("len"))

    def __bool__(self) -> bool:
        return bool(address_of(self).ask("bool"))

    def __contains__(self, item: Any) -> bool:
        return bool(address_of(self).ask("contains", item))

    def __eq__(self, other: object) -> bool:
        mine = address_of(self)
        if type(other) is Ref:
            theirs = address_of(other)
            if theirs.client is not mine.client:
                return False
            if mine.root[0] == theirs.root[0] == "entity" and not (mine.steps or theirs.steps):
                return mine.root == theirs.root
        return bool(mine.ask("equal", other))

    def __hash__(self) -> int:
        address = address_of(self)
        if address.root[0] != "entity" or address.steps:
            raise TypeError("only a Ref to an entity is hashable")
        return hash(address.root)

    def __reduce__(self) -> NoReturn:
        raise UsageError("a Ref cannot be copied or pickled. Get the object with retrieve(ref).")

    def __dir__(self) -> list[str]:
        address = address_of(self)
        return [str(item.value) for item in address.client.look("dir", address).items]

    def __repr__(self) -> str:
        address = address_of(self)
        if address.client.closed:
            return f"<Ref to {_Statement(address).text(address)}, in a closed runtime>"
        return str(address.ask("repr"))

    __iadd__ = _in_place("+=")
    __isub__ = _in_place("-=")
    __imul__ = _in_place("*=")
    __ior__ = _in_place("|=")
    __iand__ = _in_place("&=")


def address_of(ref: Ref) -> Address:
    address: Address = object.__getattribute__(ref, "_address")
    return address
