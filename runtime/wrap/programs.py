"""The programs that can be wrapped."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .program import Program


def _claude() -> "Program":
    from .claude.program import Claude

    return Claude()


def _codex() -> "Program":
    from .codex.program import Codex

    return Codex()


PROGRAMS: Mapping[str, Callable[[], "Program"]] = {"claude": _claude, "codex": _codex}
