from playwright.sync_api import expect

from townsim import (
    Agent,
    Character,
    Pipeline,
    Run,
    Runtime,
    ScriptedModel,
    Simulation,
    Stage,
    World,
)

TITLE = '"><b>Eggs</b>'


class Analyst(Character):
    def routine(self) -> str:
        return f"import matplotlib.pyplot as plt; plt.title({TITLE!r}); plt.show()"


class Office(World):
    analyst: Analyst | None = None

    def setup(self, agents):
        self.analyst = Analyst(name="ada")


def test_the_page_shows_a_rule_based_agents_figure(visit):
    with Simulation(Office, agents=1, backend="inline", packages=["matplotlib"]) as sim:
        sim.run(1)
    page = visit(Run(sim.path).report(), "#tick=1&agent=ada")
    figure = page.locator("[data-part=wrote] img")
    expect(figure).to_have_attribute("alt", TITLE)
    expect(figure).not_to_have_js_property("naturalWidth", 0)
    assert page.complaints == []


def test_a_pipelines_file_and_page_have_the_figure_of_a_stages_last_cell(visit):
    code = "```python\nimport PIL.Image\nPIL.Image.new('L', (3, 2)).show()\nn = 1\nfinish()\n```"
    with Runtime("inline", packages=["PIL"]) as rt:
        ada = Agent("ada", model=ScriptedModel([code]), runtime=rt)
        Pipeline([Stage(ada, "Draw.", outputs={"n": int})], out="stages.db").run()
    [row] = Run("stages.db").figures()
    assert (row["author"], row["image"].description) == ("ada", "3x2 image")
    page = visit(Run("stages.db").report(), "#agent=ada")
    for place in ("[data-part=calls]", "#stages .gallery"):
        expect(page.locator(f"{place} img")).to_have_js_property("naturalWidth", 3)
