"""The audit log as OpenTelemetry spans: one trace for each call.

Ids come from the log, so a span that is sent twice is the same span.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, count
from fumehood.sandbox import user_name

from .audit_filter import Entry, verdict_of

_BATCH = 256
_MAX_RUNNING = 1000
_MAX_CHARACTERS = 4096
_MAX_ITEMS = 100
_OMITTED_KEYS = ("version", "id", "time", "event", "previous")
_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


def export(entries: Iterable[Entry], endpoint: str | None) -> int:
    if not endpoint and not any(map(os.environ.get, _VARIABLES)):
        raise FumehoodError("no collector is named", fix=f"give its URL, or set {_VARIABLES[1]}")
    if endpoint:
        if not re.match(r"https?://(\w|\[[0-9a-fA-F:]+\])", endpoint):
            raise FumehoodError(f"{endpoint!r} is not an http:// or https:// URL")
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = endpoint.rstrip("/") + "/v1/traces"
    exporter, spans, sent = OTLPSpanExporter(endpoint), _spans(entries), 0
    try:
        while batch := list(islice(spans, _BATCH)):
            if exporter.export(batch) is not SpanExportResult.SUCCESS:
                message = f"the collector took {count(sent, 'span')}, and no more"
                raise FumehoodError(message, Outcome.FAILED, "see that it takes OTLP over HTTP")
            sent += len(batch)
    finally:
        exporter.shutdown()  # type: ignore[no-untyped-call]
    return sent


def _spans(entries: Iterable[Entry]) -> Iterator[ReadableSpan]:
    machine = {"host.name": os.uname().nodename, "user.name": user_name()}
    resource = Resource.create({"service.name": "fumehood", **machine})
    running: dict[str, Entry] = {}
    for entry in entries:
        if entry["event"] == "call":
            running[entry["call"]] = entry
            if len(running) > _MAX_RUNNING:  # It was killed, and will never have an outcome.
                yield _span(resource, running.pop(next(iter(running))))
        elif entry["event"] == "outcome":
            yield _span(resource, running.pop(entry["call"], entry), entry)
        else:
            yield _span(resource, entry)
    yield from (_span(resource, entry) for entry in running.values())


def _span(resource: Resource, first: Entry, last: Entry | None = None) -> ReadableSpan:
    last, call = last or first, first.get("call")
    is_call = first["event"] in ("call", "outcome")
    trace = call or first["id"]
    fields = last | first | {"hash": last["hash"], "verdict": verdict_of(last)}
    failed = last.get("outcome") not in (None, Outcome.APPLIED, Outcome.HELD)
    return ReadableSpan(
        name="fumehood " + ("call" if is_call else first["event"]),
        context=_context(trace, trace if is_call else first["id"]),
        parent=_context(trace, trace) if call and not is_call else None,
        resource=resource,
        attributes={
            f"fumehood.{key}": _attribute(value)
            for key, value in fields.items()
            if key not in _OMITTED_KEYS and value not in (None, "", [], {})
        },
        status=Status(StatusCode.ERROR, last["outcome"]) if failed else Status(),
        start_time=_nanoseconds(first),
        end_time=_nanoseconds(last),
        instrumentation_scope=InstrumentationScope("fumehood"),
    )


def _context(trace: str, span: str) -> SpanContext:
    def number(text: str, size: int) -> int:
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:size])

    return SpanContext(number(trace, 16), number(span, 8), False, TraceFlags(TraceFlags.SAMPLED))


def _nanoseconds(entry: Entry) -> int:
    return round(datetime.fromisoformat(entry["time"]).timestamp() * 1000) * 10**6


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return [_text(item) for item in value[:_MAX_ITEMS]]
    return value if isinstance(value, int | float) else _text(value)


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text[:_MAX_CHARACTERS].encode(errors="backslashreplace").decode()  # OTLP is UTF-8.
