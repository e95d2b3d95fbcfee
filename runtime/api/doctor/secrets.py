"""Whether each stored secret is redacted even where it is not used."""

from collections.abc import Iterator

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.state.state import State

from ..secrets import NOT_RUN, NOT_YET, TOO_SHORT, uncovered
from .fixture import Check

_FIXES = {
    NOT_YET: "fumehood secret cover",
    NOT_RUN: "fumehood secret check NAME",
    TOO_SHORT: "change it to a longer one",
}


def check_secrets(state: State) -> Iterator[Check]:
    """It opens no store."""
    try:
        with explained():
            stored, left = state.secrets(), uncovered(state)
    except FumehoodError as error:
        yield Check("secrets", "failed", str(error), error.fix)
        return
    for why, fix in _FIXES.items():
        if names := ", ".join(name for name in left if left[name] == why):
            yield Check("secrets", "warning", f"not redacted unless used: {names} ({why})", fix)
    if stored and not left:
        yield Check("secrets", "ok", f"{len(stored)} stored, and redacted wherever they appear")
