"""A hook's JSON input and output, in the format that Claude Code and Codex share."""

import json
import re
from dataclasses import replace
from typing import Any

from fumehood.frozen import frozen
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills.fields.keys import other_keys, plain_key
from fumehood.runtime.skills.plugins.hook import GUARDS

_OUTPUT_CHARACTERS = 30_000
_CUT_SHORT = (Outcome.TIMEOUT, Outcome.FAILED)
_DECISION_KEYS = ("decision", "permissionDecision", "behavior")
_DECISIONS = ("", "allow", "approve", "ask", "block", "deny")
_REASON_KEYS = ("permissionDecisionReason", "reason", "stopReason", "message", "systemMessage")
_CONTEXT_KEYS = ("additionalContext", "initialUserMessage")
_OUTPUT_KEYS = ("updatedToolOutput", "updatedMCPToolOutput")
_KEYS = (*_DECISION_KEYS, *_REASON_KEYS, *_CONTEXT_KEYS, *_OUTPUT_KEYS, "updatedInput", "continue")
# A hook's output is never shown, and nor is a prompt that it has blocked.
_HOLD_ANYWAY = ("hookSpecificOutput", "hookEventName", "suppressOutput", "suppressOriginalPrompt")
_KNOWN = frozenset(map(plain_key, (*_KEYS, *_HOLD_ANYWAY, "interrupt")))
_DECISIVE = frozenset(map(plain_key, (*_DECISION_KEYS, *_OUTPUT_KEYS, "updatedInput", "continue")))
_PLAIN_CONTEXT = ("SessionStart", "SubagentStart", "UserPromptSubmit", "UserPromptExpansion")
_ENDINGS = ("Stop", "SubagentStop")
# Output that is not one JSON object, and yet was meant as an answer. Other text is only a log.
_ATTEMPTED_ANSWER = re.compile(
    r"""\A\[?\s*\{|\0|permissionDecision"""
    r"""|["'](decision|behavior|continue|updated(Input|(MCP)?ToolOutput))["']\s*:"""
    r"|(?i:\A\W*(ask|block|blocked|deny|denied|false)\s*(\W*\Z|:))"
)
# What an answer that cannot be understood was yet meant to do.
_ATTEMPTED_HALT = re.compile(r"""(?i)["']continue["']\s*:\s*["']?false""")
_ATTEMPTED_OUTPUT = re.compile(r"(?i)updated[-_]?(MCP[-_]?)?Tool[-_]?Output")
_NARROWER_PERMISSIONS = re.compile(r'"(deny|ask|plan|removeDirectories)"')
_WITHHELD = ("", "fumehood: the result is withheld: a hook's replacement cannot be understood.")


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
    halts: bool = False
    """The whole task is to stop."""
    changed_input: dict[str, Any] | None = None
    changed_output: tuple[str, str] | None = None
    """What replaces a tool's stdout and stderr."""
    unused: tuple[str, ...] = ()
    """Its fields that have no effect."""

    @property
    def objects(self) -> bool:
        return self.blocks and not self.halts


def tool_response(result: Result) -> dict[str, Any]:
    stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
    return {
        "stdout": stdout[:_OUTPUT_CHARACTERS],
        "stderr": stderr[:_OUTPUT_CHARACTERS],
        "exit_code": result.exit_code,
        "outcome": str(result.outcome),
    }


def parse_output(result: Result, event: str) -> HookOutput:
    """A refusal, a stop or a replaced result stands however the hook ended. Nothing else does."""
    stdout, stderr = (
        data.decode("utf-8-sig", "replace").strip() for data in (result.stdout, result.stderr)
    )
    answer = _answer(stdout, event)
    if result.status == 2 and not answer.halts:
        return HookOutput(blocks=True, reason=stderr, changed_output=answer.changed_output)
    if answer.blocks or answer.halts or not (failure := _failure(result)):
        return answer
    has_exited = result.status is not None and result.outcome not in _CUT_SHORT
    reason = stderr.rpartition("\n")[2] if has_exited else result.summary()
    reason = reason.removeprefix("fumehood: ")
    return HookOutput(reason=reason, failure=failure, changed_output=answer.changed_output)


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
    if event.startswith("PostToolUse") and _ATTEMPTED_OUTPUT.search(stdout):
        unclear = replace(unclear, changed_output=_WITHHELD)
    if event not in GUARDS and _ATTEMPTED_HALT.search(stdout):  # A guard's failure refuses.
        unclear = replace(unclear, halts=True)
    try:
        output = json.loads(stdout)
    except (ValueError, RecursionError):
        output = None
    if not isinstance(output, dict):
        is_start = event in ("SessionStart", "SubagentStart")  # Its text may quote any JSON.
        if not is_start and _ATTEMPTED_ANSWER.search(stdout):
            return unclear
        return HookOutput(context=stdout if event in _PLAIN_CONTEXT else "")
    specific = output.get("hookSpecificOutput")
    parts = [output, specific] if isinstance(specific, dict) else [output]
    if event == "PermissionRequest" and isinstance(parts[-1].get("decision"), dict):
        parts.append(parts[-1].pop("decision"))
    fields = {key: value for part in parts for key, value in part.items()}

    def text(*keys: str) -> str:
        return next((v.strip() for key in keys if isinstance(v := fields.get(key), str)), "")

    stated = (part.get(key) for part in parts for key in _DECISION_KEYS)
    decisions = {str(value).strip().lower() for value in stated if value is not None}
    blocks = not decisions.isdisjoint(("block", "deny", "defer"))
    replaced = next((fields[key] for key in _OUTPUT_KEYS if fields.get(key) is not None), None)
    streams = None if replaced is None else _streams(replaced)
    if any(part.get("continue") is False for part in parts) or (blocks and fields.get("interrupt")):
        reason = text("stopReason", *_REASON_KEYS)
        return HookOutput(event not in _ENDINGS, reason=reason, halts=True, changed_output=streams)
    changed = fields.get("updatedInput")
    is_typed = isinstance(specific, dict | None) and isinstance(fields.get("continue"), bool | None)
    is_typed = is_typed and isinstance(changed, dict | None)
    unused, unmet = other_keys(fields, _KNOWN)
    # A known key in another spelling, such as `permission_decision`, would be passed over too.
    unmet += [k for k in fields if k not in _KEYS and plain_key(k) in _DECISIVE]
    unmet += _NARROWER_PERMISSIONS.findall(json.dumps(fields.get("updatedPermissions")))
    if not blocks and (unmet or not is_typed or not decisions.issubset(_DECISIONS)):
        return unclear
    return HookOutput(
        blocks,
        "ask" in decisions,
        text(*_REASON_KEYS),
        "\n\n".join(filter(None, map(text, _CONTEXT_KEYS))),
        text("systemMessage"),
        changed_input=None if blocks else changed,
        changed_output=streams,
        unused=tuple(unused),
    )


def _streams(value: object) -> tuple[str, str]:
    if isinstance(value, dict) and isinstance(value.get("stdout"), str):
        stdout, stderr = value["stdout"], str(value.get("stderr") or "")
    else:
        stdout, stderr = value if isinstance(value, str) else json.dumps(value), ""
    return stdout[:_OUTPUT_CHARACTERS], stderr[:_OUTPUT_CHARACTERS]
