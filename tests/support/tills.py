"""A small API and tasks on it, for the tests of evaluation and of notes."""

from townsim import Entity, Task, action


class Till(Entity):
    refunded: int = 0
    locked: bool = False

    @action
    def refund(self, cents: int) -> None:
        """Give money back."""
        if cents <= 0:
            raise ValueError("refund at least one cent")
        self.refunded += cents

    @action
    def lock(self) -> None:
        self.locked = True


def till_task(name="refund", **options):
    task = {
        "setup": lambda rt: rt.inject("till", Till()),
        "turns": "Refund 5 cents.",
        "checks": {"refunded": lambda till: till.refunded == 5},
    }
    return Task(name=name, **task | options)


def cell(source):
    return f"```python\n{source}\n```"


def one_cell(choose):
    """A script that sends the cell which `choose(request)` gives, and then says that it is done."""
    return lambda request: cell(choose(request)) if len(request.messages) == 2 else "Done."
