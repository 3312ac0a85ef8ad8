"""`Session`: one agent's place in a runtime."""

from collections.abc import Iterable
from typing import Any, TypeVar, overload

from townsim.errors import UsageError
from townsim.kernel import protocol as p
from townsim.kernel.sessions import check_name
from townsim.runtime.bridges import bridge_to
from townsim.runtime.link import Link, value_of
from townsim.runtime.ref import Address, Ref, address_of
from townsim.runtime.results import CellResult
from townsim.runtime.roster import Lease
from townsim.state.scalars import valid_text

T = TypeVar("T")


def inject(
    link: Link, session: str | None, name: str, value: Any, description: str, read_only: bool
) -> Ref:
    check_name(name)
    if not isinstance(description, str):
        raise UsageError(f"the description of {name} must be text, not {description!r:.60}.")
    description = valid_text(description)
    logged = link.send(
        {name: value}, lambda parcel: p.Inject(name, parcel, session, description, read_only)
    )
    address = Address(link, ("name", name, session or ""), name)
    return Ref(address.anchored(value_of(logged.outcome, p.Injected).found or p.Found("other")))


class Session:
    """A private namespace over a runtime's shared names. Get one from `Runtime.session`."""

    def __init__(self, link: Link, name: str, lease: Lease | None = None) -> None:
        self._link = link
        self._lease = lease
        self.name = name

    def _use(self) -> Link:
        self._link.engine.check_open()
        if self._lease is not None:
            self._link.roster.use(self.name, self._lease)
        return self._link

    def execute(self, code: str) -> CellResult:
        """Run one cell. A cell that fails gives a result too, and leaves the world as it was."""
        if not isinstance(code, str):
            raise UsageError(f"a cell is text, not {type(code).__name__}.")
        return self._use().switchboard.run(p.Cell(self.name, valid_text(code)))

    def inject(
        self, name: str, value: Any, description: str = "", *, read_only: bool = False
    ) -> Any:
        """Give an object to this session alone, and return a live `Ref` to it."""
        return inject(self._use(), self.name, name, value, description, read_only)

    def bridge(
        self,
        name: str,
        obj: Any,
        description: str = "",
        *,
        methods: Iterable[str] | None = None,
        threads: bool | None = None,
    ) -> None:
        """`Runtime.bridge`, for this session alone."""
        self._use().switchboard.connect(
            bridge_to(name, obj, description, self.name, methods, threads)
        )

    @overload
    def retrieve(self, name: str | Ref, kind: type[T], *, trust: bool = False) -> T: ...
    @overload
    def retrieve(self, name: str | Ref, kind: Any = None, *, trust: bool = False) -> Any: ...
    def retrieve(self, name: str | Ref, kind: Any = None, *, trust: bool = False) -> Any:
        """A copy of a variable of the session or of a shared object, checked against `kind`.

        Only with `trust` may it hold code that a cell wrote, which then runs in this process.
        """
        if isinstance(name, Ref):
            return self._link.retrieve(address_of(name), kind, trust=trust)
        if not isinstance(name, str):
            raise UsageError(f"retrieve takes a name or a Ref, not {type(name).__name__}.")
        address = Address(self._link, ("name", name, self.name), name)
        return self._use().retrieve(address, kind, trust=trust)

    def reset(self) -> None:
        """Drop its variables and its agent's conversation. It keeps `me` and its rights."""
        self._use().roster.close(self.name, reset=True)

    def close(self) -> None:
        """Drop the session, its variables and its agent's conversation."""
        if not self._link.closed and self._link.roster.leases.get(self.name) is self._lease:
            self._link.roster.close(self.name)

    def __repr__(self) -> str:
        return f"Session({self.name!r})"
