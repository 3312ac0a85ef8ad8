"""Turns the model flags into models, and counts their calls as they happen."""

import logging
import re
from dataclasses import dataclass, replace

from townsim.agents.model import Reply, Request, Usage
from townsim.agents.openai_model import OpenAIModel
from townsim.agents.replies import parse_code
from townsim.cli.options import REASONING_REPLY_TOKENS, REPLY_TOKENS
from townsim.errors import ModelError, ModelUnavailable, UsageError
from townsim.state.world import Character

_log = logging.getLogger("townsim.models")
# Before its first `=`, a model's own name has a path, a tag or a query, and a character's has none.
_FOR_SOME = re.compile(r"([^=:/@?]*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class ModelFlags:
    models: list[str]
    base_url: str | None
    temperature: float | None
    reply_tokens: int | None

    def names(self) -> dict[str, str]:
        """The model's name for each character or kind that is given one."""
        names: dict[str, str] = {}
        for flag in self.models:
            parts = _FOR_SOME.fullmatch(flag)
            who, name = (part.strip() for part in (parts.groups() if parts else ("", flag)))
            if not name:
                raise UsageError(f"--model takes NAME or WHO=NAME, not {flag!r}.")
            if (first := names.setdefault(who or Character.__name__, name)) != name:
                raise UsageError(
                    f"--model gives {who or 'everyone'} both {first} and {name}. "
                    "Use WHO=NAME for one character or kind."
                )
        return names


class MeteredModel(OpenAIModel):
    """Keeps count. Unless the flags set a length, replies are short until it is seen to reason."""

    def __init__(self, name: str, flags: ModelFlags) -> None:
        super().__init__(
            name,
            base_url=flags.base_url,
            temperature=flags.temperature,
            max_tokens=flags.reply_tokens or REPLY_TOKENS,
        )
        self._may_grow = flags.reply_tokens is None
        self.usage = Usage()
        self.waiting = 0
        self.refusals = 0
        self.cut_off = 0
        self.last_error: ModelError | None = None

    async def complete(self, request: Request) -> Reply:
        may_grow = self._may_grow
        reply = await self._counted(request)
        if may_grow and reply.finish_reason == "length" and _was_reasoning(reply):
            if self._may_grow:
                self._may_grow = False
                self.settings["max_tokens"] = REASONING_REPLY_TOKENS
                _log.warning(
                    "%s reasons at length, so its replies may now take %d tokens (--reply-tokens)",
                    self.name,
                    REASONING_REPLY_TOKENS,
                )
            whole = await self._counted(request)
            reply = replace(whole, usage=reply.usage + whole.usage)
        self.cut_off += reply.finish_reason == "length"
        return reply

    async def _counted(self, request: Request) -> Reply:
        self.waiting += 1
        try:
            reply = await super().complete(request)
        except ModelError as error:
            self.refusals += not isinstance(error, ModelUnavailable)
            self.last_error = error
            raise
        finally:
            self.waiting -= 1
        self.usage += reply.usage
        return reply


def _was_reasoning(reply: Reply) -> bool:
    """Some servers hide the reasoning, and then the reply is blank."""
    return not reply.text.strip() or bool(parse_code(reply).reasoning)


class Models:
    """The models of one command. `cast` is what a Simulation takes as its `model`."""

    def __init__(self, flags: ModelFlags | None = None) -> None:
        self.all: list[MeteredModel] = []
        self.cast: dict[str, MeteredModel] = {}
        if flags is not None:
            names = flags.names()
            if flags.base_url is not None and not names:
                raise UsageError("--base-url needs --model NAME: which of the server's models?")
            by_name = {name: MeteredModel(name, flags) for name in dict.fromkeys(names.values())}
            self.all = list(by_name.values())
            self.cast = {who: by_name[name] for who, name in names.items()}

    @property
    def usage(self) -> Usage:
        return sum((model.usage for model in self.all), Usage())

    @property
    def calls(self) -> int:
        """Requests that a server replied to or refused."""
        return sum(model.usage.calls + model.refusals for model in self.all)

    @property
    def waiting(self) -> int:
        return sum(model.waiting for model in self.all)

    @property
    def cut_off(self) -> int:
        return sum(model.cut_off for model in self.all)

    def check_answered(self, patience: int = 0) -> None:
        """A model that has never replied is a mistake, once it is unavailable or has refused more
        than `patience` calls."""
        for model in self.all:
            if model.last_error is not None and not model.usage.calls:
                if isinstance(model.last_error, ModelUnavailable):
                    raise UsageError(str(model.last_error))
                if model.refusals > patience:
                    raise UsageError(f"no call has succeeded: {model.last_error}")
