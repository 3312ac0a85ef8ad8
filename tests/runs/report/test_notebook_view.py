"""What a `Run` shows in a notebook. All the characters are rule-based."""

import pytest
from playwright.sync_api import expect

from townsim import Character, Run, Runtime, Simulation, World, action
from townsim.runs.report import notebook

MARKUP = '"></iframe><img src=x onerror="document.title=1"> $x$ &amp;'


class Talker(Character):
    said: str = ""

    @action
    def say(self, words: str) -> None:
        self.said = words

    def routine(self) -> str:
        return f"me.say({MARKUP!r})"


class Forum(World):
    talkers: list[Talker] = []

    def setup(self, agents: int) -> None:
        self.talkers = [Talker(name=f"<b>{number}") for number in range(agents)]

    def metrics(self) -> dict[str, float]:
        return {MARKUP: self.tick, "unknown": None, "endless": float("inf")}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("shown") / "forum.db"
    with Simulation(Forum, agents=2, backend="inline", out=out) as simulation:
        simulation.run(3)
    return Run(out)


def test_the_report_works_in_its_frame_and_all_text_stays_text(run, visit, tmp_path):
    file = tmp_path / "notebook.html"
    file.write_text(f"<meta charset=utf-8><title>mine</title><body data-ready>{run._repr_html_()}")
    page = visit(file)
    frame = page.frames[1]
    frame.wait_for_selector("body[data-ready]", timeout=60_000)
    expect(page.locator(".metric").first).to_contain_text(f"{MARKUP} 3")
    expect(page.locator("p").first).to_contain_text("Forum · tick 3 · 2 agents · 6 cells, 0 failed")
    expect(page.locator("p").first).to_contain_text("rule-based")
    frame.locator("input[type=range]").first.fill("1")
    expect(frame.locator("body")).to_contain_text(f"me.say({MARKUP!r})")
    assert frame.evaluate("origin") == "null"
    assert (page.title(), page.locator("img").count(), page.complaints) == ("mine", 0, [])


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_FILE_BYTES"])
def test_a_large_run_shows_its_summary_and_builds_no_report(run, monkeypatch, limit):
    monkeypatch.setattr(notebook, limit, 5)
    monkeypatch.delattr(notebook, "write_report")
    shown = run._repr_html_()
    assert "tick 3" in shown and "<polyline" in shown and "too large" in shown
    assert len(shown) < 5_000


def test_an_empty_or_lost_file_says_so(tmp_path):
    Runtime("inline", path=tmp_path / "empty.db").close()
    Simulation(Forum, agents=2, backend="inline", out=tmp_path / "new.db").close()
    for name in ("empty.db", "new.db"):
        run = Run(tmp_path / name)
        assert "Nothing has run yet" in run._repr_html_()
    run.path.write_bytes(b"not a run" * 100)
    assert "cannot be shown" in run._repr_html_()
    run.path.unlink()
    assert "cannot be shown" in run._repr_html_()
