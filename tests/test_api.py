"""A program written against the recorded names, arguments and flags keeps working.

Run this file to record additions.
"""

import inspect
import json
import re
from pathlib import Path

import typer.main

import townsim
from townsim.cli.main import app
from townsim.worlds.automl import automl, predict
from townsim.worlds.town import load_personas

RECORD = Path(__file__).with_name("api.json")
MADE_FOR_THE_USER = {"CellResult", "Influence", "Model", "Ref", "Session"}
NOT_PROMISED = {
    "AttributeRule.refusal",
    "Columns.wanted",
    "FunctionRule.refusal",
    "ImportRule.permits",
    "ImportRule.refusal",
    "MCPServer.description",
    "MCPServer.functions",
}


def parameters(function):
    """Each as `name`, with `*` before one that goes only by keyword, and `=` if it is optional."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        "*" * (x.kind is x.KEYWORD_ONLY) + x.name + "=" * (x.default is not x.empty)
        for x in found
        if x.name != "self" and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
    ]


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("townsim")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    for base in ours:
        names.update(re.findall(r"self\.([a-z]\w*)(?:: \w+)? = ", inspect.getsource(base)))
    return sorted(names - set(getattr(cls, "__dataclass_fields__", ())))


def surface():
    things = {name: getattr(townsim, name) for name in townsim.__all__}
    found = {}
    things |= {"automl": automl, "predict": predict, "load_personas": load_personas}
    for name, thing in things.items():
        found[name] = [] if name in MADE_FOR_THE_USER else parameters(thing)
        for member in members(thing) if isinstance(thing, type) else ():
            value = getattr(thing, member, None)
            found[f"{name}.{member}"] = parameters(value) if inspect.isroutine(value) else []
    commands = list(typer.main.get_command(app).commands.items())
    for name, command in commands:
        commands += [(f"{name} {x}", sub) for x, sub in getattr(command, "commands", {}).items()]
        flags = (flag for x in command.params for flag in x.opts if flag.startswith("-"))
        found[f"townsim {name}"] = [f"*{flag}=" for flag in sorted(flags)]
    return {name: " ".join(found[name]) for name in sorted(found.keys() - NOT_PROMISED)}


def breaks(old, new):
    """Why a call that suited the old parameters might not suit the new."""
    old, new = old.split(), new.split()
    was, now = ({word.strip("*="): word for word in words} for words in (old, new))
    order = [[word.strip("=") for word in words if word[0] != "*"] for words in (old, new)]
    return [
        *(f"{name} is gone" for name in was.keys() - now.keys()),
        *(f"{x} is now required" for x in now if now[x][-1] != "=" and was.get(x, "=")[-1] == "="),
        *(["the order has changed"] if order[1][: len(order[0])] != order[0] else []),
    ]


def test_nothing_that_was_promised_is_gone_or_changed():
    promised, now = json.loads(RECORD.read_text()), surface()
    assert promised.keys() - now.keys() == set()
    assert {name: why for name in promised if (why := breaks(promised[name], now[name]))} == {}


def test_the_docs_name_every_member_and_flag_that_is_promised():
    docs = "".join(page.read_text() for page in (RECORD.parents[1] / "docs").glob("*.md"))
    shown = " ".join(code for _, code in re.findall(r"(`+)(.*?)\1", docs, re.DOTALL))
    words, promised = set(re.findall(r"[\w-]+", shown)), json.loads(RECORD.read_text())
    wanted = {name.split(".")[-1].split()[-1] for name in promised}
    wanted.update(re.findall(r"--[\w-]+", " ".join(promised.values())))
    assert wanted - words == set()


def test_a_break_is_told_from_an_addition():
    assert breaks("a b= *c=", "a b= d= *c= *e=") == []
    assert breaks("a b=", "a") == ["b is gone", "the order has changed"]
    assert breaks("a *b=", "a *b *c") == ["b is now required", "c is now required"]
    assert breaks("a b", "a *b") == ["the order has changed"]


if __name__ == "__main__":
    RECORD.write_text(json.dumps(surface(), indent=0) + "\n")
