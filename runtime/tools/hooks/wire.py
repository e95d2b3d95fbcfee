"""What a hook is told and what it may say, in the form that Claude Code and Codex share."""

import json
import os
from collections.abc import Collection, Mapping
from typing import Any

from fumehood.frozen import frozen
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills.menu import as_listed

# Each of fumehood's tools, with its name and its arguments' names there.
_TOOLS: dict[str, tuple[str, dict[str, str]]] = {
    "shell": ("Bash", {}),
    "read": ("Read", {"path": "file_path"}),
    "write": ("Write", {"path": "file_path"}),
    "edit": (
        "Edit",
        {"path": "file_path", "old": "old_string", "new": "new_string", "all": "replace_all"},
    ),
    "search": ("Grep", {}),
    "use_skill": ("Skill", {"name": "skill", "task": "args"}),
}
_KIN = {
    "read": ("Glob", "LS"),
    "edit": ("MultiEdit",),
    "use_skill": ("Task", "Agent"),
    **dict.fromkeys(("spawn_agent", "wait_agent", "steer_agent"), ("Task", "Agent")),
}
_OUTPUT_CHARACTERS = 30_000


@frozen
class Said:
    """There is no field by which a hook could allow anything."""

    blocks: bool = False
    asks: bool = False
    reason: str = ""
    context: str = ""
    message: str = ""
    """For the person."""


def tool_name(tool: str) -> str:
    return _TOOLS.get(tool, (tool,))[0]


def is_among(tool: str, wanted: Collection[str]) -> bool:
    """Whether an agent's `tools` name one of fumehood's. One that lists none has all."""
    tool = "use_skill" if tool == "search_skills" else tool
    names = {name.partition("(")[0].lower() for name in wanted}
    own = (tool, tool_name(tool), *_KIN.get(tool, ()), tool.rpartition("__")[0], "*")
    return not names or any(name.lower() in names for name in own)


def tool_input(tool: str, arguments: Mapping[str, Any], workspace: str) -> dict[str, Any]:
    names = _TOOLS.get(tool, ("", {}))[1]
    # The tool ignores a `file_path` of the model's, so that must not be what a hook goes by.
    told = {names.get(k, k): value for k, value in arguments.items() if k not in names.values()}
    if "path" in names and isinstance(path := told.get("file_path"), str):
        told["file_path"] = os.path.normpath(os.path.join(workspace, path))
    if tool == "use_skill" and isinstance(name := told.get("skill"), str):
        told["skill"] = as_listed(name)
    return told


def tool_response(result: Result) -> dict[str, Any]:
    stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
    return {
        "stdout": stdout[:_OUTPUT_CHARACTERS],
        "stderr": stderr[:_OUTPUT_CHARACTERS],
        "exit_code": result.exit_code,
        "outcome": str(result.outcome),
    }


def said_in(result: Result, event: str) -> Said:
    """A hook that exits with 2 blocks, whatever became of its own changes."""
    stdout, stderr = (d.decode(errors="replace").strip() for d in (result.stdout, result.stderr))
    if result.status == 2:
        return Said(blocks=True, reason=stderr)
    if result.status is None or result.outcome in (Outcome.TIMEOUT, Outcome.FAILED):
        # Or a guard could be got round by driving it into a limit.
        return Said(asks=True, reason=f"It gave no answer: {result.message}")
    if result.status:
        last = stderr.rpartition("\n")[2]
        return Said(message=f"it failed with exit status {result.status}{f': {last}' * bool(last)}")
    try:
        output = json.loads(stdout)
    except (ValueError, RecursionError):
        output = None
    if not isinstance(output, dict):
        return Said(context=stdout * (event in ("SessionStart", "UserPromptSubmit")))
    specific = output.get("hookSpecificOutput")
    fields = output | (specific if isinstance(specific, dict) else {})

    def text(*keys: str) -> str:
        return next((v.strip() for key in keys if isinstance(v := fields.get(key), str)), "")

    decisions = {text(key).lower() for key in ("decision", "permissionDecision")}
    blocks = not decisions.isdisjoint(("block", "deny"))
    if fields.get("continue") is False:
        blocks = event != "Stop"
    reason = text("permissionDecisionReason", "reason", "stopReason", "systemMessage")
    if fields.get("updatedInput") and not blocks:
        reason = "It wants the call changed, which a hook cannot do. This is the call as it was."
        decisions.add("ask")
    return Said(
        blocks, "ask" in decisions, reason, text("additionalContext"), text("systemMessage")
    )
