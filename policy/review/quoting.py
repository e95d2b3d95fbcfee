"""Escaping a target as a pattern, so that text from a skill cannot widen it."""

import re

from ..errors import PolicyError
from ..patterns.pattern_set import check_pattern
from ..verdict import PATH_ACTIONS, Action

_MAX_LENGTH = 4096
_PLAIN = r"([A-Z]+ )?[\w.:/@%+=~-]+|\[[\w:.]+\]:\d+|(PUSH|DELETE) [\w.:/@%+=~-]+#[\w.:/@%+=,-]+"


def exact_pattern(action: Action, target: str, *, private: bool = False) -> str | None:
    """A pattern for this target. None if any would match others too.

    `private` is for a host's name that may lead to a private address.
    """
    if action not in PATH_ACTIONS:
        if not re.fullmatch(_PLAIN, target):
            return None
        method, space, place = target.rpartition(" ")
        is_public = action is Action.NET and not private and _is_a_name(place)
        pattern = f"{method}{space}public:{place}" if is_public else target
    elif target.endswith("]"):  # No range can hold it.
        return None
    else:  # A `?` in the last part keeps a pattern from covering what is below.
        last = target[-1]
        pattern = _escaped(target[:-1]) + (f"[?{last}]" if last in "!-" else f"[{last}?]")
    if not 0 < len(pattern) <= _MAX_LENGTH or re.search(r"[*\ud800-\udfff]", pattern):
        return None
    try:
        check_pattern(action, "allow", pattern)
    except PolicyError:
        return None
    return pattern


def _is_a_name(place: str) -> bool:
    """An address, and `localhost`, lead nowhere else."""
    host = place.partition("/")[0].partition(":")[0]
    return not re.fullmatch(r"\[.*|[\d.]*|(.*\.)?localhost", host)


def _escaped(path: str) -> str:
    return ("./" if re.match(r"[^\w.]", path) else "") + re.sub(r"[?\[]|\s\Z", r"[\g<0>]", path)


def quoted(text: str) -> str:
    """As a YAML string on one line, with nothing in it that a terminal would obey."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    printable = (c if c.isprintable() else c.encode("unicode_escape").decode() for c in escaped)
    return f'"{"".join(printable)}"'
