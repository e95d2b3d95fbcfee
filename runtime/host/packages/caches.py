"""The host's download caches, and the layer that covers the logins in each.

A cache is searched only where its tool writes URLs and headers, and only when one of a few
folders shows that the tool has run, or the last search is old.

Guarantees: no content of a host's cache is changed.
"""

import contextlib
import fcntl
import fnmatch
import glob
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.progress import step
from fumehood.rollback.files import open_file
from fumehood.sandbox import read_file, remove
from fumehood.sandbox.git.credentials import without_logins

_LOGIN = (
    rb"(?is)://(?:[^/\s@\"\0]*:[^/\s@\"\0]+|[\w%.~+=-]{8,})@"
    rb"|authorization.{1,6}(?:basic|bearer|token) |set-cookie"
)
_END = 1 << 16  # How much is searched at each end of a file. A body may lie between.
_SETTLED_NS = 2 * 10**9
_GIT = "config FETCH_HEAD logs/**"


def _in_git(*folders: str) -> str:
    return " ".join(f"{folder}/{name}" for folder in folders for name in _GIT.split())


@frozen
class Layout:
    """How one tool keeps its cache. Patterns are globs, set apart by spaces."""

    name: str
    stamps: str
    """The folders whose times move when the tool downloads."""
    searched: str = ""
    hidden: str = ""
    """Folders that are shown empty."""
    marker: str = ""
    """The name of a file that the tool rewrites whenever it replaces something beside it."""
    is_linked: bool = False
    """No folder tells of a new entry, so only hard links to those that were searched are shown."""


PIP = Layout("pip", "* */*", "http*/** wheels/**", is_linked=True)
UV = Layout(
    "uv",
    "archive-v* git-v*/db git-v*/checkouts/* simple-v*/index/*",
    _in_git("git-v*/db/*/.git", "git-v*/checkouts/*/*/.git", "git-v*/checkouts/*/*/.git/modules/**")
    + " simple-v*/index/*/* wheels-v*/index/*/*/* wheels-v*/url/*/*/* sdists-v*/url/*/*"
    " sdists-v*/index/*/*/*/*",
    hidden="environments-v*",
)
NPM = Layout("npm", "_cacache/tmp _logs", "_cacache/index-v5/*/*/*", hidden="_logs _npx")
CARGO_REGISTRY = Layout("cargo-registry", "cache/* index", _in_git("index/*/.git"))
CARGO_GIT = Layout(
    "cargo-git",
    "db checkouts/*",
    _in_git("db/*", "checkouts/*/*/.git", "checkouts/*/*/.git/modules/**"),
)
MAVEN = Layout(
    "maven",
    ".",
    "**/*.lastUpdated **/resolver-status.properties",
    marker="maven-metadata-local.xml",
)
GO = Layout("go", "cache/vcs", _in_git("cache/vcs/*"))


def cargo_home(environ: Mapping[str, str], home: str) -> str:
    return environ.get("CARGO_HOME") or f"{home}/.cargo"


def host_caches(
    environ: Mapping[str, str], home: str, moved: Mapping[str, str]
) -> dict[Layout, str]:
    """Where each is, if it exists. `moved` has what the tools' settings say."""
    caches = environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
    cargo = cargo_home(environ, home)
    usual = {PIP: f"{caches}/pip", UV: f"{caches}/uv", NPM: f"{home}/.npm"}
    usual |= {CARGO_REGISTRY: f"{cargo}/registry", CARGO_GIT: f"{cargo}/git"}
    usual |= {MAVEN: f"{home}/.m2/repository", GO: f"{home}/go/pkg/mod"}
    named = {layout: moved.get(layout.name, path) for layout, path in usual.items()}
    return {layout: os.path.normpath(path) for layout, path in named.items() if os.path.isdir(path)}


def _matching(folder: str, patterns: str) -> Iterator[str]:
    for pattern in patterns.split():
        yield from glob.iglob(pattern, root_dir=folder, recursive=True)


def _changed_ns(path: str) -> int:
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return 0


def _times(folder: str, parts: list[str]) -> Iterator[int]:
    """Those of what `_matching` would find, for a pattern with no `**`. Each call asks for them."""
    if not parts:
        yield _changed_ns(folder)
    elif "*" not in parts[0]:
        yield from _times(f"{folder}/{parts[0]}", parts[1:])
    else:
        with contextlib.suppress(OSError):
            for name in fnmatch.filter(os.listdir(folder), parts[0]):
                yield from _times(f"{folder}/{name}", parts[1:])


class HostCache:
    """One cache of the host's, with its cover in fumehood's state."""

    def __init__(self, layout: Layout, folder: str, state_cache: Path) -> None:
        self._layout, self._folder = layout, folder
        name = hashlib.sha256(ascii((layout, folder, _LOGIN)).encode()).hexdigest()[:16]
        self._cover = f"{state_cache}/{layout.name}-{name}"

    def layers(self, kept: str) -> tuple[str, ...]:
        """The lower layers, up to date. Also drops from `kept` what the host has since replaced."""
        layout, folder = self._layout, self._folder
        times = [t for path in layout.stamps.split() for t in _times(folder, path.split("/"))]
        changed = max([_changed_ns(folder), *times])
        oldest = time.time_ns() - (3600 if layout.is_linked else 86400) * 10**9
        with _if_older(self._cover, max(changed, oldest)) as since:
            if since is not None:
                with step(f"searching {layout.name}'s cache for logins"):
                    self._search(since)
        noted = read_file(f"{kept}.markers", 1 << 20) if layout.marker else b""
        markers = set(noted.split(b"\0")[:-1])
        changed = max([changed, oldest, *(_changed_ns(folder + os.fsdecode(m)) for m in markers)])
        with _if_older(kept, changed) as since:
            if since is not None:
                self._drop_replaced(kept)
        return (self._cover,) if layout.is_linked else (self._cover, folder)

    def _search(self, since_ns: int) -> None:
        layout, wanted = self._layout, set()
        for path in _matching(self._folder, layout.searched):
            source, covering = f"{self._folder}/{path}", f"{self._cover}/{path}"
            with contextlib.suppress(FileNotFoundError, PermissionError):
                status = os.lstat(source)
                if stat.S_ISREG(status.st_mode):
                    wanted.add(covering)
                    if status.st_ctime_ns >= since_ns:
                        self._cover_file(source, covering)
        for top, _, names in os.walk(self._cover):
            for gone in {f"{top}/{name}" for name in names} - wanted:
                os.unlink(gone)
        plain = (name for name in layout.hidden.split() if "*" not in name)
        for name in {*plain, *_matching(self._folder, layout.hidden)}:
            os.makedirs(f"{self._cover}/{name}", exist_ok=True)
            os.setxattr(f"{self._cover}/{name}", "user.overlay.opaque", b"y")

    def _cover_file(self, source: str, covering: str) -> None:
        if os.path.exists(covering) and os.path.samefile(source, covering):
            return
        with open_file(source) as file:
            text = b"" if source.endswith((".body", ".whl")) else file.read(_END)
            if len(text) == _END:
                file.seek(max(os.fstat(file.fileno()).st_size - _END, _END))
                text += file.read()
        if re.search(_LOGIN, text.replace(b"\\:", b":")):  # Java escapes the colons.
            is_gits = source.endswith("/config") and len(text) < _END
            shown = without_logins(text) if is_gits else b""
            os.makedirs(os.path.dirname(covering), exist_ok=True)
            Path(f"{self._cover}.draft").write_bytes(b"" if re.search(_LOGIN, shown) else shown)
            os.rename(f"{self._cover}.draft", covering)
            return
        remove(covering)
        if self._layout.is_linked:
            os.makedirs(os.path.dirname(covering), exist_ok=True)
            with contextlib.suppress(OSError):  # On another file system the entry is not shown.
                os.link(source, covering, follow_symlinks=False)

    def _drop_replaced(self, kept: str) -> None:
        with contextlib.suppress(OSError):  # A call's results may be on their way in.
            for top, _, names, fd in os.fwalk(kept):
                for name in names:
                    theirs = _changed_ns(f"{self._folder}{top.removeprefix(kept)}/{name}")
                    if theirs and theirs >= os.lstat(name, dir_fd=fd).st_ctime_ns:
                        os.unlink(name, dir_fd=fd)


@contextlib.contextmanager
def _if_older(folder: str, than_ns: int) -> Iterator[int | None]:
    """Yields when the folder was last brought up to date, if it has to be again; else None."""
    stamp = f"{folder}.checked"

    def last() -> int:
        try:
            return os.stat(stamp).st_mtime_ns if os.path.isdir(folder) else 0
        except FileNotFoundError:
            return 0

    if last() > than_ns:
        yield None
        return
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    with open(f"{folder}.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        since, began = last(), time.time_ns() - _SETTLED_NS  # A tool may still have been writing.
        os.makedirs(folder, exist_ok=True)
        yield since
        Path(stamp).touch()
        os.utime(stamp, ns=(began, began))
