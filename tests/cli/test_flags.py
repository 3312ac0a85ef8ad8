"""The flags for grants, skills and the context window, and the notice of a step down."""

from urllib.parse import urlsplit

from fake_server import FakeServer

from townsim import Run


def test_cells_reach_only_what_the_flags_grant(cli):
    cli.village()
    (cli.folder / "almanac.py").write_text("SKY = 'rain'")
    (cli.folder / "note.txt").write_text(" and wind")
    note, log = cli.folder / "note.txt", cli.folder / "work" / "log.txt"
    code = (
        f"import almanac; village.weather = almanac.SKY + open({str(note)!r}).read()\n"
        f"with open({str(log)!r}, 'w') as file: file.write(village.weather)"
    )
    run = ["run", "village.py", "--backend", "process", "--ticks", 1, "--at", 1, code]
    run += ["--out", "run.db", "--overwrite"]
    package, places = ["--package", "almanac"], ["--workspace", "work", "--read", "note.txt"]
    assert "almanac" in cli.mistake(*run, *places)
    assert "note.txt" in cli.mistake(*run, *package, *places[:2])
    cli(*run, *package, *places)
    assert log.read_text() == "rain and wind"
    assert "--workspace, --read" in cli("replay", "run.db", status=1).stderr
    assert not cli("replay", "run.db", *places).stderr
    assert not cli("resume", "run.db", "--ticks", 1, *places).stderr
    assert not cli("fork", "run.db", "--tick", 0, "--out", "fork.db", *places).stderr


def test_writing_the_network_and_programs_each_need_their_flag(cli):
    (cli.folder / "log.txt").touch()
    with FakeServer([]) as server:
        port = urlsplit(server.url).port
        needs = {
            "--write=log.txt": f"open({str(cli.folder / 'log.txt')!r}, 'w').close()",
            "--network": f"import socket; socket.create_connection(('127.0.0.1', {port})).close()",
            "--processes": "import subprocess; subprocess.run(['true'], check=True)",
        }
        run = ["run", cli.village(), "--ticks", 1, "--at", 1, "\n".join(needs.values())]
        run += ["--package", "socket", "--package", "subprocess", "--backend", "process"]
        for lacking in needs:
            assert "intervention" in cli.mistake(*run, *(needs.keys() - {lacking}))
        suggested = cli(*run, *needs).stdout.splitlines()[-1]
    assert suggested.endswith("--write log.txt --network --processes")


def test_each_folder_of_skills_is_offered(cli):
    for name in ("baking", "fishing"):
        (cli.folder / name).mkdir()
        text = f"---\nname: {name}\ndescription: All about {name}.\n---\nRise early."
        (cli.folder / name / "SKILL.md").write_text(text)
    run = ["run", "town", "--agents", 2, "--skills", "baking", "--skills", "fishing"]
    prompt = cli(*run, "--show-prompt", "Ada").stdout
    introduction = cli(*run, "--play", "Ada", status=1).stdout
    for text in (prompt, introduction):
        assert "All about baking" in text
        assert "All about fishing" in text
    assert "does not exist" in cli.mistake(*run, "--skills", "missing")


def test_the_context_window_is_checked(cli):
    assert "from 1000 up" in cli.mistake("run", "town", "--context", 10)


def test_a_step_down_to_choice_is_told_once(cli):
    cli.village()
    with FakeServer(lambda body: "```python\nnonsense\n```") as server:
        run = ["run", "village.py", "--agents", 2, "--ticks", 3, "--pace", 0]
        run += ["--model", "farmer1=m", "--base-url", server.url]
        lines, view = cli(*run), cli.terminal(*run, size=(160, 50)).finish().frames[-1]
    assert "1 agent took some turns from a menu" in lines.stdout
    for text in (lines.stderr, view):
        assert text.count("farmer1 kept failing at code, and stepped down to choice") == 1


def test_the_analysis_flag_is_kept_by_the_run(cli):
    cli.village("""
        Farmer.routine = lambda self: "import os; print(os.path.basename(os.getcwd()))"
        """)
    ran = cli(
        "run", "village.py", "--ticks", 1, "--out", "run.db", "--analysis", "--workspace", "w"
    )
    assert "confinement, which is missing" in " ".join(ran.stderr.split())
    cli("resume", "run.db", "--ticks", 2, "--workspace", "w", "--backend", "process")
    assert {(cell["tick"] > 1, cell["output"]) for cell in Run(cli.folder / "run.db").cells()} == {
        (False, "w\n"),
        (True, "w\n"),
    }
