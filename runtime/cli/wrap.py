"""`fumehood claude` and `fumehood codex`."""

from typing import Any

import click

from fumehood.approvals import shortened
from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.wrap.program import Program
from fumehood.runtime.wrap.run import WrappedRun

from .options import combine, policy_option, wait_option, workspace, workspace_option
from .output import say
from .program_screen import ProgramScreen
from .progress import pull_progress
from .terminal import password_prompt, prompt

_SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}
_options = combine(
    workspace_option,
    policy_option,
    click.option("--base-url", metavar="URL", help="The model's server, if not the provider's."),
    wait_option("With no terminal, wait so long for an answer."),
    click.argument("arguments", metavar="[-- ARG...]", nargs=-1, type=click.UNPROCESSED),
)


def _wrap(program: Program, options: dict[str, Any]) -> int:
    screen, later = ProgramScreen(), dict[str, None]()

    def note(sentence: str) -> None:
        line = f"fumehood: {shortened(sentence, 400)}"
        later.update({line: None}) if screen.has_begun else say(line)

    with Conversation(
        workspace(),
        policy=options["policy"],
        ask=screen.over(prompt(), None),
        ask_password=screen.over(password_prompt(), ""),
        wait=options["wait"],
        on_pull=pull_progress(),
    ) as conversation:
        run = WrappedRun(conversation, program, note, screen.begin)
        try:
            with screen.streams() as streams:
                return run.run(options["arguments"], streams, options["base_url"])
        finally:
            say("\n".join([*later, run.summary]).strip())


@click.command(context_settings=_SETTINGS)
@_options
def claude(**options: Any) -> int:
    """Run Claude Code, with each command and edit passed through the gate."""
    from fumehood.runtime.wrap.claude.program import Claude

    return _wrap(Claude(), options)


@click.command(context_settings=_SETTINGS)
@_options
def codex(**options: Any) -> int:
    """Run Codex, with each command and edit passed through the gate."""
    from fumehood.runtime.wrap.codex.program import Codex

    return _wrap(Codex(), options)
