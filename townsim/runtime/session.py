"""`Session`: one agent's place in a runtime."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from townsim import protocol as p
from townsim.errors import UsageError
from townsim.protocol.names import check_name
from townsim.runtime.bridges import bridge_to
from townsim.runtime.client import KernelClient, renewed_client, value_of
from townsim.runtime.leases import Lease
from townsim.runtime.ref import Address, Ref, address_of
from townsim.runtime.results import CellResult
from townsim.state.codec.encoding import valid_text

T = TypeVar("T")

Law = Callable[[Any], object]


def inject(
    client: KernelClient,
    session: str | None,
    name: str,
    value: Any,
    description: str,
    read_only: bool,
    actions: bool | Iterable[str],
    laws: Iterable[Law],
) -> Ref:
    check_name(name)
    if not isinstance(description, str):
        raise UsageError(f"the description of {name} must be text, not {description!r:.60}.")
    description = valid_text(description)
    if not isinstance(actions, bool):
        names = list(actions) if isinstance(actions, Iterable) else [actions]
        if isinstance(actions, str) or not all(isinstance(method, str) for method in names):
            raise UsageError(
                f"actions must be True or a list of method names, not {actions!r:.60}."
            )
        actions = names
    if read_only and actions is not False:
        raise UsageError(f"{name} cannot have both read_only and actions. Choose one.")
    checks = tuple(laws) if isinstance(laws, Iterable) else (laws,)
    if not all(map(callable, checks)):
        raise UsageError(
            f"laws must be functions that take {name} and return True, not {laws!r:.60}."
        )
    record = client.send(
        {name: value} | ({p.LAWS: checks} if checks else {}),
        lambda payload: p.Inject(name, payload, session, description, read_only, actions),
    )
    address = Address(client, ("name", name, session or ""), name)
    return Ref(address.anchored(value_of(record.outcome, p.Injected).found or p.RefValue("other")))


class Session:
    """A private namespace over a runtime's shared names. Get one from `Runtime.session`."""

    def __init__(self, client: KernelClient, name: str, lease: Lease | None = None) -> None:
        self._client = client
        self._lease = lease
        self.name = name

    def execute(self, code: str) -> CellResult:
        """Run one cell. A cell that fails gives a result too, and leaves the world as it was."""
        if not isinstance(code, str):
            raise UsageError(f"a cell is text, not {type(code).__name__}.")
        return renewed_client(self).execute(p.Cell(self.name, valid_text(code)))

    def inject(
        self,
        name: str,
        value: Any,
        description: str = "",
        *,
        read_only: bool = False,
        actions: bool | Iterable[str] = False,
        laws: Iterable[Law] = (),
    ) -> Any:
        """Give an object to this session alone, and return a live `Ref` to it."""
        return inject(
            renewed_client(self), self.name, name, value, description, read_only, actions, laws
        )

    def bridge(
        self,
        name: str,
        obj: Any,
        description: str = "",
        *,
        methods: Iterable[str] | None = None,
        threads: bool | None = None,
        timeout: float | None = None,
    ) -> None:
        """`Runtime.bridge`, for this session alone."""
        bridge = bridge_to(name, obj, description, self.name, methods, threads, timeout)
        renewed_client(self).bridge(bridge)

    @overload
    def retrieve(self, name: str | Ref, kind: type[T], *, trust: bool = False) -> T: ...
    @overload
    def retrieve(self, name: str | Ref, kind: Any = None, *, trust: bool = False) -> Any: ...
    def retrieve(self, name: str | Ref, kind: Any = None, *, trust: bool = False) -> Any:
        """A copy of a variable of the session or of a shared object, checked against `kind`.

        Only with `trust` may it hold code that a cell wrote, which then runs in this process.
        """
        if isinstance(name, Ref):
            return self._client.retrieve(address_of(name), kind, trust=trust)
        if not isinstance(name, str):
            raise UsageError(f"retrieve takes a name or a Ref, not {type(name).__name__}.")
        address = Address(self._client, ("name", name, self.name), name)
        return renewed_client(self).retrieve(address, kind, trust=trust)

    def reset(self) -> None:
        """Drop its variables and its agent's conversation. It keeps `me` and its rights."""
        renewed_client(self).sessions.close(self.name, reset=True)

    def close(self) -> None:
        """Drop the session, its variables and its agent's conversation."""
        if self._client.is_open(self):
            self._client.sessions.close(self.name)

    def __repr__(self) -> str:
        return f"Session({self.name!r})"
