"""Which of Claude Code's settings and variables are passed on, and to whom.

Guarantees: no key here names a command, a file, a server or a secret.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from fumehood.approvals import shortened
from fumehood.policy.rule import ENV
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.preamble import Preamble
from fumehood.runtime.result import listed

from .sources import Sources, part


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PREFERENCES = _names("""
    model effortLevel modelSettings fastMode alwaysThinkingEnabled showThinkingSummaries theme tui
    viewMode verbose editorMode spinnerTipsEnabled syntaxHighlightingDisabled prefersReducedMotion
    showTurnDuration terminalProgressBarEnabled terminalTitleFromRename preferredNotifChannel
    autoCompactEnabled autoCompactWindow autoScrollEnabled promptSuggestionEnabled outputStyle
    respectGitignore todoFeatureEnabled awaySummaryEnabled showClearContextOnPlanAccept
    skipDangerousModePermissionPrompt skipAutoPermissionPrompt
""")
"""What the program sets in one run lasts, if it is among these or `STATE`."""
SETTINGS = PREFERENCES | _names("""
    language attribution includeCoAuthoredBy includeGitInstructions spinnerVerbs agent fallbackModel
    availableModels modelOverrides cleanupPeriodDays autoMemoryEnabled claudeMdExcludes autoMode
    skillOverrides skillListingMaxDescChars skillListingBudgetFraction disableSkillShellExecution
    disableBundledSkills disableAutoMode disableWorkflows companyAnnouncements promptCacheTtl
""")
NOT_FROM_A_WORKSPACE = _names("""
    cleanupPeriodDays autoMode skipDangerousModePermissionPrompt skipAutoPermissionPrompt
""")
OF_A_COMPANY = SETTINGS | _names("""
    forceLoginMethod forceLoginOrgUUID allowManagedPermissionRulesOnly claudeMd minimumVersion
    requiredMinimumVersion requiredMaximumVersion enforceAvailableModels
    strictPluginOnlyCustomization
""")
STATE = _names("""
    theme editorMode verbose autoCompactEnabled showTurnDuration preferredNotifChannel numStartups
    tipsHistory lastReleaseNotesSeen lastOnboardingVersion bypassPermissionsModeAccepted
    shiftEnterKeyBindingInstalled hasUsedBackslashReturn copyOnSelect oauthAccount migrationVersion
    hasSeenAutoDefaultNotice hasResetAutoModeOptInForDefaultOffer seenNotifications
    tipLifetimeShownCounts lastClawdEntranceVersion
""")
"""Of `.claude.json`."""
OF_A_PROJECT = _names("""
    hasCompletedProjectOnboarding projectOnboardingSeenCount hasClaudeMdExternalIncludesApproved
    hasClaudeMdExternalIncludesWarningShown
""")

_FOR_THE_PROGRAM = re.compile(
    r"""ANTHROPIC_(?:(?:DEFAULT_[A-Z]+|SMALL_FAST)_)?MODEL | ANTHROPIC_BETAS | API_TIMEOUT_MS
    | MAX_(?:THINKING|MCP_OUTPUT)_TOKENS | BASH_(?:(?:DEFAULT|MAX)_TIMEOUT_MS|MAX_OUTPUT_LENGTH)
    | DISABLE_(?:PROMPT_CACHING\w*|COST_WARNINGS|(?:AUTO_)?COMPACT|INTERLEAVED_THINKING)
    | ENABLE_(?:TOOL_SEARCH|PROMPT_CACHING_1H) | CLAUDE_AUTOCOMPACT_PCT_OVERRIDE
    | CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR
    | CLAUDE_CODE_(?:SUBAGENT_MODEL|EFFORT_LEVEL|MAX_(?:OUTPUT_TOKENS|RETRIES)|NO_FLICKER
        |SCROLL_SPEED|SYNTAX_HIGHLIGHT|AUTO_COMPACT_WINDOW|FILE_READ_MAX_OUTPUT_TOKENS
        |DISABLE_(?:TERMINAL_TITLE|MOUSE|ALTERNATE_SCREEN|AUTO_MEMORY|1M_CONTEXT|THINKING|CRON
            |ADAPTIVE_THINKING|EXPERIMENTAL_BETAS|BACKGROUND_TASKS|CLAUDE_MDS))""",
    re.VERBOSE,
)
_PLAIN = re.compile(r"[\w.,:/@\[\] -]{0,300}", re.ASCII)
_OF_THE_PROGRAM = re.compile(
    r"(?:ANTHROPIC|CLAUDE|OTEL|MCP)_\w+|DISABLE_(?:TELEMETRY|AUTOUPDATER|ERROR_REPORTING)"
)
_OF_THE_SANDBOX = re.compile(
    r"(?i)(?:https?|all|no)_proxy|NODE_EXTRA_CA_CERTS|SSL_CERT_\w+|\w+_CA_BUNDLE|HOME|TMPDIR"
)
_SECRET_NAME = re.compile(
    r"(?i)key|token|secret|passw|credential|auth(?!or(?!iz))|cookie|(?:^|_)(?:pat|pwd)$"
)
_SECRET_VALUE = re.compile(
    r"://[^\s/]*:[^\s/]*@|PRIVATE KEY|(?<![\w-])(?:sk[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-"
    r"|AKIA|eyJ)[\w-]{16,}"
)
_NO_SECRET = re.compile(r"(?i)\d{0,7}|true|false|[/~]\S*/\S*\.\w{1,5}")
_SHORTEST_REDACTED = 12


def picked(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys and value is not None}


class Variables(NamedTuple):
    """Where the settings' `env` goes."""

    program: dict[str, str]
    users: dict[str, str]
    """For commands and hooks."""
    workspaces: dict[str, str]
    """For commands, as if each began by exporting them."""


def variables_of(sources: Sources, gate: Gate, note: Callable[[str], object]) -> Variables:
    found, redactor = Variables({}, {}, {}), gate.state.redactor
    lock = gate.policies.current().locks.get(ENV)
    for name, value in os.environ.items():
        if _FOR_THE_PROGRAM.fullmatch(name) and _PLAIN.fullmatch(value):
            found.program[name] = value
    for layer in sources.layers:
        left_out: dict[str, list[str]] = {}
        for name, given in part(layer.values, "env").items():
            value, why = str(given).lower() if isinstance(given, bool) else str(given), ""
            is_plain = _NO_SECRET.fullmatch(value) or (value[0] == "/" and os.path.exists(value))
            is_named = _SECRET_NAME.search(name) and not is_plain
            if _FOR_THE_PROGRAM.fullmatch(name) and _PLAIN.fullmatch(value):
                found.program[name] = value
            elif is_named or _SECRET_VALUE.search(value) or redactor.text(value) != value:
                # Only the person's own file may choose what is redacted from a diff.
                if layer.is_trusted and len(value) >= _SHORTEST_REDACTED:
                    redactor.learn(name, value)
                if not (layer.is_trusted and _OF_THE_PROGRAM.fullmatch(name)):
                    why = "a secret stays outside; store it with `fumehood secret set`"
            elif _OF_THE_PROGRAM.fullmatch(name) or given is None:
                continue
            elif _OF_THE_SANDBOX.fullmatch(name):
                why = "a sandbox has its own; set it in the shell that starts fumehood"
            elif layer.is_hidden or (lock and layer.kind != "company" and layer.is_trusted):
                why = "the policy hides that file" if layer.is_hidden else f"{lock} locks `env`"
            elif not (why := _problem(name, value)):
                found.workspaces.pop(name, None)
                (found.users if layer.is_trusted else found.workspaces)[name] = value
            left_out.setdefault(why, []).append(shortened(name, 60))
        for why, names in left_out.items():
            if why:
                note(f"{listed(names)} of {layer.file} is left out: {why}.")
    return found


def _problem(name: str, value: str) -> str:
    try:
        Preamble.checked(None, {name: value}, "/")
    except FumehoodError as error:
        return str(error)
    return ""
