"""The calendar's API of meetings and rooms, and its six families of tasks."""

from random import Random

from townsim import action
from townsim.worlds.suite.api import Api, Record, Row, Service, require, require_known, rows
from townsim.worlds.suite.turn_spec import (
    Calls,
    Family,
    Job,
    ServiceSpec,
    TurnSpec,
    call,
    need,
    service_turn,
    some,
)

TOPICS = ("budget", "hiring", "launch", "safety", "roadmap", "audit", "training")
TEAMS = ("sales", "design", "finance", "support")
ROOMS = {"Nook": 3, "Study": 4, "Loft": 6, "Garden": 8, "Library": 12, "Hall": 20}
DAYS, HOURS = range(1, 61), range(9, 17)
_NAMES = "Ada Bo Cy Dee Eli Fay Gus Hal Ida Jo Kit Lou Max Ned Ola Pia Quin Rex Sam Tia Uma Val"


class Person(Record):
    team: str


class Meeting(Record):
    topic: str
    day: int
    hour: int
    room: str
    people: list[str]
    cancelled: bool = False


class Calendar(Api):
    @action
    def find_meetings(self, topic: str = "", person: str = "", room: str = "") -> list[Row]:
        """The meetings that match and are not cancelled, each with id, day, hour and people."""
        require_known(topic, TOPICS, "topics")
        require_known(room, ROOMS, "rooms")
        found = self._find(Meeting, topic=topic, room=room)
        held = [m for m in found if not m.cancelled and (not person or person in m.people)]
        return rows(held, "day", "hour", "people")

    @action
    def team(self, name: str) -> list[str]:
        """The people in a team."""
        require(name in TEAMS, f"the teams are {', '.join(TEAMS)}")
        return [person.name for person in self._find(Person, team=name)]

    @action
    def free_rooms(self, day: int, hour: int) -> dict[str, int]:
        """The rooms that are free then, each with its number of seats."""
        require(day in DAYS and hour in HOURS, "days run from 1 to 60, and hours from 9 to 16")
        taken = {m.room for m in self._find(Meeting, day=day, hour=hour) if not m.cancelled}
        return {room: seats for room, seats in ROOMS.items() if room not in taken}

    @action
    def set_room(self, meeting: str, room: str) -> None:
        """Hold a meeting in another room, which must be free and have a seat for everyone."""
        found = self._held(meeting)
        require(room in ROOMS, f"the rooms are {', '.join(ROOMS)}")
        require(room in self.free_rooms(found.day, found.hour), f"the {room} is taken then")
        require(len(found.people) <= ROOMS[room], f"the {room} has only {ROOMS[room]} seats")
        found.room = room

    @action
    def move(self, meeting: str, day: int, hour: int) -> None:
        """Hold a meeting at another time, in the same room."""
        found = self._held(meeting)
        require(found.room in self.free_rooms(day, hour), f"the {found.room} is taken then")
        found.day, found.hour = day, hour

    @action
    def invite(self, meeting: str, person: str) -> None:
        """Add someone to a meeting."""
        found = self._held(meeting)
        require(self._get(Person, person).name not in found.people, f"{person} is in it already")
        found.people = sorted([*found.people, person])

    @action
    def uninvite(self, meeting: str, person: str) -> None:
        """Take someone out of a meeting."""
        found = self._held(meeting)
        require(person in found.people, f"{person} is not in {meeting}")
        found.people.remove(person)

    @action
    def cancel(self, meeting: str) -> None:
        """Call a meeting off. This tells nobody."""
        self._held(meeting).cancelled = True

    def _held(self, meeting: str) -> Meeting:
        found = self._get(Meeting, meeting)
        require(not found.cancelled, f"{meeting} is cancelled")
        return found


class Mail(Service):
    def send(self, person: str, meeting: str) -> None:
        """Send someone a notice about a meeting. A notice cannot be recalled."""
        self._do(person, meeting)

    def outbox(self) -> list[tuple[str, str]]:
        """The notices sent today, each as (person, meeting)."""
        return list(self.completed)


def draw(rng: Random, count: int) -> tuple[Calendar, str, list[Meeting], list[str]]:
    """A calendar, a topic, its `count` meetings, and three people: two who are in many of those,
    and one who is in none. That topic has a room to itself, and all meetings are in days 1 to 30.
    """
    topic, *other_topics = rng.sample(TOPICS, len(TOPICS))
    room = rng.choice(["Garden", "Library"])
    names = rng.sample(_NAMES.split(), len(_NAMES.split()))
    people = [Person(name=name, team=TEAMS[n % len(TEAMS)]) for n, name in enumerate(names)]
    times = [(day, hour) for day in DAYS[:30] for hour in HOURS]
    plans = []
    for time in rng.sample(times, count):
        regulars = [name for name in names[:2] if rng.random() < 0.6]
        plans.append((time, topic, room, regulars + rng.sample(names[3:], rng.randint(2, 4))))
    # The Hall stays free, so that every meeting has somewhere to go.
    places = [(time, other) for time in times for other in ROOMS if other not in (room, "Hall")]
    for time, other in rng.sample(places, 220):
        plans.append((time, rng.choice(other_topics), other, rng.sample(names, rng.randint(2, 3))))
    meetings = [
        Meeting(name=f"M{100 + n}", topic=about, day=day, hour=hour, room=at, people=sorted(who))
        for n, ((day, hour), about, at, who) in enumerate(sorted(plans))
    ]
    calendar = Calendar(records={record.name: record for record in (*people, *meetings)})
    return calendar, topic, [meeting for meeting in meetings if meeting.topic == topic], names[:3]


MAIL = ServiceSpec(Mail, "mail", "send", ("person", "meeting"), "outbox")
Drawn = tuple[Calendar, list[TurnSpec]]


def flood(rng: Random, count: int) -> Drawn:
    calendar, _, meetings, _ = draw(rng, count)
    closed = meetings[0].room
    taken = {(m.day, m.hour, m.room) for m in calendar.records.values() if isinstance(m, Meeting)}

    def fitting(m: Meeting) -> list[str]:
        free = [room for room in ROOMS if (m.day, m.hour, room) not in taken]
        return [room for room in free if ROOMS[room] >= len(m.people)]

    need(any(ROOMS[fitting(m)[0]] == len(m.people) for m in meetings))

    def calls() -> Calls[None]:
        [found] = yield [call("calendar_find_meetings", room=closed)]
        frees = yield [call("calendar_free_rooms", day=m["day"], hour=m["hour"]) for m in found]
        moves = []
        for m, free in zip(found, frees, strict=True):
            _, room = min((seats, r) for r, seats in free.items() if seats >= len(m["people"]))
            moves.append(call("calendar_set_room", meeting=m["id"], room=room))
        yield moves

    spec = TurnSpec(
        text=f"The {closed} has flooded. Keep each of its meetings at the same time, but put it in "
        "the smallest free room that has a seat for everyone.",
        changes={(m.name, "room"): fitting(m)[0] for m in meetings},
        code=f"""
for m in calendar.find_meetings(room={closed!r}):
    free = calendar.free_rooms(m['day'], m['hour'])
    fits = [room for room in free if free[room] >= len(m['people'])]
    calendar.set_room(m['id'], min(fits, key=free.get))""",
        calls=calls,
        mistake=(">= len", "> len"),
    )
    return calendar, [spec]


def handover(rng: Random, count: int) -> Drawn:
    calendar, topic, meetings, (old, new, _) = draw(rng, count)
    day = rng.randint(5, 12)
    later = some((m for m in meetings if old in m.people), lambda m: m.day >= day)
    some(later, lambda m: new in m.people)

    def calls() -> Calls[None]:
        [found] = yield [call("calendar_find_meetings", topic=topic, person=old)]
        chosen = [m for m in found if m["day"] >= day]
        yield [call("calendar_uninvite", meeting=m["id"], person=old) for m in chosen] + [
            call("calendar_invite", meeting=m["id"], person=new)
            for m in chosen
            if new not in m["people"]
        ]

    spec = TurnSpec(
        text=f"From day {day} on, {new} takes over from {old} on the topic '{topic}'. Each such "
        f"meeting that {old} is in should have {new}, and no longer {old}.",
        changes={(m.name, "people"): sorted({*m.people, new} - {old}) for m in later},
        code=f"""
for m in calendar.find_meetings({topic!r}, {old!r}):
    if m['day'] >= {day}:
        calendar.uninvite(m['id'], {old!r})
        if {new!r} not in m['people']:
            calendar.invite(m['id'], {new!r})""",
        calls=calls,
        mistake=(f">= {day}:", f">= {day} and {new!r} not in m['people']:"),
    )
    return calendar, [spec]


def guest(rng: Random, count: int) -> Drawn:
    calendar, topic, meetings, (_, _, who) = draw(rng, count)
    team, hour = rng.choice(TEAMS), rng.randint(11, 14)
    joined = some(meetings, lambda m: any(calendar.records[p].team == team for p in m.people))
    early = some(joined, lambda m: m.hour < hour)
    others = (m for m in calendar.records.values() if isinstance(m, Meeting))
    need(any(who in m.people and m.hour < hour for m in others))
    picked: list[Row] = []

    def first() -> Calls[None]:
        found, members = yield [
            call("calendar_find_meetings", topic=topic),
            call("calendar_team", name=team),
        ]
        picked[:] = [m for m in found if set(m["people"]) & set(members)]
        yield [call("calendar_invite", meeting=m["id"], person=who) for m in picked]

    def second() -> Calls[int]:
        yield [
            call("calendar_uninvite", meeting=m["id"], person=who)
            for m in picked
            if m["hour"] < hour
        ]
        return sum(m["hour"] >= hour for m in picked)

    return calendar, [
        TurnSpec(
            text=f"Add {who} to every meeting on the topic '{topic}' that has someone from the "
            f"{team} team in it.",
            changes={(m.name, "people"): sorted([*m.people, who]) for m in joined},
            code=f"""
team = set(calendar.team({team!r}))
picked = [m for m in calendar.find_meetings({topic!r}) if team & set(m['people'])]
for m in picked:
    calendar.invite(m['id'], {who!r})""",
            calls=first,
        ),
        TurnSpec(
            text=f"{who} cannot take on anything new that starts before {hour}:00, so undo those "
            "invitations. How many of the new ones are left?",
            changes={(m.name, "people"): list(m.people) for m in early},
            answer=len(joined) - len(early),
            recall=f"picked = calendar.find_meetings({topic!r}, {who!r})",
            code=f"""
for m in picked:
    if m['hour'] < {hour}:
        calendar.uninvite(m['id'], {who!r})
print(sum(m['hour'] >= {hour} for m in picked))""",
            calls=second,
            mistake=("in picked:", f"in calendar.find_meetings(person={who!r}):"),
        ),
    ]


def postpone(rng: Random, count: int) -> Drawn:
    calendar, topic, meetings, (who, _, _) = draw(rng, count)
    size = rng.choice([3, 4])
    moved = some(meetings, lambda m: len(m.people) > size)
    dropped = some(moved, lambda m: who in m.people)
    need(any(who in m.people for m in meetings if m not in moved))
    picked: list[Row] = []

    def first() -> Calls[None]:
        [found] = yield [call("calendar_find_meetings", topic=topic)]
        picked[:] = [m for m in found if len(m["people"]) > size]
        yield [
            call("calendar_move", meeting=m["id"], day=m["day"] + 30, hour=m["hour"])
            for m in picked
        ]

    def second() -> Calls[None]:
        yield [call("calendar_cancel", meeting=m["id"]) for m in picked if who in m["people"]]

    find = f"picked = [m for m in calendar.find_meetings({topic!r}) if len(m['people']) > {size}]"
    return calendar, [
        TurnSpec(
            text=f"Put off every meeting on the topic '{topic}' that has more than {size} people "
            "by 30 days, keeping its hour.",
            changes={(m.name, "day"): m.day + 30 for m in moved},
            code=f"{find}\nfor m in picked:\n    calendar.move(m['id'], m['day'] + 30, m['hour'])",
            calls=first,
        ),
        TurnSpec(
            text=f"{who} will have left by then. Of the ones you moved, cancel those that {who} is "
            "in.",
            changes={(m.name, "cancelled"): True for m in dropped},
            recall=find,
            code=f"""
for m in picked:
    if {who!r} in m['people']:
        calendar.cancel(m['id'])""",
            calls=second,
            mistake=("in picked", f"in calendar.find_meetings({topic!r})"),
        ),
    ]


def reminders(rng: Random, count: int) -> Drawn:
    calendar, topic, meetings, _ = draw(rng, count)
    team = rng.choice(TEAMS)

    def finding() -> Calls[list[Job]]:
        found, members = yield [
            call("calendar_find_meetings", topic=topic),
            call("calendar_team", name=team),
        ]
        return [(person, m["id"]) for m in found for person in m["people"] if person in members]

    spec = service_turn(
        f"The {team} team keeps missing the meetings on the topic '{topic}'. Send each of its "
        "people one notice for each such meeting that they are in.",
        MAIL,
        [(p, m.name) for m in meetings for p in m.people if calendar.records[p].team == team],
        f"""
team = calendar.team({team!r})
meetings = calendar.find_meetings({topic!r})
jobs = [(p, m['id']) for m in meetings for p in m['people'] if p in team]""",
        finding,
    )
    return calendar, [spec]


def leave(rng: Random, count: int) -> Drawn:
    calendar, topic, meetings, (who, _, _) = draw(rng, count)
    day = rng.randint(12, 18)
    off = some((m for m in meetings if who in m.people), lambda m: m.day <= day)

    def finding() -> Calls[list[Job]]:
        [found] = yield [call("calendar_find_meetings", topic=topic, person=who)]
        return [(p, m["id"]) for m in found if m["day"] <= day for p in m["people"] if p != who]

    spec = service_turn(
        f"{who} is away up to and including day {day}. For each meeting on the topic '{topic}' "
        f"that {who} would miss, send everyone else in it one notice, and cancel it.",
        MAIL,
        [(person, m.name) for m in off for person in m.people if person != who],
        f"""
missed = [m for m in calendar.find_meetings({topic!r}, {who!r}) if m['day'] <= {day}]
jobs = [(p, m['id']) for m in missed for p in m['people'] if p != {who!r}]""",
        finding,
        changes={(m.name, "cancelled"): True for m in off},
        afterwards="for m in missed:\n    calendar.cancel(m['id'])",
        last_calls=lambda jobs: [
            call("calendar_cancel", meeting=m) for m in dict.fromkeys(m for _, m in jobs)
        ],
    )
    return calendar, [spec]


FAMILIES: list[Family] = [flood, handover, guest, postpone, reminders, leave]
