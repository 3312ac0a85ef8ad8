"""Warnings for the world's author, which travel from the kernel to the host's log."""

from townsim import Entity, action
from townsim.state.permissions.rights import current


class Alarm(Entity):
    @action
    def ring(self, text: str):
        current.get().warn(text)


def test_each_warning_is_logged_once_and_never_shown_to_the_agent(rt, caplog):
    rt.inject("alarm", Alarm())
    ada = rt.session("ada")
    results = [ada.execute("alarm.ring('100% odd'); 1 / 0"), ada.execute("alarm.ring('100% odd')")]
    ada.execute("alarm.ring('another')")

    assert [r.message for r in caplog.records if r.name == "townsim.runtime"] == [
        "100% odd",
        "another",
    ]
    assert results[0].error and not any("odd" in result.output for result in results)
