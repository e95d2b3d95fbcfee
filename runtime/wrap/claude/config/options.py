"""Claude Code's options, as far as fumehood must act on them."""

import re
from collections import deque
from collections.abc import Callable, Sequence

from fumehood.runtime.errors import FumehoodError

_ELSEWHERE = "it would run outside this sandbox"
_UNWRAPPED = {
    "--bare": "it skips the hooks by which edits pass the gate",
    "--add-dir": "a run has one workspace; allow reading that folder in the policy",
    **dict.fromkeys(("-w", "--worktree", "--tmux"), "make the worktree first, and start there"),
    **dict.fromkeys(("--bg", "--background", "--cloud", "--teleport", "--desktop"), _ELSEWHERE),
    **dict.fromkeys(("--remote-control", "--environment", "--ide", "--chrome"), _ELSEWHERE),
    "--plugin-url": "download the plugin, and name its folder with --plugin-dir",
    "--file": "download the file into the workspace",
    "--debug-file": "it would be lost with the sandbox",
    "--managed-settings": "use --settings",
}
_FOR_THE_HOST = frozenset(
    {"mcp", "plugin", "plugins", "import", "install", "update", "upgrade", "purge", "setup-token"}
)
TAKEN = ("--settings", "--mcp-config", "--plugin-dir", "--strict-mcp-config")
"""The program does not get these."""
FILES = ("--system-prompt-file", "--append-system-prompt-file", "--agents")
_ONE_VALUE = (
    *("--settings", "--plugin-dir", "--setting-sources", "--permission-mode", *FILES),
    *("--system-prompt", "--append-system-prompt"),
)
_MANY_VALUES = ("--mcp-config", "--allowed-tools", "--disallowed-tools")
_SPELLINGS = {"--allowedTools": "--allowed-tools", "--disallowedTools": "--disallowed-tools"}
_SPELLINGS |= {"-r": "--resume", "-c": "--continue", "-p": "--print"}
_RULE = re.compile(r"[^\s,(]+(?:\([^)]*\))?")


class Options:
    """Raises `FumehoodError` for what cannot work."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._items: list[tuple[str, list[str], list[str]]] = []  # Name, values, words as given.
        words = deque(arguments)
        if words and words[0] in _FOR_THE_HOST:
            why = f"`claude {words[0]}` manages the settings that fumehood reads at each start"
            raise FumehoodError(why, fix="run it without fumehood")
        while words and words[0] != "--":
            given = [words.popleft()]
            name, mark, value = given[0].partition("=")
            name = _SPELLINGS.get(name, name)
            if name in _UNWRAPPED:
                raise FumehoodError(f"claude's {name} cannot be used here: {_UNWRAPPED[name]}")
            if not mark and name in (*_ONE_VALUE, *_MANY_VALUES):
                if not words:
                    raise FumehoodError(f"claude's {name} needs a value")
                given.append(words.popleft())
                while name in _MANY_VALUES and words and not words[0].startswith("-"):
                    given.append(words.popleft())
            self._items.append((name, [value] if mark else given[1:], given))
        self._items.append(("--", [], list(words)))

    def has(self, *names: str) -> bool:
        return any(item[0] in names for item in self._items)

    def mentions(self, text: str) -> bool:
        return any(text in word for item in self._items for word in item[2])

    def values(self, name: str) -> list[str]:
        return [value for item in self._items if item[0] == name for value in item[1]]

    def last(self, name: str) -> str | None:
        return next(reversed(self.values(name)), None)

    def rules(self, name: str) -> list[str]:
        return _RULE.findall(" ".join(self.values(name)))

    def rewritten(self, filler: str, value_for: Callable[[str, str], str]) -> list[str]:
        """`filler` stands for an option that is taken, which may have ended another's list."""
        words = list[str]()
        for name, values, given in self._items:
            if name in TAKEN:
                words.append(filler)
            elif name in _ONE_VALUE:
                words += [name, value_for(name, values[0])]
            else:
                words += given
        return words
