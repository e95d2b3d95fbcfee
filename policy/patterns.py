"""Patterns of every action behind one interface, and sets of them with an index."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from .commands import Command, CommandPattern
from .errors import PolicyError
from .hosts import HostPattern, HostTarget
from .paths import PathGlob, PathTarget, check_glob
from .rule import Pattern
from .verdict import PATH_ACTIONS, Action
from .wildcards import name_matches

Target = PathTarget | HostTarget | Command | str


class Matcher(Protocol):
    def matches(self, target: Any, /) -> bool: ...


class _Name:
    def __init__(self, text: str) -> None:
        self._text = text.lower()

    def matches(self, target: str) -> bool:
        return name_matches(self._text, target)


def check_pattern(action: Action, effect: str, text: str) -> None:
    if re.match("[\u2018\u2019\u201c\u201d]", text):
        raise PolicyError(f"{text} has curly quotes, which YAML takes for text; use straight ones")
    if re.fullmatch(r"\"[^\"]*\"|'[^']*'", text):
        raise PolicyError(f"the quotes of {text} count as text; is a no-break space before it?")
    if action in PATH_ACTIONS:
        check_glob(text)
        if action is not Action.READ and effect != "deny" and text.startswith(("/", "~/")):
            raise PolicyError(f"{text!r}: only the workspace can be changed; write a relative path")
    elif action is Action.MEMORY and not re.fullmatch(r"\*|(read|write|\*):.+", text, re.I):
        raise PolicyError(f"{text!r} is not of the form read:SCOPE or write:SCOPE")
    else:
        _compile(action, effect, text, "/")


def _compile(action: Action, effect: str, text: str, home: str) -> tuple[str, Matcher]:
    """A matcher, and the key that every target it matches has among its `_keys`."""
    restricts = effect in ("deny", "ask")
    if action in PATH_ACTIONS:
        glob = PathGlob(text, home, restricts=restricts)
        return glob.prefix, glob
    if action is Action.NET:
        host = HostPattern(text, denies=effect == "deny")
        return host.host.rpartition("*")[2].partition(".")[
            2
        ] if "*" in host.host else host.host, host
    if action is Action.RUN:
        command = CommandPattern(text, restricts=restricts)
        return "" if re.search(r"[* ]", command.program) else command.program, command
    return "" if "*" in text else text.lower(), _Name(text)


def _keys(target: Target) -> Iterator[str]:
    yield ""
    if isinstance(target, PathTarget):
        for path in filter(None, (target.relative, target.absolute)):
            yield from (path[: slash.start()] for slash in re.finditer("(?<!^)/|\\Z", path))
    elif isinstance(target, HostTarget):
        yield from ("localhost", "127.0.0.1") * target.private
        yield from (target.host[dot.end() :] for dot in re.finditer(r"^|\.", target.host))
    elif isinstance(target, Command):
        yield from (target.words[0].partition(" ")[0], target.program.partition(" ")[0])
    else:
        yield target


class PatternSet:
    """Finds the patterns that match a target without trying the others."""

    def __init__(self, action: Action, effect: str, patterns: Iterable[Pattern], home: str) -> None:
        self._index: dict[str, list[tuple[Matcher, Pattern]]] = defaultdict(list)
        for pattern in patterns:
            key, matcher = _compile(action, effect, pattern.text, home)
            self._index[key].append((matcher, pattern))

    def __bool__(self) -> bool:
        return bool(self._index)

    @property
    def globs(self) -> list[PathGlob]:
        return [m for row in self._index.values() for m, _ in row if isinstance(m, PathGlob)]

    @property
    def hosts(self) -> list[HostPattern]:
        return [m for row in self._index.values() for m, _ in row if isinstance(m, HostPattern)]

    def _near(self, target: Target) -> Iterator[tuple[Matcher, Pattern]]:
        if self._index:
            for key in _keys(target):
                yield from self._index.get(key, ())

    def find(self, target: Target) -> Pattern | None:
        return next((p for matcher, p in self._near(target) if matcher.matches(target)), None)

    def names(self, target: PathTarget) -> bool:
        return any(isinstance(m, PathGlob) and m.names(target) for m, _ in self._near(target))
