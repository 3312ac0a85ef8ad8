"""The two checks that every read and write of a field goes through."""

from __future__ import annotations

from typing import TYPE_CHECKING

from townsim.errors import Refused
from townsim.state.permissions.disguise import no_attribute
from townsim.state.permissions.rights import WORLD, Rights, authority, current, run_as
from townsim.state.records import Box, EntityBase, Record, Tracked, node_of, refuse_undone
from townsim.state.schema import schema_of, shown_class

if TYPE_CHECKING:
    from townsim.state.transaction import Transaction


def check_read(record: Record, field: str, private: bool) -> None:
    """Refuse the read of a field, or record it. The entity must be in a store."""
    if record.undone:
        raise refuse_undone(record)
    txn = current.get()
    if txn is None or txn.store is not record.store:
        in_host = record.store is not None and record.store.in_host
        if private and not (in_host and authority(None).trusted):
            raise Refused(f"{record.kind}.{field} is private.")
        return
    if private:
        rights = authority(txn)
        if not rights.trusted:
            if not may_see(txn, rights.me, record, field):
                raise _unseen(record, field)
            if rights is txn.opener and rights.me is not record.entity:
                txn.seen.add((record, field))
        elif not (txn.is_trusted or txn.read_only) and _holds_objects(record.values.get(field)):
            _note_sight(txn, record, field)  # which can change without a write to the field
        if txn.secrets is not None:
            value = record.values.get(field)
            txn.secrets[record, field, id(value)] = value
    if txn.recording and (record, field) not in txn.reads:
        txn.note_read(record, field, private)


def may_see(txn: Transaction, viewer: EntityBase | None, record: Record, field: str) -> bool:
    """Whether a character, or a session that has none, may now read a private field."""
    schema = schema_of(type(record.entity))
    if viewer is record.entity:
        return field not in schema.hidden
    if viewer is None or field not in schema.opened:
        return False
    rule = schema.opened[field].visible_to
    assert rule is not None
    txn.settle()
    outer = txn.caller, txn.secrets
    try:
        txn.caller, txn.secrets = viewer, None
        with txn.looking("a visible_to rule"):
            return run_as(txn, WORLD, lambda: bool(rule(record.entity, viewer)))
    except Exception as error:
        # The rule sees private fields, so its error is for the world's author alone.
        txn.warn(
            f"The visible_to rule of {record.kind}.{field} raised {type(error).__name__}: "
            f"{error}. The viewer was not shown the field."
        )
        return False
    finally:
        txn.caller, txn.secrets = outer


def _unseen(record: Record, field: str) -> Exception:
    schema = schema_of(type(record.entity))
    if field in schema.opened:
        return Refused(f"{record.kind}.{field} of {record.label} is not visible to you now.")
    if field not in schema.hidden:
        return Refused(f"{record.kind}.{field} of {record.label} is private.")
    if not authority(None).trusted:
        return no_attribute(record.entity, field)
    # No agent's code is running, so this is a hook, and its author reads the error.
    return Refused(f"{record.kind}.{field} is hidden. To read it here, mark the method with @view.")


def check_write(record: Record, field: str) -> Transaction:
    """Refuse the write, or return the transaction that it belongs to."""
    txn = current.get()
    if txn is None or txn.store is not record.store or txn.closed or txn.read_only or record.undone:
        raise unchangeable(record, field)
    rights = authority(txn, 3)
    if not rights.trusted:
        raise Refused(f"you cannot set {record.kind}.{field} directly. {advice(rights, record)}")
    if not txn.is_trusted and field in schema_of(type(record.entity)).opened:
        _note_sight(txn, record, field)
    return txn


def _note_sight(txn: Transaction, record: Record, field: str) -> None:
    """Note whether the session sees a field before it changes, as a change tells its old value."""
    me = txn.opener.me
    is_opened = field in schema_of(type(record.entity)).opened
    if is_opened and me is not record.entity and (record, field) not in txn.in_sight:
        txn.in_sight[record, field] = record in txn.created or may_see(txn, me, record, field)


def _holds_objects(value: object) -> bool:
    return type(value) is Box or (isinstance(value, Tracked) and node_of(value).boxed)


def unchangeable(record: Record, field: str = "") -> Refused:
    """Why the running code has no transaction in which this entity, or its field, may change."""
    txn = current.get()
    if record.undone:
        return refuse_undone(record)
    what = f"{record.kind}.{field}" if field else record.label
    if txn is not None and txn.store is record.store and not txn.closed:
        return Refused(f"{what} cannot change here: {txn.read_only} may only read.")
    return Refused(
        f"{what} belongs to a runtime, and changes only in its cells. Go through the Ref that "
        "inject() returned, or through execute()."
    )


def require_trust(what: str) -> Rights:
    rights = authority(current.get())
    if not rights.trusted:
        raise Refused(f"you cannot {what}. {advice(rights)}")
    return rights


def advice(rights: Rights, record: Record | None = None) -> str:
    """Advice for a refused session: the actions that it can use instead."""
    parts = []
    if rights.me is not None and (own := schema_of(type(rights.me)).actions):
        parts.append(f"Your actions: {', '.join(action.usage for action in own.values())}.")
    if record is not None and record.entity is not rights.me:
        schema = schema_of(shown_class(type(record.entity)))
        if schema.actions and not schema.is_character:
            usages = ", ".join(action.usage for action in schema.actions.values())
            parts.append(f"{record.kind}'s actions: {usages}.")
    return " ".join(parts) or "Entities change only through actions."
