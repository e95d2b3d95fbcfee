"""Feeding a call's stdin from an iterable or a file, as fast as the command reads.

Guarantees: if the source fails, the command never sees the end of its input, and is stopped.
"""

import contextlib
import io
import os
import select
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from fumehood.approvals import shortened
from fumehood.runtime.gate import Gate, Request
from fumehood.runtime.result import Outcome, Result

from .interrupts import call_until

_BLOCK = 1 << 16
_POLL_SECONDS = 0.05


def call_with_input(
    gate: Gate, request: Request, source: Iterable[bytes], stop: threading.Event
) -> Result:
    with contextlib.closing(_Pipe(source)) as pipe:
        request = replace(request, streams=replace(request.streams, stdin=pipe.fd))
        result = call_until(gate, request, lambda: stop.is_set() or pipe.error is not None)
    if pipe.error is None or result.outcome is not Outcome.INTERRUPTED:
        return result
    cause = shortened(gate.state.redactor.text(repr(pipe.error)), 300)
    message = f"reading its input failed with {cause}, so it was {result.message}"
    return replace(result, outcome=Outcome.FAILED, message=message)


class _Pipe:
    """A pipe that a thread fills. Nobody waits for that thread, since the source may block."""

    def __init__(self, source: Iterable[bytes]) -> None:
        self.error: BaseException | None = None
        self._ended = threading.Event()
        self.fd, writer = os.pipe()
        threading.Thread(target=self._fill, args=(source, writer), daemon=True).start()

    def close(self) -> None:
        self._ended.set()
        os.close(self.fd)

    def _fill(self, source: Iterable[bytes], writer: int) -> None:
        try:
            for block in self._blocks(source):
                rest = memoryview(block).cast("B")
                with contextlib.suppress(BrokenPipeError):
                    while rest:
                        rest = rest[os.write(writer, rest) :]
                if rest or self._ended.is_set():
                    break
        except BaseException as error:
            self.error = error
            self._ended.wait()
        finally:
            os.close(writer)

    def _blocks(self, source: Iterable[bytes]) -> Iterator[bytes]:
        if isinstance(source, io.BufferedReader) and isinstance(source.raw, io.FileIO):
            return self._polled(source)
        read = getattr(source, "read1", None) or getattr(source, "read", None)
        return iter(partial(read, _BLOCK), b"") if read else iter(source)

    def _polled(self, file: io.BufferedReader) -> Iterator[bytes]:
        """A read that outlived the call would take the next reader's data, and hold its lock."""
        fd, was_blocking = file.fileno(), os.get_blocking(file.fileno())
        os.set_blocking(fd, False)
        try:
            buffered = file.read1()
        finally:
            os.set_blocking(fd, was_blocking)
        yield buffered
        waiter = select.poll()
        waiter.register(fd, select.POLLIN)
        while not self._ended.is_set():
            if waiter.poll(_POLL_SECONDS * 1000) and not self._ended.is_set():
                if not (block := file.read1(_BLOCK)):
                    return
                yield block
