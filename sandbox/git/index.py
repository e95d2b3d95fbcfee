"""Reading git's index and objects, which are hostile files.

git does the work, in an empty repository of our own, so that no setting or hook of the
workspace or the user is ever in force.
"""

import contextlib
import hashlib
import os
import re
import resource
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fumehood.git_process import isolated, run_git
from fumehood.rollback.change import ancestors_of

from ..errors import SandboxError
from ..scratch import Scratch
from .layout import MAX_INDEX, Repository, read_index

EMPTY_BLOBS = {make(b"blob 0\0").hexdigest() for make in (hashlib.sha1, hashlib.sha256)}
_INDEX = re.compile(r"(?:.*/)?\.git/(?:(?:modules|worktrees)/.+/)?index", re.DOTALL)
_OBJECT_FILE = r"objects/(?:[0-9a-f]{2}/[0-9a-f]+|pack/[\w-]+\.(?:pack|idx))"
_SHA256 = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"
_ENTRY = rb"(\w) (\d+) (\w+) (\d)\t([^\0]*)\0[^\0]*?mtime: (\d+):(\d+)\n[^\0]*?size: (\d+)[^\n]*\n"
_DIFFERENCE = rb":+(?:\d+ )+(?:[0-9a-f]+ )*([0-9a-f]+) [A-Z]+\0([^\0]*)\0"
_TREE_DIFFERENCE = rb"\w+ \w+\n|:(\d+) (\d+) (\w+) (\w+) \w\0([^\0]*)\0"
_FEW_PATHS = 20
_MAX_PATHSPECS = 200
_SECONDS = 60
_MAX_MEMORY = 2 << 30


class IndexEntry(NamedTuple):
    """One path's entry in a git index."""

    mode: int
    blob: str
    is_merged: bool
    is_skipped: bool
    """It has the `skip-worktree` bit."""
    mtime_ns: int
    size: int
    """Of the file in the working tree, when git last looked. 0 if git does not know."""


class Blob(NamedTuple):
    """What a tree or an index has at a path."""

    mode: int
    id: str


class Difference(NamedTuple):
    """A path of a repository, with what one tree has there and what another has."""

    path: str
    old: Blob | None
    new: Blob | None


def is_index(path: str) -> bool:
    return _INDEX.fullmatch(path) is not None


def is_shared_index(name: str) -> bool:
    return re.fullmatch(r"sharedindex\.[0-9a-f]+", name) is not None


def is_among(path: str, paths: Collection[str]) -> bool:
    """Whether it is one of these, or lies below one."""
    return path in paths or any(above in paths for above in ancestors_of(path))


def may_track(index: bytes, paths: Collection[str]) -> bool:
    """A check without git. Versions 2 and 3 spell out each path, unless split or sparse."""
    if index[:8] not in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3") or len(paths) > _FEW_PATHS:
        return bool(index)
    return any(word in index for word in (b"link\0", b"sdir\0", *map(os.fsencode, paths)))


class GitIndex:
    """Opens isolated readers of git indexes, and compares indexes."""

    def __init__(self, git: str, scratch_parent: Path) -> None:
        self._git, self._scratch_parent = git, scratch_parent

    def equivalent(self, path: str, one: bytes, other: bytes, host: str = "") -> bool:
        """Whether these are two states of an index that differ only by a refresh.

        `host` is the absolute path. A split or sparse index cannot be read without its folder.
        """
        if not is_index(path):
            return False
        with self.reader(Repository.behind(os.path.dirname(host)) if host else None) as reader:
            return reader.equivalent(one, other)

    @contextlib.contextmanager
    def reader(
        self, repository: Repository | None, staged: Mapping[str, str] | None = None
    ) -> Iterator["GitReader"]:
        """`staged` has the files that a call wrote, by the absolute paths that they would get."""
        with contextlib.closing(Scratch(self._scratch_parent)) as scratch:
            yield GitReader(self._git, scratch.path, repository, staged or {})


class GitReader:
    """One repository's indexes and objects. A method gives None if git cannot read them."""

    def __init__(
        self, git: str, folder: Path, repository: Repository | None, staged: Mapping[str, str]
    ) -> None:
        self._git, self.folder = git, folder
        self.hash_name = "sha1"
        for name in ("objects/info", "refs", "tree", "new/objects", "none"):
            (folder / name).mkdir(parents=True)
        (folder / "HEAD").write_text("ref: refs/heads/unused\n")
        if repository is None:
            return
        self.hash_name = repository.hash_name(staged.get(f"{repository.common}/config"))
        if self.hash_name == "sha256":
            (folder / "config").write_text(_SHA256)
        quoted = re.sub(rb'["\\\n]', lambda m: b"\\%03o" % m[0][0], os.fsencode(repository.objects))
        (folder / "objects/info/alternates").write_bytes(b'../new/objects\n"%s"\n' % quoted)
        halves = {p.name: str(p) for p in Path(repository.own).glob("sharedindex.*")}
        for path, source in staged.items():
            if re.fullmatch(_OBJECT_FILE, name := path.removeprefix(f"{repository.common}/")):
                (folder / "new" / name).parent.mkdir(exist_ok=True)
                (folder / "new" / name).symlink_to(source)
            elif is_shared_index(name := path.removeprefix(f"{repository.own}/")):
                halves[name] = source
        for name, source in halves.items():  # Copied, since git sets the time of one that it reads.
            (folder / name).write_bytes(read_index(source))

    def id_of(self, kind: str, content: bytes = b"") -> str:
        header = b"%s %d\0" % (kind.encode(), len(content))
        return hashlib.new(self.hash_name, header + content).hexdigest()

    def resolved(self, names: Collection[str], kind: str) -> dict[str, str]:
        """For each id that leads to an object of this kind, that object's id."""
        names = list(names)
        feed = as_lines([f"{name}^{{{kind}}}" for name in names])
        rows = required(self.run("cat-file", "--batch-check", feed=feed)) if names else b""
        pairs = zip(names, (row.split() for row in rows.decode().splitlines()), strict=True)
        return {name: row[0] for name, row in pairs if row[1] == kind}

    def differences(
        self, pairs: Sequence[tuple[str, str]], *options: str
    ) -> list[list[Difference]]:
        """For each pair of trees, the files in which they differ."""
        feed = as_lines([" ".join(pair) for pair in pairs])
        command = ("diff-tree", "--stdin", "-r", "--raw", "--no-renames", "-z", *options)
        listing = required(self.run(*command, feed=feed)) if pairs else b""
        found: list[list[Difference]] = []
        for row in re.finditer(_TREE_DIFFERENCE, listing):
            if row[1] is None:
                found.append([])
                continue
            sides = ((int(row[n], 8), row[n + 2].decode()) for n in (1, 2))
            old, new = (Blob(*side) if side[0] else None for side in sides)
            found[-1].append(Difference(os.fsdecode(row[5]), old, new))
        if len(found) != len(pairs):
            required(None)
        return found

    def equivalent(self, one: bytes, other: bytes) -> bool:
        listings = [self.run_on(i, "ls-files", "--stage", "-v", "-z") for i in (one, other)]
        return listings[0] is not None and listings[0] == listings[1]

    def names(self, index: bytes) -> bytes | None:
        """Every path, with a NUL after each.

        The folders of a sparse index are left out. What they hold comes from objects, which a
        call can swap, so it must not decide what is shown.
        """
        return self.run_on(index, "ls-files", "-z", objects="none") if index else b""

    def entries(self, index: bytes, paths: Collection[str]) -> dict[str, IndexEntry] | None:
        """Those at or below `paths`."""
        if not paths or not may_track(index, paths):
            return {}
        listing = self.run_on(
            index, "ls-files", "--stage", "-t", "--debug", "-z", *pathspecs(paths)
        )
        if listing is None:
            return None
        found = {}
        for tag, mode, blob, stage, name, seconds, nanoseconds, size in re.findall(_ENTRY, listing):
            if is_among(path := os.fsdecode(name), paths):
                mtime_ns = int(seconds) * 10**9 + int(nanoseconds)
                found[path] = IndexEntry(
                    int(mode, 8), blob.decode(), stage == b"0", tag == b"S", mtime_ns, int(size)
                )
        return found

    def marked(self, index: bytes, files: Sequence[str], *, skip: bool) -> bytes | None:
        """The index with `skip-worktree` set or cleared on these files, all of which it has."""
        flag = "--skip-worktree" if skip else "--no-skip-worktree"
        names = b"".join(os.fsencode(name) + b"\0" for name in files)
        options = ("--no-split-index", flag, "-z", "--stdin")
        done = self.run_on(index, "update-index", *options, feed=names)
        return None if done is None else (self.folder / "index").read_bytes()

    def without_stat(self, index: bytes, entries: Mapping[str, IndexEntry]) -> bytes | None:
        """The index with these entries made anew, so that git has to read their files."""
        rows = (f"{entry.mode:o} {entry.blob}\t{path}\0" for path, entry in entries.items())
        feed = os.fsencode("".join(rows))
        done = self.run_on(index, "update-index", "-z", "--index-info", feed=feed)
        return None if done is None else (self.folder / "index").read_bytes()

    def blobs(self, ids: Collection[str], max_size: int, max_total: int) -> dict[str, bytes]:
        """The content of those that are there, as far as the limits in bytes go."""
        wanted = []
        for blob, kind, size in self._described(ids):
            if kind == "blob" and size <= min(max_size, max_total):
                wanted.append((blob, size))
                max_total -= size
        feed = as_lines([blob for blob, _ in wanted])
        output = self.run("cat-file", "--batch=", feed=feed) if wanted else None
        found, start = {}, 0
        for blob, size in wanted if output else ():  # Each stands between two newlines.
            found[blob] = (output or b"")[start + 1 : start + 1 + size]
            start += size + 2
        return found

    def new_commits(self, fetched: Collection[str]) -> list[str]:
        """Those among the staged objects that the host lacks, and no `fetched` commit leads to."""
        options = ("--batch-all-objects", "--batch-check", "--unordered")
        listing = required(self.run("cat-file", *options, objects="new/objects"))
        commits = set(re.findall(r"(\w+) commit ", os.fsdecode(listing)))
        if commits:
            alternates = (self.folder / "objects/info/alternates").read_bytes()
            (self.folder / "old/objects/info").mkdir(parents=True)
            (self.folder / "old/objects/info/alternates").write_bytes(alternates.split(b"\n")[1])
            commits -= {commit for commit, _, _ in self._described(commits, "old/objects")}
        if commits and fetched:
            tips = [*commits, *(f"^{commit}" for commit in fetched)]
            own = self.run("rev-list", "--ignore-missing", "--stdin", feed=as_lines(tips))
            commits &= commits if own is None else set(own.decode().split())
        return sorted(commits)

    def committed(self, commits: Sequence[str], paths: Collection[str]) -> set[tuple[str, str]]:
        """Each path at or below `paths` that one of the commits changes, with its new blob.

        That is "" where the commit deletes it.
        """
        options = ("--stdin", "--root", "-r", "-c", "--raw", "--no-renames", "--no-commit-id", "-z")
        listing = required(
            self.run("diff-tree", *options, *pathspecs(paths), feed=as_lines(commits))
        )
        return {
            (os.fsdecode(path), blob.decode() if blob.strip(b"0") else "")
            for blob, path in re.findall(_DIFFERENCE, listing)
            if is_among(os.fsdecode(path), paths)
        }

    def not_ignored(self, top: str, paths: set[str], ignores: Sequence[bytes]) -> set[str]:
        """Of these paths in a working tree, by its `.gitignore` files and these further ones."""
        if not paths:
            return paths
        (self.folder / "info").mkdir(exist_ok=True)
        (self.folder / "info/exclude").write_bytes(b"\n".join(ignores))
        feed = b"".join(b"./%s\0" % os.fsencode(path) for path in paths)
        command = ("-C", top, f"--work-tree={top}", "--no-literal-pathspecs", "check-ignore")
        ignored = self.run(*command, "--no-index", "-z", "--stdin", feed=feed) or b""
        return paths - {path[2:] for path in os.fsdecode(ignored).split("\0")}

    def _described(
        self, ids: Collection[str], objects: str = "objects"
    ) -> list[tuple[str, str, int]]:
        """The id, type and size of those that are there."""
        listing = self.run("cat-file", "--batch-check", feed=as_lines(ids), objects=objects) or b""
        rows = re.findall(r"(\w+) (\w+) (\d+)\n", os.fsdecode(listing))
        return [(name, kind, int(size)) for name, kind, size in rows]

    def run_on(
        self, index: bytes, *arguments: str, feed: bytes = b"", objects: str = "objects"
    ) -> bytes | None:
        config = self.folder / "config"
        if not config.exists():  # The repository is not known, or has SHA-1.
            is_sha256 = hashlib.sha256(index[:-32]).digest() == index[-32:]
            config.write_text(_SHA256 if is_sha256 else "")
        (self.folder / "index").write_bytes(index)
        return self.run(*arguments, feed=feed, objects=objects)

    def run(
        self, *arguments: str, feed: bytes = b"", objects: str = "objects", seconds: int = _SECONDS
    ) -> bytes | None:
        environment = isolated(self.folder) | {
            "GIT_OBJECT_DIRECTORY": str(self.folder / objects),
            "GIT_WORK_TREE": str(self.folder / "tree"),
            "GIT_LITERAL_PATHSPECS": "1",
        }
        with open(self.folder / "output", "w+b") as output:
            try:
                git = run_git(
                    [self._git, *arguments],
                    environment,
                    cwd=self.folder / "tree",
                    timeout=seconds,
                    stdin=feed,
                    stdout=output,
                    keep_stderr=False,
                    on_start=_limit,
                )
            except TimeoutError:
                cause = f"git could not read the repository's index or objects in {seconds} seconds"
                raise SandboxError(cause, "check it with `git fsck`") from None
            output.seek(0)
            return output.read() if git.returncode == 0 else None


def _limit(pid: int) -> None:
    """A few small trees that name one another can stand for billions of paths."""
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_DATA: _MAX_MEMORY,
        resource.RLIMIT_FSIZE: MAX_INDEX,
    }
    for kind, most in limits.items():
        with contextlib.suppress(OSError):  # It has ended, or has a lower limit.
            resource.prlimit(pid, kind, (most, most))


def required(output: bytes | None) -> bytes:
    """A check that git could not make has not passed."""
    if output is None:
        cause = "git cannot read the objects that the call wrote, so they cannot be judged"
        raise SandboxError(cause, "run that git command outside the sandbox")
    return output


def as_lines(ids: Collection[str]) -> bytes:
    return "".join(f"{name}\n" for name in ids).encode()


def pathspecs(paths: Collection[str]) -> tuple[str, ...]:
    """git tries each pathspec on each entry, so with many it is quicker to list everything."""
    return ("--", *paths) if len(paths) <= _MAX_PATHSPECS else ()
