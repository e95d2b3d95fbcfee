"""Judging what a call commits or stages like the files that this changes.

Guarantees: each path that a new commit or the index changes gets that path's verdict. Left out is
only what a known commit had made, and what the call also wrote to the file. What the working tree
or the index held before the call raises no question, but a deny holds for it.
"""

import os
from collections.abc import Collection, Iterator
from dataclasses import replace

from fumehood.policy import Action, Basis, Decision, Verdict
from fumehood.rollback.store.diff import MAX_TEXT_BYTES, is_binary
from fumehood.runtime.result import Denial
from fumehood.runtime.state.diffs import Line
from fumehood.sandbox.git.commits import Committed
from fumehood.sandbox.git.reader import required

from .judge import Judgement, Ungranted, Verdicts, item_of
from .path_verdicts import PathVerdicts
from .repositories import ChangedRepository

_ROLES = {"+": "added", "-": "removed", "@": "hunk", "\\": "note"}
_ABOVE = "Only the workspace can be changed, and git would have this above it."
_REPLACES_HIDDEN = "A checkout would put this in the place of a hidden file."
_LEAVE_OUT = "your own edit counts too: leave it out of `git add`, or commit it outside"


def judge_commits(
    repository: ChangedRepository,
    judgement: Judgement,
    verdicts: PathVerdicts,
    met: Verdicts,
    ungranted: Ungranted,
) -> None:
    """Adds to the judgement of the files."""
    stopped: dict[Committed, list[Decision]] = {}
    for change in repository.changes:
        decisions = _decisions(repository, verdicts, change)
        if decisions and not repository.is_also_written(change):
            stopped[change] = decisions
    own = {change for change in stopped if repository.was_there(change)}
    for change in own:
        denying = (d for d in stopped[change] if d.verdict is Verdict.DENY)
        stopped[change] = [d for d in denying if not _is_above(d.target)]
    denials, asks = {}, {}
    for change in repository.commits.not_from_known_commits(c for c in stopped if stopped[c]):
        met.add(stopped[change])
        for decision in stopped[change]:
            if decision.verdict is Verdict.DENY:
                fix = _LEAVE_OUT if change in own else _fix(repository, change)
                denials[decision.action, decision.target] = Denial.of(decision, fix)
            else:
                asks[decision.action, decision.target] = item_of(decision)
    denied = {(denial.action, denial.target) for denial in judgement.denials}
    judgement.denials += [denial for key, denial in denials.items() if key not in denied]
    asked = set(judgement.asks)
    if items := [item for item in asks.values() if item not in asked]:
        judgement.asks += ungranted(items)


def _is_above(path: str) -> bool:
    return f"{path}/".startswith("../")


def _decisions(
    repository: ChangedRepository, verdicts: PathVerdicts, committed: Committed
) -> list[Decision]:
    """Those that do not allow it."""
    change, chain = repository.as_change(committed), verdicts.chain
    action = Action.WRITE if change.after else Action.DELETE
    if _is_above(change.path):
        facts = (chain.names[-1], action, change.path, Basis.DEFAULT, "built-in", _ABOVE)
        return [] if committed.is_fetched_tag else [Decision(Verdict.DENY, *facts)]
    decisions = verdicts.on(change, 0, has_content=False)
    if any(decision.verdict is Verdict.DENY for decision in decisions):
        decisions = _unless_only_hidden(decisions, verdicts, action, change.path)
    least = Verdict.DENY if committed.is_fetched_tag else Verdict.ASK
    return [decision for decision in decisions if decision.verdict >= least]


def _unless_only_hidden(
    decisions: list[Decision], verdicts: PathVerdicts, action: Action, path: str
) -> list[Decision]:
    """What git holds of a file on the built-in hidden list is no secret, so it is only asked about.

    Untracking a hidden file is `sandbox/git/changes/hidden.py`'s to check.
    """
    own = verdicts.policy.decide_change(verdicts.chain, action, path)
    is_listed = own.verdict is Verdict.DENY and own.basis is Basis.BUILT_IN
    if is_listed and action is Action.DELETE:
        return []
    if is_listed:
        return [replace(own, verdict=Verdict.ASK, why=_REPLACES_HIDDEN, grantable=False)]
    absolute = f"{verdicts.policy.context.workspace}/{path}"
    is_hidden = verdicts.read_access.hides(absolute, is_folder=False)
    return [own] if is_hidden and action is Action.DELETE else decisions


def _fix(repository: ChangedRepository, change: Committed) -> str:
    if _is_above(repository.name(change)):
        return f"run it from {repository.tops[0]}, the top of the repository"
    if change.is_fetched_tag:
        return "a fetched tag leads to a commit that changes it: fetch with --no-tags"
    where = f"commit {change.commit[:10]}" if change.commit else "git's index"
    return f"it is changed in {where}, which is judged like the file"


def commit_lines(repository: ChangedRepository, paths: Collection[str]) -> Iterator[Line]:
    asked = (change for change in repository.changes if repository.name(change) in paths)
    wanted = [change for change in asked if not repository.is_also_written(change)]
    shown = set()
    for change in repository.commits.not_from_known_commits(wanted):
        if (change.path, change.new) not in shown:
            shown.add((change.path, change.new))
            yield from _diff(repository, change)


def _diff(repository: ChangedRepository, change: Committed) -> Iterator[Line]:
    name, reader, old, new = (
        repository.name(change),
        repository.commits.reader,
        change.old,
        change.new,
    )
    yield "file", f"--- a/{name}" if old else "--- /dev/null"
    yield "file", f"+++ b/{name}" if new else "+++ /dev/null"
    yield (
        "note",
        f"\\ In commit {change.commit[:10]}" if change.commit else "\\ Staged in git's index",
    )
    modes = [f"mode {blob.mode:o}" if blob else "nothing" for blob in (old, new)]
    if modes[0] != modes[1]:
        yield "note", f"\\ {modes[0]} -> {modes[1]}"
    ids = {blob.id for blob in (old, new) if blob}
    found = reader.blobs(ids, MAX_TEXT_BYTES, 2 * MAX_TEXT_BYTES)
    if len(found) < len(ids) or (new and is_binary(found[new.id])):
        yield "note", "\\ Not shown: it is binary, too large, or a submodule"
        return
    empty = required(reader.run("hash-object", "-w", "--stdin")).decode().strip()
    sides = (blob.id if blob else empty for blob in (old, new))
    text = required(reader.run("diff", "--text", "--no-color", *sides)).partition(b"\n@@")[2]
    for line in os.fsdecode(b"@@" + text).removesuffix("\n").split("\n") if text else ():
        yield _ROLES.get(line[:1], "context"), line
