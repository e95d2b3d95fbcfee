"""`fumehood log`, `diff`, `undo`, `redo`, `recover` and `gc`."""

from dataclasses import asdict

import click

from fumehood.approvals import elided
from fumehood.runtime.gate.applying.undo import Reversal
from fumehood.runtime.gate.cleanup import KEEP_DAYS
from fumehood.runtime.gate.reporting.notes import size
from fumehood.runtime.result import count, described, listed

from ..options import WorkspaceCommand, json_option, records, review_options, workspace
from ..output import print_json, print_table, say, when

_checkpoint_argument = click.argument("checkpoint_id", metavar="[ID]", required=False)


@click.command(cls=WorkspaceCommand)
@json_option
def log(as_json: bool) -> None:
    """List this workspace's checkpoints, newest first."""
    found = records()
    checkpoints = found.log()
    if evicted := found.evicted():
        older = count(evicted, "older checkpoint")
        say(f"fumehood: {older} had to go, to keep within FUMEHOOD_CHECKPOINT_MIB.")
    if as_json:
        print_json([asdict(checkpoint) for checkpoint in checkpoints])
        return
    rows = (
        (
            c.id,
            when(c.time),
            "undone" if c.undone else "applied",
            c.chain[-1],
            str(c.files),
            elided(c.command, 100),
        )
        for c in checkpoints
    )
    print_table(("ID", "TIME", "STATE", "WHO", "FILES", "COMMAND"), rows, "no checkpoints yet.")


@click.command(cls=WorkspaceCommand)
@_checkpoint_argument
@review_options
def diff(checkpoint_id: str | None, stat: bool, as_json: bool, no_pager: bool) -> None:
    """Show what a checkpoint changed; by default the newest."""
    from .review import print_review

    print_review(records().diff(checkpoint_id), None, stat, as_json, no_pager)


@click.command(cls=WorkspaceCommand)
@_checkpoint_argument
@click.option("--conversation", metavar="ID", help="Take back all of that conversation's.")
def undo(checkpoint_id: str | None, conversation: str | None) -> None:
    """Take a checkpoint back, keeping your own edits; by default the last."""
    if conversation is None:
        print_reversal("undid", records().undo(checkpoint_id))
        return
    if checkpoint_id is not None:
        raise click.UsageError("give a checkpoint's ID or --conversation, not both")
    from fumehood.runtime.conversations.catalog import Conversations

    with Conversations(workspace()) as conversations:
        reversals = conversations.undo(conversation)
    for reversal in reversals:
        print_reversal("undid", reversal)
    say("" if reversals else "fumehood: that conversation has no checkpoint left to undo.")


@click.command(cls=WorkspaceCommand)
@_checkpoint_argument
def redo(checkpoint_id: str | None) -> None:
    """Apply an undone checkpoint again; by default the last."""
    print_reversal("redid", records().redo(checkpoint_id))


@click.command(cls=WorkspaceCommand)
@click.option("--list", "lists", is_flag=True, help="List what can be recovered.")
@json_option
@click.argument("call_id", metavar="[ID]", required=False)
def recover(call_id: str | None, lists: bool, as_json: bool) -> int:
    """Judge and apply what a stopped call wrote, or an answer left out; by default the last."""
    from ..terminal import prompt

    found = records()
    if lists and call_id is not None:
        raise click.UsageError("--list takes no ID")
    if lists and as_json:
        print_json([asdict(kept) for kept in found.recoverable()])
    elif lists:
        rows = (
            (r.id, when(r.time), r.chain[-1], str(r.files), elided(r.command, 100))
            for r in found.recoverable()
        )
        print_table(("ID", "TIME", "WHO", "FILES", "COMMAND"), rows, "nothing to recover.")
    else:
        result = found.recover(call_id)
        if result.question and (ask := prompt()):
            result = found.ask(result.question, ask)
        if as_json:
            print_json(result.to_json())
        say(result.summary() or "fumehood: the workspace has these changes already.")
        return result.exit_code
    return 0


def print_reversal(verb: str, done: Reversal) -> None:
    say(f"fumehood: {verb} {done.checkpoint.id}: {described(done.changes)}.")
    if done.merged:
        say(f"fumehood: your later edits were kept in {listed(done.merged)}.")
    if done.unrestored:
        say(f"fumehood: not restored, as it could not be kept: {listed(done.unrestored)}.")


@click.command(cls=WorkspaceCommand)
@click.option("--keep-days", type=click.FloatRange(min=0), default=KEEP_DAYS, show_default=True)
def gc(keep_days: float) -> None:
    """Free disk space: forget old checkpoints and private homes, and all mirrors."""
    forgotten, freed = records().gc(keep_days=keep_days)
    say(f"fumehood: forgot {count(forgotten, 'checkpoint')}; the store is {size(freed)} smaller.")
