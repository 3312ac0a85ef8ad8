"""Builds what a kernel sends back, without letting it choose code for the host to run.

Pickles and encoded fields ask for the same four things, and `SafeUnpickler` decides each: to name
something, to call it, to allocate an instance of it, and to fill an object in. Meanwhile
`EffectBlocker` refuses side effects, because a `__setstate__` that reopens `self.path` is harmless
only until a kernel chooses the path.
"""

import gc
import inspect
import io
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable
from enum import Enum
from functools import cache
from types import FrameType, FunctionType, MethodType
from typing import Any, ClassVar, NoReturn, Self
from zoneinfo import ZoneInfo

from townsim.errors import UsageError
from townsim.protocol import Payload
from townsim.runtime.marshal.allowlist import MISSING, SentRegistry, allowlisted
from townsim.state.codec.decoding import Decoder
from townsim.state.codec.generators import named_generator
from townsim.state.records import EntityBase

_EFFECTS = (
    *("open", "os.", "shutil.", "tempfile.", "mmap.", "sqlite3.", "ctypes.", "socket."),
    *("subprocess.", "pty.", "webbrowser.", "_thread.start", "_posixsubprocess."),
    *("exec", "compile", "code.", "function.", "marshal.", "pickle."),
)
_blockers: dict[int, "EffectBlocker"] = {}

ADVICE = "Use plain data instead, or have the caller pass trust=True."


class EffectBlocker:
    """A block on files, sockets, processes and new code in one thread, from `start` to `stop`."""

    def __init__(self) -> None:
        self.refused = ""
        """The first effect that was tried, even if the code then caught the error."""
        self.on = False
        self.import_depth = 0
        """How deep in imports the program was at the start. A further import may open files."""
        self._collecting = self._closed = False

    def start(self) -> None:
        if not (self.on or self._closed):
            _install()
            # Or the finalizer of some unrelated object could be refused.
            self.on, self._collecting = True, gc.isenabled()
            gc.disable()
            self.import_depth = _import_depth()
            _blockers[threading.get_ident()] = self

    def stop(self) -> None:
        if self.on:
            self.on = False
            _blockers.pop(threading.get_ident(), None)
            if self._collecting:
                gc.enable()

    def close(self) -> None:
        self.stop()
        self._closed = True


@cache
def _install() -> None:
    """Add the audit hook on first need: it cannot be removed, and slows the whole process."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if _blockers and event.startswith(_EFFECTS):
        blocker = _blockers.get(threading.get_ident())
        if blocker is None or (event == "open" and _is_zone(*args)):
            return
        if _import_depth() <= blocker.import_depth:
            blocker.refused = blocker.refused or event
            raise PermissionError(f"{event} is refused while an object is retrieved")


def _is_zone(path: Any, mode: Any, flags: int) -> bool:
    return (
        isinstance(path, str)
        and not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
        and "zoneinfo" in os.path.normpath(path).split(os.sep)
    )


def _import_depth() -> int:
    frame: FrameType | None = sys._getframe()
    depth = 0
    while frame is not None:
        depth += frame.f_code.co_filename.startswith("<frozen importlib")
        frame = frame.f_back
    return depth


class Untrusted(UsageError):
    """The error for an object that only `trust=True` would let the host build."""

    def __init__(self, why: str) -> None:
        super().__init__(f"{why}. {ADVICE}")


def _label(thing: Any) -> str:
    return str(getattr(thing, "__qualname__", None) or f"a {type(thing).__name__}")[:100]


def _references(make: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, int]:
    made = make(*args, **kwargs)
    return made, sys.getrefcount(made)


_UNSHARED = _references(object, (), {})[1]


class SafeUnpickler:
    """The restricted builder of the objects in one answer of a kernel."""

    def __init__(self, registry: SentRegistry) -> None:
        self.registry = registry
        self.blocker = EffectBlocker()
        self._named: dict[str, Any] = {}
        self._permitted: dict[int, Any] = {}
        self._foreign: dict[int, Any] = {}
        """What the host had before this answer, and must not have changed by it."""
        self._stand_ins: dict[str, Callable[..., Any]] = {
            "builtins:getattr": self._member,
            "builtins:type": lambda value: self._only(value, None, ..., NotImplemented).__class__,
            "cloudpickle.cloudpickle:_builtin_type": self._builtin_type,
            "copyreg:__newobj__": lambda cls, *args: self.allocate(cls, args),
            "copyreg:__newobj_ex__": self.allocate,
            "copyreg:_reconstructor": self._reconstruct,
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.blocker.close()
        if self.blocker.refused:
            raise Untrusted(
                f"rebuilding it would have an effect in the host ({self.blocker.refused})"
            ) from None

    def name(self, name: str) -> Any:
        if name not in self._named:
            self._named[name] = found = self._find(name)
            self._foreign[id(found)] = found
            if not (isinstance(found, type) and issubclass(found, EntityBase | Enum)):
                self.blocker.start()
        return self._named[name]

    def _find(self, name: str) -> Any:
        module, _, path = name.partition(":")
        if (generator := self.unblocked(named_generator, name)) is not None:
            return generator  # which may be held, but not called or changed
        found = self._stand_ins.get(name) or allowlisted(module, path)
        if found is not MISSING:
            return self.permit(found)
        found = self.unblocked(self.registry.find, name)
        if found is MISSING:
            raise Untrusted(
                f"it needs {module:.100}.{path:.100}, which the host did not send and does not "
                "know as a data type"
            )
        return found

    def permit(self, maker: Any) -> Any:
        self._permitted[id(maker)] = self._foreign[id(maker)] = maker
        return maker

    def unblocked(self, work: Callable[..., Any], *args: Any) -> Any:
        """Run townsim's own work, which may load stored code or generate a class's methods."""
        was_on = self.blocker.on
        self.blocker.stop()
        try:
            return work(*args)
        finally:
            if was_on:
                self.blocker.start()

    def call(self, maker: Any, args: Any) -> Any:
        if isinstance(maker, type):
            self.check_class(maker)
            if issubclass(maker, Enum):
                (value,) = args  # with more, an enum makes a class
                return self._made(maker, (value,))
        function = maker.__func__ if type(maker) is MethodType else maker
        if id(maker) not in self._permitted and not self.registry.makes(function):
            raise Untrusted(f"rebuilding it would call {_label(maker)} in the host")
        return self._made(maker, args)

    def allocate(self, cls: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        self.check_class(cls)
        # networkx's own only chooses a backend, and compiles code when it is first called.
        if (getattr(cls.__new__, "__module__", None) or "").startswith("networkx.classes."):
            return object.__new__(cls)
        return self._made(cls.__new__, (cls, *args), kwargs)

    def check_class(self, cls: Any) -> None:
        if not isinstance(cls, type) or issubclass(cls, type | EntityBase):
            raise Untrusted(f"it asks for an instance of {_label(cls)}")
        if id(cls) not in self._permitted and hasattr(cls, "__del__"):
            raise Untrusted(f"{_label(cls)}.__del__ would run in the host on the runtime's data")
        # An array's constructor would take any bytes for pointers to objects.
        array = getattr(sys.modules.get("numpy"), "ndarray", ())
        if issubclass(cls, array) and cls.__name__ != "MaskedConstant":
            raise Untrusted(f"rebuilding it would call {_label(cls)} in the host")

    def _made(self, make: Any, args: Any, kwargs: dict[str, Any] | None = None) -> Any:
        made, references = _references(make, args, kwargs or {})
        if references > _UNSHARED:  # a singleton, an enum's member, something from a cache
            self._foreign[id(made)] = made
        return made

    def check_change(self, target: Any) -> None:
        if id(target) in self._foreign:
            raise Untrusted(f"rebuilding it would alter {_label(target)} in the host")

    def set_state(self, target: Any, state: Any) -> None:
        self.check_change(target)
        if hasattr(type(target), "__setstate__"):
            if type(state) is dict:
                state.pop("_restore_to_pylab", None)  # a figure would open a window
            type(target).__setstate__(target, state)
            return
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        if attributes:
            # Not `vars`, which for a bound method gives the function's own.
            object.__getattribute__(target, "__dict__").update(attributes)
        for name, value in (slots or {}).items():
            if name in ("__class__", "__dict__"):
                raise Untrusted(f"rebuilding it would set {name}")
            object.__setattr__(target, name, value)

    def _member(self, holder: Any, name: str) -> Any:
        """`getattr`, as far as pickles use it: for enum members and for methods."""
        cls: Any = holder if isinstance(holder, type) else type(holder)
        if holder is cls and issubclass(cls, Enum) and name in cls.__members__:
            return cls[name]
        if holder is ZoneInfo and name == "_unpickle":
            return self.permit(lambda key, cached: ZoneInfo(key))
        if type(holder) is list and name == "remove":  # how an artist leaves its axes
            return holder.remove
        member = inspect.getattr_static(cls, name, None)
        function = getattr(member, "__func__", member)
        if type(function) is not FunctionType or self._by_name(function) is not function:
            raise Untrusted(f"it needs the attribute {name!r:.100} of {_label(holder)}")
        return member.__get__(None if holder is cls else holder, cls)

    def _by_name(self, function: FunctionType) -> Any:
        listed = (name for name, x in self.registry.catalog.listed.items() if x is function)
        return self.name(next(listed, f"{function.__module__}:{function.__qualname__}"))

    def _builtin_type(self, name: str) -> Any:
        if name not in ("MappingProxyType", "MethodType", "SimpleNamespace"):
            raise Untrusted("it holds code, or a type that only code needs")
        return self.permit(getattr(types, name))

    def _reconstruct(self, cls: Any, base: Any, state: Any) -> Any:
        self.check_class(cls)
        if self._only(base, object, dict, list, set, tuple, str, int, float) is object:
            return object.__new__(cls)
        made = base.__new__(cls, state)
        if base in (dict, list, set):
            base.__init__(made, state)
        return made

    @staticmethod
    def _only(value: Any, *allowed: Any) -> Any:
        if not any(value is choice for choice in allowed):
            raise Untrusted(f"rebuilding it would use {_label(value)} in the host")
        return value

    def unpickle(self, payload: Payload, **hooks: Callable[..., Any]) -> Any:
        try:
            return plain_data(payload.data, payload.buffers)
        except _NotPlain:
            pass
        hooks["named"] = self.name
        self.blocker.start()

        def hook(what: str, /, *args: Any) -> Any:
            if what not in hooks:
                raise Untrusted("it holds code")
            return hooks[what](*args)

        return _Unpickler(payload, self, self.permit(hook)).load()


class _NotPlain(pickle.UnpicklingError):
    """The error for a pickle that names a class or a function."""


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler for data that names nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NotPlain("it is not plain data")


def plain_data(data: bytes, buffers: Any = None) -> Any:
    """Load with the fast C unpickler, which is safe only while it can name nothing."""
    return _PlainUnpickler(io.BytesIO(data), buffers=buffers).load()


def _changing(code: bytes, target: Callable[[Any], Any]) -> Callable[[Any], None]:
    step = pickle._Unpickler.dispatch[code[0]]

    def checked(self: Any) -> None:
        self.unpickler.check_change(target(self))
        step(self)

    return checked


class _Unpickler(pickle._Unpickler):
    """An unpickler that has each step checked. Only the Python one lets steps be replaced."""

    stack: list[Any]

    def __init__(
        self, payload: Payload, unpickler: SafeUnpickler, hook: Callable[..., Any]
    ) -> None:
        super().__init__(io.BytesIO(payload.data), buffers=payload.buffers)
        self.unpickler = unpickler
        self.hook = hook

    def find_class(self, module: str, name: str) -> Any:
        return self.hook if name == "townsim_hook" else self.unpickler.name(f"{module}:{name}")

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self.unpickler.call(self.stack[-1], args)

    def _new(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self.unpickler.allocate(self.stack[-1], args)

    def _new_with_keywords(self) -> None:
        kwargs, args = self.stack.pop(), self.stack.pop()
        self.stack[-1] = self.unpickler.allocate(self.stack[-1], args, kwargs)

    def _build(self) -> None:
        state = self.stack.pop()
        self.unpickler.set_state(self.stack[-1], state)

    def _obsolete(self) -> NoReturn:
        raise pickle.UnpicklingError("it uses a step that no kernel writes")

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.REDUCE[0]: _reduce,
        pickle.NEWOBJ[0]: _new,
        pickle.NEWOBJ_EX[0]: _new_with_keywords,
        pickle.BUILD[0]: _build,
        pickle.APPEND[0]: _changing(pickle.APPEND, lambda self: self.stack[-2]),
        pickle.SETITEM[0]: _changing(pickle.SETITEM, lambda self: self.stack[-3]),
        **{
            code[0]: _changing(code, lambda self: self.metastack[-1][-1])
            for code in (pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS)
        },
        **dict.fromkeys(
            pickle.INST + pickle.OBJ + pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _obsolete
        ),
    }


class FieldDecoder(Decoder):
    """A decoder of entity fields, held to the checks of a `SafeUnpickler`."""

    def __init__(self, unpickler: SafeUnpickler, entity: Callable[[int], Any]) -> None:
        super().__init__(unpickler.name, entity)
        self.unpickler = unpickler

    def _read_record(self, parts: list[Any]) -> Any:
        self.unpickler.check_class(self.resolve(parts[0]))
        if any(name.startswith("__") for name in parts[1]):
            raise Untrusted("rebuilding it would set a special attribute")
        return super()._read_record(parts)

    def _read_enum(self, parts: list[Any]) -> Any:
        if not issubclass(self.resolve(parts[0]), Enum):
            raise Untrusted(f"{parts[0]:.100} is not an enum")
        return super()._read_enum(parts)

    def make(self, maker: Any, args: list[Any]) -> Any:
        return self.unpickler.call(maker, args)

    def set_state(self, value: Any, state: Any) -> None:
        self.unpickler.set_state(value, state)

    def fill(self, value: Any, parts: dict[str, Any]) -> None:
        if "items" in parts or "pairs" in parts:
            self.unpickler.check_change(value)
        super().fill(value, parts)
