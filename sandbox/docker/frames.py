"""The wire protocol between fumehood and the init process. init/init.h has the same numbers."""

import struct
from collections.abc import Iterator
from enum import IntEnum, auto

from ..spec import Stop

VERSION = 6
WINDOW = 1 << 18
"""What may be sent on a channel before it has been TAKEN."""
INPUT, OUTPUT, ERRORS = range(3)
LIMITS = (None, Stop.DISK, Stop.MEMORY, Stop.PROCESSES)
COUNT, PAIR, SENDER_BYTES = struct.Struct("=I"), struct.Struct("=QQ"), 16
TOTAL = struct.Struct("=Q")
OFFSET = struct.Struct("=q")
STATUS = struct.Struct("=2Q9q")
"""Device, inode, mode, size and blocks; then atime, mtime and ctime as seconds and nanoseconds."""
NEW_STATUS = struct.Struct("=6q")
"""Mode and size; then atime and mtime."""
_HEAD = struct.Struct("=III")  # The kind, a number, and the length of what follows.
_DOCKER_HEAD = struct.Struct(">BxxxI")  # The stream, and the length of what follows.
_MAX_FRAME = 1 << 20


class Frame(IntEnum):
    """The kinds of frame, each with its payload."""

    # Both ways. The number is the channel's.
    DATA = 0
    END = auto()
    DROP = auto()  # Nobody reads any more.
    TAKEN = auto()  # COUNT
    DATAGRAM = auto()  # The sender's address, then a DNS query, or its answer.
    # To the init process.
    LISTEN = auto()  # The number is the socket's type; an address and a port follow.
    PUT = auto()  # A path, NUL, and its content.
    LINK = auto()  # A path, NUL, and its target.
    WATCH = auto()  # A file, or a folder whose files are reported.
    SHARED = auto()  # A folder that counts toward the disk limit,
    OWN = auto()  # and one that is a file system of the call's own.
    FILTER = auto()  # The seccomp table as BPF. A runtime such as gVisor ignores Docker's.
    VARIABLE = auto()
    ARGUMENT = auto()
    RUN = auto()  # The number has the flags; a PAIR of limits and the folder follow.
    SIGNAL = auto()
    RESIZE = auto()
    KILL = auto()
    # From the init process.
    READY = auto()  # In reply to the same. The number is the init process's VERSION.
    ACCEPTED = auto()  # A new channel; the COUNT is its listener's, and its local address follows.
    OPENED = auto()  # The number is the WATCH's; for a folder, a name follows. It precedes DATA.
    UNTRACKED = auto()  # The number is that of a WATCH whose events may have been lost.
    LIMIT = auto()  # The number is one of LIMITS.
    ENDED = auto()  # The status; a TOTAL with flags.
    # Requests to the init process, and its replies under the same number.
    DIAL = auto()  # A new channel; a PAIR of family and port. The reply is a COUNT: the error.
    PORTS = auto()  # The reply has a COUNT for each port that is listened on.
    WATCHING = auto()  # The reply is a COUNT: 1 if a process watches the workspace's file system.
    # Requests about files, before RUN or after ENDED. Each begins with a path and NUL.
    STAT = auto()  # The reply is its ENTRY.
    LIST = auto()  # An ENTRY for each name in a folder, up to the number if that is not 0.
    READ = auto()  # Each XATTR of a file or folder, and each EXTENT of a file.
    WRITE = auto()  # An OFFSET, and data.
    SET_XATTR = auto()  # A name, NUL, and its value.
    SET_STATUS = auto()  # NEW_STATUS
    # The replies.
    ENTRY = auto()  # STATUS, a name, NUL, a symlink's target. Flags: 1 since RUN, 2 in memory.
    XATTR = auto()  # A name, NUL, and its value.
    EXTENT = auto()  # An OFFSET, and data.
    DONE = auto()  # It ends each reply. The number is the error's, or 0.
    # While the command runs.
    REPORT = auto()  # Asks the init process how input is used. From it: that, or a stop's signal.
    CONTINUE = auto()  # To it. The number is 1 for the foreground, and 0 for the background.
    INPUT_READ = auto()  # From it: the TOTAL of input that the command has read.


def frame(kind: Frame, number: int = 0, data: bytes = b"") -> bytes:
    return _HEAD.pack(kind, number, len(data)) + data


class FrameReader:
    """Decodes the init process's frames from Docker's stream, and keeps its stderr apart."""

    def __init__(self) -> None:
        self._outer, self._inner, self._errors = bytearray(), bytearray(), b""

    @property
    def stderr(self) -> str:
        return self._errors.decode(errors="replace").strip()

    def feed(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        self._outer += data
        for (stream, _), part in _split(self._outer, _DOCKER_HEAD):
            if stream == 1:
                self._inner += part
            else:
                self._errors = (self._errors + part)[:4096]
        return ((kind, number, part) for (kind, number, _), part in _split(self._inner, _HEAD))


def _split(buffer: bytearray, head: struct.Struct) -> Iterator[tuple[tuple[int, ...], bytes]]:
    while len(buffer) >= head.size:
        fields = head.unpack_from(buffer)
        if fields[-1] > _MAX_FRAME:
            raise ConnectionError("the container sent what is no frame")
        if len(buffer) < (end := head.size + fields[-1]):
            return
        part = bytes(buffer[head.size : end])
        del buffer[:end]
        yield fields, part
