"""`fumehood chat` and `resume`."""

import os
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from fumehood.approvals import shortened
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, Result, count, listed

from ..calls import (
    call_options,
    finish,
    open_conversation,
    print_resume_hint,
    prompts,
    result_writer,
    task_options,
    task_settings,
)
from ..options import workspace
from ..output import say
from ..progress import pull_progress
from ..terminal import prompt
from .conversations import print_turn

if TYPE_CHECKING:
    from fumehood.runtime.conversations.chat import Chat

    from ..reporter import Reporter

_SHOWN_TURNS, _SHOWN_LINES = 3, 12


@click.command()
@call_options
@task_options
def chat(**options: Any) -> int:
    """Talk with a model, whose tool calls are each treated like an `exec`.

    With standard input from a pipe, each line is a message or a /command.
    """
    return _run_chat(options, None)


@click.command()
@call_options
@task_options
@click.argument("conversation_id", metavar="[ID]", default="")
def resume(conversation_id: str, **options: Any) -> int:
    """Take up a conversation; by default this workspace's newest.

    It goes on with what is unfinished. At a terminal a chat follows; with none, it then exits.
    """
    return _run_chat(options, conversation_id)


def _run_chat(options: dict[str, Any], resumed: str | None) -> int:
    from fumehood.runtime.api.records import Records

    from ..display import task_reporter
    from .loop import ChatLoop

    write, reporter = result_writer(options["result"]), task_reporter(str(workspace()))
    keep = click.get_current_context().with_resource
    owned = keep(ExitStack())

    def replacing(chat: "Chat") -> "Chat":
        """The settings are stored, except for a login in the server's address."""
        url = chat.profile.models[0].base_url or ""
        given = {"skill": None, "tools": (), "base_url": url if "@" in url else None}
        given |= {name: options[name] for name in ("policy", "wait", "backend", "image")}
        following = _resume_chat(chat.create_next(), dict.fromkeys(options) | given, reporter)
        following.known_models = chat.known_models
        with owned.pop_all():
            return owned.enter_context(following)

    try:
        if resumed is None:
            conversation = owned.enter_context(open_conversation(options, reporter))
            session = owned.enter_context(
                conversation.chat(**task_settings(options), observer=reporter)
            )
        else:
            session = owned.enter_context(_resume_chat(resumed, options, reporter))
    except FumehoodError as error:
        say(error.result.summary())
        return finish(write, error.result.to_json(), error.result.exit_code)
    records, report = keep(Records(session.workspace)), partial(finish, write, code=0)
    loop = ChatLoop(session, records, reporter, report, replacing)
    if os.isatty(0) and prompt():
        _print_banner(session)
        code = loop.at_terminal(continuing=session.unfinished)
        if loop.chat.turns():
            say(f"fumehood: to come back: fumehood resume {loop.chat.id}")
        return code
    if resumed is not None and not session.unfinished:
        return finish(write, _finished_result(session), 0)
    code = loop.from_pipe(continuing=resumed is not None)
    if loop.chat.unfinished:
        print_resume_hint(loop.chat.id)
    return code


def _resume_chat(conversation_id: str, options: dict[str, Any], reporter: "Reporter") -> "Chat":
    from fumehood.runtime.conversations.conversation import resume

    if options["skill"]:
        raise FumehoodError("a conversation keeps the skill that it began with", fix="drop --skill")
    return resume(
        conversation_id or None,
        workspace(),
        **{name: options[name] for name in ("policy", "wait", "backend", "image")},
        **task_settings(options),
        **prompts(reporter),
        on_pull=pull_progress(),
        observer=reporter,
    )


def _print_banner(session: "Chat") -> None:
    place = shortened(session.workspace, 200)
    say(f"fumehood: conversation {session.id} in {place}. /help lists the commands.")
    turns = session.turns()
    if (earlier := len(turns) - _SHOWN_TURNS) > 0:
        say(f"({count(earlier, 'earlier message')}: fumehood conversations show {session.id})")
    for turn in turns[-_SHOWN_TURNS:]:
        print_turn(turn, _SHOWN_LINES)
    if session.influences:
        say(f"fumehood: it is influenced by {listed(session.influences)}; see /influence.")


def _finished_result(session: "Chat") -> object:
    """The result of resuming a finished conversation: its last answer. Nothing is run."""
    from fumehood.runtime.agent import TaskResult

    ending = Result(
        outcome=Outcome.APPLIED, status=0, message=f"{session.id} has nothing unfinished."
    )
    say(ending.summary())
    answer = "".join(turn.answer for turn in session.turns()[-1:])
    return TaskResult(answer, (), ending, conversation=session.id).to_json()
