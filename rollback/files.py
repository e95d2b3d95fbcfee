"""Reading, copying and syncing files without disturbing the programs that use them."""

import errno
import fcntl
import io
import os
import signal
import stat
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

from .syscalls import start_writing, sync_file_system

_CLOCK_REALTIME_COARSE = 5  # File times come from this clock, which ticks every few milliseconds.
_LONGEST_TICK_NS = 50_000_000
ONE_BY_ONE = 128
CHUNK = 1 << 20

Xattrs = tuple[tuple[str, str], ...]
"""A file's `user.*` attributes, sorted by name. Values are decoded as Latin-1."""

_FLOCK = struct.Struct("hhqqi")
_ANY_LOCK = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_locked_files: dict[tuple[int, int], list[int]] = {}
_locked_files_guard = threading.Lock()


def file_time() -> int:
    """No change to a file gets an earlier time than this from now on."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def wait_past(moment_ns: int, *, sample_ns: int | None = None) -> None:
    """Return once any change to a file gets a later time than `moment_ns`.

    A change time from the file system shows whether it keeps only whole seconds, or even ones.
    That is `sample_ns`, or else the moment itself.
    """
    sample_ns = moment_ns if sample_ns is None else sample_ns
    step = next((ns for ns in (2_000_000_000, 1_000_000_000) if sample_ns % ns == 0), 1)
    moment_ns += step - 1 - moment_ns % step
    while 0 <= moment_ns - file_time() < _LONGEST_TICK_NS + step:
        time.sleep(0.0005)


def is_settled(ctime_ns: int) -> bool:
    """Whether a further change is sure to alter this time."""
    whole_seconds = ctime_ns % 1_000_000_000 == 0  # Some file systems keep no more than that.
    margin = 2_000_000_000 if whole_seconds else _LONGEST_TICK_NS
    return ctime_ns + margin < time.time_ns()


def open_file(name: str, dir_fd: int | None = None) -> BinaryIO:
    """Open a regular file to read: never through a symlink, and even if its mode is 000."""
    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=dir_fd)
    try:
        status, itself = os.fstat(handle), f"/proc/self/fd/{handle}"
        if not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError(errno.ENOENT, "no longer an ordinary file", name)
        try:
            return _Reader(_reuse(status) or os.open(itself, os.O_RDONLY))
        except PermissionError:
            os.chmod(itself, status.st_mode | stat.S_IRUSR)
            try:
                return _Reader(os.open(itself, os.O_RDONLY))
            finally:
                os.chmod(itself, status.st_mode)
    except PermissionError as error:
        raise PermissionError(error.errno, "Permission denied", name) from None
    finally:
        os.close(handle)


class _Reader(io.BufferedReader):
    def __init__(self, fd: int) -> None:
        super().__init__(io.FileIO(fd, closefd=False))

    def close(self) -> None:
        if not self.closed:
            fd = self.fileno()
            super().close()
            _close(fd)


def _close(fd: int) -> None:
    """Close a file, or keep it open for as long as it is locked.

    Closing any descriptor drops all POSIX locks that this process has on the file. A program that
    uses fumehood's API may have a database open in the workspace, and SQLite relies on its locks.
    """
    if not _is_locked(fd):
        os.close(fd)
        return
    status = os.fstat(fd)
    with _locked_files_guard:
        for key, kept in list(_locked_files.items()):
            if not kept or not _is_locked(kept[0]):
                for old in _locked_files.pop(key):
                    os.close(old)
        _locked_files.setdefault((status.st_dev, status.st_ino), []).append(fd)


def _reuse(status: os.stat_result) -> int | None:
    with _locked_files_guard:
        kept = _locked_files.get((status.st_dev, status.st_ino))
        if not kept:
            return None
        os.lseek(kept[-1], 0, os.SEEK_SET)
        return kept.pop()


def _is_locked(fd: int) -> bool:
    try:
        kind: int = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _ANY_LOCK))[0]
        return kind != fcntl.F_UNLCK
    except OSError:
        return False


def has_writer(name: str, dir_fd: int | None = None) -> bool:
    """Whether any process has this regular file open or mapped for writing."""
    try:
        kept = _reuse(os.lstat(name, dir_fd=dir_fd)) if _locked_files else None
        fd = kept or os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=dir_fd)
    except FileNotFoundError:
        return False
    except OSError:
        return _is_listed_as_writer(os.lstat(name, dir_fd=dir_fd))
    try:
        # The kernel refuses a read lease on such a file. SIGURG, unlike SIGIO, ends no process.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        try:
            refused = error.errno == errno.EAGAIN and not _is_remote(fd)
            return refused or _is_listed_as_writer(os.fstat(fd))
        finally:
            _close(fd)
    os.close(fd)  # A database that nobody has open for writing loses nothing with its locks.
    return False


def _is_remote(fd: int) -> bool:
    """NFS and SMB refuse a lease whenever the server has not granted one."""
    device = os.fstat(fd).st_dev
    wanted = b"%d:%d" % (os.major(device), os.minor(device))
    with open("/proc/self/mountinfo", "rb") as table:
        kinds = (row.partition(b" - ")[2] for row in table if row.split()[2] == wanted)
        return any(kind.startswith((b"nfs", b"cifs", b"smb")) for kind in kinds)


def _is_listed_as_writer(status: os.stat_result) -> bool:
    """Where no lease can be had, as on another user's file: by the processes that /proc shows."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            for number in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{number}"
                if _leads_to(link, status) and os.lstat(link).st_mode & stat.S_IWUSR:
                    return True
        except OSError:
            continue
    return False


def _leads_to(link: str, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(link), status)
    except OSError:
        return False


def is_sparse(status: os.stat_result) -> bool:
    """Also true of a file that its file system has compressed."""
    return status.st_blocks * 512 < status.st_size


def data_ranges(fd: int, size: int) -> list[tuple[int, int]]:
    """The start and end of each part of a file that is no hole."""
    ranges, end = [], 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        ranges.append((start, end))
    return ranges


def copy_data(source: int, target: int) -> None:
    """Copy a file's bytes into an empty one. Holes stay holes."""
    size = os.fstat(source).st_size
    for start, end in data_ranges(source, size):
        position = os.lseek(target, start, os.SEEK_SET)
        while position < end and (sent := os.sendfile(target, source, position, end - position)):
            position += sent
    os.ftruncate(target, size)


def same_bytes(one: BinaryIO, other: BinaryIO) -> bool:
    """Stops at the first difference, and does not read where both files have a hole."""
    fds = one.fileno(), other.fileno()
    size, other_size = (os.fstat(fd).st_size for fd in fds)
    if size != other_size:
        return False
    ranges = (found for fd in fds for found in data_ranges(fd, size))
    chunks = {n for start, end in ranges for n in range(start // CHUNK, (end - 1) // CHUNK + 1)}
    offsets = (n * CHUNK for n in sorted(chunks))
    return all(os.pread(fds[0], CHUNK, at) == os.pread(fds[1], CHUNK, at) for at in offsets)


def read_xattrs(file: str | int) -> Xattrs:
    """Of a file or folder. Those that an overlay keeps for itself are left out."""
    follow = isinstance(file, int)
    try:
        names = sorted(filter(is_user_xattr, os.listxattr(file, follow_symlinks=follow)))
        if not names:
            return ()
        with permitted(file, stat.S_IRUSR):
            values = [os.getxattr(file, name, follow_symlinks=follow) for name in names]
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.EACCES, errno.ENODATA):
            raise
        return ()
    return tuple((name, value.decode("latin-1")) for name, value in zip(names, values, strict=True))


def is_user_xattr(name: str) -> bool:
    return name.startswith("user.") and not name.startswith("user.overlay.")


def write_xattrs(file: str | int, xattrs: Xattrs) -> None:
    """Make these the only `user.*` attributes of a file or folder."""
    follow, old, new = isinstance(file, int), dict(read_xattrs(file)), dict(xattrs)
    if old == new:
        return
    with permitted(file, stat.S_IWUSR):
        for name in old.keys() - new.keys():
            os.removexattr(file, name, follow_symlinks=follow)
        for name, value in new.items():
            os.setxattr(file, name, value.encode("latin-1"), follow_symlinks=follow)


@contextmanager
def permitted(file: str | int, bits: int) -> Iterator[None]:
    """Add these bits to the mode of a file of ours for the length of the block."""
    status = os.stat(file, follow_symlinks=isinstance(file, int))
    if status.st_mode & bits == bits or os.geteuid() == 0 or status.st_uid != os.geteuid():
        yield
        return
    os.chmod(file, status.st_mode | bits)
    try:
        yield
    finally:
        os.chmod(file, status.st_mode)


class Flush:
    """When its block ends, syncs a few files singly, or else their whole file systems.

    Writeback of each starts at once, so that they wait for the disk together.
    """

    def __init__(self) -> None:
        self._files: list[int] = []
        self._systems: dict[int, int] = {}

    def add(self, fd: int) -> None:
        if len(self._files) < ONE_BY_ONE:
            self._files.append(os.dup(fd))
            start_writing(fd)
        elif (device := os.fstat(fd).st_dev) not in self._systems:
            self._systems[device] = os.dup(fd)

    def __enter__(self) -> "Flush":
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:
            for fd in (*self._files, *self._systems.values()):
                stack.callback(os.close, fd)
            for fd in self._systems.values():
                sync_file_system(fd)
            for fd in self._files:
                os.fsync(fd)
