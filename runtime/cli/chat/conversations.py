"""`fumehood conversations`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from fumehood.approvals import shortened
from fumehood.runtime.result import count

from ..options import json_option, workspace, workspace_option
from ..output import print_json, print_table, say, when

if TYPE_CHECKING:
    from fumehood.runtime.agent.messages import Usage
    from fumehood.runtime.conversations.catalog import Conversations
    from fumehood.runtime.conversations.turns import Turn

_everywhere = click.option("--all", "everywhere", is_flag=True, help="In every workspace.")


def stored() -> "Conversations":
    from fumehood.runtime.conversations.catalog import Conversations

    return click.get_current_context().with_resource(Conversations(workspace()))


def one_line(text: str, length: int) -> str:
    return shortened(" ".join(text[: 4 * length].split()), length)


def spent(usage: "Usage") -> str:
    cached = f" ({usage.cached_tokens:,} cached)" * bool(usage.cached_tokens)
    sent = f"{count(usage.input_tokens, 'token')} in{cached}"
    return f"{count(usage.turns, 'turn')}, {sent}, {usage.output_tokens:,} out"


def print_turn(turn: "Turn", most_lines: int | None = None) -> None:
    from ..reporter import plain

    def shown(text: str) -> list[str]:
        lines = plain(text.strip()).split("\n")
        if most_lines is None:
            return lines
        more = [f"({count(len(lines) - most_lines, 'more line')})"] * (len(lines) > most_lines)
        return [shortened(line, 1000) for line in lines[:most_lines]] + more

    made = f", {count(len(turn.checkpoints), 'checkpoint')}" * bool(turn.checkpoints)
    click.secho(f"message {turn.number}, {when(turn.time)}{made}", dim=True)
    click.secho("\n".join(f"you> {line}" for line in shown(turn.text)), bold=True)
    # Set in, so that no line of the model's can pass for one of the person's.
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
    talks = stored().list(everywhere=everywhere)
    if as_json:
        print_json([asdict(talk) for talk in talks])
        return
    header = ("ID", "TIME", "STATE", "TOKENS", "INFLUENCE", *["WORKSPACE"] * everywhere, "TITLE")
    rows = (
        (
            *(t.id, when(t.updated), str(t.state), f"{t.usage.tokens:,}"),
            ",".join(t.influences) or "-",
            *[t.workspace] * everywhere,
            one_line(t.title, 50),
        )
        for t in talks
    )
    print_table(header, rows, "no conversations yet.")


@conversations.command()
@workspace_option
@_everywhere
@json_option
@click.argument("words", nargs=-1, required=True)
def search(words: tuple[str, ...], everywhere: bool, as_json: bool) -> None:
    """Those in which these words were said."""
    found = stored().search(" ".join(words), everywhere=everywhere)
    if as_json:
        print_json([asdict(talk) | {"snippet": snippet} for talk, snippet in found])
        return
    rows = ((t.id, when(t.updated), one_line(t.title, 30), one_line(s, 100)) for t, s in found)
    print_table(("ID", "TIME", "TITLE", "FOUND"), rows, "no conversation has these words.")


@conversations.command()
@workspace_option
@json_option
@click.argument("conversation_id", metavar="ID")
def show(conversation_id: str, as_json: bool) -> None:
    """Your messages, each with its answer."""
    turns = stored().turns(conversation_id)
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
    store = stored()
    for each in conversation_ids:
        store.remove(each)
        say(f"fumehood: removed conversation {shortened(each, 100)}.")
