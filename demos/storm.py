"""The weather changes and a new object appears. Nobody is sent a message, and the town reacts."""

from common import chosen_model

from townsim import Entity, Refused, ScriptedModel, Simulation, TickReport, action, caller
from townsim.worlds.town import Resident, Town

RESIDENTS = 6


class SoupKitchen(Entity):
    """Brings free hot soup to anyone, wherever they are."""

    bowls: int = 4
    served: list[str] = []

    @action(when=lambda self: self.bowls > 0)
    def take_soup(self) -> None:
        """Have a free bowl of soup. It takes no time, and there is one bowl each."""
        resident = caller(Resident)
        if resident.name in self.served:
            raise Refused("you have had your bowl.")
        self.bowls -= 1
        self.served.append(resident.name)
        resident.hunger = 0


def scripted(request) -> str:
    """Stands in for a model. Like one, it knows only what its prompt shows."""
    told, news = "".join(each.content for each in request.messages), request.messages[-1].content
    lines = ["me.shelter()" if "me.shelter()" in news else "me.work()"]
    if "kitchen: SoupKitchen" in told:
        lines.append("if kitchen.bowls: kitchen.take_soup()")
    return "```python\n{}\n```".format("\n".join(lines))


def show(report: TickReport) -> None:
    print(f"Tick {report.tick}: {report.metrics['sheltered']:.0%} sheltered")
    # Quoted, since a model's code and errors may hold anything.
    for cell in report.cells:
        print(f"  {cell.author}: {cell.code!r}" + ("" if cell.ok else f" failed: {cell.error!r}"))
    for name, problem in report.problems:
        print(f"  {name} did nothing: {problem!r}")


def main() -> None:
    with (
        chosen_model(__doc__, "scripted") as model,
        Simulation(Town, agents=RESIDENTS, model=model or ScriptedModel(scripted), seed=1) as sim,
    ):
        sim.run(1, on_tick=show)

        print('\n>>> sim.world.weather = "storm_warning"')
        sim.world.weather = "storm_warning"
        sim.run(1, on_tick=show)

        print('\n>>> sim.runtime.inject("kitchen", SoupKitchen())')
        kitchen = sim.runtime.inject("kitchen", SoupKitchen(), "A soup kitchen, just opened")
        sim.run(1, on_tick=show)

        print(f"\nThe kitchen served {len(kitchen.served)}: {', '.join(kitchen.served)}")
        print(f"The run is recorded in {sim.path}")


if __name__ == "__main__":
    main()
