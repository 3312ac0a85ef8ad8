"""Saves all that a kernel holds as a checkpoint, and restores a new kernel from one."""

import importlib
import sys
from collections.abc import Callable, Iterable
from functools import partial, reduce
from types import FunctionType, MethodType
from typing import Any

import msgspec

from townsim.kernel.cells.hashing import given_hash, make_with_hash
from townsim.kernel.cells.proxies import Bridged, Rows, Tool
from townsim.kernel.cells.subagents import proxy_for
from townsim.kernel.guard.runtime_checks import ModuleView
from townsim.kernel.recovery.exactness import Audit, module_of
from townsim.kernel.recovery.saved_entities import SavedEntities
from townsim.kernel.recovery.saved_objects import object_rows, placeless_objects, restore_heap
from townsim.kernel.recovery.variable_digests import StaticsWatch, label_of
from townsim.kernel.serialization.pickling import (
    Pickler,
    Reduction,
    Unpickler,
    deferred_hook,
    hook,
    is_built_in_class,
    is_cell_function,
)
from townsim.kernel.serialization.transfer import Transfer
from townsim.kernel.sessions import SessionState, SessionTable
from townsim.kernel.skills import pickling
from townsim.kernel.skills.activate import Module
from townsim.protocol import (
    ORCHESTRATOR,
    Bridge,
    Save,
    SavedEntity,
    SavedSession,
    Snapshot,
    Table,
    encode,
)
from townsim.state.codec.generators import generator_name
from townsim.state.containers.places import path_to
from townsim.state.objects.heap import Root
from townsim.state.objects.paths import Paths
from townsim.state.objects.strategies import OPAQUE, Cached, is_value, layout_of
from townsim.state.ordered_set import OrderedSet
from townsim.state.permissions.rights import CELL_MODULE, Rights
from townsim.state.records import EntityBase, Tracked, blank, node_of, record_of
from townsim.state.store import Store
from townsim.state.transaction import Transaction

_SHARED, _KEPT, _FUNCTIONS, _ROOTS, _OBJECTS = "", " kept", " functions", " roots", " objects"
"""The groups of objects that are not sessions. No session's name starts with a space."""
_WALKED_PER_CHANGE, _ALWAYS_WALKED = 8, 2_000
"""A checkpoint looks for garbage only if that costs little beside saving what has changed."""


def save(transfer: Transfer, rows: SavedEntities, world_name: str, query: Save) -> Snapshot:
    """The kernel's state. Variables that cannot be pickled are left out, and named in `lost`."""
    with transfer.store.objects.without_barriers():
        return _save(transfer, rows, world_name, query)


def audit(transfer: Transfer, statics: StaticsWatch) -> Audit:
    """What would not come back exactly from a checkpoint that was made now."""
    sessions = transfer.sessions.all.values()
    scopes = [scope for session in sessions for scope in (session.namespace, session.builtins)]
    found = Audit(statics, partial(_CheckpointPickler(transfer).saved_with, statics), scopes)
    with transfer.store.objects.without_barriers():
        heap = transfer.store.objects.heap
        paths = Paths(heap)
        for group, values in _groups(transfer).items():
            for name, value in values.items():
                if group == _OBJECTS:
                    label = paths.of(heap.numbered[name])
                elif group == _ROOTS:
                    label = label_of(*name)
                else:
                    label = f"the result of cell {name}" if group == _KEPT else name
                    label = label if group.startswith(" ") else label_of(group, name)
                found.check(label, value)
    return found


def _groups(transfer: Transfer) -> dict[str, dict[Any, Any]]:
    sessions, heap = transfer.sessions, transfer.store.objects.heap
    return {
        _SHARED: dict(sessions.shared),
        _KEPT: dict(transfer.kept),
        _FUNCTIONS: dict(transfer.functions),
        **{
            name: s.variables() | pickling.activations(s) | s.display.saved()
            for name, s in sessions.all.items()
        },
        _ROOTS: {key: (x.value, x.read_only, x.actions, x.laws) for key, x in heap.named.items()},
        _OBJECTS: placeless_objects(heap),
    }


def _save(transfer: Transfer, rows: SavedEntities, world_name: str, query: Save) -> Snapshot:
    store, sessions, heap = transfer.store, transfer.sessions, transfer.store.objects.heap
    groups = _groups(transfer)
    lost, is_whole = [], True
    try:
        pickler = _dumped(transfer, groups)
    except Exception:
        for group, values in groups.items():
            for name in list(values):
                try:
                    _dumped(transfer, values[name])
                except Exception:
                    del values[name]
                    is_whole = False
                    if group not in (_ROOTS, _OBJECTS):
                        lost.append((group.strip(), str(name)))
        pickler = _dumped(transfer, groups)
    changed, left_out = rows.changed_since(query.since), set()
    if changed is None or len(store.records) <= _ALWAYS_WALKED + _WALKED_PER_CHANGE * len(changed):
        left_out = _garbage(transfer, [*pickler.met], query.pinned, is_whole=is_whole)
    rows.begin_saving(query.entry, changed, left_out)
    objects = pickler.payload()
    objects.buffers = [bytearray(buffer) for buffer in objects.buffers]
    return Snapshot(
        entities=msgspec.json.encode(object_rows(store) if store.format > 1 else []),
        count=len(store.records) - len(left_out),
        next_number=store.next_number,
        next_object=heap.next_number,
        world=_number(store.world),
        world_name=world_name,
        descriptions=dict(sessions.descriptions),
        sessions=[_saved_session(session) for session in sessions.all.values()],
        objects=objects,
        versions=dict(sessions.versions),
        read_only=sorted(sessions.read_only),
        can_call_out=sessions.can_call_out,
        skills=dict(sessions.skill_registry.offers),
        lost=lost,
        exact=is_whole,
        packages=sorted(sessions.enforcer.implied),
    )


def _garbage(
    transfer: Transfer, held: list[EntityBase], pinned: list[int], *, is_whole: bool
) -> set[int]:
    """Free the entities that nothing leads to. Returns those that something unseen may hold."""
    store, sessions, heap = transfer.store, transfer.sessions, transfer.store.objects.heap
    roots = [store.world, *(session.rights.me for session in sessions.all.values()), *held]
    roots.extend(map(store.entity, sessions.names))
    roots.extend(store.entity(number) for number in pinned if number in store.records)
    can_free = is_whole and not store.in_host and not any(s.moves for s in sessions.all.values())
    owners = {root: root.box.node.record for root in heap.in_fields}  # type: ignore[union-attr]
    roots.extend(() if can_free else (record.entity for record in owners.values() if record))
    reached = store.reachable(root for root in roots if root is not None)
    garbage = store.records.keys() - (record.number for record in reached)
    if not can_free:
        return garbage
    for number in garbage:
        del store.records[number]
        store.note_unsaved(number)
    gone = [
        root for root, record in owners.items() if record and record.number not in store.records
    ]
    heap.collect(heap.drop_roots(gone))
    return set()


class _CheckpointPickler(Pickler):
    """A pickler that saves entities, helpers and bridges as references into the restored kernel."""

    def __init__(self, transfer: Transfer) -> None:
        super().__init__(transfer.store.catalog)
        self.store = transfer.store
        self.met: dict[EntityBase, None] = {}
        sessions = transfer.sessions
        self._homes = {
            id(s.namespace): deferred_hook("namespace", s.name) for s in sessions.all.values()
        }
        self._helpers = {id(helper): name for name, helper in sessions.helpers.items()}
        self._skills = pickling.SkillPickling(self, sessions)

    def entity_number(self, entity: EntityBase) -> int:
        if record_of(entity).store is self.store:
            self.met[entity] = None
            return self.store.number_of(entity)
        return 0

    def named(self, thing: Any) -> Reduction | None:
        # A function that came in a payload is in no definition, so its name alone would not do.
        if type(thing) is FunctionType and self.catalog.name_of(thing) in self.catalog.listed:
            return None
        return super().named(thing)

    def special(self, obj: Any) -> Reduction | None:
        if id(obj) in self._helpers:
            return hook("helper", self._helpers[id(obj)])
        if issubclass(type(obj), Bridged | Tool):
            method = obj._method.name if isinstance(obj, Tool) else ""
            return hook("bridge", encode(obj._bridge), method)
        if type(obj) is Rows:
            return hook("rows", tuple(obj.table()), obj._database)
        if type(obj) is ModuleView:
            return hook("module", obj.__name__)
        if is_cell_function(obj) and id(obj.__globals__) in self._homes:
            return self.function_in(obj, self._homes[id(obj.__globals__)], {})
        if type(obj) is FunctionType and module_of(obj.__globals__) and not self._is_global(obj):
            return self.function_in(obj, deferred_hook("globals", module_of(obj.__globals__)), {})
        if type(obj) is MethodType and issubclass(type(obj.__self__), EntityBase):
            name = getattr(obj.__func__, "__name__", "")
            if getattr(type(obj.__self__), name, None) is obj.__func__:
                return getattr, (obj.__self__, name)
        if (value := given_hash(obj)) is not None:
            make, arguments, *rest = obj.__reduce_ex__(5)
            return *hook("hashed", value, make, arguments), *rest
        if type(obj) is OrderedSet:
            return OrderedSet, (list(obj),)
        if issubclass(type(obj), EntityBase) and record_of(obj).undone:
            return hook("undone", type(obj), record_of(obj).number)
        if issubclass(type(obj), Tracked):
            node = node_of(obj)
            if node.record is not None and not node.record.undone:
                path = path_to(node)
                if path is not None:
                    return hook("container", node.record.entity, node.field, path)
        return self._skills.reduction(obj)

    def _is_global(self, thing: Any) -> bool:
        """Whether importing its name gives this very thing."""
        module = getattr(thing, "__module__", None)
        path = getattr(thing, "__qualname__", None)
        if type(module) is not str or type(path) is not str or module in (CELL_MODULE, "__main__"):
            return False
        home = self.catalog.modules.get(module) or sys.modules.get(module)
        return reduce(lambda x, name: getattr(x, name, None), path.split("."), home) is thing

    def saved_with(self, statics: StaticsWatch, obj: Any) -> Iterable[Any] | None:
        """For what is saved as a reference, the values that go along. None for anything else."""
        kind = type(obj)
        if issubclass(kind, type):
            is_named = is_built_in_class(obj) or statics.has(obj) or self._is_global(obj)
            return () if is_named else None
        if id(obj) in self._helpers or generator_name(obj):
            return ()
        if kind is FunctionType or (callable(obj) and layout_of(kind).content is OPAQUE):
            if self._is_global(obj):
                return ()
            is_empty = kind is Cached and not obj.cache_info().currsize
            return [obj.__wrapped__] if is_empty and not statics.has(obj) else None
        if kind is Module:
            return [value for name, value in vars(obj).items() if name != "__builtins__"]
        if issubclass(kind, EntityBase):
            return () if record_of(obj).store is self.store else None
        if kind is MethodType or given_hash(obj) is not None or self.special(obj) is None:
            return None
        return ()


def _dumped(transfer: Transfer, value: Any) -> _CheckpointPickler:
    pickler = _CheckpointPickler(transfer)
    pickler.dump(value)
    return pickler


def _number(entity: EntityBase | None) -> int:
    return 0 if entity is None else record_of(entity).number


def _saved_session(session: SessionState) -> SavedSession:
    return SavedSession(
        name=session.name,
        admin=session.rights.trusted,
        me=_number(session.rights.me),
        plays=session.plays,
        count=session.count,
        descriptions=dict(session.descriptions),
        notices=list(session.notices),
        moves=list(session.moves),
        cells_run=session.cells_run,
        origins={k: v for k, v in session.origins.items() if k in session.namespace},
        versions=dict(session.versions),
    )


def restore_objects(
    transfer: Transfer, snapshot: Snapshot, txn: Transaction, imported: Callable[[], None]
) -> None:
    store, sessions = transfer.store, transfer.sessions
    sessions.enforcer.grant_packages(snapshot.packages)
    for saved in snapshot.sessions:
        _restore_session(sessions, saved, store)
    groups = Unpickler(
        snapshot.objects,
        store.catalog,
        entity=store.entity,
        undone=partial(_undone, store),
        container=_container,
        bridge=lambda spec, method: proxy_for(msgspec.msgpack.decode(spec, type=Bridge), method),
        rows=lambda table, database: Rows(Table(*table), database),
        globals=lambda name: vars(store.catalog.modules.get(name) or importlib.import_module(name)),
        hashed=make_with_hash,
        helper=sessions.helpers.__getitem__,
        module=sessions.enforcer.checks.module,
        namespace=lambda name: sessions[name].namespace,
        **pickling.hooks(sessions, imported),
    ).load()
    sessions.skill_registry.offers = dict(snapshot.skills)
    for name, value in groups.pop(_SHARED).items():
        sessions.share(name, value, snapshot.descriptions[name])
    sessions.versions, sessions.read_only = dict(snapshot.versions), set(snapshot.read_only)
    sessions.can_call_out = snapshot.can_call_out
    transfer.kept = groups.pop(_KEPT)
    functions: dict[str, FunctionType] = groups.pop(_FUNCTIONS)
    transfer.list_functions(functions)
    named, placeless = groups.pop(_ROOTS, None), groups.pop(_OBJECTS, {})
    for name, values in groups.items():
        sessions[name].display.restore(values)
        sessions[name].namespace.update(pickling.reactivate(sessions[name], values))
    roots = [
        Root(value, name, session, read_only=read_only, actions=actions, laws=laws)
        for (session, name), (value, read_only, actions, laws) in (
            _named(sessions) if named is None else named
        ).items()
    ]
    store.objects.heap.next_number = snapshot.next_object
    rows = msgspec.json.decode(snapshot.entities, type=list[SavedEntity])
    restore_heap(txn, roots, [row for row in rows if row.number < 0], placeless, snapshot.exact)
    for group, name in snapshot.lost:
        told = sessions.all.values() if not group else [sessions.all.get(group)]
        for session in filter(None, told):
            session.notices.append(
                f"The runtime was restored without {name}, which could not be saved."
            )


def _named(sessions: SessionTable) -> dict[tuple[str, str], tuple[Any, ...]]:
    """The roots of a checkpoint of format 1, which does not list them."""
    values = {("", name): value for name, value in sessions.shared.items()}
    for home, session in sessions.all.items():
        given = session.descriptions.keys() & session.namespace.keys()
        values.update(((home, name), session.namespace[name]) for name in sorted(given))
    return {
        key: (value, key in sessions.read_only, None, ())
        for key, value in values.items()
        if key in sessions.read_only or not is_value(value)
    }


def _restore_session(sessions: SessionTable, saved: SavedSession, store: Store) -> None:
    me = store.entity(saved.me) if saved.me else None
    if saved.name != ORCHESTRATOR:
        sessions.open(Rights(saved.name, me, saved.admin))
    session = sessions[saved.name]
    session.plays, session.count, session.moves = saved.plays, saved.count, list(saved.moves)
    session.descriptions, session.notices = dict(saved.descriptions), list(saved.notices)
    session.cells_run = saved.cells_run
    session.origins, session.versions = dict(saved.origins), dict(saved.versions)
    if me is not None:
        session.builtins["me"] = me
        if saved.plays:
            sessions.reserve(saved.name, saved.me)


def _undone(store: Store, cls: type[EntityBase], number: int) -> EntityBase:
    record = blank(cls)
    record.store, record.undone, record.number, record.hash = store, True, number, number
    return record.entity


def _container(entity: EntityBase, field: str, path: list[Any]) -> Any:
    value = record_of(entity).values[field]
    for key in path:
        value = node_of(value).data[key]
    return value
