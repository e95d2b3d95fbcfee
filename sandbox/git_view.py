"""Making git work in a workspace that has hidden files.

A hidden file is empty in the sandbox. Left at that, `git commit -a` would commit a tracked one
empty, and `git add -A` would start tracking the others. So the staged index marks the former
`skip-worktree`, git is told to ignore the latter, and the marks are taken out again afterwards.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.rollback.change import Change, Kind, Workspace, ancestors_of, read_entry
from fumehood.rollback.files import open_file

from .errors import SandboxError
from .git_index import GitIndex, is_index
from .spec import RUNTIME, Report, within
from .stage import Stage
from .survey import Survey, join

_MAX_SETTINGS = 1 << 20
_CREDENTIAL = re.compile(
    # A name with a password, or a token in the place of the name. A plain name may stay.
    rb"(?im)(?:(?<=http://)|(?<=https://))(?:[^/\s:]*:[^/\s]*|[^/\s]{20,})@"
    rb"|^[ \t]*(?:extraheader|[\w-]*(?:password|pass|token))[ \t]*=.*$"
)


def _read(path: str, limit: int = -1) -> bytes:
    try:
        with open_file(path) as file:
            return file.read(limit)
    except OSError:
        return b""


def _pointer(file: str, label: str = "") -> str | None:
    """Where a file such as `.git` points."""
    text = os.fsdecode(_read(file, 4096)).strip()
    if not text.startswith(label) or not text.removeprefix(label) or "\0" in text:
        return None
    return os.path.realpath(os.path.join(os.path.dirname(file), text.removeprefix(label)))


def find_workspace(root: str) -> Workspace:
    """A `.git` file is hostile, so it is believed only if what it points to points back."""
    own = _pointer(f"{root}/.git", "gitdir: ")
    if own is None or within(own, root):
        return Workspace(root)
    common = os.path.dirname(os.path.dirname(own))
    if _pointer(f"{own}/gitdir") == f"{root}/.git" and _pointer(f"{own}/commondir") == common:
        return Workspace(root, None if within(root, common) else common)
    back = re.search(rb"(?m)^\s*worktree\s*=\s*([^\0\n]+)$", _read(f"{own}/config", _MAX_SETTINGS))
    is_submodule = back and os.path.realpath(os.path.join(own, os.fsdecode(back[1]))) == root
    return Workspace(root, own if is_submodule and not within(root, own) else None)


def git_folders(survey: Survey) -> list[str]:
    def has(folder: str, *names: str) -> bool:
        return any(survey.kind(join(folder, name)) for name in names)

    return [f for f in survey.holding("HEAD") if has(f, "objects", "commondir")]


def may_name_hooks(top: str) -> bool:
    git_dir = _pointer(f"{top}/.git", "gitdir: ") or f"{top}/.git"
    settings = _read(f"{git_dir}/config", _MAX_SETTINGS)
    return not settings or bool(
        re.search(
            rb"(?i)hookspath|include|fsmonitor|worktreeconfig|\[(filter|diff|merge)", settings
        )
    )


def scrubbed_settings(survey: Survey) -> dict[str, bytes]:
    """Each repository's `config` that holds a credential, by absolute path, without it."""
    found = {}
    for path in (join(folder, "config") for folder in git_folders(survey)):
        if survey.kind(path) == "f":
            text, count = _CREDENTIAL.subn(b"", _read(f"{survey.root}/{path}", _MAX_SETTINGS))
            if count:
                found[f"{survey.root}/{path}"] = text
    return found


def hidden_by_repository(survey: Survey, hidden: Iterable[str]) -> dict[str, list[str]]:
    """For each working tree, or the workspace as one to be, the hidden paths relative to it."""
    found: dict[str, list[str]] = {}
    for path in sorted(hidden):
        top = next((up for up in ancestors_of(path) if survey.kind(join(up, ".git"))), "")
        if "/.git/" not in f"/{path}/":
            found.setdefault(top, []).append(path.removeprefix(top).lstrip("/") if top else path)
    return found


def git_files(identity: Mapping[str, str], hidden: Iterable[str]) -> dict[str, bytes]:
    """All the git configuration that a sandbox gets."""
    # Staged files have other inodes than the index remembers, and must not all be read again.
    lines = ["[core]", f"excludesFile = {RUNTIME}/gitignore", "checkStat = minimal"]
    lines += ["trustctime = false", "[gc]", "auto = 0", "[maintenance]", "auto = false"]
    lines += ["[safe]", "directory = *", "[user]"]
    for key, value in identity.items():
        lines.append(f'{key} = "' + re.sub(r'(["\\])', r"\\\1", value).replace("\n", " ") + '"')
    ignored = ("/" + re.sub(r"([\\*?\[ ])", r"\\\1", path).replace("\n", "?") for path in hidden)
    return {
        f"{RUNTIME}/gitconfig": os.fsencode("\n".join(lines) + "\n"),
        f"{RUNTIME}/gitignore": os.fsencode("\n".join(ignored) + "\n"),
    }


@frozen
class Marked:
    files: Sequence[bytes]
    data: bytes
    mode: int
    mtime_ns: int


def plant(stages: Mapping[str, Stage], marked: Mapping[str, Marked]) -> None:
    """`stages` is by prefix, and `marked` by workspace path."""
    for whole, index in marked.items():
        prefix = max((p for p in stages if whole.startswith(p)), key=len)
        stage, path = stages[prefix], whole.removeprefix(prefix)
        stage.make_folder(path.rpartition("/")[0])
        _write(f"{stage.folder}/{path}", index.data, index.mode, index.mtime_ns)


class GitView:
    def __init__(self, indexes: GitIndex) -> None:
        self._indexes = indexes
        self._known: dict[str, tuple[object, Marked | None]] = {}

    def marks(
        self, trees: Mapping[str, Survey], hidden: Mapping[str, list[str]]
    ) -> dict[str, Marked]:
        """The indexes to stage. `trees` is by prefix, and the result by workspace path."""
        found = {}
        for top, paths in hidden.items():
            index = _index_of(trees[""].root, top)
            for prefix, survey in trees.items():
                path = index.removeprefix(survey.root + "/")
                if survey.kind(path) == "f" and (marked := self._mark(index, paths)):
                    found[prefix + path] = marked
        return found

    def _mark(self, index: str, paths: list[str]) -> Marked | None:
        status = os.lstat(index)
        key = (status.st_ino, status.st_ctime_ns, status.st_size, paths)
        if index not in self._known or self._known[index][0] != key:
            data, git_dir = _read(index), os.path.dirname(index)
            files = self._indexes.tracked(data, git_dir, paths)
            marked = self._indexes.marked(data, git_dir, files, skip=True) if files else None
            like = status.st_mode, status.st_mtime_ns
            self._known[index] = key, Marked(files, marked, *like) if files and marked else None
        return self._known[index][1]

    def unplant(
        self,
        report: Report,
        planted: Mapping[str, Marked],
        workspace: Workspace,
        hidden: Mapping[str, list[str]],
    ) -> None:
        """Take the marks out of the changes, and drop an index that was merely refreshed."""
        kept = (self._real(c, report, planted.get(c.path), workspace) for c in report.changes)
        report.changes = [change for change in kept if change]
        # The ignore rules and the marks can be got round, by `git add -f` or `git read-tree`.
        # A later `git reset --hard` on the host would then empty the real file.
        tops = {_index_of(workspace.root, top): top for top in hidden}
        every = [join(top, path) for top, paths in hidden.items() for path in paths]
        for change in report.changes if every else ():
            host = workspace.locate(change.path)
            if change.after and (host in tops or change.path.endswith(".git/index")):
                top = tops.get(host, change.path.removesuffix(".git/index").rstrip("/"))
                paths = [
                    os.path.relpath(p, top or ".") for p in every if within(f"/{p}", f"/{top}")
                ]
                was, now = (
                    self._indexes.empty_files(_read(file), os.path.dirname(host), paths)
                    for file in (host, report.staged.locate(change.path))
                )
                report.hidden_changes += sorted(join(top, path) for path in now - was)

    def _real(
        self, change: Change, report: Report, marked: Marked | None, workspace: Workspace
    ) -> Change | None:
        after = change.after
        if not (marked or is_index(change.path)) or not after or after.kind is not Kind.FILE:
            return change
        source, host = report.staged.locate(change.path), workspace.locate(change.path)
        data, git_dir = _read(source), os.path.dirname(host)
        if marked:
            if data == marked.data:
                return None
            if (plain := self._indexes.marked(data, git_dir, marked.files, skip=False)) is None:
                raise SandboxError(f"the call left {change.path} unreadable to git")
            data = plain
            status = os.lstat(source)
            _write(source, data, status.st_mode, status.st_mtime_ns)
            after = read_entry(source)
            change = change._replace(after=after and after._replace(owner=None, content=""))
        if change.before and self._indexes.equivalent(change.path, _read(host), data, git_dir):
            return None
        return change


def _index_of(root: str, top: str) -> str:
    dot_git = f"{root}/{join(top, '.git')}"
    return f"{_pointer(dot_git, 'gitdir: ') or dot_git}/index"


def _write(path: str, data: bytes, mode: int, mtime_ns: int) -> None:
    """git compares the index's time with its files' times, so it is kept."""
    file = Path(path)
    file.unlink(missing_ok=True)
    file.write_bytes(data)
    file.chmod(mode & 0o777)
    os.utime(file, ns=(mtime_ns, mtime_ns))
