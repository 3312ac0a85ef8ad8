"""The shop's API of orders and refunds, and its six families of tasks."""

from random import Random
from typing import Literal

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

Status = Literal["pending", "shipped", "delivered", "cancelled", "returned", "closed"]
ITEMS = ("kettle", "lamp", "blanket", "toaster", "backpack", "umbrella", "radio", "teapot")
CITIES = ("Ashby", "Brindle", "Corve")


class Customer(Record):
    tier: str
    city: str
    credit: int = 0


class Order(Record):
    customer: str
    item: str
    status: str
    cents: int
    refunded: int
    days_late: int
    express: bool


class Shop(Api):
    @action
    def find_orders(self, item: str = "", status: Status | None = None) -> list[Row]:
        """The orders that match, each with id, customer, status, cents and refunded (so far)."""
        require_known(item, ITEMS, "items")
        found = self._find(Order, item=item, status=status)
        return rows(found, "customer", "status", "cents", "refunded")

    @action
    def track(self, order: str) -> Row:
        """An order's delivery: id, days_late and express."""
        return rows([self._get(Order, order)], "days_late", "express")[0]

    @action
    def find_customers(
        self, tier: Literal["gold", "plain"] | None = None, city: str = ""
    ) -> list[str]:
        """The ids of the customers that match."""
        require_known(city, CITIES, "cities")
        return [customer.name for customer in self._find(Customer, tier=tier, city=city)]

    @action
    def cancel(self, order: str) -> None:
        """Cancel a pending order."""
        self._with_status(order, "pending").status = "cancelled"

    @action
    def refund(self, order: str, cents: int) -> None:
        """Refund more of a delivered order."""
        found = self._with_status(order, "delivered")
        left = found.cents - found.refunded
        require(0 < cents <= left, f"a refund on {order} must be from 1 to {left} cents")
        found.refunded += cents

    @action
    def set_express(self, order: str, express: bool) -> None:
        """Choose express or standard delivery for a pending order."""
        self._with_status(order, "pending").express = express

    @action
    def close_return(self, order: str) -> None:
        """Close a returned order. This pays nothing."""
        self._with_status(order, "returned").status = "closed"

    @action
    def add_credit(self, customer: str, cents: int) -> None:
        """Add to a customer's store credit."""
        require(cents > 0, "add at least one cent")
        self._get(Customer, customer).credit += cents

    def _with_status(self, order: str, status: Status) -> Order:
        found = self._get(Order, order)
        require(found.status == status, f"{order} is {found.status}, not {status}")
        return found


class Bank(Service):
    def pay(self, order: str, cents: int) -> None:
        """Pay money back to whoever placed an order. A payment cannot be recalled."""
        self._do(order, cents)

    def payments(self) -> list[tuple[str, int]]:
        """Today's payments, each as (order, cents)."""
        return list(self.completed)


def draw(rng: Random, count: int, *statuses: Status) -> tuple[Shop, str, list[Order]]:
    """A shop, an item, and the `count` orders of that item which have one of these statuses."""
    every: list[Status] = ["pending", "shipped", "delivered", "cancelled", "returned"]
    item, *others = rng.sample(ITEMS, len(ITEMS))
    customers = [
        Customer(name=f"C{100 + n}", tier=rng.choice(["gold", "plain"]), city=rng.choice(CITIES))
        for n in range(80)
    ]
    kinds = [(item, rng.choice(statuses)) for _ in range(count)]
    kinds += [(item, rng.choice([s for s in every if s not in statuses])) for _ in range(10)]
    kinds += [(rng.choice(others), rng.choice(every)) for _ in range(150)]
    rng.shuffle(kinds)
    orders = [
        Order(
            name=f"O{1000 + n}",
            customer=rng.choice(customers).name,
            item=what,
            status=status,
            cents=rng.randint(1_500, 9_000),
            refunded=0 if status in ("pending", "shipped") else rng.choice([0, 0, 250, 400]),
            days_late=rng.randint(0, 9) if status == "delivered" else 0,
            express=what != item and rng.random() < 0.3,
        )
        for n, (what, status) in enumerate(kinds)
    ]
    shop = Shop(records={record.name: record for record in (*customers, *orders)})
    return shop, item, [o for o in orders if o.item == item and o.status in statuses]


BANK = ServiceSpec(Bank, "bank", "pay", ("order", "cents"), "payments")
Drawn = tuple[Shop, list[TurnSpec]]


def recall(rng: Random, count: int) -> Drawn:
    shop, item, orders = draw(rng, count, "pending", "delivered")
    pending = some(orders, lambda o: o.status == "pending")
    delivered = [o for o in orders if o not in pending]
    some(delivered, lambda o: o.refunded)

    def calls() -> Calls[None]:
        waiting, arrived = yield [
            call("shop_find_orders", item=item, status=status)
            for status in ("pending", "delivered")
        ]
        yield [call("shop_cancel", order=o["id"]) for o in waiting] + [
            call("shop_refund", order=o["id"], cents=o["cents"] - o["refunded"]) for o in arrived
        ]

    spec = TurnSpec(
        text=f"The {item} has been recalled. Cancel every pending order for one, and see that "
        "every delivered one ends up refunded in full.",
        changes={(o.name, "status"): "cancelled" for o in pending}
        | {(o.name, "refunded"): o.cents for o in delivered},
        code=f"""
for o in shop.find_orders({item!r}, 'pending'):
    shop.cancel(o['id'])
for o in shop.find_orders({item!r}, 'delivered'):
    shop.refund(o['id'], o['cents'] - o['refunded'])""",
        calls=calls,
        mistake=("    shop.refund(", "    if not o['refunded']: shop.refund("),
    )
    return shop, [spec]


def late(rng: Random, count: int) -> Drawn:
    shop, item, orders = draw(rng, count, "delivered")
    days, share = rng.randint(2, 5), rng.choice([4, 5, 10])
    slow = some(orders, lambda o: o.days_late > days)
    need(any(o.days_late == days for o in orders))

    def calls() -> Calls[int]:
        [found] = yield [call("shop_find_orders", item=item, status="delivered")]
        tracks = yield [call("shop_track", order=o["id"]) for o in found]
        pairs = zip(found, tracks, strict=True)
        due = {o["id"]: o["cents"] // share for o, track in pairs if track["days_late"] > days}
        yield [call("shop_refund", order=order, cents=cents) for order, cents in due.items()]
        return sum(due.values())

    spec = TurnSpec(
        text=f"For each delivered {item} that came more than {days} days late, refund a further "
        f"{100 // share}% of its price, rounded down to a cent. How many cents is that in all?",
        changes={(o.name, "refunded"): o.refunded + o.cents // share for o in slow},
        answer=sum(o.cents // share for o in slow),
        code=f"""
total = 0
for o in shop.find_orders({item!r}, 'delivered'):
    if shop.track(o['id'])['days_late'] > {days}:
        shop.refund(o['id'], o['cents'] // {share})
        total += o['cents'] // {share}
print(total)""",
        calls=calls,
        mistake=("] > ", "] >= "),
    )
    return shop, [spec]


def express(rng: Random, count: int) -> Drawn:
    shop, item, orders = draw(rng, count, "pending")
    limit = rng.randrange(4_000, 7_000, 500)
    upgraded = some(orders, lambda o: shop.records[o.customer].tier == "gold")
    dear = some(upgraded, lambda o: o.cents > limit)
    need(any(o.cents > limit for o in orders if o not in upgraded))
    picked: list[Row] = []

    def first() -> Calls[None]:
        found, gold = yield [
            call("shop_find_orders", item=item, status="pending"),
            call("shop_find_customers", tier="gold"),
        ]
        chosen = [o for o in found if o["customer"] in gold]
        picked[:] = chosen
        yield [call("shop_set_express", order=o["id"], express=True) for o in chosen]

    def second() -> Calls[None]:
        over = [o for o in picked if o["cents"] > limit]
        yield [call("shop_set_express", order=o["id"], express=False) for o in over] + [
            call("shop_add_credit", customer=o["customer"], cents=500) for o in over
        ]

    find = f"""
gold = shop.find_customers('gold')
picked = [o for o in shop.find_orders({item!r}, 'pending') if o['customer'] in gold]"""
    credit = {o.customer: 500 * sum(x.customer == o.customer for x in dear) for o in dear}
    return shop, [
        TurnSpec(
            text=f"Switch our gold customers' pending {item} orders to express delivery.",
            changes={(o.name, "express"): True for o in upgraded},
            code=f"{find}\nfor o in picked:\n    shop.set_express(o['id'], True)",
            calls=first,
        ),
        TurnSpec(
            text=f"The courier will not take anything worth more than {limit} cents. Of the orders "
            "you just switched, put those back to standard, and give the customer 500 cents of "
            "store credit for each.",
            changes={(o.name, "express"): False for o in dear}
            | {(customer, "credit"): cents for customer, cents in credit.items()},
            recall=find,
            code=f"""
for o in picked:
    if o['cents'] > {limit}:
        shop.set_express(o['id'], False)
        shop.add_credit(o['customer'], 500)""",
            calls=second,
            mistake=("in picked", f"in shop.find_orders({item!r}, 'pending')"),
        ),
    ]


def goodwill(rng: Random, count: int) -> Drawn:
    shop, item, orders = draw(rng, count, "shipped")
    city, small, large = rng.choice(CITIES), rng.choice([200, 300]), rng.choice([700, 800])
    waiting = sorted({o.customer for o in orders})
    local = some(waiting, lambda customer: shop.records[customer].city == city)
    credited: list[str] = []

    def first() -> Calls[int]:
        [found] = yield [call("shop_find_orders", item=item, status="shipped")]
        credited[:] = dict.fromkeys(o["customer"] for o in found)
        yield [call("shop_add_credit", customer=customer, cents=small) for customer in credited]
        return len(credited)

    def second() -> Calls[None]:
        [there] = yield [call("shop_find_customers", city=city)]
        yield [
            call("shop_add_credit", customer=c, cents=large - small) for c in credited if c in there
        ]

    find = f"waiting = {{o['customer'] for o in shop.find_orders({item!r}, 'shipped')}}"
    return shop, [
        TurnSpec(
            text=f"Every {item} that is marked as shipped is stuck at the depot. Give each "
            f"customer who is waiting for one {small} cents of store credit, once per customer. "
            "How many customers is that?",
            changes={(customer, "credit"): small for customer in waiting},
            answer=len(waiting),
            code=f"""
{find}
for customer in sorted(waiting):
    shop.add_credit(customer, {small})
print(len(waiting))""",
            calls=first,
        ),
        TurnSpec(
            text=f"Those of them who live in {city} will wait longest, and should have had "
            f"{large} cents instead. Put that right.",
            changes={(customer, "credit"): large for customer in local},
            recall=find,
            code=f"""
for customer in shop.find_customers(city={city!r}):
    if customer in waiting:
        shop.add_credit(customer, {large - small})""",
            calls=second,
            mistake=(f", {large - small})", f", {large})"),
        ),
    ]


def payouts(rng: Random, count: int) -> Drawn:
    shop, item, orders = draw(rng, count, "cancelled")

    def finding() -> Calls[list[Job]]:
        [found] = yield [call("shop_find_orders", item=item, status="cancelled")]
        return [(o["id"], o["cents"] - o["refunded"]) for o in found]

    spec = service_turn(
        f"We still hold the money for every cancelled {item} order. Pay each one back through the "
        "bank, in one payment, less whatever was refunded on it before.",
        BANK,
        [(o.name, o.cents - o.refunded) for o in orders],
        f"orders = shop.find_orders({item!r}, 'cancelled')\n"
        "jobs = [(o['id'], o['cents'] - o['refunded']) for o in orders]",
        finding,
    )
    return shop, [spec]


def returns(rng: Random, count: int) -> Drawn:
    shop, item, orders = draw(rng, count, "returned")
    fee = rng.choice([150, 200, 350])
    charged = some(orders, lambda o: shop.records[o.customer].tier != "gold")

    def finding() -> Calls[list[Job]]:
        found, gold = yield [
            call("shop_find_orders", item=item, status="returned"),
            call("shop_find_customers", tier="gold"),
        ]
        return [
            (o["id"], o["cents"] - o["refunded"] - fee * (o["customer"] not in gold)) for o in found
        ]

    spec = service_turn(
        f"Settle each returned {item}: make one bank payment of its price, less earlier refunds "
        f"and less a fee of {fee} cents, which gold customers do not pay. Then close the return.",
        BANK,
        [(o.name, o.cents - o.refunded - (fee if o in charged else 0)) for o in orders],
        f"""
gold = shop.find_customers('gold')
jobs = [
    (o['id'], o['cents'] - o['refunded'] - (0 if o['customer'] in gold else {fee}))
    for o in shop.find_orders({item!r}, 'returned')
]""",
        finding,
        changes={(o.name, "status"): "closed" for o in orders},
        afterwards="for order, _ in jobs:\n    shop.close_return(order)",
        last_calls=lambda jobs: [call("shop_close_return", order=order) for order, _ in jobs],
    )
    return shop, [spec]


FAMILIES: list[Family] = [recall, late, express, goodwill, payouts, returns]
