"""Calls into Linux for which Python has no function."""

import ctypes
import os
import struct
import sys

MACHINES = ("x86_64", "aarch64")

_NO_NEW_PRIVILEGES = 38
_CAPABILITIES_V3 = 0x20080522
_DAC_OVERRIDE = 1 << 1


def machine() -> str | None:
    """The processor, if this is a Linux whose system calls we know."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return None
    return os.uname().machine if os.uname().machine in MACHINES else None


def _call(function: str, *args: object) -> int:
    native = getattr(ctypes.CDLL(None, use_errno=True), function)
    result: int = native(*(ctypes.c_long(x) if isinstance(x, int) else x for x in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def syscall(number: int, *args: object) -> int:
    return _call("syscall", number, *args)


def give_up_privileges() -> None:
    """For good. Root keeps only its access to files of other owners, which Landlock bounds:
    in a container, a granted folder often has another owner.
    """
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_V3, 0))
    held = ctypes.create_string_buffer(24)
    _call("capget", header, held)
    kept = struct.unpack_from("I", held)[0] & _DAC_OVERRIDE
    _call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
