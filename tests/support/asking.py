"""Puts single requests to a model, for the tests of OpenAIModel."""

import asyncio

from townsim.agents.models.base import Message, Request
from townsim.agents.models.openai import OpenAIModel


def request(text="hi", **fields):
    return Request(**{"messages": (Message("user", text),), **fields})


def ask(model, text="hi", **fields):
    return asyncio.run(model.complete(request(text, **fields)))


def ask_all(models):
    async def together():
        calls = [model.complete(request()) for model in models]
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(together())


def on(server, **options):
    return OpenAIModel("fake", base_url=server.url, **options)
