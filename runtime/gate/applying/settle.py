"""The gate's fifth and sixth steps: judge what a call changed, then apply it or hold it."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import astuple, replace

from fumehood.policy import ReadAccess, is_bytecode, is_tool_cache
from fumehood.rollback import (
    Change,
    ChangeSet,
    Manifest,
    Source,
    folders_above,
    is_folder,
    is_git_object,
)
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Denial, Outcome, Result, changed_paths, described, listed
from fumehood.runtime.state.state import State
from fumehood.sandbox import Report, within

from ..approval.asker import Asker
from ..call import Call
from ..judging.database_reads import drop_database_reads
from ..judging.judge import Judgement
from ..reporting.blocked import touched_hidden
from ..reporting.notes import INTERRUPTED
from .conflicts import MOVED, SPLIT_LINK, Conflicts
from .held import land_or_hold, overwriting, refused, with_notes

Clashes = Callable[[ChangeSet], Collection[str]]


def settle(
    state: State,
    call: Call,
    report: Report,
    read_access: ReadAccess,
    clashes: Clashes,
    before_landing: Callable[[], None],
) -> Result:
    notes = drop_database_reads(report)
    if not report.changes and not report.hidden_changes:
        return Result(outcome=Outcome.APPLIED, notes=notes)
    if report.unlinked:
        notes += (f"{listed(report.unlinked)}: hard links outside the workspace were not changed.",)
    try:
        judgement, own_denials = judge_report(state, call, report, read_access)
        if denials := [*own_denials, *judgement.denials]:
            result = refused(denials, judgement.changes, ran=True)
        elif judgement.changes:
            before_landing()
            result = with_notes(_apply_or_hold(state, call, report, judgement, clashes), judgement)
        else:
            result = with_notes(Result(outcome=Outcome.APPLIED), judgement)
    except KeyboardInterrupt:
        if state.history.has(call.id) or state.queue.about(call.id):
            raise
        return keep_for_recovery(state, call, report, read_access, INTERRUPTED)
    return replace(result, notes=(*notes, *result.notes))


def _apply_or_hold(
    state: State, call: Call, report: Report, judgement: Judgement, clashes: Clashes
) -> Result:
    conflicts, history = _conflicts(call, report, judgement.changes), state.history
    call = call.moved_to(state, report.workspace.root)
    with history.lock(call.workspace):
        changes = _freeze(state, report, judgement.changes)
        try:
            if not report.is_private and judgement.rests_on_content:
                # Another sandbox could have changed a staged file since it was read.
                stored = call.judge(state, changes)
                if stored.denials:
                    history.drop(changes.digest)
                    return refused(stored.denials, judgement.changes, ran=True)
                judgement.asks = list(dict.fromkeys([*judgement.asks, *stored.asks]))
            conflicts = {**overwriting(report.workspace, clashes(changes)), **conflicts}
            return land_or_hold(state, call, changes, judgement.asks, conflicts)
        except (OSError, FumehoodError):
            history.drop(changes.digest)
            history.release(call.id)
            raise


def keep_for_recovery(
    state: State, call: Call, report: Report, read_access: ReadAccess, stopped: Result
) -> Result:
    """Keep what a stopped call had written. Its outcome stays what it is."""
    if not report.changes or not state.is_lasting:
        return stopped
    try:
        with explained():
            drop_database_reads(report)
            judgement, denials = judge_report(state, call, report, read_access)
            if not judgement.changes:
                return stopped
            conflicts = _conflicts(call, report, judgement.changes)
            facts = {"conflicts": conflicts, "denials": list(map(astuple, denials))}
            with state.history.lock(report.workspace.root):
                changes = _freeze(state, report, judgement.changes)
                state.history.keep_recoverable(changes, call.id, call.saved() | facts)
    except FumehoodError as error:
        return replace(stopped, notes=(f"what it had written could not be kept: {error}",))
    kept = described(changed_paths(judgement.changes))
    return replace(
        stopped, message=f"{stopped.message} To apply its {kept}: fumehood recover {call.id}"
    )


def judge_report(
    state: State, call: Call, report: Report, read_access: ReadAccess
) -> tuple[Judgement, list[Denial]]:
    """Also returns the denials that only the stage can show, and so no later judgement."""
    judgement = call.moved_to(state, report.workspace.root).judge(state, report)
    denials = list(touched_hidden(report, call, read_access))
    for each in call.instructors or [call]:
        denials += _keep_within_folder(each, judgement)
    names, redactor = [secret.binding.name for secret in state.secrets()], state.redactor
    if redactor.values or (state.folder / "secrets.db").exists():  # Also after the last is removed.
        from ..judging.markers import overwritten_secrets

        denials += overwritten_secrets(report, redactor, names, call.chain.names[-1])
    return judgement, denials


def _conflicts(call: Call, report: Report, changes: Sequence[Change]) -> Conflicts:
    moved, split = report.conflicts, report.split_links
    flagged = [c for c in changes if c.path in moved or c.path in split] if moved or split else []
    # Two calls that write one git object write the same bytes, and neither is lost.
    paths = [
        c.path for c in flagged if c.path in moved and not (c.in_place and is_git_object(c.path))
    ]
    conflicts = {change.path: SPLIT_LINK for change in flagged if change.path in split}
    if report.workspace.root != call.workspace:
        conflicts[report.workspace.root] = MOVED
    return {**conflicts, **overwriting(report.workspace, paths)}


def _freeze(state: State, report: Report, changes: Sequence[Change]) -> ChangeSet:
    holders = {"", *folders_above(change.path for change in changes)}
    times = {path: pair for path, pair in report.folder_times.items() if path in holders}
    manifest = Manifest(
        report.workspace, tuple(changes), since_ns=report.began_ns, folder_times=times
    )
    return state.history.freeze(manifest, Source(report.staged, is_movable=report.is_private))


def _keep_within_folder(call: Call, judgement: Judgement) -> list[Denial]:
    """Caches and new times elsewhere are dropped, and the folders that lead to it may be made."""
    if not call.folder:
        return []
    rule = f'sandbox  "This subagent was given the folder {call.folder}."'
    kept, denials = [], []
    for c in judgement.changes:
        leads_there = within(call.folder, c.path) and not c.before and is_folder(c.after)
        if c.path.startswith(f"{call.folder}/") or leads_there:
            kept.append(c)
        elif c.is_time_only:
            judgement.dropped_times.append(c.path)
        elif not (is_tool_cache(c.path) or is_bytecode(c.path)):
            action = "write" if c.after else "delete"
            denials.append(Denial(call.chain.names[-1], action, c.path, rule))
    judgement.changes = kept
    return denials


def answered(asker: Asker, held: Result, question_id: str) -> Result:
    """What has become of held changes, once the person has had their chance."""
    service = asker.service
    with contextlib.suppress(KeyboardInterrupt):  # The changes are safe, and can wait.
        asker.put(service.latest(question_id))
    result = replace(service.outcome_of(service.latest(question_id)), notes=held.notes)
    if result.outcome is not Outcome.REFUSED:
        return result
    left = set(result.left_out)
    return replace(result, changes=tuple(c for c in held.changes if c not in left))
