"""Saving what the user has typed during a task, before a prompt reads from the terminal."""

import contextlib
import os
import select
import sys
import termios
from collections.abc import Callable

_POLL_SECONDS = 0.1


def typed_ahead(check: Callable[[], object]) -> str:
    """Wait for a partial line to end, or its next `y` or `a` would answer. `check` may raise."""
    typed = b""
    with contextlib.suppress(OSError, termios.error):  # The terminal may have been hung up.
        typed = _unread()
        if typed and not typed.endswith(b"\n"):
            print("\nfumehood: a question waits: press Enter", file=sys.stderr, flush=True)
            while not select.select([0], [], [], _POLL_SECONDS)[0]:
                check()
            typed += os.read(0, 4096)
    lines = typed.decode(errors="replace").splitlines()
    return "\n".join(line for line in lines if line.isprintable()).strip()


def _unread() -> bytes:
    """Read pending input, leaving canonical mode so that a partial line is included."""
    saved, changed = termios.tcgetattr(0), termios.tcgetattr(0)
    changed[3] &= ~termios.ICANON
    changed[6][termios.VMIN] = changed[6][termios.VTIME] = 0
    termios.tcsetattr(0, termios.TCSANOW, changed)
    try:
        return os.read(0, 4096)
    finally:
        termios.tcsetattr(0, termios.TCSANOW, saved)
