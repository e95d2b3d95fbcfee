"""Taking what a running command has finished writing out of its mirrors, as a report.

Guarantees: a report is about a private copy, and is made only if the monitor lets data leave once
that copy is complete; it has no file that is open for writing, no part of an open database, and
git's data only as it was at one moment with no lock held.
"""

import contextlib
import copy
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from fumehood.rollback.change import Change, is_folder

from ..errors import SandboxError
from ..git.above import ABOVE
from ..git.layout import path_in
from ..spec import Exit, Report, Spec
from ..stage.area import StagingArea
from ..stage.collect import collect
from ..stage.mirror import mark
from ..view.scanner import View
from .ledger import Ledger, fingerprint
from .mirror_copy import MirrorCopy
from .mirror_scan import Version
from .mirror_sync import MirrorSync
from .units import Unit, UnitKind, Units, database_files

CheckGit = Callable[[StagingArea, View, Report], None]
GIT = Unit(UnitKind.GIT, "")
"""The unit of all of git's data in a batch."""
_WHOLE = (UnitKind.GIT, UnitKind.DATABASE_FOLDER, UnitKind.DATABASE)


@dataclass(slots=True)
class Batch:
    """Some finished writes. Whoever takes it says what has become of each path."""

    report: Report
    units: dict[str, Hashable] = field(default_factory=dict)
    """For each path that was taken. Those with equal values land together or not at all."""
    git_data: set[str] = field(default_factory=set)
    unfinished: set[str] = field(default_factory=set)
    """Git's data that the command has left in the middle of a change."""
    sent: set[str] = field(default_factory=set)
    """To be filled with the paths that were applied or held,"""
    postponed: set[str] = field(default_factory=set)
    """and with those that stay pending. All others are dropped."""


class BatchMaker:
    """Makes one batch. Nothing else may use the ledgers meanwhile."""

    def __init__(
        self,
        spec: Spec,
        area: StagingArea,
        view: View,
        mirrors: Mapping[str, tuple[MirrorSync, Ledger]],
        folder: str,
    ) -> None:
        """`view` is of the workspace as it is now, and `folder` is private and empty."""
        self._spec, self._area, self._view, self._mirrors = spec, area, view, mirrors
        self._copies = {
            prefix: MirrorCopy(
                area.stages[prefix].folder,
                f"{folder}/{number}",
                view.trees[prefix],
                sync.origins,
                ledger.scan.opened_up,
                spec.limits.disk,
            )
            for number, (prefix, (sync, ledger)) in enumerate(mirrors.items())
        }
        self.batch = Batch(Report(Exit(0), "mirror", spec.workspace, view.began_ns))
        self._fingerprints: dict[str, Hashable] = {}

    def copy(self, due: Collection[str], *, has_ended: bool) -> None:
        """The units whose pending paths are all due, and those that keep an edit waiting."""
        for prefix in self._area.collected:
            ledger, own = self._mirrors[prefix][1], self._copies[prefix]
            units = Units(self._area.stages[prefix].folder, ledger, is_git_folder=bool(prefix))
            taken = {}
            for unit, paths in _wanted(ledger, units, prefix, due).items():
                is_locked = unit.kind is UnitKind.GIT and units.is_locked(unit)
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    is_shut = is_locked or not ledger.scan.unlisted.isdisjoint(paths)
                    is_ready = has_ended or not (is_shut or units.is_open(unit, paths))
                    if is_ready and own.take(paths):
                        taken[unit] = paths
                        self.batch.unfinished |= {prefix + p for p in paths if is_locked}
            moved = ledger.refresh(whole=not ledger.scan.watch.is_whole)
            units = Units(self._area.stages[prefix].folder, ledger, is_git_folder=bool(prefix))
            for unit in {unit for unit in map(units.of, moved) if unit.kind in _WHOLE}:
                for path in taken.pop(unit, ()):
                    del own.taken[path]
            for unit, paths in taken.items():
                is_git = unit.kind is UnitKind.GIT
                self.batch.units |= {prefix + path: GIT if is_git else unit for path in paths}
                self.batch.git_data |= {prefix + path for path in paths if is_git}
        if ABOVE in self._mirrors and (self.batch.git_data or has_ended):
            self._copies[ABOVE].take(self._mirrors[ABOVE][1].differing())

    def compare(self, first: View, check_git: CheckGit) -> None:
        """Fill in the report. What was hidden in the `first` view has a stand-in in the mirror."""
        report, view = self.batch.report, self._view
        stages = {prefix: self._copies[prefix] for prefix in self._area.collected}
        both = replace(view, hidden=first.hidden | view.hidden)
        if not collect(dict(stages), both, report, self._spec.limits.disk):
            raise SandboxError("what it has written is over the limit of disk")
        report.is_private, report.folder_times, report.visible = True, {}, view.mounts
        report.left_out = [text for text in report.left_out if "workspace's own" not in text]
        report.changes = [kept for change in report.changes if (kept := self._own(change))]
        report.conflicts = {c.path for c in report.changes if self._is_conflict(c)}
        if self.batch.git_data or (ABOVE in self._copies and self._copies[ABOVE].taken):
            self._check_git(check_git)
        for change in report.changes:
            place = report.staged.locate(change.path)
            self._fingerprints[change.path] = fingerprint(place) if change.after else None

    def _locate(self, path: str) -> tuple[str, str]:
        prefix = ".git/" if ".git/" in self._mirrors and path.startswith(".git/") else ""
        return prefix, path.removeprefix(prefix)

    def _own(self, change: Change) -> Change | None:
        """Of a folder that the host has too, only a mode that the command has set counts."""
        before, after = change.before, change.after
        if not (before and after and change.in_place):
            return change
        if not is_folder(before):
            is_made_twice = change.path in self.batch.report.conflicts and before.mode == after.mode
            return None if is_made_twice else change
        prefix, path = self._locate(change.path)
        base = self._mirrors[prefix][1].base.get(path)
        if base is None or after.mode in (before.mode, base.mode & 0o3777):
            return None
        return change._replace(after=before._replace(mode=after.mode))

    def _is_conflict(self, change: Change) -> bool:
        """Also where the host has removed the file, or changed another part of its database."""
        if change.path in self.batch.report.conflicts:
            return not (change.in_place and is_folder(change.before))
        prefix, path = self._locate(change.path)
        origins, locate = self._mirrors[prefix][0].origins, self._spec.workspace.locate
        if not change.before and path in origins:
            return True
        unit = self.batch.units.get(change.path)
        if not isinstance(unit, Unit) or unit.kind is not UnitKind.DATABASE:
            return False
        files = (file for file in database_files(path) if not file.endswith("-shm"))
        return any(origins.get(file) != _mark_of(locate(prefix + file)) for file in files)

    def _check_git(self, check_git: CheckGit) -> None:
        """What it objects to keeps all of git's data back."""
        batch, report, area = self.batch, self.batch.report, copy.copy(self._area)
        area.stages, earlier = dict(self._copies), set(report.hidden_changes)
        try:
            check_git(area, self._view, report)
        except SandboxError as error:
            report.changes = [c for c in report.changes if c.path not in batch.git_data]
            report.left_out.append(f"git's data ({error.cause})")
        # A stand-in that the command has left alone is not in the copy, and so seems removed.
        stand_ins = (*area.plan.injected, *self._view.injected)
        intact = {path_in(report.workspace, path) for path in stand_ins} - batch.units.keys()
        report.hidden_changes = [path for path in report.hidden_changes if path not in intact]
        report.changes = [change for change in report.changes if change.path not in intact]
        batch.units |= dict.fromkeys(earlier.symmetric_difference(report.hidden_changes), GIT)

    def record(self) -> None:
        """Enter in the ledgers what has become of each path."""
        batch = self.batch
        for prefix in self._area.collected:
            (sync, ledger), taken = self._mirrors[prefix], self._copies[prefix].taken
            if ledger.contested.intersection(taken):
                sync.dirty = None
            for path, status in taken.items():
                if prefix + path not in batch.postponed:
                    ledger.settle(path, Version.of(status) if status else None)
        for name in batch.sent:
            prefix, path = self._locate(name)
            status = self._copies[prefix].status_of(path)
            versions = self._mirrors[prefix][1].sent.setdefault(path, {})
            versions[self._fingerprints.get(name)] = Version.of(status) if status else None


def _wanted(
    ledger: Ledger, units: Units, prefix: str, due: Collection[str]
) -> dict[Unit, list[str]]:
    """A repository or a database comes with its earlier changes that have not landed."""
    pending = _grouped(ledger.pending, units)
    wanted = {
        unit: paths
        for unit, paths in pending.items()
        if all(prefix + path in due for path in paths) or not ledger.contested.isdisjoint(paths)
    }
    if any(unit.kind in _WHOLE for unit in wanted):
        differing = _grouped(ledger.differing(), units)
        wanted |= {unit: differing[unit] for unit in wanted if unit.kind in _WHOLE}
    return wanted


def _grouped(paths: Iterable[str], units: Units) -> dict[Unit, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[units.of(path)].append(path)
    return groups


def _mark_of(path: str) -> list[int] | None:
    try:
        return mark(os.lstat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
