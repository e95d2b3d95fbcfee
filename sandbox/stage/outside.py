"""Finding what a call wrote outside the workspace: in /tmp, the private home, or memory.

Caches and the leftovers of tools are passed over. Folders in which no name came or went are only
sampled, so a large home costs a call no more than a small one.

Guarantees: no symlink is followed, even while another call rearranges the same folder.
"""

import contextlib
import itertools
import os
import re
import stat
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from fumehood.rollback.files import copy_data, data_ranges, open_file

from ..plan import MountKind, MountPlan
from ..scratch import open_folder, remove
from ..spec import HOME, FileInfo, Spec, WritableFolder, Written, within

MAX_FOUND = 50_000
"""Names that are looked at in the folders that a call has changed,"""
MAX_SAMPLED, _MAX_SAMPLED_IN_ONE = 2_000, 200
"""and in those that it has not."""
_FOLDER_COST = 10  # In names.
_MAX_PATH = 1000

_TEMPORARY = "(?:/var/tmp|/tmp|/dev/shm)"
_CACHE = r"(?:[^/]*[-_.])?[cC]aches?(?:[-_.][0-9]+)?"
_IN_EVERY_DEV = {"/dev/shm": True, "/dev/pts": False, "/dev/mqueue": False}
"""Whether a call's writes there are of interest."""
_TOOL_FOLDERS = {
    ".*": r"__pycache__ node_modules \.cache \.[a-z]+_cache",
    _TEMPORARY: rf"""{_CACHE} pytest-of-[^/]+(?:/(?:pytest|garbage)-[^/]+)? hsperfdata_[^/]+
        \.(?:X11|ICE|XIM|font)-unix \.?(?:org\.chromium|com\.google)\.[^/]+ \.dotnet \.java[^/]*
        go-(?:build|link-)[0-9]+ jest(?:_\w+)? Rtmp\w+ MSBuildTemp\w* NuGetScratch\w* rustc\w{{6}}
        pip-(?:build|ephem|install|metadata|modern|req|target|unpack|wheel)-[^/]+ yarn--[^/]+
        (?:npm|tsx|tmux|babel)-[0-9][^/]* (?:pymp|matplotlib|cargo-install|ssh)-?\w{{6,12}}
        playwright(?:_\w+_profile|-transform-cache)-[^/]+ puppeteer_dev_[^/]+ torchinductor_\w+
        (?:gradle|kotlin|phantomjs|rust_mozprofile|snap-private)[-_\w]*""",
    HOME: rf"""{_CACHE} go/pkg nltk_data \.(?:ansible|astropy|bun|bundle|cabal|cargo|cmake|conan2?
        |conda|cpanm?|dart-tool|dbus|deno|dotnet|electron-gyp|fontconfig|gem|ghcup|gradle|groovy|hex
        |ipython|ivy2|java|julia|jupyter|keras|konan|kotlin|m2|matplotlib|mix|mozilla|nimble
        |node-gyp|npm|nuget|nv|nvm|opam|pki|platformio|pnpm-store|pyenv|rustup|sbt|sdkman|stack
        |swiftpm|templateengine|terraform\.d|texlive[0-9]*|triton|yarn) \.local/(?:lib|state)
        \.local/share/(?:jupyter|NuGet|pipx|pki|pnpm|uv|virtualenvs?)
        \.config/(?:astro|chromium|composer|configstore|dconf|go|google-chrome[^/]*|htop|inkscape
        |libreoffice|matplotlib|[^/]+-nodejs|NuGet|procps|pulse|yarn)""",
}
_TOOL_FILES = {
    ".*": r"[^/]+\.pyc",
    _TEMPORARY: r"""[^/]+\.(?:lock|pid) \.X[0-9]+-lock \.?(?:org\.chromium|com\.google)\.[^/]+
        cc\w{6}\.\w+ sem\.[^/]+ psm_\w+ __KMP_\w+ pytest-of-[^/]+/pytest-current""",
    "/dev": "core fd ptmx std(?:in|out|err)",
    HOME: r"""\.[\w.-]*(?:_history|hst|-hsts)
        \.(?:babel[\w.]*\.json|rnd|viminfo|v8flags[^/]*|Xauthority|yarnrc)""",
}


def _pattern(names_by_place: dict[str, str]) -> str:
    """Names are set apart by white space. One that is too long for a line goes on with a `|`."""
    return "|".join(
        place + "/(?:" + "|".join(re.sub(r"\s+\|", "|", names).split()) + ")"
        for place, names in names_by_place.items()
    )


class HostFolder:
    """A `WritableFolder` that can be read on the host."""

    def __init__(self, place: str, source: str, began_ns: int) -> None:
        """`source` is where the host has what the call saw at `place`."""
        self.place, self._source, self._began_ns = place, source, began_ns

    def exists(self) -> bool:
        return os.path.isdir(self._source)

    @contextlib.contextmanager
    def _opened(self, path: str) -> Iterator[int]:
        fd = os.open(self._source, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in path.removeprefix(self.place).split("/")[1:]:
                above = fd
                fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=above)
                os.close(above)
            yield fd
        finally:
            os.close(fd)

    def entries(self, path: str, most: int) -> dict[str, FileInfo]:
        found = {}
        with self._opened(path) as fd, os.scandir(fd) as entries:
            for entry in itertools.islice(entries, most):
                with contextlib.suppress(FileNotFoundError):
                    s = entry.stat(follow_symlinks=False)
                    is_new = s.st_ctime_ns >= self._began_ns
                    found[entry.name] = FileInfo(s.st_mode, s.st_size, s.st_blocks * 512, is_new)
        return found

    def copy(self, path: str, target: int, room: int) -> None:
        folder, _, name = path.rpartition("/")
        with self._opened(folder) as fd, open_file(name, fd) as file:
            ranges = data_ranges(file.fileno(), os.fstat(file.fileno()).st_size)
            if sum(end - start for start, end in ranges) > room:
                raise OSError("it has grown")
            copy_data(file.fileno(), target)


def in_memory(plan: MountPlan) -> list[str]:
    """The writable folders that go away with any sandbox. /dev has /dev/shm in it."""
    return ["/dev", "/var/tmp", *plan.places(MountKind.PIN)]


def given_paths(plan: MountPlan, spec: Spec) -> frozenset[str]:
    """Where a sandbox has something that its call did not put there."""
    links = (f"{HOME}/{name}" for name in spec.home_links)
    return frozenset((HOME, *(step.place for step in plan.steps), *plan.files, *spec.files, *links))


def uncovered(plan: MountPlan, places: Iterable[str]) -> list[str]:
    """Without those that lie in the workspace, or in anything else that is shown."""
    shown = [step.place for step in plan.steps if step.kind is not MountKind.PIN]
    return [place for place in places if not any(within(place, top) for top in shown)]


def find_writes(folder: WritableFolder, ours: Collection[str]) -> list[Written]:
    """`ours` has the paths at which the sandbox was given something, such as the workspace."""
    found: list[Written] = []
    top = FileInfo(stat.S_IFDIR, 0, 0, is_new=True)
    pending, left = deque([(folder.place, top)]), {True: MAX_FOUND, False: MAX_SAMPLED}
    while pending:
        path, own = pending.popleft()
        most = left[True] if own.is_new else min(left[False], _MAX_SAMPLED_IN_ONE)
        entries = None
        if most > 0 and len(path) <= _MAX_PATH:
            with contextlib.suppress(OSError):
                entries = folder.entries(path, most)
        if own.is_new and (entries is None or len(entries) == most):
            found.append(Written(folder, path, own))
        left[own.is_new] -= len(entries or ()) + (1 if own.is_new else _FOLDER_COST)
        for name, entry in (entries or {}).items():
            if _is_of_interest(below := f"{path}/{name}", entry, ours):
                if stat.S_ISDIR(entry.mode):
                    pending.append((below, entry))
                else:
                    found.append(Written(folder, below, entry))
    return found


def remove_changed(folder: Path, since_ns: int) -> None:
    """Remove what has changed below a folder. A changed folder goes whole, as a name is data."""
    os.close(open_folder(str(folder)))
    for _, folders, files, fd in os.fwalk(folder):
        for name in (*folders, *files):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(name, dir_fd=fd)
                is_shut = stat.S_ISDIR(status.st_mode) and ~status.st_mode & 0o500
                if status.st_ctime_ns >= since_ns or is_shut:
                    os.fchmod(fd, os.fstat(fd).st_mode | stat.S_IRWXU)
                    remove(f"/proc/self/fd/{fd}/{name}")


def _is_of_interest(path: str, entry: FileInfo, ours: Collection[str]) -> bool:
    if path in ours:
        return False
    if stat.S_ISDIR(entry.mode):
        if path in _IN_EVERY_DEV:  # Most calls then never compile the long pattern.
            return _IN_EVERY_DEV[path]
        # A workspace may well lie in a folder such as pytest's.
        return any(within(place, path) for place in ours) or not _matches(_FOLDERS, path)
    is_file = stat.S_ISREG(entry.mode) or stat.S_ISLNK(entry.mode)
    if not is_file or not entry.is_new or _matches(_FILES, path):
        return False
    return bool(entry.size) or not _matches(_UNUSED, path)


def _matches(pattern: str, path: str) -> bool:
    return bool(re.fullmatch(pattern, path, re.DOTALL))


_FOLDERS, _FILES = _pattern(_TOOL_FOLDERS), _pattern(_TOOL_FILES)
_UNUSED = rf"{_TEMPORARY}/tmp(?:\.\w{{10}}|\w{{8}})"  # From mktemp, and never written to.
