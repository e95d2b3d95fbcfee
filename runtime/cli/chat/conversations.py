"""`fumehood conversations`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from fumehood.approvals import shortened
from fumehood.runtime.result import count

from ..options import json_option, workspace, workspace_option
from ..output import escape_lines, one_line, print_json, print_table, say, when

if TYPE_CHECKING:
    from fumehood.runtime.agent.messages import Usage
    from fumehood.runtime.conversations.catalog import Conversations
    from fumehood.runtime.conversations.storage.turns import Turn

_everywhere = click.option("--all", "everywhere", is_flag=True, help="In every workspace.")


def open_catalog() -> "Conversations":
    from fumehood.runtime.conversations.catalog import Conversations

    return click.get_current_context().with_resource(Conversations(workspace()))


def format_usage(usage: "Usage") -> str:
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    sent = f"{count(usage.input_tokens, 'token')} in{cached}"
    cost = f", ${usage.cost:,.{2 if usage.cost >= 0.1 else 4}f}" if usage.cost else ""
    return f"{count(usage.turns, 'turn')}, {sent}, {usage.output_tokens:,} out{cost}"


def print_turn(turn: "Turn", max_lines: int | None = None) -> None:
    def shown(text: str) -> list[str]:
        lines = escape_lines(text.strip()).split("\n")
        if max_lines is None:
            return lines
        hidden = len(lines) - max_lines
        more = [f"({count(hidden, 'more line')})"] if hidden > 0 else []
        return [shortened(line, 1000) for line in lines[:max_lines]] + more

    made = f", {count(len(turn.checkpoints), 'checkpoint')}" if turn.checkpoints else ""
    click.secho(f"message {turn.number}, {when(turn.time)}{made}", dim=True)
    click.secho("\n".join(f"you> {line}" for line in shown(turn.text)), bold=True)
    # Indented, so that the model's lines cannot be mistaken for the user's.
    click.echo("".join(f"  {line}\n" for line in shown(turn.answer) if turn.answer))


@click.group()
def conversations() -> None:
    """What was said in `chat` and `run`."""


@conversations.command("list")
@workspace_option
@_everywhere
@json_option
def list_(everywhere: bool, as_json: bool) -> None:
    """This workspace's conversations, newest first."""
    found = open_catalog().list(everywhere=everywhere)
    if as_json:
        print_json([asdict(conversation) for conversation in found])
        return
    header = ["ID", "TIME", "STATE", "TOKENS", "INFLUENCE"]
    header += ["WORKSPACE", "TITLE"] if everywhere else ["TITLE"]
    rows = []
    for t in found:
        row = [t.id, when(t.updated), str(t.state), f"{t.usage.tokens:,}"]
        row.append(",".join(t.influences) or "-")
        if everywhere:
            row.append(t.workspace)
        rows.append([*row, one_line(t.title, 50)])
    print_table(header, rows, "no conversations yet.")


@conversations.command()
@workspace_option
@_everywhere
@json_option
@click.argument("words", nargs=-1, required=True)
def search(words: tuple[str, ...], everywhere: bool, as_json: bool) -> None:
    """Those in which these words were said."""
    found = open_catalog().search(" ".join(words), everywhere=everywhere)
    if as_json:
        print_json([asdict(conversation) | {"snippet": snippet} for conversation, snippet in found])
        return
    rows = ((t.id, when(t.updated), one_line(t.title, 30), one_line(s, 100)) for t, s in found)
    print_table(("ID", "TIME", "TITLE", "FOUND"), rows, "no conversation has these words.")


@conversations.command()
@workspace_option
@json_option
@click.argument("conversation_id", metavar="ID")
def show(conversation_id: str, as_json: bool) -> None:
    """Your messages, each with its answer."""
    turns = open_catalog().turns(conversation_id)
    if as_json:
        print_json([{"id": turn.number} | asdict(turn) for turn in turns])
        return
    for turn in turns:
        print_turn(turn)


@conversations.command()
@workspace_option
@click.argument("conversation_ids", metavar="ID...", nargs=-1, required=True)
def remove(conversation_ids: tuple[str, ...]) -> None:
    """Forget what was said, by subagents too. Checkpoints and the audit log stay."""
    store = open_catalog()
    for each in conversation_ids:
        store.remove(each)
        say(f"fumehood: removed conversation {shortened(each, 100)}.")
