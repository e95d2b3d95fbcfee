"""A git repository as a source.

Guarantees: one commit is fetched into a bare repository of our own, and read as objects. It is in
the history of a branch or a tag, and of the named one if there is one: a host also serves the
commits of strangers' forks and pull requests under a repository's URL. With no checkout there is
no filter, attribute or submodule, and hooks are off. The person's own git settings hold, as their
logins and proxies are there.
"""

import contextlib
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, cast
from urllib.parse import unquote

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.programs import SYSTEM_PATH, find_program
from fumehood.runtime.result import Outcome
from fumehood.runtime.skills.content import MAX_BYTES
from fumehood.runtime.skills.installed.database import Origin

from ..packages.search_path import path_outside
from .tree import CHUNK, MAX_PATH_BYTES, File, SizeLimit, Tree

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
    def __init__(self, url: str, scratch: Path, workspace: str, redirects: bool = True) -> None:
        if not (program := find_program("git", workspace, SYSTEM_PATH)):
            raise FumehoodError("git is not installed", Outcome.FAILED, "install git")
        self._url, self._folder, self._log = url, scratch / "git", scratch / "log"
        self._command = [program, f"--git-dir={self._folder}"]
        self._command += [word for setting in _SETTINGS for word in ("-c", setting)]
        self._command += ["-c", "http.followRedirects=false"] * (not redirects)
        self._environment = {
            k: v for k, v in os.environ.items() if _INHERITED_VARIABLES.fullmatch(k)
        }
        self._environment |= {
            "GIT_ALLOW_PROTOCOL": "https:ssh:file" + ":http" * url.startswith("http:"),
            "GIT_ALLOC_LIMIT": str(MAX_BYTES),  # A small delta can describe a huge object.
            "GIT_NO_REPLACE_OBJECTS": "1",
            "PATH": path_outside(workspace),  # Git looks for ssh and its helpers there.
        }
        if not self.run("init", "--quiet", "--bare", "--template=", "--object-format=sha1"):
            raise self.failure()

    @contextlib.contextmanager
    def start(self, *words: str, piped: bool = False) -> Iterator["subprocess.Popen[bytes]"]:
        with open(self._log, "wb") as log:
            process = subprocess.Popen(
                [*self._command, *words],
                cwd=self._folder.parent,
                env=self._environment,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else log,
                stderr=log,
            )
        with process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    _kill_tree(process.pid)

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
        if not ref:  # The repository's own branch may have been another one then.
            return self._published(commit)
        self._fetch_history(name)
        if not self.run("merge-base", "--is-ancestor", commit, "FETCH_HEAD"):
            raise self._unpublished(commit, ref)
        return self._resolved(commit)

    def _fetch(self, *refs: str, depth: tuple[str, ...] = ()) -> bool:
        options = ["--quiet", "--no-tags", "--no-recurse-submodules", *depth]
        options += [_LOCAL_SERVER] * self._url.startswith("file:")
        return self.run("fetch", *options, "--", self._url, *refs)

    def _fetch_tip(self, ref: str) -> str | None:
        """Returns its whole name. Git would also take `pull/1/head` for one."""
        is_whole = ref in ("", "HEAD") or ref.startswith(("refs/heads/", "refs/tags/"))
        for name in [ref or "HEAD"] if is_whole else [f"refs/tags/{ref}", f"refs/heads/{ref}"]:
            # Not every server gives out a part of its history.
            if self._fetch(name, depth=("--depth=1",)) or (
                "shallow" in self.output() and self._fetch(name)
            ):
                return name
        return None

    def _fetch_history(self, *refs: str) -> None:
        if not self._fetch(*refs, depth=("--unshallow",) * (self._folder / "shallow").exists()):
            raise self.failure()

    def _published(self, commit: str) -> str:
        self._fetch_history(*_EVERYTHING)
        # Having the object shows nothing, since a server may send more than it was asked for.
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
) -> Tree:
    git, url = _Repository(origin.location, scratch, workspace, redirects), origin.location
    commit = git.commit_of(origin.ref, origin.commit)
    if origin.commit not in ("", commit):
        raise FumehoodError(f"{url} gave {commit} for the commit {origin.commit}")
    name = unquote(re.split("[/:]", url.removesuffix(".git").rstrip("/"))[-1])
    tree = Tree(url, name, commit)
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
                tree.notes |= {path: "is a submodule, and was left out"} if kind != "tree" else {}
            elif not size.isdigit() or (mode == "120000" and int(size) > MAX_PATH_BYTES):
                raise tree.refusal(path, "is damaged")
            elif mode == "120000":
                tree.add(path, os.fsdecode(b"".join(read(blob, int(size)))))
            else:
                tree.add(path, File(int(size), mode == "100755", partial(read, blob, int(size))))
        if lister.wait():
            raise git.failure()
    return tree


def _records(stream: IO[bytes], tree: Tree) -> Iterator[bytes]:
    rest = b""
    while chunk := stream.read(CHUNK):
        *records, rest = (rest + chunk).split(b"\0")
        yield from records
        if len(rest) > CHUNK:
            raise tree.refusal("a path", "is too long a name")


def _kill_tree(pid: int) -> None:
    """git's helpers would go on writing. They share our process group, to ask at the terminal."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, handle := os.pidfd_open(pid))
        try:
            signal.pidfd_send_signal(handle, signal.SIGSTOP)
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                for child in children.read_text().split():
                    _kill_tree(int(child))
        finally:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            (waiter := select.poll()).register(handle, select.POLLIN)
            waiter.poll()
