"""A git repository as a source.

Guarantees: one commit is fetched into a bare repository of our own, and read as objects. It is in
the history of a branch or a tag, and of the named one if there is one: a host also serves the
commits of strangers' forks and pull requests under a repository's URL. With no checkout there is
no filter, attribute or submodule, and hooks are off. The user's own git settings apply, as their
logins and proxies are there.
"""

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import IO, cast
from urllib.parse import unquote

from fumehood.git_process import GitProcess, start_git
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.programs import SYSTEM_PATH, find_program, path_outside
from fumehood.runtime.result import Outcome
from fumehood.runtime.skills.content import MAX_BYTES
from fumehood.runtime.skills.installed.database import Origin

from .tree import CHUNK, MAX_PATH_BYTES, File, SizeLimit, SourceTree

FETCH_SECONDS = 600
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "fetch.unpackLimit=1",  # One pack, whose size is that of the download.
    "gc.auto=0",
    "maintenance.auto=false",
    "transfer.bundleURI=false",
)
_INHERITED_VARIABLES = re.compile(
    r"(?!GIT_).*|GIT_(SSH|SSL_|PROXY_SSL_|HTTP_|CONFIG_|ASKPASS|TERMINAL_).*"
)
# A repository on this machine is served by a git that reads that repository's settings.
_LOCAL_SERVER = "--upload-pack=GIT_ALLOW_PROTOCOL=none GIT_NO_LAZY_FETCH=1 git-upload-pack"
_EVERYTHING = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")


class _Repository:
    """A bare repository in a scratch folder, into which one URL is fetched."""

    def __init__(self, url: str, scratch: Path, workspace: str, redirects: bool = True) -> None:
        if not (program := find_program("git", workspace, SYSTEM_PATH)):
            raise FumehoodError("git is not installed", Outcome.FAILED, "install git")
        self._url, self._folder, self._log = url, scratch / "git", scratch / "log"
        self._command = [program, f"--git-dir={self._folder}"]
        self._command += [word for setting in _SETTINGS for word in ("-c", setting)]
        if not redirects:
            self._command += ["-c", "http.followRedirects=false"]
        protocols = "https:ssh:file:http" if url.startswith("http:") else "https:ssh:file"
        self._environment = {
            k: v for k, v in os.environ.items() if _INHERITED_VARIABLES.fullmatch(k)
        }
        self._environment |= {
            "GIT_ALLOW_PROTOCOL": protocols,
            "GIT_ALLOC_LIMIT": str(MAX_BYTES),  # A small delta can describe a huge object.
            "GIT_NO_REPLACE_OBJECTS": "1",
            "PATH": path_outside(workspace),  # Git looks for ssh and its helpers there.
        }
        if not self.run("init", "--quiet", "--bare", "--template=", "--object-format=sha1"):
            raise self.failure()

    def start(self, *words: str, piped: bool = False) -> AbstractContextManager[GitProcess]:
        command = [*self._command, *words]
        return start_git(command, self._folder.parent, self._environment, self._log, piped=piped)

    def run(self, *words: str) -> bool:
        deadline = time.monotonic() + FETCH_SECONDS
        with self.start(*words) as process:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
                SizeLimit(self._url).spend(0, self._size())
                if process.returncode is not None:
                    return process.returncode == 0
                if time.monotonic() > deadline:
                    message = f"{self._url} was not fetched within {FETCH_SECONDS} seconds"
                    raise FumehoodError(message, Outcome.TIMEOUT)

    def _size(self) -> int:
        size = 0
        for file in (self._log, *self._folder.glob("objects/*/*")):
            with contextlib.suppress(FileNotFoundError):
                size += file.stat().st_size
        return size

    def output(self) -> str:
        with open(self._log, "rb") as log:
            return " ".join(log.read(1000).decode(errors="replace").split())

    def failure(self) -> FumehoodError:
        return FumehoodError(f"{self._url} could not be fetched: {self.output()}", Outcome.FAILED)

    def commit_of(self, ref: str, commit: str) -> str:
        """The id of the commit that `ref` names; or `commit`, if that is in its history."""
        is_id = re.fullmatch(r"[0-9a-fA-F]{7,40}", ref)
        name = None if is_id and len(ref) == 40 else self._fetch_tip(ref)
        if name is None:
            if not is_id:
                raise self.failure()
            found = self._published(ref)
            if commit not in ("", found):
                raise self._unpublished(commit, ref)
            return found
        tip = self._resolved("FETCH_HEAD")
        if commit in ("", tip):
            return tip
        if not ref:  # The default branch may have changed since.
            return self._published(commit)
        self._fetch_history(name)
        if not self.run("merge-base", "--is-ancestor", commit, "FETCH_HEAD"):
            raise self._unpublished(commit, ref)
        return self._resolved(commit)

    def _fetch(self, *refs: str, depth: tuple[str, ...] = ()) -> bool:
        options = ["--quiet", "--no-tags", "--no-recurse-submodules", *depth]
        if self._url.startswith("file:"):
            options.append(_LOCAL_SERVER)
        return self.run("fetch", *options, "--", self._url, *refs)

    def _fetch_tip(self, ref: str) -> str | None:
        """Fetch a branch or a tag, never a ref such as `pull/1/head`. Returns its full name."""
        is_whole = ref in ("", "HEAD") or ref.startswith(("refs/heads/", "refs/tags/"))
        for name in [ref or "HEAD"] if is_whole else [f"refs/tags/{ref}", f"refs/heads/{ref}"]:
            # Not every server supports shallow fetches.
            if self._fetch(name, depth=("--depth=1",)) or (
                "shallow" in self.output() and self._fetch(name)
            ):
                return name
        return None

    def _fetch_history(self, *refs: str) -> None:
        depth = ("--unshallow",) if (self._folder / "shallow").exists() else ()
        if not self._fetch(*refs, depth=depth):
            raise self.failure()

    def _published(self, commit: str) -> str:
        self._fetch_history(*_EVERYTHING)
        # Having the object proves nothing, since a server may send more than it was asked for.
        holders = ("for-each-ref", "--count=1", "--format=held", "refs/heads", "refs/tags")
        if not self.run(*holders, f"--contains={commit}") or self.output() != "held":
            raise self._unpublished(commit, "any branch or tag")
        return self._resolved(commit)

    def _unpublished(self, commit: str, where: str) -> FumehoodError:
        message = f"{self._url} has no commit {commit} in the history of {where}"
        return FumehoodError(message, Outcome.REFUSED, "name a branch or a tag that has it")

    def _resolved(self, name: str) -> str:
        if not self.run("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}"):
            raise FumehoodError(f"what {self._url} gave is no commit")
        return self.output()[-40:]


def published_commit(origin: Origin, scratch: Path, workspace: str) -> str:
    return _Repository(origin.location, scratch, workspace).commit_of(origin.ref, origin.commit)


def git_tree(
    origin: Origin, scratch: Path, workspace: str, stack: ExitStack, *, redirects: bool = True
) -> SourceTree:
    git, url = _Repository(origin.location, scratch, workspace, redirects), origin.location
    commit = git.commit_of(origin.ref, origin.commit)
    if origin.commit not in ("", commit):
        raise FumehoodError(f"{url} gave {commit} for the commit {origin.commit}")
    name = unquote(re.split("[/:]", url.removesuffix(".git").rstrip("/"))[-1])
    tree = SourceTree(url, name, commit)
    reader = stack.enter_context(git.start("cat-file", "--batch", piped=True))
    requests, replies = cast(IO[bytes], reader.stdin), cast(IO[bytes], reader.stdout)

    def read(blob: str, left: int) -> Iterator[bytes]:
        os.write(requests.fileno(), f"{blob}\n".encode())
        if replies.readline() != f"{blob} blob {left}\n".encode():
            raise tree.refusal(f"the object {blob}", "is damaged")
        while left:
            if not (chunk := replies.read(min(left, CHUNK))):
                raise tree.refusal(f"the object {blob}", "is damaged")
            left -= len(chunk)
            yield chunk
        replies.read(1)

    # A few trees can stand for billions of paths, so each is counted as it is listed.
    with git.start("ls-tree", "-r", "-t", "-l", "-z", commit, piped=True) as lister:
        for record in _records(cast(IO[bytes], lister.stdout), tree):
            facts, _, path = os.fsdecode(record).partition("\t")
            mode, kind, blob, size = facts.split()
            if kind != "blob":
                tree.add(path, None)
                if kind != "tree":
                    tree.notes[path] = "is a submodule, and was left out"
            elif not size.isdigit() or (mode == "120000" and int(size) > MAX_PATH_BYTES):
                raise tree.refusal(path, "is damaged")
            elif mode == "120000":
                tree.add(path, os.fsdecode(b"".join(read(blob, int(size)))))
            else:
                tree.add(path, File(int(size), mode == "100755", partial(read, blob, int(size))))
        if lister.wait():
            raise git.failure()
    return tree


def _records(stream: IO[bytes], tree: SourceTree) -> Iterator[bytes]:
    rest = b""
    while chunk := stream.read(CHUNK):
        *records, rest = (rest + chunk).split(b"\0")
        yield from records
        if len(rest) > CHUNK:
            raise tree.refusal("a path", "is too long a name")
