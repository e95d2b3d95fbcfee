"""`fumehood exec` and `run`, with the options and setup that other commands reuse."""

import contextlib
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

from .options import (
    combine,
    model_options,
    policy_option,
    skill_option,
    timeout_option,
    wait_option,
    workspace,
    workspace_option,
)
from .output import say
from .progress import pull_progress
from .terminal import password_prompt, prompt, relayed_streams, write_all

if TYPE_CHECKING:
    from .reporter import Reporter

backend_options = combine(
    click.option("--backend", type=click.Choice(BACKENDS, case_sensitive=False)),
    click.option("--image", metavar="NAME", help="Run in Docker, on this image."),
)
conversation_options = combine(workspace_option, skill_option(), policy_option, backend_options)
call_options = combine(
    conversation_options,
    timeout_option,
    wait_option("With no terminal, wait so long for an answer."),
    click.option("--result", metavar="FILE", help="Write the outcome there, as JSON."),
)
_COUNT, _SECONDS = click.IntRange(min=1), click.FloatRange(min=0, min_open=True)
_EACH = "for one task, with its subagents."
task_options = combine(
    click.option("--profile", metavar="NAME", help="Settings from your profiles.yaml."),
    model_options(),
    click.option("--effort", metavar="LEVEL", help="How much the model reasons, such as high."),
    click.option("--max-turns", type=_COUNT, metavar="N", help=f"Replies {_EACH} 100 if unset."),
    click.option("--max-tokens", type=_COUNT, metavar="N", help=f"Tokens {_EACH}"),
    click.option("--max-seconds", type=_SECONDS, metavar="S", help=f"Time {_EACH}"),
    click.option("--tools", metavar="A,B", multiple=True, help="Offer only these tools."),
    click.option("--learn/--no-learn", default=None, help="Propose what to keep of a task."),
)


def task_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments for `Conversation.run` and `chat`. None means the profile's value."""
    names = "profile model base_url effort timeout max_turns max_tokens max_seconds learn"
    tools = tuple(",".join(options["tools"]).replace(",", " ").split())
    return {n: options[n] for n in names.split()} | {"tools": tools if options["tools"] else None}


def print_resume_hint(conversation_id: str) -> None:
    say(f"fumehood: to go on from here: fumehood resume {conversation_id}")


def prompts(reporter: "Reporter | None") -> dict[str, Any]:
    ask, password = prompt(), password_prompt()
    if reporter:
        ask, password = reporter.wrap_prompt(ask), reporter.wrap_password_prompt(password)
    return {"ask": ask, "ask_password": password}


def open_conversation(options: dict[str, Any], reporter: "Reporter | None" = None) -> Conversation:
    conversation = Conversation(
        workspace(),
        skill=options["skill"],
        policy=options["policy"],
        **prompts(reporter),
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
    """Resolve `--result` before the call, so that no symlink the call creates is followed."""
    if name is None:
        return lambda _: None
    path, root = Path(os.path.abspath(name)), os.path.realpath(workspace())
    link_parents = [os.path.realpath(above.parent) for above in path.parents if above.is_symlink()]
    if any(Path(parent).is_relative_to(root) for parent in link_parents):
        raise FumehoodError(f"the result is not written through a link in the workspace: {name}")
    if not path.parent.resolve().is_relative_to(root) and not name.startswith(("/dev/", "/proc/")):
        path = path.resolve()
    stream = path.is_relative_to("/dev/fd") or name in ("/dev/stdout", "/dev/stderr")
    stream = stream or (not path.is_symlink() and (path.is_fifo() or path.is_char_device()))
    if path.is_dir() or not os.access(path if stream else path.parent, os.W_OK):
        raise FumehoodError(f"the result cannot be written to {name}")
    folder = os.open(path.parent, os.O_PATH)

    def write(value: object) -> None:
        target = path.name if stream else f".fumehood-{secrets.token_hex(4)}"
        with open(f"/proc/self/fd/{folder}/{target}", "a" if stream else "x") as file:
            print(json.dumps(value, indent=2), file=file)
        if not stream:
            os.rename(target, path.name, src_dir_fd=folder, dst_dir_fd=folder)

    return write


def finish(write: Callable[[object], None], value: object, code: int) -> int:
    try:
        with explained():
            write(value)
    except FumehoodError as error:  # Keep the call's own exit code.
        say(f"fumehood: the result was not written: {shortened(str(error), 400)}")
    return code


def _tell(note: str) -> None:
    """While the command runs, when the terminal may be raw."""
    end = "\r\n" if os.isatty(2) else "\n"
    with contextlib.suppress(OSError):
        write_all(2, f"fumehood: {shortened(note, 400)}{end}".encode())


@click.command("exec", context_settings={"allow_interspersed_args": False})
@call_options
@click.option("--live", is_flag=True, help="Show it your edits, and apply its writes as it runs.")
@click.option(
    "--publish",
    type=click.IntRange(1024, 65535),
    metavar="PORT",
    multiple=True,
    help="Open its port on this machine's loopback. Implies --live.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_(command: tuple[str, ...], live: bool, publish: tuple[int, ...], **options: Any) -> int:
    """Run one command in a sandbox, then apply what it changed, or ask."""
    write = result_writer(options["result"])
    try:
        with open_conversation(options) as conversation, relayed_streams() as streams:
            request = Request(command, streams, options["timeout"], is_last=True, on_note=_tell)
            result = conversation.submit(
                replace(request, live=live or bool(publish), publish=publish)
            )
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
    from .display import task_reporter

    write, reporter = result_writer(options["result"]), task_reporter(str(workspace()))
    try:
        with open_conversation(options, reporter) as conversation, reporter.working():
            done = conversation.run(task, **task_settings(options), observer=reporter)
    except FumehoodError as error:
        say(error.result.summary())
        return finish(write, error.result.to_json(), error.result.exit_code)
    reporter.say(replace(done.ending, denials=()).summary())  # Denials were already shown.
    if done.ending.exit_code and done.usage.turns:
        print_resume_hint(done.conversation)
    return finish(write, done.to_json(), done.ending.exit_code)
