"""Reply parsing. In the inputs, F stands for three backticks."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from townsim.agents.models.base import Reply, ToolCall
from townsim.agents.parsing import MAX_CHARACTERS, fenced, is_pass, parse_code, parse_json

REASONING_MARKS = [
    ("<thought>", "</thought>"),
    ('<thinking mode="deep">', "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("<REASONING_SCRATCHPAD>", "</REASONING_SCRATCHPAD>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("analysisWe try:\n", "assistantfinal"),
]


def ticks(text):
    return text.replace("F", "```")


def code(text, **fields):
    return parse_code(Reply(ticks(text), **fields))


def data(text, **fields):
    return parse_json(Reply(ticks(text), **fields))


@pytest.mark.parametrize(
    "text",
    [
        "Fpython\ngo(1)\nF",
        "F python \r\ngo(1)\r\nF\r\n",
        "\ufeffFpy\ngo(1)\nF",
        "FPython\ngo(1)\nF",
        "Fpython3\n\ngo(1)\n\nF",
        'Fpython title="a.py"\ngo(1)\nF',
        "1. Do this:\n    Fpython\n    go(1)\n    F",
        "~~~python\ngo(1)\n~~~",
        "`Fpython\ngo(1)\n`F",
        "`Fpython\ngo(1)\nF",
        "Fpython\ngo(1)F",
        "Fpython\ngo(1)F That is all.",
        "Here it is: Fpython\ngo(1)\nF",
        "So Fpython go(1)F",
        "Fgo(1)F",
        "F\ngo(1)\nF",
        "Fpython\ngo(1)",
        "go(1)",
        "F\nIt's a plan (a good one\nF\nFpython\ngo(1)\nF",
        "F\nother()\nF\nFpython\ngo(1)\nF",
        "F\nthree ''' quotes\nF\nFpython\ngo(1)\nF",
        "Fbash\nls\nF\nFpython\ngo(1)\nF",
        "Fpython\nF\nFpython\ngo(1)\nF",
        "I use a Fpython block, in F marks, with no `<think>`.\nFpython\ngo(1)\nF",
        "Fpython\ngo(1)\nFpython\ngo(2)\nF",
    ],
)
def test_code_is_found_however_it_is_fenced(text):
    parsed = code(text)
    assert (parsed.code, parsed.problem) == ("go(1)", "")
    assert parsed.kept.endswith(ticks("Fpython\ngo(1)\nF"))


@pytest.mark.parametrize("wrapper", ["Fpython\n{}\nF\nDone.", "F\n{}\nF", "{}"])
@pytest.mark.parametrize(
    "body",
    [
        'say("F")\ngo()',
        'say("""\nFpython\nx = 1\nF\n""")\ngo()',
        "say('''it's\nF\n''')\ngo()",
        'say("a \\" F")\ngo()',
        "say('')  # it's in F\ngo()",
        'say("<think>")\ngo()',
        'say("""\n</think>\n""")\ngo()',
        "v = await asyncio.sleep(0, 7)",
        "if a:\n    go(~~~b)",
    ],
)
def test_a_block_runs_whole_whatever_its_strings_hold(wrapper, body):
    parsed = code(wrapper.format(body))
    assert (parsed.code, parsed.reasoning) == (ticks(body), "")
    assert parse_code(Reply(parsed.kept)).code == parsed.code


@pytest.mark.parametrize("body", ["go(1", 'say("hi)', 'say("""hi)', "go(\0)"])
def test_a_block_with_a_syntax_error_is_returned(body):
    assert code(f"Fpython\n{body}\nF\nDone.").code == body


@pytest.mark.parametrize(
    "text",
    [
        "<think>Fpython\ndraft()\nF</think>Fpython\ngo()\nF",
        "<THINKING>\ndraft()\n</THINKING>\nF\ngo()\nF",
        "Fpython\ndraft()\nF\n</think>\nFpython\ngo()\nF",
        "Fpython\ndraft()\n</think>\nFpython\ngo()\nF",
        "<think>draft()</think>\ngo()",
        "Fpython\ngo()\nF<think>draft()",
        *(
            f"{begin}Fpython\ndraft()\nF{end}Fpython\ngo()\nF"
            for opening, end in REASONING_MARKS
            for begin in (opening, "")
        ),
        *(f"{begin}Fpython\ndraft()\n{end}\ngo()" for begin, end in REASONING_MARKS),
    ],
)
def test_reasoning_is_recorded_and_never_run(text):
    parsed = code(text)
    assert (parsed.code, parsed.kept) == ("go()", ticks("Fpython\ngo()\nF"))
    assert "draft()" in parsed.reasoning


@pytest.mark.parametrize(
    "reply",
    [Reply(ticks("<think>Fpython\ndraft()\nF")), Reply("", reasoning=ticks("Fpython\ndraft()\nF"))],
)
def test_a_reply_that_is_all_reasoning_is_blank(reply):
    parsed = parse_code(reply)
    assert parsed.code is None
    assert "blank" in parsed.problem
    assert "draft()" in parsed.reasoning
    assert "draft" not in parsed.kept


@pytest.mark.parametrize(
    "text",
    ["Fpython\nprice = 10", "F\nprice = 10", "pay(10)", "The answer is", 'Fpy\ns = """\nF\nab', ""],
)
def test_a_reply_that_was_cut_off_never_runs(text):
    parsed = code(text, finish_reason="length")
    assert parsed.code is None
    assert "cut off" in parsed.problem


def test_a_cut_off_block_is_closed_in_the_history():
    parsed = code("Paying.\nFpython\nprice = 10", finish_reason="length")
    assert (parsed.text, parsed.kept) == ("Paying.", ticks("Paying.\nFpython\nprice = 10\nF"))


def test_a_whole_block_runs_though_what_follows_was_cut_off():
    assert code("Fpython\ngo()\nF\nAnd then I", finish_reason="length").code == "go()"


def test_only_the_first_block_runs_and_invented_output_goes():
    parsed = code("Counting.\nFpython\nprint(n)\nF\nOutput: 12\nFpython\nfinish(12)\nF")
    assert (parsed.code, parsed.text) == ("print(n)", "Counting.")
    assert parsed.kept == ticks("Counting.\nFpython\nprint(n)\nF")
    assert "first" in parsed.note


def test_the_model_is_told_of_invented_output_but_not_of_a_closing_remark():
    assert "discarded" in code("Fpython\nprint(n)\nF\n**Output:** 12").note
    assert code("Fpython\nprint(n)\nF\nThis prints n.").note == ""


@pytest.mark.parametrize(
    "text",
    [
        "The total is 12.",
        "12",
        "Done",
        "Done (finally)",
        "Answer: f(x)",
        "It printed:\nF\nTotal: 12\nF",
        "You could run:\nFtext\ndf.drop(1)\nF\nI have not.",
        "You could run Fpython df.drop(1, inplace=True)F. I have not changed anything.",
        "analysis shows <reason>a rise</reason>",
        "Run:\nFbash\nls(1)\nF",
        "`Fmarkdown\nFpython\ngo()\nF\n`F",
    ],
)
def test_prose_is_an_answer(text):
    parsed = code(text)
    assert (parsed.code, parsed.problem) == (None, "")
    assert parsed.text == parsed.kept == ticks(text)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("I am hungry.\nme.go(1)", "me.go(1)"),
        ("I go:\n`me.go(1)`\nThat is all (for now).", "me.go(1)"),
        (
            "So:\n\nif me.x:\n    me.go(\n        1\n    )\n\nDone.",
            "if me.x:\n    me.go(\n        1\n    )",
        ),
        ("So:\nme.go(1)\nand if that fails\nme.go(2)", None),
        ("So:\nif me.x\n    me.go(1)", None),
        ("The formula is\nf(x)", None),
        ("I might call me.go(1) later.", None),
    ],
)
def test_whole_lines_of_code_among_prose_are_found_if_they_use_a_known_name(text, found):
    assert parse_code(Reply(text), "me: Resident  # you").code == found
    assert (
        parse_code(Reply(text.partition(")")[0] + ")", finish_reason="length"), "me: X").code
        is None
    )


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("I do nothing this turn", True),
        ("pass", True),
        ("It is late, so I’ll just wait for now.", True),
        ("**No action.** I am content.", True),
        ("I wait, then go to the Market.", False),
        ("I pass the salt.", False),
        ("I will not wait.", False),
        ("I would like a coin.", False),
    ],
)
def test_a_pass_is_told_from_a_wish_to_act(text, passes):
    assert is_pass(text, ["go", "give"]) is passes


def test_an_empty_block_is_a_problem():
    assert "empty" in code("Fpython\n\nF").problem


@pytest.mark.parametrize("parse", [parse_code, parse_json])
@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply(" \n"), "blank"),
        (Reply("", tool_calls=(ToolCall("search", "{}"),)), "tool call"),
        (Reply('<tool_call>\n{"name": "search"}\n</tool_call>'), "tool call"),
        (Reply("a" * (MAX_CHARACTERS + 1)), "1,000,000"),
    ],
    ids=["blank", "tool call", "tool call as text", "too long"],
)
def test_a_reply_with_nothing_to_run_says_why(parse, reply, cause):
    parsed = parse(reply)
    assert (parsed.code, parsed.data) == (None, None)
    assert cause in parsed.problem
    assert 0 < len(parsed.kept) < 100


def test_code_beside_a_tool_call_runs():
    parsed = code("Fpython\ngo()\nF", tool_calls=(ToolCall("search", "{}"),))
    assert parsed.code == "go()"
    assert "tool call" in parsed.note


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1}',
        'Fjson\r\n{"a": 1}\r\nF',
        'I pick {this}, not {}: {"a": 1}. Done {',
        '<think>{"a": 2}</think>{"a": 1}',
        '{"a": 2}</think>{"a": 1}',
        'Maybe {"a": "tw\n</think>\n{"a": 1}',
        '{"a": oops} I mean {"a": 1}',
    ],
)
def test_json_is_found_whatever_surrounds_it(text):
    parsed = data(text)
    assert (parsed.data, parsed.kept, parsed.problem) == ({"a": 1}, '{"a": 1}', "")


def test_json_strings_may_hold_tags_fences_and_braces():
    value = {"say": ticks('<think> } " F </think> 雨')}
    assert parse_json(Reply(json.dumps(value))).data == value


def test_only_the_first_object_is_used():
    parsed = data('Going.\nFjson\n{"a": 1}\nF\n{"a": 2}')
    assert (parsed.data, parsed.text) == ({"a": 1}, "Going.")
    assert "first" in parsed.note


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("I go home.", "no JSON object"),
        ("[1, 2]", "no JSON object"),
        ('{"do": {"a": 1}, "to": ', "not valid JSON"),
        ("""{'do': {"a": 1}}""", "not valid JSON"),
        ('{"a": NaN}', "out of range"),
        ('{"a": 1e999}', "out of range"),
        ('{"a": "\\ud83d"}', "out of range"),
        pytest.param('{"a":' * 5000 + "1" + "}" * 5000, "nested", id="deep"),
    ],
)
def test_what_is_not_a_json_object_is_a_problem(text, cause):
    parsed = data(text)
    assert parsed.data is None
    assert cause in parsed.problem


def test_json_that_was_cut_off_says_so():
    assert "cut off" in data('{"do": {"a": 1}, "coins": 10', finish_reason="length").problem


@pytest.mark.parametrize("text", ["", "a", "```", "a\n````\nb\n", "~~~\n```python\ngo()\n```"])
def test_fenced_text_cannot_close_its_fence(text):
    parsed = parse_code(Reply(f"{fenced(text, 'text')}\n{fenced('after()', 'python')}"))
    assert parsed.code == "after()"
    assert text in parsed.text


PIECES = ["```", "~~~", "python", "<think>", "</think>", "go()", "'''", '"a":', *'`"\\#{}[1\0']


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*PIECES, "\n", "\n", " "])), st.sampled_from(["stop", "length"]))
def test_any_reply_leaves_a_message_and_never_both_a_result_and_a_problem(pieces, finish_reason):
    reply = Reply("".join(pieces), finish_reason=finish_reason)
    as_code, as_json = parse_code(reply), parse_json(reply)
    assert as_code.kept.strip() and as_json.kept.strip()
    assert as_code.code is None or not as_code.problem
    assert (as_json.data is None) == bool(as_json.problem)
