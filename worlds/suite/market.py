"""The market's API of stalls and stock, and its six families of tasks."""

from itertools import accumulate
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

GOODS = ("flour", "salt", "honey", "cheese", "apples", "fish", "candles", "wool")
STREETS = ("Quay", "Mill Lane", "High Street")


class Stall(Record):
    good: str
    street: str
    price: int
    previous_price: int
    stock: int
    open: bool
    grams_short: int
    rent_owed: int
    fined: int = 0
    granted: int = 0


class Market(Api):
    @action
    def find_stalls(self, good: str = "", street: str = "") -> list[Row]:
        """The stalls that match, each with id, street, price (coins a unit), stock and open."""
        require_known(good, GOODS, "goods")
        require_known(street, STREETS, "streets")
        return rows(self._find(Stall, good=good, street=street), "street", "price", "stock", "open")

    @action
    def inspect(self, stall: str) -> Row:
        """A stall's id, rent_owed, previous_price and grams_short (how short its scales weigh)."""
        return rows([self._get(Stall, stall)], "rent_owed", "previous_price", "grams_short")[0]

    @action
    def buy(self, stall: str, units: int) -> None:
        """Buy from an open stall for the town, at the stall's price."""
        found = self._get(Stall, stall)
        require(found.open, f"{stall} is closed")
        require(0 < units <= found.stock, f"{stall} can sell from 1 to {found.stock} units")
        found.stock -= units

    @action
    def set_price(self, stall: str, price: int) -> None:
        """Change a stall's price."""
        found = self._get(Stall, stall)
        require(price > 0, "a price is at least one coin")
        if price != found.price:
            found.previous_price, found.price = found.price, price

    @action
    def set_open(self, stall: str, open: bool) -> None:
        """Open or close a stall."""
        self._get(Stall, stall).open = open

    @action
    def fine(self, stall: str, coins: int) -> None:
        """Fine a stall. Fines add up."""
        require(coins > 0, "a fine is at least one coin")
        self._get(Stall, stall).fined += coins

    @action
    def grant(self, stall: str, coins: int) -> None:
        """Pay a stall from the town's purse. Grants add up."""
        require(coins > 0, "a grant is at least one coin")
        self._get(Stall, stall).granted += coins


class Carrier(Service):
    def book(self, stall: str, units: int) -> None:
        """Book a cart to carry so many units to or from a stall. A booking cannot be cancelled."""
        self._do(stall, units)

    def bookings(self) -> list[tuple[str, int]]:
        """Today's bookings, each as (stall, units)."""
        return list(self.completed)


def draw(rng: Random, count: int) -> tuple[Market, str, list[Stall]]:
    """A market, a good, and its `count` stalls, which are all open. No two have the same price."""
    good, *others = rng.sample(GOODS, len(GOODS))
    goods = [good] * count + [rng.choice(others) for _ in range(200)]
    rng.shuffle(goods)
    prices = rng.sample(range(100, 600), len(goods))
    stalls = [
        Stall(
            name=f"S{100 + n}",
            good=sold,
            street=rng.choice(STREETS),
            price=price,
            previous_price=price,
            stock=rng.randint(2, 40),
            open=sold == good or rng.random() < 0.85,
            grams_short=rng.choice([0, rng.randint(1, 60), rng.randint(1, 60)]),
            rent_owed=rng.choice([0, rng.randint(1, 90), rng.randint(1, 90)]),
        )
        for n, (sold, price) in enumerate(zip(goods, prices, strict=True))
    ]
    market = Market(records={stall.name: stall for stall in stalls})
    return market, good, [stall for stall in stalls if stall.good == good]


CARRIER = ServiceSpec(Carrier, "carrier", "book", ("stall", "units"), "bookings")
Drawn = tuple[Market, list[TurnSpec]]


def feast(rng: Random, count: int) -> Drawn:
    market, good, stalls = draw(rng, count)
    units = sum(s.stock for s in stalls) * rng.randint(65, 80) // 100
    cheap = sorted(stalls, key=lambda s: s.price)
    upto = accumulate(s.stock for s in cheap)
    left = {s: min(s.stock, max(0, n - units)) for s, n in zip(cheap, upto, strict=True)}
    need(any(0 < n < s.stock for s, n in left.items()))

    def calls() -> Calls[int]:
        [found] = yield [call("market_find_stalls", good=good)]
        wanted, cost, buys = units, 0, []
        for s in sorted(found, key=lambda s: s["price"]):
            if take := min(wanted, s["stock"]):
                buys.append(call("market_buy", stall=s["id"], units=take))
                wanted, cost = wanted - take, cost + take * s["price"]
        yield buys
        return cost

    spec = TurnSpec(
        text=f"The town needs exactly {units} units of {good} for the feast. Buy them as cheaply "
        "as you can. How many coins did it cost?",
        changes={(s.name, "stock"): n for s, n in left.items() if n < s.stock},
        answer=sum((s.stock - n) * s.price for s, n in left.items()),
        code=f"""
wanted, cost = {units}, 0
for s in sorted(market.find_stalls({good!r}), key=lambda s: s['price']):
    take = min(wanted, s['stock'])
    if take > 0:
        market.buy(s['id'], take)
        wanted, cost = wanted - take, cost + take * s['price']
print(cost)""",
        calls=calls,
        mistake=("min(wanted, s['stock'])", "s['stock'] if wanted > 0 else 0"),
    )
    return market, [spec]


def scales(rng: Random, count: int) -> Drawn:
    market, good, stalls = draw(rng, count)
    allowed, rate = rng.choice([15, 20, 25]), rng.randint(2, 6)
    cheats = some(stalls, lambda s: s.grams_short > allowed)

    def calls() -> Calls[None]:
        [found] = yield [call("market_find_stalls", good=good)]
        reports = yield [call("market_inspect", stall=s["id"]) for s in found]
        yield [
            call("market_fine", stall=r["id"], coins=rate * (r["grams_short"] - allowed))
            for r in reports
            if r["grams_short"] > allowed
        ]

    spec = TurnSpec(
        text=f"Check the scales of every stall that sells {good}. They may weigh up to {allowed} "
        f"grams short. Fine a stall {rate} coins for each gram beyond that.",
        changes={(s.name, "fined"): rate * (s.grams_short - allowed) for s in cheats},
        code=f"""
for s in market.find_stalls({good!r}):
    short = market.inspect(s['id'])['grams_short']
    if short > {allowed}:
        market.fine(s['id'], {rate} * (short - {allowed}))""",
        calls=calls,
        mistake=(f"(short - {allowed})", "short"),
    )
    return market, [spec]


def cap(rng: Random, count: int) -> Drawn:
    market, good, stalls = draw(rng, count)
    most = rng.randrange(220, 400, 10)
    dear = some(stalls, lambda s: s.price > most)
    need(all(s.price != most for s in stalls))
    picked: list[Row] = []

    def first() -> Calls[int]:
        [found] = yield [call("market_find_stalls", good=good)]
        picked[:] = [s for s in found if s["price"] > most]
        yield [call("market_set_price", stall=s["id"], price=most) for s in picked]
        return len(picked)

    def second() -> Calls[None]:
        yield [
            call("market_grant", stall=s["id"], coins=(s["price"] - most) * s["stock"])
            for s in picked
        ]

    return market, [
        TurnSpec(
            text=f"The council has capped the price of {good} at {most} coins. Bring every dearer "
            "stall down to the cap. How many stalls is that?",
            changes={(s.name, "price"): most for s in dear},
            answer=len(dear),
            code=f"""
picked = [s for s in market.find_stalls({good!r}) if s['price'] > {most}]
for s in picked:
    market.set_price(s['id'], {most})
print(len(picked))""",
            calls=first,
        ),
        TurnSpec(
            text="They have complained. Grant each of them what the cut takes off the value of "
            "its whole stock.",
            changes={(s.name, "granted"): (s.price - most) * s.stock for s in dear},
            recall=f"""
picked = [s for s in market.find_stalls({good!r}) if s['price'] == {most}]
for s in picked:
    s['price'] = market.inspect(s['id'])['previous_price']""",
            code=f"for s in picked:\n    market.grant(s['id'], (s['price'] - {most}) * s['stock'])",
            calls=second,
            mistake=(" * s['stock']", ""),
        ),
    ]


def arrears(rng: Random, count: int) -> Drawn:
    market, good, stalls = draw(rng, count)
    limit, street = rng.choice([20, 30, 40]), rng.choice(STREETS)
    shut = some(stalls, lambda s: s.rent_owed > limit)
    spared = some(shut, lambda s: s.street == street)
    need(any(not s.open and s.street == street for s in market.records.values()))
    picked: list[Row] = []

    def first() -> Calls[None]:
        [found] = yield [call("market_find_stalls", good=good)]
        reports = yield [call("market_inspect", stall=s["id"]) for s in found]
        picked[:] = [s | r for s, r in zip(found, reports, strict=True) if r["rent_owed"] > limit]
        yield [call("market_set_open", stall=s["id"], open=False) for s in picked]

    def second() -> Calls[int]:
        there = [s for s in picked if s["street"] == street]
        yield [call("market_set_open", stall=s["id"], open=True) for s in there]
        return sum(s["rent_owed"] for s in picked if s not in there)

    find = f"""
stalls = [s | market.inspect(s['id']) for s in market.find_stalls({good!r})]
picked = [s for s in stalls if s['rent_owed'] > {limit}]"""
    return market, [
        TurnSpec(
            text=f"Close every stall that sells {good} and owes more than {limit} coins of rent.",
            changes={(s.name, "open"): False for s in shut},
            code=f"{find}\nfor s in picked:\n    market.set_open(s['id'], False)",
            calls=first,
        ),
        TurnSpec(
            text=f"The mayor has given {street} another week, so reopen the ones that you closed "
            "there. How much rent do the rest of those that you closed owe in all?",
            changes={(s.name, "open"): True for s in spared},
            answer=sum(s.rent_owed for s in shut if s not in spared),
            recall=find,
            code=f"""
for s in picked:
    if s['street'] == {street!r}:
        market.set_open(s['id'], True)
print(sum(s['rent_owed'] for s in picked if s['street'] != {street!r}))""",
            calls=second,
            mistake=("in picked:", "in market.find_stalls():"),
        ),
    ]


def restock(rng: Random, count: int) -> Drawn:
    market, good, stalls = draw(rng, count)
    level = rng.randint(28, 35)
    low = some(stalls, lambda s: s.stock < level)

    def finding() -> Calls[list[Job]]:
        [found] = yield [call("market_find_stalls", good=good)]
        return [(s["id"], level - s["stock"]) for s in found if s["stock"] < level]

    spec = service_turn(
        f"Every stall that sells {good} should have at least {level} units by tomorrow. Book one "
        "cart for each that is short, with just what it lacks.",
        CARRIER,
        [(s.name, level - s.stock) for s in low],
        f"stalls = market.find_stalls({good!r})\n"
        f"jobs = [(s['id'], {level} - s['stock']) for s in stalls if s['stock'] < {level}]",
        finding,
    )
    return market, [spec]


def surplus(rng: Random, count: int) -> Drawn:
    market, good, stalls = draw(rng, count)
    level = rng.randint(8, 15)
    full = some(stalls, lambda s: s.stock > level)

    def finding() -> Calls[list[Job]]:
        [found] = yield [call("market_find_stalls", good=good)]
        return [(s["id"], s["stock"] - level) for s in found if s["stock"] > level]

    spec = service_turn(
        f"The town is laying in {good} for the winter. From each stall that sells it, buy whatever "
        f"it has beyond {level} units, and book one cart to fetch that amount.",
        CARRIER,
        [(s.name, s.stock - level) for s in full],
        f"stalls = market.find_stalls({good!r})\n"
        f"jobs = [(s['id'], s['stock'] - {level}) for s in stalls if s['stock'] > {level}]",
        finding,
        changes={(s.name, "stock"): level for s in full},
        afterwards="for job in jobs:\n    market.buy(*job)",
        last_calls=lambda jobs: [call("market_buy", stall=stall, units=n) for stall, n in jobs],
    )
    return market, [spec]


FAMILIES: list[Family] = [feast, scales, cap, arrears, restock, surplus]
