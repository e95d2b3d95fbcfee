"""Claude Code's settings inside its sandbox, made from an allowlist at each start."""

import json
from collections.abc import Mapping
from typing import Any

from fumehood.runtime.state.policies import user_home

from ..outer.model_proxy import PLACEHOLDER
from ..outer.sandbox import SHIMS
from ..program import CONTROL_URL, Context
from .hooks import EVENTS, PASSED_BY_THE_GATE
from .mentions import SUGGEST
from .shell import PREFIX

_MANAGED = "/etc/claude-code"
_WEEK = 7 * 86400  # A hook waits for as long as a question does.
_UNWRAPPED_TOOLS = ("EnterWorktree", "ExitWorktree", "LSP")


def managed_settings(variables: Mapping[str, str]) -> dict[str, Any]:
    """No other settings can override these."""
    hook = {"type": "http", "url": CONTROL_URL, "timeout": _WEEK, "onFailure": "block"}
    return {
        "allowManagedHooksOnly": True,
        "hooks": {event: [{"hooks": [hook]}] for event in EVENTS},
        "env": {**variables, "CLAUDE_CODE_SHELL_PREFIX": f"{SHIMS}/{PREFIX}"},
        "permissions": {"ask": PASSED_BY_THE_GATE, "deny": _UNWRAPPED_TOOLS},
        "fileSuggestion": {"type": "command", "command": f"{SHIMS}/{SUGGEST}"},
        "skipWebFetchPreflight": True,
        "sandbox": {"enabled": False},
    }


def write_config(context: Context, variables: Mapping[str, str]) -> None:
    skeleton, config = context.skeleton, f"{user_home()}/.claude"
    managed = skeleton.bind(_MANAGED, writable=False) / "managed-settings.json"
    managed.write_text(json.dumps(managed_settings(variables)))
    state = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [PLACEHOLDER[-20:]], "rejected": []},
        "projects": {context.gate.root: {"hasTrustDialogAccepted": True}},
    }
    skeleton.write(f"{config}/.claude.json", json.dumps(state).encode())
