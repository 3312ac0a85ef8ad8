"""A small world with one of everything, for the tests of entities."""

import dataclasses
import enum
from collections import Counter
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from townsim import Character, Entity, World, action, caller, law, private


class Crop(enum.Enum):
    RYE = "rye"
    OATS = "oats"


class Spot(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass(frozen=True)
class Offer:
    price: float
    crop: Crop = Crop.RYE


@dataclasses.dataclass
class Basket:
    eggs: list = dataclasses.field(default_factory=list)


class Notice(Entity):
    text: str
    tags: list[str] = []

    @law
    def has_text(self):
        return bool(self.text)


class Farmer(Character):
    PRICES: ClassVar[dict] = {"egg": [1]}
    coins: int = 10
    hens: list[int] = [3, 1, 2]
    tools: dict[str, list[int]] = {"hoe": [1]}
    friends: set[str] = {"cy"}
    plan: str = private(default="")
    savings: int = private(default=0)
    diary: list[Any] = private(default=[["dear diary"]])

    @action
    def give(self, to: "Farmer", coins: int) -> None:
        if coins <= 0:
            raise ValueError("give at least one coin")
        to.coins += coins
        self.coins -= coins

    @action
    def spy(self, on: "Farmer", field: str, guess: Any = None) -> None:
        value = getattr(on, field)
        on.savings += 1
        raise ValueError(f"it is {value} and not {guess}; {on.savings} saved")

    @action
    def tip(self, to: "Farmer") -> None:
        to.savings += 1
        self.savings -= 1

    @action
    def post(self, text: str) -> Notice:
        self.world.notices.append(Notice(text=text))
        return self.world.notices[-1]

    @law
    def no_debt(self) -> bool:
        """No one owes coins."""
        return self.coins >= 0

    @law
    def modest(self) -> bool:
        if self.coins == 19:
            raise ValueError(self.plan)
        return True

    def mint(self):
        self.coins += 100

    @property
    def wealth(self):
        return self.coins + self.savings


class Stall(Entity):
    open: bool = True
    visitors: list[Any] = []
    baskets: list[Basket] = [Basket()]

    @action(when=lambda self: self.open)
    def visit(self) -> None:
        self.visitors.append(caller())

    @action(when=lambda self: caller(Farmer).coins > 5)
    def shop(self) -> None:
        self.visit()

    @action
    def call(self, function):
        return function()

    @action
    def walk(self, things):
        return list(things)

    @action
    def look_up(self, table, key):
        return table[key]

    @action
    def show(self, field: str):
        return getattr(self, field)

    @action
    def order(
        self,
        amount: float = 1.0,
        crop: Crop = Crop.RYE,
        size: Literal["small", "big"] = "small",
        count: Annotated[int, Field(gt=0)] = 1,
        buyers: list[Farmer] = (),
        friend: Farmer | None = None,
        offer: Offer | None = None,
        spot: Spot | None = None,
        weights: dict[str, float] | None = None,
        kinds: set[str] | None = None,
    ):
        return amount, crop


class Village(World):
    farmers: list[Farmer] = []
    stall: Stall | None = None
    notices: list[Notice] = []
    weather: str = "clear"
    tally: Counter = Counter()
    thing: Any = None

    @action
    def count(self, key: str, fail: bool = False) -> None:
        self.tally[key] += 1
        self.weather = key
        if fail:
            raise ValueError("lost count")

    @action
    def fumble(self, key: Any) -> None:
        del self.thing[key]
        raise ValueError("dropped it")

    @action
    def keep(self, thing) -> None:
        self.thing = thing

    @action
    def remember(self) -> None:
        Village.visits = 1
