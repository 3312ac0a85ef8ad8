"""Layer 3: has Linux confine this process with Landlock and seccomp, and says how far it could."""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from townsim.kernel.guard.paths import AllowedPaths
from townsim.protocol.types import Grants


class Confinement(NamedTuple):
    """The mechanisms that are in force, and a description of each that is missing."""

    layers: list[str]
    gaps: list[str]


def confine(allowed: AllowedPaths, grants: Grants) -> Confinement:
    processor = machine()
    if processor is None:
        return Confinement([], ["confinement, which needs Linux on x86_64 or aarch64"])
    try:
        give_up_privileges()
    except OSError as error:
        return Confinement([], [f"confinement: Linux refused it ({error.strerror})"])
    layers, gaps, abi = [], [], 0
    try:
        if len(os.listdir("/proc/self/task")) > 1:
            gaps.append("confinement of files, for a thread that started along with Python")
    except OSError:
        pass
    try:
        restrict_files(allowed, grants, known := landlock_version())
    except OSError as error:
        gaps.append(
            "confinement of files and of other processes' environments: "
            f"Landlock is not available ({error.strerror})"
        )
    else:
        abi = known
        layers.append("landlock")
    try:
        restrict_syscalls(processor, grants, signals_scoped=abi >= SCOPES_SIGNALS)
    except OSError as error:
        gaps.append(
            "confinement of sockets, processes and signals: "
            f"seccomp is not available ({error.strerror})"
        )
    else:
        layers.append("seccomp")
    return Confinement(layers, gaps)


# Calls for which Python has no function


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
    """Drop this process's capabilities for good.

    Root keeps only its access to other owners' files, which Landlock bounds: in a container, a
    granted folder often has another owner.
    """
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_V3, 0))
    held = ctypes.create_string_buffer(24)
    _call("capget", header, held)
    kept = struct.unpack_from("I", held)[0] & _DAC_OVERRIDE
    _call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


# Landlock: closes every file but the allowed ones


SCOPES_SIGNALS = 6
"""The first version of Landlock that keeps signals inside."""

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_REMOVE_DIR, _REMOVE_FILE, _MAKE_DIR, _MAKE_FILE = 1 << 4, 1 << 5, 1 << 7, 1 << 8
_REFER, _TRUNCATE_ACCESS = 1 << 13, 1 << 14
_READ = _READ_FILE | _READ_DIR
# No symbolic links: the host would follow one that it found in the workspace.
_WRITE = (
    _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _REFER | _TRUNCATE_ACCESS
)
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE_ACCESS
_FILE_RIGHTS_KNOWN = {1: 13, 2: 14, 3: 15, 4: 15}
_TCP = _SIGNALS_AND_ABSTRACT_SOCKETS = 0b11


def landlock_version() -> int:
    """Landlock's ABI version. Raises `OSError` where there is no Landlock."""
    return syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)


def restrict_files(allowed: AllowedPaths, grants: Grants, abi: int) -> None:
    """Apply Landlock to this thread, and to the threads and processes that it starts."""
    handled = (1 << _FILE_RIGHTS_KNOWN.get(abi, 16)) - 1
    tcp = _TCP if abi >= 4 and not grants.network else 0
    scopes = _SIGNALS_AND_ABSTRACT_SOCKETS if abi >= SCOPES_SIGNALS else 0
    attributes = struct.pack("QQQ", handled, tcp, scopes)
    ruleset = syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    try:
        read = _READ | (_EXECUTE if grants.processes else 0)
        for paths, rights in ((allowed.readable, read), (allowed.writable, read | _WRITE)):
            for path in paths:
                _allow(ruleset, path, rights & handled)
        syscall(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH | os.O_CLOEXEC)
    except OSError:
        return  # what cannot be found stays closed
    try:
        rights &= -1 if os.path.isdir(path) else _OF_A_FILE
        syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        # A rule names an inode, and /proc makes new ones for files that nobody holds open.
        if not path.startswith("/proc/"):
            os.close(descriptor)


# seccomp: refuses the system calls that Landlock does not cover


Numbers = tuple[int | None, int | None]
"""A system call's number on each of `MACHINES`, where it exists."""

_ALWAYS: dict[str, Numbers] = {
    # Other processes, and leaving the process group by which the kernel is ended.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    "setsid": (112, 157),
    "setpgid": (109, 154),
    # A file's mode, owner, times and attributes, and watching it.
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
    "inotify_add_watch": (254, 27),
    # Memory, queues and keys that the user's processes share.
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "semget": (64, 190),
    "semop": (65, 193),
    "semctl": (66, 191),
    "semtimedop": (220, 192),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Ways around this filter, and into the depths of Linux.
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "unshare": (272, 97),
    "setns": (308, 268),
}
_STARTING: dict[str, Numbers] = {
    "fork": (57, None),
    "vfork": (58, None),
    "execve": (59, 221),
    "execveat": (322, 281),
}
_SIGNALLING: dict[str, Numbers] = {
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
}
_KILL, _PIDFD_SEND_SIGNAL, _PRLIMIT = (62, 129), (424, 424), (302, 261)
_SOCKET, _SOCKETPAIR, _CLONE, _CLONE3 = (41, 198), (53, 199), (56, 220), (435, 435)
_FCNTL, _IOCTL, _SECCOMP = (72, 25), (16, 29), (317, 277)
_OPEN, _OPENAT, _OPENAT2, _TRUNCATE = (2, None), (257, 56), (437, 437), (76, 45)

_ARCHITECTURES = (0xC000003E, 0xC00000B7)
_X32 = 0x40000000
_INTERNET, _STREAM, _SOCKET_KIND = (2, 10), 1, 0xF
_CLONE_THREAD, _CLONE_NAMESPACES = 0x10000, 0x7E020000
_SET_OWNER = (8, 15)
_SET_OWNER_OR_TYPE = (0x8901, 0x8902, 0x5412)
_SET_FILTER = _ALL_THREADS = 1

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06


def _step(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value & 0xFFFFFFFF)


_ALLOW = _step(_RETURN, 0x7FFF0000)
_DENY = _step(_RETURN, 0x00050000 | errno.EPERM)
_UNKNOWN = _step(_RETURN, 0x00050000 | errno.ENOSYS)
"""For calls whose arguments a filter cannot see. The C library then uses the older call."""


def _choose(argument: int, values: Sequence[int], mask: int, hit: bytes, miss: bytes) -> bytes:
    tests = (_step(_IF_EQUAL, value, len(values) - i) for i, value in enumerate(values))
    return b"".join([_step(_LOAD, 16 + 8 * argument), _step(_AND, mask), *tests, miss, hit])


def _only(argument: int, values: Sequence[int], mask: int = -1) -> bytes:
    return _choose(argument, values, mask, _ALLOW, _DENY)


def _never(argument: int, values: Sequence[int], mask: int = -1) -> bytes:
    return _choose(argument, values, mask, _DENY, _ALLOW)


def _verdicts(grants: Grants, signals_scoped: bool) -> Iterator[tuple[Numbers, bytes]]:
    me = os.getpid()
    yield from ((call, _DENY) for call in _ALWAYS.values())
    yield _SOCKET, _only(0, _INTERNET) if grants.network else _DENY
    # Unlike a stream, one of a pair of datagram sockets can still send to any address.
    yield _SOCKETPAIR, _only(1, [_STREAM], _SOCKET_KIND)
    yield _PRLIMIT, _only(0, [0, me])
    yield _CLONE3, _UNKNOWN
    if grants.processes:
        yield _CLONE, _only(0, [0], _CLONE_NAMESPACES)
    else:
        yield _CLONE, _only(0, [_CLONE_THREAD], _CLONE_THREAD | _CLONE_NAMESPACES)
        yield from ((call, _DENY) for call in _STARTING.values())
    if not signals_scoped:
        yield _KILL, _only(0, [0, me, -me])
        yield _PIDFD_SEND_SIGNAL, _DENY
        yield from ((call, _only(0, [me])) for call in _SIGNALLING.values())
    # The owner of a file is sent signals for it.
    yield _FCNTL, _never(1, _SET_OWNER)
    yield _IOCTL, _never(1, _SET_OWNER_OR_TYPE)
    # Before its third version, Landlock lets a file be emptied that cannot be written.
    yield _TRUNCATE, _DENY
    yield _OPENAT2, _UNKNOWN
    for call, flags in ((_OPEN, 1), (_OPENAT, 2)):
        yield call, _never(flags, [os.O_TRUNC, os.O_TRUNC | 3], os.O_TRUNC | 3)


def seccomp_program(machine: str, grants: Grants, *, signals_scoped: bool) -> bytes:
    column = MACHINES.index(machine)
    steps = [
        *(_step(_LOAD, 4), _step(_IF_EQUAL, _ARCHITECTURES[column], 1), _DENY),
        *(_step(_LOAD, 0), _step(_IF_AT_LEAST, _X32, 0, 1), _DENY),
    ]
    for numbers, verdict in _verdicts(grants, signals_scoped):
        if (number := numbers[column]) is not None:
            steps += [_step(_IF_EQUAL, number, 0, len(verdict) // len(_ALLOW)), verdict]
    return b"".join([*steps, _ALLOW])


def restrict_syscalls(machine: str, grants: Grants, *, signals_scoped: bool) -> None:
    steps = seccomp_program(machine, grants, signals_scoped=signals_scoped)
    held = ctypes.create_string_buffer(steps)
    header = struct.pack("HP", len(steps) // len(_ALLOW), ctypes.addressof(held))
    if syscall(_SECCOMP[MACHINES.index(machine)], _SET_FILTER, _ALL_THREADS, header):
        raise OSError(errno.EBUSY, "another thread has a filter of its own")
