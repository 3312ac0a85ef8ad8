"""The paths that a kernel may use: those that Python needs, and those that the user granted."""

import glob
import importlib.util
import json
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple

from townsim.protocol.types import Grants

_STDLIB = Path(sysconfig.get_path("stdlib"))
TOWNSIM_FOLDER = Path(__file__).parents[2]
_SYSTEM = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/nix/store"),
    *("/usr/share/fonts", "/usr/share/locale", "/usr/share/zoneinfo", "/usr/local/share/fonts"),
    *("/System/Library", "/Library/Fonts", "/var/db/timezone"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/timezone", "/etc/mime.types", "/etc/os-release"),
    *("/dev/random", "/dev/urandom", "/dev/zero"),
    # Numerical libraries size their thread pools from these.
    *("/sys/fs/cgroup", "/sys/devices/system/cpu", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat"),
    *(f"/proc/self/{name}" for name in ("cgroup", "maps", "stat", "statm", "status")),
)
_IN_PREFIX = ("lib", "lib64", "pyvenv.cfg", "share/zoneinfo", "share/fonts", "share/proj")
_FOR_NETWORK = (
    *("/etc/hosts", "/etc/host.conf", "/etc/resolv.conf", "/etc/nsswitch.conf", "/etc/gai.conf"),
    *("/etc/services", "/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ssl/openssl.cnf"),
    *("/etc/pki/ca-trust", "/etc/pki/tls/certs", "/usr/share/ca-certificates"),
)
_FOR_PROCESSES = ("/bin", "/usr/bin", "/usr/local/bin", "/usr/libexec", "/usr/share")


class AllowedPaths(NamedTuple):
    """The real paths that a kernel may use, each with all beneath it. Writable is also readable."""

    readable: list[str]
    writable: list[str]


def is_installed(path: str) -> bool:
    """Whether this belongs to Python or its packages, and so is not the user's own."""
    file = Path(path)
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return in_packages or file.is_relative_to(_STDLIB)


def beneath(path: str, folders: Iterable[str]) -> bool:
    return f"{path}/".startswith(tuple(f"{folder.rstrip('/')}/" for folder in folders))


class EditableFinder:
    """An import finder that remembers where the packages of editable installs are.

    Their projects' folders stay closed, so Python cannot search them.
    """

    def __init__(self) -> None:
        self.specs: dict[str, ModuleSpec] = {}
        for folder in filter(is_installed, sys.path):
            for record in glob.glob(f"{glob.escape(folder)}/*.dist-info/direct_url.json"):
                try:
                    for name in _editable_names(Path(record)):
                        spec = name.isidentifier() and importlib.util.find_spec(name)
                        if spec and name != "townsim":
                            self.specs[name] = spec
                except (OSError, ValueError, ImportError):
                    continue

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return self.specs.get(fullname)

    def paths(self) -> Iterator[str]:
        for spec in self.specs.values():
            yield from spec.submodule_search_locations or filter(None, [spec.origin])


def _editable_names(record: Path) -> list[str]:
    if not json.loads(record.read_bytes()).get("dir_info", {}).get("editable"):
        return []
    info = record.parent
    if (info / "top_level.txt").exists():
        return (info / "top_level.txt").read_text().split()
    names = [info.name.partition("-")[0].lower()]
    for line in (info / "RECORD").read_text().splitlines():
        if (file := line.partition(",")[0]).endswith(".pth"):
            for folder in (info.parent / file).read_text().splitlines():
                if os.path.isabs(folder):
                    names.extend(init.parent.name for init in Path(folder).glob("*/__init__.py"))
    return names


def allowed_paths(grants: Grants, editables: EditableFinder, temporary: str | None) -> AllowedPaths:
    prefixes = {sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix}
    parts = (*_IN_PREFIX, "bin") if grants.processes else _IN_PREFIX
    needed = [
        *_SYSTEM,
        *(_FOR_NETWORK if grants.network else ()),
        *(_FOR_PROCESSES if grants.processes else ()),
        *(os.path.join(prefix, part) for prefix in prefixes for part in parts),
        *filter(is_installed, sys.path),
        str(TOWNSIM_FOLDER),
        *(str(part) for part in TOWNSIM_FOLDER.iterdir() if part.is_symlink()),
    ]
    # These are the user's to set, and may name the very folders that are to stay closed.
    doubtful = [*editables.paths(), *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    private = _real([os.curdir, os.path.expanduser("~")])
    needed.extend(
        path
        for path in _real(filter(os.path.isabs, doubtful))
        if not any(beneath(folder, [path]) for folder in private)
    )
    writable = [os.devnull, temporary, grants.workspace, *grants.write]
    return AllowedPaths(_real([*needed, *grants.read]), _real(filter(None, writable)))


def _real(paths: Iterable[str]) -> list[str]:
    real = []
    for path in paths:
        try:
            real.append(os.path.realpath(path, strict=True))
        except OSError:
            continue
    return list(dict.fromkeys(real))
