"""`handoff`: a typed move of one object from one agent to another."""

from collections.abc import Callable
from typing import Any

from townsim import protocol as p
from townsim.agents.agent import Agent
from townsim.errors import UsageError
from townsim.protocol.names import check_name
from townsim.runtime.client import check_trust, check_type, renewed_client
from townsim.runtime.handoff import Contract, End, transfer_object
from townsim.runtime.ref import Address, Ref
from townsim.runtime.session import Session
from townsim.state.codec.encoding import valid_text


def _end(party: Agent | Session, role: str, name: str) -> End:
    session = party.session if isinstance(party, Agent) else party
    if not isinstance(session, Session):
        raise UsageError(f"the {role} must be an Agent or a Session, not {party!r:.60}.")
    check_name(name)
    return End(renewed_client(session), p.VariableRef(session.name, name))


def handoff(
    sender: Agent | Session,
    receiver: Agent | Session,
    name: str,
    kind: Any = None,
    *,
    check: Callable[[Any], object] | None = None,
    to: str | None = None,
    description: str = "",
    share: bool = False,
    trust: bool = False,
) -> Any:
    """Give the receiver a copy of the sender's variable, as `to` or by the same name.

    It must be of the type `kind`, and `check` must return True for it. Both are applied where the
    object arrives, and if either fails the receiver gets nothing. With `share`, two agents of one
    runtime hold the same object. `trust` is needed only for an agent's code to enter an inline
    runtime from another backend. Returns a `Ref` to the receiver's variable.
    """
    source = _end(sender, "sender", name)
    target = _end(receiver, "receiver", name if to is None else to)
    check_type("kind", kind)
    check_trust(trust)
    if check is not None and not callable(check):
        raise UsageError(f"check must be a function of the object, not {check!r:.60}.")
    contract = Contract(kind, check, bool(share), trust, valid_text(str(description)))
    found = transfer_object(source, target, contract, f"{source.variable.session}'s {name}")
    at = target.variable
    return Ref(Address(target.client, ("name", at.name, at.session), at.name).anchored(found))
