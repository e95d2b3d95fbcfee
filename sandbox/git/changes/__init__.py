"""Checking what a call did with git, once its changes are collected.

Guarantees: nothing that `view.py` injected is applied; no index or commit is applied that has
a hidden file empty or deleted; and a call that changed a tracked file above the workspace is
refused, since only a part of what it did could be applied.
"""

from ...spec import Report, Spec
from ...stage.area import StagingArea
from ..above import ABOVE
from ..index import GitIndex
from ..layout import path_in
from ..scrubbed import check_edits
from ..view import Injected
from .above import AboveGuard
from .amendments import Amender
from .hidden import HiddenGuard


def check_git(
    git: GitIndex, spec: Spec, area: StagingArea, injected: Injected, report: Report
) -> None:
    """Amends the report: what cannot be applied goes into its `hidden_changes`."""
    repositories = injected.repositories
    check_edits(injected.scrubbed, spec.workspace, report)
    amender = Amender(git, spec.workspace, area, report)
    amender.find_new_git_folder()
    amender.unfit_indexes()
    amender.check_stand_ins(repositories)
    for repository, hidden in repositories.items():
        amender.unmark(repository, hidden)
    amender.drop_refreshes()
    facts = (git, amender.workspace, area, report)
    guard = HiddenGuard(*facts)
    for repository, hidden in guard.with_new(repositories).items():
        guard.guard_hidden(repository, hidden)
    if spec.git.above:
        AboveGuard(*facts).guard_above(spec.git.above, area.stages[ABOVE])
    report.git.unseen_edits = [path_in(spec.workspace, path) for path in area.plan.edited]
    report.hidden_changes = sorted(set(report.hidden_changes))
