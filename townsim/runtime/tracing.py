"""OpenTelemetry spans. Until `instrument` is called there are none, and nothing is imported."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from townsim import protocol as p
from townsim.errors import UsageError
from townsim.state.codec.encoding import valid_text
from townsim.storage.journal import JournalRecord

Attributes = Mapping[str, Any]
_SCHEMA = "https://opentelemetry.io/schemas/1.41.0"


class _Tracing(NamedTuple):
    """What `instrument` was given."""

    api: Any
    """The module `opentelemetry.trace`."""
    tracer: Any
    content: bool


_tracing: _Tracing | None = None


def instrument(provider: Any = None, *, content: bool = False) -> AbstractContextManager[object]:
    """From now on, make OpenTelemetry spans for runs, ticks, stages, model calls, cells and tools.

    `provider` is a `TracerProvider`; by default, the global one. Only with `content` do spans hold
    prompts, replies, code, output and the text of errors. In a `with` statement, tracing ends with
    the block.
    """
    global _tracing
    try:
        from opentelemetry import trace
    except ImportError:
        raise UsageError("tracing needs an extra: pip install 'townsim[tracing]'.") from None
    if provider is not None and not isinstance(provider, trace.TracerProvider):
        raise UsageError(f"provider must be a TracerProvider, not {provider!r:.60}.")
    if type(content) is not bool:
        raise UsageError(f"content must be True or False, not {content!r:.60}.")
    tracer = trace.get_tracer("townsim", tracer_provider=provider, schema_url=_SCHEMA)
    before, _tracing = _tracing, _Tracing(trace, tracer, content)

    def end() -> None:
        global _tracing
        _tracing = before

    ending = ExitStack()
    ending.callback(end)
    return ending


def is_tracing() -> bool:
    return _tracing is not None


def _present(attributes: Attributes) -> dict[str, Any]:
    """Without those that are None, and with text that an exporter can encode."""
    found = ((name, value) for name, value in attributes.items() if value is not None)
    return {name: valid_text(x) if isinstance(x, str) else x for name, x in found}


class Span:
    """A span that has begun. This base class is one that records nothing."""

    wants_content = False

    def set(self, attributes: Attributes) -> None:
        """Add attributes that hold none of the user's data."""

    def set_content(self, attributes: Attributes) -> None:
        """Add attributes that are recorded only if the user has asked for content."""

    def add_event(self, name: str, attributes: Attributes) -> None: ...

    def fail(self, kind: str, message: str) -> None:
        """Mark it as an error. The message counts as content, since it can quote data."""


class _OpenSpan(Span):
    """A span that is recorded."""

    def __init__(
        self, tracing: _Tracing, name: str, attributes: Attributes, kind: str, began: int | None
    ) -> None:
        self._api = tracing.api
        self._span = tracing.tracer.start_span(
            valid_text(name),
            kind=tracing.api.SpanKind[kind],
            attributes=_present(attributes),
            start_time=began,
        )
        self.wants_content = tracing.content and self._span.is_recording()

    def set(self, attributes: Attributes) -> None:
        self._span.set_attributes(_present(attributes))

    def set_content(self, attributes: Attributes) -> None:
        if self.wants_content:
            self.set(attributes)

    def add_event(self, name: str, attributes: Attributes) -> None:
        self._span.add_event(name, _present(attributes))

    def fail(self, kind: str, message: str) -> None:
        self.set({"error.type": kind})
        description = valid_text(message) if self.wants_content else None
        self._span.set_status(self._api.StatusCode.ERROR, description)

    def as_parent(self) -> AbstractContextManager[object]:
        """Make it the current span, for the user's own spans too."""
        using: AbstractContextManager[object] = self._api.use_span(
            self._span, record_exception=False, set_status_on_exception=False
        )
        return using

    def end(self, at: int | None = None) -> None:
        self._span.end(at)


_NO_SPAN = nullcontext(Span())


def span(name: str, attributes: Attributes, kind: str = "INTERNAL") -> AbstractContextManager[Span]:
    """A span that lasts as long as a block, and fails if the block raises."""
    if _tracing is None:
        return _NO_SPAN
    return _lasting(_OpenSpan(_tracing, name, attributes, kind, None))


@contextmanager
def _lasting(opened: _OpenSpan) -> Iterator[Span]:
    try:
        with opened.as_parent():
            yield opened
    except BaseException as error:
        opened.fail(type(error).__name__, str(error))
        raise
    finally:
        opened.end()


def operation(
    name: str, subject: str, attributes: Attributes, kind: str = "INTERNAL"
) -> AbstractContextManager[Span]:
    """A span for one of the operations that the GenAI conventions name, such as `chat`."""
    return span(f"{name} {subject}", {"gen_ai.operation.name": name, **attributes}, kind)


def workflow(name: str, run_file: object) -> AbstractContextManager[Span]:
    """The span of one run of a simulation or a pipeline."""
    attributes = {"gen_ai.workflow.name": name, "townsim.run.file": str(run_file)}
    return operation("invoke_workflow", name, attributes)


class CellSpans:
    """The spans of one runtime's cells. That of a cell which calls out stays open meanwhile."""

    def __init__(self) -> None:
        self._waiting: dict[int, _OpenSpan] = {}

    def note(self, records: Sequence[JournalRecord], began: int) -> None:
        """Begin and end the spans of a batch, which was submitted at `began` nanoseconds."""
        if _tracing is None and not self._waiting:
            return
        ended = time.time_ns()
        for record in records:
            entry, outcome, opened = record.entry, record.outcome, None
            if isinstance(entry, p.ResumeCell):
                opened = self._waiting.pop(entry.cell, None)
            elif isinstance(entry, p.Cell | p.Reveal) and _tracing is not None:
                attributes = {
                    "townsim.session": entry.session,
                    "townsim.cell.number": record.number,
                    "townsim.cell.batch_size": len(records),
                }
                opened = _OpenSpan(_tracing, f"cell {entry.session}", attributes, "INTERNAL", began)
                opened.set_content({"townsim.cell.code": entry.source})
            if opened is None:
                continue
            if isinstance(outcome.value, p.CallOut):
                self._waiting[outcome.value.cell] = opened
                continue
            opened.set_content({"townsim.cell.output": outcome.output})
            if outcome.failure is not None:
                opened.fail(outcome.failure.kind, outcome.failure.message)
            opened.end(ended)

    def as_parent(self, cell: int) -> AbstractContextManager[object]:
        opened = self._waiting.get(cell)
        return _NO_SPAN if opened is None else opened.as_parent()
