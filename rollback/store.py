"""The private git repository that holds every frozen stage.

A stage is one parentless commit, kept by `refs/stages/<commit>`. Its tree has `manifest.json`
and the file contents that the manifest names, so the commit's id is a digest of all of it.

Guarantees: whatever is read has the id that was asked for; and git runs with none of the
user's or the workspace's configuration, hooks or filters.
"""

import errno
import hashlib
import io
import json
import os
import tempfile
import time
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from .change import Kind
from .errors import RollbackError
from .files import CHUNK
from .flush import Flush
from .manifest import Manifest

_CONFIG = "[core]\n\tbare = true\n\thooksPath = /dev/null\n[gc]\n\tauto = 0\n"


class Store:
    def __init__(self, folder: Path, git: str) -> None:
        self._folder, self._git = folder, git
        self._refs = folder / "refs" / "stages"

    @cached_property
    def _objects(self) -> Any:
        from gitdb import LooseObjectDB  # GitPython's object database: no process is started.

        if not (self._folder / "HEAD").exists():
            self._refs.mkdir(parents=True, exist_ok=True)
            (self._folder / "objects").mkdir(exist_ok=True)
            (self._folder / "config").write_text(_CONFIG)
            (self._folder / "HEAD.new").write_text("ref: refs/heads/unused\n")
            (self._folder / "HEAD.new").rename(self._folder / "HEAD")
        return LooseObjectDB(str(self._folder / "objects"))

    def _path(self, oid: str) -> Path:
        return self._folder / "objects" / oid[:2] / oid[2:]

    def has(self, oid: str) -> bool:
        path = self._path(oid)
        try:
            if path.stat().st_size:
                return True
            path.unlink()  # A power cut left it empty, and gitdb would not write it again.
        except FileNotFoundError:
            pass
        return False

    def put(self, source: BinaryIO, size: int, flush: Flush, kind: bytes = b"blob") -> str:
        from gitdb import IStream

        try:
            oid: str = self._objects.store(IStream(kind, size, source)).hexsha.decode()
        except OSError as error:
            code = error.errno or errno.ENOSPC  # gitdb reports a short write with no number.
            raise OSError(code, os.strerror(code), str(self._folder)) from None
        with self._path(oid).open("rb") as stored:
            flush.add(stored.fileno())
        return oid

    def put_bytes(self, data: bytes, flush: Flush, kind: bytes = b"blob") -> str:
        return self.put(io.BytesIO(data), len(data), flush, kind)

    def chunks(self, oid: str) -> Iterator[bytes]:
        """An object's content. The last step raises if it is not what `oid` promises."""
        digest, inflater, in_header = hashlib.sha1(), zlib.decompressobj(), True
        try:
            with self._path(oid).open("rb") as file:
                while not inflater.eof and (packed := inflater.unconsumed_tail or file.read(CHUNK)):
                    chunk = inflater.decompress(packed, CHUNK)
                    digest.update(chunk)
                    yield chunk.partition(b"\0")[2] if in_header else chunk
                    in_header = False
        except (FileNotFoundError, zlib.error):
            pass
        if not inflater.eof or digest.hexdigest() != oid:
            raise RollbackError(f"object {oid} in {self._folder} is missing or was altered")

    def read(self, oid: str) -> bytes:
        return b"".join(self.chunks(oid))

    def commit(self, manifest: Manifest, message: str, flush: Flush) -> str:
        names = {oid: oid for oid in contents_of(manifest)}
        names["manifest.json"] = self.put_bytes(manifest.encode(), flush)
        rows = (b"100644 %s\0%s" % (n.encode(), bytes.fromhex(names[n])) for n in sorted(names))
        tree = self.put_bytes(b"".join(rows), flush, b"tree")
        who = f"fumehood <> {int(time.time())} +0000"
        text = f"tree {tree}\nauthor {who}\ncommitter {who}\n\n{message}\n"
        commit = self.put_bytes(text.encode(), flush, b"commit")
        with (self._folder / "ref.new").open("w") as ref:
            print(commit, file=ref, flush=True)
            flush.add(ref.fileno())
        (self._folder / "ref.new").rename(self._refs / commit)
        return commit

    def manifest(self, commit: str) -> Manifest:
        tree = self.read(self.read(commit).split()[1].decode())
        # "manifest.json" sorts after every hexadecimal name, so its id ends the tree.
        return Manifest.decode(json.loads(self.read(tree[-20:].hex())))

    def stages(self) -> set[str]:
        return {ref.name for ref in self._refs.glob("*")}

    def drop(self, commit: str) -> None:
        (self._refs / commit).unlink(missing_ok=True)

    def prune(self) -> None:
        if (self._folder / "HEAD").exists():
            for leftover in (self._folder / "objects").glob("obj*"):
                leftover.unlink()
            self._run("prune", "--expire=now")

    def disk_use(self) -> int:
        return sum(path.lstat().st_blocks * 512 for path in self._folder.glob("objects/*/*"))

    def diff(self, old: str, new: str) -> bytes:
        """The hunks of a unified diff between two blobs."""
        _, text = self._run("diff", "--text", "--no-ext-diff", "--no-textconv", old, new)
        return text[text.find(b"\n@@") + 1 :]

    def merge(self, base: str, ours: bytes, theirs: str) -> bytes | None:
        """Both sides' edits to `base`, or None if they overlap or are not text."""
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            paths = [Path(folder, name) for name in ("ours", "base", "theirs")]
            for path, data in zip(paths, (ours, self.read(base), self.read(theirs)), strict=True):
                path.write_bytes(data)
            status, merged = self._run("merge-file", "-p", *map(str, paths), check=False)
        return merged if status == 0 else None

    def _run(self, *arguments: str, check: bool = True) -> tuple[int, bytes]:
        # GitPython runs `git` from PATH as it is imported, and PATH may lead into a workspace.
        planted = os.environ.setdefault("GIT_PYTHON_GIT_EXECUTABLE", self._git) == self._git
        try:
            from git import Git
        finally:
            if planted:
                os.environ.pop("GIT_PYTHON_GIT_EXECUTABLE", None)

        # GitPython can add to the environment, but cannot take away from it.
        clean = ["/usr/bin/env", "-i", "GIT_CONFIG_NOSYSTEM=1", f"GIT_DIR={self._folder}"]
        runner: Any = Git(self._folder)
        status, output, complaint = runner.execute(
            [*clean, self._git, *arguments],
            with_extended_output=True,
            with_exceptions=False,
            stdout_as_string=False,
            strip_newline_in_stdout=False,
        )
        if check and status != 0:
            raise RollbackError(f"git {arguments[0]} failed in {self._folder}: {complaint}")
        return status, output


def contents_of(manifest: Manifest) -> dict[str, int]:
    """The blobs that a stage keeps, with their sizes."""
    return {
        entry.content: entry.size
        for change in manifest.changes
        for entry in (None if change.path in manifest.unkept else change.before, change.after)
        if entry and entry.kind is Kind.FILE
    }
