"""The meeting as a townsim world."""

from scenarios import GOAL, NEIGHBOURS, PREMISE

from townsim import Character, World, action, private, view


class Neighbour(Character):
    heard_up_to: int = private(default=0, hidden=True)

    @action
    def say(self, words: str) -> None:
        """Say something to the others."""
        self.world.said.append(f'{self.name}: "{words}"')
        self.heard_up_to = len(self.world.said)

    @view
    def instructions(self) -> str:
        return f"You are {self.name}. {PREMISE} {GOAL}"

    @view
    def observe(self) -> str:
        return "\n".join(self.world.said[self.heard_up_to :]) or "No one has spoken yet."


class Meeting(World):
    neighbours: list[Neighbour] = []
    said: list[str] = []

    def setup(self, agents: int) -> None:
        self.neighbours = [Neighbour(name=name) for name in NEIGHBOURS]

    def turn(self) -> list[Character]:
        return [self.neighbours[(self.tick - 1) % len(self.neighbours)]]
