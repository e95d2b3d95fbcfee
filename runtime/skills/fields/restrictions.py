"""Reading what restricts a skill, a command or an agent: front matter, and Codex's `openai.yaml`.

Guarantees: each field is obeyed, or named in `unused`; and one that restricts, or may, is never
there: unless it is obeyed, it is in `unmet`. Nothing here raises, and nothing here grants.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.policy import PolicyError

from .keys import as_boolean, other_keys, plain_key
from .tool_rules import entries_in, has_unclear_scope, is_known, is_well_formed, split

SIDECAR = "agents/openai.yaml"
_MAX_SIDECAR_BYTES, _MAX_PATHS = 1 << 16, 100
_WRITERS = ("Write", "Edit")
# Every skill has its own loop, which is all that `context: fork` asks for.
_READ_ELSEWHERE = ("whentouse", "argumenthint", "arguments", "hooks", "context")
_OTHER_MODES = ("acceptedits", "auto", "bypasspermissions", "dontask")


@frozen
class Restrictions:
    """How its author limits who may start it, and what its loop may do."""

    implicit: bool = True
    """The model may choose it."""
    explicit: bool = True
    """The user may choose it by `/name`."""
    tools: tuple[tuple[str, ...], ...] = ()
    """A tool must be in each of these lists."""
    blocked: tuple[str, ...] = ()
    max_turns: int | None = None
    paths: tuple[str, ...] = ()
    """The model may choose it only for a task that names such a file."""
    agent: str = ""
    """The agent whose restrictions it takes, while that has not been found."""
    unused: tuple[str, ...] = ()
    """Fields that have no effect, and restrict nothing."""
    unclear: tuple[str, ...] = ()

    @property
    def unmet(self) -> tuple[str, ...]:
        """The restrictions that fumehood cannot obey."""
        return (*self.unclear, *([_quoted("agent", self.agent)] if self.agent else ()))

    def within(self, agent: "Restrictions") -> "Restrictions":
        """With those of the agent that it names."""
        turns = min(filter(None, (self.max_turns, agent.max_turns)), default=None)
        tools, blocked = (*self.tools, *agent.tools), (*self.blocked, *agent.blocked)
        merged = replace(self, tools=tools, blocked=blocked, max_turns=turns, agent="")
        return replace(merged, unclear=(*self.unclear, *agent.unmet))


def restrictions_in(fields: Mapping[str, Any], *, is_agent: bool) -> Restrictions:
    found, others = Restrictions(), {}
    is_forked = str(fields.get("context")).lower() == "fork"
    for key, value in fields.items():
        is_idle = value is None or (key == "agent" and not is_forked)
        if is_idle or (more := _with_field(found, key, value, is_agent)) is None:
            others[key] = value
        else:
            found = more
    unused, unmet = other_keys(others, (*_READ_ELSEWHERE, "allowedtools"))
    unused += [f"`{key}`" for key in others if plain_key(key) == "allowedtools"]
    return replace(found, unused=(*found.unused, *unused), unclear=(*found.unclear, *unmet))


def _with_field(found: Restrictions, key: str, value: Any, is_agent: bool) -> Restrictions | None:
    """None if the key is no restriction."""
    unclear = replace(found, unclear=(*found.unclear, _quoted(key, value)))
    word, flag = str(value).strip().lower(), as_boolean(value)
    match plain_key(key):
        case "disablemodelinvocation" | "hidefromslashcommandtool":
            implicit = found.implicit and flag is False
            return replace(unclear if flag is None else found, implicit=implicit)
        case "userinvocable" | "userinvokable":
            return unclear if flag is None else replace(found, explicit=flag)
        case "tools" if is_agent or any(map(is_known, entries_in(value))):
            entries = entries_in(value)
            found = replace(found if is_well_formed(value) else unclear, tools=(entries,))
            return _with_unclear(found, key, [e for e in entries if has_unclear_scope(e)])
        case "disallowedtools":
            if not is_well_formed(value):
                return unclear
            entries = entries_in(value)
            # These only list folders. Without them, `read` stays.
            kept = (entry for entry in entries if split(entry)[0] not in ("glob", "ls"))
            found = replace(found, blocked=(*found.blocked, *kept))
            odd = [entry for entry in entries if has_unclear_scope(entry) or not is_known(entry)]
            return _with_unclear(found, key, odd)
        case "maxturns":
            is_count = re.fullmatch(r"[1-9][0-9]{0,8}", word)
            return replace(found, max_turns=int(word)) if is_count else unclear
        case "paths":
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            globs = [g.strip(" \"'") for g in re.findall(r"(?:\{[^{}]*\}|[^,])+", text[:5000])]
            is_clear = not isinstance(value, dict) and len(globs) <= _MAX_PATHS
            is_clear = is_clear and not any(glob.startswith("!") for glob in globs)
            return replace(found, paths=tuple(filter(None, globs))) if is_clear else unclear
        case "permissionmode" if word == "plan":
            return replace(found, blocked=(*found.blocked, *_WRITERS, "Bash"))
        case "permissionmode" if word in _OTHER_MODES:
            return replace(found, unused=(*found.unused, _quoted(key, value)))
        case "permissionmode":
            return found if word in ("default", "manual") else unclear
        case "agent" if word in ("explore", "plan"):
            return replace(found, blocked=(*found.blocked, *_WRITERS, "Agent"))
        case "agent":
            return found if word == "general-purpose" else replace(found, agent=word)
    return None


def _with_unclear(found: Restrictions, key: str, entries: list[str]) -> Restrictions:
    return replace(found, unclear=(*found.unclear, *(_quoted(key, e) for e in entries[:10])))


def _quoted(key: str, value: object) -> str:
    return f"`{shortened(f'{key}: {value}', 100)}`"


def with_sidecar(found: Restrictions, folder: Path) -> Restrictions:
    """Add what Codex keeps beside a SKILL.md."""
    if not (file := folder / SIDECAR).is_file():
        return found
    from fumehood.policy.files.document import read_yaml

    try:
        with file.open("rb") as opened:
            data = opened.read(_MAX_SIDECAR_BYTES + 1)
        fields = read_yaml(data, SIDECAR).plain() or {}
    except (OSError, PolicyError):
        data, fields = b"", None
    policy = (fields.get("policy") or {}) if isinstance(fields, dict) else None
    if not (isinstance(fields, dict) and isinstance(policy, dict)) or data[_MAX_SIDECAR_BYTES:]:
        unclear = (*found.unclear, f"{SIDECAR}, which cannot be read")
        return replace(found, implicit=False, unclear=unclear)
    unused, unmet = other_keys(fields, ["policy"])
    for key, value in policy.items():
        if plain_key(key) == "allowimplicitinvocation" and (flag := as_boolean(value)) is not None:
            found = replace(found, implicit=found.implicit and flag)
        elif value and not (key == "products" and "codex" in str(value).lower()):
            unmet.append(_quoted(key, value))
    unused, unmet = ([f"{key} of {SIDECAR}" for key in keys] for keys in (unused, unmet))
    return replace(found, unused=(*found.unused, *unused), unclear=(*found.unclear, *unmet))
