"""What the checks share: the changes in a git folder, and amending the report."""

from collections.abc import Mapping

from fumehood.rollback.change import Change, Workspace, is_file

from ...spec import Report
from ...stage.area import StagingArea
from ..index import GitIndex
from ..layout import Repository, path_in


class Checker:
    """The base of the checks on one call's report."""

    def __init__(
        self, git: GitIndex, workspace: Workspace, area: StagingArea, report: Report
    ) -> None:
        self._git, self._area, self._report = git, area, report
        self.workspace = workspace

    def _in_git(self, folder: str) -> dict[str, Change]:
        """The changes below an absolute path, by their absolute paths."""
        start = path_in(self.workspace, folder) + "/"
        below = (change for change in self._report.changes if change.path.startswith(start))
        return {f"{folder}/{change.path[len(start) :]}": change for change in below}

    def _staged(self, repository: Repository) -> dict[str, str]:
        """Where the changed files of its git folder are, by their absolute paths on the host."""
        changes, locate = self._in_git(repository.common), self._report.staged.locate
        return {path: locate(c.path) for path, c in changes.items() if is_file(c.after)}

    def _amend(self, amended: Mapping[str, Change | None]) -> None:
        """Replace or drop the changes of some paths."""
        if amended:
            changes = (amended.get(change.path, change) for change in self._report.changes)
            self._report.changes = [change for change in changes if change]

    def _refuse(self, absolute: str) -> None:
        self._report.hidden_changes.append(path_in(self.workspace, absolute))
