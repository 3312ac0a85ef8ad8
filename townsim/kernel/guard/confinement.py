"""Layer 3: has the operating system confine this process, and says how far it could."""

import os
from typing import NamedTuple

from townsim.kernel.guard import landlock, seccomp
from townsim.kernel.guard.places import Places
from townsim.kernel.guard.policy import Grants
from townsim.kernel.guard.syscalls import give_up_privileges, machine


class Confinement(NamedTuple):
    layers: list[str]
    gaps: list[str]


def confine(places: Places, grants: Grants) -> Confinement:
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
        landlock.restrict(places, grants, known := landlock.version())
    except OSError as error:
        gaps.append(
            "confinement of files and of other processes' environments: "
            f"Landlock is not available ({error.strerror})"
        )
    else:
        abi = known
        layers.append("landlock")
    try:
        seccomp.restrict(processor, grants, signals_scoped=abi >= landlock.SCOPES_SIGNALS)
    except OSError as error:
        gaps.append(
            "confinement of sockets, processes and signals: "
            f"seccomp is not available ({error.strerror})"
        )
    else:
        layers.append("seccomp")
    return Confinement(layers, gaps)
