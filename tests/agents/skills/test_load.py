"""Finding skills, and reading SKILL.md as people write it."""

import os
import re

import pytest
from skill_folders import make_skill, prompt_of, skilled

from townsim import Runtime, UsageError

GOOD = "---\nname: stock\ndescription: Counts the café's stock\n---\n# Steps\n\n---\nCount.\n"
ABOUT = "Counts the café's stock"


@pytest.fixture
def rt():
    with Runtime("inline") as runtime:
        yield runtime


def listed(agent):
    return dict(re.findall(r"(?m)^    # '(.*?)': (.*)$", prompt_of(agent)))


@pytest.mark.parametrize(
    "data",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.replace("\n", "\r\n").encode(),
        GOOD.encode("utf-16"),
        GOOD.encode("cp1252"),
        f"\n{GOOD}".replace("stock\n---", "stock  \n---  ").encode(),
        GOOD.replace("name:", "license: MIT\nmetadata: {a: 1}\nhint: [a] [b]\nName:").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(rt, tmp_path, caplog, data):
    agent = skilled(rt, "ada", make_skill(tmp_path, "stock", files={"SKILL.md": data}))
    assert listed(agent) == {"stock": ABOUT}
    agent.session.execute("text = activate_skill('stock')")
    assert agent.session.retrieve("text") == "# Steps\n\n---\nCount."
    assert not caplog.text


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Use when: stock is low", "Use when: stock is low"),
        ("Before --- after", "Before --- after"),
        ("|\n  Before\n  ---\n  after", "Before --- after"),
        ("Use when: stock\n  is low", "Use when: stock is low"),
        ('"Quoted: yes"', "Quoted: yes"),
        ('"Stock" is counted', '"Stock" is counted'),
        ("[beta] Counts", "[beta] Counts"),
        ("Counts aisle #4", "Counts aisle #4"),
        ("Counts # a comment", "Counts"),
        ("no", "no"),
    ],
)
def test_a_description_is_read_as_it_was_meant(rt, tmp_path, written, meant):
    folder = make_skill(tmp_path, "stock", files={"SKILL.md": GOOD.replace(ABOUT, written)})
    assert listed(skilled(rt, "ada", folder)) == {"stock": meant}


def test_a_skill_that_bends_the_standard_loads_with_a_warning(rt, tmp_path, caplog):
    make_skill(tmp_path, "other", files={"SKILL.md": GOOD.replace(ABOUT, "x" * 1100)})
    make_skill(tmp_path, "nameless", files={"SKILL.md": GOOD.replace("name: stock\n", "")})
    assert listed(skilled(rt, "ada", tmp_path)) == {"stock": "x" * 1100, "nameless": ABOUT}
    for warning in ("is not its folder's", "over 1,024 characters", "has no name"):
        assert warning in caplog.text


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("---\nname: bad\n---\nText", "no description"),
        ("---\nname: [bad\ndescription: {{{\n---\n", "not valid YAML"),
        ("---\n: ] [\n---\n", "no description"),
        ("---\ndescription:\n  - a\n---\n", "not text"),
        ("---\ndescription: " + "[" * 9000 + "\n---\n", "nested too deeply"),
        ("# Only a title", "two lines of ---"),
        ("\0\1\2\3", "not text"),
        (GOOD + "x" * 200_000, "over 200,000 characters"),
    ],
    ids=range(8),
)
def test_a_hopeless_skill_is_skipped_and_the_others_load(rt, tmp_path, caplog, text, why):
    make_skill(tmp_path, "bad", files={"SKILL.md": text})
    make_skill(tmp_path, "good")
    assert list(listed(skilled(rt, "ada", tmp_path))) == ["good"]
    assert re.search(f"bad/SKILL.md': skipped, .*{why}", caplog.text)


def test_skills_are_found_in_nested_folders_and_the_first_of_a_name_wins(rt, tmp_path, caplog):
    make_skill(tmp_path / "a/team/skills", "one", body="First")
    make_skill(tmp_path / "b", "one", body="Second")
    two = make_skill(tmp_path / "c", "two") / "SKILL.md"
    agent = skilled(rt, "ada", tmp_path / "a", str(tmp_path / "b"), two)
    assert list(listed(agent)) == ["one", "two"]
    assert "First" in agent.session.execute("activate_skill('one')").output
    assert "already a skill named 'one'" in caplog.text


def test_a_missing_folder_is_an_error(rt, tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        skilled(rt, "ada", tmp_path / "nowhere")


def test_only_the_skills_own_ordinary_files_travel(rt, tmp_path, caplog):
    files = {"a.txt": "a", ".env": "KEY=1", "huge.bin": bytes(10**7 + 1), "b.bin": b"\0\xff"}
    folder = make_skill(tmp_path, "stock", files=files)
    (tmp_path / "secret.txt").write_text("secret")
    (folder / "out.txt").symlink_to(tmp_path / "secret.txt")
    (folder / "up").symlink_to(tmp_path)
    (folder / "in.txt").symlink_to("a.txt")
    os.mkfifo(folder / "pipe")
    run = skilled(rt, "ada", folder).session.execute
    assert run("activate_skill('stock')").output.endswith("path): a.txt, b.bin, in.txt\n")
    both = "read_skill_file('stock', './in.txt'), read_skill_file('stock', 'b.bin')"
    assert run(both).output == "('a', b'\\x00\\xff')\n"
    assert "has no file" in run("read_skill_file('stock', '../secret.txt')").error
    for warning in ("leads out of the skill's folder", "larger than 10 MB", "not an ordinary file"):
        assert warning in caplog.text
