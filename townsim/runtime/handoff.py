"""Moves an object from one session to another, in one runtime or between two."""

from collections.abc import Callable
from typing import Any, NamedTuple

from townsim import protocol as p
from townsim.errors import CheckFailed, TownsimError, UsageError, WrongType
from townsim.runtime.backends.ray_actor import RayBackend
from townsim.runtime.client import KernelClient
from townsim.runtime.marshal.allowlist import MISSING


class End(NamedTuple):
    """One end of a handoff: a variable, and the client of the runtime that holds it."""

    client: KernelClient
    variable: p.VariableRef


class Contract(NamedTuple):
    """What the receiver of a handoff requires of the object, and how it is passed."""

    kind: Any = None
    check: Callable[[Any], object] | None = None
    share: bool = False
    trust: bool = False
    description: str = ""
    from_json: bool = False
    """Whether a model that writes no code gave the value, which is then converted to `kind`."""


def transfer_object(source: End, target: End, contract: Contract, label: str) -> p.RefValue:
    """Either the receiver gets the object, checked, or nothing changes. `label` is for errors."""
    to, client = target.variable, target.client
    entry = p.Handoff(
        f"{_text(source.variable)} → {_text(to)}",
        to,
        p.Payload(b""),
        description=contract.description,
        from_json=contract.from_json,
    )
    values = {"kind": contract.kind, "check": contract.check}
    if source.client is client:
        entry.origin, entry.share = source.variable, contract.share
    elif contract.share:
        raise UsageError(f"{label} cannot be shared between two runtimes. Hand over a copy.")
    else:
        query = p.Pack(source.variable, with_entities=not (source.variable.cell or to.cell))
        # An inline runtime is the host, where a confined kernel must not choose what runs.
        query.for_host = client.backend == "inline" and source.client.backend != "inline"
        payload = _pack(source.client, client, query, entry, label)
        if query.for_host:
            try:
                values["value"] = source.client.marshaller.unpack(payload, trust=contract.trust)
            except UsageError as error:
                raise UsageError(f"{label} cannot enter an inline runtime: {error}") from None
        else:
            entry.values = None if entry.ticket else payload
            entry.aliases = _introduce(payload.names, source.client, client)

    def with_contract(payload: p.Payload) -> p.Handoff:
        entry.terms = payload
        return entry

    arrived = _value(client.send(values, with_contract).outcome, label)
    return arrived.found or p.RefValue("other")


def _text(variable: p.VariableRef) -> str:
    name = "result" if variable.name == p.ANSWER else variable.name
    return (
        f"cell {variable.cell} of {variable.session}"
        if variable.cell
        else f"{variable.session}.{name}"
    )


def _value(outcome: p.Outcome, label: str) -> Any:
    failure = outcome.failure
    if failure is None:
        return outcome.value
    kinds: dict[str, type[TownsimError]] = {"WrongType": WrongType, "CheckFailed": CheckFailed}
    message = failure.message
    message = label + message[2:] if message.startswith("it ") else message
    if failure.stopped:
        message = f"{label} was not handed over. {message}"
    raise kinds.get(failure.kind, UsageError)(message)


def _pack(
    source: KernelClient, target: KernelClient, query: p.Pack, entry: p.Handoff, label: str
) -> p.Payload:
    """Between Ray runtimes the payload stays in the object store, and only its names come here.

    A receiver with a run file needs the bytes in this process, which writes that file.
    """
    here, there = (getattr(client.engine, "backend", None) for client in (source, target))
    direct = isinstance(here, RayBackend) and isinstance(there, RayBackend)
    query.held = direct and not target.engine.journal.persistent
    payload: p.Payload = _value(source.engine.ask(query), label)
    if query.held:
        assert isinstance(there, RayBackend)
        there.expect(entry, vars(payload)["held"])
    return payload


def _introduce(names: list[str], source: KernelClient, target: KernelClient) -> dict[str, str]:
    """Have the user's code that the object needs sent to the target, and give its names there."""
    aliases, registry = {}, source.marshaller.registry
    with target.engine.lock:
        for name in names:
            module = name.partition(":")[0]
            if (thing := registry.find(name)) is not MISSING:
                target.marshaller.registry.note([thing])
                aliases[name] = target.marshaller.catalog.name_of(thing) or name
            if module in registry.modules or source.backend == "inline":
                target.marshaller.modules_met.append(module)
    return {name: alias for name, alias in aliases.items() if alias != name}
