"""A hook's JSON input and output, in the format that Claude Code and Codex share."""

import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from fumehood.frozen import frozen
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills.index import normalize_name

# Each of fumehood's tools, with the names that hooks use for it and for its arguments.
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
    "use_skill": ("Skill", {"name": "skill", "task": "args"}),
}
_ALIASES = {
    "read": ("Glob", "LS"),
    "edit": ("MultiEdit",),
    "use_skill": ("Task", "Agent"),
    **dict.fromkeys(("spawn_agent", "wait_agent", "steer_agent"), ("Task", "Agent")),
}
_OUTPUT_CHARACTERS = 30_000
_CUT_SHORT = (Outcome.TIMEOUT, Outcome.FAILED)
_DECISION_KEYS = ("decision", "permissionDecision")
_DECISIONS = ("", "allow", "approve", "ask", "block", "deny")
# Output that is not one JSON object, and yet was meant as an answer. Other text is only a log.
_ATTEMPTED_ANSWER = re.compile(
    r"""\A\[?\s*\{|\0|permissionDecision|["'](decision|continue)["']\s*:"""
    r"|(?i:\A\W*(ask|block|blocked|deny|denied|false)\s*(\W*\Z|:))"
)


@frozen
class HookOutput:
    """What a hook answered. There is no field by which it could allow anything."""

    blocks: bool = False
    asks: bool = False
    reason: str = ""
    context: str = ""
    message: str = ""
    """Shown to the user."""
    failure: str = ""
    """Why it gave no usable answer. This is our own text; `reason` has the hook's."""


def tool_name(tool: str) -> str:
    return _TOOLS.get(tool, (tool,))[0]


def is_among(tool: str, wanted: Collection[str]) -> bool:
    """Whether an agent's `tools` list names this tool."""
    tool = "use_skill" if tool == "search_skills" else tool
    names = {name.partition("(")[0].lower() for name in wanted}
    own = (tool, tool_name(tool), *_ALIASES.get(tool, ()), tool.rpartition("__")[0], "*")
    return any(name.lower() in names for name in own)


def tool_input(tool: str, arguments: Mapping[str, Any], workspace: str) -> dict[str, Any]:
    names = _TOOLS.get(tool, ("", {}))[1]
    # The tool ignores a `file_path` that the model passes, so a hook must not see that one.
    renamed = {names.get(k, k): value for k, value in arguments.items() if k not in names.values()}
    if "path" in names and isinstance(path := renamed.get("file_path"), str):
        renamed["file_path"] = os.path.normpath(os.path.join(workspace, path))
    if tool == "use_skill" and isinstance(name := renamed.get("skill"), str):
        renamed["skill"] = normalize_name(name)
    return renamed


def tool_response(result: Result) -> dict[str, Any]:
    stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
    return {
        "stdout": stdout[:_OUTPUT_CHARACTERS],
        "stderr": stderr[:_OUTPUT_CHARACTERS],
        "exit_code": result.exit_code,
        "outcome": str(result.outcome),
    }


def parse_output(result: Result, event: str) -> HookOutput:
    """A refusal stands however the hook ended. Anything else counts only if it succeeded."""
    stdout, stderr = (
        data.decode("utf-8-sig", "replace").strip() for data in (result.stdout, result.stderr)
    )
    if result.status == 2:
        return HookOutput(blocks=True, reason=stderr)
    answer = _answer(stdout, event)
    if answer.blocks or not (failure := _failure(result)):
        return answer
    has_exited = result.status is not None and result.outcome not in _CUT_SHORT
    reason = stderr.rpartition("\n")[2] if has_exited else result.summary()
    return HookOutput(reason=reason.removeprefix("fumehood: "), failure=failure)


def _failure(result: Result) -> str:
    if result.outcome is Outcome.TIMEOUT:
        return "timed out"
    if result.status is None:
        return "could not start" if result.outcome is Outcome.FAILED else "was not allowed to run"
    if result.outcome is Outcome.FAILED:
        return "was stopped"
    return f"failed with exit status {result.status}" if result.status else ""


def _answer(stdout: str, event: str) -> HookOutput:
    unclear = HookOutput(reason=stdout[:200], failure="printed an answer that cannot be understood")
    try:
        output = json.loads(stdout)
    except (ValueError, RecursionError):
        output = None
    if not isinstance(output, dict):
        if event != "SessionStart" and _ATTEMPTED_ANSWER.search(stdout):
            return unclear
        return HookOutput(context=stdout if event in ("SessionStart", "UserPromptSubmit") else "")
    specific = output.get("hookSpecificOutput")
    parts = (output, specific) if isinstance(specific, dict) else (output,)
    fields = output | parts[-1]

    def text(*keys: str) -> str:
        return next((v.strip() for key in keys if isinstance(v := fields.get(key), str)), "")

    stated = (part.get(key) for part in parts for key in _DECISION_KEYS)
    decisions = {str(value).strip().lower() for value in stated if value is not None}
    blocks = not decisions.isdisjoint(("block", "deny"))
    if fields.get("continue") is False:
        blocks = event != "Stop"
    is_typed = isinstance(specific, dict | None) and isinstance(fields.get("continue"), bool | None)
    if not blocks and not (is_typed and decisions.issubset(_DECISIONS)):
        return unclear
    reason = text("permissionDecisionReason", "reason", "stopReason", "systemMessage")
    if fields.get("updatedInput") and not blocks:
        reason = "It wants the call changed, which a hook cannot do. This is the call as it was."
        decisions.add("ask")
    return HookOutput(
        blocks, "ask" in decisions, reason, text("additionalContext"), text("systemMessage")
    )
