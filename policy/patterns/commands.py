"""The simple commands of a command line, from a real parse, and patterns for them."""

import posixpath
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

from fumehood.frozen import frozen

from ..errors import PolicyError
from .arguments import Arguments, Words, git_alias, program_of, started_by
from .wildcards import name_matches

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_NESTING = 8
MAX_READINGS = 64
MAX_SECONDS = 1
"""Of CPU, for one line with all that it nests. The parser is quadratic on some hostile text."""
SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh"})
_SYSTEM_FOLDERS = frozenset({"", "/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin"})
# Programs that run their arguments, each with those of its options that take a value.
_WRAPPERS = {
    "command": "", "builtin": "", "exec": "a", "env": "uC", "nice": "n", "nohup": "",
    "setsid": "", "stdbuf": "ioe", "sudo": "ugC", "time": "fo", "timeout": "sk",
    "xargs": "adEILnPs",
}  # fmt: skip
_LITERAL = frozenset(
    {"command_name", "word", "number", "raw_string", "string", "string_content", "concatenation"}
)


@frozen
class Command:
    """One simple command of a shell line."""

    words: tuple[str, ...]
    """Without quotes. A word that only the shell can work out keeps its source text."""
    known: bool = True
    """False if the program's name is computed, or the line does not parse, or not in time."""
    runs_script: bool = False
    """A shell with an inline script, whose commands are judged instead."""
    spans: tuple[tuple[int, int], ...] = ()
    """Where each word stands in the bytes of the outermost line; empty for nested commands."""

    def __str__(self) -> str:
        return " ".join(self.words)

    @property
    def program(self) -> str:
        return posixpath.basename(self.words[0])

    @property
    def index_text(self) -> str:
        """Contains the literals of every pattern that matches."""
        text = " ".join([str(self), *map(" ".join, _readings(self.words))])
        return f"{text} {text.lower()} "


def commands_of(command: str | Sequence[str]) -> list[Command]:
    """Every simple command in a shell line, or in an argument vector."""
    deadline = time.thread_time() + MAX_SECONDS
    if isinstance(command, str):
        return list(_parse(command, 0, deadline))
    return list(_unwrap(Command(tuple(command)), 0, deadline))


def starts_job(line: str) -> bool:
    """Whether the shell itself puts a command of this line in the background."""
    root = _tree(line.encode(errors="surrogateescape"), time.thread_time() + MAX_SECONDS)
    pending = [root] if root else []
    while pending:
        if (node := pending.pop()).type == "&" and node.parent and "expr" not in node.parent.type:
            return True
        pending += node.children
    return False


def _tree(data: bytes, deadline: float) -> "Node | None":
    import tree_sitter
    import tree_sitter_bash

    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
    try:  # It can be halted only where it reads through a function.
        return parser.parse(
            lambda offset, _: data[offset : offset + 1024],
            progress_callback=lambda *_: time.thread_time() > deadline,
        ).root_node
    except ValueError:
        return None


def _parse(line: str, nesting: int, deadline: float) -> Iterator[Command]:
    root = _tree(line.encode(errors="surrogateescape"), deadline)
    if root is None or root.has_error:
        yield Command((line,), known=False)
    pending = [root] if root else []
    while pending:
        if time.thread_time() > deadline:
            yield Command((line,), known=False)
            return
        node = pending.pop()
        pending.extend(reversed(node.named_children))
        if node.type == "command" and (name := node.child_by_field_name("name")):
            parts = [name, *node.children_by_field_name("argument"), *_after_redirects(node)]
            words = tuple(_text(part) if (w := _literal(part)) is None else w for part in parts)
            spans = () if nesting else tuple((p.start_byte, p.end_byte) for p in parts)
            command = Command(words, known=_literal(name) is not None, spans=spans)
            for inner in _unwrap(command, nesting, deadline):
                yield inner
                if _reads_commands(inner) and nesting < MAX_NESTING:
                    for script in _here_documents(node):
                        yield from _parse(script, nesting + 1, deadline)
        elif node.type in ("declaration_command", "unset_command"):
            yield Command(tuple(_text(child) for child in node.children))


def _redirects(command: "Node") -> Iterator["Node"]:
    yield from command.children_by_field_name("redirect")
    node = command
    while (parent := node.parent) and parent.end_byte == command.end_byte:
        node = parent
    if parent and parent.type == "redirected_statement":
        yield from parent.children_by_field_name("redirect")


def _after_redirects(command: "Node") -> Iterator["Node"]:
    """In `git >log push`, the grammar files `push` under the redirection."""
    for redirect in _redirects(command):
        yield from redirect.children_by_field_name("destination")[1:]
        yield from redirect.children_by_field_name("argument")


def _reads_commands(command: Command) -> bool:
    """Whether it is a shell that takes its script from standard input."""
    words = command.words
    options = (w[:1] in "-+" or before.endswith("o") for before, w in pairwise(words))
    return command.program in SHELLS and ("-s" in words or all(options))


def _here_documents(command: "Node") -> Iterator[str]:
    for redirect in _redirects(command):
        for part in redirect.named_children:
            if part.type == "heredoc_body":
                yield _text(part)
            elif redirect.type == "herestring_redirect":
                yield _literal(part) or _text(part).strip('"')


def _text(node: "Node") -> str:
    return (node.text or b"").decode(errors="surrogateescape")


def _literal(node: "Node") -> str | None:
    def fixed(part: "Node") -> bool:
        return part.type in _LITERAL and all(map(fixed, part.named_children))

    if not fixed(node):
        return None
    try:
        return "".join(shlex.split(_text(node)))
    except ValueError:
        return None


def _unwrap(command: Command, nesting: int, deadline: float) -> Iterator[Command]:
    """The command, and those that it wraps, as `env` or `sh -c` do."""
    if nesting > MAX_NESTING:
        yield Command(command.words, known=False)
    elif (script := _script(command)) is not None:
        trusted = posixpath.dirname(command.words[0]) in _SYSTEM_FOLDERS
        yield Command(command.words, command.known, trusted, command.spans)
        yield from _parse(script, nesting + 1, deadline)
    else:
        yield command
        if start := _wrapped_from(command):
            words, spans = command.words[start:], command.spans[start:]
            wrapped = Command(words, known="$" not in words[0], spans=spans)
            yield from _unwrap(wrapped, nesting + 1, deadline)


def _script(command: Command) -> str | None:
    words = command.words
    if words[0] == "eval":
        return " ".join(words[1:])
    if command.program in SHELLS:
        for index, word in enumerate(words[1:-1], 1):
            if re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word):
                return next((w for w in words[index + 1 :] if not w.startswith("-")), "")
            if not word.startswith(("-", "+")) and not words[index - 1].endswith("o"):
                break
    return None


def _wrapped_from(command: Command) -> int | None:
    valued = _WRAPPERS.get(command.program)
    if valued is None or command.words[:2] in (("command", "-v"), ("command", "-V")):
        return None
    index = 1
    while index < len(command.words):
        word = command.words[index]
        if not re.match(r"-|\w+=|[0-9.]+[smhd]?$", word):
            return index
        index += 2 if len(word) == 2 and word[0] == "-" and word[1] in valued else 1
    return None


@lru_cache(maxsize=16)
def _readings(words: Words) -> tuple[Words, ...]:
    """A command, and the others that it may amount to, each under its program's usual name."""
    found, deadline = [words], time.thread_time() + MAX_SECONDS
    for reading in found:
        more = [*started_by(reading), *_aliased(reading, deadline)]
        found += [new for new in more[:MAX_READINGS] if new and new not in found]
        del found[MAX_READINGS:]
    return tuple((program_of(reading[0]), *reading[1:]) for reading in found)


def _aliased(words: Words, deadline: float) -> Iterator[Words]:
    if alias := git_alias(words):
        before, text, after = alias
        line = text[1:] if text[:1] == "!" else f"{shlex.join(before)} {text}"
        yield from (c.words for c in _parse(f"{line} {shlex.join(after)}", 1, deadline))


class CommandPattern:
    """Matches a command that starts with its words; `*` is any text.

    One that restricts also matches with options between its words, and in another order.
    """

    def __init__(self, text: str, *, restricts: bool) -> None:
        try:
            words = shlex.split(re.sub(r":\*$", " *", text))
        except ValueError:
            raise PolicyError(f"{text!r} has a quote that is never closed") from None
        if not words or {"&&", "||", "|", ";"} & set(words):
            raise PolicyError(f"{text!r} can never match: a pattern is one simple command")
        while len(words) > 1 and words[-1] == "*":
            words.pop()
        self.program = words[0]
        self.text = " ".join(words) + " *"
        self.arguments = Arguments.of(tuple(words)) if restricts else None
        self.literals = self.arguments.literals if self.arguments else self.text.split("*")
        self._restricts = restricts

    def matches(self, command: Command) -> bool:
        if command.runs_script and self.program == "*":
            return False
        if not command.known and not self._restricts:
            return self.text == "* *"
        forms = [command.words]
        # `./git` is not git where that would allow it.
        if self._restricts or posixpath.dirname(command.words[0]) in _SYSTEM_FOLDERS:
            forms.append((command.program, *command.words[1:]))
        readings = _readings(command.words) if self._restricts else ()
        if self.arguments and any(map(self.arguments.fit, readings)):
            return True
        return any(name_matches(self.text, " ".join(w) + " ") for w in (*forms, *readings))
