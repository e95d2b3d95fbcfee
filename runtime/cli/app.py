"""The `fumehood` command."""

import io
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import click

from fumehood.progress import display
from fumehood.runtime.errors import FumehoodError, explained

from .common import say, workspace_option
from .progress import StatusLine

# Each module, with the names of its commands. Only the one that is run gets imported.
_COMMANDS = {
    "agents": "agents",
    "approvals": "approvals grants",
    "audit": "audit",
    "bundles": "bundle",
    "calls": "exec run",
    "chat": "chat resume",
    "checkpoints": "log diff undo redo recover gc",
    "conversations": "conversations",
    "doctor": "doctor",
    "jobs": "jobs",
    "mcp": "mcp",
    "memory": "memory",
    "plugins": "plugin",
    "policy": "policy",
    "profiles": "profile",
    "schedules": "schedule",
    "secrets": "secret",
    "skills": "skill",
    "trust": "trust",
    "worker": "worker",
    "workflows": "workflow",
}


class _Commands(click.Group):
    def list_commands(self, _: click.Context) -> list[str]:
        return sorted(" ".join(_COMMANDS.values()).split())

    def get_command(self, _: click.Context, name: str) -> click.Command | None:
        for module, names in _COMMANDS.items():
            if name in names.split():
                found = vars(import_module(f"{__package__}.{module}")).values()
                return next(c for c in found if isinstance(c, click.Command) and c.name == name)
        return None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fumehood")
@workspace_option
def fumehood() -> None:
    """Run agent skills that you do not trust: in a sandbox, with a diff to approve, and undo."""
    if os.isatty(2) and os.environ.get("TERM") != "dumb":
        display.set(StatusLine())


def main() -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # Not under nohup.
            signal.signal(number, signal.default_int_handler)
    for fd in (0, 1, 2):  # Or a file of ours would take the place of a closed stream.
        if not os.path.exists(f"/proc/self/fd/{fd}"):
            os.open(os.devnull, os.O_RDWR)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")  # For a locale that has not every character.
    try:
        with explained():
            code = fumehood.main(prog_name="fumehood", standalone_mode=False)
    except FumehoodError as error:
        say(error.result.summary())
        code = error.result.exit_code
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        code = 130
    sys.exit(code or 0)
