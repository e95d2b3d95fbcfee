"""The commands that a program runs by itself, such as git to describe the repository."""

import re
from collections import deque

from fumehood.runtime.gate import InternalRequest
from fumehood.sandbox import Mount, Streams, within

from ..outer.channels import Invocation
from ..program import Context

# What it runs by itself, to describe the repository.
_GIT_QUERY = re.compile(
    r"(?:status|log|rev-parse|rev-list|ls-files|diff|show-ref|check-ignore|merge-base|for-each-ref)"
    r"(?: .*)?|config [\w.-]+|symbolic-ref(?: -\S+)* \S+|remote(?: -v)?|--version"
    r"|(?:config|remote|worktree|branch) (?:.* )?(?:(?:--)?list|--get|get-url|--show-current)\b.*",
    re.DOTALL,
)
_GIT_FAILED = 128
_HARMLESS_SETTING = re.compile(r"(?i)(?:color\.\w+|core\.quotepath)=\w*")
_OWN_SECONDS = 120


def run_git(context: Context, invocation: Invocation) -> int:
    """Only a query is run, and `run` rules do not apply to it. The program's own snapshots and
    clones are no work on the workspace."""
    words, options = deque(invocation.arguments), list[str]()
    while words and words[0].startswith("-") and words[0] != "--version":
        option = [words.popleft()]
        option += [words.popleft()] if option[0] in ("-c", "-C") and words else []
        is_harmless = option[0] == "-c" and _HARMLESS_SETTING.fullmatch(option[-1])
        options += option if is_harmless or option[0] in ("-C", "--no-optional-locks") else []
    if not (_GIT_QUERY.fullmatch(" ".join(words)) and within(invocation.cwd, context.gate.root)):
        return _GIT_FAILED
    return run_own(context, invocation, ("git", *options, *words), f"git {words[0]}", None)


def run_own(
    context: Context,
    invocation: Invocation,
    argv: tuple[str, ...],
    label: str,
    tool: str | None,
    *mounts: Mount,
) -> int:
    streams = Streams(invocation.write, invocation.error)
    context.attribution.check_no_login(*argv)
    request = InternalRequest(argv, streams, _OWN_SECONDS, tool, label=label, cwd=invocation.cwd)
    return context.attribution.gate(None, mounts).call(request).exit_code
