"""`RuntimeOptions`: how a runtime is started and what its cells may reach, checked once."""

import copy
import logging
import os
import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, get_args

import msgspec

from townsim.errors import UsageError
from townsim.kernel.guard.paths import is_installed
from townsim.kernel.guard.policy import DEFAULT_RULES, Guard, absolute, store_rules
from townsim.kernel.guard.rules import names_in
from townsim.kernel.serialization.modules import locate
from townsim.protocol.framing import IN_KERNEL
from townsim.protocol.types import Grants, Limits, Policy
from townsim.util import PathLike, check_choice

log = logging.getLogger("townsim.runtime")

BackendName = Literal["ray", "process", "inline"]

_SETTING = "guard"


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """The arguments that start a runtime, as `Runtime` describes them. Making one checks them.

    A `seed` or `limits` of None stands for the run file's, or else for the default.
    """

    backend: BackendName = "ray"
    address: str | None = None
    name: str | None = None
    seed: int | None = None
    limits: Limits | None = None
    packages: Iterable[str] = ()
    workspace: PathLike | None = None
    guard: Guard | None = None
    access: "Access" = field(init=False)

    def __post_init__(self) -> None:
        seed = 0 if self.seed is None else self.seed
        check_options(self.backend, self.address, seed, self.limits or Limits())
        access = _access_for(self.packages, self.workspace, self.guard, self.address)
        vars(self).update(access=access, packages=access.packages)

    def in_an_actor(self) -> Self:
        """These options, for the Ray actor that is to own the runtime. Its child is the kernel."""
        options = copy.copy(self)
        vars(options).update(backend="process", address=None, packages=())
        return options

    def continuing(self, settings: Mapping[str, Any], path: object) -> Self:
        """These options, completed from the settings of the run file at `path`."""
        seed = settings.get("seed", self.seed or 0)
        if self.seed not in (None, seed):
            raise UsageError(f"{path} has the seed {seed}, which cannot change.")
        limits = self.limits or Limits(**settings.get("limits", {}))
        check_options(self.backend, self.address, seed, limits)
        options = copy.copy(self)
        vars(options).update(
            seed=seed, limits=limits, access=self.access.continuing(settings, path)
        )
        return options


def check_options(backend: str, address: str | None, seed: int, limits: Limits) -> None:
    """Check the options that need no look at the machine, and make nothing."""
    if os.environ.get(IN_KERNEL):
        raise UsageError(
            "a runtime imports the file that defines your classes, and this one starts another "
            'runtime when it is imported. Put that part under `if __name__ == "__main__":`.'
        )
    check_choice("a backend", backend, get_args(BackendName))
    if address is not None and backend != "ray":
        raise UsageError(f"an address is for the ray backend, not for {backend}.")
    if type(seed) is not int or not -(2**63) <= seed < 2**63:
        raise UsageError(f"the seed must be a whole number of at most 64 bits, not {seed!r}.")
    if not isinstance(limits, Limits):
        raise UsageError(f"limits must be a Limits, such as Limits(time=5), not {limits!r}.")


class Access(NamedTuple):
    """What a runtime's cells may reach: the user's guard, merged with a run file's stored one."""

    policy: Policy
    """What is in force."""
    record: Policy
    """What a run file is to keep: the policy in force, and the grants which the run had before."""
    packages: tuple[str, ...]
    """The packages that were given now. Only their code may be read from this machine and sent."""
    warning: str = ""

    @property
    def settings(self) -> dict[str, Any]:
        return {_SETTING: msgspec.json.decode(msgspec.json.encode(self.record))}

    def continuing(self, settings: Mapping[str, Any], path: object) -> "Access":
        """A run keeps its rules and packages. What opens the machine must be given again."""
        try:
            stored = msgspec.json.decode(
                msgspec.json.encode(settings.get(_SETTING, {})), type=Policy
            )
        except msgspec.ValidationError as error:
            raise UsageError(f"{path} holds a guard that cannot be read: {error}.") from None
        given = self.policy
        rules = stored.rules if given.rules is None else given.rules
        packages = tuple(sorted({*stored.packages, *given.packages}))
        lacking = _lacking(stored.grants, given.grants)
        warning = f"{path} ran with {_as_arguments(lacking)}, which a run file cannot grant itself."
        warning = f"{warning} It goes on without, unless you give that again." if lacking else ""
        if warning:
            log.warning("%s", warning)
        for name in ("read", "write"):
            lacking[name] = (*getattr(given.grants, name), *lacking.get(name, ()))
        ever = msgspec.structs.replace(given.grants, **lacking)
        return Access(
            Policy(rules, packages, given.grants),
            Policy(rules, packages, ever),
            self.packages,
            warning,
        )


def _access_for(
    packages: Iterable[str], workspace: PathLike | None, guard: Guard | None, address: str | None
) -> Access:
    guard = Guard() if guard is None else guard
    if not isinstance(guard, Guard):
        raise UsageError(f"guard must be a Guard, such as Guard(network=True), not {guard!r:.60}.")
    names = tuple(sorted(names_in("packages", packages)))
    rules = None if guard.rules is DEFAULT_RULES else store_rules(guard.rules)
    grants = Grants(
        workspace="" if workspace is None else absolute("workspace", workspace),
        read=tuple(map(str, guard.read)),
        write=tuple(map(str, guard.write)),
        network=guard.network,
        processes=guard.processes,
        audit=guard.audit,
        confine=guard.confine,
    )
    if address is None:  # on a cluster, the paths are another machine's
        _prepare(grants)
    policy = Policy(rules, names, grants)
    return Access(policy, policy, names)


def _prepare(grants: Grants) -> None:
    for place in (*grants.read, *grants.write):
        if not os.path.exists(place):
            raise UsageError(f"{place} cannot be granted: it does not exist. Grant its folder.")
    try:
        if grants.workspace:
            os.makedirs(grants.workspace, exist_ok=True)
    except OSError as error:
        why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"{grants.workspace} cannot be the workspace: {why}.") from None


def _lacking(had: Grants, has: Grants) -> dict[str, Any]:
    """The grants that a run had and now lacks. A workspace may have moved, so any will do."""
    lacking: dict[str, Any] = {
        "workspace": not has.workspace and had.workspace,
        "read": [place for place in had.read if place not in (*has.read, *has.write)],
        "write": [place for place in had.write if place not in has.write],
        "network": had.network and not has.network,
        "processes": had.processes and not has.processes,
    }
    off = [layer for layer in ("audit", "confine") if getattr(has, layer) > getattr(had, layer)]
    return {name: value for name, value in lacking.items() if value} | dict.fromkeys(off, False)


def _as_arguments(grants: dict[str, Any]) -> str:
    fields = [f"{name}={value!r}" for name, value in grants.items() if name != "workspace"]
    parts = [f"workspace={grants['workspace']!r}"] if "workspace" in grants else []
    return " and ".join([*parts, f"guard=Guard({', '.join(fields)})"] if fields else parts)


def own_modules(packages: Iterable[str]) -> Iterator[str]:
    """The packages, with all their modules where they are the user's own and so must be sent."""
    for package in packages:
        yield package
        place = locate(package)
        if place is not None and place.folders and not any(map(is_installed, place.folders)):
            inside = pkgutil.iter_modules(place.folders, f"{package}.")
            yield from own_modules(module.name for module in inside)
