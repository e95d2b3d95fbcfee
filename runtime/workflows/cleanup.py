"""Cleaning up after a run that fails or is cancelled: its questions, and `on_failure: undo`."""

import time
from collections.abc import Iterable
from contextlib import closing

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.applying.undo import reverse
from fumehood.runtime.gate.approval.service import ApprovalService
from fumehood.runtime.result import Outcome, count
from fumehood.runtime.state.state import State, open_state

from .environment import RunEnv, RunWorkspace
from .record import Record, StepProgress
from .run_spec import RunSpec
from .run_state import RunState
from .store import UNFINISHED, RunStore, database_explained, spec_in
from .view import Run

_CANCEL_SECONDS = 15


def undo(
    workspace: RunWorkspace, run_state: RunState, unfinished: Iterable[StepProgress]
) -> Record:
    """Reverses the run's checkpoints, newest first. After a crash it continues with the rest."""
    state, root = workspace.state, workspace.state.workspace
    own = {call for record in run_state.records.values() for call in record.checkpoints}
    own |= {call for progress in unfinished for call in progress.calls if state.history.has(call)}
    lost = sum(not state.history.has(call) for call in own)
    why = f"{count(len(own) - lost, 'checkpoint')} undone"
    record = Record("done", f"{why}, and {lost} no longer kept" if lost else why)
    for checkpoint in state.history.log(root):
        if checkpoint.id in own and not checkpoint.undone:
            try:
                with explained():
                    reverse(state, root, "undo", checkpoint.id)
            except FumehoodError as error:
                record = Record.failed(f"the undo stopped at {checkpoint.id}: {error}")
                break
    workspace.sync()
    return record


def fail_run(store: RunStore, env: RunEnv, spec: RunSpec) -> str | None:
    """Fails a run after a fault on a worker, and returns text to append to the reason.

    None if the run must only be stopped, since it has work that would be lost. A fleet's job has
    changed nothing outside its checkout, and nobody can resume it.
    """
    if store.is_shared:
        return ""
    try:
        with database_explained():
            run_state = RunState(spec, records := store.records(spec.id))
            if not (unfinished := store.progress(run_state)) and not records:
                return ""
            if not (run_state.graph and "undo" in run_state.graph.workflow.on_failure):
                return None
            with env.enter(spec) as workspace:
                close_questions(store, workspace.state, spec, "the run has failed")
                why = undo(workspace, run_state, unfinished).why
                workspace.state.audit.append("run", run=spec.id, state="failed")
                workspace.finish("failed")
    except FumehoodError:
        return None
    return f"; {why}"


@database_explained()
def cancel(store: RunStore, start: str) -> Run:
    """The run's owner stops its running steps. Applied changes stay."""
    row = store.row(start)
    if row.status not in (*UNFINISHED, "CANCELLED"):
        run = store.runs(workflow_ids=[row.workflow_id])[0]
        message = f"run {run.id} has ended already: it is {run.state}"
        raise FumehoodError(message, Outcome.REFUSED)
    end, is_owned = time.monotonic() + _CANCEL_SECONDS, True
    while is_owned and time.monotonic() < end:
        # Repeatedly, since an owner may be just about to put it on a queue.
        store.client.cancel_workflow(row.workflow_id)
        if is_owned := store.owners.is_owned(row.workflow_id):
            time.sleep(0.05)
    store.client.cancel_workflow(row.workflow_id)
    with closing(open_state(store.home, "/")) as state:
        state.audit.append("run", run=row.workflow_id, state="cancelled")
        close_questions(store, state, spec_in(row), "the run was cancelled")
    store.drop_conversations()
    return store.run(row.workflow_id)


def close_questions(store: RunStore, state: State, spec: RunSpec, why: str) -> None:
    """Withdraws the unfinished units' questions from this machine's queue."""
    service, run_state = ApprovalService(state), RunState(spec, store.records(spec.id))
    ids = {one for p in store.progress(run_state) for one in (*p.asked, *p.calls)}
    for question in service.waiting():
        content = question.context.get("proposal", {}).get("content")
        if question.id in ids or question.call in ids or content == {"run": spec.id}:
            service.withdraw(question.id, why)
