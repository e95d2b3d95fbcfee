"""A hook's matcher is a stranger's regular expression, which could keep this process busy for good.

So it is never compiled. The part of the language that matchers use is turned into globs.
"""

import re
from functools import lru_cache
from itertools import product

_MAX_GLOBS = 256
_TOKEN = re.compile(r"\.[*+]?|\\[.-]|\[[\w-]+\]|[\w:-]")
_ATOM = rf"(?:{_TOKEN.pattern})"
_PIECE = re.compile(rf"\((?:\?:)?((?:{_ATOM}|\|)*)\)|({_ATOM})")
_GLOBS = {".": "?", ".*": "*", ".+": "?*", "\\.": ".", "\\-": "-"}


@lru_cache(maxsize=1024)
def globs_of(matcher: str) -> tuple[str, ...] | None:
    """Names with `|`, or a pattern with `.*`, `[Ww]`, `(a|b)`, `^` and `$`. None for any other."""
    if (matcher := matcher.strip()) in ("", "*"):
        return ("*",)
    if re.fullmatch(r"[\w\s|,-]+", matcher):
        return tuple(re.split(r"[\s|,]+", matcher))
    globs: list[str] = []
    for branch in re.split(r"\|(?![^(]*\))", matcher):
        body = branch.removeprefix("^").removesuffix("$")
        if _PIECE.sub("", body):
            return None
        choices = [list(map(_glob, (a or group).split("|"))) for group, a in _PIECE.findall(body)]
        for pieces in product(*choices):
            start, end = "*" * (not branch.startswith("^")), "*" * (not branch.endswith("$"))
            globs.append(start + "".join(pieces) + end)
            if len(globs) > _MAX_GLOBS:
                return None
    return tuple(globs)


def _glob(text: str) -> str:
    return _TOKEN.sub(lambda token: _GLOBS.get(token[0], token[0]), text)
