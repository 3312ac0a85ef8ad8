"""`townsim new`: writes a world to start from."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from townsim.cli.commands.run import with_model
from townsim.cli.process import program
from townsim.errors import UsageError

app = typer.Typer()

STARTER = '''\
"""A village of farmers who hand coins to each other. Make it your own."""

import random

from townsim import Character, World, action, law, private


# An agent plays each Character. The docstring is its persona.
class Farmer(Character):
    """You keep hens and want to end the season rich."""

    coins: int = 10
    plan: str = private(default="")  # other characters cannot read it

    # Agents change the world only through actions. Models are shown the docstring.
    @action
    def give(self, to: "Farmer", coins: int) -> None:
        """Hand coins to another farmer."""
        if to is self or coins <= 0:
            raise ValueError("give at least one coin, to someone else")
        to.coins += coins
        self.coins -= coins

    # Code that would break a law is undone, and its agent is told why.
    @law
    def no_debt(self) -> bool:
        return self.coins >= 0

    # The code that a farmer sends when it has no model.
    def routine(self) -> str:
        others = [farmer for farmer in self.world.farmers if farmer is not self]
        return f"me.give({random.choice(others).name!r}, 1)" if others and self.coins else ""


# The root of everything. Agents' code knows it as `village` and as `world`.
class Village(World):
    farmers: list[Farmer] = []  # defaults are copied per instance
    weather: str = "clear"  # try: --set weather=rain

    def setup(self, agents: int) -> None:
        self.farmers = [Farmer(name=f"farmer{i}") for i in range(agents)]

    # Measured after each tick. Other hooks: step, turn, done and scene.
    def metrics(self) -> dict[str, float]:
        """richest: The most coins that one farmer has."""
        return {"richest": max(f.coins for f in self.farmers)}
'''


@app.command()
def new(file: Annotated[Path, typer.Argument(metavar="FILE.py", help="Where to write it.")]) -> int:
    """Write a small world to start from."""
    from townsim.cli.display.text import printable

    if file.suffix != ".py":
        raise UsageError(f"a world is a Python file, so end its name in .py, unlike {file}.")
    try:
        if not file.parent.exists():
            file.parent.mkdir(parents=True)
        with file.open("x", encoding="utf-8") as out:
            out.write(STARTER)
    except FileExistsError:
        raise UsageError(f"{file} already exists, and is unchanged. Choose another name.") from None
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}.") from None
    name = os.path.join(".", file) if str(file).startswith("-") else str(file)
    steps = (
        f"Wrote {file}. Next:",
        "  Run it with rule-based farmers:",
        f"    {program()} run {shlex.quote(name)}",
        "  See what a model would be asked:",
        f"    {program()} run {shlex.quote(name)} --show-prompt farmer0",
        "  Run it with a model:",
        f"    {with_model(name)}",
    )
    print(printable("\n".join(steps)))
    return 0
