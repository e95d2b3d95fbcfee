"""Adds a proposed schedule once it is approved."""

import time

from fumehood.approvals import Question
from fumehood.policy import Action, Chain, Decision, Policy
from fumehood.runtime.gate.approval.proposed import content_of, unless_denied
from fumehood.runtime.gate.call import Call
from fumehood.runtime.state.state import State
from fumehood.runtime.workflows.store import RunStore

from .arguments import TOOL
from .entry import StoredSchedule
from .table import ScheduleTable


def enact(state: State, question: Question) -> str:
    """An interval counts from the approval, and no earlier time counts as missed."""
    entry = StoredSchedule.of(content_of(question))
    call, now = Call.behind(question, state), time.time()
    decided(call.policies.current(), call.chain)
    timing = entry.timing.model_copy(update={"anchor": int(now)})
    with RunStore(state.folder) as store:
        table = ScheduleTable(store)
        if (found := table.get(entry.name)) is None or found[0].id != entry.id:
            added = entry.model_copy(update={"timing": timing, "since": now})
            table.add(added, question=question.id)
        idle = "" if table.has_worker else " It runs only while `fumehood worker` does."
    return f"the schedule {entry.name} was added.{idle}"


def decided(policy: Policy, chain: Chain) -> Decision:
    """A schedule cannot be undone, so `chain` has those who influence the conversation."""
    return unless_denied(policy.decide(chain, Action.TOOL, TOOL))
