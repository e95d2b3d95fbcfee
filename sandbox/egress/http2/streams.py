"""HTTP/2 streams that read and write as an HTTP/1.1 connection does.

Guarantees: h11 validates and writes every head, and frames every body, so a stream yields one
message and never a second; and a stream that was reset never looks complete.
"""

import contextlib
from abc import ABC, abstractmethod
from http.client import responses
from urllib.parse import quote

import h11
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from ..compression import is_message_stream
from ..contract import Headers, RefusedError
from ..exchange import MAX_HEAD, header
from ..stream import ByteStream
from .session import Inbox, Session

_HTTP1_ONLY = (b"host", b"connection", b"keep-alive", b"transfer-encoding", b"upgrade")
_CHUNKED = (b"transfer-encoding", b"chunked")
_EMPTY = (b"content-length", b"0")
# PERMISSION_DENIED and UNAVAILABLE. Any other refusal is INTERNAL.
_GRPC_STATUS = {403: b"7", 502: b"14", 503: b"14", 504: b"14"}


def _fields_of(
    head: h11.Request | h11.Response | h11.InformationalResponse,
) -> list[tuple[bytes, bytes]]:
    fields = head.headers.raw_items()
    return [(lower, value) for name, value in fields if (lower := name.lower()) not in _HTTP1_ONLY]


class _Http2Stream(ByteStream, ABC):
    """It has no socket of its own. `_http` plays the HTTP/1.1 peer that the proxy talks to."""

    def __init__(
        self, session: Session, number: int, inbox: Inbox, role: type[h11.CLIENT | h11.SERVER]
    ) -> None:
        self._session, self._number, self.inbox = session, number, inbox
        self._http = h11.Connection(role, max_incomplete_event_size=2 * MAX_HEAD)
        self._unread, self._is_chunked, self._has_ended = b"", False, False

    @abstractmethod
    def _head_from(self, headers: Headers, *, ends: bool) -> h11.Event: ...

    @abstractmethod
    def _send_head(
        self, head: h11.Request | h11.Response | h11.InformationalResponse, *, ends: bool
    ) -> None: ...

    async def receive(self) -> bytes:
        inbox = self.inbox
        data, self._unread = self._unread, b""
        while not data and self._http.our_state not in (h11.DONE, h11.MUST_CLOSE):
            inbox.changed.clear()
            try:
                data = b"".join(self._http.send(event) or b"" for event in self._arrived())
            except h11.LocalProtocolError:
                raise self._invalid() from None
            if not data and not inbox.ended:
                if inbox.reset is not None:
                    raise ConnectionResetError
                await inbox.changed.wait()
        return data

    @abstractmethod
    def _invalid(self) -> RefusedError: ...

    def _arrived(self) -> list[h11.Event]:
        inbox, found = self.inbox, list[h11.Event]()
        while inbox.heads:
            headers, ends = inbox.heads.popleft()
            found.append(self._head_from(headers, ends=ends))
        if inbox.credit and (data := self._session.read(self._number)):
            found.append(h11.Data(data))
        if inbox.ended:
            found.append(h11.EndOfMessage(headers=list(inbox.trailers) if self._is_chunked else []))
        return found

    def _framed(
        self, headers: Headers, *, ends: bool, chunked: bool = False
    ) -> list[tuple[bytes, bytes]]:
        """The ordinary headers, with what tells an HTTP/1.1 peer where the body ends."""
        kept = [(n, v) for n, v in headers if not n.startswith(b":") and n not in _HTTP1_ONLY]
        self._is_chunked = not ends and (chunked or header(kept, b"content-length") is None)
        if self._is_chunked:
            return [*(pair for pair in kept if pair[0] != b"content-length"), _CHUNKED]
        return kept

    async def send(self, data: bytes) -> None:
        if not data:  # h11 would take it for the end.
            return
        self._http.receive_data(data)
        found = []
        while (event := self._http.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            found.append(event)
        try:
            for event, following in zip(found, [*found[1:], None], strict=False):
                if self.inbox.reset is not None:
                    raise ConnectionResetError
                if isinstance(event, h11.Data):
                    await self._session.write(self._number, event.data)
                elif isinstance(event, h11.EndOfMessage):
                    self._end(list(event.headers))
                elif isinstance(event, h11.Request | h11.Response | h11.InformationalResponse):
                    # gRPC tells a response of trailers alone by its head's ending the stream.
                    ends = isinstance(following, h11.EndOfMessage) and not following.headers
                    self._send_head(event, ends=ends)
                    self._has_ended = ends
        except ProtocolError:
            raise ConnectionResetError from None
        self._session.flush()

    def _end(self, trailers: Headers) -> None:
        if trailers:
            self._session.h2.send_headers(self._number, trailers, end_stream=True)
        elif not self._has_ended:
            self._session.h2.end_stream(self._number)
        self._has_ended = True

    def is_idle(self) -> bool:
        return False

    async def finish(self) -> None:
        pass


class ClientStream(_Http2Stream):
    """A stream from a sandbox's client. It reads as a request, and takes the response."""

    def __init__(self, session: Session, number: int) -> None:
        super().__init__(session, number, session.inboxes[number], h11.CLIENT)
        headers = self.inbox.heads[0][0]
        kind = (header(headers, b"content-type") or b"").lower()
        self._is_grpc = kind.partition(b"+")[0] == b"application/grpc"
        self._is_head, self._has_answered = header(headers, b":method") == b"HEAD", False

    def _head_from(self, headers: Headers, *, ends: bool) -> h11.Event:
        method = header(headers, b":method") or b""
        host = header(headers, b":authority") or header(headers, b"host") or b""
        if header(headers, b"host") not in (None, host):
            raise self._invalid()
        fields = [(b"host", host), *self._framed(headers, ends=ends)]
        if ends and method in (b"POST", b"PUT", b"PATCH") and not header(fields, _EMPTY[0]):
            fields.append(_EMPTY)
        return h11.Request(method=method, target=header(headers, b":path") or host, headers=fields)

    def _invalid(self) -> RefusedError:
        return RefusedError(400, "a request was not valid HTTP/2")

    def _send_head(
        self, head: h11.Request | h11.Response | h11.InformationalResponse, *, ends: bool
    ) -> None:
        assert not isinstance(head, h11.Request)
        fields = _fields_of(head)
        if self._is_grpc and _EMPTY in fields:  # It would show among the call's metadata.
            fields.remove(_EMPTY)
        status = (b":status", b"%d" % head.status_code)
        self._session.h2.send_headers(self._number, [status, *fields], end_stream=ends)
        self._has_answered = isinstance(head, h11.Response)

    async def refuse(self, status: int, text: bytes) -> None:
        """Tell the client why, where its protocol has a way to. Otherwise `close` resets."""
        h2, number = self._session.h2, self._number
        with contextlib.suppress(OSError, ProtocolError):
            if self._is_grpc and not self._has_ended:
                head = [(b":status", b"200"), (b"content-type", b"application/grpc")]
                message = quote(text.strip()[:2000], safe=" :/").encode()
                end = [
                    (b"grpc-status", _GRPC_STATUS.get(status, b"13")),
                    (b"grpc-message", message),
                ]
                self._end(end if self._has_answered else head + end)
            elif not self._has_answered:
                h2.send_headers(number, [(":status", str(status)), ("content-type", "text/plain")])
                await self._session.write(number, b"" if self._is_head else text)
                self._end(())
        self._session.flush()

    async def drain(self) -> None:
        """Read the rest of the request. Some clients lose the response if it is reset instead."""
        while (
            self._has_ended
            and not self._is_grpc
            and not self.inbox.ended
            and self.inbox.reset is None
        ):
            self.inbox.changed.clear()
            self._session.read(self._number)
            await self.inbox.changed.wait()

    def close(self) -> None:
        code = ErrorCodes.NO_ERROR if self._has_ended else ErrorCodes.INTERNAL_ERROR
        self._session.release(self._number, code)

    def reset(self, code: int) -> None:
        self._session.release(self._number, code)


class ServerStream(_Http2Stream):
    """A stream to a server. It takes a request, and reads as the response."""

    def __init__(self, session: Session, scheme: bytes) -> None:
        super().__init__(session, 0, Inbox(), h11.SERVER)
        self._scheme = scheme

    def _send_head(
        self, head: h11.Request | h11.Response | h11.InformationalResponse, *, ends: bool
    ) -> None:
        assert isinstance(head, h11.Request)
        if self._session.is_closing:
            self.inbox.break_off(ErrorCodes.REFUSED_STREAM)
            raise ConnectionResetError
        fields = [
            (b":method", head.method),
            (b":scheme", self._scheme),
            (b":authority", header(head.headers.raw_items(), b"host") or b""),
            (b":path", head.target),
            *_fields_of(head),
        ]
        if is_message_stream(header(fields, b"content-type")):
            fields.append((b"te", b"trailers"))
        number = self._session.h2.get_next_available_stream_id()
        self._session.h2.send_headers(number, fields, end_stream=ends)
        self._number, self._session.inboxes[number] = number, self.inbox

    def _head_from(self, headers: Headers, *, ends: bool) -> h11.Event:
        status = header(headers, b":status") or b""
        if not (status.isdigit() and len(status) == 3) or status == b"101":
            raise self._invalid()
        reason = responses.get(code := int(status), "")
        if code < 200:
            fields = self._framed(headers, ends=True)
            return h11.InformationalResponse(status_code=code, reason=reason, headers=fields)
        # In HTTP/1.1 only a chunked body has trailers.
        has_trailers = is_message_stream(header(headers, b"content-type")) or bool(
            self.inbox.trailers or header(headers, b"trailer")
        )
        fields = self._framed(headers, ends=ends, chunked=has_trailers)
        return h11.Response(status_code=code, reason=reason, headers=fields)

    def _invalid(self) -> RefusedError:
        return RefusedError(502, "the server's answer is not valid HTTP")

    def close(self) -> None:
        self._session.release(self._number, ErrorCodes.CANCEL)
