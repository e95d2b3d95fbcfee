"""`exec` and `run`."""

import json
import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fumehood.approvals import shortened
from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Request
from fumehood.runtime.gate.confining.backends import BACKENDS

from .options import F, policy_option, workspace, workspace_option
from .output import say
from .progress import pull_progress
from .terminal import own_streams, password_prompt, prompt

if TYPE_CHECKING:
    from .reporter import Narrator

_SECONDS = click.FloatRange(min=0)


def backend_options(command: F) -> F:
    image = click.option("--image", metavar="NAME", help="Run in Docker, on this image.")
    backend = click.option("--backend", type=click.Choice(BACKENDS, case_sensitive=False))
    return backend(image(command))


def call_options(command: F) -> F:
    for option in (
        click.option("--result", metavar="FILE", help="Write the outcome there, as JSON."),
        click.option(
            "--wait",
            type=_SECONDS,
            default=0,
            metavar="S",
            help="With no terminal, wait so long for an answer.",
        ),
        click.option("--timeout", type=_SECONDS, metavar="S", help="Stop a call after so long."),
        backend_options,
        policy_option,
        click.option("--skill", metavar="NAME|PATH", help="The skill on whose behalf to act."),
        workspace_option,
    ):
        command = option(command)
    return command


def task_options(command: F) -> F:
    whole, above_0 = click.IntRange(min=1), click.FloatRange(min=0, min_open=True)
    each = "for one task, with its subagents."
    for option in (
        click.option("--learn/--no-learn", default=None, help="Propose what to keep of a task."),
        click.option("--tools", metavar="A,B", multiple=True, help="Offer only these tools."),
        click.option("--max-seconds", type=above_0, metavar="S", help=f"Time {each}"),
        click.option("--max-tokens", type=whole, metavar="N", help=f"Tokens {each}"),
        click.option("--max-turns", type=whole, metavar="N", help=f"Replies {each} 100 if unset."),
        click.option("--base-url", metavar="URL", help="Another server that speaks that protocol."),
        click.option("--model", metavar="PROVIDER:NAME", help="openai:NAME or anthropic:NAME."),
        click.option("--profile", metavar="NAME", help="Settings from your profiles.yaml."),
    ):
        command = option(command)
    return command


def settings_in(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `Conversation.run` and `chat`. What is None is left to the profile."""
    names = "profile model base_url timeout max_turns max_tokens max_seconds learn"
    tools = tuple(",".join(options["tools"]).replace(",", " ").split())
    return {n: options[n] for n in names.split()} | {"tools": tools if options["tools"] else None}


def tell_how_to_resume(conversation_id: str) -> None:
    say(f"fumehood: to go on from here: fumehood resume {conversation_id}")


def prompts(narrator: "Narrator | None") -> dict[str, Any]:
    ask, password = prompt(), password_prompt()
    if narrator:
        ask, password = narrator.around(ask), narrator.around_password(password)
    return {"ask": ask, "ask_password": password}


def conversation_for(options: dict[str, Any], narrator: "Narrator | None" = None) -> Conversation:
    conversation = Conversation(
        workspace(),
        skill=options["skill"],
        policy=options["policy"],
        **prompts(narrator),
        wait=options["wait"],
        backend=options["backend"],
        image=options["image"],
        on_pull=pull_progress(),
    )
    if skill := conversation.skill:
        for warning in (*skill.warnings, *skill.lacks):
            say(f"fumehood: warning: skill {shortened(f'{skill.name}: {warning}', 400)}")
    return conversation


def result_writer(name: str | None) -> Callable[[object], None]:
    """The place is fixed before the call, and no link that a call could make is followed."""
    if name is None:
        return lambda _: None
    path, root = Path(os.path.abspath(name)), os.path.realpath(workspace())
    places = [os.path.realpath(above.parent) for above in path.parents if above.is_symlink()]
    if any(Path(place).is_relative_to(root) for place in places):
        raise FumehoodError(f"the result is not written through a link in the workspace: {name}")
    if not path.parent.resolve().is_relative_to(root) and not name.startswith(("/dev/", "/proc/")):
        path = path.resolve()
    stream = path.is_relative_to("/dev/fd") or name in ("/dev/stdout", "/dev/stderr")
    stream = stream or (not path.is_symlink() and (path.is_fifo() or path.is_char_device()))
    if path.is_dir() or not os.access(path if stream else path.parent, os.W_OK):
        raise FumehoodError(f"the result cannot be written to {name}")
    folder = os.open(path.parent, os.O_PATH)

    def write(value: object) -> None:
        draft = path.name if stream else f".fumehood-{secrets.token_hex(4)}"
        with open(f"/proc/self/fd/{folder}/{draft}", "a" if stream else "x") as file:
            print(json.dumps(value, indent=2), file=file)
        if not stream:
            os.rename(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder)

    return write


def finish(write: Callable[[object], None], value: object, code: int) -> int:
    try:
        with explained():
            write(value)
    except FumehoodError as error:  # The call's own outcome stands.
        say(f"fumehood: the result was not written: {shortened(str(error), 400)}")
    return code


@click.command("exec", context_settings={"allow_interspersed_args": False})
@call_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_(command: tuple[str, ...], **options: Any) -> int:
    """Run one command in a sandbox, then apply what it changed, or ask."""
    write = result_writer(options["result"])
    try:
        with conversation_for(options) as conversation, own_streams() as streams:
            result = conversation._call(Request(command, streams, options["timeout"], is_last=True))
    except FumehoodError as error:
        result = error.result
    say(result.summary())
    return finish(write, result.to_json(), result.exit_code)


@click.command()
@call_options
@task_options
@click.argument("task")
def run(task: str, **options: Any) -> int:
    """Let a model do a task. Each of its tool calls is treated like an `exec`."""
    from .reporter import Narrator

    write, narrator = result_writer(options["result"]), Narrator()
    try:
        with conversation_for(options, narrator) as conversation:
            done = conversation.run(task, **settings_in(options), observer=narrator)
    except FumehoodError as error:
        say(error.result.summary())
        return finish(write, error.result.to_json(), error.result.exit_code)
    narrator.say(replace(done.ending, denials=()).summary())  # Each was told when it happened.
    if done.ending.exit_code and done.usage.turns:
        tell_how_to_resume(done.conversation)
    return finish(write, done.to_json(), done.ending.exit_code)
