"""The names and inputs by which Claude Code and Codex know each of fumehood's tools."""

import os
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from fumehood.runtime.skills.index import normalize_name

# Each of fumehood's tools, with Claude Code's names for it and for its arguments.
_TOOLS: dict[str, tuple[str, dict[str, str]]] = {
    "shell": ("Bash", {}),
    "read": ("Read", {"path": "file_path"}),
    "write": ("Write", {"path": "file_path"}),
    "edit": (
        "Edit",
        {"path": "file_path", "old": "old_string", "new": "new_string", "all": "replace_all"},
    ),
    "search": ("Grep", {}),
    "fetch": ("WebFetch", {}),
    "todo": ("TodoWrite", {}),
    "use_skill": ("Skill", {"name": "skill", "task": "args"}),
    "spawn_agent": ("Agent", {"task": "prompt", "role": "subagent_type"}),
}
_ALIASES = {
    "read": ("Glob", "LS"),
    "write": ("apply_patch",),
    "edit": ("MultiEdit", "apply_patch"),
    **dict.fromkeys(("use_skill", "spawn_agent", "wait_agent", "steer_agent"), ("Task", "Agent")),
}


class ToolView(NamedTuple):
    """A call, as a hook that matches this name expects to see it."""

    name: str
    input: dict[str, Any]


def is_among(tool: str, wanted: Collection[str], aliases: Sequence[str] = ()) -> bool:
    """Whether a list of tools names this one. An MCP tool is also named by its server."""
    tool = "use_skill" if tool == "search_skills" else tool
    names = {name.partition("(")[0].lower() for name in wanted}
    own = [tool, _TOOLS.get(tool, (tool,))[0], *_ALIASES.get(tool, ()), *aliases, "*"]
    if not tool.startswith("mcp__"):
        return any(name.lower() in names for name in own)
    globs = [glob for name in names for glob in (name, f"{name}__*") if name != "mcp"]
    return any(fnmatchcase(name.lower(), glob) for name in own for glob in globs)


def views_of(
    tool: str, arguments: Mapping[str, Any], workspace: str, aliases: Sequence[str] = ()
) -> list[ToolView]:
    """Every name that a guard may have for this call. The first is the usual one."""
    name, names = _TOOLS.get(tool, (tool, {}))
    # The tool ignores a `file_path` that the model passes, so a hook must not see that one.
    given = {names.get(k, k): value for k, value in arguments.items() if k not in names.values()}
    if "path" in names and isinstance(path := given.get("file_path"), str):
        given["file_path"] = os.path.normpath(os.path.join(workspace, path))
    views = [ToolView(each, given) for each in (*aliases, name)]
    if tool == "service" and arguments.get("action") == "start":
        views.insert(0, ToolView("Bash", given))  # A hook that watches commands must see this one.
    elif tool == "read" and os.path.isdir(folder := str(given.get("file_path"))):
        views += [ToolView(each, {"path": folder, "pattern": "*"}) for each in _ALIASES[tool]]
    elif tool in ("write", "edit"):
        views.append(ToolView("apply_patch", {"command": _patch(tool, given)}))
        if tool == "edit":
            views.append(ToolView("MultiEdit", given | {"edits": [given]}))
    elif tool == "use_skill":  # It runs in a loop of its own, as a subagent does.
        given["skill"] = normalize_name(str(given.get("skill", "")))
        agent = {"subagent_type": given["skill"], "prompt": given.get("args")}
        views += [ToolView(each, agent) for each in _ALIASES[tool]]
    elif tool == "spawn_agent":
        role = str(given.get("subagent_type", "general"))
        given["subagent_type"] = "general-purpose" if role == "general" else role
        views += [ToolView("Task", given), ToolView(tool, dict(arguments))]
        if ":" in role:
            views.append(ToolView("Skill", {"skill": role, "args": given.get("prompt")}))
    return views


def _patch(tool: str, given: Mapping[str, Any]) -> str:
    """The change in the format of Codex's `apply_patch`."""

    def lines(mark: str, key: str) -> list[str]:
        return [mark + line for line in str(given.get(key, "")).splitlines()]

    if tool == "write":
        body = [f"*** Add File: {given.get('file_path')}", *lines("+", "content")]
    else:
        body = [f"*** Update File: {given.get('file_path')}", "@@", *lines("-", "old_string")]
        body += lines("+", "new_string")
    return "\n".join(["*** Begin Patch", *body, "*** End Patch"])


def arguments_of(tool: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The tool's own arguments, from the input of its first view."""
    names = _TOOLS.get(tool, (tool, {}))[1]
    ours = {theirs: own for own, theirs in names.items()}
    return {ours.get(key, key): value for key, value in given.items() if key not in names}
