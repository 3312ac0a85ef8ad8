"""The actions on offer as a menu, a JSON schema or tools, and the line of code for a choice."""

import json
import re
from typing import Any

from townsim.kernel.offers import variable_for
from townsim.kernel.protocol import Briefing, Offer, Parameter

WAIT = "wait"
FINISH = "finish"
REST = "rest"
REMEMBER = "remember"
MAX_REST = 12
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
        values = schema["enum"]
        if len(values) > 3 and all(
            type(v) is int and v == values[0] + i for i, v in enumerate(values)
        ):
            return f"{values[0]}..{values[-1]}"
        return " | ".join(json.dumps(value, ensure_ascii=False) for value in schema["enum"])
    if "anyOf" in schema:
        return " | ".join(map(_kind_text, schema["anyOf"]))
    if isinstance(schema.get("items"), dict):
        return f"[{_kind_text(schema['items'])}, …]"
    kind = schema.get("type", "any")
    return " | ".join(kind) if isinstance(kind, list) else str(kind)


class Menu:
    """`answer` is the schema of a task's result, if the agent has a task to finish."""

    def __init__(self, briefing: Briefing, answer: dict[str, Any] | None = None) -> None:
        self.offers = {
            offer.name if offer.owner in ("me", "") else f"{offer.owner}.{offer.name}": offer
            for offer in briefing.offers
        }
        built_in = [Offer(WAIT, "Do nothing.", [], "")]
        if answer is not None:
            value = Parameter("value", answer, required=False)
            built_in = [Offer(FINISH, "End your task, with its result.", [value], "")]
        if "rest" in briefing.helpers:
            built_in.append(_rest_offer(briefing.watchable))
        if "memory" in briefing.helpers:
            fact = Parameter("text", {"type": "string"}, required=True)
            built_in.append(Offer(REMEMBER, "Keep a fact for later.", [fact], ""))
        self._built_in = [
            offer for offer in built_in if self.offers.setdefault(offer.name, offer) is offer
        ]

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

    def _tool_names(self) -> dict[str, str]:
        """Servers allow few signs in a tool's name."""
        names: dict[str, str] = {}
        for name in self.offers:
            safe = re.sub(r"[^A-Za-z0-9_-]", "_", name.removeprefix("tools."))[:60]
            names[f"{safe}_{len(names)}" if safe in names else safe] = name
        return names

    def tools(self) -> tuple[dict[str, Any], ...]:
        def parameters(offer: Offer) -> dict[str, Any]:
            properties = {p.name: p.schema for p in offer.parameters}
            required = [p.name for p in offer.parameters if p.required]
            return {"type": "object", "properties": properties, "required": required}

        offers = ((safe, self.offers[name]) for safe, name in self._tool_names().items())
        return tuple(
            {"name": safe, "description": offer.doc, "parameters": parameters(offer)}
            for safe, offer in offers
        )

    def called(self, tool: str, arguments: dict[str, Any], targets: dict[str, int]) -> str:
        names = self._tool_names()
        if tool not in names:
            raise BadChoice(f"There is no such tool. Choose from: {', '.join(names)}.")
        return self._line(names[tool], arguments, targets)

    def chosen(self, data: dict[str, Any], targets: dict[str, int]) -> str:
        """The line of code for a choice. `targets` gains the entities that its names stand for."""
        name, arguments = _unwrapped(data)
        if not isinstance(name, str) or name not in self.offers:
            raise BadChoice(f"That is not on the list. Choose from: {', '.join(self.offers)}.")
        return self._line(name, arguments, targets)

    def _line(self, name: str, arguments: dict[str, Any], targets: dict[str, int]) -> str:
        offer = self.offers[name]
        if name == WAIT and offer in self._built_in:
            return "pass"
        parameters = {parameter.name: parameter for parameter in offer.parameters}
        missing = [p.name for p in offer.parameters if p.required and p.name not in arguments]
        if missing or arguments.keys() - parameters.keys():
            raise BadChoice(f"{name} takes these arguments: {', '.join(parameters) or 'none'}.")
        if name == REST and offer in self._built_in:
            return _rest_line(parameters, arguments)
        owner = _bind(offer.owner, offer.number, targets) if offer.number else offer.owner
        given = ", ".join(
            ("" if parameter.positional else f"{key}=")
            + _source(parameter, arguments[key], targets)
            for key, parameter in parameters.items()
            if key in arguments
        )
        return f"{owner}.{offer.name}({given})".removeprefix(".")


def _rest_offer(watchable: list[str]) -> Offer:
    parameters = [Parameter("ticks", {"enum": list(range(1, MAX_REST + 1))}, required=True)]
    if watchable:
        parameters.append(Parameter("unless_changes", {"enum": watchable}, required=False))
    return Offer(REST, "Skip some turns, unless you are spoken to.", parameters, "")


def _rest_line(parameters: dict[str, Parameter], arguments: dict[str, Any]) -> str:
    ticks = _source(parameters["ticks"], arguments["ticks"], {})
    if "unless_changes" not in arguments:
        return f"rest({ticks})"
    _source(parameters["unless_changes"], arguments["unless_changes"], {})
    field = f"world.{arguments['unless_changes']}"
    return f"rest({ticks}, until=lambda was={field}: {field} != was)"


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
