"""Feeding a command its input, and leaving what it does not read to the next reader."""

import contextlib
import os
import select
import stat
from collections.abc import Callable, Iterator

from ..backend import Sandbox
from .pipes import is_readable, read_block, waiting_bytes
from .shared_input import SharedInput

_SOONEST_MS, _LATEST_MS = 1, 20
_LONGEST_LINE = 4096


class InputFeed:
    """Carries bytes, or what arrives on a descriptor, to the command's stdin."""

    def __init__(
        self, stdin: bytes | int, sandbox: Sandbox, on_read: Callable[[bytes], bytes], *, pty: bool
    ) -> None:
        """`on_read` gives what to pass on of the bytes that were taken from a descriptor."""
        self._sandbox, self._on_read, self._pty = sandbox, on_read, pty
        self.on_copied: Callable[[bytes], object] = lambda _: None
        """Is told in its place of a shared pipe's bytes, which are passed on as they are."""
        self._source = stdin if isinstance(stdin, int) else None
        self._pending = memoryview(b"" if isinstance(stdin, int) else stdin)
        self._target: int | None = sandbox.pipes.input
        self._written, self._pause_ms, self._has_copied = 0, _SOONEST_MS, False
        self._shared = None if self._source is None else SharedInput.of(self._source)
        is_file = self._source is not None and stat.S_ISREG(os.fstat(self._source).st_mode)
        self._file = self._source if is_file else None
        sandbox.pipes.has_input = bool(self._pending) or not _is_null(self._source)

    def close(self) -> None:
        if self._shared:
            self._shared.close()

    @property
    def timeout_ms(self) -> int | None:
        """Nothing tells that the command has read, and a full source waits for just that."""
        return self._pause_ms if self._shared and self._shared.ahead else None

    def awaited(self, *, may_read: bool) -> Iterator[tuple[int, int]]:
        """The descriptors to poll, each with its events."""
        if self._target is not None and not self._pending and self._source is None:
            self._close_target()
        if self._target is None:
            return
        if self._pending:
            yield self._target, select.POLLOUT
        # A terminal is always read, or a command that takes no input would shut out Ctrl-C.
        if self._source is not None and may_read and (self._pty or not self._pending):
            yield self._shared.fd if self._shared else self._source, select.POLLIN

    def serve(self, ready: set[int]) -> None:
        if self._source is not None and self._source in ready:
            self._add(data := read_block(self._source), self._on_read(data) if data else b"")
        self._write()
        if self._shared and not self._pending:
            self._follow(self._shared, has_arrivals=self._shared.fd in ready)

    def _follow(self, shared: SharedInput, *, has_arrivals: bool) -> None:
        if ahead := shared.ahead:
            shared.consume(self._sandbox.input_taken(self._written))
        has_read = shared.ahead < ahead
        self._pause_ms = _SOONEST_MS if has_read else min(self._pause_ms * 2, _LATEST_MS)
        if self._source is not None and (has_arrivals or has_read or self._has_copied):
            self._add(data := shared.copy_more(), data or b"")
            if data:
                self.on_copied(data)
            self._has_copied = bool(data)  # Its end may have come with it.
            self._write()

    @property
    def has_source(self) -> bool:
        return self._source is not None

    def take_line(self) -> None:
        """Pass on what has been typed, up to the end of its first line."""
        source, line = self._source, b""
        while source is not None and len(line) < _LONGEST_LINE and is_readable(source):
            if not (keys := read_block(source, 1 if self._pty else _LONGEST_LINE)):
                self._add(keys, b"")
                break
            line += keys
            if keys[-1] in b"\n\x04" or not self._pty:
                break
        self.give(line)

    def take_held_keys(self) -> None:
        """The terminal has made a newline of each Enter among them, which is undone."""
        with contextlib.suppress(OSError):
            if self._source is not None and (count := waiting_bytes(self._source)):
                self.give((read_block(self._source, count) or b"").replace(b"\n", b"\r"))

    def give(self, keys: bytes) -> None:
        if keys:
            self._add(keys, self._on_read(keys))
            self._write()

    def leave_rest(self) -> None:
        """Once the command is dead."""
        taken = min(max(self._sandbox.input_taken(self._written), 0), self._written)
        if self._shared:
            self._shared.consume(taken)
        elif self._file is not None:
            with contextlib.suppress(OSError):
                os.lseek(self._file, taken - self._written - len(self._pending), os.SEEK_CUR)

    def _add(self, read: bytes | None, passed: bytes) -> None:
        if read == b"":
            self._source = None
        elif passed:
            self._pending = memoryview(bytes(self._pending) + passed)
            self._pause_ms = _SOONEST_MS

    def _write(self) -> None:
        if self._target is None or not self._pending:
            return
        try:
            count = os.write(self._target, self._pending)
        except BlockingIOError:
            return
        except OSError:
            self._close_target()
            return
        self._pending, self._written = self._pending[count:], self._written + count

    def _close_target(self) -> None:
        if self._target is not None:
            self._sandbox.pipes.close_fd(self._target)
        self._target = None


def _is_null(source: int | None) -> bool:
    return source is None or os.fstat(source).st_rdev == os.stat(os.devnull).st_rdev
