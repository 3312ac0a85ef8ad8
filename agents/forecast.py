"""Guesses what the coming ticks will cost."""

from townsim.agents.mind import WINDOW
from townsim.agents.model import Message, Request, Usage, estimate_usage

_REPLY_TOKENS = 60
_FEEDBACK_TOKENS = 30


def forecast(request: Request, agents: int, ticks: int) -> Usage:
    """One call for each agent and tick, with prompts that grow from this one up to the window."""

    def tokens(*messages: Message) -> int:
        return estimate_usage(Request(messages=messages), "").prompt_tokens

    system, *history, news = request.messages
    fixed, so_far = tokens(system, news), tokens(*history)
    growth = tokens(news) + _REPLY_TOKENS + _FEEDBACK_TOKENS
    # A full history is cut by half, so it is three quarters full on average.
    settled = tokens(Message("user", " " * WINDOW)) * 3 // 4
    growing = min(ticks, max(0, (settled - so_far) // growth))
    past = growing * so_far + growth * growing * (growing - 1) // 2 + (ticks - growing) * settled
    return Usage(
        calls=agents * ticks,
        prompt_tokens=agents * (ticks * fixed + past),
        completion_tokens=agents * ticks * _REPLY_TOKENS,
        estimated=True,
    )
