"""The examples in the README and the docs print what they say, and the links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(`{3,})python\n(.*?)^\1$", re.DOTALL | re.MULTILINE)
CLAIM = re.compile(r"^ *print\(.*\)  # (?!on Linux)(.*)$", re.MULTILINE)


def examples(page):
    return "\n".join(code for _, code in BLOCK.findall(page.read_text()))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if CLAIM.search(examples(p))], ids=lambda p: p.name
)
def test_a_page_s_examples_print_what_their_comments_say(page, tmp_path):
    (tmp_path / "examples.py").write_text(examples(page))
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    run = subprocess.run([sys.executable, "examples.py"], env=env, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    for claim in CLAIM.findall(examples(page)):
        assert claim in run.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.DOTALL)
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / target if target else page).read_text()
        titles = re.findall(r"^#+ (.*)$", text.lower(), re.MULTILINE)
        assert not heading or heading in [
            re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles
        ]
