"""Offers a session's functions and its plain objects' methods to a model that writes no code."""

import builtins
import inspect
import typing
from collections.abc import Iterator
from typing import Any

from townsim.kernel.describe import summary_of
from townsim.kernel.offers import json_schema
from townsim.kernel.protocol import Offer, Parameter
from townsim.kernel.proxies import Bridged, Tool
from townsim.kernel.sessions import Session, Sessions
from townsim.state.arguments import TypeCheck
from townsim.state.storage import is_entity

MAX_METHODS = 30
"""An object with more, such as a DataFrame, is data and not an API."""
_TYPES = {
    name: getattr(builtins, name)
    for name in ("str", "int", "float", "bool", "list", "dict", "tuple", "set")
}
_SCOPE = {**_TYPES, "Literal": typing.Literal, "Any": Any, "__builtins__": {}}


def _callables(name: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    if type(value) is Tool or inspect.isroutine(value):
        yield "", name, value
    elif type(value) is Bridged:
        yield from ((name, method, getattr(value, method)) for method in dir(value))
    elif not is_entity(value) and not isinstance(value, type):
        members = inspect.getmembers_static(type(value), inspect.isfunction)
        methods = [method for method, _ in members if not method.startswith("_")]
        if len(methods) <= MAX_METHODS and not hasattr(type(value), "model_fields"):
            yield from ((name, method, getattr(value, method)) for method in methods)


def _schema(hint: Any, function: Any) -> dict[str, Any] | None:
    if isinstance(hint, str):  # quoted, or a bridge's, which is known by its text alone
        try:
            hint = eval(hint, dict(getattr(function, "__globals__", _SCOPE)))
        except Exception:
            hint = Any
    return json_schema(TypeCheck(hint))


def _offer(owner: str, name: str, function: Any) -> Offer | None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    parameters = []
    for each in signature.parameters.values():
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            schema, required = _schema(each.annotation, function), each.default is each.empty
            if schema is not None:
                positional = each.kind is each.POSITIONAL_ONLY
                parameters.append(Parameter(each.name, schema, required, positional=positional))
            elif required:
                return None
    return Offer(name, summary_of(function), parameters, owner)


def function_offers(sessions: Sessions, session: Session) -> list[Offer]:
    given = {name: session.namespace.get(name) for name in session.descriptions}
    found = (
        x for name, value in (sessions.shared | given).items() for x in _callables(name, value)
    )
    return [offer for offer in (_offer(*each) for each in found) if offer is not None]
