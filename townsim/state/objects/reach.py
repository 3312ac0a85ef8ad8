"""Saves the untracked objects that code can reach, for the length of one transaction.

They are a session's own variables, the globals of functions, caches, and whatever else leads to
tracked objects or is held by them. Their changes are rolled back, but not recorded.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any

from townsim.state.codec.encoding import SCALAR_TYPES
from townsim.state.objects import barriers
from townsim.state.objects.heap import ObjectNode, Root
from townsim.state.objects.statics import ClassMembers, global_names, statics_of
from townsim.state.objects.strategies import (
    CODE,
    LEADS_ON,
    OPAQUE,
    VALUE,
    Array,
    Cached,
    Layout,
    Pickled,
    address_of,
    is_value,
    layout_of,
    memory_of,
)
from townsim.state.permissions.rights import CELL_MODULE

if TYPE_CHECKING:
    from townsim.state.objects.tracker import Tracker

TOO_LARGE = "it is larger than Limits.snapshot"
OVERHEAD = 200
"""Bytes that saving one object takes, besides its content."""
_STATICS_ROOM = 200_000
"""Bytes of a class's constants that are saved with its objects."""
_REACH_ALL = frozenset({"globals", "locals", "vars", "eval", "exec"})
_REACH_CLASSES = frozenset({"type", "__class__"})
_CLASS_MEMBERS = Layout(None, ClassMembers())


class Reach:
    """The untracked objects that one transaction has saved."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.heap = tracker.heap
        self.room = tracker.limit
        self.visited: dict[tuple[int, bool], Any] = {}
        self.own: list[tuple[ObjectNode, str]] = []
        """The session's own objects, each with the variable that led to it."""
        self.names: dict[str, None] = {}
        self.namespace: dict[str, Any] | None = None
        self.unprotected: dict[str, str] = {}
        """The names that lead to something that could not be saved, and why."""
        self._shared: dict[int, ObjectNode] = {}
        """The saved objects that are no session's own, by address."""
        self.inside: set[int] = set()
        """The addresses of what was reached through an array, a frame or an untracked object."""
        self._classes: dict[type, ObjectNode] = {}
        self._through = ""

    def by_names(self, names: Collection[str], namespace: dict[str, Any]) -> None:
        """Save what a session's code can reach by these names."""
        if not (self.tracker.is_used or self._lead_on(names, namespace)):
            return
        shared = namespace["__builtins__"]
        fresh = [name for name in names if name not in self.names]
        self.namespace, self.tracker.is_used = namespace, True
        self.names.update(dict.fromkeys(fresh))
        if not _REACH_ALL.isdisjoint(fresh):
            named = (name for session, name in self.heap.named if not session)
            self.by_names([*named, *(x for x in namespace if x[:2] != "__")], namespace)
        for cls in list(self.heap.class_roots) if not _REACH_CLASSES.isdisjoint(fresh) else ():
            self._class_members(cls)
        for name in fresh:
            if name in namespace:
                value = namespace[name]
            elif ("", name) in self.heap.named:
                value = shared.get(name)
            else:
                continue
            if issubclass(type(value), type) and value in self.heap.class_roots:
                self._class_members(value)
            if layout_of(type(value)) is not VALUE:
                outer, self._through = self._through, name
                node = self.heap.nodes.get(address_of(value))
                if node is None or self.tracker.is_exempt(node):
                    self.save([value], None, variable=name)
                else:
                    self.tracker.hand_out(node)
                self._through = outer

    def shared(self, names: Collection[str]) -> None:
        """For code with globals of its own, in which no variable hides a shared name."""
        everything = not _REACH_ALL.isdisjoint(names)
        for (session, name), root in list(self.heap.named.items()):
            if not session and (everything or name in names):
                self.save([root.value], None)

    def statics(self, code: Any) -> None:
        """Save the globals and class attributes that a class's methods, or an action, use."""
        if (address_of(code), False) not in self.visited:
            self.save([code], None, room=_STATICS_ROOM)

    def protect(self, value: Any, root: Root) -> None:
        """Give a root's rights to what its object hands out from a cache or from its class."""
        self.save([value], None, room=_STATICS_ROOM)
        pending = [value]
        for each in pending:
            node = self._shared.get(address_of(each))
            if node is not None and node.root is None and node.layout.tracked:
                node.root = root
                pending.extend(part for _, part in node.edges())

    def is_hidden_state(self, node: ObjectNode) -> bool:
        """Whether a saved object would be tracked, if what holds it could be."""
        is_view = type(node.layout.content) is Array  # a tracked array shows the same change
        address = address_of(node.obj)
        is_inside = address in self.inside and address not in self.heap.nodes
        return is_inside and node.layout.tracked and not is_view

    def _class_members(self, cls: type) -> None:
        """Save a tracked class, which a cell can reach and might assign to."""
        root = self.heap.class_roots[cls]
        if root and root.name and self.heap.named.get((root.session, root.name)) is not root:
            root = None
        for base in (base for base in cls.__mro__ if layout_of(base).has_barrier):
            if (node := self._classes.get(base)) is None:
                node = self._classes[base] = ObjectNode(base, _CLASS_MEMBERS, None)
                node.save()
                self.tracker.watched.append(node)
            if root is not None:
                node.root = root
                for member in node.content.values():
                    if layout_of(type(member)).tracked:
                        self.protect(member, root)

    def frames(self) -> None:
        """Copy the memory of every tracked DataFrame, which code is about to reach through
        `.array`. pandas copies on no such write, so a shallow copy would change along with it."""
        for node in list(self.heap.frames):
            if node.watched or self.tracker.touch(node):
                node.content = node.content.copy(deep=True)

    def _lead_on(self, names: Collection[str], namespace: dict[str, Any]) -> bool:
        named = self.heap.named
        for name in names:
            if name in namespace:
                if layout_of(type(namespace[name])) is not VALUE:
                    return True
            elif ("", name) in named and layout_of(type(named["", name].value)) is not VALUE:
                return True
        return not _REACH_ALL.isdisjoint(names)

    def save(
        self,
        values: Iterable[Any],
        root: Root | None,
        *,
        variable: str = "",
        room: int | None = None,
        opening: bool = True,
    ) -> bool:
        """Save untracked objects for this transaction, as far as the tracked ones that they hold.

        Those of a session's `variable` are its own, and a failure leaves them as they are. Without
        `opening`, the result says whether code can be let at the objects all the same.
        """
        self.tracker.is_used = True
        pending = [(value, False) for value in values]
        saved: list[ObjectNode] = []
        left, is_own = self.room if room is None else room, bool(variable)
        while pending:
            obj, is_held_by_c = pending.pop()
            if type(obj) in SCALAR_TYPES:
                continue
            address = address_of(obj)
            tracked = self.heap.nodes.get(address)
            if tracked is not None and not self.tracker.is_exempt(tracked):
                if is_held_by_c and barriers.has_barrier(obj):
                    if not opening:
                        return False
                    self.tracker.open(tracked)
                elif not tracked.layout.has_barrier:
                    self.tracker.hand_out(tracked)
                continue
            if (owner := self.heap.owner_of(address)) and not self.tracker.is_exempt(owner):
                self.tracker.hand_out(owner)
                self.tracker.reading(owner, "__dict__")
                continue
            layout = layout_of(type(obj))
            if layout is VALUE or (address, is_own) in self.visited:
                continue
            if type(layout.content) is Pickled and is_value(obj):  # a global generator
                continue
            if (named := self.heap.untracked.get(address)) and named is not root:
                self.save([obj], named)
                continue
            if layout is CODE and is_own and obj.__module__ != CELL_MODULE:
                self.save([obj], None)
                continue
            self.visited[address, is_own] = obj
            if layout is CODE:
                pending.extend((value, False) for value in self._held_by_code(obj))
                if (statics := statics_of(obj)) is None:
                    continue
                if statics.calls_base_method:
                    self.tracker.open_from_now_on()
                layout = Layout(None, statics)
            content = layout.content
            if is_own and self.heap.frames and isinstance(obj, _extension_array()):
                self.frames()
            if type(content) is Array:
                views = self.heap.views.get(address_of(memory_of(obj)), ())
                pending.extend((x.obj, False) for x in views)
                if memory_of(obj) is not obj:
                    pending.append((memory_of(obj), False))
            left -= OVERHEAD + (content.size(obj) if content else 0)
            if left < 0:
                self.unprotect(root, TOO_LARGE, variable)
                return True
            node = ObjectNode(obj, layout, root if tracked is None else tracked.root)
            try:
                node.save()
            except Exception:
                node.content, content = None, OPAQUE
            if content is OPAQUE and (root is not None or room is not None):
                self.unprotect(root, f"the state of a {type(obj).__name__} cannot be saved")
            saved.append(node)
            first_part = len(pending)
            if node.attributes is not None:
                pending.extend((value, False) for value in node.attributes.values())
                if (address_of(type(obj)), is_own) not in self.visited:
                    pending.append((type(obj), False))
            if content is not None:
                held = content.edges(node.content) if node.content is not None else ()
                pending.extend(
                    (value, False) for _, value in held if type(value) not in SCALAR_TYPES
                )
                by_c = content is OPAQUE or (content is LEADS_ON and _is_c_holder(obj))
                pending.extend((value, by_c) for value in content.referents(obj))
            if root is not None and (address in self.inside or not layout.tracked):
                self.inside.update(address_of(value) for value, _ in pending[first_part:])
        self.room = left if room is None else self.room
        if is_own:
            self.own.extend((node, variable) for node in saved)
        else:
            self.tracker.watched.extend(saved)
            self._shared.update((address_of(node.obj), node) for node in saved)
        return True

    def _held_by_code(self, code: Any) -> list[Any]:
        if type(code) is not FunctionType:
            return [*vars(code).values(), *code.__bases__] if code.__module__ == CELL_MODULE else []
        held: list[Any] = [*(code.__closure__ or ()), code.__defaults__, code.__kwdefaults__]
        scope = code.__globals__
        if scope is self.namespace:
            self.by_names(list(global_names(code.__code__)), scope)
        elif "__spec__" not in scope:  # another session's, a skill's, or sent by value
            names = list(global_names(code.__code__))
            named = (scope[name] for name in names if name in scope)
            # A script's cache keeps its entries, as it does where the script itself runs.
            is_script = scope.get("__name__") == "__main__"
            held.extend(x.__wrapped__ if is_script and type(x) is Cached else x for x in named)
            self.shared(names)
        elif scope.get("__name__") == "__main__":  # as in the copy of it that a run file holds
            for x in (scope[name] for name in global_names(code.__code__) if name in scope):
                x = x.__wrapped__ if type(x) is Cached else x
                is_function = type(x) is FunctionType and x.__globals__ is scope
                if is_function or type(x) is partial or (callable(x) and _is_of_script(x)):
                    held.append(x)
        return held

    def unprotect(self, root: Root | None, why: str, variable: str = "") -> None:
        if not variable:
            name = self._through or (root and root.label) or "a global or class variable"
            self.unprotected.setdefault(name, why)


def _extension_array() -> Any:
    return sys.modules["pandas"].api.extensions.ExtensionArray


def _is_of_script(obj: Any) -> bool:
    return type(obj).__module__ == "__main__"


def _is_c_holder(obj: Any) -> bool:
    """Whether it uses a container without calling the container's methods, as a view does."""
    return type(obj) is BuiltinFunctionType or not callable(obj)
