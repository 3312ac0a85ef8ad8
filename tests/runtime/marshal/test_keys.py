"""A model's key does not reach a kernel or a run file unnoticed."""

from types import SimpleNamespace

from townsim import OpenAIModel, Runtime


def test_an_injected_object_that_holds_a_models_key_is_warned_of_once(caplog):
    key = "sk-held-by-a-toolkit"
    model = OpenAIModel("m", base_url="http://127.0.0.1:9/v1", api_key=key)
    with Runtime("inline", path="shop.db") as runtime:
        runtime.inject("plain", SimpleNamespace(name=model.name))
        assert not caplog.text
        for name in ("first", "second"):
            runtime.inject(name, SimpleNamespace(model=model))
    assert caplog.text.count("holds a model's API key") == 1
    assert key not in caplog.text
