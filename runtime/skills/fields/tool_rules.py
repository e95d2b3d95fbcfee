"""Entries of tool lists, such as `Read` or `Bash(git diff *)`, and globs for paths."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from fumehood.lazy_regex import lazy_regex
from fumehood.policy import PolicyError, commands_of
from fumehood.policy.builtin import TOOLS
from fumehood.policy.patterns.commands import CommandPattern

MAX_CHARACTERS = 20_000
_ENTRY = lazy_regex(r"([^\s,()\[\]\"']+)(?:\(((?:[^()]|\([^()]*\))*)\))?")
SHELLS, DELEGATES = ("bash", "shell"), ("agent", "task", "skill")
_PRESENT = {*TOOLS, "grep", "glob", "ls", "multiedit", "webfetch", "todowrite", "apply_patch"}
# Tools of Claude Code and Codex that fumehood lacks, so a rule about them restricts nothing.
_ABSENT = lazy_regex(
    r"artifact|askuserquestion|bashoutput|cron(create|delete|list)|endconversation|killshell|lsp"
    r"|(enter|exit)(planmode|worktree)|listagents|(listmcpresources|readmcpresource)tool|monitor"
    r"|notebook(edit|read)|powershell|pushnotification|remotetrigger|reportfindings|schedulewakeup"
    r"|send(message|userfile)|shareonboardingguide|task(create|get|list|output|stop|update)"
    r"|toolsearch|waitformcpservers|web_?search|workflow"
)


def entries_in(value: object) -> tuple[str, ...]:
    """From a list, or from text with spaces or commas."""
    entries = (
        f"{name}({' '.join(re.sub(r':[*]$', ' *', scope).split())})" if scope else name
        for name, scope in _ENTRY.findall(_text(value)[:MAX_CHARACTERS])
    )
    return tuple(dict.fromkeys(entries))


def is_well_formed(value: object) -> bool:
    items, text = value if isinstance(value, list) else [value], _text(value)
    if len(text) > MAX_CHARACTERS or not all(isinstance(item, str) for item in items):
        return False
    return not re.search(r"[()]", _ENTRY.sub("", text))


def _text(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value or "")


def split(entry: str) -> tuple[str, str]:
    """The tool in small letters; and its scope, which is empty if the entry is about all of it."""
    name, _, scope = entry.partition("(")
    scope = scope.removesuffix(")").strip()
    return name.strip().lower(), "" if scope in ("*", "**") else scope


def is_known(entry: str) -> bool:
    name = split(entry)[0]
    is_ours = name in (*_PRESENT, *SHELLS, *DELEGATES, "*") or name.startswith("mcp__")
    return is_ours or bool(_ABSENT.fullmatch(name))


def is_scoped(entry: str) -> bool:
    """Whether it has a scope that each call can be checked against."""
    name, scope = split(entry)
    if not scope or "${" in scope or name not in SHELLS:
        return bool(scope) and name in DELEGATES
    try:
        CommandPattern(scope, restricts=True)
    except PolicyError:
        return False
    return True


def has_unclear_scope(entry: str) -> bool:
    name, scope = split(entry)
    return bool(scope) and is_known(entry) and not (is_scoped(entry) or _ABSENT.fullmatch(name))


def may_run_any(line: str, scopes: Iterable[str]) -> bool:
    """Whether one of the line's commands fits a scope, or cannot be told from one that does."""
    patterns = [CommandPattern(scope, restricts=True) for scope in scopes]
    return any(not c.known or p.matches(c) for c in commands_of(line) for p in patterns)


def runs_only(line: str, scopes: Iterable[str]) -> bool:
    patterns = [CommandPattern(scope, restricts=False) for scope in scopes]
    return all(any(p.matches(c) for p in patterns) for c in commands_of(line))


def names_delegate(scope: str, name: str) -> bool:
    """For `Agent(a, b)` and `Skill(a *)`. A plugin's part is also known by its short name."""
    globs = (word.removesuffix(" *").strip() for word in scope.lower().split(","))
    return any(fnmatchcase(one, glob) for glob in globs for one in (name, name.rpartition(":")[2]))


def path_fits(path: str, glob: str) -> bool:
    """Loosely: the glob may start in any folder, and `*` may span folders."""
    globs = [re.sub(r"^[~.]?/+", "", glob).replace("**/", "*").rstrip("/")]
    for _ in range(3):  # As in `*.{ts,tsx}`.
        globs = [one for each in globs for one in _expanded(each)][:256]
    return any(fnmatchcase(f"/{path}/", f"*/{one}/*") for one in globs)


def _expanded(glob: str) -> list[str]:
    if not (found := re.search(r"\{([^{}]*)\}", glob)):
        return [glob]
    return [glob[: found.start()] + word + glob[found.end() :] for word in found[1].split(",")]
