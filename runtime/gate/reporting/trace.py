"""What a call has done so far, which is told however the call ends."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from fumehood.credentials import EAGER, Redactor, Stream
from fumehood.runtime.host.output import Output
from fumehood.runtime.result import Denial, Result, hosts_of, listed
from fumehood.sandbox import Streams

from ..confining.egress import EgressAuthorizer
from ..request import InProcessTool

REDACTED = "a secret's value was redacted from the output. Files keep their real content."


class Trace:
    """The output, denials and notes of one call."""

    def __init__(self, streams: Streams, redactor: Redactor) -> None:
        self._outputs = Output(streams.stdout), Output(streams.stderr)
        # A typed letter must echo at once, even if a secret starts with it.
        self._filters = [Stream(redactor, eager=EAGER if streams.pty else 0) for _ in self._outputs]
        self.streams = replace(
            streams, stdout=self._sink(0), stderr=self._sink(1), on_quiet=self._release
        )
        """The caller's, with known secrets taken out of the output, and a part of it kept."""
        self.egress: EgressAuthorizer | None = None
        self.denials: list[Denial] = []
        self.notes: list[str] = []
        self._status: int | None = None

    def _sink(self, number: int) -> Callable[[bytes], None]:
        def sink(data: bytes) -> None:
            if passed := self._filters[number].feed(data):
                self._outputs[number](passed)

        return sink

    def _release(self) -> None:
        for stream, output in zip(self._filters, self._outputs, strict=True):
            if start := stream.release():
                with contextlib.suppress(BrokenPipeError):
                    output(start)

    def ran(self, status: int | None) -> bytes:
        """The command has ended. Returns what was kept of both its streams."""
        self._status = status
        for stream, output in zip(self._filters, self._outputs, strict=True):
            if rest := stream.flush():
                with contextlib.suppress(BrokenPipeError):
                    output(rest)
        if any(stream.has_redacted for stream in self._filters):
            self.notes.append(REDACTED)
        if self.egress:
            self.egress.ended.set()
        return b"\n".join(map(bytes, self._outputs))

    def run(self, tool: InProcessTool) -> Result:
        result = tool(self.streams.stdout)
        self.ran(result.status)
        return result

    def _all_denials(self) -> Iterator[Denial]:
        yield from list(self.egress.denials) if self.egress else ()
        yield from self.denials

    def reached(self) -> list[str]:
        if not (egress := self.egress):
            return []
        return sorted({*(each.host for each in egress.connections), *egress.ssh_aliases.copy()})

    def remarks(self) -> list[str]:
        """For whoever is asked about the call's changes."""
        hosts = hosts_of(self.egress.connections) if self.egress else ()
        reached = [f"It has reached {listed(hosts, 10)}."] if hosts else []
        return reached + [f"Blocked: {denial.sentence}" for denial in self._all_denials()][:5]

    def completed(self, result: Result) -> Result:
        if egress := self.egress:
            egress.ended.set()
        return replace(
            result,
            status=self._status,
            stdout=bytes(self._outputs[0]),
            stderr=bytes(self._outputs[1]),
            denials=(*result.denials, *self._all_denials()),
            notes=(*self.notes, *(list(egress.notes) if egress else ()), *result.notes),
            connections=egress.connections if egress else result.connections,
        )
