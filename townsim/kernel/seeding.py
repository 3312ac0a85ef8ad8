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
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from townsim.state.permissions.rights import current

_GLOBAL: Any = vars(random)["_inst"]
_Twister: Any = random.Random.__base__
_seed_twister = _Twister.seed
_TWISTER_BYTES = 4 * 624 + 4
_NUMPY = "numpy.random"
_REBUILDERS = (
    f"{_NUMPY}._pickle",
    "townsim.kernel",
    "townsim.state.codec.decoding",
    "townsim.state.objects",
)
"""The modules and packages that make a generator only to give it a saved state."""


def digest(*parts: object) -> int:
    """A number that depends on the parts alone, in every process and Python."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode("utf-8", "replace"), digest_size=8).digest())


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


@lru_cache(maxsize=1)
def _numpy_state(bits: Any) -> memoryview:
    """The cache keeps `bits`, and so this memory, alive."""
    return _memory(bits.ctypes.state_address, _TWISTER_BYTES)


# What the C class adds to an object: the twister's numbers, and no pointer.
_STATE = _memory(id(_GLOBAL) + object.__basicsize__, _Twister.__basicsize__ - object.__basicsize__)


class _Process:
    """What this process's global generators are doing."""

    __slots__ = ("numpy", "seeds_given", "stream")

    def __init__(self) -> None:
        self.numpy: Any = None
        """`numpy.random`, once it has been imported."""
        self.stream: Stream | None = None
        self.seeds_given = 0
        """How many generators without a seed of their own have had one from the stream."""


_process = _Process()


class Stream:
    """The random numbers that follow from one seed."""

    __slots__ = ("_numpy", "_python", "seed")

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._python = self._numpy = b""

    def start(self) -> None:
        """Make the global generators give this stream, from its beginning."""
        if self._python:
            _STATE[:] = self._python
        else:
            _seed_twister(_GLOBAL, self.seed)
            self._python = _STATE.tobytes()
        _GLOBAL.gauss_next, _process.stream, _process.seeds_given = None, self, 0
        if _process.numpy is not None:
            self.start_numpy()

    def start_numpy(self) -> None:
        numpy = _process.numpy
        bits = numpy.get_bit_generator()
        if type(bits) is not numpy.MT19937:
            bits = numpy.MT19937(0)
        numpy.set_bit_generator(bits)  # which also drops a normal number that was in reserve
        if self._numpy:
            _numpy_state(bits)[:] = self._numpy
        else:
            numpy.seed(self.seed >> 32)
            self._numpy = _numpy_state(bits).tobytes()

    def was_used(self) -> bool:
        """Whether the generators have moved since `start`."""
        if _process.seeds_given or _STATE.tobytes() != self._python:
            return True
        if (numpy := _process.numpy) is None:
            return False
        bits = numpy.get_bit_generator()
        return type(bits) is not numpy.MT19937 or _numpy_state(bits).tobytes() != self._numpy


class GeneratorsKept:
    """The state of the global generators, which is put back when the context ends.

    It copies memory, since the generators' own `getstate` would cost more than a small cell.
    """

    __slots__ = ("_bits", "_numpy", "_python", "_view")

    def __init__(self) -> None:
        _await_numpy()
        self._python = _STATE.tobytes(), _GLOBAL.gauss_next, _process.stream, _process.seeds_given
        self._bits = self._view = None
        if (numpy := _process.numpy) is None:
            return
        self._bits = numpy.get_bit_generator()
        if type(self._bits) is not numpy.MT19937:
            self._numpy = numpy.get_state(legacy=False)
            return
        view = _numpy_state(self._bits)
        self._numpy = saved = view.tobytes()
        # Normal numbers are made in pairs, so one may be in reserve. It is there if a draw moves
        # nothing. A generator that was only seeded has none.
        if _process.stream is None or saved != _process.stream._numpy:
            reserve = numpy.standard_normal()
            if view.tobytes() == saved:
                self._numpy = numpy.get_state(legacy=False) | {"has_gauss": 1, "gauss": reserve}
                return
        self._view = view

    def put_back(self) -> None:
        _STATE[:], _GLOBAL.gauss_next, _process.stream, _process.seeds_given = self._python
        if (numpy := _process.numpy) is None:
            return
        if self._bits is not None:
            numpy.set_bit_generator(self._bits)  # which also empties the reserve
            if self._view is None:
                numpy.set_state(self._numpy)
            else:
                self._view[:] = self._numpy
        elif _process.stream is not None:  # it has been imported in the meantime
            _process.stream.start_numpy()
        else:
            numpy.seed()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exc: object) -> None:
        self.put_back()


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

    numpy.bit_generator.randbits, _process.numpy = randbits, numpy
    if _process.stream is not None:
        _process.stream.start_numpy()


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
