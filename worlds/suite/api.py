"""What the three APIs share: records that only actions reach, and a service that fails once.

The docstrings of an API's classes and methods are shown to models, so they are part of the tasks.
"""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from townsim import Entity, World, private


class Record(Entity):
    name: str


R = TypeVar("R", bound=Record)
Row = dict[str, Any]


class Api(World):
    # Private, so that code can learn no more than a tool call can.
    records: dict[str, Any] = private(default={})
    agent_helpers: tuple[Literal["rest", "memory", "llm_query"], ...] = ()

    def _get(self, kind: type[R], name: str) -> R:
        found = self.records.get(name)
        if not isinstance(found, kind):
            raise LookupError(f"there is no {kind.__name__.lower()} {name!r}")
        return found

    def _find(self, kind: type[R], **wanted: object) -> list[R]:
        """An empty filter lets everything through."""
        found = [record for record in self.records.values() if type(record) is kind]
        for field, value in wanted.items():
            if value:
                found = [record for record in found if getattr(record, field) == value]
        return found


def rows(records: list[R], *fields: str) -> list[Row]:
    return [{"id": r.name} | {field: getattr(r, field) for field in fields} for r in records]


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def require_known(value: str, known: Iterable[str], what: str) -> None:
    """For a filter, which would otherwise find nothing and not say why."""
    require(value in ("", *known), f"the {what} are {', '.join(known)}")


class Service:
    """It lives in the host, so what it has done is not undone with a cell that fails.

    Call number `fault` raises: before it takes effect or, with `reply_lost`, after.
    """

    def __init__(self, fault: int, reply_lost: bool) -> None:
        self.completed: list[tuple[Any, ...]] = []
        self._calls_left, self._reply_lost = fault, reply_lost

    def _do(self, *job: Any) -> None:
        self._calls_left -= 1
        if self._calls_left == 0 and not self._reply_lost:
            raise ConnectionError("the service is briefly unavailable. Try again")
        self.completed.append(job)
        if self._calls_left == 0:
            raise TimeoutError("the service gave no answer in time. It is reachable again now")
