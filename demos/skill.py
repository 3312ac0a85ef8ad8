"""One agent activates a skill. Another saves a function as a skill, which a later run uses."""

import tempfile
from pathlib import Path

from common import chosen_model, show_cells

from townsim import Agent, Runtime, ScriptedModel

SKILLS = Path(__file__).with_name("assets") / "skills"
ORDERS = [
    {"town": "Ashby", "kilos": 1.2, "value": 20},
    {"town": "Brindle", "kilos": 4.0, "value": 80},
    {"town": "Cold Harbour", "kilos": 2.5, "value": 35},
]
CELLS = {
    "packer": [
        'activate_skill("postage")',
        """import csv
rows = csv.DictReader(read_skill_file("postage", "zones.csv").splitlines())
zones = {row["town"]: int(row["zone"]) for row in rows}
paid = [order for order in orders if order["value"] < FREE_FROM]
finish(sum(postage(Parcel(order["kilos"], zones[order["town"]])) for order in paid))""",
    ],
    "author": [
        '''import re
WORD = re.compile(r"[a-z]+")
def slug(title: str) -> str:
    """A title as a part of an address."""
    return "-".join(WORD.findall(title.lower()))
save_skill(slug, "slugs", "Turns a title into a slug for an address.")
finish(slug("Cold Harbour"))'''
    ],
    "editor": ['activate_skill("slugs")', 'finish(slug("Storm Over Brindle!"))'],
}


def main() -> None:
    script = {name: [f"```python\n{cell}\n```" for cell in cells] for name, cells in CELLS.items()}
    with chosen_model(__doc__, "scripted") as chosen, tempfile.TemporaryDirectory() as library:
        model = chosen or ScriptedModel(script)
        with Runtime("process") as rt:
            rt.inject("orders", ORDERS, "Each has a town, kilos and a value")
            packer = Agent("packer", model=model, runtime=rt, skills=[SKILLS])
            show_cells(packer, "What will it cost to post all the orders?", returns=float)

            author = Agent("author", model=model, runtime=rt, skill_folder=library)
            task = "Write slug(title), save it as a skill, and give the slug of 'Cold Harbour'."
            show_cells(author, task, returns=str)

        with Runtime("process") as later:
            editor = Agent("editor", model=model, runtime=later, skill_folder=library)
            show_cells(editor, "What is the slug of 'Storm Over Brindle!'?", returns=str)


if __name__ == "__main__":
    main()
