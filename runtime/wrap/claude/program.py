"""Claude Code as a wrapped program."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fumehood.policy import ReadAccess
from fumehood.runtime.gate import Gate
from fumehood.sandbox import COPIED_FOLDERS, SYSTEM_FOLDERS, top_of, within

from ..outer.sandbox import package_of, show_program
from ..program import Context, Launch, Program
from .config.api_key import ApiKey
from .config.assemble import Config
from .config.options import Options
from .config.sources import Sources
from .copies import Copies
from .hooks import Hooks
from .instructions import Instructions
from .mentions import SUGGEST, Mentions
from .messages import Messages, scripted_reply
from .shell import PRELUDES, Shell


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

    def configure(self, gate: Gate, arguments: Sequence[str]) -> None:
        self._sources = Sources(gate, Options(arguments))
        self._key = ApiKey(self._sources, gate)

    def base_url(self, given: str | None, arguments: Sequence[str]) -> str | None:
        url, configured = (u and u.rstrip("/").removesuffix("/v1") for u in (given, self._key.url))
        self._is_configured = url in (None, configured or self.api_url)
        return url or configured

    def chosen_key(self, usual: str) -> str:
        return self._key.find(usual, is_configured=self._is_configured)

    def credentials(self, key: str) -> Mapping[str, str]:
        return self._key.headers(key)

    def trial(self, file: str, line: str) -> tuple[Sequence[str], list[bytes]]:
        calls = {"Write": {"file_path": file, "content": "x"}, "Bash": {"command": line}}
        blocks: list[dict[str, Any]]
        blocks = [{"type": "tool_use", "name": name, "input": calls[name]} for name in calls]
        arguments = ("-p", "go", "--setting-sources=", "--strict-mcp-config")
        return arguments, list(map(scripted_reply, [*blocks, {"type": "text", "text": "Done."}]))

    def prepare(self, context: Context, arguments: Sequence[str]) -> Launch:
        _cover(context)
        instructions = Instructions(context)
        config = Config(context, self._sources, instructions)
        copies = Copies(context, instructions)
        shell = Shell(context, copies, config.env.workspaces, config.env.users)
        mentions = Mentions(context, copies, config.rules.denies_reading)
        hooks = Hooks(
            context, instructions, copies, shell, mentions, config.rules, config.before_tool
        )
        config.calls.is_unsettled = hooks.is_unsettled
        mentions.prepare("\n".join(arguments))

        def on_request(request: Mapping[str, Any]) -> None:
            has_bash = any(tool.get("name") == "Bash" for tool in request.get("tools") or ())
            if has_bash and not hooks.has_fired:
                raise context.misfit("it does not call the hooks of its managed settings")

        program = show_program(context.skeleton, context.executable, package_of(context.executable))
        shell.shims |= {SUGGEST: mentions.suggest, **config.channels}
        return Launch(
            (program, *config.arguments),
            config.variables,
            {name: config.watching(handler) for name, handler in shell.shims.items()},
            config.watching(hooks.serve),
            config.watching(on_request),
            lambda line: mentions.prepare(line.decode(errors="replace")),
            hooks.pages.serve,
            preludes=PRELUDES,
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
