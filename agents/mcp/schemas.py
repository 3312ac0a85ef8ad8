"""Makes a Python name, signature and docstring from a tool's JSON schemas."""

import inspect
import keyword
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

MAX_DEPTH = 4
"""Levels of a schema that are described. A deeper one is used all the same."""
MAX_LINES = 200
_MOST_CHOICES = 12
_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
    "object": "dict",
    "array": "list",
}


def python_names(names: Iterable[str], reserved: Iterable[str] = ()) -> dict[str, str]:
    """A public identifier for each. A name that is one already is kept."""
    plain = {name: _identifier(name) for name in names}
    taken, found = set(reserved), {}
    for name in sorted(plain, key=lambda name: plain[name] != name):
        candidate = plain[name]
        while candidate in taken:
            candidate += "_"
        taken.add(candidate)
        found[name] = candidate
    return {name: found[name] for name in plain}


def _identifier(name: str) -> str:
    letters = (c if f"a{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", name))
    text = re.sub("^_+", "", "".join(letters))
    text = text if text.isidentifier() else f"n{text}"
    return f"{text}_" if keyword.iskeyword(text) else text


class Schema:
    """A JSON schema, read as far as it can be: servers send every kind, valid or not."""

    def __init__(self, node: Any, root: Any = None) -> None:
        self.root = node if root is None else root
        self.node: dict[str, Any] = node if isinstance(node, dict) else {}
        for _ in range(MAX_DEPTH):
            if not (path := self.get("$ref", str)).startswith("#"):
                break
            target = self.root
            for part in path.split("/")[1:]:
                target = target.get(part) if isinstance(target, dict) else None
            own = {key: value for key, value in self.node.items() if key != "$ref"}
            self.node = (target if isinstance(target, dict) else {}) | own
        self.required = [name for name in self.get("required", list) if isinstance(name, str)]

    def get(self, key: str, kind: type) -> Any:
        value = self.node.get(key)
        return value if isinstance(value, kind) else kind()

    def fields(self) -> dict[str, "Schema"]:
        return {
            name: Schema(node, self.root) for name, node in self.get("properties", dict).items()
        }

    def options(self) -> list["Schema"]:
        nodes = [node for key in ("anyOf", "oneOf", "allOf") for node in self.get(key, list)]
        return [Schema(node, self.root) for node in nodes[:_MOST_CHOICES]]

    def items(self) -> "Schema":
        return Schema(self.node.get("items"), self.root)

    def hint(self, depth: int = MAX_DEPTH) -> str:
        choices = [self.node["const"]] if "const" in self.node else self.get("enum", list)
        if 0 < len(choices) <= _MOST_CHOICES:
            return f"Literal[{', '.join(map(repr, choices))}]"
        kinds = self.get("type", list) or [self.get("type", str)]
        hints = [_TYPES[kind] for kind in map(str, kinds) if kind in _TYPES]
        if depth and "list" in hints and (item := self.items().hint(depth - 1)) != "object":
            hints[hints.index("list")] = f"list[{item}]"
        if depth and not hints:
            hints = [option.hint(depth - 1) for option in self.options()]
        return " | ".join(dict.fromkeys(hints)) or ("dict" if self.fields() else "object")

    def lines(self, names: dict[str, str] | None = None, depth: int = 1) -> Iterator[str]:
        """Each field, with the fields inside it. `names` are those of parameters."""
        for name, field in self.fields().items():
            kind = field.hint() + ("" if name in self.required else ", optional")
            about = " ".join(field.get("description", str).split())
            if len(choices := field.get("enum", list)) > _MOST_CHOICES:
                about = f"{about} One of {choices!r}.".lstrip()
            label = names[name] if names else repr(name)
            yield f"{'    ' * depth}{label} ({kind})" + (f": {about}" if about else "")
            if depth < MAX_DEPTH:
                yield from field.inner_lines(depth + 1)

    def inner_lines(self, depth: int) -> Iterator[str]:
        for option in (self, *self.options()):
            yield from option.lines(depth=depth)
            yield from option.items().lines(depth=depth)


class Shape:
    """One tool's signature and docstring in Python."""

    def __init__(self, description: str, takes: Any, gives: Any) -> None:
        self._takes, result = Schema(takes), Schema(gives)
        self._fields = dict.fromkeys(self._takes.required, Schema({})) | self._takes.fields()
        self._names = python_names(self._fields)
        self.wrapped = list(result.fields()) == result.required == ["result"]
        """A structured result was long obliged to be an object, so SDKs wrap any other value."""
        if self.wrapped:
            result = result.fields()["result"]
        self.signature = inspect.Signature(
            list(self._parameters()),
            return_annotation=inspect.Signature.empty if gives is None else result.hint(),
        )
        sections = [
            _section("Arguments", self._takes.lines(self._names)),
            _section("Result", result.inner_lines(1)),
        ]
        self.doc = "\n\n".join(filter(None, [inspect.cleandoc(description), *sections]))

    def _parameters(self) -> Iterator[inspect.Parameter]:
        required = self._takes.required
        declared = dict.fromkeys([*self._takes.fields(), *required])
        for name in sorted(declared, key=lambda name: name not in required):
            field = self._fields[name]
            yield inspect.Parameter(
                self._names[name],
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=inspect.Parameter.empty if name in required else field.node.get("default"),
                annotation=field.hint(),
            )
        if self._takes.node.get("additionalProperties", False) is not False or any(
            key in self._takes.node for key in ("patternProperties", "anyOf", "oneOf", "allOf")
        ):
            rest = python_names(["more"], self._names.values())["more"]
            yield inspect.Parameter(rest, inspect.Parameter.VAR_KEYWORD)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Under the server's names, which may be used in the call too. Defaults are its affair."""
        bound = self.signature.bind(*args, **{self._names.get(k, k): v for k, v in kwargs.items()})
        given = dict(bound.arguments)
        sent = {name: given.pop(own) for name, own in self._names.items() if own in given}
        for name, value in list(sent.items()):
            nullable = re.search(r"\b(None|object)\b", self._fields[name].hint())
            if value is None and name not in self._takes.required and not nullable:
                del sent[name]
        return sent | next(iter(given.values()), {})


def _section(title: str, lines: Iterator[str]) -> str:
    shown = [line for line, _ in zip(lines, range(MAX_LINES), strict=False)]
    if len(shown) == MAX_LINES:
        shown[-1] = "    …"
    return "\n".join([f"{title}:", *shown]) if shown else ""
