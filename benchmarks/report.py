"""Times the first view of a large rule-based town, beside making and opening its whole report.

python benchmarks/report.py [RUN.db] [--only first-view report influence] [--pictures FOLDER]

It needs the test extra, and chromium on PATH. With no file, it plays 1,000 residents for 48 ticks.
A view's CPU time is that of the `townsim` command from its start, and of all Chromium's processes.
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from townsim import Run, Simulation
from townsim.worlds.town import Town

TOWNSIM = Path(sys.executable).with_name("townsim")
PARTS = ["first-view", "report", "influence"]
DRAWN = ["body[data-ready]", "#turn[data-tick]", "#actions [data-tick]"]
"""The map, the agent's panel and the tick's actions. A live page's charts wait to be in sight."""
CHARTS = """async () => {
  document.querySelector("#intervene + .holder").scrollIntoView({ block: "nearest" });
  while (!document.querySelector(":not(.drawing) > #metrics")) await sleep(100);
}"""
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
# Each gives the milliseconds until the frame that shows the result has been painted.
PAINTED = "await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));"
MOVE = f"""async (tick) => {{
  const began = performance.now(), slider = document.getElementById("slider");
  slider.value = tick;
  slider.dispatchEvent(new Event("input"));
  {PAINTED}
  const map = performance.now() - began;
  while (document.getElementById("turn").dataset.tick != tick) {{ {PAINTED} }}
  return [map, performance.now() - began];
}}"""
FILTER = f"""async (choice) => {{
  const began = performance.now(), fields = document.querySelector("[aria-label=Fields]");
  fields.value = choice;
  fields.dispatchEvent(new Event("change"));
  await Promise.all(drawing);
  {PAINTED}
  return performance.now() - began;
}}"""


def timed(name, work):
    cpu = time.process_time()
    result = work()
    print(f"{name}: {time.process_time() - cpu:.1f} s of CPU")
    return result


@contextmanager
def tab():
    """An empty tab, and a function for the CPU time that the browser has taken since."""
    with sync_playwright() as playwright:
        path = shutil.which("chromium-headless-shell") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        page = browser.new_page(viewport={"width": 1440, "height": 1000})
        page.set_default_timeout(600_000)
        session = browser.new_browser_cdp_session()

        def cpu():
            processes = session.send("SystemInfo.getProcessInfo")["processInfo"]
            return sum(process["cpuTime"] for process in processes)

        began = cpu()
        yield page, lambda: cpu() - began


def draw(page, url):
    page.goto(url)
    for selector in DRAWN:
        found = page.wait_for_selector(f"{selector}, #page > .bad", state="attached")
        if found.get_attribute("class") == "bad":
            sys.exit(found.text_content())
    page.evaluate(f"async () => {{ {PAINTED} }}")


def first_view(path, pictures):
    command = [TOWNSIM, "serve", path, "--port", "0", "--json"]
    with tab() as (page, drawing), subprocess.Popen(command, stdout=subprocess.PIPE) as server:

        def serving():
            return sum(psutil.Process(server.pid).cpu_times()[:4])

        try:
            draw(page, json.loads(server.stdout.readline())["url"])
            served, drawn = serving(), drawing()
            print(f"serve, to the first view: {served:.1f} s of CPU, and {drawn:.1f} s to draw it")
            if pictures:
                page.screenshot(path=pictures / "first-view.png")
            for name, *step in ("the charts below", CHARTS), ("tick 1", MOVE, 1):
                before = serving() + drawing()
                page.evaluate(*step)
                print(f"  from there to {name}: {serving() + drawing() - before:.1f} s")
        finally:
            server.terminate()
    return served + drawn


def report(path, file, pictures):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([TOWNSIM, "report", path, "--out", file], check=True, capture_output=True)
    made = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    with tab() as (page, drawing):
        draw(page, file.as_uri())
        drawn = drawing()
        print(f"report: {made:.1f} s of CPU, and {drawn:.1f} s to draw it")
        sizes = [each.stat().st_size / 1e6 for each in (path, file)]
        print(f"  run file {sizes[0]:.0f} MB, page {sizes[1]:.0f} MB")
        if pictures:
            page.screenshot(path=pictures / "report.png")
        last = min(Run.open(path).ticks()[-1]["tick"], 48)
        moves = [page.evaluate(MOVE, tick) for tick in range(2, last + 1, 2)]
        for name, times in zip(
            ("the map", "the agent's panel"), zip(*moves, strict=True), strict=True
        ):
            usual, longest = statistics.median(times), max(times)
            print(f"  a tick, to {name}: median {usual:.0f} ms, longest {longest:.0f} ms")
        if page.locator("[aria-label=Fields]").count():
            filters = [page.evaluate(FILTER, choice) for choice in ("talk", "environment", "all")]
            print(f"  a filter of the graph: median {statistics.median(filters):.0f} ms")
    return made


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--pictures", type=Path, help="a folder for a screenshot of each view")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = given.run or Path(folder, "town.db")
        if not given.run:
            with Simulation(Town, agents=1000, backend="process", out=path) as sim:
                sim.at(30, 'town.weather = "storm_warning"')
                sim.run(48)
        view = "first-view" in given.only and first_view(path, given.pictures)
        made = "report" in given.only and report(path, Path(folder, "page.html"), given.pictures)
        if view and made:
            print(f"The first view takes {view:.1f} s, {view / made:.2f} of making the report.")
        if "influence" in given.only:
            graph = timed("influence()", Run.open(path).influence)
            timed(f"communities() of {graph.number_of_edges():,} edges", graph.communities)


if __name__ == "__main__":
    main()
