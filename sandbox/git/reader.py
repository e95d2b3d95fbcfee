"""Reading a repository's objects, which are hostile files.

git does the work, in an empty repository of our own, so that no setting or hook of the
workspace or the user is ever in force.
"""

import contextlib
import hashlib
import os
import re
import resource
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fumehood.git_process import isolated, run_git
from fumehood.rollback.change import ancestors_of

from ..errors import SandboxError
from .layout import MAX_INDEX, Repository, read_index

_OBJECT_FILE = r"objects/(?:[0-9a-f]{2}/[0-9a-f]+|pack/[\w-]+\.(?:pack|idx))"
SHA256_CONFIG = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"
_DIFFERENCE = rb":+(?:\d+ )+(?:[0-9a-f]+ )*([0-9a-f]+) [A-Z]+\0([^\0]*)\0"
_TREE_DIFFERENCE = rb"\w+ \w+\n|:(\d+) (\d+) (\w+) (\w+) \w\0([^\0]*)\0"
_MAX_PATHSPECS = 200
_SECONDS = 60
_MAX_MEMORY = 2 << 30


class Blob(NamedTuple):
    """What a tree or an index has at a path."""

    mode: int
    id: str


class Difference(NamedTuple):
    """A path of a repository, with what one tree has there and what another has."""

    path: str
    old: Blob | None
    new: Blob | None


def is_shared_index(name: str) -> bool:
    return re.fullmatch(r"sharedindex\.[0-9a-f]+", name) is not None


def is_among(path: str, paths: Collection[str]) -> bool:
    """Whether it is one of these, or lies below one."""
    return path in paths or any(above in paths for above in ancestors_of(path))


class ObjectReader:
    """Runs git on one repository's objects. A method gives None if git cannot read them."""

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
            (folder / "config").write_text(SHA256_CONFIG)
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
