"""Costs, against list prices worked out by hand. No model here is a language model."""

import subprocess
import sys
from importlib.metadata import version

import pytest

import townsim
from townsim import Agent, Budget, OpenAIModel, Reply, Runtime, ScriptedModel, Usage, UsageError
from townsim.agents.models.prices import pricing_of, read_prices

CALL = Usage(
    calls=1,
    prompt_tokens=1_000,
    cached_tokens=600,
    cache_write_tokens=100,
    completion_tokens=200,
    reasoning_tokens=150,
)


def paid(prices=None, usage=CALL):
    model = ScriptedModel(lambda request: Reply("```python\nfinish(1)\n```", usage=usage))
    model.prices = prices
    return model


def test_each_kind_of_token_has_its_own_price():
    own = {"input": 2, "output": 10, "cached_input": 0.5, "cache_write": 3, "reasoning": 20}
    assert read_prices(own)(CALL) == pytest.approx((600 + 300 + 300 + 500 + 3_000) / 1e6)
    assert read_prices({"input": 2, "output": 10})(CALL) == pytest.approx(4_000 / 1e6)
    listed = read_prices("anthropic/claude-sonnet-4-5")  # 3, 0.30, 3.75 and 15 dollars
    assert listed(CALL) == pytest.approx((900 + 180 + 375 + 3_000) / 1e6)
    assert listed(Usage(prompt_tokens=10, cached_tokens=99)) == pytest.approx(3 / 1e6)


def test_the_table_goes_by_the_server_and_not_by_the_name_alone():
    def pricing(name, url):
        return pricing_of(OpenAIModel(name, base_url=url, api_key=""))

    million = Usage(prompt_tokens=1_000_000)
    assert pricing("gpt-4.1-mini", "https://api.openai.com/v1")(million) == pytest.approx(0.4)
    assert pricing("gpt-4.1-mini", "http://127.0.0.1:8080/v1") is None
    assert pricing("no-such-model", "https://api.openai.com/v1") is None


def test_an_answer_has_its_cost_and_an_unknown_price_is_not_zero():
    with Runtime("inline") as runtime:

        def cost(name, model, **options):
            return Agent(name, model=model, runtime=runtime, **options).run("Go.").cost

        assert cost("a", paid({"input": 2, "output": 10})) == pytest.approx(0.004)
        assert cost("b", paid({"input": 0, "output": 0})) == 0
        assert cost("c", paid()) is None
        assert cost("d", paid(usage=Usage(calls=1, prompt_tokens=5, cost=7.0))) == 7
        budget = Budget(input_price=1, output_price=1)
        assert cost("e", paid("openai/gpt-4.1"), budget=budget) == pytest.approx(0.0012)
        with pytest.raises(UsageError, match="price of scripted is unknown"):
            cost("f", paid(), budget=Budget(cost=1))
        with pytest.raises(UsageError, match="for a Simulation"):
            cost("g", paid(), budget=Budget(calls=1, whole_run=True))
    known = Usage(calls=1, prompt_tokens=5, cost=7.0)
    assert ((Usage() + known + Usage(calls=1)).cost, (known + CALL).cost) == (7, None)


def test_the_version_is_there_and_is_read_only_when_asked_for():
    assert townsim.__version__ == version("townsim")
    program = "import sys, townsim; print({'importlib.metadata', 'genai_prices'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
