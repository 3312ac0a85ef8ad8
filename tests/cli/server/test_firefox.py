"""The live page in an ordinary Firefox, driven by WebDriver BiDi. Its town is rule-based."""

import asyncio
import json
import re
import shutil
import subprocess
import time

import aiohttp
import pytest

from townsim import Run

STORM = 'town.weather = "storm_warning"'
# It looks up no name and uses no proxy, so it reaches no other host.
PREFERENCES = {"network.dns.disabled": True, "network.proxy.type": 0, "network.trr.mode": 5}
PREFERENCES |= {"network.connectivity-service.enabled": False, "fission.autostart": False}
PREFERENCES |= {"dom.ipc.processPrelaunch.enabled": False, "browser.newtab.preload": False}


@pytest.fixture
def firefox(tmp_path):
    """The address at which a headless Firefox takes commands."""
    path = shutil.which("firefox-esr")
    if path is None:
        pytest.skip("there is no firefox-esr on PATH")
    profile, log = tmp_path / "profile", tmp_path / "firefox.txt"
    profile.mkdir()
    lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    command = [path, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            while not (found := re.search(r"listening on (ws://\S+)\n", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield f"{found[1]}/session"
        finally:
            process.kill()


class Tab:
    """Firefox's tab. An element is found by a selector, and by a text that it holds."""

    def __init__(self, socket):
        self.socket, self.errors = socket, []

    async def send(self, method, **params):
        await self.socket.send_json({"id": 1, "method": method, "params": params})
        while (message := await self.socket.receive_json(timeout=240))["type"] == "event":
            if message["params"]["type"] == "javascript":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    async def open(self, url):
        await self.send("session.new", capabilities={})
        await self.send("session.subscribe", events=["log.entryAdded"])
        self.at = {"context": (await self.send("browsingContext.create", type="tab"))["context"]}
        size = {"width": 1400, "height": 1000}
        await self.send("browsingContext.setViewport", **self.at, viewport=size)
        await self.send("browsingContext.navigate", **self.at, url=url, wait="complete")

    async def find(self, selector, text=""):
        expression = f"""(() => {{
            const found = [...document.querySelectorAll({json.dumps(selector)})].find(
              (node) => node.checkVisibility() && node.textContent.includes({json.dumps(text)}));
            found?.scrollIntoView({{block: "center"}});
            return found;
        }})()"""
        deadline = time.monotonic() + 120
        while True:
            options = {"expression": expression, "target": self.at, "awaitPromise": False}
            if node := (await self.send("script.evaluate", **options))["result"].get("sharedId"):
                return {"sharedId": node}
            assert time.monotonic() < deadline, (selector, text, self.errors)
            await asyncio.sleep(0.2)

    async def act(self, kind, *actions):
        source = {"type": kind, "id": kind, "actions": actions}
        await self.send("input.performActions", **self.at, actions=[source])

    async def click(self, selector, text=""):
        origin = {"type": "element", "element": await self.find(selector, text)}
        presses = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        await self.act(
            "pointer", {"type": "pointerMove", "x": 0, "y": 0, "origin": origin}, *presses
        )

    async def type(self, text):
        await self.act(
            "key", *({"type": x, "value": c} for c in text for x in ("keyDown", "keyUp"))
        )


def test_send_the_storm_follow_a_why_to_it_fork_without_it_and_compare(firefox, serve):
    served = serve("serve", "town", "--agents", 4, "--ticks", 4, "--backend", "inline", "--pace", 0)

    async def use(tab):
        await tab.open(served.url)
        await tab.click("body[data-ready] #play")
        await tab.find("#now", "Tick 4 / 4")
        await tab.click("[aria-label=Cell]")
        await tab.type(STORM)
        await tab.click("#intervene button", "Run")
        await tab.find("#console", "no one yet")
        await tab.click("#step")
        await tab.click("#console summary", "reached 4 of 4 agents")
        changes = Run(served.file).changes(5)
        moved = next(c for c in changes if c["field"] == "doing" and c["author"] != "world")
        await tab.click("#console .link", moved["author"])
        await tab.click(f"#turn[data-agent={moved['author']}] .change", moved["path"])
        await tab.find("#turn .why .why pre", STORM)
        await tab.click("#turn .why .why .offer")
        await tab.click("dialog .strong")
        await tab.find("[data-side=parent] .side", "storm warning")
        await tab.find("[data-side=fork] .side", "tick 5")
        await tab.find("#fork tr", "town.weather'storm_warning''clear'")
        await tab.find("#intervene + .holder")  # the charts are drawn once they are in sight
        await tab.find("#metrics .js-plotly-plot svg")
        assert tab.errors == []

    async def main():
        async with aiohttp.ClientSession() as session, session.ws_connect(firefox) as socket:
            await use(Tab(socket))

    asyncio.run(main())
