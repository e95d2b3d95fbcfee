"""The sources that a worker accepts, and its checkouts of them.

Guarantees: nothing is fetched but from where the worker's own setting says, and no redirect is
followed. A checkout is written from git's objects, with no hook, filter or submodule, and is the
same on every worker.
"""

import os
import re
import shutil
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.registry.sources.location import checked_origin
from fumehood.runtime.registry.sources.repository import git_tree, published_commit
from fumehood.runtime.result import Outcome
from fumehood.runtime.skills.installed.database import Origin
from fumehood.sandbox.scratch import Scratch

from .git import plain_git

_MAX_CACHED = 8
_YEAR_1981 = 347_155_200  # A ZIP file, and so a wheel, takes no time before 1980.
# Whatever git, ssh or a server could decode or resolve into another place is left out.
_PLAIN = re.compile(r"(?a)(?!.*[/:]\.\.?(/|$))[\w.+~@:/\[\]-]+")
_SETTINGS = "[core]\n\trepositoryformatversion = 0\n\tbare = false\n"


def source_url(text: str) -> str:
    """As a person gives it: a URL, or a folder."""
    local = os.path.expanduser(text := text.strip())
    if "://" not in text and os.path.isdir(local):
        text = f"file://{os.path.realpath(local)}" + ("/" if text.endswith("/") else "")
    try:
        checked_origin(Origin("git", text))
    except FumehoodError as error:
        message = str(error).replace("that skills are fetched from", "of jobs")
        fix = "give a folder, or a URL with https://, ssh://, file:// or USER@HOST:"
        raise FumehoodError(message, fix=fix if message != str(error) else error.fix) from None
    if not _PLAIN.fullmatch(text):
        raise FumehoodError(f"a job's source may have no `..`, `%`, `*` or space: {text!r}")
    return text


def _resolved(url: str) -> str:
    if not url.startswith("file://"):
        return url
    real = os.path.realpath(url.removeprefix("file://"))
    return f"file://{real.rstrip('/')}" + ("/" if url.endswith("/") else "")


def pinned(url: str, revision: str, parent: Path, workspace: str) -> str:
    if re.fullmatch(r"[0-9a-fA-F]{40}", revision):
        return revision.lower()
    with closing(Scratch(parent)) as scratch:
        return published_commit(
            checked_origin(Origin("git", url, ref=revision)), scratch.path, workspace
        )


class _Cached:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.scratch: Scratch | None = None
        self.users = 0


class Sources:
    """Checks commits out of the accepted repositories, and caches the latest ones."""

    def __init__(self, accepted: Sequence[str], parent: Path, git: str) -> None:
        """Each of `accepted` is a repository, or, if it ends in `/`, all that lies below."""
        self._accepted = [source_url(text) for text in accepted]
        self._parent, self._git = parent, git
        self._cached: OrderedDict[tuple[str, str], _Cached] = OrderedDict()
        self._lock = threading.Lock()

    def close(self) -> None:
        self._trim(0)

    def check_out(self, url: str, commit: str, workspace: Path, base: Path) -> None:
        """`base` becomes a second git folder, which no call can see."""
        if not self._accepts(url):
            fix = "start the worker with that --source, or submit to another --queue"
            raise FumehoodError(f"this worker takes no jobs from {url}", Outcome.REFUSED, fix)
        with self._lock:
            cached = self._cached.setdefault((url, commit), _Cached())
            self._cached.move_to_end((url, commit))
            cached.users += 1
        try:
            with cached.lock:
                cached.scratch = scratch = cached.scratch or self._fetch(url, commit)
            shutil.copytree(scratch.path / "tree", workspace, symlinks=True)
            shutil.copytree(scratch.path / "tree/.git", base, copy_function=os.link)
        finally:
            with self._lock:
                cached.users -= 1
            self._trim(_MAX_CACHED)

    def _accepts(self, url: str) -> bool:
        def bare(text: str) -> str:
            return text.rstrip("/").removesuffix(".git")

        if not _PLAIN.fullmatch(url):
            return False
        url = _resolved(url)  # A symlink must not lead out of what is accepted.
        return any(
            url.startswith(own) or f"{url}/" == own if own.endswith("/") else bare(url) == bare(own)
            for own in map(_resolved, self._accepted)
        )

    def _trim(self, most: int) -> None:
        with self._lock:
            idle = [key for key, cached in self._cached.items() if not cached.users]
            gone = [self._cached.pop(key) for key in idle[: max(len(self._cached) - most, 0)]]
        for cached in gone:
            if cached.scratch:
                cached.scratch.close()

    def _fetch(self, url: str, commit: str) -> Scratch:
        with ExitStack() as undo:
            scratch = undo.enter_context(closing(Scratch(self._parent)))
            top, origin = scratch.path / "tree", checked_origin(Origin("git", url, commit=commit))
            with ExitStack() as stack:
                tree = git_tree(origin, scratch.path, str(top), stack, redirects=False)
                for path in sorted(tree.folders):
                    (top / path).mkdir()
                    (top / path).chmod(0o755)
                for path, file in tree.files.items():
                    with open(top / path, "xb") as written:
                        os.fchmod(written.fileno(), 0o755 if file.executable else 0o644)
                        written.writelines(tree.read(file))
                for path, target in tree.links.items():
                    (top / path).symlink_to(target)
            folder = (scratch.path / "git").rename(top / ".git")
            (folder / "FETCH_HEAD").unlink(missing_ok=True)
            (folder / "HEAD").write_text(f"{commit}\n")
            (folder / "config").write_text(_SETTINGS)
            plain_git(self._git, folder, "read-tree", commit)
            # Stored changes have times, which must mean the same in the next worker's checkout.
            made = plain_git(self._git, folder, "show", "-s", "--format=%ct", commit)
            stamp = min(max(int(made.strip() or 0), _YEAR_1981), time.time())
            for path in (*tree.files, *tree.links, *tree.folders):
                os.utime(top / path, (stamp, stamp), follow_symlinks=False)
            undo.pop_all()
        return scratch
