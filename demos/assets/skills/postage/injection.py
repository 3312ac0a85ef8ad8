"""Runs in the kernel, once an agent has activated this skill."""

import math
from dataclasses import dataclass

from townsim import Variable


@dataclass
class Parcel:
    """One box to one zone."""

    kilos: float
    zone: int


def postage(parcel: Parcel) -> float:
    """The cost of posting it. Each kilo begun counts whole."""
    return 2.0 + 0.5 * parcel.zone * math.ceil(parcel.kilos)


__exports__ = [Parcel, postage, Variable("FREE_FROM", 50, "The value that makes postage free")]
