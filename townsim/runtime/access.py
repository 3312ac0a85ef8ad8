"""Makes a kernel's policy from the user's arguments, and from what a run file has kept."""

import logging
import os
import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from townsim.errors import UsageError
from townsim.kernel.guard.places import is_installed
from townsim.kernel.guard.policy import DEFAULT_RULES, Grants, Guard, Place, Policy, absolute
from townsim.kernel.guard.rules import names_in
from townsim.kernel.guard.storing import store_rules
from townsim.runtime.sources import locate

log = logging.getLogger("townsim.runtime")

_SETTING = "guard"


class Access(NamedTuple):
    policy: Policy
    """What is in force."""
    record: Policy
    """What a run file is to keep: that, and the grants which the run had before."""
    packages: tuple[str, ...]
    """Those that were given now. Only their code may be read from this machine and sent."""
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


def access_for(
    packages: Iterable[str], workspace: Place | None, guard: Guard | None, address: str | None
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
    """A workspace may have moved, so any will do."""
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
