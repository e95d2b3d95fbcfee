"""`chat` and `resume`."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from fumehood.approvals import shortened
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, Result, count, listed

from ..calls import (
    call_options,
    conversation_for,
    finish,
    prompts,
    result_writer,
    settings_in,
    task_options,
    tell_how_to_resume,
)
from ..options import workspace
from ..output import say
from ..progress import pull_progress
from ..terminal import prompt
from .conversations import print_turn

if TYPE_CHECKING:
    from fumehood.runtime.conversations.chat import Chat

    from ..reporter import Narrator

_SHOWN_TURNS, _SHOWN_LINES = 3, 12


@click.command()
@call_options
@task_options
def chat(**options: Any) -> int:
    """Talk with a model, whose tool calls are each treated like an `exec`.

    With standard input from a pipe, each line is a message or a /command.
    """
    return _sit(options, None)


@click.command()
@call_options
@task_options
@click.argument("conversation_id", metavar="[ID]", default="")
def resume(conversation_id: str, **options: Any) -> int:
    """Take up a conversation; by default this workspace's newest.

    It goes on with what is unfinished. At a terminal a chat follows; with none, it then exits.
    """
    return _sit(options, conversation_id)


def _sit(options: dict[str, Any], resumed: str | None) -> int:
    from fumehood.runtime.api.records import Records

    from ..reporter import Narrator
    from .loop import ChatLoop

    write, narrator = result_writer(options["result"]), Narrator()
    keep = click.get_current_context().with_resource
    try:
        if resumed is None:
            conversation = keep(conversation_for(options, narrator))
            talk = keep(conversation.chat(**settings_in(options), observer=narrator))
        else:
            talk = keep(_resumed(resumed, options, narrator))
    except FumehoodError as error:
        say(error.result.summary())
        return finish(write, error.result.to_json(), error.result.exit_code)
    loop = ChatLoop(talk, keep(Records(talk.workspace)), narrator, partial(finish, write, code=0))
    if os.isatty(0) and prompt():
        _greet(talk)
        code = loop.at_terminal(going_on=talk.unfinished)
        if talk.turns():
            say(f"fumehood: to come back: fumehood resume {talk.id}")
        return code
    if resumed is not None and not talk.unfinished:
        return finish(write, _as_finished(talk), 0)
    code = loop.from_pipe(going_on=resumed is not None)
    if talk.unfinished:
        tell_how_to_resume(talk.id)
    return code


def _resumed(conversation_id: str, options: dict[str, Any], narrator: "Narrator") -> "Chat":
    from fumehood.runtime.conversations.resuming import resume

    if options["skill"]:
        raise FumehoodError("a conversation keeps the skill that it began with", fix="drop --skill")
    return resume(
        conversation_id or None,
        workspace(),
        **{name: options[name] for name in ("policy", "wait", "backend", "image")},
        **settings_in(options),
        **prompts(narrator),
        on_pull=pull_progress(),
        observer=narrator,
    )


def _greet(talk: "Chat") -> None:
    place = shortened(talk.workspace, 200)
    say(f"fumehood: conversation {talk.id} in {place}. /help lists the commands.")
    turns = talk.turns()
    if (earlier := len(turns) - _SHOWN_TURNS) > 0:
        say(f"({count(earlier, 'earlier message')}: fumehood conversations show {talk.id})")
    for turn in turns[-_SHOWN_TURNS:]:
        print_turn(turn, _SHOWN_LINES)
    if talk.influences:
        say(f"fumehood: it is influenced by {listed(talk.influences)}; see /influence.")


def _as_finished(talk: "Chat") -> object:
    """A script that resumes once too often gets the answer, and nothing runs."""
    from fumehood.runtime.agent import TaskResult

    ending = Result(outcome=Outcome.APPLIED, status=0, message=f"{talk.id} has nothing unfinished.")
    say(ending.summary())
    answer = "".join(turn.answer for turn in talk.turns()[-1:])
    return TaskResult(answer, (), ending, conversation=talk.id).to_json()
