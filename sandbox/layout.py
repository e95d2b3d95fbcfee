"""The mounts of one sandbox, as bubblewrap's arguments.

Guarantees: nothing of the host is mounted writable but the stage, the private home and the
private /tmp; no socket of the host is left alive behind a bind; and bubblewrap never makes a
mount point along a path that a call could have turned into a link.
"""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from fumehood.rollback.change import ancestors_of

from .errors import SandboxError
from .mount_table import has_mount_inside
from .scratch import open_folder, remove
from .spec import HOME, Spec, within
from .stage import Stage
from .toolchain import SYSTEM_FOLDERS
from .view import View

MAX_MASKS = 200
"""Each mask is a mount, and bubblewrap's time grows with their square. A mirror needs none."""
_MAX_MOUNTS = 1500


class Layout:
    def __init__(self, spec: Spec, view: View, stages: Mapping[str, Stage], scratch: Path) -> None:
        self._spec, self._view, self._stages, self._scratch = spec, view, stages, scratch
        self.masks: dict[str, str] = {}
        """The file that stands in for each hidden one."""

    def arguments(self, etc: Path, *, overlays: bool) -> list[str]:
        steps = [*self._shown(overlays=overlays), *self._hidden()]
        if len(steps) > _MAX_MOUNTS:
            cause = f"more than {_MAX_MOUNTS} paths outside the workspace would be shown or hidden"
            raise SandboxError(cause, "allow reading a narrower folder")
        places = [place for place, _ in steps]
        for name, path in self._view.aliases.items():
            taken = self._view.shows(name) or re.match(r"/etc/|/tmp/[^/]*$", name)
            if not taken and not any(within(p, name) or within(name, p) for p in places):
                steps.append((name, ["--symlink", path, name]))
                places.append(name)
        steps = [*self._pins(places), *steps]
        _make_mount_points(etc, places)
        arguments = ["--bind", str(self._spec.home), HOME, "--bind", str(self._spec.tmp), "/tmp"]
        for _, step in sorted(steps, key=lambda step: step[0].count("/")):
            arguments += step
        for place, step in steps:
            if step[0] == "--tmpfs" and place in self._view.hidden:
                arguments += ["--remount-ro", place]
        return [*arguments, "--remount-ro", "/"]

    def _shown(self, *, overlays: bool) -> Iterator[tuple[str, list[str]]]:
        for stage in self._stages.values():
            yield stage.survey.root, stage.arguments()
        if self._spec.workspace.git_dir:  # Its paths are called .git/..., so .git must stay a file.
            pointer = f"{self._spec.workspace.root}/.git"
            yield pointer, ["--ro-bind", self._stages[""].source_of(pointer), pointer]
        empty = self._scratch / "empty"  # A read-only overlay needs two layers.
        empty.mkdir(exist_ok=True)
        bound, points = list(SYSTEM_FOLDERS), self._view.mount_points
        for path in (mount.path for mount in self._view.mounts):
            layerable = not has_mount_inside(path, points) and not within(str(empty), path)
            if self._is_mirrored(path):
                yield path, ["--ro-bind", self._stages[""].source_of(path), path]
            elif overlays and layerable and os.path.isdir(path):
                layers = ["--overlay-src", str(empty), "--overlay-src", path]
                yield path, [*layers, "--ro-overlay", path]
            else:
                bound.append(path)
                yield path, ["--ro-bind", path, path]
        roots = [*(m.path for m in self._view.mounts), *self._view.hidden, *SYSTEM_FOLDERS]
        roots += [stage.survey.root for stage in self._stages.values()]
        for path in {*self._view.specials, *_bound_sockets(bound)}:
            nearest = max((root for root in roots if within(path, root)), key=len, default=None)
            if nearest in bound and nearest not in self._view.hidden:
                yield path, ["--ro-bind", self._mask(path), path]

    def _is_mirrored(self, path: str) -> bool:
        """Whether the mirror has this path, or its empty stand-in."""
        stage = self._stages[""]
        if stage.kind != "mirror" or not within(path, stage.survey.root):
            return False
        return not any(self._view.hidden.get(above) for above in ancestors_of(path))

    def _hidden(self) -> Iterator[tuple[str, list[str]]]:
        for count, (path, is_folder) in enumerate(self._view.hidden.items()):
            # In a mirror a mask only makes the stand-in read-only, and tells when it is opened.
            if count >= MAX_MASKS and self._is_mirrored(path) and path not in self._view.replaced:
                continue
            yield path, ["--tmpfs", path] if is_folder else ["--ro-bind", self._mask(path), path]

    def _mask(self, path: str) -> str:
        if path not in self.masks:
            mask = self._scratch / f"mask-{len(self.masks)}"
            mask.unlink(missing_ok=True)
            mask.write_bytes(self._view.replaced.get(path, b""))
            mask.chmod(0o444)
            self.masks[path] = str(mask)
        return self.masks[path]

    def _pins(self, places: list[str]) -> Iterator[tuple[str, list[str]]]:
        """/tmp outlives a call, so the first step of each path through it is a mount point.

        A call can neither rename nor replace one, and whatever lies below it is fresh.
        """
        if any(within("/tmp", place) for place in places):
            return
        for name in {place.split("/")[2] for place in places if place.startswith("/tmp/")}:
            top, point = f"/tmp/{name}", self._spec.tmp / name
            os.close(open_folder(str(self._spec.tmp)))
            is_folder = top not in places or os.path.isdir(top)
            if point.is_symlink() or point.is_dir() != is_folder:
                remove(point)
            if top not in places:
                yield top, ["--tmpfs", top]


def _make_mount_points(etc: Path, places: list[str]) -> None:
    """/etc is read-only by the time that bubblewrap would make them."""
    for place in places:
        point = etc / place.removeprefix("/etc/")
        if place.startswith("/etc/") and not any(place.startswith(p + "/") for p in places):
            point.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(point):
                point.mkdir() if os.path.isdir(place) else point.touch()


def _bound_sockets(roots: list[str]) -> Iterator[str]:
    """The listening sockets below `roots`: finding them costs far less than a search would."""
    with open("/proc/net/unix", "rb") as table:
        names = {line.rstrip(b"\n").partition(b" /")[2] for line in table} - {b""}
    folders = cache(os.path.realpath)  # Many share one.
    for folder, name in (os.path.split("/" + os.fsdecode(name)) for name in names):
        path = os.path.join(folders(folder), name)
        if any(within(path, root) for root in roots) and os.path.exists(path):
            yield path
