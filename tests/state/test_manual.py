"""The examples of docs/worlds.md run, and print what the page says."""

import re
import subprocess
import sys
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "worlds.md").read_text()


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL))


def test_the_examples_print_what_the_page_shows(tmp_path):
    (tmp_path / "examples.py").write_text(blocks("python"))
    command = [sys.executable, "examples.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (run.stderr, run.stdout) == ("", blocks("text"))
