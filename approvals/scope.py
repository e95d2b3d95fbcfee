"""What a grant covers: small, structured, and never the text of a command."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from fumehood.lazy_regex import lazy_regex

_MAX_PER_FOLDER = 6
_MAX_OFFERS = 12
# These run whatever their arguments say, so a grant for one would be a grant for anything.
_INTERPRETER = lazy_regex(r"(ba|da|z|k)?sh|python[\d.]*|node|deno|bun|perl|ruby|php|eval|source|\.")


class Shape(StrEnum):
    """How a scope's value is matched against a target."""

    EXACT = "exact"
    LIKE = "like"
    """The files of one folder that have one extension."""
    BELOW = "below"
    COMMAND = "command"
    """The commands that start with these words."""


@dataclass(frozen=True, slots=True, order=True)
class Scope:
    """An action, and the targets for which it is granted."""

    action: str
    shape: Shape
    value: str

    def __str__(self) -> str:
        ending = {Shape.BELOW: "/**", Shape.COMMAND: " *"}.get(self.shape, "")
        return f"{self.action} {self.value}{ending}"

    def covers(self, action: str, target: str) -> bool:
        if action != self.action:
            return False
        match self.shape:
            case Shape.EXACT:
                return target == self.value
            case Shape.LIKE:
                return _like(target) == self.value
            case Shape.BELOW:
                return f"{target}/".startswith(f"{self.value}/")
            case Shape.COMMAND:
                return f"{target} ".startswith(f"{self.value} ")


def _like(path: str) -> str | None:
    folder, extension = posixpath.dirname(path), posixpath.splitext(path)[1]
    return f"{folder}/*{extension}" if folder and extension else None


def scopes_for_paths(asked: Iterable[tuple[str, str]]) -> tuple[Scope, ...]:
    """Few patterns for many (action, path) pairs; none if there would be too many to read."""
    by_top: dict[tuple[str, str], set[Scope]] = defaultdict(set)
    for action, path in asked:
        like = _like(path)
        scope = Scope(action, Shape.LIKE, like) if like else Scope(action, Shape.EXACT, path)
        by_top[action, path.partition("/")[0]].add(scope)
    scopes: list[Scope] = []
    for (action, top), found in by_top.items():
        # Git never writes the same few files twice.
        wide = len(found) > _MAX_PER_FOLDER or top == ".git"
        scopes += [Scope(action, Shape.BELOW, top)] if wide else found
    return tuple(sorted(scopes)) if len(scopes) <= _MAX_OFFERS else ()


def scope_for_command(words: Sequence[str]) -> Scope | None:
    """The program, with its subcommand if it has a plain one."""
    program = words[0]
    if not re.fullmatch(r"[\w./+-]{1,100}", program):
        return None
    second = words[1] if len(words) > 1 else ""
    if _INTERPRETER.fullmatch(posixpath.basename(program)):
        is_script = re.fullmatch(r"[\w./][\w./-]{0,200}\.(py|sh|[cm]?js|ts|rb|pl|php)", second)
        return Scope("run", Shape.COMMAND, f"{program} {second}") if is_script else None
    is_subcommand = re.fullmatch(r"[a-z][a-z-]{1,15}", second) and program not in ("echo", "printf")
    return Scope("run", Shape.COMMAND, f"{program} {second}" if is_subcommand else program)
