"""Which MCP servers Claude Code is given. It gets each as a command that leads to fumehood."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fumehood.sandbox import leads_through

from ...installed import has_own_servers
from ...outer.sandbox import SHIMS
from ...program import Context
from .plugins import Plugin
from .sources import MANAGED, Json, Layer, Sources, part, texts

if TYPE_CHECKING:
    from ...mcp import McpServers

CHANNEL = "fumehood-mcp"
_Found = tuple[str, object, str, str, Plugin | None]


def find_servers(
    context: Context,
    sources: Sources,
    plugins: Sequence[Plugin],
    agent_of: Callable[[Mapping[str, Any]], str | None],
) -> "McpServers | None":
    is_exclusive = os.path.exists(f"{MANAGED}/managed-mcp.json")
    is_strict = is_exclusive or sources.options.has("--strict-mcp-config")
    disabled = texts(sources.project.get("disabledMcpServers"))
    found = [
        one
        for one in _declared(sources, plugins, is_exclusive=is_exclusive, is_strict=is_strict)
        if (f"plugin:{one[4].name}:{one[0]}" if one[4] else one[0]) not in disabled
    ]
    if not found and (is_strict or not has_own_servers(context.gate.state.folder)):
        return None
    from ...mcp import Declared, McpServers

    declared = (
        Declared(n, s, Path(file), origin, p.whole if p else None)
        for n, s, file, origin, p in found
    )
    servers = McpServers(
        context, declared, with_own=not is_strict, agent_of=agent_of, lists_unasked=True
    )
    for name, server in list(servers.servers.items()):
        assert server.entry
        if not _is_permitted(
            sources, name, [server.entry.command, *server.entry.args], server.entry.url
        ):
            context.note(f"the MCP server {name} is left out: Claude Code's settings rule it out.")
            del servers.servers[name]
    return servers


def entries_of(servers: "McpServers | None") -> Json:
    """A plugin's tools have the names that they have outside."""
    entries = {}
    for name, server in servers.servers.items() if servers else ():
        plugin = server.plugin and server.plugin.name.removeprefix("plugin:")
        key = f"plugin_{plugin}_{name}" if plugin else name
        entries[key] = {"command": f"{SHIMS}/{CHANNEL}", "args": [name]}
    return entries


def _declared(
    sources: Sources, plugins: Sequence[Plugin], *, is_exclusive: bool, is_strict: bool
) -> Iterator[_Found]:
    def of(layer: Layer, document: Json | None = None) -> Iterator[_Found]:
        origin = "user" if layer.is_trusted else "workspace"
        for name, settings in part(
            layer.values if document is None else document, "mcpServers"
        ).items():
            yield name, settings, layer.file, origin, None

    if is_exclusive:
        yield from of(sources.layer("company", f"{MANAGED}/managed-mcp.json", ""))
        return
    for value in reversed(sources.options.values("--mcp-config")):
        yield from of(sources.named(value))
    if is_strict:
        return
    is_trusted = not leads_through(sources.state_file, sources.root)
    state = Layer("user", sources.state_file, sources.state, is_trusted, "")
    yield from of(state, sources.project) if sources.uses("local") else ()
    yield from of(state) if sources.uses("user") else ()
    for plugin in plugins:
        yield from ((n, s, plugin.folder, "plugin", plugin) for n, s in plugin.servers.items())
    if sources.uses("project"):
        documents = (sources.project, *(layer.values for layer in sources.layers))
        rejected = {name for one in documents for name in texts(one.get("disabledMcpjsonServers"))}
        layer = sources.layer("project", f"{sources.root}/.mcp.json", "")
        yield from (one for one in of(layer) if one[0] not in rejected)


def _is_permitted(sources: Sources, name: str, command: list[str], url: str) -> bool:
    """By `allowedMcpServers` and `deniedMcpServers`. Each file's allowlist must agree."""
    key = "serverUrl" if url else "serverCommand"

    def matches(rule: Json) -> bool:
        if key not in rule:
            return rule.get("serverName") == name
        return fnmatchcase(url, str(rule[key])) if url else rule[key] == command

    for layer in sources.trusted:
        allowed, denied = (layer.values.get(f"{kind}McpServers") for kind in ("allowed", "denied"))
        if isinstance(denied, list) and any(matches(part(rule)) for rule in denied):
            return False
        if isinstance(allowed, list):
            rules = [part(rule) for rule in allowed]
            if not any(map(matches, [rule for rule in rules if key in rule] or rules)):
                return False
    return True
