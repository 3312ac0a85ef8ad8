"""Seeds the global random generators from who is running and when."""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_seed = random.seed


def digest(*parts: object) -> int:
    """A number that depends on the parts alone, in every process and Python."""
    text = "\0".join(map(str, parts)).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def _numpy_random() -> Any:
    return getattr(sys.modules.get("numpy"), "random", None)


def seed_generators(number: int) -> None:
    _seed(number)
    seed_numpy(number)


def seed_numpy(number: int) -> None:
    generator = _numpy_random()
    if generator is not None:
        generator.seed(number >> 32)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Give the host its own random state back after an inline kernel has run."""
    generator = _numpy_random()
    saved, saved_numpy = random.getstate(), generator and generator.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(saved)
        if generator is not None:
            generator.set_state(saved_numpy)
