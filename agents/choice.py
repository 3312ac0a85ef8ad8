"""The `choice` interface: a menu and a JSON schema from the actions, and a cell from the reply."""

import json
from typing import Any

from townsim.kernel.offers import variable_for
from townsim.kernel.protocol import Offer, Parameter

WAIT = "wait"
FINISH = "finish"
MAX_TEXT = 200
"""Characters in a text argument. Without a bound, a small model may never close the string."""
MAX_ITEMS = 10


class BadChoice(Exception):
    """The reply names no action on the menu. The message is for the model."""


def _bounded(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type") == "string" and "enum" not in schema:
        return {"maxLength": MAX_TEXT, **schema}
    if schema.get("type") == "array" and isinstance(schema.get("items"), dict):
        return {"maxItems": MAX_ITEMS, **schema, "items": _bounded(schema["items"])}
    return schema


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    # Strict servers want every property required, so optional arguments are asked for too.
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _kind_text(schema: dict[str, Any]) -> str:
    if "enum" in schema:
        return " | ".join(json.dumps(value, ensure_ascii=False) for value in schema["enum"])
    if "anyOf" in schema:
        return " | ".join(map(_kind_text, schema["anyOf"]))
    if isinstance(schema.get("items"), dict):
        return f"[{_kind_text(schema['items'])}, …]"
    kind = schema.get("type", "any")
    return " | ".join(kind) if isinstance(kind, list) else str(kind)


class Menu:
    """`answer` is the schema of a task's result, if the agent has a task to finish."""

    def __init__(self, offers: list[Offer], answer: dict[str, Any] | None = None) -> None:
        self.offers = {
            offer.name if offer.owner == "me" else f"{offer.owner}.{offer.name}": offer
            for offer in offers
        }
        if answer is None:
            self.offers.setdefault(WAIT, Offer(WAIT, "Do nothing.", [], owner=""))
        else:
            value = Parameter("value", answer, required=False)
            self.offers[FINISH] = Offer(
                FINISH, "End your task, with its result.", [value], owner=""
            )

    def text(self) -> str:
        lines = ["Choose one action:"]
        for name, offer in self.offers.items():
            parameters = ", ".join(f"{p.name}: {_kind_text(p.schema)}" for p in offer.parameters)
            lines.append(f"- {name}({parameters}) {offer.doc}".rstrip())
        return "\n".join(lines)

    def schema(self) -> dict[str, Any]:
        options = [
            _object(
                {
                    "name": {"type": "string", "enum": [name]},
                    "arguments": _object({p.name: _bounded(p.schema) for p in offer.parameters}),
                }
            )
            for name, offer in self.offers.items()
        ]
        return _object({"action": {"anyOf": options}})

    def cell(self, data: dict[str, Any]) -> tuple[str, dict[str, int]]:
        """The line of code for a choice, and the entities that its names stand for."""
        name, arguments = _unwrapped(data)
        offer = self.offers.get(name) if isinstance(name, str) else None
        if offer is None:
            raise BadChoice(f"That is not on the list. Choose from: {', '.join(self.offers)}.")
        if not offer.owner and offer.name == WAIT:
            return "pass", {}
        parameters = {parameter.name: parameter for parameter in offer.parameters}
        missing = [p.name for p in offer.parameters if p.required and p.name not in arguments]
        if missing or arguments.keys() - parameters.keys():
            raise BadChoice(f"{name} takes these arguments: {', '.join(parameters) or 'none'}.")
        targets: dict[str, int] = {}
        owner = _bind(offer.owner, offer.number, targets) if offer.number else offer.owner
        given = ", ".join(
            ("" if parameter.positional else f"{key}=")
            + _source(parameter, arguments[key], targets)
            for key, parameter in parameters.items()
            if key in arguments
        )
        return f"{owner}.{offer.name}({given})".removeprefix("."), targets


def _unwrapped(data: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A server that does not enforce the schema lets flatter forms through."""
    chosen = data["action"] if isinstance(data.get("action"), dict) else data
    key = "action" if "action" in chosen else "name"
    arguments = chosen.get("arguments")
    if not isinstance(arguments, dict):
        arguments = {k: v for k, v in chosen.items() if k not in (key, "arguments")}
    return chosen.get(key), arguments


def _bind(label: str, number: int, targets: dict[str, int]) -> str:
    name = variable_for(label)
    if targets.get(name, number) != number:
        name = f"{name}_{number}"
    targets[name] = number
    return name


def _source(parameter: Parameter, value: Any, targets: dict[str, int]) -> str:
    schema = parameter.schema
    many = schema.get("type") == "array" and isinstance(value, list)
    listed = (schema.get("items", {}) if many else schema).get("enum")
    if listed is None:
        if parameter.targets:
            raise BadChoice(f"{parameter.name} must be a list.")
        return repr(value)
    parts = []
    for item in value if many else [value]:
        if item not in listed:
            raise BadChoice(f"{parameter.name} must be {_kind_text(schema)}.")
        number = parameter.targets.get(item) if isinstance(item, str) else None
        parts.append(repr(item) if number is None else _bind(item, number, targets))
    return f"[{', '.join(parts)}]" if many else parts[0]
