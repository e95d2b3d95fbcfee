"""The `fumehood` command."""

import os
import signal
import sys
from typing import NoReturn

import click

from ..errors import FumehoodError, explained
from . import approvals, calls, checkpoints, inspection, policy, secrets
from .common import say, workspace_option


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fumehood")
@workspace_option
def fumehood() -> None:
    """Run agent skills that you do not trust: in a sandbox, with a diff to approve, and undo."""


for _command in (
    *(calls.exec_, calls.run, approvals.approvals, approvals.grants),
    *(checkpoints.log, checkpoints.diff, checkpoints.undo, checkpoints.redo, checkpoints.gc),
    *(policy.policy, secrets.secret, inspection.skill, inspection.audit, inspection.doctor),
):
    fumehood.add_command(_command)


def main() -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # Not under nohup.
            signal.signal(number, signal.default_int_handler)
    for fd in (0, 1, 2):  # Or a file of ours would take the place of a closed stream.
        if not os.path.exists(f"/proc/self/fd/{fd}"):
            os.open(os.devnull, os.O_RDWR)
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
