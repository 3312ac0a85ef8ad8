"""The code in the README and the docs runs and prints what it says, and the links lead somewhere.

A page's `python` blocks run as one program. `py` blocks are cells or need a cluster, and must
compile. The `townsim` commands in `sh` blocks must be ones that the command line accepts.
The tutorial is followed step by step: its files are saved, and its commands are run.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from fake_server import FakeServer, completion

import townsim
from townsim.cli.main import app
from townsim.kernel.cells.compile import compile_cell

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
CLAIM = re.compile(r"^ *print\(.*\)  # (?!on Linux)(.*)$", re.MULTILINE)
TAKEN_FOR_GRANTED = {
    "models.md": "import os; os.environ['OPENAI_API_KEY'] = 'never sent'",
    "skills.md": """
import sys
from townsim import Agent, MCPServer, Runtime, ScriptedModel, Simulation
from townsim.worlds.town import Town
model, rt = ScriptedModel(lambda request: "me.sleep()"), Runtime("inline")
def postage(): ...
def cheapest(): ...
def my_function(): ...
class Parcel: ...
""",
}


def blocks(page, language):
    pattern = rf"^(`{{3,}}){language}\n(.*?)^\1$"
    return [code for _, code in re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)]


def without_keys():
    return {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language) and page != TUTORIAL]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_a_page_s_examples_run_and_print_what_it_says(page, tmp_path):
    shutil.copytree(ROOT / "demos" / "assets", tmp_path, dirs_exist_ok=True)
    (tmp_path / "people.csv").write_text("".join(blocks(page, "csv")))
    examples = "\n".join([TAKEN_FOR_GRANTED.get(page.name, ""), *blocks(page, "python")])
    (tmp_path / "examples.py").write_text(examples)
    env = without_keys()
    run = subprocess.run([sys.executable, "examples.py"], env=env, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    for claim in CLAIM.findall(examples):
        assert claim in run.stdout
    if page.name in ("worlds.md", "sight.md", "prompts.md"):
        assert run.stdout == "".join(blocks(page, "text"))


def follow_tutorial(folder, server_url):
    """Save each file and run each command, in the page's order. Returns each command's output."""
    [typed] = blocks(TUTORIAL, "py")
    printed = {}
    steps = re.findall(r"^(`{3,})(python|sh)\n(.*?)^\1$", TUTORIAL.read_text(), re.S | re.M)
    for _, language, block in steps:
        if language == "python":
            (folder / block.splitlines()[0].removeprefix("# ")).write_text(block)
            continue
        for line in block.splitlines():
            program, *words = shlex.split(re.sub(r"http://\S+", server_url, line))
            run = subprocess.run(
                [Path(sys.executable).with_name(program), *words],
                cwd=folder,
                env=without_keys(),
                input=typed,
                capture_output=True,
                text=True,
            )
            assert run.returncode == 0, (line, run.stderr)
            printed[line] = run.stdout
    return printed


def test_the_tutorial_can_be_followed_and_shows_what_it_says(tmp_path):
    with FakeServer(lambda body: completion("```python\nme.sell_eggs()\n```")) as server:
        printed = follow_tutorial(tmp_path, server.url)

    def output_of(part):
        [output] = [output for line, output in printed.items() if part in line]
        return output

    assert blocks(TUTORIAL, "text")[0] in output_of("first.db")
    assert re.search("Refused.*no_debt.*10 ?→ ?13", output_of("--play"), re.DOTALL)
    assert "sell_eggs()" in output_of("--show-prompt")
    assert len(server.requests) == 32
    assert "coins=104" in output_of("--model")
    for script in ("season.py", "what_if.py"):
        assert output_of(script).splitlines() == CLAIM.findall((tmp_path / script).read_text())
    assert "by orchestrator" in output_of("why")
    assert (tmp_path / "storm.html").stat().st_size > 0
    assert (tmp_path / "coins.png").read_bytes().startswith(b"\x89PNG")


@pages_with("py")
def test_a_page_s_cells_compile(page):
    assert all(compile_cell(cell).names for cell in blocks(page, "py"))


def test_every_command_that_is_shown_is_accepted():
    commands = typer.main.get_command(app).commands
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    lines = [shlex.split(line, comments=True) for line in re.findall(r"^townsim .*", text, re.M)]
    for _, name, *words in lines:
        commands[name].make_context(name, words)
    assert {words[1] for words in lines} == set(commands)


def test_every_public_name_and_every_page_is_listed():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs" / "api.md").read_text())
    assert set(townsim.__all__) - set(listed) == set()
    assert [page.name for page in PAGES[1:] if page.name not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.DOTALL)
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)$", path.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_every_source_path_that_is_named_exists():
    folders = "townsim|agents|orchestrator|worlds|tests|benchmarks|demos|docs"
    pattern = rf"(?<![\w/.-])(?:{folders})/[\w/.-]*(?<!\.)"
    named = {(page.name, path) for page in PAGES for path in re.findall(pattern, page.read_text())}
    assert ("architecture.md", "agents/loop.py") in named
    assert [(page, path) for page, path in sorted(named) if not (ROOT / path).exists()] == []


def test_every_demo_is_listed():
    listed = re.findall(r"^\| `(.*?)`", (ROOT / "docs" / "demos.md").read_text(), re.MULTILINE)
    assert {*listed, "common.py"} == {path.name for path in (ROOT / "demos").glob("*.*")}
