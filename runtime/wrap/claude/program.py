"""Claude Code as a wrapped program."""

import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from fumehood.policy import ReadAccess
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.state.policies import user_home
from fumehood.sandbox import COPIED_FOLDERS, SYSTEM_FOLDERS, top_of, within

from ..outer.model_proxy import PLACEHOLDER
from ..outer.sandbox import package_of, show_program
from ..program import MODEL_URL, Context, Launch, Program
from .config import write_config
from .copies import Copies
from .hooks import Hooks
from .instructions import Instructions
from .mentions import SUGGEST, Mentions, mentions_in
from .messages import Messages, scripted_reply
from .shell import Shell

_ELSEWHERE = "it would run outside this sandbox"
_UNWRAPPED = {
    "--bare": "it skips the hooks by which edits pass the gate",
    "--add-dir": "a run has one workspace; allow reading that folder in the policy",
    **dict.fromkeys(("-w", "--worktree", "--tmux"), "make the worktree first, and start there"),
    **dict.fromkeys(("--bg", "--background", "--cloud", "--teleport", "--desktop"), _ELSEWHERE),
    **dict.fromkeys(("--remote-control", "--environment", "--ide", "--chrome"), _ELSEWHERE),
}


class Claude(Program):
    """See `Program`."""

    name, key, url_variable = "claude", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"
    install = "install Claude Code, as its own documentation says"
    api_url = login_url = "https://api.anthropic.com"
    login_requests = (
        "POST platform.claude.com/v1/oauth/token",
        "GET platform.claude.com/v1/oauth/hello",
        *(f"GET api.anthropic.com/api/oauth/{p}" for p in ("profile", "usage", "claude_cli/roles")),
        "GET api.anthropic.com/api/hello",
    )
    dialect = Messages()

    def base_url(self, given: str | None, arguments: Sequence[str]) -> str | None:
        return given and given.rstrip("/").removesuffix("/v1")

    def trial(self, file: str, line: str) -> tuple[Sequence[str], list[bytes]]:
        calls = {"Write": {"file_path": file, "content": "x"}, "Bash": {"command": line}}
        blocks: list[dict[str, Any]]
        blocks = [{"type": "tool_use", "name": name, "input": calls[name]} for name in calls]
        return ("-p", "go"), list(map(scripted_reply, [*blocks, {"type": "text", "text": "Done."}]))

    def prepare(self, context: Context, arguments: Sequence[str]) -> Launch:
        for word in takewhile(lambda word: word != "--", arguments):
            if why := _UNWRAPPED.get(option := word.partition("=")[0]):
                raise FumehoodError(f"claude's {option} cannot be used here: {why}")
        skeleton, config = context.skeleton, f"{user_home()}/.claude"
        _cover(context)
        skeleton.bind(config, context.private)
        variables = {
            "ANTHROPIC_BASE_URL": MODEL_URL,
            "CLAUDE_CONFIG_DIR": config,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "USE_BUILTIN_RIPGREP": "0",
            **({} if context.upstream.takes_login else {"ANTHROPIC_API_KEY": PLACEHOLDER}),
        }
        write_config(context, variables)
        instructions = Instructions(context, mentions_in)
        instructions.copy_users()
        instructions.copy_down_to(context.gate.root)
        copies = Copies(context, instructions)
        shell, mentions = Shell(context, copies, {}), Mentions(context, copies)
        hooks = Hooks(context, instructions, copies, shell, mentions, lambda *_: False)
        mentions.prepare("\n".join(arguments))

        def on_request(request: Mapping[str, Any]) -> None:
            has_bash = any(tool.get("name") == "Bash" for tool in request.get("tools") or ())
            if has_bash and not hooks.has_fired:
                raise context.misfit("it does not call the hooks of its managed settings")

        program = show_program(skeleton, context.executable, package_of(context.executable))
        shell.shims[SUGGEST] = mentions.suggest
        return Launch(
            (program, *arguments),
            variables,
            shell.shims,
            hooks.serve,
            on_request,
            lambda line: mentions.prepare(line.decode(errors="replace")),
            hooks.pages.serve,
        )


def _cover(context: Context) -> None:
    """Make room for a copy of whatever a call may read, and for a repository."""
    gate, skeleton = context.gate, context.skeleton
    for pattern in ReadAccess(gate.policies.current(), gate.chain()).granted:
        is_system = any(within(pattern.prefix, f) for f in (*SYSTEM_FOLDERS, *COPIED_FOLDERS))
        if not is_system and os.path.exists(place := pattern.prefix):
            skeleton.cover(place if os.path.isdir(place) else os.path.dirname(place))
    if top_of(gate.root):
        for name in ("objects", "refs"):
            skeleton.make_folder(f"{gate.root}/.git/{name}")
        skeleton.write(f"{gate.root}/.git/HEAD", b"ref: refs/heads/unknown\n")
