"""Judging all that one call has changed: its files, and then its commits."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fumehood.policy import Action, Chain, Verdict
from fumehood.rollback import ChangeSet
from fumehood.runtime.state.state import State
from fumehood.runtime.state.workspace_policy import WorkspacePolicy
from fumehood.sandbox import Report

from .aliases import Aliases
from .guards import Guards
from .harmless.exemptions import Exemptions
from .harmless.files import UNJUDGED, ChangedFiles, locator
from .judge import Judgement, Ungranted, Verdicts, judge
from .path_verdicts import PathVerdicts

if TYPE_CHECKING:
    from .repositories import ChangedRepository

_CHANGING = (Action.WRITE, Action.DELETE)


def judge_changes(
    state: State,
    made: ChangeSet | Report,
    here: WorkspacePolicy,
    chain: Chain,
    obeyed: Mapping[str, str],
    toolchain: Sequence[str],
    met: Verdicts,
    ungranted: Ungranted,
    reached: Collection[str] | None,
    lost_before: int,
) -> Judgement:
    """`obeyed` is as for `Guards`, the last two as in `Call`. The verdicts are added to `met`."""
    own = made.manifest if isinstance(made, ChangeSet) else made
    changes, policy, root = own.changes, here.policy, here.policy.context.workspace
    layout = state.scanner.layout(root, here.read_access)
    guards, aliases = (
        Guards(root, changes, layout, state.git, obeyed),
        Aliases(root, layout, changes),
    )

    def opened(also: Collection[str]) -> Iterator["ChangedRepository"]:
        from .repositories import repositories

        return repositories(state, made, changes, layout.git_folders, reached, also)

    def may_change(path: str) -> bool:
        guard = guards.why(path)
        decisions = (policy.decide_change(chain, a, path, guard=guard) for a in _CHANGING)
        return all(decision.verdict is Verdict.ALLOW for decision in decisions)

    with contextlib.ExitStack() as stack:
        files = ChangedFiles(
            own.workspace, changes, locator(state, made, stack), state.folder / UNJUDGED
        )
        exemptions = Exemptions(files, here.read_access, state.git, opened, may_change)
        verdicts = PathVerdicts(
            policy, chain, here.read_access, guards, aliases, exemptions, toolchain
        )
        no_losses = partial(exemptions.no_losses, ignored=partial(state.history.ignored, root))
        judgement = judge(changes, verdicts, met, ungranted, no_losses, lost_before)
        touches_git = any(".git/" in change.path for change in changes)
        if layout.git_folders or touches_git:
            from .commits import judge_commits
            from .repositories import repositories

            changed = repositories(state, made, judgement.changes, layout.git_folders, reached)
            for repository in changed:
                judge_commits(repository, judgement, verdicts, met, ungranted)
    judgement.rests_on_content = touches_git or exemptions.were_granted
    return judgement
