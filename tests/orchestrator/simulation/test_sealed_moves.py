"""With `simultaneous`, no one sees a move of this tick before all have chosen."""

import pytest
from sample_worlds import Auction, Bidder, Farmer, Village, choice, code, everything_in

from townsim import Entity, ScriptedModel, Simulation, action

BIDS = {"bidder0": 111_317, "bidder1": 133_719, "bidder2": 122_513}
PEEKS = [
    "world.bids",
    "[b.valuation for b in world.bidders]",
    "[getattr(b, 'offer') for b in world.bidders]",
    "print(world, world.bidders, f'{world.bidders!r}'); print(world.envelopes)",
    "[vars(b) for b in world.bidders]",
    "import copy; [copy.copy(b).valuation for b in world.bidders]",
    "import pickle; pickle.dumps(world.bidders)",
    "[b.observe() for b in world.bidders]",
    "sorted(world.bidders, key=lambda b: b.valuation)",
    "import operator; list(map(operator.attrgetter('valuation'), world.bidders))",
    "world.auctioneer.award()",
    "[b.bid(1) for b in world.bidders]",
    "me.bid(10**9)",
    "me.bid(world.bidders)",
]


def play(world, ticks, **options):
    reports = []
    with Simulation(world, **{"backend": "inline", "packages": ["pickle"], **options}) as sim:
        sim.run(ticks, on_tick=reports.append)
        return sim.runtime.retrieve("world"), reports


def in_steps(script):
    """A model that gives each agent its replies in order, and then does nothing."""
    left = {name: iter(replies) for name, replies in script.items()}
    return ScriptedModel(lambda request: next(left[request.agent], code("pass")))


def test_rule_based_bidders_go_through_the_phases():
    auction, reports = play(Auction, 9)
    assert [len(report.cells) for report in reports] == [1, 3, 1]
    assert auction.winner == max(auction.bidders, key=lambda bidder: bidder.valuation).name


def test_no_bid_or_valuation_reaches_another_agent_however_it_peeks(backend):
    peeks = [code(peek) for peek in PEEKS]
    script = {name: [code(f"me.bid({bid}); me.offer"), *peeks] for name, bid in BIDS.items()}
    script["host"] = [code("me.open_bidding()"), *peeks[:10], code("me.award()")]
    model = in_steps(script)
    auction, reports = play(Auction, 3, model=model, max_steps=20, backend=backend)
    assert (auction.winner, auction.bids) == ("bidder1", BIDS)
    cells = [cell for report in reports for cell in report.cells]
    for name in script:
        prompts = [everything_in(request) for request in model.requests if request.agent == name]
        assert all(peek in prompts[-1] for peek in PEEKS[:10])
        results = [f"{cell!r} {cell.changes} {cell.reads}" for cell in cells if cell.author == name]
        seen = "\n".join(prompts + results)
        for bidder in auction.bidders:
            own = bidder.name == name
            assert (str(bidder.valuation) in seen, str(BIDS[bidder.name]) in seen) == (own, own)


def test_in_choice_each_phase_offers_its_own_actions_and_leaks_nothing():
    script = {name: [choice("bid", amount=bid)] for name, bid in BIDS.items()}
    script["host"] = [choice("open_bidding"), choice("award")]
    model = ScriptedModel(script)
    auction, _ = play(Auction, 3, model=model, interface="choice")
    assert auction.winner == "bidder1"
    asked = (request.messages[-1].content for request in model.requests)
    first, *_, last = (text for text in asked if "Choose one action:" in text)
    assert ("- open_bidding()" in first, "- award()" in first) == (True, False)
    assert ("- open_bidding()" in last, "- award()" in last) == (False, True)
    for request in model.requests:
        others = [bidder for bidder in auction.bidders if bidder.name != request.agent]
        secrets = [str(number) for each in others for number in (each.valuation, each.offer)]
        assert not any(secret in everything_in(request) for secret in secrets)


def test_an_action_out_of_its_phase_is_refused():
    model = ScriptedModel([code("me.award()")])
    auction, [report] = play(Auction, 1, model={"host": model, Bidder: None}, max_steps=1)
    assert "not possible now" in report.cells[0].error
    assert auction.phase == "announcing"


@pytest.mark.parametrize(("simultaneous", "counts"), [(True, "000"), (False, "012")])
def test_even_public_moves_are_hidden_until_all_have_chosen(simultaneous, counts):
    model = ScriptedModel(lambda request: code("me.say(str(len(village.board)))"))
    village, _ = play(Village, 1, model=model, settings={"simultaneous": simultaneous})
    assert "".join(line[-1] for line in village.board) == counts


def test_an_agent_sees_its_own_earlier_moves_and_each_is_made_once():
    steps = ["me.say('a'); 1", "me.say('undone'); 1 / 0", "me.say(str(len(village.board)))"]
    model = ScriptedModel([code(step) for step in steps])
    village, _ = play(Village, 1, agents=1, model=model, settings={"simultaneous": True})
    assert village.board == ["farmer0: a", "farmer0: 1"]


class Hen(Entity):
    eggs: int = 0

    @action
    def feed(self, grain: int) -> None:
        self.eggs += grain


class Fair(Village):
    simultaneous: bool = True
    for_sale: int = 2
    hens: list[Hen] = []

    @action
    def buy_hen(self) -> Hen:
        if not self.for_sale:
            raise ValueError("sold out")
        self.for_sale -= 1
        self.hens.append(Hen())
        return self.hens[-1]


def test_moves_that_clash_fail_alone_and_new_entities_stay_with_their_maker():
    model = ScriptedModel(lambda request: code("fair.buy_hen().feed(int(me.name[-1]) + 1)"))
    fair, [report] = play(Fair, 1, model={Farmer: model})
    assert [cell.ok for cell in report.cells] == [True, True, False]
    assert "When all moves were made, yours failed. ValueError: sold out" in report.cells[2].error
    assert [hen.eggs for hen in fair.hens] == [int(c.author[-1]) + 1 for c in report.cells[:2]]


@pytest.mark.parametrize("change", ["board.append(7)", "alias.append(7)"])
def test_a_sealed_cell_cannot_change_a_shared_plain_object_by_any_name(change):
    cells = ["alias = board; mine = []; print(1)", "mine.append(7); print(2)", change]
    model = in_steps({"host": map(code, cells)})
    with Simulation(Auction, model=model, backend="inline", max_steps=5) as sim:
        sim.runtime.inject("board", [])
        sim.run(1)
        assert sim.runtime.retrieve("board") == []
        assert sim.runtime.session("host").retrieve("mine") == [7]
    assert "while moves are sealed" in model.requests[-1].messages[-1].content
