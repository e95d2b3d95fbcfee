"""Refusing a `deny` or `ask` pattern that is well formed, but cannot match what its author meant.

A mistaken `allow` shows at once, as something is refused. A mistaken restriction never shows.
"""

import re
import unicodedata

from ..builtin import TOOLS
from ..errors import PolicyError
from ..verdict import PATH_ACTIONS, Action

_LIST = 'is taken as one pattern; give each its own quotes, as in ["a", "b"]'
_OTHER_TOOLS = frozenset({"approve", "propose_skill"})
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "FETCH", "PUSH")
_SEVERAL_NAMES = (r"[,;|\s]", _LIST)
_FOR_PATHS = (
    (r"\*\*[,;|\s]|[,;|]\s*\*|\*.*\s\*|/[,;|]", _LIST),
    (r"/\s|\s/", "has a space beside a /; remove it, or write it as [ ]"),
    (r"^\^|\.[*+].*\$$|^\(.*\|", "is a regular expression; write a glob, such as **/*.csv"),
    (
        r"/\$\{?[A-Z_]{3,}|%[A-Z_]{3,}%",
        "has a variable, which is not expanded; write it out, or start with ~/",
    ),
    (r"^[A-Za-z]:/|^file:/", "is no path of this machine; start with /, ~/ or a folder's name"),
)
_MISTAKES = {
    **dict.fromkeys(PATH_ACTIONS, _FOR_PATHS),
    Action.RUN: (
        (r"^\w+\(.*\)$", "is another program's syntax; write the command alone, as in git push"),
        (r"^[^'\"]*\w[,;]\s|^[\w -]+\|[\w -]+$", _LIST),
        (r"\s[\u2010-\u2015\u2212]", "has a typographic dash; an option starts with - or --"),
        (r"^\^|\\[sb]|\s\.\*|^[^'\"]*\{\S*,\S*\}", "has syntax that is not read; * is any text"),
        (r"^\$\s", "starts with a shell's prompt; write the command alone"),
    ),
    Action.NET: (
        (r"\?\w+=", "has a query, which is never looked at; end the pattern before the ?"),
        (r"(?i)^(https?|tcp|ssh|any|all)\s", "starts with no HTTP method; write the host alone"),
        (r"(?i)^(clone|pull|git|force\S*)\s", "starts with no method; git's are FETCH and PUSH"),
        (r"(?i)^(?!(fetch|push|delete)\s).*#", "has a #, which only PUSH and DELETE take"),
    ),
    Action.SECRET: ((r"^\$", "starts with $; write the secret's name alone"), (r"[,;|]", _LIST)),
    Action.TOOL: (_SEVERAL_NAMES,),
    Action.SPAWN: ((r"[,;|]", _LIST),),
    Action.MEMORY: ((r":\s", "has a space after a colon; remove it"), (r"[,;|]", _LIST)),
}


def check_restriction(action: Action, text: str) -> None:
    if "\n" in text and action is not Action.RUN:
        raise PolicyError(f"{text!r} {_LIST}")
    if "\0" in text:
        raise PolicyError(f"{text!r} has a NUL character, which no name has")
    for letter in () if text.isascii() else text:
        if unicodedata.category(letter) == "Cf" or letter == "\u00a0":
            name = unicodedata.name(letter).lower()
            raise PolicyError(f"{text!r} has an invisible {name}; remove it, or write ? for it")
    for expression, cause in _MISTAKES.get(action, ()):
        if re.search(expression, text):
            raise PolicyError(f"{text!r} {cause}")
    if action is Action.TOOL:
        _check_tool(text.lower())
    if action is Action.NET and " " in text:
        method = text.split()[0].upper()
        for known in () if method in _METHODS else _METHODS:
            if set(method) == set(known):
                raise PolicyError(f"{text!r} has an unknown method; did you mean {known}?")


def _check_tool(name: str) -> None:
    if name.startswith(("mcp__", "mcp:")) or not (
        re.search(r"[*/]", name) or name in TOOLS | _OTHER_TOOLS
    ):
        raise PolicyError(
            f"{name!r} is no tool; write an MCP server's as SERVER/TOOL or SERVER/*, "
            f"or one of {', '.join(sorted(TOOLS | _OTHER_TOOLS))}"
        )
