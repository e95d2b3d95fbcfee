"""One HTTP/2 connection, to a client or to a server.

Guarantees: a stream holds at most its window of unread data, and never holds up another; and a
peer that does not read is not read from.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes

from ..contract import Headers
from ..exchange import MAX_HEAD
from ..stream import ByteStream

MAX_STREAMS = 100
_WINDOW = 1 << 19
_FRAME = 1 << 16
_BACKLOG = 1 << 18
_MAX_UNREAD_HEADS = 16
_HEADS = (
    events.RequestReceived,
    events.InformationalResponseReceived,
    events.ResponseReceived,
)


class _Connection(H2Connection):
    """After a GOAWAY the open streams may finish (RFC 9113, 6.8), which h2 does not provide for."""

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


def _tidied(headers: Headers) -> Headers:
    return [(name.lower(), value.strip(b" \t")) for name, value in headers]


class Inbox:
    """What has arrived on a stream, and has not been read."""

    def __init__(self) -> None:
        self.heads: deque[tuple[Headers, bool]] = deque()
        """Each with whether it ends the stream."""
        self.data = bytearray()
        self.trailers: Headers = ()
        self.credit = 0
        """How much of its window the peer gets back once `data` is read."""
        self.ended = False
        self.reset: int | None = None
        self.changed = asyncio.Event()

    def break_off(self, code: int) -> None:
        self.reset = code if self.reset is None else self.reset
        self.changed.set()


class Session:
    """Reads frames into the streams' inboxes, and writes what the streams send."""

    def __init__(self, stream: ByteStream, *, client_side: bool) -> None:
        self._stream = stream
        # h11 validates headers. h2 would end the connection, over as little as a trailing space.
        self.h2 = _Connection(
            H2Configuration(
                client_side, validate_inbound_headers=False, validate_outbound_headers=False
            )
        )
        # In Python, Huffman coding costs more time than its bytes would.
        self.h2.encoder.encode = partial(self.h2.encoder.encode, huffman=False)  # type: ignore[method-assign]
        self.inboxes: dict[int, Inbox] = {}
        self.is_ready = False
        """The peer's settings have come."""
        self.is_closing = False
        """It takes no new stream."""
        self._unsent, self._has_unsent = bytearray(), asyncio.Event()
        self._progress = asyncio.Event()
        self.h2.initiate_connection()  # Its settings have h2's limits, which are the same as ours.
        self.h2.update_settings(
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD,
                SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW,
                SettingCodes.MAX_FRAME_SIZE: _FRAME,
            }
        )
        self.h2.max_inbound_frame_size = _FRAME  # A peer may use it in the same read as its ACK.
        self.h2.increment_flow_control_window(MAX_STREAMS * _WINDOW)
        self._full_window = self.h2.inbound_flow_control_window
        self.flush()

    async def run(self, observe: Callable[[events.Event], object] = bool) -> None:
        """Until the peer hangs up. Raises `OSError`, or h2's `ProtocolError`."""
        writer = asyncio.create_task(self._write())
        try:
            while data := await self._stream.receive():
                for event in self.h2.receive_data(data):
                    self._deliver(event)
                    observe(event)
                # Only the streams' own windows hold a sender back.
                if (used := self._full_window - self.h2.inbound_flow_control_window) >= _WINDOW:
                    self.h2.increment_flow_control_window(used)
                self.flush()
                self._notify()
                await self.until(lambda: len(self._unsent) < 8 * _BACKLOG or writer.done())
        except ProtocolError:
            self._break_off()
            self.flush()  # The GOAWAY.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.until(lambda: not self._has_unsent.is_set()), 1)
            raise
        finally:
            self._break_off()
            writer.cancel()
            await asyncio.wait([writer])

    def _break_off(self) -> None:
        self.is_closing = True
        for inbox in self.inboxes.values():
            inbox.break_off(ErrorCodes.INTERNAL_ERROR)
        self._notify()

    def _deliver(self, event: events.Event) -> None:
        number = getattr(event, "stream_id", 0)
        if isinstance(event, events.RequestReceived):
            self.inboxes[number] = Inbox()
        elif isinstance(event, events.RemoteSettingsChanged):
            self.is_ready = True
        elif isinstance(event, events.ConnectionTerminated) and self.h2.config.client_side:
            self.is_closing = True
            for later in (n for n in self.inboxes if n > (event.last_stream_id or 0)):
                self.inboxes[later].break_off(ErrorCodes.REFUSED_STREAM)
        if not (inbox := self.inboxes.get(number)):
            return
        if isinstance(event, _HEADS):
            if len(inbox.heads) >= _MAX_UNREAD_HEADS:
                raise ProtocolError("too many informational responses")
            inbox.heads.append((_tidied(event.headers), bool(getattr(event, "stream_ended", None))))
        elif isinstance(event, events.DataReceived):
            inbox.data += event.data
            inbox.credit += event.flow_controlled_length
        elif isinstance(event, events.TrailersReceived):
            inbox.trailers = _tidied(event.headers)
        elif isinstance(event, events.StreamEnded):
            inbox.ended = True
        elif isinstance(event, events.StreamReset):
            inbox.break_off(event.error_code)
        inbox.changed.set()

    async def _write(self) -> None:
        """The only writer, since a stream that is cancelled must not leave half a frame."""
        try:
            with contextlib.suppress(OSError):
                while await self._has_unsent.wait():
                    data, self._unsent = self._unsent, bytearray()
                    await self._stream.send(bytes(data))
                    if not self._unsent:
                        self._has_unsent.clear()
                    self._notify()
        finally:
            self._notify()

    def flush(self) -> None:
        if data := self.h2.data_to_send():
            self._unsent += data
            self._has_unsent.set()

    def _notify(self) -> None:
        self._progress.set()
        self._progress.clear()

    async def until(self, holds: Callable[[], object]) -> None:
        """It is tested again whenever frames have come or gone."""
        while not holds():
            await self._progress.wait()

    def read(self, number: int) -> bytes:
        """Take a stream's data, and let its peer send as much again."""
        if not (inbox := self.inboxes.get(number)):
            return b""
        data = bytes(inbox.data)
        inbox.data.clear()
        if inbox.credit >= _WINDOW // 16 and not inbox.ended and inbox.reset is None:
            self.h2.increment_flow_control_window(inbox.credit, number)
            inbox.credit = 0
            self.flush()
        return data

    async def write(self, number: int, data: bytes) -> None:
        """Waits for the peer's windows."""
        inbox, at = self.inboxes[number], 0

        def room() -> int:
            if inbox.reset is not None:
                raise ConnectionResetError
            return max(
                min(self.h2.local_flow_control_window(number), _BACKLOG - len(self._unsent)), 0
            )

        while at < len(data):
            await self.until(room)
            end = min(at + room(), len(data))
            for start in range(at, end, size := self.h2.max_outbound_frame_size):
                self.h2.send_data(number, data[start : min(start + size, end)])
            at = end
            self.flush()

    def release(self, number: int, code: int) -> None:
        """Forget a stream, and reset it if it is still open."""
        if inbox := self.inboxes.pop(number, None):
            inbox.break_off(code)
            with contextlib.suppress(ProtocolError):
                self.h2.reset_stream(number, code)
            self.flush()
            self._notify()
