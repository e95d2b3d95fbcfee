"""Writing a target down as a pattern, so that no text of a skill's can widen it."""

import re

from ..errors import PolicyError
from ..patterns import check_pattern
from ..verdict import PATH_ACTIONS, Action

_MAX_LENGTH = 4096


def exact_pattern(action: Action, target: str, *, is_folder: bool = False) -> str | None:
    """A pattern for this target. None if any would match others too."""
    if action not in PATH_ACTIONS:
        pattern = (
            target if re.fullmatch(r"([A-Z]+ )?[\w.:/@%+=~-]+|\[[\w:.]+\]:\d+", target) else ""
        )
    elif not is_folder:
        pattern = _escaped(target)
    else:  # A `?` in the last part keeps a pattern from covering what is below.
        pattern = f"{_escaped(target[:-1])}[{target[-1]}?]" if target[-1] not in "!-]" else ""
    if not 0 < len(pattern) <= _MAX_LENGTH or re.search(r"[*\ud800-\udfff]", pattern):
        return None
    try:
        check_pattern(action, "allow", pattern)
    except PolicyError:
        return None
    return pattern


def _escaped(path: str) -> str:
    return "./" * bool(re.match(r"[^\w.]", path)) + re.sub(r"[?\[]|\s\Z", r"[\g<0>]", path)


def quoted(text: str) -> str:
    """As a YAML string on one line, with nothing in it that a terminal would obey."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    spelt = (c if c.isprintable() else c.encode("unicode_escape").decode() for c in escaped)
    return f'"{"".join(spelt)}"'
