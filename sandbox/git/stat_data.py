"""Fitting the stat data in git's index to a stage, and back to the host.

git takes a file as unchanged if its inode, owner, size and times are as the index has them. A
staged copy has another inode and change time, and a file gets new ones when it lands. Left at that,
git would read every such file again, and `git reset --hard` would rewrite it.

Guarantees: only the inode, the owner and the change time of entries are altered; and an entry
matches a staged file only where it matches the host's.
"""

import contextlib
import hashlib
import os
import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from fumehood.frozen import frozen

_STAT = struct.Struct(">10I")
_HEADER, _FLAGS, _EXTENDED = 12, 2, 0x40
_WORD = 0xFFFFFFFF
LANDED = b"fumehood"
"""In the place of the device and inode of a file that had yet to land."""
_LANDING_NS = 2 * 10**9


class _Stat(NamedTuple):
    """As an index has it."""

    ctime: int
    ctime_ns: int
    mtime: int
    mtime_ns: int
    device: int
    inode: int
    mode: int
    uid: int
    gid: int
    size: int

    def is_as_written(self, size: int, mtime_ns: int) -> bool:
        return (self.size, self.mtime, self.mtime_ns) == (size & _WORD, *divmod(mtime_ns, 10**9))

    def of(self, status: os.stat_result) -> "_Stat":
        """With what tells this file from a copy of it."""
        ctime, ctime_ns = divmod(status.st_ctime_ns, 10**9)
        place = status.st_dev & _WORD, status.st_ino & _WORD
        owner = status.st_uid, status.st_gid
        return _Stat(ctime & _WORD, ctime_ns, *self[2:4], *place, self.mode, *owner, self.size)


@frozen
class IndexFile:
    """An index, or the shared half of one, in a staged git folder."""

    path: str
    top: str
    hash_name: str
    ctime_ns: int


@frozen
class FittedIndex:
    """What a stage was given in the place of an index."""

    data: bytes
    on_host: Mapping[bytes, bytes]
    """For the stat data of each fitted entry, that which it stands for."""


def _entries(index: bytes, hash_name: str) -> Iterator[tuple[int, str]]:
    """Each one's offset and path, as far as the index can be read. git reports the rest."""
    fixed = _STAT.size + hashlib.new(hash_name).digest_size + _FLAGS
    with contextlib.suppress(IndexError, ValueError, struct.error):
        magic, version, count = struct.unpack_from(">4sII", index)
        at, name = _HEADER, b""
        for _ in range(count if magic == b"DIRC" else 0):
            start = at + fixed + (_FLAGS if index[at + fixed - _FLAGS] & _EXTENDED else 0)
            kept = b""
            if version == 4:  # It says how much of the last path to take off.
                cut = index[start] & 0x7F
                while index[start] & 0x80 and cut <= len(name):
                    start += 1
                    cut = ((cut + 1) << 7) | (index[start] & 0x7F)
                kept, start = name[: len(name) - cut], start + 1
            end = index.index(0, start, start + 4096 - len(kept))
            name = kept + index[start:end]
            yield at, os.fsdecode(name)
            at = end + 1 if version == 4 else at + ((end - at + 8) & ~7)


def _sealed(file: IndexFile, index: bytearray) -> bytes:
    """A shared index is named after its checksum, which git does not verify when it reads one."""
    size = hashlib.new(file.hash_name).digest_size
    if any(index[-size:]) and file.path.endswith("/index"):
        index[-size:] = hashlib.new(file.hash_name, index[:-size]).digest()
    return bytes(index)


def fitted(
    file: IndexFile, index: bytes, place_of: Callable[[str], str], stand_ins: Collection[str]
) -> FittedIndex:
    """`place_of` gives a path's copy in the stage; nothing if it shows the host's own file."""
    made, on_host = bytearray(index), {}
    for at, name in _entries(index, file.hash_name):
        if ".." in name and ".." in name.split("/"):
            continue
        place = place_of(path := f"{file.top}/{name}")
        is_landed = index[at + 16 : at + 24] == LANDED
        if not place and not is_landed:
            continue
        try:
            host = os.lstat(path)
            staged = os.lstat(place) if place else host
        except OSError:
            continue
        entry = _Stat._make(_STAT.unpack_from(index, at))
        real = entry.of(host)
        is_untouched = host.st_ctime_ns <= file.ctime_ns + _LANDING_NS
        if is_landed and is_untouched and entry.is_as_written(host.st_size, host.st_mtime_ns):
            entry = real
        inside = copy = entry.of(staged)
        if entry != real and path not in stand_ins:
            # Field by field, since a repository may be set to ignore some. One that differs from
            # the host's may equal the copy's, since a new copy often gets an old one's inode.
            inside = _Stat._make(
                c if e == r else r if e == c else e
                for e, r, c in zip(entry, real, copy, strict=True)
            )
        made[at : at + _STAT.size] = packed = _STAT.pack(*inside)
        on_host[packed] = _STAT.pack(*entry)
    return FittedIndex(_sealed(file, made) if made != index else index, on_host)


def for_host(
    file: IndexFile,
    index: bytes,
    given: FittedIndex,
    landing: Callable[[str], tuple[int, int] | None],
) -> bytes:
    """The index that a call wrote.

    `landing` gives the size and time of a file that git knew by another inode than the host will.
    Its entry is marked for the next call, unless those do not tell it from another file.
    """
    made, size = bytearray(index), _STAT.size
    entries = list(_entries(index, file.hash_name))
    earlier = {given.data[at : at + size] for at, _ in _entries(given.data, file.hash_name)}
    alike = Counter(index[at + 8 : at + 16] + index[at + 36 : at + size] for at, _ in entries)
    for at, name in entries:
        packed = index[at : at + size]
        if packed in earlier:
            made[at : at + size] = given.on_host.get(packed, packed)
        elif alike[packed[8:16] + packed[36:]] == 1 and (found := landing(f"{file.top}/{name}")):
            entry = _Stat._make(_STAT.unpack(packed))
            if entry.is_as_written(*found):
                made[at + 16 : at + 24] = LANDED
    return _sealed(file, made) if made != index else index
