"""A model whose replies are written in advance, for tests and demos."""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from townsim.agents.model import Reply, Request, with_usage
from townsim.errors import ModelError, UsageError

_Line = str | Reply | Exception
_Function = Callable[[Request], str | Reply | Awaitable[str | Reply]]


class ScriptedModel:
    """Gives the replies that it was handed. No language model is involved.

    `replies` is a sequence that is given out in order (an exception in it is raised), a mapping
    from an agent's name to such a sequence, or a function of the request, sync or async.
    `requests` lists what the model was asked.
    """

    name = "scripted"
    scripted = True

    def __init__(self, replies: Sequence[_Line] | Mapping[str, Sequence[_Line]] | _Function):
        self.requests: list[Request] = []
        self._script: deque[_Line] | dict[str, deque[_Line]] | _Function
        if callable(replies):
            self._script = replies
        elif isinstance(replies, Mapping):
            self._script = {agent: _queue(lines) for agent, lines in replies.items()}
        else:
            self._script = _queue(replies)

    async def complete(self, request: Request) -> Reply:
        self.requests.append(request)
        line = await self._next(request)
        if isinstance(line, Exception):
            raise line
        reply = Reply(line) if isinstance(line, str) else line
        if not isinstance(reply, Reply):
            raise ModelError(
                f"the scripted model's function returned {type(reply).__name__}: "
                "return a str or a Reply"
            )
        if request.on_text and reply.text:
            request.on_text(reply.text)
        return with_usage(request, reply)

    async def _next(self, request: Request) -> _Line:
        script = self._script
        if callable(script):
            line = script(request)
            return await line if inspect.isawaitable(line) else line
        if isinstance(script, dict):
            if request.agent not in script:
                raise ModelError(
                    f"the scripted model has no replies for {request.agent!r}, only for "
                    f"{', '.join(map(repr, script)) or 'nobody'}"
                )
            script = script[request.agent]
        if not script:
            asker = f" for {request.agent!r}" if request.agent else ""
            raise ModelError(
                f"the scripted model ran out of replies{asker} at request {len(self.requests)}"
            )
        return script.popleft()


def _queue(lines: Iterable[_Line]) -> deque[_Line]:
    if isinstance(lines, str) or not isinstance(lines, Iterable):
        raise UsageError(
            f"ScriptedModel needs a list of replies, not {type(lines).__name__}: write [reply]"
        )
    queue = deque(lines)
    for line in queue:
        if not isinstance(line, _Line):
            raise UsageError(
                f"a scripted reply is a str, a Reply or an exception, not {type(line).__name__}"
            )
    return queue
