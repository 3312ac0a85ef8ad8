"""The rows of a checkpoint that give tracked objects their numbers, homes and writers again.

The objects themselves are pickled, in whatever way their classes choose. Each row then finds its
object by its place in its home. The rows also hold the objects' encoded state, for `Run.state`.
"""

from typing import Any

from townsim.errors import UsageError
from townsim.protocol import SavedEntity
from townsim.state.codec.encoding import to_json
from townsim.state.objects.heap import Heap, ObjectNode, Root
from townsim.state.objects.paths import Paths
from townsim.state.objects.rebuild import Builder
from townsim.state.objects.recording import ObjectEncoder, Recording, note_write
from townsim.state.objects.strategies import Members, address_of
from townsim.state.records import Writer
from townsim.state.store import Store
from townsim.state.transaction import Transaction


def placeless_objects(heap: Heap) -> dict[int, Any]:
    """The objects that no place leads to, and that are therefore pickled with their numbers."""
    return {
        number: node.obj
        for number, node in heap.numbered.items()
        if type(node.home) is Root or isinstance(node.home.layout.content, Members)  # type: ignore[union-attr]
    }


def _places(heap: Heap, node: ObjectNode) -> dict[str | int, ObjectNode]:
    """What an object holds, by attribute or by position."""
    attributes, content = node.layout[:2]
    held: list[tuple[Any, Any]] = list(attributes.edges(node.attributes)) if attributes else []
    if content is not None:
        state = content.take(node.obj) if node.large else node.content
        held.extend(enumerate(value for _, value in content.edges(state)))
    return {at: child for at, value in held if (child := heap.node_of(value)) is not None}


def object_rows(store: Store) -> list[SavedEntity]:
    """Each home comes before what it holds."""
    heap, encoder, rows = store.objects.heap, ObjectEncoder(store), []
    tops = [node for node in heap.numbered.values() if type(node.home) is Root]
    names = {root.node: name for (session, name), root in heap.named.items() if not session}
    pending: list[tuple[ObjectNode, Any]] = [(node, None) for node in tops]
    for node, at in pending:
        kind, fields = encoder.definition(node)
        assert node.home is not None
        writers: Any = node.writers or {}
        place = (node.home.number, at, node.born, node.large)
        rows.append(SavedEntity(node.number, kind, names.get(node, ""), fields, writers, *place))
        homed = {x: at for at, x in _places(heap, node).items() if x.home is node}
        pending.extend(homed.items())
    return rows


def restore_heap(
    txn: Transaction,
    roots: list[Root],
    rows: list[SavedEntity],
    placeless: dict[int, Any],
    exact: bool,
) -> None:
    """Track the restored objects, as the same objects that they were.

    If one came back different, an `exact` checkpoint is refused, so that the journal is used.
    """
    tracker, heap = txn.store.objects, txn.store.objects.heap
    builder = Builder(txn.store, {row.number: (row.kind, row.fields) for row in rows})
    for number, box in txn.awaited_boxes.items():
        if number not in placeless:  # it could not be pickled
            placeless[number] = builder.find(number)
        roots.append(root := Root(placeless[number], box=box))
        box.root = root
    for root in roots:
        tracker.add_root(root)
    with tracker.paused():
        nodes = _aligned(heap, rows, placeless)
        tracker.presets.update((address_of(node.obj), number) for number, node in nodes.items())
        recording = Recording(txn.store)
        recording.number_new_objects()
        recording.commit(txn.writer, [])
        tracker.committed()
        for row in (row for row in rows if row.number in nodes):
            node = nodes[row.number]
            if (home := nodes.get(row.home)) is not None and home is not node.home:
                node.home, node.key = home, None
            node.root = node.home.root if type(node.home) is ObjectNode else node.home
            node.born = Writer(*row.born or txn.writer)
            for field, writer in row.writers.items():
                note_write(node, field, Writer(*writer))
            heap.set_large(node, row.large)
        if problem := _difference(txn, rows, nodes):
            if exact:
                raise UsageError(problem)
            txn.warn(f"{problem}, so the state hash differs from an unbroken run's.")


def _aligned(
    heap: Heap, rows: list[SavedEntity], placeless: dict[int, Any]
) -> dict[int, ObjectNode]:
    nodes: dict[int, ObjectNode] = {}
    places: dict[int, dict[str | int, ObjectNode]] = {}
    taken = set()
    for row in rows:
        node = heap.node_of(placeless.get(row.number))
        if node is None and row.home in nodes and row.at is not None:
            if row.home not in places:
                places[row.home] = _places(heap, nodes[row.home])
            node = places[row.home].get(row.at)
        if node is not None and node not in taken:
            nodes[row.number] = node
            taken.add(node)
    return nodes


def _difference(txn: Transaction, rows: list[SavedEntity], nodes: dict[int, ObjectNode]) -> str:
    encoder = ObjectEncoder(txn.store)
    for row in (row for row in rows if row.number in nodes):
        fields = encoder.fields(nodes[row.number])
        for name in fields.keys() | row.fields.keys():
            if to_json(fields.get(name)) != to_json(row.fields.get(name)):
                path = Paths(txn.store.objects.heap).of(nodes[row.number])
                field = f"{path}{'.' * bool(name)}{name}"
                return f"{field} did not come back from the checkpoint as it was"
    return ""
