"""Skills for tests, written into a folder."""

from pathlib import Path

from townsim import Agent, ScriptedModel

# As for CaveAgent, with a module and a data file beside it.
STOCK = '''
from __future__ import annotations
import json, os, sys
from dataclasses import dataclass
from pathlib import Path
from cave_agent import Function
from cave_agent.runtime import Type, Variable

sys.path.insert(0, os.path.dirname(__file__))
from units import DOZEN

print("stock is loading")
HERE, PLACE = Path(__file__).parent, os.path.dirname(__file__)
LOG = []

@dataclass
class Order:
    item: str
    count: int

def reorder(item: str) -> Order:
    """Order a dozen."""
    LOG.append(item)
    return Order(item, DOZEN)

def price(item: str) -> int:
    from scripts.tax import with_tax
    with open(os.path.join(PLACE, "data", "prices.json")) as file:
        assert file.read() == (HERE / "data/prices.json").read_text()
    return with_tax(json.loads((HERE / "data/prices.json").read_text())[item])

__exports__ = [
    Function(reorder),
    Function(price, description="With tax"),
    Variable("LOG", value=LOG, description="What was ordered"),
    Type(Order, description="One line", include_schema=False),
]
'''


def make_skill(folder, name, code=None, *, body="Follow the steps.", files=()):
    place = Path(folder, name)
    document = f"---\nname: {name}\ndescription: All about {name}.\n---\n{body}\n"
    contents = {"SKILL.md": document, **dict(files), **({"injection.py": code} if code else {})}
    for path, content in contents.items():
        (place / path).parent.mkdir(parents=True, exist_ok=True)
        (place / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return place


def make_stock(folder):
    files = {
        "units.py": "DOZEN = 12",
        "scripts/tax.py": "from .rates import RATE\ndef with_tax(n): return n * RATE",
        "scripts/rates.py": "RATE = 2",
        "data/prices.json": '{"tea": 3}',
    }
    return make_skill(folder, "stock", STOCK, body="Reorder when low.", files=files)


def skilled(runtime, name, *skills, **options):
    """An agent whose cells the test writes."""
    model = ScriptedModel(lambda request: "Done.")
    return Agent(name, model=model, runtime=runtime, skills=skills, **options)


def prompt_of(agent):
    agent.run("Wait.")
    return "\n".join(message.content for message in agent.model.requests[-1].messages)
