"""A client or an owner goes away, or a name cannot be used."""

import os
import signal
import stat
import threading

import pytest
from other_process import Program, eventually
from sample_worlds import Village

from townsim import Runtime, RuntimeLost, UsageError


def test_a_client_that_dies_in_mid_call_holds_nobody_up(owner, other, doomed):
    owner.inject("marks", [])
    doomed("""
        def hang():
            rt.execute("marks.append('hanging')")
            time.sleep(600)
        rt.bridge("hang", hang)
    """)
    doomed.begin("rt.session('lost').execute('marks.append(1); hang(); marks.append(2)')")
    other.begin("rt.execute('hang()').error")
    assert eventually(lambda: owner.retrieve("marks").count("hanging") == 2)
    doomed.kill()

    assert "may or may not have taken effect" in other.result()
    assert eventually(lambda: not owner._client.engine.waiting)  # or no checkpoint could be made
    assert "the process that bridged it has gone" in owner.execute("hang()").error
    assert "did not reach its end" in owner.session("lost").execute("1").output
    assert [mark for mark in owner.retrieve("marks") if mark != "hanging"] == [1]


def test_ctrl_c_in_a_client_leaves_no_cell_waiting(owner, client):
    entered, release = threading.Event(), threading.Event()
    owner.bridge("slow", lambda: entered.set() or release.wait(60))
    client("import signal; signal.signal(signal.SIGINT, signal.default_int_handler)")
    client.begin("rt.execute('slow()')")
    assert entered.wait(60)
    client.process.send_signal(signal.SIGINT)
    assert client.error().startswith("KeyboardInterrupt")
    release.set()
    assert not owner._client.engine.waiting
    assert client("rt.execute('1').ok")


def test_closing_a_client_only_detaches_it(owner):
    with Runtime.attach("town") as rt:
        assert rt.retrieve("village", Village).farmers[0].name == "ada"
    with pytest.raises(RuntimeLost, match="this runtime is closed"):
        rt.execute("1")
    assert owner.execute("1").ok


def test_a_dead_owner_is_reported_and_leaves_its_name_free(home):
    with Program(home) as program:
        program("""
            rt = Runtime("process", name="frail")
            rt.bridge("die", lambda: os.kill(os.getpid(), 9))
        """)
        with Runtime.attach("frail") as rt:
            # A forked child has the owner's sockets, and lives on.
            child = program("os.fork() or (time.sleep(120), os._exit(0))")
            try:
                with pytest.raises(RuntimeLost, match="owner may have died.*may or may not"):
                    rt.execute("die()")
                with pytest.raises(UsageError, match="no runtime named 'frail'"):
                    Runtime.attach("frail")
                Runtime("process", name="frail").close()
            finally:
                os.kill(child, signal.SIGKILL)
        program.kill()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Runtime.attach("twon"), "no runtime named 'twon' is open .* These are: .*town"),
        (lambda: Runtime("process", name="town", path="new.db"), "'town' is already open"),
        (lambda: Runtime("inline", name="here"), "an inline runtime cannot have a name"),
        (lambda: Runtime("process", name="../up"), "cannot be a runtime's name"),
        (lambda: Runtime.attach(7), "cannot be a runtime's name"),
        (lambda: Runtime.attach("town", address="nowhere"), "not a Ray address"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(owner, tmp_path, mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake()
    assert list(tmp_path.iterdir()) == []
    Runtime.attach("town").close()


def test_another_python_is_turned_away(owner, client):
    client("from townsim import protocol; real, protocol.PYTHON = protocol.PYTHON, '3.99'")
    refusal = client.error("Runtime.attach('town')")
    client("protocol.PYTHON = real")
    assert "this process on Python 3.99" in refusal


def test_a_name_is_free_again_if_its_runtime_could_not_open(tmp_path, names):
    with pytest.raises(UsageError, match="is a folder"):
        Runtime("process", name="stillborn", path=tmp_path)
    assert list(names.glob("stillborn*")) == []


def test_names_are_kept_only_in_a_folder_that_no_other_user_can_enter(names, monkeypatch):
    monkeypatch.setenv("TOWNSIM_NAMES", str(folder := names / "new"))
    with pytest.raises(UsageError, match="no runtime named"):
        Runtime.attach("town")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o755)
    for attempt in (lambda: Runtime.attach("town"), lambda: Runtime("process", name="town")):
        with pytest.raises(UsageError, match="not a private folder"):
            attempt()
