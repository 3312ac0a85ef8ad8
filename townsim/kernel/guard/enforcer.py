"""Puts a policy into force for one kernel, and says what is in force."""

import contextlib
import importlib
import itertools
import os
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from townsim.kernel.guard import analysis, audit
from townsim.kernel.guard.audit import Denied
from townsim.kernel.guard.linux import Confinement, confine
from townsim.kernel.guard.paths import EditableFinder, allowed_paths, beneath
from townsim.kernel.guard.policy import is_for_analysis, load_rules
from townsim.kernel.guard.runtime_checks import RuntimeChecks
from townsim.protocol import Protection
from townsim.protocol.types import Grants, Policy
from townsim.state.permissions.rights import CELL_MODULE
from townsim.state.records import EntityBase
from townsim.state.store import Store

SHARED_MEMORY = "/dev/shm"

_WELL_KNOWN = ("collections", "datetime", "itertools", "json", "re", "statistics")
_CACHES = ("MPLCONFIGDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")


_MOST_OBJECTS = 1_000
_MOST_PARTS = 100
_BUILT_ON_NUMPY = {"pandas", "scipy", "sklearn", "matplotlib", "shapely", "xarray", "torch"}
_NEVER = {"townsim", "__main__", CELL_MODULE, *sys.stdlib_module_names}


def restrict_process(grants: Grants, folder: str) -> Confinement:
    """Apply layers 2 and 3 to a kernel's own process, before any of the user's code runs."""
    if grants.workspace:
        os.makedirs(grants.workspace, exist_ok=True)
        os.chdir(grants.workspace)
    else:
        with contextlib.suppress(OSError):  # on a cluster, the host's folder may not exist
            os.chdir(folder)
    confinement = Confinement([], [])
    if not (grants.audit or grants.confine):
        return confinement
    temporary = tempfile.gettempdir()
    os.environ.update({name: os.path.join(temporary, name.lower()) for name in _CACHES})
    editables = EditableFinder()
    allowed = allowed_paths(grants, editables, temporary)
    if grants.confine:
        sys.meta_path.append(editables)
        confinement = confine(allowed, grants)
        if "landlock" in confinement.layers and not beneath(SHARED_MEMORY, allowed.writable):
            keep_semaphores_private()
    if grants.audit:
        audit.audit_process(audit.Auditor(grants, allowed, in_host=False))
    return confinement


class PolicyEnforcer:
    """One kernel's policy in force: its runtime checks, its audit and its granted packages."""

    def __init__(self, policy: Policy, store: Store) -> None:
        self.grants = grants = policy.grants
        self.confinement = Confinement([], [])
        self.implied: set[str] = set()
        """The packages of injected objects."""
        has_files = grants.workspace or grants.read or grants.write
        packages = (*policy.packages, "pathlib") if has_files else policy.packages
        self._for_analysis = is_for_analysis(policy.rules)
        if self._for_analysis:
            packages = (*packages, *analysis.installed_packages())
            analysis.let_pickle_find_cell_classes()
            if grants.confine and not store.in_host:
                analysis.copy_files_without_metadata()
        self.checks = RuntimeChecks(load_rules(policy.rules), packages)
        self._in_host = store.in_host
        self._threads = ThreadsForJoblib()
        self._wants_threads = grants.confine or (grants.audit and not grants.processes)
        self._summary: tuple[frozenset[str], str] | None = None
        if self._wants_threads and not store.in_host:
            sys.meta_path.insert(0, self._threads)
        if store.in_host and grants.audit:
            allowed = allowed_paths(grants, EditableFinder(), None)
            audit.audit_inline(audit.Auditor(grants, allowed, in_host=True), store)

    def enter(self) -> None:
        """An inline kernel borrows the host's working folder and joblib's settings."""
        if self._in_host and self.grants.workspace:
            self._threads.enter_context(contextlib.chdir(self.grants.workspace))

    def leave(self) -> None:
        if self._threads.chosen or self.grants.workspace:
            self._threads.close()

    def prepare_libraries(self) -> None:
        """Have joblib use threads. Called before each message, and after each import by a cell."""
        if self._wants_threads and "joblib" in sys.modules:
            self._threads.choose()

    def grant_packages_of(self, values: Iterable[Any]) -> None:
        self.grant_packages(packages_of(values))

    def grant_packages(self, packages: Iterable[str]) -> None:
        self.implied.update(packages)
        self.checks.grant(self.implied)

    def protection(self) -> Protection:
        asked = (("rules", self.checks.rules), ("audit", self.grants.audit))
        layers = [name for name, active in asked if active]
        return Protection([*layers, *self.confinement.layers], list(self.confinement.gaps))

    def summary(self) -> str:
        """One line for a model. It names no path, so that prompts are the same everywhere."""
        if self._summary is None or self._summary[0] is not self.checks.packages:
            self._summary = (self.checks.packages, f"{self._imports()} {self._access()}")
        return self._summary[1]

    def _imports(self) -> str:
        checks = self.checks
        if not checks.imports:
            return "You can import any installed module."
        names = sorted(filter(checks.permits, checks.packages))
        if self._for_analysis:
            figures = " plt.show() shows a figure." if "matplotlib" in names else ""
            return f"You can import {analysis.offer(names)}.{figures}"
        if all(map(checks.permits, _WELL_KNOWN)):
            closed = " or ".join(name for name in ("os", "sys") if not checks.permits(name))
            names.append("safe standard modules such as json" + (closed and f" (not {closed})"))
        else:
            names = sorted(
                filter(checks.permits, {*names, *checks.imports[0].allow} - {"__future__"})
            )
        return f"You can import {', '.join(names) or 'nothing'}."

    def _access(self) -> str:
        if self.grants.workspace:
            return "The current folder is your workspace; its files last."
        return "You have no workspace for files."


# The packages of injected objects, which cells may import


def packages_of(values: Iterable[Any]) -> set[str]:
    """The packages that these objects belong to.

    It looks a little way into containers and dataclasses, and runs none of their code.
    """
    modules: set[str] = set()
    pending = deque(values)
    for _ in range(_MOST_OBJECTS):
        if not pending:
            break
        value = pending.popleft()
        if not issubclass(type(value), EntityBase):
            modules.update(name for name in _modules_of(value) if type(name) is str)
            pending.extend(itertools.islice(_parts_of(value), _MOST_PARTS))
    found = {name.partition(".")[0] for name in modules if _can_be_granted(name)}
    return found | {"numpy"} if found & _BUILT_ON_NUMPY else found


def _modules_of(value: Any) -> Iterator[object]:
    kind = type(value)
    if issubclass(kind, ModuleType):
        yield value.__name__
    elif kind in (FunctionType, BuiltinFunctionType):
        yield value.__module__
    else:
        yield from (base.__module__ for base in (value if issubclass(kind, type) else kind).__mro__)


def _parts_of(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    for container in (list, tuple):
        if issubclass(kind, container):
            return container.__iter__(value)
    # What a library keeps inside its objects is its own business.
    if hasattr(kind, "__dataclass_fields__") and kind.__dictoffset__:
        return dict.values(object.__getattribute__(value, "__dict__"))
    return ()


def _can_be_granted(name: str) -> bool:
    """Never the module of a world, whose constants and functions are not for its players."""
    module = sys.modules.get(name)
    if module is None or name.partition(".")[0] in _NEVER:
        return False
    return not any(
        issubclass(type(thing), type) and issubclass(thing, EntityBase)
        for thing in list(vars(module).values())
    )


# Thread pools for libraries, where processes are refused


class ThreadsForJoblib(ExitStack):
    """A context that makes joblib use threads, so that scikit-learn's `n_jobs` works.

    It holds for this thread, from when joblib is first seen until the exit.
    """

    chosen = False

    def choose(self) -> None:
        if not self.chosen and (joblib := sys.modules.get("joblib")) is not None:
            configure = getattr(joblib, "parallel_config", None)
            if configure is not None:
                self.chosen = True
                self.callback(setattr, self, "chosen", False)
                self.enter_context(configure(backend="threading"))
                _count_cores()
                if os.name == "posix" and (pools := sys.modules.get("joblib._parallel_backends")):
                    vars(pools)["ThreadPool"] = _thread_pool

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        """Finds nothing. On `sys.meta_path`, it sees joblib arrive in the middle of a hook."""
        if threading.current_thread() is threading.main_thread():
            self.choose()


def _thread_pool(size: int) -> Any:
    """A pool of threads whose locks have no names, as under the start method "fork".

    Under any other, as on Python 3.14 and macOS, a process is started to keep track of the names.
    """
    from multiprocessing import get_context
    from multiprocessing.pool import Pool, ThreadPool

    pool = ThreadPool.__new__(ThreadPool)
    Pool.__init__(pool, size, context=get_context("fork"))
    return pool


def _count_cores() -> None:
    """joblib would run `lscpu` for this number, and print a traceback when it cannot."""
    context = sys.modules.get("joblib.externals.loky.backend.context")
    if getattr(context, "physical_cores_cache", 0) is None:
        siblings = Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
        cores = 0
        with suppress(OSError):
            cores = len({path.read_text() for path in siblings})
        vars(context)["physical_cores_cache"] = cores or os.cpu_count() or 1


class _Semaphore(threading.Semaphore):
    """A stand-in for as much of `_multiprocessing.SemLock` as a pool of threads uses."""

    SEM_VALUE_MAX = 2**31 - 1
    handle = 0
    name = None

    def __init__(self, kind: int, value: int, maxvalue: int, *_: Any, **__: Any) -> None:
        super().__init__(value)
        self.kind, self.maxvalue, self._maker = kind, maxvalue, os.getpid()

    def acquire(self, blocking: bool = True, timeout: float | None = None) -> bool:
        if os.getpid() != self._maker:
            raise Denied(f"processes can share a lock only with Guard(write=[{SHARED_MEMORY!r}]).")
        return super().acquire(blocking, timeout)

    __enter__ = acquire


def keep_semaphores_private() -> None:
    """Even a pool of threads makes its locks in /dev/shm, which holds other programs' memory."""
    with suppress(ImportError):
        vars(importlib.import_module("_multiprocessing"))["SemLock"] = _Semaphore
