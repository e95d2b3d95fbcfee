"""Where change sets and their content are kept.

A change set is one parentless commit in a private git repository, kept by `refs/stages/<commit>`.
Its tree has `manifest.json` and the blobs that the manifest names. Large files and large folders
get no blobs: the side of them that is not in the workspace lies in the call's archive,
`files/<call>/before` or `files/<call>/after`, and gets there by rename.

Guarantees: a blob that is read has the id that was asked for; and git runs with none of the
user's or the workspace's configuration, hooks or filters.
"""

import contextlib
import errno
import hashlib
import io
import json
import os
import secrets
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from fumehood.frozen import frozen
from fumehood.git_process import isolated, run_git

from ..change import Kind, Workspace
from ..errors import RollbackError
from ..files import CHUNK, Flush
from ..tree import WRITE, Tree
from .manifest import Manifest

_BLOCK = 4096
_CONFIG = "[core]\n\tbare = true\n\thooksPath = /dev/null\n[gc]\n\tauto = 0\n"


@frozen
class Source:
    """A tree that has a change set's new content, under the same paths."""

    files: Workspace
    is_movable: bool = False
    """No process can still write to it, so its files may be renamed into the workspace."""
    is_stored: bool = False
    """It is an archive, and not a stage that ends with the call."""

    @contextlib.contextmanager
    def opened(self) -> Iterator[Tree | None]:
        if not os.path.isdir(self.files.root):
            yield None
            return
        with Tree(self.files, WRITE) as tree:
            yield tree


class ObjectStore:
    """The private git repository, and the archives beside it."""

    def __init__(self, folder: Path, git: str) -> None:
        self._folder, self._git = folder / "store.git", git
        self._refs = self._folder / "refs" / "stages"
        self._archives, self._trash = folder / "files", folder / "trash"
        self.journals, self._forgotten = folder / "journals", folder / "forgotten"

    def note_forgotten(self, call_ids: Iterable[str]) -> None:
        """A full disk must not stop the forgetting, which makes room."""
        if lines := "".join(f"\n{call_id!a}" for call_id in call_ids):
            with contextlib.suppress(OSError), self._forgotten.open("a") as file:
                file.write(lines)

    def was_forgotten(self, call_id: str) -> bool:
        with contextlib.suppress(FileNotFoundError), self._forgotten.open() as file:
            return ascii(call_id) in map(str.strip, file)
        return False

    def archive(self, call_id: str, side: str = "") -> str:
        name = hashlib.sha256(ascii(call_id).encode()).hexdigest()[:24]
        return str(self._archives / name / side)

    def archives(self) -> set[str]:
        return set(map(str, self._archives.glob("*")))

    def discard(self, archive: str) -> None:
        """Removing many files takes long, so that is left to `empty_trash`, outside any lock."""
        if os.path.exists(archive):
            try:
                self._trash.mkdir(exist_ok=True)
                os.rename(archive, self._trash / secrets.token_hex(8))
            except OSError:  # The disk is full.
                _remove(Path(archive))

    def empty_trash(self) -> None:
        for folder in self._trash.glob("*"):
            with contextlib.suppress(OSError):  # Another process is at it too.
                _remove(folder)

    @cached_property
    def _objects(self) -> Any:
        from gitdb import LooseObjectDB  # GitPython's object database: no process is started.

        self._create()
        return LooseObjectDB(str(self._folder / "objects"))

    def _create(self) -> None:
        if not (self._folder / "HEAD").exists():
            self._refs.mkdir(parents=True, exist_ok=True)
            (self._folder / "objects").mkdir(exist_ok=True)
            (self._folder / "config").write_text(_CONFIG)
            draft = self._draft()
            draft.write_text("ref: refs/heads/unused\n")
            draft.rename(self._folder / "HEAD")

    def _draft(self) -> Path:
        """Named like gitdb's own drafts, so that `prune` removes one that a kill has left."""
        return self._folder / "objects" / f"obj{secrets.token_hex(8)}"

    def _path(self, oid: str) -> str:
        return f"{self._folder}/objects/{oid[:2]}/{oid[2:]}"

    def has(self, oid: str) -> bool:
        if len(oid) != 40:
            return False
        try:
            if os.stat(self._path(oid)).st_size:
                return True
            os.unlink(self._path(oid))  # A power cut left it empty, and gitdb would not mend it.
        except FileNotFoundError:
            pass
        return False

    def put(self, source: IO[bytes], size: int, flush: Flush | None, kind: bytes = b"blob") -> str:
        from gitdb import IStream

        try:
            oid: str = self._objects.store(IStream(kind, size, source)).hexsha.decode()
        except OSError as error:
            code = error.errno or errno.ENOSPC  # gitdb reports a short write with no number.
            raise OSError(code, os.strerror(code), str(self._folder)) from None
        if flush:
            with open(self._path(oid), "rb") as stored:
                flush.add(stored.fileno())
        return oid

    def put_bytes(self, data: bytes, flush: Flush, kind: bytes = b"blob") -> str:
        return self.put(io.BytesIO(data), len(data), flush, kind)

    def chunks(self, oid: str) -> Iterator[bytes]:
        """An object's content. The last step raises if it is not what `oid` promises."""
        digest, inflater, in_header = hashlib.sha1(), zlib.decompressobj(), True
        try:
            with open(self._path(oid), "rb") as file:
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

    def blobs_of(self, manifest: Manifest) -> set[str]:
        sides = (entry for change in manifest.changes for entry in change[1:3] if entry)
        named = {e.content for e in sides if e.content and e.kind is Kind.FILE}
        return set(filter(self.has, named))

    def commit(self, manifest: Manifest, encoded: bytes, flush: Flush) -> str:
        names = {oid: oid for oid in self.blobs_of(manifest)}
        names["manifest.json"] = self.put_bytes(encoded, flush)
        rows = (b"100644 %s\0%s" % (n.encode(), bytes.fromhex(names[n])) for n in sorted(names))
        tree = self.put_bytes(b"".join(rows), flush, b"tree")
        who = f"fumehood <> {int(time.time())} +0000"
        text = f"tree {tree}\nauthor {who}\ncommitter {who}\n\n{secrets.token_hex(8)}\n"
        commit = self.put_bytes(text.encode(), flush, b"commit")
        with (draft := self._draft()).open("w") as ref:
            print(commit, file=ref, flush=True)
            flush.add(ref.fileno())
        draft.rename(self._refs / commit)
        return commit

    def _manifest_id(self, commit: str) -> str:
        # "manifest.json" sorts after every hexadecimal name, so its id ends the tree.
        return self.read(self.read(commit).split()[1].decode())[-20:].hex()

    def manifest(self, commit: str) -> Manifest:
        return Manifest.decode(json.loads(self.read(self._manifest_id(commit))))

    def size_of(self, commit: str, manifest: Manifest, *, side: str) -> int:
        """The disk that a change set takes while its `side` is the one in the store."""
        blobs = self.blobs_of(manifest)
        sizes = {}
        for change in manifest.changes:
            entry = change.before if side == "before" else change.after
            if change.in_place or (side != "after" and change.path in manifest.unkept):
                continue
            if entry and entry.kind is Kind.FILE and entry.content not in blobs:
                sizes[entry.hard_link or change.path] = max(entry.size - entry.holes, _BLOCK)
        objects = (os.stat(self._path(oid)) for oid in (*blobs, self._manifest_id(commit)))
        return sum(sizes.values()) + sum(s.st_blocks * 512 for s in objects) + 3 * _BLOCK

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
        total = 0
        for folder, _, names in os.walk(self._folder.parent):
            for name in names:
                with contextlib.suppress(OSError):
                    total += os.lstat(f"{folder}/{name}").st_blocks * 512
        return total

    def diffs(self, pairs: Sequence[tuple[str, str]]) -> list[bytes]:
        """The hunks of a unified diff for each pair of blobs, from one run of git."""
        trees = [self._numbered(blobs) for blobs in zip(*pairs, strict=True)]
        options = ("--text", "--no-ext-diff", "--no-textconv", "--no-renames")
        text = self._run("diff", *options, *trees)[1] if pairs else b""
        hunks = [b""] * len(pairs)
        # A line of content starts with a sign or a space, so it cannot pass for a header.
        for part in (b"\n" + text).split(b"\ndiff --git a/")[1:]:
            hunks[int(part[:8])] = part[part.index(b"\n@@") + 1 :].removesuffix(b"\n") + b"\n"
        return hunks

    def similar(self, old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
        """The places of the blobs that git takes for renames, also where they were edited."""
        if not old or not new:
            return []
        trees = self._numbered(old), self._numbered(new, len(old))
        _, text = self._run("diff", "--name-status", "--find-renames", "--diff-filter=R", *trees)
        rows = (line.split() for line in text.splitlines())
        return [(int(source), int(target) - len(old)) for _, source, target in rows]

    def _numbered(self, blobs: Iterable[str], start: int = 0) -> str:
        """A tree whose files are named by their places. Nothing refers to it, so it is pruned."""
        rows = (b"100644 %08d\0%s" % (n, bytes.fromhex(b)) for n, b in enumerate(blobs, start))
        tree = b"".join(rows)
        return self.put(io.BytesIO(tree), len(tree), None, b"tree")

    def ignored(self, root: str, paths: Iterable[str]) -> set[str]:
        """Those that the `.gitignore` files of a workspace name. Nothing else of it is read."""
        self._create()
        names = b"".join(b"./%s\0" % os.fsencode(path) for path in paths)
        command = [self._git, "--work-tree=.", "check-ignore", "--no-index", "-z", "--stdin"]
        try:
            found = run_git(
                command, isolated(self._folder), cwd=root, timeout=30, stdin=names
            ).stdout
        except TimeoutError:
            return set()
        return {os.fsdecode(name[2:]) for name in found.split(b"\0")}

    def merge(self, base: str, ours: bytes, theirs: str) -> bytes | None:
        """Both sides' edits to `base`, or None if they overlap or are not text."""
        import tempfile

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


def _remove(folder: Path) -> None:
    with Tree(Workspace(str(folder.parent)), WRITE) as tree:
        tree.remove(folder.name)
