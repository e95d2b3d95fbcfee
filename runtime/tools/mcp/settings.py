"""Finds, adds and removes the configured MCP servers. Nothing here starts one."""

import fcntl
import hashlib
import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.policy import Subject
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.judging.approved import check_approved
from fumehood.runtime.host.atomic import replace_file
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.fields.keys import other_keys
from fumehood.runtime.skills.installed.plugins import active_plugins
from fumehood.runtime.skills.plugins.layout import SERVER_KEYS
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import PathLike, places, workspace_at

from .entry import Entry, parsed_entry

MAX_BYTES = 1 << 20
MAX_SERVERS = 100
_OWN_FILE = "mcp.json"
_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")


@frozen
class McpServer:
    """A configured server. `entry` is None if its settings cannot be read."""

    name: str
    file: Path
    origin: str
    """`user`, `plugin` or `workspace`."""
    target: str = ""
    """Its command, or its URL."""
    problem: str | None = None
    """Why it cannot be used."""
    entry: Entry | None = field(default=None, repr=False)
    plugin: Skill | None = field(default=None, repr=False)

    @property
    def subjects(self) -> tuple[Subject, ...]:
        """Its subjects in a chain. Any change to its entry makes a new subject, with no grants."""
        text = self.entry.model_dump_json() if self.entry else ""
        source = self.plugin.source if self.plugin else str(self.file)
        own = Subject(f"mcp:{self.name}", source, hashlib.sha256(text.encode()).hexdigest())
        return (*self.plugin.subjects, own) if self.plugin else (own,)


def server_name(text: str) -> str:
    return "-".join(text.lower().split())


def parse_server(name: str, settings: object, file: Path, origin: str) -> McpServer:
    server = McpServer(server_name(name), file, origin)
    try:
        if not _NAME.fullmatch(server.name):
            raise ValueError("a name is up to 64 letters, digits, dots, dashes and underscores")
        entry = parsed_entry(settings)
    except ValueError as error:
        return replace(server, problem=f"{file}: {shortened(name, 64)}: {error}")
    problem = "it is disabled" if entry.disabled else None
    if entry.is_fumehood and not problem:  # A project names it for its other agents.
        problem = "it is fumehood itself"
    return replace(server, target=entry.target, problem=problem, entry=entry)


def find_servers(root: str, state: Path) -> list[McpServer]:
    """The first of a name wins, so neither a plugin nor a workspace can shadow the user's."""
    own = state / _OWN_FILE
    # Whoever can change the workspace could write this symlink's target.
    is_exposed = own.is_symlink() and own.resolve().is_relative_to(root)
    every = [*_in_file(own, "workspace" if is_exposed else "user"), *_of_plugins(state)]
    every += _in_file(Path(root, ".mcp.json"), "workspace")
    if every and every[0].file == own and not every[0].name:
        why = f"{own} cannot be read, and may have this name"
        return [every[0], *(replace(s, problem=s.problem or why) for s in every[1:])]
    first = {server.name: server for server in reversed(every)}
    return [
        s
        if first[s.name] is s or s.problem
        else replace(s, problem=f"the one in {first[s.name].file} has this name")
        for s in every
    ]


def _of_plugins(state: Path) -> Iterator[McpServer]:
    for active in active_plugins(state):
        plugin = replace(active.plugin, chosen=False)
        for name, settings in active.layout.servers.items():
            server = replace(parse_server(name, settings, plugin.folder, "plugin"), plugin=plugin)
            if not server.problem and (unmet := other_keys(settings, SERVER_KEYS)[1]):
                why = f"fumehood cannot obey {unmet[0]} of {server.name} in {plugin.name}"
                server = replace(server, problem=why, entry=None)
            yield server


def _in_file(file: Path, origin: str) -> Iterator[McpServer]:
    try:
        entries = _entries(_document(file), file)
    except FumehoodError as error:
        yield McpServer("", file, origin, problem=str(error))
        return
    for name, settings in entries.items():
        yield parse_server(name, settings, file, origin)


def _document(file: Path) -> dict[str, Any]:
    try:
        fd = os.open(file, os.O_RDONLY | os.O_NONBLOCK)  # A planted pipe must not hang this.
        try:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise FumehoodError(f"{file} is not an ordinary file")
            data = os.read(fd, MAX_BYTES + 1)
        finally:
            os.close(fd)
        if len(data) > MAX_BYTES:
            raise FumehoodError(f"{file} is larger than {MAX_BYTES >> 20} MiB")
        document = json.loads(data) if data.strip() else {}
    except FileNotFoundError:
        if file.is_symlink():
            raise FumehoodError(f"{file} is a link that leads nowhere") from None
        return {}
    except OSError as error:
        raise FumehoodError(f"{file} cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise FumehoodError(f"{file}:{error.lineno}: not valid JSON: {error.msg}") from None
    except UnicodeError:
        raise FumehoodError(f"{file} is not UTF-8") from None
    except (RecursionError, ValueError):
        raise FumehoodError(f"{file} is nested too deeply, or has too long a number") from None
    if not isinstance(document, dict):
        raise FumehoodError(f"{file} must hold an object with `mcpServers`")
    if document.get("version", 1) not in (1, "1"):
        raise FumehoodError(f"{file} has a `version` other than 1", fix="upgrade fumehood")
    return document


def _entries(document: dict[str, Any], file: Path) -> dict[str, Any]:
    is_empty = not document.keys() - {"version"}
    entries = document.setdefault("mcpServers", {} if is_empty else None)
    if not isinstance(entries, dict):
        raise FumehoodError(f"{file} must hold an object with `mcpServers`")
    if len(entries) > MAX_SERVERS:
        raise FumehoodError(f"{file} has more than {MAX_SERVERS} servers")
    return entries


@explained()
def list_servers(workspace: PathLike = ".", *, home: PathLike | None = None) -> list[McpServer]:
    """The user's, plugins' and workspace's servers. An unreadable file is one with no name."""
    return find_servers(workspace_at(workspace), places(home)[0])


def add_server(
    name: str,
    command: Sequence[str] = (),
    *,
    url: str | None = None,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    cwd: PathLike | None = None,
    home: PathLike | None = None,
) -> McpServer:
    """Add a server to the user's own `mcp.json`."""
    if isinstance(command, str):
        raise FumehoodError("a server's command is a list of words")
    parts = {
        "command": command and command[0],
        "args": list(command[1:]),
        "env": dict(env or {}),
        "cwd": cwd and os.path.abspath(os.path.expanduser(cwd)),
        "url": url,
        "headers": dict(headers or {}),
    }
    settings = {key: value for key, value in parts.items() if value}
    server = parse_server(name, settings, places(home)[0] / _OWN_FILE, "user")
    if server.problem:
        raise FumehoodError(server.problem.removeprefix(f"{server.file}: "))

    with explained():
        state, user_policy = places(home)
        check_approved(Policies(str(state), user_policy, {}).current(), server.subjects)

    def add(entries: dict[str, Any]) -> None:
        if server.name in map(server_name, entries):
            fix = f"fumehood mcp remove {server.name}"
            raise FumehoodError(f"there is a server called {server.name} already", fix=fix)
        if len(entries) >= MAX_SERVERS:
            raise FumehoodError(f"there may be at most {MAX_SERVERS} servers")
        entries[server.name] = settings

    _edit(server.file, add)
    return server


def remove_server(name: str, *, home: PathLike | None = None) -> None:
    """Remove a server from the user's own `mcp.json`."""
    file = places(home)[0] / _OWN_FILE

    def remove(entries: dict[str, Any]) -> None:
        if not (keys := [key for key in entries if server_name(key) == server_name(name)]):
            raise FumehoodError(f"{file} has no server called {name!r}", fix="fumehood mcp list")
        for key in keys:
            del entries[key]

    _edit(file, remove)


@explained()
def _edit(file: Path, change: Callable[[dict[str, Any]], None]) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(file.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        document = {"version": 1} | _document(file)
        change(_entries(document, file))
        data = json.dumps(document, indent=2).encode() + b"\n"
        if len(data) > MAX_BYTES:
            raise FumehoodError(f"{file} would be larger than {MAX_BYTES >> 20} MiB")
        replace_file(file.resolve(), data)
