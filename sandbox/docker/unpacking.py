"""Making a mirror show what a call left in its copy, from an archive that is hostile input.

Guarantees: nothing is written but below the mirror's own real folders; a file that is as it was
is left untouched, so the mirror tells changes as it always does; and the archive counts only if
it came whole, since what it lacks is taken as deleted.
"""

import io
import os
import shutil
import stat
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from fumehood.rollback.files import CHUNK, open_file

from ..collect import MAX_CHANGES
from ..errors import SandboxError
from ..scratch import open_folder, remove
from ..stage import Stage, check_depth


class Unpacker:
    def __init__(self, stage: Stage, fixed: Mapping[str, str], room: int, scratch: Path) -> None:
        """`fixed` has the paths that other stages mount read-only, with the file sent for each."""
        self._stage, self._fixed, self._room = stage, fixed, room
        self._draft = f"{scratch}/draft"
        self._names: dict[str, set[str]] = {}  # Of each folder that has come so far.
        self._modes: dict[str, int] = {}
        self._made, self._unchanged = 0, dict(fixed)

    def unpack(self, chunks: Iterator[bytes]) -> int:
        """Returns the room that is left, which is below 0 if it gave up."""
        stream = _Stream(chunks)
        try:
            with tarfile.open(fileobj=io.BufferedReader(stream), mode="r|") as archive:
                while self._room >= 0 and (member := archive.next()):
                    self._take(archive, member)
                    archive.members.clear()  # type: ignore[attr-defined]
                end = archive.offset
        except tarfile.TarError as error:
            raise SandboxError(f"Docker sent a damaged archive: {error}") from None
        if self._room < 0:
            return self._room
        stream.readall()
        if stream.count < end + 2 * tarfile.BLOCKSIZE or "" not in self._names:
            raise SandboxError("Docker sent only a part of the call's changes")
        for folder in reversed(self._names):
            place = f"{self._stage.folder}/{folder}"
            for name in set(os.listdir(place)) - self._names[folder]:
                remove(f"{place}/{name}")
            os.chmod(place, self._modes[folder])
        if ".git" in self._fixed and ".git" not in self._names[""]:
            raise _replaced_pointer()
        return self._room

    def _path(self, name: str) -> str:
        path = name.partition("/")[2]
        folder, _, last = path.rpartition("/")
        if path and (folder not in self._names or last in ("", ".", "..") or path[0] == "/"):
            raise SandboxError(f"Docker sent an archive with the path {name}")
        return path

    def _take(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        path = self._path(member.name)
        place, (folder, _, name) = f"{self._stage.folder}/{path}".rstrip("/"), path.rpartition("/")
        if path in self._names or (name in self._names[folder] if path else not member.isdir()):
            raise SandboxError(f"Docker sent an archive with {member.name} twice")
        if path:
            self._names[folder].add(name)
        if member.isreg():
            with archive.extractfile(member) or io.BytesIO() as content:
                self._file(path, member, content, member.size)
        elif member.islnk():
            first = self._path(member.linkname)
            with open_file(self._unchanged.get(first, f"{self._stage.folder}/{first}")) as content:
                self._file(path, member, content, os.fstat(content.fileno()).st_size)
        elif member.isdir():
            check_depth(path, self._stage.survey)
            if os.path.islink(place) or not os.path.isdir(place):
                os.mkdir(self._cleared(path), 0o700)
            os.close(open_folder(place))
            self._names[path], self._modes[path] = set(), member.mode
        elif not member.issym():
            os.mkfifo(self._cleared(path))
        elif not os.path.islink(place) or os.readlink(place) != member.linkname:
            os.symlink(member.linkname, self._cleared(path))

    def _cleared(self, path: str) -> str:
        self._made += 1
        if self._made > MAX_CHANGES:
            raise SandboxError(f"the call changed more than {MAX_CHANGES:,} paths")
        if path == ".git" and path in self._fixed:
            raise _replaced_pointer()
        self._unchanged.pop(path, None)
        remove(place := f"{self._stage.folder}/{path}")
        return place

    def _file(self, path: str, member: tarfile.TarInfo, content: IO[bytes], size: int) -> None:
        sent = self._fixed.get(path) or f"{self._stage.folder}/{path}"
        try:
            was = os.lstat(sent)
            is_alike = (was.st_mode, was.st_size) == (stat.S_IFREG | member.mode & 0o7777, size)
        except FileNotFoundError:
            is_alike = False
        if is_alike and not size:
            return
        if not is_alike and size > self._room:  # A sparse file would come in full.
            self._room = -1
            return
        with open(self._draft, "wb") as draft:
            if is_alike and _is_same(content, sent, draft):
                return
            shutil.copyfileobj(content, draft, CHUNK)
        self._room -= size
        os.chmod(self._draft, member.mode)
        os.utime(self._draft, (member.mtime, member.mtime))
        os.rename(self._draft, self._cleared(path))


def _is_same(content: IO[bytes], path: str, draft: IO[bytes]) -> bool:
    """If not, `draft` has all that was read to find that out."""
    with open_file(path) as old:
        alike = 0
        while (chunk := content.read(CHUNK)) and chunk == old.read(len(chunk)):
            alike += len(chunk)
        if chunk:
            old.seek(0)
            while draft.tell() < alike:
                draft.write(old.read(min(CHUNK, alike - draft.tell())))
            draft.write(chunk)
        return not chunk


def _replaced_pointer() -> SandboxError:
    return SandboxError("the call changed .git, which in this working tree only points elsewhere")


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left, self.count = chunks, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        self.count += size
        return size
