"""The programs that can be wrapped."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .program import Program


def _claude() -> "Program":
    from .claude.program import Claude

    return Claude()


PROGRAMS: Mapping[str, Callable[[], "Program"]] = {"claude": _claude}
