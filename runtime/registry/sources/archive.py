"""A zip or tar archive as a source. `zipfile` and `tarfile` only read it, and extract nothing."""

import bz2
import gzip
import lzma
import os
import posixpath
import stat
import struct
import tarfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.skills.content import MAX_BYTES

from .location import ARCHIVE_ENDING, is_secure_url
from .tree import CHUNK, MAX_ENTRIES, MAX_PATH_BYTES, File, SizeLimit, SourceTree

DOWNLOAD_SECONDS = 600
_MAX_DIRECTORY = 32 << 20
_MAX_GLOBAL_HEADERS = 32
_MAX_TAR = MAX_BYTES + MAX_ENTRIES * 2048  # With each member's headers.
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error),
    *(EOFError, ValueError, IndexError, OverflowError, RuntimeError, struct.error),
)


def archive_tree(location: str, scratch: Path, stack: ExitStack) -> SourceTree:
    name = ARCHIVE_ENDING.sub("", posixpath.basename(location.partition("?")[0]))
    tree = SourceTree(location, name)
    path = location if location.startswith("/") else _download(location, scratch / "archive")
    if not os.path.isfile(path):
        raise FumehoodError(f"there is no archive at {location}")
    SizeLimit(location).spend(0, os.path.getsize(path))
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    start = os.pread(file.fileno(), 8, 0)
    with _damage_reported(tree):
        if start.startswith(b"PK"):
            _read_zip(tree, _BoundedReader(file, tree, _MAX_DIRECTORY), stack)
        else:
            for magic, opener in _COMPRESSIONS.items():
                file = stack.enter_context(opener(file)) if start.startswith(magic) else file
            spool = stack.enter_context(open(scratch / "spool", "w+b"))  # noqa: SIM115
            _read_tar(tree, _BoundedReader(file, tree, CHUNK), spool)
    return tree


@contextmanager
def _damage_reported(tree: SourceTree) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # The disk's fault, and not the archive's.
            raise
        message = f"{tree.label} is damaged, or is no zip or tar archive: {str(error)[:200]}"
        raise FumehoodError(message) from None


class _BoundedReader:
    """Limits each read: both libraries read a header whole, however long it claims to be."""

    def __init__(self, file: IO[bytes], tree: SourceTree, most: int) -> None:
        self._file, self._tree, self._most = file, tree, most
        self.tell, self.seekable = file.tell, file.seekable
        self.last = b""

    def read(self, size: int = -1) -> bytes:
        self.last = self._file.read(self._most + 1 if not 0 <= size <= self._most else size)
        if len(self.last) > self._most or self.tell() > _MAX_TAR:
            raise self._tree.refusal("its list of files", "is too large")
        return self.last

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_SET and not 0 <= offset <= _MAX_TAR:
            raise ValueError("it points outside itself")
        return self._file.seek(offset, whence)


def _read_zip(tree: SourceTree, file: Any, stack: ExitStack) -> None:
    archive = stack.enter_context(zipfile.ZipFile(file))

    def read(member: zipfile.ZipInfo) -> Iterator[bytes]:
        with _damage_reported(tree), archive.open(member) as content:
            yield from iter(partial(content.read, CHUNK), b"")

    for member in archive.infolist():
        path = member.orig_filename.replace("\\", "/")  # As some tools on Windows write it.
        mode = member.external_attr >> 16
        # zipfile inflates the other methods with no bound on memory.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise tree.refusal(path, "is compressed with another method than deflate")
        if member.flag_bits & 1:
            raise tree.refusal(path, "is encrypted")
        if path.endswith("/") or stat.S_ISDIR(mode):
            tree.add(path, None)
        elif stat.S_ISLNK(mode):
            with archive.open(member) as content:
                tree.add(path, os.fsdecode(content.read(MAX_PATH_BYTES + 1)))
        elif stat.S_IFMT(mode) in (0, stat.S_IFREG):
            tree.add(path, File(member.file_size, bool(mode & 0o100), partial(read, member)))
        else:
            raise tree.refusal(path, "is a device or a pipe")


def _read_tar(tree: SourceTree, file: Any, spool: IO[bytes]) -> None:
    """A compressed stream can be read only once, so the members' content is copied to `spool`."""

    def read(start: int, size: int) -> Iterator[bytes]:
        for offset in range(0, size, CHUNK):
            yield os.pread(spool.fileno(), min(CHUNK, size - offset), start + offset)

    with tarfile.open(fileobj=file, mode="r:") as archive:
        while member := archive.next():
            # tarfile keeps every member, each with its headers and a copy of the global ones.
            vars(archive)["members"].clear()
            if len(archive.pax_headers) > _MAX_GLOBAL_HEADERS:
                raise tree.refusal("its list of files", "is too large")
            if member.size < 0:
                raise ValueError("a size is negative")
            if member.isdir() or member.issym():
                tree.add(member.name, member.linkname if member.issym() else None)
            elif member.islnk():
                if (twin := tree.files.get(posixpath.normpath(member.linkname))) is None:
                    raise tree.refusal(member.name, "is a hard link that leaves it")
                tree.add(member.name, twin)
            elif member.isreg() and (content := archive.extractfile(member)):
                reader = partial(read, spool.tell(), member.size)
                tree.add(member.name, File(member.size, bool(member.mode & 0o100), reader))
                spool.writelines(iter(partial(content.read, CHUNK), b""))
            else:
                raise tree.refusal(member.name, "is a device or a pipe")
    if file.last != bytes(tarfile.BLOCKSIZE):  # tarfile takes a damaged header for the end.
        raise EOFError("it breaks off")
    while file.read(CHUNK):  # The checksum comes last.
        pass
    spool.flush()


def _download(url: str, place: Path) -> str:
    import http.client
    import urllib.request

    class Redirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
            new = arguments[-1]
            if not is_secure_url(new) or (new[:6] != "https:" and url[:6] == "https:"):
                shown = new.partition("?")[0][:200]
                raise FumehoodError(f"{url} leads on to {shown}, which is not https")
            return super().redirect_request(*arguments)

    budget, deadline = SizeLimit(url), time.monotonic() + DOWNLOAD_SECONDS
    with open(place, "xb") as file:
        try:
            with urllib.request.build_opener(Redirects).open(url, timeout=60) as response:
                while chunk := response.read1(CHUNK):
                    budget.spend(0, len(chunk))
                    file.write(chunk)
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it took over {DOWNLOAD_SECONDS} seconds")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise FumehoodError(f"{url} could not be fetched: {error}", Outcome.FAILED) from None
    return str(place)
