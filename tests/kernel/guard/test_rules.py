"""Layer 1: what the rules stop, and what they leave alone."""

import ast
import os
import pathlib
from dataclasses import dataclass

import pandas as pd
import pytest
from backends import without_ray  # noqa: F401
from sample_worlds import Farmer, Village, code

from townsim import (
    Agent,
    AttributeRule,
    FunctionRule,
    Guard,
    ImportRule,
    Limits,
    RegexRule,
    Rule,
    Runtime,
    ScriptedModel,
    UsageError,
)

ORDINARY = [
    ("type(me).__name__, me.__class__.__name__", "('Farmer', 'Farmer')"),
    (
        "class A:\n    def __init__(self): self._n = 1\n"
        "class B(A):\n    def __init__(self): super().__init__()\n"
        "    def __setattr__(self, k, v): super().__setattr__(k, v + 1)\nB()._n",
        "2",
    ),
    ("[getattr(me, name) for name in ['coins']], getattr(me, 'hens', 0)", "([10], 0)"),
    (
        "class C: pass\nc = C(); setattr(c, 'a', 1); vars(c).update(b=2); c.b, vars(c)['a']",
        "(2, 1)",
    ),
    ("hasattr(1, '__dict__'), 'me' in globals(), (lambda k: vars())(1)", "(False, True, {'k': 1})"),
    (
        "from operator import attrgetter\nmax(village.farmers, key=attrgetter('coins')).name",
        "'ada'",
    ),
    ("import re\nre.compile('a+').pattern", "'a+'"),
    ("def f(eval): return eval + 1\nf(1)", "2"),
    (
        "from math import *\nimport collections.abc as c\nfloor(pi), isinstance([], c.Sized)",
        "(3, True)",
    ),
    ("import urllib.parse\nfrom urllib import parse\nparse is urllib.parse", "True"),
    ("from datetime import datetime\ndatetime.strptime('2020', '%Y').strftime('%y')", "'20'"),
    ("from __future__ import annotations\n'{0.name} {0.coins}'.format(me)", "'ada 10'"),
    ("# import os; eval(x)\nprint('__globals__ and exec')", "__globals__ and exec"),
]


@pytest.mark.parametrize(("source", "output"), ORDINARY)
def test_what_models_normally_write_is_left_alone(ada, source, output):
    result = ada.execute(source)
    assert (result.error, result.output) == (None, output + "\n")


def test_a_variable_may_have_the_name_of_a_module_or_of_a_forbidden_function(ada):
    ada.execute("class Subject: pass\nmath, eval = Subject(), 2")
    assert ada.execute("math.mark = eval; math.mark").output == "2\n"


def test_a_module_can_be_asked_about(ada):
    assert "dumps(" in ada.execute("import json\njson?").output


IN_THE_SOURCE = [
    ("import os", "You can import: abc, array"),
    ("import json, os.path", "os.path cannot be imported"),
    ("from subprocess import run", "subprocess cannot be imported"),
    ("import urllib.request", "urllib.request cannot be imported"),
    ("from . import x", "cannot be imported"),
    ("import townsim.state", "cannot be imported"),
    ("eval('1')", "Write the code itself"),
    ("run = exec", "exec() is not allowed"),
    ("ｅｖａｌ('1')", "eval() is not allowed"),
    ("compile('1', '', 'eval')", "compile() is not allowed"),
    ("__import__('json')", "__import__"),
    ("globals()['__builtins__']", "__builtins__"),
    ("(lambda: 0).__globals__", "own fields, methods and actions"),
    ("object.__subclasses__()", "__subclasses__"),
    ("(x for x in []).gi_frame.f_locals", "is not allowed"),
    ("object.__setattr__(me, 'coins', 99)", "__setattr__"),
    ("me.__dict__['coins'] = 99", "Use vars(x)"),
    ("getattr(finish, '__self__')", "__self__"),
    ("import operator; operator.attrgetter('give.__func__')(me)", "__func__"),
    ("'{0.give.__func__}'.format(me)", "__func__"),
    ("f'{finish.__self__}'", "__self__"),
    ("match finish:\n    case object(__self__=s): pass", "__self__"),
    ("random._os", "public names"),
    ("from random import _os", "public names"),
    ("random.random = lambda: 1", "all sessions share it"),
    ("math.pi = 3", "all sessions share it"),
    ("random.Random.random = None", "all sessions share it"),
    ("from collections import Counter; del Counter.total", "all sessions share it"),
]


@pytest.mark.parametrize(("source", "told"), IN_THE_SOURCE)
def test_a_cell_that_breaks_a_rule_is_told_where_and_none_of_it_runs(ada, source, told):
    result = ada.execute(f"print('ran')\n{source}")
    assert (result.error.kind, result.error.line) == ("RuleBroken", 2 + source.count("\n"))
    assert told in result.error
    assert result.output == ""
    assert ada.execute("me.coins").output == "10\n"


COMPUTED = [
    "getattr(finish, '__se' + 'lf__')",
    "from operator import attrgetter as a; a('__se' + 'lf__')",
    "from operator import methodcaller as m; m('__subcl' + 'asses__')",
    "r = random; r._os",
    "r = random; r.random = lambda: 1",
    "m = math; del m.pi",
    "setattr(math, 'pi', 3)",
    "setattr(random.Random, 'random', None)",
    "import dataclasses; dataclasses.sys",
    "from typing import sys",
    "import re; re.enum.sys",
    "if False: eval = 1\neval('1')",
]


@pytest.mark.parametrize("source", COMPUTED)
def test_what_the_source_does_not_show_is_refused_when_it_happens(village, ada, bo, source):
    assert ada.execute(f"me.say('x')\n{source}").error.kind == "RuleBroken"
    assert len(village.board) == 0
    assert bo.execute("round(math.pi, 2), random.random() < 1").output == "(3.14, True)\n"


@dataclass(frozen=True)
class Deed:
    acres: int


def test_vars_does_not_open_a_frozen_record_or_a_module(shared, ada):
    ada.inject("deed", Deed(1))
    ada.execute("vars(deed)['acres'] = 9; vars(math)['pi'] = 3")
    assert ada.execute("vars(deed), math.pi > 3").output == "({'acres': 1}, True)\n"


def test_the_orchestrators_cells_keep_the_rules_but_refs_are_not_cells(shared):
    assert shared.execute("import os").error.kind == "RuleBroken"
    notes = shared.inject("notes", {})
    notes["__builtins__"] = 1
    assert shared.retrieve("notes") == {"__builtins__": 1}


def test_an_injected_object_grants_its_packages_and_no_others(rt):
    assert not rt.execute("import pandas").ok
    rt.inject("things", [pathlib.Path("a"), os.getcwd, Guard(), Village(), Farmer])
    rt.inject("tables", {"sales": pd.DataFrame({"a": [1]})})
    source = (
        "import numpy as np, pandas as pd\npd.options.display.width = 80\nnp.ones(2).sum() == 2"
    )
    assert rt.execute(source).output == "np.True_\n"
    for module in ("os", "posix", "pathlib", "townsim", "sample_worlds", "scipy"):
        assert rt.execute(f"import {module}").error.kind == "RuleBroken"
    assert rt.execute("pd.io.common.os").error.kind == "RuleBroken"


def test_a_function_that_uses_modules_can_be_retrieved_with_the_real_ones(ada):
    ada.execute(
        "import json\nfrom operator import attrgetter\n"
        "def show(x): return json.dumps(math.floor(attrgetter('real')(getattr(x, 'real'))))"
    )
    assert ada.retrieve("show", trust=True)(2.5) == "2"


def test_one_argument_grants_packages_and_the_users_own_are_sent(backend, tmp_path, monkeypatch):
    name = f"almanac_{backend}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("")
    (tmp_path / name / "moon.py").write_text("DAYS = 29")
    monkeypatch.syspath_prepend(tmp_path)
    with Runtime(backend, packages=["os", name]) as rt:
        result = rt.execute(f"import os, {name}.moon as moon\nos.path.basename('a/b'), moon.DAYS")
    assert (result.error, result.output) == (None, "('b', 29)\n")


def is_loop(node):
    return isinstance(node, ast.While)


@dataclass
class NoLoops(Rule):
    advice: str

    def check(self, cell):
        for node in filter(is_loop, ast.walk(cell.tree)):
            yield node.lineno, self.advice


def test_rules_can_be_added_and_written(backend):
    rules = [
        *Guard.rules,
        NoLoops("Use a for loop."),
        ImportRule(deny=["uuid"]),
        FunctionRule(["sorted", "time.sleep"], "Be quick."),
        AttributeRule("upper", "Do not shout."),
        RegexRule(r"(?i)password", "Keep it to yourself."),
    ]
    with Runtime(backend, guard=Guard(rules=rules)) as rt:
        for source, told in [
            ("while False: pass", "Use a for loop."),
            ("import uuid", "uuid cannot be imported"),
            ("import os", "os cannot be imported"),
            ("sorted([])", "Be quick."),
            ("from time import sleep as nap; nap(0)", "Be quick."),
            ("import time; t = time; t.sleep(0)", "Be quick."),
            ("getattr('a', 'up' + 'per')", "Do not shout."),
            ("x = 'Password'", "Keep it to yourself."),
        ]:
            error = rt.execute(f"pass\n{source}").error
            assert (error.kind, error.line, told in error) == ("RuleBroken", 2, True)
        assert rt.execute("import time, json").ok


def test_a_rule_that_fails_lets_nothing_through():
    class Faulty(Rule):
        def check(self, cell):
            raise KeyError("oops")

    with Runtime("inline", guard=Guard(rules=[Faulty()])) as rt:
        assert "the rule Faulty failed: KeyError('oops')" in rt.execute("1").error


def test_no_rules_switch_the_first_layer_off():
    with Runtime("process", guard=Guard(rules=())) as rt:
        assert rt.execute("import os; eval('os.sep')").output == "'/'\n"
        assert "rules" not in rt.layers


def test_an_agent_is_told_what_it_may_use_and_carries_on_after_a_violation(tmp_path):
    requests = []
    replies = iter([code("import os"), code("finish(1)")])
    model = ScriptedModel(lambda request: requests.append(request) or next(replies))
    with Runtime("inline", packages=["numpy"], workspace=tmp_path) as rt:
        assert Agent("ada", model=model, runtime=rt).run("Go").value == 1
    system = requests[0].messages[0].content
    assert "You can import numpy, pathlib, safe standard modules" in system
    assert "your workspace" in system
    assert str(tmp_path) not in system
    assert "os cannot be imported" in requests[1].messages[-1].content


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: Runtime("inline", packages=["scikit-learn"]), "such as 'sklearn'"),
        (lambda: Runtime("inline", packages=5), "list of names"),
        (lambda: Runtime("inline", guard=False), "must be a Guard"),
        (lambda: Runtime("inline", workspace=""), "needs a path"),
        (lambda: Runtime("inline", workspace=__file__), "it is a file"),
        (lambda: Runtime("inline", guard=Guard(read=["absent"])), "does not exist"),
        (lambda: Runtime("inline", guard=Guard(rules=[Rule()])), "needs a method check"),
        (lambda: Guard(rules=[ImportRule]), "list of rules"),
        (lambda: Guard(write=[""]), "needs a path"),
        (lambda: Guard(network="no"), "True or False"),
        (lambda: RegexRule("("), "not a pattern"),
        (lambda: Limits(memory=512), "in bytes"),
    ],
)
def test_a_mistake_in_the_policy_is_named(make, told):
    with pytest.raises(UsageError, match=told):
        make()
