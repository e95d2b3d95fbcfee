"""Where a repository keeps its data, found without running git.

Every pointer (a `.git` file or symlink, `commondir`, `alternates`) is hostile. These functions
say where one leads. Whether to show that place is the caller's decision.
"""

import contextlib
import glob
import os
import re
from collections.abc import Iterator

from fumehood.frozen import frozen
from fumehood.real_path import real_path
from fumehood.rollback.change import Workspace, ancestors_of
from fumehood.rollback.files import open_file

from ..errors import SandboxError
from ..spec import within
from ..view.snapshot import TreeSnapshot, join

MAX_SETTINGS = 1 << 20
MAX_INDEX = 512 << 20
_MAX_ALTERNATES, _MAX_ALTERNATES_BYTES = 32, 1 << 16


@frozen
class Repository:
    """The folders of a git repository. All paths are absolute, with every symlink resolved."""

    top: str
    """The working tree."""
    own: str
    """The git folder with its HEAD and index."""
    common: str
    """The git folder with the objects. It differs from `own` for a linked worktree."""

    @classmethod
    def at(cls, top: str) -> "Repository":
        dot_git = os.path.join(top, ".git")
        own = _pointer(dot_git, "gitdir: ") or real_path(dot_git)
        return cls(top, own, _pointer(f"{own}/commondir") or own)

    @classmethod
    def behind(cls, own: str) -> "Repository":
        """For reading a git folder whose working tree does not matter."""
        above, name = os.path.split(os.path.dirname(own))
        return cls(own, own, above if name == "worktrees" else own)

    @property
    def index(self) -> str:
        return f"{self.own}/index"

    @property
    def objects(self) -> str:
        return f"{self.common}/objects"

    def hash_name(self, config: str | None = None) -> str:
        """By its own config, or by this file in its place."""
        settings = read_file(config or f"{self.common}/config", MAX_SETTINGS)
        return "sha256" if re.search(rb'(?i)objectformat\s*=\s*"?sha256', settings) else "sha1"

    def exists(self) -> bool:
        has_data = os.path.isdir(self.objects) and os.path.isdir(f"{self.common}/refs")
        return has_data and os.path.lexists(f"{self.own}/HEAD") and within(self.own, self.common)

    def points_back(self) -> bool:
        """Whether the git folder names this working tree, as a worktree's or submodule's does."""
        if self.own != self.common:
            is_worktree = os.path.dirname(os.path.dirname(self.own)) == self.common
            return is_worktree and _pointer(f"{self.own}/gitdir") == f"{self.top}/.git"
        settings = read_file(f"{self.own}/config", MAX_SETTINGS)
        back = re.search(rb"(?m)^[ \t]*worktree\s*=\s*([^\0\r\n]+)\r?$", settings)
        return bool(back and _resolved(self.own, back[1]) == self.top)


def read_file(path: str, limit: int) -> bytes:
    """Nothing if the path is missing, or is not an ordinary file."""
    try:
        with open_file(path) as file:
            return file.read(limit)
    except OSError:
        return b""


def write_file(place: str, data: bytes, mode: int, mtime_ns: int) -> None:
    """A new file in a stage. git compares the index's time with its files' times, so it is set."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(place)
    with open(place, "xb") as made:
        made.write(data)
        made.flush()
        os.fchmod(made.fileno(), mode & 0o777)
        os.utime(made.fileno(), ns=(mtime_ns, mtime_ns))


def read_index(path: str) -> bytes:
    """As `read_file`, but whole. Holes cost a call no disk, and git writes none."""
    try:
        with open_file(path) as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_INDEX or (size and os.lseek(file.fileno(), 0, os.SEEK_HOLE) < size):
                name = "/".join(path.split("/")[-2:])
                cause = f"{name} cannot be a git index: it has holes, or over {MAX_INDEX >> 20} MiB"
                raise SandboxError(cause, "if the repository has it, remove it and run `git reset`")
            os.lseek(file.fileno(), 0, os.SEEK_SET)
            return file.read(size)
    except OSError:
        return b""


def _resolved(folder: str, path: bytes) -> str:
    return real_path(os.path.join(folder, os.fsdecode(path)))


def _pointer(file: str, label: str = "") -> str | None:
    """Where a file such as `.git` points."""
    text, start = read_file(file, 4096).strip(), label.encode()
    if not text.startswith(start) or text == start or b"\0" in text:
        return None
    return _resolved(os.path.dirname(file), text.removeprefix(start))


def top_of(folder: str) -> str | None:
    """The nearest folder, from this one upwards, that has a `.git`."""
    while not os.path.lexists(os.path.join(folder, ".git")):
        if folder == "/":
            return None
        folder = os.path.dirname(folder)
    return folder


def alternates(objects: str) -> list[str]:
    """The folders from which an object folder borrows, directly or through one another.

    If git might find others, the list ends with the file that names them, which is no folder.
    """
    found = [objects]
    for folder in found:
        text = read_file(file := f"{folder}/info/alternates", _MAX_ALTERNATES_BYTES)
        if len(text) == _MAX_ALTERNATES_BYTES or re.search(rb'(?m)\0|^"(?![^"\\\n]*"$)', text):
            return [*found[1:], file]
        for line in text.split(b"\n"):
            if line and line[:1] != b"#":
                other = _resolved(folder, line[1:-1] if line[:1] == b'"' else line)
                if other not in found:
                    found.append(other)
                if len(found) > _MAX_ALTERNATES:
                    return [*found[1:], file]
    return found[1:]


def object_folders(common: str) -> list[str]:
    """Where a git folder's objects really are, with those that it borrows."""
    named = (real_path(f"{common}/objects"), *alternates(f"{common}/objects"))
    return [
        f
        for f in named
        if glob.glob(f"{glob.escape(f)}/[0-9a-f][0-9a-f]") or os.path.isdir(f"{f}/pack")
    ]


def path_in(workspace: Workspace, absolute: str) -> str:
    """What changes call a path: `.git/...` in the git folder, and `../...` above the workspace."""
    if workspace.git_dir and within(absolute, workspace.git_dir):
        return ".git" + absolute.removeprefix(workspace.git_dir)
    return os.path.relpath(absolute, workspace.root)


def git_folders(snapshot: TreeSnapshot) -> list[str]:
    def has(folder: str, *names: str) -> bool:
        return any(snapshot.kind(join(folder, name)) for name in names)

    return [f for f in snapshot.holding("HEAD") if has(f, "objects", "commondir")]


def outermost_git_folders(snapshot: TreeSnapshot) -> list[str]:
    """Also those that git would not accept as they are, since a call can take one apart."""
    named = (join(top, ".git") for top in snapshot.holding(".git"))
    parts = ("objects", "commondir", "refs", "config")
    found = {folder for folder in named if folder in snapshot.folders}
    found.update(
        f for f in snapshot.holding("HEAD") if any(snapshot.kind(join(f, name)) for name in parts)
    )
    return sorted(f for f in found if not f or found.isdisjoint(("", *ancestors_of(f))))


def repositories_in(snapshot: TreeSnapshot) -> Iterator[tuple[str, list[str]]]:
    """Each git folder that has objects, with the working trees whose `.git` leads to it."""
    tops: dict[str, list[str]] = {}
    for folder in snapshot.holding(".git"):
        repository = Repository.at(join(snapshot.root, folder).rstrip("/"))
        tops.setdefault(repository.common, []).append(repository.top)
    pending = outermost_git_folders(snapshot)
    for folder in pending:
        kinds = snapshot.folders[folder].kinds
        inside = [join(folder, name) for name in kinds]
        has_more = not kinds.keys().isdisjoint(("HEAD", "config", "refs", "index"))
        if "objects" in kinds and (has_more or f"/{folder}".endswith("/.git")):
            common = join(snapshot.root, folder).rstrip("/")
            yield common, tops.get(common, [])
            inside = [join(folder, "modules")]
        pending += [path for path in inside if path in snapshot.folders]


def working_trees(common: str, settings: bytes) -> list[str]:
    """Those that a git folder with these settings has by its place or by name, the main first."""
    named = re.findall(rb'(?im)^[ \t]*worktree[ \t]*=[ \t]*"?([^\0\r\n"]+)', settings)
    tops = [os.path.dirname(common)] if common.endswith("/.git") else []
    tops += [_resolved(common, path.strip()) for path in named]
    above, is_module, name = common.rpartition("/.git/modules/")
    if is_module:  # `git submodule deinit` leaves only the name.
        tops.append(f"{above}/{name.replace('/modules/', '/')}")
    linked = map(_pointer, glob.glob(f"{glob.escape(common)}/worktrees/*/gitdir"))
    return list(dict.fromkeys([*tops, *map(os.path.dirname, filter(None, linked))]))


def may_name_hooks(top: str) -> bool:
    settings = read_file(f"{Repository.at(top).own}/config", MAX_SETTINGS)
    pattern = rb"(?i)hookspath|include|fsmonitor|worktreeconfig|\[(filter|diff|merge)"
    return not settings or bool(re.search(pattern, settings))
