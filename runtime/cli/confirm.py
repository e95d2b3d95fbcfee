"""Asking the user to confirm a command. With no terminal, the answer is no."""

import os
import termios

import click

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome


def _has_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def confirm(question: str) -> bool:
    if not _has_terminal():
        return False
    termios.tcflush(0, termios.TCIFLUSH)  # Keys typed before the question do not answer it.
    return click.confirm(question, default=False, err=True)


def require_confirmation(question: str, yes: bool) -> None:
    if not yes and not confirm(question):
        fix = "" if _has_terminal() else "there is no terminal to ask at; to go ahead, add --yes"
        raise FumehoodError("nothing was changed.", Outcome.REFUSED, fix)
