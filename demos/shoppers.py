"""Two shoppers use one shop. It is killed, and a new process finds each one's cart and talk."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common import chosen_model

from townsim import Agent, Character, Refused, Runtime, ScriptedModel, World, action, private

REQUESTS = {
    "before": {"ada": "Put tea in my cart.", "bo": "Put bread in my cart."},
    "after": dict.fromkeys(["ada", "bo"], "One more of what I asked for last time."),
}


class Shopper(Character):
    """You look after one customer's cart."""

    cart: list[str] = private(default=[])

    @action
    def add(self, item: str) -> None:
        """Take one of an item from the shop's stock."""
        if not self.world.stock.get(item):
            raise Refused(f"there is no {item}.")
        self.world.stock[item] -= 1
        self.cart.append(item)


class Shop(World):
    stock: dict[str, int] = {"tea": 5, "bread": 5}
    shoppers: dict[str, Shopper] = {}


def scripted(request) -> str:
    """Stands in for a model. Like one, it knows only what its conversation holds."""
    said = " ".join(message.content for message in request.messages if message.role == "user")
    item = re.findall(r"Put (\w+) in my cart", said)[-1]
    return f"```python\nme.add({item!r})\nfinish()\n```"


def serve(path: str, when: str) -> None:
    with chosen_model(__doc__, "scripted") as model, Runtime("process", path=path) as rt:
        print(f"Process {os.getpid()} finds the sessions {sorted(rt.sessions)}.")
        if "shop" not in rt.names:
            shoppers = {name: Shopper(name=name) for name in REQUESTS[when]}
            shop = rt.inject("shop", Shop(shoppers=shoppers))
            for name in shoppers:
                rt.session(name, me=shop.shoppers[name], ttl=24 * 3600)

        for name, request in REQUESTS[when].items():
            answer = Agent(name, model=model or ScriptedModel(scripted), runtime=rt).run(request)
            cart = list(rt.ref("shop").shoppers[name].cart)
            trouble = "" if answer.ok else f" ({answer.stop_reason}: {answer.text!r})"
            print(f"  {name}: {request} Cart: {cart}{trouble}")

        if when == "before":
            print("The process is killed, with no chance to save anything.\n", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        peek = rt.session("bo").execute("shop.shoppers['ada'].cart")
        print(f"bo's session asks for ada's cart. {peek.error or peek.output}")
        print(f"The stock is shared: {rt.retrieve('shop', Shop).stock}")


def main() -> None:
    """Start this file twice, with one run file."""
    with TemporaryDirectory() as folder:
        for when in REQUESTS:
            env = {**os.environ, "SHOP_FILE": str(Path(folder, "shop.db")), "SHOP_WHEN": when}
            status = subprocess.run([sys.executable, *sys.argv], env=env).returncode
            if status != -signal.SIGKILL:
                sys.exit(status)


if __name__ == "__main__":
    if "SHOP_WHEN" in os.environ:
        serve(os.environ["SHOP_FILE"], os.environ["SHOP_WHEN"])
    else:
        main()
