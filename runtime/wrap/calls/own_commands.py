"""The commands that a program runs by itself, such as git to describe the repository."""

import re
from collections import deque

from fumehood.runtime.gate import InternalRequest
from fumehood.sandbox import Mount, Streams, within

from ..outer.channels import Invocation
from ..program import Context
from .commands import Command

# What it runs by itself, to describe the repository.
_GIT_QUERIES = re.compile(
    r"status|log|rev-parse|rev-list|ls-files|diff|show-ref|symbolic-ref|check-ignore|merge-base"
    r"|for-each-ref"
)
_GIT_LISTINGS = frozenset({"--list", "--get", "--get-all", "get-url", "list", "--show-current"})
_HARMLESS_SETTING = re.compile(r"(?i)(?:color\.\w+|core\.quotepath)=\w*")
_OWN_SECONDS = 120


def run_git(context: Context, invocation: Invocation) -> int:
    """A query is the program's own work, to which `run` rules do not apply."""
    words, options = deque(invocation.arguments), list[str]()
    while words and words[0].startswith("-"):
        option = [words.popleft()]
        option += [words.popleft()] if option[0] in ("-c", "-C") and words else []
        is_harmless = option[0] == "-c" and _HARMLESS_SETTING.fullmatch(option[-1])
        options += option if is_harmless or option[0] in ("-C", "--no-optional-locks") else []
    is_listing = words and words[0] in ("config", "remote", "worktree", "branch")
    if words and (_GIT_QUERIES.fullmatch(words[0]) or (is_listing and _GIT_LISTINGS & set(words))):
        return run_own(context, invocation, ("git", *options, *words), f"git {words[0]}", None)
    argv, streams = ("git", *invocation.arguments), Streams(invocation.write, invocation.error)
    command = Command(argv, streams, invocation.cwd, None)
    return context.commands.run(command, invocation.stop).status


def run_own(
    context: Context,
    invocation: Invocation,
    argv: tuple[str, ...],
    label: str,
    tool: str | None,
    *mounts: Mount,
) -> int:
    streams = Streams(invocation.write, invocation.error)
    if not within(invocation.cwd, context.gate.root):
        return 128
    context.attribution.check_no_login(*argv)
    request = InternalRequest(argv, streams, _OWN_SECONDS, tool, label=label, cwd=invocation.cwd)
    return context.attribution.gate(None, mounts).call(request).exit_code
