import pytest

from townsim import Runtime

CLASSES = {
    "typing.NamedTuple": "class Point(typing.NamedTuple):\n    x: int\n    y: int = 2",
    "namedtuple": "Point = collections.namedtuple('Point', 'x y', defaults=[2])",
    "slots": "@dataclasses.dataclass(slots=True)\nclass Point:\n    x: int\n    y: int = 2",
}


@pytest.mark.parametrize("kind", CLASSES)
def test_a_checkpoint_restores_a_class_with_slots_that_a_cell_defined(kind, tmp_path):
    path = tmp_path / "run.db"
    with Runtime("process", path=path) as rt:
        assert rt.execute(f"import collections, dataclasses, typing, uuid\n{CLASSES[kind]}").ok
        # If the journal were run again instead, this cell would give another number.
        assert rt.execute("point = Point(uuid.uuid4().int)").ok
        before = rt.execute("point").output
        rt._client.engine.checkpoint()
    with Runtime("process", path=path) as rt:
        assert rt.execute("point").output == before
        found = rt.execute("type(point) is Point, Point(1).y, hasattr(point, '__dict' + '__')")
        assert found.output == "(True, 2, False)\n"
