"""Codex's `mcp_servers`. It is told only their names, and reaches each through fumehood."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fumehood.runtime.skills import Skill

from ..installed import has_own_servers
from ..outer.channels import Handler
from ..program import Context
from .config import NAME, Config
from .exec_server.processes import MCP
from .settings import Table, config_folder, listed, table
from .threads import Threads
from .user_hooks import WEEK

_KEPT = ("enabled_tools", "disabled_tools", "required")


def serve_servers(
    context: Context, config: Config, plugins: Sequence[Skill], threads: Threads
) -> tuple[Table, Handler | None]:
    """Codex's settings for them, and what serves one."""
    entries = list(_entries(context, config, plugins))
    is_limited = "mcp_servers" in config.requirements
    if not entries and (is_limited or not has_own_servers(context.gate.state.folder)):
        return {}, None
    from ..mcp import Declared, McpServers

    declared = [Declared(one[0], _translated(one[1]), *one[2:]) for one in entries]
    servers = McpServers(
        context,
        declared,
        with_own=not is_limited,
        agent_of=lambda meta: threads.agent(meta.get("threadId")),
    )
    written = {name: entry for name, entry, *_ in reversed(entries)}
    common = {"command": MCP, "environment_id": NAME, "cwd": context.gate.root}
    common |= {"default_tools_approval_mode": "approve"}
    waits = {"startup_timeout_sec": WEEK, "tool_timeout_sec": WEEK}
    settings = {
        name: {k: v for k, v in written.get(name, {}).items() if k in _KEPT}
        | {"args": [name], **common, **waits}
        for name in servers.names
    }
    return settings, servers.serve


def _entries(
    context: Context, config: Config, plugins: Sequence[Skill]
) -> Iterator[tuple[str, Table, Path, str, Skill | None]]:
    sources: list[tuple[Table, Path, str, Skill | None]] = [
        (table(config.whole, "mcp_servers"), Path(config_folder(), "config.toml"), "user", None)
    ]
    for plugin in plugins:
        from fumehood.runtime.skills.plugins.layout import read_layout

        sources.append((read_layout(plugin.folder).servers, plugin.folder, "plugin", plugin))
    file = Path(context.gate.root, ".codex/config.toml")
    sources.append((table(config.projects, "mcp_servers"), file, "workspace", None))
    for servers, file, origin, owner in sources:
        for name, entry in servers.items():
            if not table(entry).get("enabled", True):
                continue
            if _company_allows(config.requirements, name, table(entry)):
                yield name, table(entry), file, origin, owner
            else:
                context.note(f"Codex's requirements.toml does not allow the MCP server {name}.")


def _company_allows(requirements: Table, name: str, entry: Table) -> bool:
    identity = table(requirements, "mcp_servers", name, "identity")
    is_listed = bool(identity) and all(entry.get(key) == value for key, value in identity.items())
    return is_listed or "mcp_servers" not in requirements


def _translated(entry: Table) -> Mapping[str, object]:
    """As in `.mcp.json`, where `${NAME}` is a secret's placeholder."""
    headers = table(entry, "headers") | table(entry, "http_headers")
    headers |= {name: f"${{{v}}}" for name, v in table(entry, "env_http_headers").items()}
    if variable := entry.get("bearer_token_env_var"):
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    named = (table(one).get("name", one) for one in listed(entry.get("env_vars")))
    env = {str(name): f"${{{name}}}" for name in named} | table(entry, "env")
    kept = {k: v for k, v in entry.items() if k in ("type", "command", "args", "cwd", "url")}
    return kept | {"env": env, "headers": headers}
