"""The default cap on a reply's length: short, until the model is seen to reason."""

from dataclasses import replace
from typing import Any

from townsim.agents.models import REPLY_TOKENS
from townsim.agents.models.base import Model, ModelWrapper, Reply, Request
from townsim.agents.parsing import parse_code


class ReplyCapModel(ModelWrapper):
    """A wrapper that repeats a call with a larger cap if reasoning used up the short one.

    `spec` is that of the `NamedModel` inside, which takes its cap from the key `reasons`. A budget
    goes between the two, so that it counts both calls.
    """

    def __init__(self, inner: Model, spec: dict[str, Any]) -> None:
        super().__init__(inner)
        self._spec = spec

    @property
    def is_raised(self) -> bool:
        return bool(self._spec.get("reasons"))

    async def complete(self, request: Request) -> Reply:
        is_short = self._spec.get("reasons") is False
        reply = await self.inner.complete(request)
        if not (is_short and _ran_out_reasoning(reply)):
            return reply
        if not self._spec["reasons"]:  # another call may have raised it meanwhile
            self.raise_cap()
        whole = await self.inner.complete(request)
        return replace(whole, usage=reply.usage + whole.usage)

    def raise_cap(self) -> None:
        self._spec["reasons"] = True


def _ran_out_reasoning(reply: Reply) -> bool:
    """Whether reasoning, shown or hidden, took room from a reply that was then cut off."""
    usage = reply.usage
    # Some servers report a reply that used the whole cap on reasoning as an ordinary one.
    is_blank = not (reply.text.strip() or reply.tool_calls)
    if reply.finish_reason != "length" and not (
        is_blank and usage.completion_tokens >= REPLY_TOKENS
    ):
        return False
    shown = reply.text + "".join(call.name + call.arguments for call in reply.tool_calls)
    # No token is shorter than a byte, and few are shorter than two.
    is_hidden = (
        usage.reasoning_tokens
        or usage.completion_tokens > len(shown.encode(errors="replace")) * 2 / 3
    )
    return bool(is_blank or is_hidden or parse_code(reply).reasoning)
