"""From Python 3.14, an annotation may name a class that is not yet defined, with no quotes."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
from dataclasses import dataclass
from townsim import Character, Runtime, action

@dataclass
class Node:
    next: Node | None = None
    children: list[Node] | int = 0

class Farmer(Character):
    friend: Farmer | None = None
    coins: int = 3

    @action
    def give(self, to: Farmer, coins: int) -> None:
        to.coins += coins

with Runtime("process") as rt:
    rt.inject("node", Node(Node()))
    bo = rt.inject("bo", Farmer(name="bo"))
    ada = rt.session("ada", me=rt.inject("ada", Farmer(name="ada")))
    assert ada.execute("me.give(bo, 2)").ok and bo.coins == 5
    assert "to must be Farmer" in ada.execute("me.give(7, 2)").error
    assert "give(to: Farmer, coins: int)" in ada.execute("me?").output
    assert "next: Node | None\\n    children: list[Node] | int" in ada.execute("node?").output
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier versions need quoted names")
def test_an_action_a_field_and_a_dataclass_may_name_their_own_class():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
