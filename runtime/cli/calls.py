"""`exec` and `run`."""

import json
import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from fumehood.approvals import shortened

from ..backends import BACKENDS
from ..conversation import Conversation
from ..errors import FumehoodError, explained
from ..gate import Request
from .common import F, policy_option, say, workspace, workspace_option
from .pulling import pull_progress
from .terminal import own_streams, password_prompt, prompt

_SECONDS = click.FloatRange(min=0)


def backend_options(command: F) -> F:
    image = click.option("--image", metavar="NAME", help="Run in Docker, on this image.")
    backend = click.option("--backend", type=click.Choice(BACKENDS, case_sensitive=False))
    return backend(image(command))


def _call_options(command: F) -> F:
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


def _conversation(options: dict[str, Any]) -> Conversation:
    conversation = Conversation(
        workspace(),
        skill=options["skill"],
        policy=options["policy"],
        ask=prompt(),
        ask_password=password_prompt(),
        wait=options["wait"],
        backend=options["backend"],
        image=options["image"],
        on_pull=pull_progress(),
    )
    if skill := conversation.skill:
        for warning in (*skill.warnings, *skill.lacks):
            say(f"fumehood: warning: skill {shortened(f'{skill.name}: {warning}', 400)}")
    return conversation


def _result_writer(name: str | None) -> Callable[[object], None]:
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


def _finish(write: Callable[[object], None], value: object, code: int) -> int:
    try:
        with explained():
            write(value)
    except FumehoodError as error:  # The call's own outcome stands.
        say(f"fumehood: the result was not written: {shortened(str(error), 400)}")
    return code


@click.command("exec", context_settings={"allow_interspersed_args": False})
@_call_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_(command: tuple[str, ...], **options: Any) -> int:
    """Run one command in a sandbox, then apply what it changed, or ask."""
    write = _result_writer(options["result"])
    try:
        with _conversation(options) as conversation, own_streams() as streams:
            result = conversation._call(Request(command, streams, options["timeout"]))
    except FumehoodError as error:
        result = error.result
    say(result.summary())
    return _finish(write, result.to_json(), result.exit_code)


@click.command()
@_call_options
@click.option("--model", metavar="PROVIDER:NAME", help="openai:NAME or anthropic:NAME.")
@click.option("--base-url", metavar="URL", help="Another server that speaks that protocol.")
@click.option("--max-turns", type=click.IntRange(min=1), default=100, show_default=True)
@click.argument("task")
def run(task: str, model: str | None, base_url: str | None, max_turns: int, **options: Any) -> int:
    """Let a model do a task. Each of its tool calls is treated like an `exec`."""
    from .narrator import Narrator

    write, narrator = _result_writer(options["result"]), Narrator()
    try:
        with _conversation(options) as conversation:
            done = conversation.run(
                task,
                model=model,
                base_url=base_url,
                timeout=options["timeout"],
                max_turns=max_turns,
                observer=narrator,
            )
    except FumehoodError as error:
        say(error.result.summary())
        return _finish(write, error.result.to_json(), error.result.exit_code)
    narrator.end_line()
    say(replace(done.ending, denials=()).summary())  # Each was told when it happened.
    return _finish(write, done.to_json(), done.ending.exit_code)
