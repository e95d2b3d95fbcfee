"""Patterns of every action behind one interface, and sets of them with an index."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Protocol

from ..errors import PolicyError
from ..files.root_only import is_root_only
from ..rule import Context, Layer, Pattern
from ..verdict import PATH_ACTIONS, Action
from .commands import Command, CommandPattern
from .destinations import Destination, SecretPattern, SecretTarget
from .hosts import HostPattern, HostTarget
from .index import LiteralIndex
from .paths import PathGlob, PathTarget, below, check_glob
from .wildcards import name_matches

Target = PathTarget | HostTarget | SecretTarget | Command | str


class Matcher(Protocol):
    """A compiled pattern of any action."""

    literals: list[str]

    def matches(self, target: Any, /) -> bool: ...


class _Name:
    def __init__(self, text: str) -> None:
        self._text = text.lower()
        self.literals = f"<{self._text}>".split("*")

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
        matcher_for(action, effect, text, "/")


def matcher_for(action: Action, effect: str, text: str, home: str) -> Matcher:
    restricts = effect in ("deny", "ask")
    if action in PATH_ACTIONS:
        return PathGlob(text, home, restricts=restricts)
    if action is Action.NET:
        return HostPattern(text, denies=effect == "deny", asks=effect == "ask")
    if action is Action.MODEL:
        return Destination(text, restricts=restricts)
    if action is Action.SECRET:
        return SecretPattern(text, restricts=restricts)
    return CommandPattern(text, restricts=restricts) if action is Action.RUN else _Name(text)


def _from_above(text: str, base: str, home: str, *, restricts: bool) -> Iterator[PathGlob]:
    """A workspace is a real path, which a restriction may have named through a link."""
    yield (glob := PathGlob(text, home, restricts=restricts, base=base))
    if restricts and glob.prefix and not glob.is_absolute:
        named = os.path.join(base, glob.prefix)
        if (real := os.path.realpath(named)) != named and below(base, real):
            yield PathGlob(real + glob.glob.removeprefix(glob.prefix), home, restricts=True)


def _matchers(
    action: Action, effect: str, text: str, layer: Layer, folder: str, context: Context
) -> Iterator[Matcher]:
    restricts = effect in ("deny", "ask")
    if action in PATH_ACTIONS and folder:
        if below(context.workspace, folder):
            yield PathGlob(text, context.home, restricts=restricts, base=folder, confined=True)
        else:
            yield from _from_above(text, folder, context.home, restricts=restricts)
        return
    is_relative = action in PATH_ACTIONS and not text.startswith(("/", "~/"))
    for top in context.tops if is_relative and restricts and layer is not Layer.PROJECT else ():
        yield from _from_above(text, top, context.home, restricts=True)
    if layer is Layer.TEAM and effect == "deny" and action in PATH_ACTIONS:
        # It must hold whatever $HOME says, with the denied folder itself as the workspace, and
        # for the real path where the one that was written leads through a link.
        homes = {context.home_for(layer), context.home} if text[0] == "~" else {context.home}
        for home in sorted(homes):
            yield (glob := PathGlob(text, home, restricts=True, from_root=True))
            has_prefix = glob.is_absolute and glob.prefix
            if has_prefix and (real := os.path.realpath(glob.prefix)) != glob.prefix:
                yield PathGlob(real + glob.glob.removeprefix(glob.prefix), home, restricts=True)
        return
    yield (matcher := matcher_for(action, effect, text, context.home_for(layer)))
    if layer is Layer.TEAM and isinstance(matcher, PathGlob) and matcher.is_absolute:
        # The team's bounds are about real paths, so they follow the links that root alone made.
        real = os.path.realpath(matcher.prefix or "/")
        if real != (matcher.prefix or "/") and is_root_only(matcher.prefix):
            yield PathGlob(real + matcher.glob.removeprefix(matcher.prefix), "", restricts=False)


class PatternSet:
    """Finds the patterns that match a target without trying the others."""

    def __init__(
        self,
        action: Action,
        effect: str,
        patterns: Iterable[tuple[Pattern, Layer, str]],
        context: Context,
    ) -> None:
        """Each pattern comes with its file's layer and `folder`."""
        distinct: dict[tuple[str, Layer, str], Pattern] = {}
        for pattern, layer, folder in patterns:
            distinct.setdefault((pattern.text, layer, folder), pattern)
        self._rows = [
            (matcher, pattern)
            for written, pattern in distinct.items()
            for matcher in _matchers(action, effect, *written, context)
        ]
        self._index = LiteralIndex([(row[0].literals, row) for row in self._rows])

    def __bool__(self) -> bool:
        return bool(self._rows)

    @cached_property
    def globs(self) -> list[PathGlob]:
        return [matcher for matcher, _ in self._rows if isinstance(matcher, PathGlob)]

    @cached_property
    def hosts(self) -> list[tuple[HostPattern, Pattern]]:
        return [(m, pattern) for m, pattern in self._rows if isinstance(m, HostPattern)]

    def names_secret(self, name: str) -> bool:
        """Whether a pattern matches this secret toward some host."""
        secrets = (m for m, _ in self._rows if isinstance(m, SecretPattern))
        return any(name_matches(secret.name, name.lower()) for secret in secrets)

    def _candidates(self, target: Target) -> Iterator[tuple[Matcher, Pattern]]:
        text = f"<{target}>" if isinstance(target, str) else target.index_text
        return self._index.candidates(text)

    def find(self, target: Target) -> Pattern | None:
        for matcher, pattern in self._candidates(target) if self._rows else ():
            if matcher.matches(target):
                return pattern
        return None

    def matching(self, target: PathTarget) -> Iterator[PathGlob]:
        return (glob for glob in self._candidate_globs(target) if glob.matches(target))

    def names(self, target: PathTarget) -> bool:
        return any(glob.names(target) for glob in self._candidate_globs(target))

    def _candidate_globs(self, target: PathTarget) -> Iterator[PathGlob]:
        return (m for m, _ in self._candidates(target) if isinstance(m, PathGlob))
