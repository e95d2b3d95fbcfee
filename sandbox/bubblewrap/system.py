"""The system folders and devices that every bubblewrap sandbox starts from."""

import contextlib
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

from ..base_system import is_public
from ..plan import MountKind, MountPlan, MountStep, bound_sockets
from ..spec import RUNTIME, within
from ..system.copies import SystemCopy
from ..view.toolchain import SYSTEM_FOLDERS

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")


class SystemMounts:
    """The mounts that come before those of a plan.

    `scratch` is where `mount_overlay.c` may mount the host's folders first. None if it cannot run.
    """

    def __init__(self, copies: Sequence[SystemCopy], plan: MountPlan, scratch: Path | None) -> None:
        self._copies, self._scratch = copies, scratch
        self._places = [step.place for step in plan.steps if step.kind is not MountKind.LINK]
        self.arguments: list[str] = []
        self.for_helper: list[str] = []
        self.to_seal: list[str] = []
        """What to make read-only once the plan's mount points have been made in it."""
        for folder in SYSTEM_FOLDERS:
            if os.path.islink(folder):
                self.arguments += ["--symlink", os.readlink(folder), folder]
            elif os.path.isdir(folder) and os.geteuid() == 0 and self._can_help(folder):
                self._bind_through_helper("--public", folder)
            elif os.path.isdir(folder):
                self.arguments += ["--ro-bind", folder, folder]
        for copy in copies:
            self._add(
                copy, [step for step in plan.steps if step.place.startswith(copy.place + "/")]
            )
        self.arguments += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/var/tmp"]
        if os.path.exists("/usr/bin/python3"):  # Skills say `python`, and Debian has none.
            self.arguments += ["--symlink", "/usr/bin/python3", f"{RUNTIME}/bin/python"]

    def takes(self, step: MountStep) -> bool:
        """Whether a step can be carried out. A copy is read-only, and has the host's own links."""
        if step.kind is not MountKind.LINK or any(within(step.place, p) for p in self.to_seal):
            return True
        return not any(within(step.place, copy.place) for copy in self._copies)

    def _add(self, copy: SystemCopy, steps: list[MountStep]) -> None:
        if any(within(copy.place, place) for place in self._places):
            return
        self.arguments += ["--ro-bind", copy.folder, copy.place]
        bound = [f for f in copy.bound if not any(within(f, place) for place in self._places)]
        plain = []
        for folder in bound:
            if not self._can_help(folder):
                plain.append(folder)
                self.arguments += ["--ro-bind", folder, folder]
            elif any(within(path, folder) for path in copy.masked):  # The copy has its masks there.
                self._bind_through_helper("--layered", folder)
            else:  # It then comes with the copy. A mount by bubblewrap costs several times as much.
                self.for_helper += ["--layered", folder, copy.source_of(folder)]
        for path in copy.masked:
            if any(within(path, folder) for folder in bound):
                self.arguments += ["--ro-bind", copy.source_of(path), path]
        for path in bound_sockets(plain) if plain else ():
            if not any(within(path, mask) for mask in copy.masked):
                self.arguments += ["--ro-bind", "/dev/null", path]
        for step in steps:
            if not any(step.place.startswith(f"{p}/") for p in (*self._places, *self.to_seal)):
                self._make_room(copy, step)

    def _can_help(self, folder: str) -> bool:
        """In a folder with no owner, bubblewrap must still reach each mount point."""
        below = (place for place in self._places if place.startswith(folder + "/"))
        return bool(self._scratch) and all(is_public(os.path.dirname(place)) for place in below)

    def _bind_through_helper(self, how: str, folder: str) -> None:
        os.mkdir(source := f"{self._scratch}/system-{len(self.for_helper)}")
        self.for_helper += [how, folder, source]
        self.arguments += ["--ro-bind", source, folder]

    def _make_room(self, copy: SystemCopy, step: MountStep) -> None:
        """Make the step's mount point in the copy, or an empty folder on the way to it."""
        is_bound = any(within(step.place, folder) for folder in copy.bound)
        if is_bound and copy.shows(step.place):
            return
        path = step.place
        while not os.path.lexists(above := copy.source_of(os.path.dirname(path))):
            path = os.path.dirname(path)
        if os.path.realpath(above) != os.path.realpath(copy.folder) + above[len(copy.folder) :]:
            return
        if path == step.place and step.kind is MountKind.LINK:
            return
        with contextlib.suppress(FileExistsError):
            is_own = step.kind in (MountKind.OWN, MountKind.OWN_READ_ONLY)
            create = os.mkdir if is_own or os.path.isdir(path) else os.mknod
            create(copy.source_of(path))
        if path != step.place:
            self.arguments += ["--tmpfs", path]
            self.to_seal.append(path)


def root_protection(cache: Path) -> tuple[list[str], list[str]]:
    """What to run bubblewrap through, and further arguments for it.

    Root needs no capability to chmod what it owns, and the files in /dev and /proc are the
    host's own.
    """
    shared = (*(f"/dev/{name}" for name in _DEVICES), "/proc")
    if all(os.stat(path).st_uid != os.geteuid() for path in shared):
        return [], []
    arguments = ["--remount-ro", "/proc"]
    if not _make_devices(f"{cache}/dev"):
        script = str(Path(__file__).with_name("seal_devices.py"))
        devices = " ".join(f"/dev/{name}" for name in _DEVICES)
        return [sys.executable, "-I", "-S", script, devices], arguments
    for name in _DEVICES:
        arguments += ["--dev-bind", f"{cache}/dev/{name}", f"/dev/{name}"]
    return [], arguments


def _make_devices(folder: str) -> bool:
    try:
        for name in _DEVICES:
            node = f"{folder}/{name}"
            if not os.path.exists(node):
                os.makedirs(folder, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    os.mknod(node, stat.S_IFCHR, os.stat(f"/dev/{name}").st_rdev)
            if stat.S_IMODE(os.stat(node).st_mode) != 0o666:
                os.chmod(node, 0o666)
        os.close(os.open(f"{folder}/null", os.O_RDONLY))  # Fails on a file system with `nodev`.
    except PermissionError:
        return False
    return True
