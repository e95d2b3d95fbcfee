"""Making git work in a workspace that has hidden files.

A hidden file is empty in the sandbox. Left at that, `git commit -a` would commit a tracked one
empty, and `git add -A` would start tracking the others. So, before a call:

- a tracked file of the built-in list shows what the index has, which `.git` would show anyway;
- any other tracked one is marked `skip-worktree` in the staged index;
- git is told to ignore the untracked ones.

`changes.py` takes the marks out again, and catches what gets round them.

Guarantees: content is taken only from an index and objects that the call can read itself.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterator, Mapping
from dataclasses import field

from fumehood.frozen import frozen
from fumehood.rollback.change import ancestors_of

from ..base_system import CHANNEL, GIT_FOR_NPM, GIT_SSH
from ..spec import RUNTIME, Spec, within
from ..stage.base import Stage
from ..view.scanner import InjectedFile, View
from ..view.snapshot import join
from .above import ABOVE
from .index import GitIndex, GitReader, IndexEntry, may_track
from .layout import (
    MAX_SETTINGS,
    Repository,
    alternates,
    git_folders,
    read_file,
    read_index,
    write_file,
)
from .reader import is_among, is_shared_index
from .scrubbed import ScrubbedFile
from .stat_data import LANDED, IndexFile

SETTINGS = f"{RUNTIME}/gitconfig"
USER_SETTINGS = f"{RUNTIME}/git/config"
DEFAULT_IGNORE = f"{RUNTIME}/git/ignore"
_MAX_STAND_IN, _MAX_STAND_INS = 1 << 20, 32 << 20
_SETTINGS = f"""\
[core]
excludesFile = {DEFAULT_IGNORE}
sshCommand = {GIT_SSH}
[gc]
auto = 0
[maintenance]
auto = false
[safe]
directory = *
"""
_SSH_SCRIPT = f'#!/bin/sh\nexec {CHANNEL} ssh "$GIT_PROTOCOL" "$@"\n'.encode()
_NPM_SCRIPT = b"""#!/bin/sh
[ "$GIT_SSH_COMMAND" != "ssh -oStrictHostKeyChecking=accept-new" ] || unset GIT_SSH_COMMAND
exec git "$@"
"""
WITHOUT_INODES = b"[core]\ncheckStat = minimal\ntrustctime = false\n"
"""Goes before `SETTINGS` where the index cannot be fitted, so that not every file looks changed."""
_FILTER = re.compile(
    rb'(?im)^[ \t]*\[filter(?:\s+"((?:[^"\\\n\0]|\\.)*)"|\.([\w.-]+))\]'
    rb"(?:(?!^[ \t]*\[)[\s\S]){0,4000}?\b(?:clean|smudge|process)\s*=[ \t]*\S"
)


@frozen
class HiddenFiles:
    """The hidden files of one working tree. Paths are relative to its top."""

    paths: frozenset[str]
    """Files and folders."""
    index: bytes = field(default=b"", repr=False)
    """The host's, as the call began."""
    tracked: Mapping[str, IndexEntry] = field(default_factory=dict)
    stand_ins: Mapping[str, InjectedFile] = field(default_factory=dict)
    marked: tuple[str, ...] = ()
    marked_index: InjectedFile | None = None

    @property
    def masked(self) -> frozenset[str]:
        return self.paths.difference(self.stand_ins)


Repositories = Mapping[Repository, HiddenFiles]


@frozen
class Injected:
    """What one call's stage was given for git, and `changes.py` has to take out again."""

    repositories: Repositories
    scrubbed: Mapping[str, ScrubbedFile]
    """The files with a credential that the call can write to, by absolute path."""


class GitView:
    """Prepares git's stand-in files, index and settings for each call."""

    def __init__(self, git: GitIndex) -> None:
        self._git = git
        self._known: dict[Repository, tuple[object, HiddenFiles]] = {}
        self._fitting: dict[str, IndexFile] = {}

    def prepare(self, spec: Spec, view: View) -> tuple[Injected, dict[str, bytes]]:
        """Fills in what `view` injects. Returns what that is, and all of git's settings."""
        found = {}
        for top, paths in _hidden_by_top(view).items():
            repository = Repository.at(top)
            found[repository] = hidden = self._hidden_files(spec, view, repository, paths)
            for path, stand_in in hidden.stand_ins.items():
                view.injected[f"{top}/{path}"] = stand_in
                if read_file(f"{top}/{path}", _MAX_STAND_IN * 2 + 1) != stand_in.data:
                    view.edited.append(f"{top}/{path}")
            if hidden.marked_index:
                view.injected[repository.index] = hidden.marked_index
        for index in indexes_in(view):
            if index.path not in view.injected and (data := self._if_unfitting(index, view)):
                status = os.lstat(index.path)
                view.injected[index.path] = InjectedFile(data, status.st_mode, status.st_mtime_ns)
        scrubbed = {p: file for p, file in view.scrubbed.items() if _is_writable(spec, view, p)}
        for path, file in scrubbed.items():
            view.injected[path] = InjectedFile(file.shown, file.mode, file.mtime_ns)
        return Injected(found, scrubbed), _files(spec, view, found)

    def _if_unfitting(self, file: IndexFile, view: View) -> bytes:
        """An index that even an overlay has files to fit to: stand-ins, or those that landed."""
        has_stand_in = any(within(p, file.top) and p in view.hidden for p in view.injected)
        if not has_stand_in and self._fitting.get(file.path) == file:
            return b""
        data = read_index(file.path)
        if has_stand_in or LANDED in data:
            return data
        self._fitting[file.path] = file
        return b""

    def _hidden_files(
        self, spec: Spec, view: View, repository: Repository, paths: frozenset[str]
    ) -> HiddenFiles:
        if not paths or view.kind(repository.index) != "f" or is_among(repository.own, view.hidden):
            return HiddenFiles(paths)
        shown = (
            {path for path in paths if _may_stand_in(spec, view, f"{repository.top}/{path}")}
            if _objects_are_shown(spec, view, repository)
            else set()
        )
        status = os.lstat(repository.index)
        # Settings that the user has edited are shown without their logins, and not as committed.
        named = ((path, f"{repository.top}/{path}") for path in shown)
        settings = {p: read_file(file, _MAX_STAND_IN) for p, file in named if file in view.scrubbed}
        key = (status.st_ino, status.st_ctime_ns, status.st_size, paths, shown, settings)
        known = self._known.get(repository)
        if known and known[0] == key:
            return known[1]
        index = read_index(repository.index)
        hidden = HiddenFiles(paths, index)
        if may_track(index, paths):
            with self._git.reader(repository) as reader:
                tracked = reader.entries(index, paths) or {}
                stand_ins = _stand_ins(reader, {p: e for p, e in tracked.items() if p in shown})
                stand_ins = {
                    p: f for p, f in stand_ins.items() if settings.get(p, f.data) == f.data
                }
                marked = tuple(
                    path
                    for path, entry in tracked.items()
                    if path not in stand_ins and entry.is_merged and not entry.is_skipped
                )
                data = reader.marked(index, marked, skip=True) if marked else None
            injected = InjectedFile(data, status.st_mode, status.st_mtime_ns) if data else None
            hidden = HiddenFiles(paths, index, tracked, stand_ins, marked, injected)
        self._known[repository] = key, hidden
        return hidden


def indexes_in(view: View) -> Iterator[IndexFile]:
    """Those of the staged working trees."""
    tops = {join(t.root, top).rstrip("/") for t in view.trees.values() for top in t.holding(".git")}
    tops.update([view.trees[ABOVE].root] if ABOVE in view.trees else [])
    for repository in map(Repository.at, sorted(tops)):
        if view.kind(repository.index) != "f" or is_among(repository.index, view.hidden):
            continue
        with contextlib.suppress(OSError):
            for name in os.listdir(repository.own):
                path = f"{repository.own}/{name}"
                is_index = name == "index" or is_shared_index(name)
                if is_index and view.kind(path) == "f" and path not in view.hidden:
                    ctime_ns = os.lstat(path).st_ctime_ns
                    yield IndexFile(path, repository.top, repository.hash_name(), ctime_ns)


def _hidden_by_top(view: View) -> dict[str, frozenset[str]]:
    """For each working tree, or the workspace as one to be, the hidden paths relative to it."""
    snapshot, outermost = view.trees[""], view.trees.get(ABOVE, view.trees[""]).root
    found: dict[str, set[str]] = {outermost: set()}
    for path in view.hidden_in(outermost):
        absolute, top = f"{outermost}/{path}", outermost
        if within(absolute, snapshot.root):
            above = ancestors_of(absolute[len(snapshot.root) + 1 :])
            nested = next((up for up in above if snapshot.kind(join(up, ".git"))), None)
            top = f"{snapshot.root}/{nested}" if nested else top
        if "/.git/" not in f"/{path}/":
            found.setdefault(top, set()).add(absolute[len(top) + 1 :])
    return {top: frozenset(paths) for top, paths in found.items()}


def _is_writable(spec: Spec, view: View, path: str) -> bool:
    """Whether a scrubbed file is in a staged git folder. Any other is masked, and so read-only."""
    is_in_git = "/.git/" in path or within(path, spec.workspace.git_dir or "/.git")
    is_staged = view.kind(path) == "f" and path in view.hidden
    return is_in_git and is_staged and view.scrubbed[path].real is not None


def _may_stand_in(spec: Spec, view: View, path: str) -> bool:
    in_workspace = within(path, spec.workspace.root)
    return in_workspace and view.kind(path) == "F" and spec.git.may_show_committed(path)


def _objects_are_shown(spec: Spec, view: View, repository: Repository) -> bool:
    """Whether git on the host would read no object but those that the call can read."""
    objects = repository.objects
    odd = (f"{s.root}/{path}" for s in view.trees.values() for path in s.of_kind("lLsSFD"))
    return (
        view.kind(objects) == "d"
        and not any(within(path, objects) for path in (*odd, *view.hidden))
        and set(alternates(objects)) <= set(spec.git.borrowed)
    )


def _stand_ins(reader: GitReader, entries: Mapping[str, IndexEntry]) -> dict[str, InjectedFile]:
    """Each with the size and time that the index remembers, so that git takes it as unchanged."""
    files = {p: e for p, e in entries.items() if stat.S_ISREG(e.mode) and e.is_merged}
    if not files:
        return {}
    blobs = reader.blobs({entry.blob for entry in files.values()}, _MAX_STAND_IN, _MAX_STAND_INS)
    found = {}
    for path, entry in files.items():
        if (blob := blobs.get(entry.blob)) is not None:
            # With any other size, a filter makes the file from the blob, as encryption does.
            forms = (blob, blob.replace(b"\n", b"\r\n"))
            fitting = [form for form in forms if entry.size in (0, len(form))]
            if fitting:
                found[path] = InjectedFile(fitting[0], entry.mode, entry.mtime_ns)
    return found


def _files(spec: Spec, view: View, repositories: Repositories) -> dict[str, bytes]:
    settings = _SETTINGS.encode()
    if any(hidden.marked for hidden in repositories.values()):
        settings += b"[sparse]\nexpectFilesOutsideOfPatterns = true\n"
    # git skips a filter that fails, unless it is required; and a required one needs both ways.
    filters = sorted(_filters(spec, view))
    settings += b"".join(b'[filter "%s"]\nclean = cat\nsmudge = cat\n' % name for name in filters)
    settings += f"[include]\npath = {USER_SETTINGS}\n".encode()
    settings += b"".join(b'[filter "%s"]\nrequired = true\n' % name for name in filters)

    # All repositories share the file, so it names nothing that is visible in one of them.
    root, masked = view.trees[""], sorted(p for h in repositories.values() for p in h.masked)
    tops = {r.top for r in repositories} | {join(root.root, f) for f in root.holding(".git") if f}
    masked = [p for p in masked if not any(_is_shown(view, f"{top}/{p}") for top in tops)]
    patterns = ("/" + re.sub(r"([\\*?\[ ])", r"\\\1", path).replace("\n", "?") for path in masked)
    ours = os.fsencode("".join(f"\n{pattern}" for pattern in patterns) + "\n")
    ignores = {DEFAULT_IGNORE: b"", **spec.git.ignores}
    return {
        SETTINGS: settings,
        GIT_SSH: _SSH_SCRIPT,
        GIT_FOR_NPM: _NPM_SCRIPT,
        **spec.git.files,
        **{place: theirs + ours for place, theirs in ignores.items()},
    }


def _is_shown(view: View, path: str) -> bool:
    return view.kind(path) in ("f", "d") and path not in view.hidden


def _filters(spec: Spec, view: View) -> set[bytes]:
    """The names of those that the user's settings or a repository's give a command."""
    own = (
        read_file(f"{snapshot.root}/{path}", MAX_SETTINGS)
        for snapshot in view.trees.values()
        for folder in git_folders(snapshot)
        for path in (join(folder, "config"), join(folder, "config.worktree"))
        if snapshot.kind(path) == "f"
    )
    texts = (*spec.git.files.values(), *own)
    return {quoted or dotted.lower() for text in texts for quoted, dotted in _FILTER.findall(text)}


@contextlib.contextmanager
def changing(stage: Stage, absolute: str) -> Iterator[str]:
    """Yields a path's place in a fresh stage. The folders above it keep their modes and times."""
    path = absolute[len(stage.snapshot.root) + 1 :]
    folders = {}
    for above in ("", *reversed(ancestors_of(path))):
        stage.make_folder(above)
        folders[above] = was = os.lstat(f"{stage.folder}/{above}")
        os.chmod(f"{stage.folder}/{above}", was.st_mode | stat.S_IRWXU)
    yield f"{stage.folder}/{path}"
    for above, was in reversed(folders.items()):
        os.utime(f"{stage.folder}/{above}", ns=(was.st_atime_ns, was.st_mtime_ns))
        os.chmod(f"{stage.folder}/{above}", was.st_mode)


def write(place: str, file: InjectedFile) -> None:
    write_file(place, *file)
