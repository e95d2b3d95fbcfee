"""Undoing and redoing a checkpoint, with its audit entry."""

from fumehood import rollback
from fumehood.frozen import frozen
from fumehood.runtime.result import ChangedPath, changed_paths
from fumehood.runtime.state.state import State

from ..approval.service import ApprovalService


@frozen
class Checkpoint:
    """The changes of one applied call."""

    id: str
    """The id of the call that made it."""
    time: float
    chain: tuple[str, ...]
    command: str
    files: int
    undone: bool


@frozen
class Reversal:
    """What an undo or a redo did."""

    checkpoint: Checkpoint
    changes: tuple[ChangedPath, ...]
    merged: tuple[str, ...]
    """Files in which later edits were kept."""
    unrestored: tuple[str, ...]
    """Paths whose earlier state was too large or odd to keep."""


def checkpoint_of(c: rollback.Checkpoint) -> Checkpoint:
    return Checkpoint(c.id, c.time, c.chain, c.label, c.files, c.undone)


def reverse(state: State, root: str, event: str, checkpoint_id: str | None) -> Reversal:
    """`event` is `undo` or `redo`."""
    with state.history.lock(root):
        # A held stage may rest on git objects that this checkpoint added.
        held = any(q.workspace == root for q in ApprovalService(state).waiting())
        done = state.history.reverse(
            root, checkpoint_id, undone=event == "redo", spare_git_objects=held
        )
    paths = [change.path for change in done.changes]
    state.audit.append(event, call=done.checkpoint.id, workspace=root, paths=paths)
    return Reversal(
        checkpoint_of(done.checkpoint), changed_paths(done.changes), done.merged, done.unrestored
    )
