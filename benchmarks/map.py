"""Measures the CPU time of a frame of the report's map, with 1,000 made-up agents in the town.

python benchmarks/map.py [OTHER_CHECKOUT]

It needs the test extra, and chromium on PATH. Another checkout's map is measured in turn with this.
"""

import random
import shutil
import statistics
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

from townsim.worlds.town.streets import KINDS, PLACES, RIVER, STREETS

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
AGENTS, TICKS, FRAMES, ROUNDS = 1000, 4, 24, 3
HERE = Path(__file__).parents[1]
OPEN = """async (run) => {
  window.clock = 0;
  performance.now = () => window.clock;
  const listeners = [], ignore = () => {};
  window.view = { run, tick: 0, agent: run.agents[0], onAgent: ignore, onGrow: ignore,
    onActivity: ignore, onTick: (listener) => listener(listeners.push(listener)) };
  window.frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  window.go = (tick) => { view.tick = tick; listeners.forEach((listener) => listener()); };
  document.body.append(mapCard(view));
  await frame();
}"""
# The page's clock moves by a sixtieth of a second in each frame, however long that takes.
PLAY = f"""async () => {{
  for (let i = 0; i < {TICKS}; i++) {{
    go(view.tick + 1);
    for (let n = 0; n < {FRAMES}; n++) {{ clock += 1000 / 60; await frame(); }}
    clock += 100;
  }}
}}"""


def made_up_run():
    """In each tick a third of the agents move, 40 speak, and it rains in every other."""
    rng, names, ticks = random.Random(0), [f"agent{i}" for i in range(AGENTS)], TICKS * ROUNDS

    def tracks(values):
        def track():
            moves = [tick for tick in range(ticks + 1) if not tick or rng.random() < 1 / 3]
            return [part for tick in moves for part in (tick, rng.choice(values))]

        return [track() for _ in names]

    def scene(tick):
        speech = [[name, "Fine weather, for the time of year."] for name in rng.sample(names, 40)]
        weather = "rain" if tick % 2 else "clear"
        return {"news": [], "speech": speech, "speakers": 40, "hour": 9 + tick, "weather": weather}

    layout = {"places": PLACES, "streets": STREETS, "kinds": KINDS, "river": RIVER}
    return {
        "agents": names,
        "lastTick": ticks,
        "gone": {},
        "traits": {"doing": tracks(["working", "eating", "talking", "resting"])},
        "map": {"layouts": [0, layout], "where": tracks(list(PLACES))},
        "story": [scene(tick) for tick in range(ticks + 1)],
    }


def opened(browser, checkout, run):
    static = checkout / "townsim/runs/report/static"

    def joined(suffix, names):
        files = (static / f"{name}.{suffix}" for name in names.split())
        return "\n".join(file.read_text() for file in files if file.exists())

    page = browser.new_page(viewport={"width": 1000, "height": 900}, offline=True)
    page.add_style_tag(content=joined("css", "page views map"))
    page.add_script_tag(content=joined("js", "base address drawings grounds map people sky town"))
    page.evaluate(OPEN, run)
    return page


def main():
    checkouts, run = [HERE, *map(Path, sys.argv[1:])], made_up_run()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        session = browser.new_browser_cdp_session()

        def cpu():
            processes = session.send("SystemInfo.getProcessInfo")["processInfo"]
            return sum(process["cpuTime"] for process in processes)

        pages = {checkout: opened(browser, checkout, run) for checkout in checkouts}
        costs = {checkout: [] for checkout in checkouts}
        for _ in range(ROUNDS):
            for checkout, page in pages.items():
                began = cpu()
                page.evaluate(PLAY)
                page.evaluate("() => { clock += 10_000; return frame(); }")
                costs[checkout].append(1000 * (cpu() - began) / (TICKS * FRAMES))
    for checkout, each in costs.items():
        rounds = ", ".join(f"{cost:.1f}" for cost in each)
        print(f"{checkout}: {statistics.median(each):.1f} ms of CPU a frame ({rounds})")


if __name__ == "__main__":
    main()
