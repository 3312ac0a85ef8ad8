"""The market as plain objects. The peers run this text, and then the same cells as townsim."""


class Trader:
    def __init__(self, name):
        self.name = name
        self.coins = 10**9

    def give(self, to, coins):
        if coins <= 0:
            raise ValueError("give at least one coin")
        to.coins += coins
        self.coins -= coins


class Bookkeeper:
    def __init__(self, name):
        self.name = name
        self.coins = 10**9
        self.ledger = []

    def give(self, to, coins):
        if coins <= 0:
            raise ValueError("give at least one coin")
        to.coins += coins
        self.coins -= coins
        self.ledger.append(coins)


class Market:
    def __init__(self, size):
        self.traders = [Trader("trader" + str(i)) for i in range(size)]


market = Market(1000)
me = market.traders[0]
