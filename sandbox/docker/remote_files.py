"""The files of a container, read and written through its init before or after the command.

Requests are sent ahead of their replies, so a distant daemon costs one round trip for a batch.

Guarantees: a name that is handed on is one step of a path; and a reply counts only if it came
whole.
"""

import contextlib
import os
import select
import socket
import ssl
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fumehood.rollback.files import CHUNK, Xattrs, is_user_xattr

from ..errors import SandboxError
from ..spec import FileInfo
from .frames import NEW_STATUS, OFFSET, STATUS, Frame, FrameReader, frame

_SILENCE_MS = 120_000
_BLOCK = 1 << 16
_BILLION = 1_000_000_000
_MAX_XATTRS = 1 << 20  # Bytes, on one file.
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

Reply = Iterator[tuple[int, int, bytes]]
"""The frames that answer one request. Read it to its end, which raises OSError if that failed."""


class RemoteStatus(NamedTuple):
    """The status of a path in a container."""

    device: int
    inode: int
    mode: int
    size: int
    allocated: int
    atime_ns: int
    mtime_ns: int
    ctime_ns: int
    target: str
    """A symlink's."""
    is_new: bool
    """It has changed since the command began."""
    in_memory: bool


class RemoteFiles:
    """A client for the init process's file requests."""

    def __init__(self, control: socket.socket, reader: FrameReader) -> None:
        self._control, self._reader = control, reader
        self._unanswered = 0
        self.outgoing = bytearray()
        """What has yet to be sent. The bridge leaves here what it could not."""
        control.setblocking(False)

    def version(self) -> int:
        return next(self._exchange([frame(Frame.READY)], Frame.READY))[1]

    def status(self, path: str) -> RemoteStatus:
        replies = self._ask([_request(Frame.STAT, path)])
        found = [_entry(*part)[1] for reply in replies for part in reply]
        if len(found) != 1:
            raise _damaged()
        return found[0]

    def listings(self, folders: Iterable[str], most: int) -> Iterator[dict[str, RemoteStatus]]:
        """For each folder, up to `most` of its entries."""
        for reply in self._ask(_request(Frame.LIST, path, number=most) for path in folders):
            listing: dict[str, RemoteStatus] = {}
            for part in reply:
                name, status = _entry(*part)
                is_invalid = name in ("", ".", "..") or "/" in name
                if is_invalid or name in listing or len(listing) >= most:
                    raise _damaged()
                listing[name] = status
            yield listing

    def read(self, paths: Iterable[str]) -> Iterator[Reply]:
        """For each file or folder, a reply to give to `receive`."""
        return self._ask(_request(Frame.READ, path) for path in paths)

    def change(self, requests: Iterable[bytes]) -> None:
        for reply in self._ask(requests):
            if list(reply):
                raise _damaged()

    def _ask(self, requests: Iterable[bytes]) -> Iterator[Reply]:
        frames = self._exchange(requests, Frame.DONE)

        def reply(part: tuple[int, int, bytes]) -> Reply:
            while part[0] != Frame.DONE:
                yield part
                part = next(frames)
            if part[1]:
                raise OSError(part[1], os.strerror(part[1] & 0xFFFF))

        return map(reply, frames)

    def _exchange(self, requests: Iterable[bytes], last: Frame) -> Reply:
        """Every frame that comes, until each request has had its `last`."""
        if self._unanswered:
            raise SandboxError("the container has not finished an earlier reply")
        requests = iter(requests)
        while True:
            while len(self.outgoing) < CHUNK and (request := next(requests, None)):
                self.outgoing += request
                self._unanswered += 1
            if not self._unanswered:
                return
            for part in self._step():
                if not self._unanswered:
                    raise _damaged()
                self._unanswered -= 1 if part[0] == last else 0
                yield part

    def _step(self) -> list[tuple[int, int, bytes]]:
        try:
            with contextlib.suppress(*WOULD_BLOCK):
                while self.outgoing:
                    del self.outgoing[: self._control.send(self.outgoing[:_BLOCK])]
            waiter = select.poll()
            waiter.register(self._control, select.POLLIN | (select.POLLOUT if self.outgoing else 0))
            if waiter.poll(_SILENCE_MS) and (data := self._control.recv(4 * _BLOCK)):
                return list(self._reader.feed(data))
        except WOULD_BLOCK:
            return []
        except OSError:
            pass
        raise SandboxError("the container was lost while its files were being copied")


class RemoteFolder:
    """A writable folder of the container, in which to look for what the call wrote."""

    def __init__(self, place: str, files: RemoteFiles) -> None:
        self.place, self._files = place, files

    def entries(self, path: str, most: int) -> dict[str, FileInfo]:
        (listing,) = self._files.listings([path], most)
        return {
            name: FileInfo(s.mode, s.size, s.allocated, s.is_new) for name, s in listing.items()
        }

    def copy(self, path: str, target: int, room: int) -> None:
        status = self._files.status(path)
        if not stat.S_ISREG(status.mode) or min(status.size, status.allocated) > room:
            raise OSError("it has changed")
        for reply in self._files.read([path]):
            receive(reply, target, status.size, room)


def receive(reply: Reply, target: int | None = None, size: int = 0, room: int = 0) -> Xattrs:
    """Returns the attributes. A file's data, at most `room` bytes, goes into the empty `target`."""
    xattrs, xattr_bytes, end = {}, 0, 0
    for kind, _, data in reply:
        if kind == Frame.XATTR and (xattr_bytes := xattr_bytes + len(data)) <= _MAX_XATTRS:
            name, _, value = data.partition(b"\0")
            xattrs[os.fsdecode(name)] = value.decode("latin-1")
        elif kind == Frame.EXTENT and target is not None and len(data) > OFFSET.size:
            (offset,), rest = OFFSET.unpack_from(data), memoryview(data)[OFFSET.size :]
            room -= len(rest)
            if offset < end or (end := offset + len(rest)) > size or room < 0:
                raise _damaged()
            while rest:
                rest = rest[os.pwrite(target, rest, end - len(rest)) :]
        else:
            raise _damaged()
    if target is not None:
        os.ftruncate(target, size)
    return tuple(sorted(item for item in xattrs.items() if is_user_xattr(item[0])))


def write_request(path: str, offset: int, data: bytes) -> bytes:
    return _request(Frame.WRITE, path, OFFSET.pack(offset) + data)


def set_xattr_request(path: str, name: str, value: str) -> bytes:
    return _request(Frame.SET_XATTR, path, os.fsencode(name) + b"\0" + value.encode("latin-1"))


def set_status_request(path: str, like: os.stat_result) -> bytes:
    times = (*divmod(like.st_atime_ns, _BILLION), *divmod(like.st_mtime_ns, _BILLION))
    return _request(Frame.SET_STATUS, path, NEW_STATUS.pack(like.st_mode, like.st_size, *times))


def _request(kind: Frame, path: str, data: bytes = b"", number: int = 0) -> bytes:
    return frame(kind, number, os.fsencode(path) + b"\0" + data)


def _entry(kind: int, flags: int, data: bytes) -> tuple[str, RemoteStatus]:
    if kind != Frame.ENTRY or data.count(b"\0", STATUS.size) != 1:
        raise _damaged()
    device, inode, mode, size, blocks, *times = STATUS.unpack_from(data)
    has_valid_times = all(0 <= n < _BILLION for n in times[1::2])
    if min(size, blocks) < 0 or not 0 <= mode < 1 << 16 or not has_valid_times:
        raise _damaged()
    atime, mtime, ctime = (times[n] * _BILLION + times[n + 1] for n in (0, 2, 4))
    name, target = map(os.fsdecode, data[STATUS.size :].split(b"\0"))
    facts = (device, inode, mode, size, blocks * 512, atime, mtime, ctime, target)
    return name, RemoteStatus(*facts, is_new=bool(flags & 1), in_memory=bool(flags & 2))


def _damaged() -> SandboxError:
    return SandboxError("the container sent a damaged account of its files")
