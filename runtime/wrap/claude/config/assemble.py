"""Puts Claude Code's configuration together, in the skeleton.

Guarantees: the program sees no settings file of the host or the workspace, only what these modules
have let through; and its hooks, shell prefix and MCP servers are set where nothing overrides them.
"""

import hashlib
import json
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from fumehood.approvals import Item
from fumehood.policy import Subject
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.skills import Skill
from fumehood.runtime.tools.files.access import CallFailedError, read_file
from fumehood.sandbox import leads_through

from ...outer.channels import Handler
from ...outer.model_proxy import PLACEHOLDER
from ...outer.sandbox import SHIMS
from ...program import CONTROL_URL, MODEL_URL, Context
from ..hooks import EVENTS, MATCHERS, PASSED_BY_THE_GATE
from ..instructions import FrontMatter, Instructions
from ..mentions import SUGGEST
from ..shell import PREFIX
from . import allowlist, declared_hooks, servers
from .allowlist import picked
from .declared_hooks import STATUS_LINE, WEEK, DeclaredHooks, Owner
from .documents import bytes_at, document_at
from .hook_calls import HookCalls
from .kept import keep_history, keep_preferences
from .login import Login
from .options import FILES
from .plugins import Plugin, give_plugins
from .rules import DONT_ASK, Rules
from .sources import MANAGED, Json, Sources, part

_UNWRAPPED_TOOLS = ("EnterWorktree", "ExitWorktree", "LSP")
_FIXED = {
    "ANTHROPIC_BASE_URL": MODEL_URL,
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_FILE_CHECKPOINTING": "1",  # /rewind would restore only the copies.
    "CLAUDE_CODE_DISABLE_IN_PROCESS_SHELL_READS": "1",  # Its `cat` would find only copies.
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
    "ENABLE_CLAUDEAI_MCP_SERVERS": "false",
    "USE_BUILTIN_RIPGREP": "0",
    "IS_SANDBOX": "1",
    **dict.fromkeys(("MCP_TIMEOUT", "MCP_TOOL_TIMEOUT"), str(WEEK * 1000)),
}
_MOST_USES = 200
T = TypeVar("T")
R = TypeVar("R")


class Config:
    """One run's. `variables` and `arguments` are the program's, and `channels` serve it."""

    def __init__(self, context: Context, sources: Sources, instructions: Instructions) -> None:
        self._context, self._sources, skeleton = context, sources, context.skeleton
        skeleton.cover(sources.config)
        self._managed = skeleton.bind(MANAGED, writable=False)
        self._agents = OrderedDict[str, str]()
        self.rules = Rules(sources, context.note)
        self.env = allowlist.variables_of(sources, context.gate, context.note)
        self.login = Login(context, sources) if context.upstream.takes_login else None
        self.variables = self.env.program | _FIXED | {"CLAUDE_CONFIG_DIR": sources.config}
        self.variables |= self.login.variables if self.login else {"ANTHROPIC_API_KEY": PLACEHOLDER}
        keep_history(context, sources)
        self._write_preferences()

        instructions.copy_users()
        instructions.copy_down_to(sources.root)
        plugins = give_plugins(context, sources, instructions)
        self.variables["CLAUDE_CODE_PLUGIN_DIRS"] = ":".join(plugin.folder for plugin in plugins)
        self._hooks = DeclaredHooks(context.note, self._influence)
        status_line = self._declare_hooks(plugins, instructions.take_hooks())
        self.servers = servers.find_servers(context, sources, plugins, self._agent_of)
        self.calls = HookCalls(context, self._hooks.hooks, self.rules, self.env.users)
        self.channels: dict[str, Handler] = {declared_hooks.CHANNEL: self.calls.serve}
        self.channels |= {servers.CHANNEL: self.servers.serve} if self.servers else {}

        # With this file, the program starts no other server: not a subagent's, nor a plugin's.
        self._give("managed-mcp.json", {"mcpServers": servers.entries_of(self.servers)})
        self._give("managed-settings.json", self._managed_settings() | status_line)
        if (text := bytes_at(f"{MANAGED}/CLAUDE.md")) is not None:
            self._give("CLAUDE.md", text)
        given = self._given_settings()
        filler = f"--settings={self._give('given-settings.json', given)}"
        self.arguments = sources.options.rewritten(filler, self._value_for)
        self.arguments[:0] = [filler] if given else []

    def _give(self, name: str, content: Json | bytes) -> str:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (self._managed / name).write_bytes(self._context.gate.state.redactor.redact(data))
        return f"{MANAGED}/{name}"

    def _write_preferences(self) -> None:
        context, sources, config = self._context, self._sources, self._sources.config
        users = next((one.values for one in sources.layers if one.kind == "user"), {})
        users = picked(users, allowlist.SETTINGS)
        keep_preferences(context, f"{config}/settings.json", users, allowlist.PREFERENCES, {})
        fixed = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [PLACEHOLDER[-20:]], "rejected": []},
            "projects": {
                sources.root: {"hasTrustDialogAccepted": True}
                | picked(sources.project, allowlist.OF_A_PROJECT)
            },
        }
        state = picked(sources.state, allowlist.STATE)
        keep_preferences(context, f"{config}/.claude.json", state, allowlist.STATE, fixed)
        try:
            if bindings := document_at(file := f"{config}/keybindings.json", is_own=False):
                context.skeleton.write(file, json.dumps(picked(bindings, ["bindings"])).encode())
        except FumehoodError as error:
            context.note(f"left out: {error}")

    def _given_settings(self) -> Json:
        """What overrides the user's settings, short of their company's."""
        values: Json = {}
        for layer in (one for one in self._sources.layers if one.kind not in ("user", "company")):
            barred = () if layer.is_trusted else allowlist.NOT_FROM_A_WORKSPACE
            values |= picked(layer.values, allowlist.SETTINGS.difference(barred))
        mode = "default" if self.rules.mode == DONT_ASK else self.rules.mode
        return values | ({"permissions": {"defaultMode": mode}} if mode else {})

    def _managed_settings(self) -> Json:
        own = {"type": "http", "url": CONTROL_URL, "timeout": WEEK, "onFailure": "block"}
        ours = {event: {"hooks": [own], **MATCHERS.get(event, {})} for event in EVENTS}
        hooks, rules = self._hooks.settings, self.rules.lists
        return picked(self._sources.company, allowlist.OF_A_COMPANY) | {
            "allowManagedHooksOnly": True,
            "hooks": hooks | {event: [ours[event], *hooks.get(event, ())] for event in EVENTS},
            "env": {
                **{k: v for k, v in self.variables.items() if k != "CLAUDE_CODE_OAUTH_TOKEN"},
                "CLAUDE_CODE_SHELL_PREFIX": f"{SHIMS}/{PREFIX}",
            },
            "permissions": {
                "allow": rules["allow"],
                "ask": [*PASSED_BY_THE_GATE, *rules["ask"]],
                "deny": [*_UNWRAPPED_TOOLS, *rules["deny"]],
                **self.rules.switches,
            },
            "fileSuggestion": {"type": "command", "command": f"{SHIMS}/{SUGGEST}"},
            "skipWebFetchPreflight": True,
            "sandbox": {"enabled": False},
        }

    def _value_for(self, option: str, value: str) -> str:
        if option == "--permission-mode" and value == DONT_ASK:
            return "default"
        if option not in FILES or value.lstrip().startswith("{"):
            return value
        path, gate = os.path.abspath(os.path.join(self._sources.root, value)), self._context.gate
        try:
            data = read_file(gate, path) if leads_through(path, gate.root) else bytes_at(path)
        except (FileNotFoundError, IsADirectoryError):
            data = None
        if data is None:
            raise FumehoodError(f"{option}: there is no file {path}")
        return self._give(option.lstrip("-"), data)

    def _owner(self, file: str, content: object, *, is_trusted: bool) -> Owner:
        """A workspace's hooks act as the agent only if the person has trusted that workspace."""
        if is_trusted or self._sources.trusts_workspace:
            return Owner(file, is_trusted=is_trusted)
        digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
        return Owner(file, partial(Subject, "plugin:workspace", file, f"sha256:{digest}"))

    def _declare_hooks(self, plugins: list[Plugin], front_matter: list[FrontMatter]) -> Json:
        """Returns the setting for the status line."""
        sources, hooks, company = self._sources, self._hooks, self._sources.company
        is_off = sources.own("disableAllHooks") is True or sources.options.has("--safe-mode")
        is_off |= company.get("allowManagedHooksOnly") is True
        are_workspaces_off, line = False, None
        for layer in reversed(sources.layers):
            are_workspaces_off |= layer.values.get("disableAllHooks") is True
            is_skipped = is_off or (are_workspaces_off and not layer.is_trusted)
            if company.get("disableAllHooks") is True or (is_skipped and layer.kind != "company"):
                continue
            content = picked(layer.values, ("hooks", STATUS_LINE))
            owner = self._owner(layer.file, content, is_trusted=layer.is_trusted)
            hooks.add(content.get("hooks"), owner)
            if not line and (given := part(content, STATUS_LINE)).get("command"):
                line = hooks.status_line(given, owner)
        for plugin in () if is_off else plugins:
            owner = Owner(plugin.folder, partial(getattr, plugin, "whole"))
            for events in plugin.hooks:
                hooks.add(events, owner)
        for one in () if is_off else (*front_matter, *self._agents_given()):
            is_trusted = not leads_through(one.file, sources.root)
            own = self._owner(one.file, one.hooks, is_trusted=is_trusted)
            owner = Owner(
                one.file, one.load or own.subject, not one.load and is_trusted, one.applies
            )
            hooks.add(one.hooks, owner, of_agent=not one.load)
        return {STATUS_LINE: line} if line else {}

    def _agents_given(self) -> list[FrontMatter]:
        if (value := self._sources.options.last("--agents")) is None:
            return []
        layer = self._sources.named(value)
        file = layer.file if layer.file.startswith("/") else "/--agents"
        hooks = {name: part(agent, "hooks") for name, agent in layer.values.items()}
        return [FrontMatter.of_agent(file, [name], one) for name, one in hooks.items() if one]

    def _influence(self, owner: Owner) -> None:
        if subject := owner.subject and owner.subject():
            subjects = subject.subjects if isinstance(subject, Skill) else [subject]
            self._context.gate.influence(subjects)

    def watching(self, serve: Callable[[T], R]) -> Callable[[T], R]:
        """The program may have renewed its login at any time."""

        def watched(given: T) -> R:
            if self.login:
                self.login.watch()
            return serve(given)

        return watched

    def before_tool(self, agent: str, event: Mapping[str, Any]) -> None:
        tool, given = str(event.get("tool_name")), part(event.get("tool_input"))
        self.rules.check(tool, given)
        if tool == "WebFetch":
            self.calls.guard_fetch(dict(event))
            if self.rules.is_asked(tool, given):
                self._confirm_fetch(agent, str(given.get("url")))
        elif tool.startswith("mcp__"):
            self._agents[str(event.get("tool_use_id"))] = agent
            if len(self._agents) > _MOST_USES:
                self._agents.popitem(last=False)
        elif self.servers and "McpResource" in tool:
            self.servers.influence(
                name if (name := given.get("server")) in self.servers.names else None
            )

    def _confirm_fetch(self, agent: str, url: str) -> None:
        """The program's own prompt would come after the page was fetched."""
        item = Item("tool", "fetch", 'settings  "Your settings for Claude Code ask about this."')
        gate = self._context.attribution.gate(agent)
        if refusal := gate.confirm(f"fetch {url}", b"", {item: None}):
            raise CallFailedError(refusal)

    def _agent_of(self, meta: Mapping[str, Any]) -> str | None:
        return self._agents.pop(str(meta.get("claudecode/toolUseId")), None)
