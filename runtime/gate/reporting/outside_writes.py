"""Keeping what a call wrote outside the workspace, and saying where it is."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from fumehood.approvals import new_id, shortened
from fumehood.progress import step
from fumehood.runtime.result import Result, listed
from fumehood.sandbox import HOME, Report, SandboxError, Spec
from fumehood.sandbox.spec import Written
from fumehood.sandbox.stage.kept_files import KEPT_DAYS, MAX_KEPT, MAX_KEPT_FILES, keep_files
from fumehood.sandbox.stage.outside import HostFolder, find_writes

from ..request import Request, ServiceRequest
from .notes import size

_MAX_SHOWN_PLACE = 330
_NOT_APPLIED = "written outside the workspace, so not applied"


def has_lost_writes(result: Result) -> bool:
    """Whether a file tool's call has written what no later call sees."""
    return any(note.startswith(_NOT_APPLIED) for note in result.notes)


class OutsideWrites:
    """For one conversation. Its /tmp serves its later calls, so that is told of only at the end."""

    def __init__(self, state: Path, root: str) -> None:
        self._state, self._root = state, root
        self._tmp_folders: set[Path] = set()
        self._mount_points: set[str] = set()

    def after_call(self, call: str, request: Request, spec: Spec, report: Report) -> list[str]:
        """Notes on one call, whose sandbox must still stand."""
        is_edit = request.is_internal and request.tool in ("write", "edit")
        is_own = request.is_internal and not is_edit
        if is_own or isinstance(request, ServiceRequest) or request.is_hook:
            return []  # Nobody reads their notes, and the private home is where their data belongs.
        with_tmp = request.is_last or os.path.dirname(self._root) == "/tmp"  # There, `..` is /tmp.
        if not with_tmp:
            self._tmp_folders.add(spec.tmp)
            self._mount_points.update(mount.path for mount in report.visible)
        try:
            writes = report.outside_writes(with_tmp)
            lost = [written for written in writes if written.folder.place not in (HOME, "/tmp")]
            return self._kept(call, lost if is_edit else writes)
        except SandboxError as error:
            return [f"what it wrote outside the workspace is not known: {error.cause}."]

    def after_task(self, began_ns: int) -> list[str]:
        """Notes on what a task's calls have left in /tmp."""
        folders = [HostFolder("/tmp", str(tmp), began_ns) for tmp in list(self._tmp_folders)]
        present, ours = [f for f in folders if f.exists()], frozenset(self._mount_points)
        return self._kept(new_id(), [w for folder in present for w in find_writes(folder, ours)])

    def _kept(self, call: str, writes: Sequence[Written]) -> list[str]:
        if not writes:
            return []
        writes = sorted(writes, key=lambda written: (written.path.count("/"), written.path))
        with step("keeping what was written outside the workspace"):
            copies = keep_files(self._state, self._root, call, writes)
        names = listed(self._shown(written) for written in writes)
        notes = [f"{_NOT_APPLIED}: {names}."]
        if any(written.folder.place == HOME for written in writes):
            notes.append(
                "~ in a sandbox is a private home, which later calls see. Yours is unchanged."
            )
        if copies:
            notes.append(f"kept for up to {KEPT_DAYS} days: {_place_of(list(copies.values()))}")
        if lost := [self._shown(written) for written in writes if written.path not in copies]:
            cap = f"{MAX_KEPT_FILES:,} regular files and {size(MAX_KEPT)}"
            notes.append(f"not kept: {listed(lost)}. The limit is {cap}.")
        return notes

    def _shown(self, written: Written) -> str:
        path = written.path + ("/" if stat.S_ISDIR(written.entry.mode) else "")
        above = os.path.dirname(self._root)
        if path.startswith(f"{HOME}/"):
            return "~" + path.removeprefix(HOME)
        if path.startswith(f"{above}/") and above not in ("/tmp", "/var/tmp", "/dev/shm"):
            return ".." + path.removeprefix(above)
        return path


def _place_of(copies: Sequence[Path]) -> str:
    """The one copy, or the nearest folder that holds them all and that can be shown as it is."""
    place = Path(os.path.commonpath(copies))
    while shortened(str(place), _MAX_SHOWN_PLACE) != str(place):
        place = place.parent
    return str(place)
