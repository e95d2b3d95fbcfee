"""The chat's built-in slash commands. They take precedence over skills and bundles."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

import click

from fumehood.approvals import elided, shortened, visible
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import count
from fumehood.runtime.skills.choice import choice_in, name_in
from fumehood.runtime.state.state import places

from ..changes.checkpoints import print_reversal
from ..output import escape_lines, one_line, print_diff, print_table, say, when
from .agents import print_tree
from .conversations import format_usage

if TYPE_CHECKING:
    from fumehood.runtime.api.records import Records
    from fumehood.runtime.conversations.chat import Chat

_KEYS = """\
/NAME TASK uses a skill or a bundle, and @PATH attaches a file; Tab completes.
!COMMAND runs in the model's shell, and the model is told.
Alt-Enter, or \\ and Enter, starts a new line.
Esc or Ctrl-C stops the call or the reply. Ctrl-D leaves."""


class ChatState(Protocol):
    """The part of `ChatLoop` that slash commands use."""

    chat: "Chat"
    records: "Records"
    draft: str
    held: str | None

    def clear(self) -> None: ...
    def go_on(self) -> None: ...
    def words(self, before: str) -> dict[str, str]: ...


@frozen
class SlashCommand:
    """A handler with its help text. All of its arguments are optional."""

    run: Callable[..., None]
    about: str
    arguments: str = ""


def _undo(loop: ChatState, checkpoint_id: str | None = None) -> None:
    print_reversal("undid", loop.chat.undo(checkpoint_id))


def _diff(loop: ChatState, which: str = "") -> None:
    turns, log = loop.chat.turns(), loop.records.log()
    applied = {checkpoint.id for checkpoint in log if not checkpoint.undone}
    by_turn = {str(t.number): [c for c in t.checkpoints if c in applied] for t in turns}
    if which.lower() == "all":
        ids = [each for ids in by_turn.values() for each in ids]
    elif not which:
        ids = next(filter(None, reversed(by_turn.values())), [])
    else:
        ids = by_turn.get(which, [which])
    labels = {checkpoint.id: checkpoint.command for checkpoint in log}
    for each in ids:
        if each in labels:
            say(click.style(f"checkpoint {each}: {visible(elided(labels[each], 100))}", dim=True))
        print_diff(loop.records.diff(each))
    if not ids:
        say("fumehood: there are no changes to show.")


def _rewind(loop: ChatState, number: str = "") -> None:
    turns = {str(turn.number): turn for turn in loop.chat.turns()}
    if not number:
        rows = [
            (n, when(t.time), str(len(t.checkpoints)), one_line(t.text, 50))
            for n, t in turns.items()
        ]
        print_table(("N", "TIME", "CHECKPOINTS", "YOU SAID"), rows, "nothing was said yet.")
        if rows:
            say("/rewind N takes files and talk back to before that message.")
        return
    if number not in turns:
        raise FumehoodError(f"there is no message {number}", fix="/rewind lists them")
    for reversal in loop.chat.rewind(turns[number].number):
        print_reversal("undid", reversal)
    say(f"fumehood: back to before message {number}.")
    loop.draft, loop.held = turns[number].text, None


def _usage(loop: ChatState) -> None:
    click.echo(f"conversation {loop.chat.id}, {shortened(loop.chat.model, 100)}")
    click.echo(format_usage(loop.chat.usage))
    click.echo(f"context: about {loop.chat.context:,} of {loop.chat.window:,} tokens")


def _influence(loop: ChatState, verb: str = "", name: str | None = None) -> None:
    if verb.lower() == "clear":
        loop.chat.clear_influence(name)
    elif verb:
        raise FumehoodError("it is /influence, or /influence clear [NAME]")
    if not (names := loop.chat.influences):
        click.echo("Nothing influences this conversation.")
        return
    click.echo("The model has heard from these, so their rules bind what cannot be undone:")
    click.echo("\n".join(f"  {shortened(name, 200)}" for name in names))
    click.echo("If you have read and trust what they said: /influence clear [NAME]")


def _model(loop: ChatState, name: str = "") -> None:
    chat = loop.chat
    if name:
        chat.use_model(name)
    for each in (
        chat.profile.models[:1]
        if name
        else dict.fromkeys((*chat.profile.models, *chat.known_models))
    ):
        server = urlsplit(each.base_url or "").netloc.rpartition("@")[2]
        mark = "*" if each == chat.profile.models[0] else " "
        click.echo(shortened(f"{mark} {each.model}{server and ' at '}{server}", 200))


def _clear(loop: ChatState) -> None:
    loop.clear()


def _todo(loop: ChatState) -> None:
    click.echo(escape_lines(loop.chat.todo) or "The model has no to-do list.")


def _agents(loop: ChatState) -> None:
    print_tree(loop.chat.agents())


def _compact(loop: ChatState) -> None:
    say(f"fumehood: {'compacted' if loop.chat.compact() else 'there is nothing to compact'}.")


def _continue(loop: ChatState) -> None:
    if loop.chat.unfinished:
        loop.go_on()
    else:
        say("fumehood: nothing is unfinished.")


def _help(_: ChatState) -> None:
    for name, command in commands().items():
        click.echo(f"{f'{name} {command.arguments}':<27}{command.about}")
    click.echo(_KEYS)


def _exit(_: ChatState) -> None:
    raise EOFError


def commands() -> dict[str, SlashCommand]:
    return {
        "/undo": SlashCommand(_undo, "take back the last checkpoint", "[ID]"),
        "/diff": SlashCommand(_diff, "show the last changes, or those of message N", "[N|ID|all]"),
        "/rewind": SlashCommand(_rewind, "take files and talk back to before message N", "[N]"),
        "/usage": SlashCommand(_usage, "show turns and tokens"),
        "/influence": SlashCommand(
            _influence, "show or clear who has been heard", "[clear [NAME]]"
        ),
        "/model": SlashCommand(_model, "show the models, or go on with another", "[NAME]"),
        "/clear": SlashCommand(_clear, "start a new conversation"),
        "/todo": SlashCommand(_todo, "show the model's to-do list"),
        "/agents": SlashCommand(_agents, "draw the tree of subagents"),
        "/compact": SlashCommand(_compact, "shorten what the model is sent"),
        "/continue": SlashCommand(_continue, "go on with what is unfinished"),
        "/help": SlashCommand(_help, "show this"),
        "/exit": SlashCommand(_exit, "leave; `fumehood resume` comes back"),
    }


def run_slash_command(loop: ChatState, line: str) -> bool:
    """Run the line if it is a built-in command. False means that it is for the model."""
    first, *words = line.split()
    name, known = first.lower(), commands()
    if not name.startswith("/"):
        return False
    if command := known.get("/exit" if name == "/quit" else name):
        if len(words) > (most := len(command.arguments.split())):
            raise FumehoodError(f"{name} takes {command.arguments or count(most, 'argument')}")
        command.run(loop, *words)
        return True
    if name_in(line) and name not in (names := loop.words("")) and not _is_skill(loop, line):
        near = "".join(f". Did you mean {n}?" for n in get_close_matches(name[:100], names, 1, 0.7))
        fix = "/help lists the commands; to send this as a message, put a word before it"
        raise FumehoodError(f"there is no command or skill {shortened(name, 100)}{near}", fix=fix)
    return False


def _is_skill(loop: ChatState, line: str) -> bool:
    return bool(choice_in(line, loop.chat.workspace, places(None)[0], lambda _: None).skills)
