"""The gate's fifth and sixth steps: judge what a call changed, then apply it or hold it."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from fumehood.policy import Sight, is_bytecode, is_tool_cache
from fumehood.rollback import Change, Stage, is_folder
from fumehood.sandbox import Report, Spec, within

from .asker import Asker
from .blocked import touched_hidden
from .call import Call
from .held import land_or_hold, refused
from .markers import overwritten_secrets
from .result import Denial, Outcome, Result
from .state import State


def settle(
    state: State,
    call: Call,
    spec: Spec,
    report: Report,
    sight: Sight,
    clashes: Callable[[Stage], Collection[str]],
    before_landing: Callable[[], None],
) -> Result:
    if not report.changes and not report.hidden_changes:
        return Result(outcome=Outcome.APPLIED)
    # 5. Judge.
    judgement, history = call.judge(state, report.changes), state.history
    changes, strays = _within_folder(call, judgement.changes)
    denials = [*touched_hidden(report, call, sight), *judgement.denials, *strays]
    names, redactor = [secret.binding.name for secret in state.secrets()], state.redactor
    if names or redactor.values:
        denials += overwritten_secrets(
            report, spec.workspace, redactor, names, call.chain.names[-1]
        )
    if denials:
        return refused(denials, judgement.changes, ran=True)
    if not changes:
        return Result(outcome=Outcome.APPLIED)
    # 6. Apply, or hold.
    before_landing()
    conflicts = report.conflicts.intersection(change.path for change in changes)
    with history.lock(call.workspace):
        stage = history.freeze(spec.workspace, changes, report.sources.__getitem__)
        try:
            return land_or_hold(state, call, stage, judgement.asks, {*conflicts, *clashes(stage)})
        except OSError:
            history.drop(stage.digest)
            raise


def _within_folder(call: Call, changes: Sequence[Change]) -> tuple[list[Change], list[Denial]]:
    """Caches elsewhere are dropped, and the folders that lead to it may be made."""
    if not call.folder:
        return list(changes), []
    rule = f'sandbox  "This subagent was given the folder {call.folder}."'
    kept, denials = [], []
    for c in changes:
        leads_there = within(call.folder, c.path) and not c.before and is_folder(c.after)
        if c.path.startswith(f"{call.folder}/") or leads_there:
            kept.append(c)
        elif not (is_tool_cache(c.path) or is_bytecode(c.path)):
            action = "write" if c.after else "delete"
            denials.append(Denial(call.chain.names[-1], action, c.path, rule))
    return kept, denials


def answered(asker: Asker, held: Result, question_id: str) -> Result:
    """What has become of held changes, once the person has had their chance."""
    desk = asker.desk
    with contextlib.suppress(KeyboardInterrupt):  # The changes are safe, and can wait.
        asker.put(desk.latest(question_id))
    result = desk.outcome_of(desk.latest(question_id))
    return replace(result, changes=held.changes) if result.outcome is Outcome.REFUSED else result
