"""The mount plan: all that a sandbox is made of but its command, as a value for either backend.

Guarantees: nothing of the host is mounted writable but the stage, the private home, the private
/tmp, the upper layers of caches and the spec's `binds`; no socket of the host is left alive behind
a bind; no mount point is made along a path that a call could have turned into a link; and while a
plan stays equal, a sandbox that was made from it earlier shows just what a new one would.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fumehood.frozen import frozen
from fumehood.real_path import real_path
from fumehood.rollback.change import ancestors_of

from .errors import SandboxError
from .scratch import open_folder, remove
from .spec import Cache, Limits, Spec, within
from .view.mount_table import has_mount_inside
from .view.scanner import InjectedFile, View
from .view.toolchain import SYSTEM_FOLDERS

MAX_MASKS = 200
"""Each mask is a mount, and bubblewrap's time grows with their square. A mirror needs none."""
_MAX_MOUNTS = 1500


class Strategy(NamedTuple):
    """How a workspace is staged."""

    stage: str
    """`overlay`; `mirror`; or `copy`, a mirror that is sent to the sandbox and fetched back."""
    layers: bool
    """Whether overlays can be mounted at all."""
    keeps_inodes: bool = True
    """Whether the sandbox sees the staged files' own inodes and change times."""


class MountKind(Enum):
    """What a step of a plan mounts."""

    STAGE = auto()
    STAGED = auto()
    """A part of the stage, read-only."""
    LAYERED = auto()
    """A folder of the host behind a read-only overlay, where its sockets are dead."""
    BOUND = auto()
    """A file or folder of the host, read-only."""
    MASK = auto()
    """A read-only file that stands in for a hidden one."""
    HIDDEN = auto()
    """An empty, read-only folder."""
    PIN = auto()
    """An empty folder that a call can neither rename nor replace."""
    LINK = auto()
    CACHE = auto()
    """One of the plan's `caches`."""
    OWN = auto()
    """One of the spec's `binds`, writable."""
    OWN_READ_ONLY = auto()


class MountStep(NamedTuple):
    """One mount or symlink, at its path in the sandbox."""

    kind: MountKind
    place: str
    content: bytes = b""
    """A mask's text, a link's target, or a bind's source."""


@frozen
class MountPlan:
    """The mounts, files, limits and listeners of a sandbox. Equal plans give equal sandboxes."""

    strategy: Strategy
    root: str
    steps: tuple[MountStep, ...]
    """Each after those above it. Of two in one place, the later covers the earlier."""
    injected: Mapping[str, InjectedFile]
    """The files to put into the stages, by their absolute paths."""
    absent: tuple[str, ...]
    """What to take out of the stage above the workspace."""
    edited: tuple[str, ...]
    """The injected files that are not like the hidden ones which they stand in for."""
    files: Mapping[str, bytes]
    home: Path
    tmp: Path
    scratch_parent: Path
    limits: Limits
    listeners: tuple[tuple[str, int], ...]
    pty: bool
    merged: bool
    has_own_files: bool
    identities: Mapping[str, object]
    mounted: tuple[str, ...]
    """The host's mount points within what is shown."""
    caches: tuple[Cache, ...] = ()

    def places(self, *kinds: MountKind) -> list[str]:
        return [step.place for step in self.steps if step.kind in kinds]


def identify_paths(paths: Iterable[str]) -> dict[str, object]:
    """What each path, and each folder above it, is at this moment.

    A mount holds on to what its path led to. All else is looked up when the command asks for it.
    """
    found: dict[str, object] = {}
    for path in paths:
        while path and path not in found:
            try:
                s = os.lstat(path)
                changed = 0 if stat.S_ISDIR(s.st_mode) else s.st_ctime_ns
                found[path] = (s.st_dev, s.st_ino, s.st_mode, s.st_uid, s.st_gid, changed)
            except OSError:
                found[path] = None
            path = path.rpartition("/")[0]  # noqa: PLW2901
    return found


def steps_for(
    spec: Spec, view: View, strategy: Strategy, scratch_parent: Path, caches: Sequence[Cache]
) -> tuple[MountStep, ...]:
    if spec.binds and strategy.stage == "copy":
        cause = "a wrapped program needs a Docker daemon that sees this machine's files"
        raise SandboxError(cause, "use a local daemon, or bubblewrap")
    steps = [*_shown(spec, view, strategy, str(scratch_parent)), *_hidden(view, strategy)]
    steps += [MountStep(MountKind.CACHE, mounted.place) for mounted in caches]
    for place, (source, writable) in spec.binds.items():
        kind = MountKind.OWN if writable else MountKind.OWN_READ_ONLY
        steps.append(MountStep(kind, place, os.fsencode(source)))
    if len(steps) > _MAX_MOUNTS:
        cause = f"more than {_MAX_MOUNTS} paths outside the workspace would be shown or hidden"
        raise SandboxError(cause, "allow reading a narrower folder")
    places = [step.place for step in steps]
    for name, path in view.aliases.items():
        taken = view.shows(name) or re.match(r"/etc/|/tmp/[^/]*$", name)
        if not taken and not any(within(p, name) or within(name, p) for p in places):
            steps.append(MountStep(MountKind.LINK, name, os.fsencode(path)))
            places.append(name)
    return tuple(sorted([*_pins(spec.tmp, places), *steps], key=lambda s: s.place.count("/")))


def _shown(spec: Spec, view: View, strategy: Strategy, scratch_parent: str) -> Iterator[MountStep]:
    roots = [snapshot.root for snapshot in view.trees.values()]
    yield from (MountStep(MountKind.STAGE, root) for root in roots)
    if spec.workspace.git_dir and view.trees[""].kind(".git") == "f":  # It must stay a file.
        yield MountStep(MountKind.STAGED, f"{spec.workspace.root}/.git")
    bound = list(SYSTEM_FOLDERS)
    for mount in view.mounts:
        path = mount.path
        is_busy = has_mount_inside(path, view.mount_points) or within(scratch_parent, path)
        if _is_mirrored(view, strategy, path):
            yield MountStep(MountKind.STAGED, path)
        elif strategy.stage == "copy" and mount.search_depth is not None:
            continue  # Toolchains are large, and built for this machine.
        elif strategy.layers and not is_busy and os.path.isdir(path):
            yield MountStep(MountKind.LAYERED, path)
        else:
            bound.append(path)
            yield MountStep(MountKind.BOUND, path)
    roots += [*(m.path for m in view.mounts), *view.hidden, *SYSTEM_FOLDERS]
    for path in sorted({*view.specials, *bound_sockets(bound)}):
        nearest = max((root for root in roots if within(path, root)), key=len, default=None)
        if nearest in bound and nearest not in view.hidden:
            yield MountStep(MountKind.MASK, path)


def _is_mirrored(view: View, strategy: Strategy, path: str) -> bool:
    """Whether the mirror has this path, or its empty stand-in."""
    if strategy.stage == "overlay" or not within(path, view.trees[""].root):
        return False
    return not any(view.hidden.get(above) for above in ancestors_of(path))


def _hidden(view: View, strategy: Strategy) -> Iterator[MountStep]:
    masked = sorted(item for item in view.hidden.items() if item[0] not in view.injected)
    for count, (path, is_folder) in enumerate(masked):
        # In a mirror a mask only makes the stand-in read-only, and tells when it is opened.
        if count < MAX_MASKS or not _is_mirrored(view, strategy, path) or path in view.scrubbed:
            yield MountStep(
                MountKind.HIDDEN if is_folder else MountKind.MASK,
                path,
                view.scrubbed[path].shown if path in view.scrubbed else b"",
            )


def _pins(tmp: Path, places: list[str]) -> Iterator[MountStep]:
    """/tmp outlives a call, so the first folder of each path through it is made a mount point.

    A call can neither rename nor replace one, and whatever lies below it is fresh.
    """
    os.close(open_folder(str(tmp)))
    if any(within("/tmp", place) for place in places):
        return
    for name in sorted({place.split("/")[2] for place in places if place.startswith("/tmp/")}):
        top, point = f"/tmp/{name}", tmp / name
        is_folder = top not in places or os.path.isdir(top)
        # Another call may make it meanwhile, and mount on it. So only a wrong one is removed.
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            if is_folder:
                os.unlink(point)
            elif stat.S_IFMT(os.lstat(point).st_mode) in (stat.S_IFDIR, stat.S_IFLNK):
                remove(point)
        with contextlib.suppress(FileExistsError):  # Docker would make it as root.
            create = os.mkdir if is_folder else os.mknod
            create(point)
        if top not in places:
            yield MountStep(MountKind.PIN, top)


def bound_sockets(roots: list[str]) -> Iterator[str]:
    """The listening sockets below `roots`: finding them costs far less than a search would."""
    with open("/proc/net/unix", "rb") as table:
        names = {line.rstrip(b"\n").partition(b" /")[2] for line in table} - {b""}
    folders, tops = cache(real_path), tuple(root.rstrip("/") + "/" for root in roots)
    for folder, _, name in (f"/{os.fsdecode(name)}".rpartition("/") for name in names):
        path = f"{folders(folder or '/').rstrip('/')}/{name}"
        if f"{path}/".startswith(tops) and os.path.exists(path):
            yield path
