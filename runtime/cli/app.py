"""The `fumehood` command."""

import io
import os
import signal
import sys
from types import ModuleType
from typing import NoReturn

import click

from fumehood.progress import display
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.sandbox.process.suspension import Suspension

from .options import workspace_option
from .output import say
from .progress import StatusLine

_COMMANDS = (
    "agents approvals audit bundle chat claude codex completion conversations diff doctor exec gc "
    "grants influence jobs log mcp memory plugin policy profile recover redo resume run schedule "
    "secret skill trust undo worker workflow"
)


def _module_of(command: str) -> ModuleType | None:
    """Import only the module that defines this command, to keep startup fast."""
    module: ModuleType | None = None
    match command:
        case "agents":
            from .chat import agents as module
        case "approvals" | "grants":
            from .changes import approvals as module
        case "audit":
            from .admin import audit as module
        case "bundle":
            from .skills import bundles as module
        case "exec" | "run":
            from . import calls as module
        case "chat" | "resume":
            from .chat import command as module
        case "log" | "diff" | "undo" | "redo" | "recover" | "gc":
            from .changes import checkpoints as module
        case "claude" | "codex":
            from . import wrap as module
        case "completion":
            from .completion import command as module
        case "conversations":
            from .chat import conversations as module
        case "doctor":
            from .admin import doctor as module
        case "influence":
            from .changes import influence as module
        case "jobs":
            from .workflows import jobs as module
        case "mcp":
            from .skills import mcp as module
        case "memory":
            from .chat import memory as module
        case "plugin":
            from .skills import plugins as module
        case "policy":
            from .admin import policy as module
        case "profile":
            from .chat import profiles as module
        case "schedule":
            from .workflows import schedules as module
        case "secret":
            from .admin import secrets as module
        case "skill":
            from .skills import command as module
        case "trust":
            from .admin import trust as module
        case "worker":
            from .workflows import worker as module
        case "workflow":
            from .workflows import command as module
    return module


class _LazyGroup(click.Group):
    def list_commands(self, _: click.Context) -> list[str]:
        return _COMMANDS.split()

    def get_command(self, _: click.Context, name: str) -> click.Command | None:
        found = vars(module).values() if (module := _module_of(name)) else ()
        return next((c for c in found if isinstance(c, click.Command) and c.name == name), None)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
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
    if signal.getsignal(signal.SIGTSTP) is signal.SIG_DFL:
        signal.signal(signal.SIGTSTP, Suspension())
    for fd in (0, 1, 2):  # Reopen a closed stream, or the next file opened would get its number.
        if not os.path.exists(f"/proc/self/fd/{fd}"):
            os.open(os.devnull, os.O_RDWR)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")  # The locale may not encode every character.
    if os.environ.get("_FUMEHOOD_COMPLETE"):
        from .completion.command import complete

        complete(fumehood)
        sys.exit(0)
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
