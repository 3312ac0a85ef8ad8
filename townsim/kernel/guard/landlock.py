"""Has Linux close every file to this process but the listed ones."""

import os
import struct

from townsim.kernel.guard.places import Places
from townsim.kernel.guard.policy import Grants
from townsim.kernel.guard.syscalls import syscall

SCOPES_SIGNALS = 6
"""The first version of Landlock that keeps signals inside."""

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_REMOVE_DIR, _REMOVE_FILE, _MAKE_DIR, _MAKE_FILE = 1 << 4, 1 << 5, 1 << 7, 1 << 8
_REFER, _TRUNCATE = 1 << 13, 1 << 14
_READ = _READ_FILE | _READ_DIR
# No symbolic links: the host would follow one that it found in the workspace.
_WRITE = _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _REFER | _TRUNCATE
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_FILE_RIGHTS_KNOWN = {1: 13, 2: 14, 3: 15, 4: 15}
_TCP = _SIGNALS_AND_ABSTRACT_SOCKETS = 0b11


def version() -> int:
    """Raises `OSError` where there is no Landlock."""
    return syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)


def restrict(places: Places, grants: Grants, abi: int) -> None:
    """Holds for this thread, and for the threads and processes that it starts."""
    handled = (1 << _FILE_RIGHTS_KNOWN.get(abi, 16)) - 1
    tcp = _TCP if abi >= 4 and not grants.network else 0
    scopes = _SIGNALS_AND_ABSTRACT_SOCKETS if abi >= SCOPES_SIGNALS else 0
    attributes = struct.pack("QQQ", handled, tcp, scopes)
    ruleset = syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    try:
        read = _READ | (_EXECUTE if grants.processes else 0)
        for paths, rights in ((places.readable, read), (places.writable, read | _WRITE)):
            for path in paths:
                _allow(ruleset, path, rights & handled)
        syscall(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        place = os.open(path, os.O_PATH | os.O_CLOEXEC)
    except OSError:
        return  # what cannot be found stays closed
    try:
        rights &= -1 if os.path.isdir(path) else _OF_A_FILE
        syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
    finally:
        # A rule names an inode, and /proc makes new ones for files that nobody holds open.
        if not path.startswith("/proc/"):
            os.close(place)
