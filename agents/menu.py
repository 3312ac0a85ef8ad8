"""The available actions as text, a JSON schema or tools, and the code for a model's choice."""

import json
import re
from typing import Any

from townsim.protocol import ActionSpec, Parameter, PromptContext
from townsim.protocol.names import variable_for

WAIT = "wait"
FINISH = "finish"
REST = "rest"
REMEMBER = "remember"
MAX_REST = 12
MAX_TEXT = 200
"""Characters in a text argument. Without a bound, a small model may never close the string."""
MAX_ITEMS = 10
MENU_HEADING = "Choose one action:"
LIMITS_HEADING = "Your tools, from now on:"
NO_LIMITS = f"{LIMITS_HEADING}\n- all are possible"


class BadChoice(Exception):
    """An error for the model: its reply names no action on the menu, or wrong arguments."""


class Menu:
    """The actions that a model may choose from in one step.

    `answer` is the schema of a task's result, if the agent has a task to finish.
    """

    def __init__(self, prompt_context: PromptContext, answer: dict[str, Any] | None = None) -> None:
        self.actions = {
            action.name if action.owner in ("me", "") else f"{action.owner}.{action.name}": action
            for action in prompt_context.offers
        }
        built_in = [ActionSpec(WAIT, "Do nothing.", [], "")]
        if answer is not None:
            value = Parameter("value", answer, required=False)
            built_in = [ActionSpec(FINISH, "End your task, with its result.", [value], "")]
        if "rest" in prompt_context.helpers:
            built_in.append(_rest_action(prompt_context.watchable))
        if "memory" in prompt_context.helpers:
            fact = Parameter("text", {"type": "string"}, required=True)
            built_in.append(ActionSpec(REMEMBER, "Keep a fact for later.", [fact], ""))
        self._built_in = [
            action for action in built_in if self.actions.setdefault(action.name, action) is action
        ]

    def text(self) -> str:
        lines = [MENU_HEADING]
        for name, action in self.actions.items():
            parameters = ", ".join(f"{p.name}: {_kind_text(p.schema)}" for p in action.parameters)
            lines.append(f"- {name}({parameters}) {action.doc}".rstrip())
        return "\n".join(lines)

    def limits(self) -> str:
        """What the tools leave out, since it changes: the allowed values and impossible actions."""
        lines = []
        for tool, name in self._tool_names().items():
            action = self.actions[name]
            listed = [p for p in action.parameters if p.lasting_schema is not None]
            if not action.possible:
                lines.append(f"- {tool} is not possible")
            elif listed:
                values = (
                    f"{p.name}: {_kind_text(p.schema) if p.schema else 'leave it out'}"
                    for p in listed
                )
                lines.append(f"- {tool}({', '.join(values)})")
        return "\n".join([LIMITS_HEADING, *lines]) if lines else NO_LIMITS

    def schema(self) -> dict[str, Any]:
        options = [
            _object(
                {
                    "name": {"type": "string", "enum": [name]},
                    "arguments": _object({p.name: _bounded(p.schema) for p in action.parameters}),
                }
            )
            for name, action in self.actions.items()
        ]
        return _object({"action": {"anyOf": options}})

    def _tool_names(self) -> dict[str, str]:
        """The action for each tool name. Servers allow few characters in such a name."""
        names: dict[str, str] = {}
        for name in self.actions:
            safe = re.sub(r"[^A-Za-z0-9_-]", "_", name.removeprefix("tools."))[:60]
            names[f"{safe}_{len(names)}" if safe in names else safe] = name
        return names

    def tools(self) -> tuple[dict[str, Any], ...]:
        def parameters(action: ActionSpec) -> dict[str, Any]:
            properties = {
                p.name: p.schema if p.lasting_schema is None else p.lasting_schema
                for p in action.parameters
            }
            required = [p.name for p in action.parameters if p.required]
            return {"type": "object", "properties": properties, "required": required}

        actions = ((safe, self.actions[name]) for safe, name in self._tool_names().items())
        return tuple(
            {"name": safe, "description": action.doc, "parameters": parameters(action)}
            for safe, action in actions
        )

    def called(self, tool: str, arguments: dict[str, Any], targets: dict[str, int]) -> str:
        """The line of code for a tool call."""
        names = self._tool_names()
        if tool not in names:
            raise BadChoice(f"There is no such tool. Choose from: {', '.join(names)}.")
        return self._line(names[tool], arguments, targets)

    def chosen(self, data: dict[str, Any], targets: dict[str, int]) -> str:
        """The line of code for a choice. `targets` gains the entities that its names stand for."""
        name, arguments = _unwrapped(data)
        if not isinstance(name, str) or name not in self.actions:
            raise BadChoice(f"That is not on the list. Choose from: {', '.join(self.actions)}.")
        return self._line(name, arguments, targets)

    def _line(self, name: str, arguments: dict[str, Any], targets: dict[str, int]) -> str:
        action = self.actions[name]
        if name == WAIT and action in self._built_in:
            return "pass"
        if not action.possible:
            raise BadChoice(f"{name} is not possible just now.")
        parameters = {
            each.name: each
            for each in action.parameters
            if each.schema or each.lasting_schema is None
        }
        missing = [p.name for p in action.parameters if p.required and p.name not in arguments]
        if missing or arguments.keys() - parameters.keys():
            raise BadChoice(f"{name} takes these arguments: {', '.join(parameters) or 'none'}.")
        if name == REST and action in self._built_in:
            return _rest_line(parameters, arguments)
        owner = _bind(action.owner, action.number, targets) if action.number else action.owner
        given = ", ".join(
            ("" if parameter.positional else f"{key}=")
            + _source(parameter, arguments[key], targets)
            for key, parameter in parameters.items()
            if key in arguments
        )
        return f"{owner}.{action.name}({given})".removeprefix(".")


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


def _rest_action(watchable: list[str]) -> ActionSpec:
    parameters = [Parameter("ticks", {"enum": list(range(1, MAX_REST + 1))}, required=True)]
    if watchable:
        parameters.append(Parameter("unless_changes", {"enum": watchable}, required=False))
    return ActionSpec(REST, "Skip some turns, unless you are spoken to.", parameters, "")


def _rest_line(parameters: dict[str, Parameter], arguments: dict[str, Any]) -> str:
    ticks = _source(parameters["ticks"], arguments["ticks"], {})
    if "unless_changes" not in arguments:
        return f"rest({ticks})"
    _source(parameters["unless_changes"], arguments["unless_changes"], {})
    field = f"world.{arguments['unless_changes']}"
    return f"rest({ticks}, until=lambda was={field}: {field} != was)"


def _unwrapped(data: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A choice's name and arguments. Servers that ignore the schema let flatter forms through."""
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
