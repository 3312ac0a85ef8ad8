"""Puts the global generators of `random` and `numpy.random` at the start of a seeded stream.

Seeding is slow beside a small cell. So a stream is seeded once and then loaded by copying memory,
which also shows cheaply whether anything has drawn from it.
"""

import ctypes
import hashlib
import importlib.util
import random
import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from townsim.state.permissions.rights import current

_GLOBAL: Any = vars(random)["_inst"]
_Twister: Any = random.Random.__base__
_seed_twister = _Twister.seed
_TWISTER_BYTES = 4 * 624 + 4
_NUMPY = "numpy.random"
_HASHER = hashlib.blake2b(digest_size=8)
_LAYOUTS = ["\0".join(["%s"] * count) for count in range(10)]
_REBUILDERS = (
    f"{_NUMPY}._pickle",
    "townsim.kernel",
    "townsim.state.codec.decoding",
    "townsim.state.objects",
)
"""The modules and packages that make a generator only to give it a saved state."""


def digest(*parts: object) -> int:
    """A number that depends on the parts alone, in every process and Python."""
    hasher = _HASHER.copy()  # which takes a third of the time of making one
    hasher.update((_LAYOUTS[len(parts)] % parts).encode("utf-8", "replace"))
    return int.from_bytes(hasher.digest())


def digest_between(before: tuple[object, ...], after: str) -> Callable[[str], bytes]:
    """A sort key that orders texts as `digest(*before, text, after)` does, in half the time."""
    begun, end = _HASHER.copy(), f"\0{after}"
    begun.update("".join(f"{part}\0" for part in before).encode("utf-8", "replace"))

    def key(text: str) -> bytes:
        hasher = begun.copy()
        hasher.update((text + end).encode("utf-8", "replace"))
        return hasher.digest()

    return key


def _memory(address: int, size: int, owner: object = None) -> memoryview:
    """The view keeps `owner`, and so this memory, alive."""
    array: Any = (ctypes.c_char * size).from_address(address)
    array.owner = owner
    return memoryview(array).cast("B")


def _reserve_of(numpy: Any) -> memoryview:
    """Where the global generator keeps a normal number in reserve, since it makes them in pairs.

    numpy shows that only through `get_state`, so the place is found by watching another generator.
    """
    probe = numpy.RandomState(0)
    memory = _memory(id(probe), type(probe).__basicsize__)
    before = memory.tobytes()
    probe.set_state(probe.get_state(legacy=False) | {"has_gauss": 1, "gauss": 1 / 3})
    moved = [at for at in range(object.__basicsize__, len(before)) if memory[at] != before[at]]
    return _memory(id(numpy.mtrand._rand) + moved[0], moved[-1] + 1 - moved[0])


# What the C class adds to an object: the twister's numbers, and no pointer.
_STATE = _memory(id(_GLOBAL) + object.__basicsize__, _Twister.__basicsize__ - object.__basicsize__)
_HEAD = _STATE[:8].cast("Q")
"""The twister's index and its first number. Every draw changes one of them."""


class _Process:
    """What this process's global generators are doing. Without numpy, its parts are empty."""

    __slots__ = (
        "bits",
        "get_bits",
        "no_reserve",
        "numpy",
        "reserve",
        "seeds_given",
        "state",
        "stream",
        "tail",
    )

    def __init__(self) -> None:
        self.numpy: Any = None
        """`numpy.random`, once it has been imported."""
        self.get_bits: Callable[[], Any] = type(None)
        self.bits: Any = None
        """The bit generator whose memory `state` is. Code may have put another in its place."""
        self.state = self.reserve = memoryview(bytearray())
        self.no_reserve = b""
        self.tail = memoryview(bytes(8)).cast("Q")
        """What `_HEAD` is for numpy: its last number and its index."""
        self.stream: Stream | None = None
        self.seeds_given = 0
        """How many generators without a seed of their own have had one from the stream."""

    def find_state(self) -> None:
        """Go by numpy's present bit generator, or replace it if it is of another kind."""
        bits = self.get_bits()
        if type(bits) is not self.numpy.MT19937:
            self.numpy.set_bit_generator(bits := self.numpy.MT19937(0))
        self.state, self.bits = _memory(bits.ctypes.state_address, _TWISTER_BYTES, bits), bits
        self.tail = self.state[-8:].cast("Q")


_process = _Process()


class Stream:
    """The random numbers that follow from one seed."""

    __slots__ = ("_numpy", "_python", "seed")

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._python = self._numpy = b""

    def start(self, with_numpy: bool = True) -> None:
        """Make the global generators give this stream, from its beginning."""
        now = _process
        if self._python:
            _STATE[:] = self._python
        else:
            _seed_twister(_GLOBAL, self.seed)
            self._python = _STATE.tobytes()
        _GLOBAL.gauss_next, now.stream, now.seeds_given = None, self, 0
        if not with_numpy:
            return
        if self._numpy and now.get_bits() is now.bits:
            now.state[:], now.reserve[:] = self._numpy, now.no_reserve
        elif now.numpy is not None:
            self.start_numpy()

    def start_numpy(self) -> None:
        now = _process
        if now.get_bits() is not now.bits:
            now.find_state()
        now.numpy.seed(self.seed >> 32)  # which also empties the reserve
        self._numpy = now.state.tobytes()

    def was_used(self, with_numpy: bool = True) -> bool:
        """Whether the generators have moved since `start`."""
        now = _process
        if now.seeds_given or not self._python.startswith(_STATE):  # which copies nothing
            return True
        return with_numpy and (now.state.tobytes() != self._numpy or now.get_bits() is not now.bits)


def position(with_python: bool) -> int:
    """A number that any draw from numpy's global generator changes, or from either one."""
    return _process.tail[0] ^ _HEAD[0] if with_python else _process.tail[0]


Kept = tuple[Any, ...]


def keep_generators() -> Kept:
    """The state of the global generators. Their own `getstate` would cost more than a cell."""
    now = _process
    bits, reserve = now.get_bits(), now.reserve.tobytes()
    if bits is not now.bits:
        now.find_state()
    python, numpy = _STATE.tobytes(), now.state.tobytes()
    return python, _GLOBAL.gauss_next, now.stream, now.seeds_given, bits, now.state, numpy, reserve


def put_back(kept: Kept) -> None:
    now = _process
    _STATE[:], _GLOBAL.gauss_next, now.stream, now.seeds_given, bits, state, state[:], reserve = (
        kept
    )
    if now.get_bits() is bits:
        now.reserve[:] = reserve
    elif bits is not None:
        now.numpy.set_bit_generator(bits)
        now.reserve[:] = reserve
        if type(bits) is now.numpy.MT19937:
            now.find_state()
    elif now.stream is not None:  # numpy has been imported in the meantime
        now.stream.start_numpy()
    else:
        now.numpy.seed()


class GeneratorsKept:
    """A context at whose end the global generators are put back as they were."""

    def __enter__(self) -> None:
        _await_numpy()
        self._kept = keep_generators()

    def __exit__(self, *exc: object) -> None:
        put_back(self._kept)


class _NumpyFinder:
    """An import hook that seeds `numpy.random` as soon as any code has imported it."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != _NUMPY or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        loader: Any = spec and spec.loader
        execute = loader.exec_module

        def execute_and_adopt(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            _adopt(module)

        loader.exec_module = execute_and_adopt
        return spec


@cache
def _await_numpy() -> None:
    if _NUMPY in sys.modules:
        _adopt(importlib.import_module(_NUMPY))
    else:
        sys.meta_path.insert(0, _NumpyFinder())


def _adopt(numpy: Any) -> None:
    from_system = numpy.bit_generator.randbits

    def randbits(count: int) -> Any:
        seed = _seed_for(sys._getframe(1))
        return from_system(count) if seed is None else seed

    now = _process
    now.reserve = _reserve_of(numpy)
    now.no_reserve = bytes(len(now.reserve))
    numpy.bit_generator.randbits = randbits
    now.numpy, now.get_bits = numpy, numpy.get_bit_generator
    if now.stream is not None:
        now.stream.start_numpy()
    elif type(now.get_bits()) is numpy.MT19937:
        now.find_state()


@cache
def seed_new_generators() -> None:
    """From now on, a generator that a transaction makes with no seed gets one from the stream, and
    one that cannot be seeded is reported. Outside transactions, nothing changes.
    """
    _await_numpy()
    from_system: Callable[[int], bytes] = vars(random)["_urandom"]

    def seed(generator: Any, value: Any = None, /) -> None:
        _seed_twister(generator, _seed_for(sys._getframe(1)) if value is None else value)

    def urandom(size: int) -> bytes:
        if (txn := current.get()) is not None and _is_asked_by_user(sys._getframe(1)):
            txn.warn(
                "random.SystemRandom (or secrets) drew numbers that no seed decides, so this run "
                "cannot be repeated, resumed or forked exactly. Use the functions of random."
            )
        return from_system(size)

    _Twister.seed, vars(random)["_urandom"] = seed, urandom


def _seed_for(frame: FrameType) -> int | None:
    """The seed of a generator that the code in this frame makes. None leaves it to the system."""
    stream = _process.stream
    if stream is None or current.get() is None or not _is_asked_by_user(frame):
        return None
    _process.seeds_given += 1
    return digest(stream.seed, "generator", _process.seeds_given)


def _is_asked_by_user(frame: FrameType | None) -> bool:
    """False for the generators that libraries make for themselves. Most do so once per process,
    so counting them would make a resumed run differ from an unbroken one.
    """
    modules: list[str] = []
    while frame is not None and "townsim.kernel.executor" not in modules[-1:]:
        modules.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    asking = next((name for name in modules if name not in ("random", "secrets")), "")
    return not (
        asking.startswith(_REBUILDERS)
        or asking.partition(".")[0] in sys.stdlib_module_names
        or "importlib._bootstrap" in modules
    )
