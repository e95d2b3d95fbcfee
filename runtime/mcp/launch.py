"""From a server's entry to the call that starts it.

Guarantees: `${NAME}` is filled in inside the sandbox, where a secret is a placeholder and the
host's variables are absent; and only the user's own file can have a folder of the host shown.
"""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fumehood import sandbox
from fumehood.sandbox import Mount, within

from ..errors import FumehoodError
from ..party import Party
from ..policies import user_home
from ..skills.outfit import plugin_variables
from .entry import VARIABLE, Entry
from .settings import McpServer

UNSET = "is not set in the sandbox"
_SECRET_NAME = re.compile(r"(?i)token|key|secret|password|authorization")
_SHORTEST_SECRET = 12


@dataclass(frozen=True, slots=True)
class Launch:
    party: Party
    line: str
    label: str | None = None
    """Set if the command is fumehood's own."""


def launch_of(server: McpServer, entry: Entry, root: str, state: Path) -> Launch:
    plugin, known = server._plugin, {"workspaceFolder": root, "CLAUDE_PROJECT_DIR": root}
    known |= plugin_variables(plugin) if plugin else {}
    if entry.url:
        return _courier(server, entry, known, state)
    command, folders, mounts = entry.command, list[Path | None](), tuple[Mount, ...]()
    cwd = _filled(entry.cwd, known)
    if server.origin == "user":
        command, cwd = (os.path.expanduser(text) for text in (command, cwd))
        folders = [_own_folder(cwd, root, state)] if os.path.isabs(cwd) else []
        mounts = _installation(command, root)
    elif plugin and cwd:
        cwd = os.path.join(plugin.folder, cwd)
    variables, assignments = _split(entry.env, known)
    words = [*assignments, *(_word(word, known) for word in (command, *entry.args))]
    party = Party(
        plugin,
        others=server._subjects[-1:],
        folders=tuple(filter(None, folders)),
        variables=variables,
        mounts=mounts,
    )
    return Launch(party, f"cd {_word(cwd, {})} && " * bool(cwd) + " ".join(words))


def written_secrets(entry: Entry) -> dict[str, str]:
    """Values that look like secrets, and stand in the entry itself."""
    query = dict(pair.partition("=")[::2] for pair in entry.url.partition("?")[2].split("&"))
    return {
        name: secret
        for name, value in (entry.env | entry.headers | query).items()
        if _SECRET_NAME.search(name) and "${" not in value and not value.startswith(("/", "~"))
        if len(secret := value.rpartition(" ")[2]) >= _SHORTEST_SECRET
    }


def _courier(server: McpServer, entry: Entry, known: Mapping[str, str], state: Path) -> Launch:
    """It has no use for the workspace, and so is spared the copy."""
    env = {f"MCP_HEADER_{n}": f"{k}: {v}" for n, (k, v) in enumerate(entry.headers.items())}
    variables, assignments = _split(env | {"MCP_QUERY": entry.url.partition("?")[2]}, known)
    variables["MCP_COURIER"] = Path(__file__).with_name("courier.py").read_text()
    (empty := state / "mcp" / "empty").mkdir(parents=True, exist_ok=True)
    party = Party(others=server._subjects, variables=variables, workspace=str(empty))
    line = " ".join([*assignments, 'python3 -I -c "$MCP_COURIER"'])
    return Launch(party, line, f"connect to {entry.target}")


def _own_folder(cwd: str, root: str, state: Path) -> Path | None:
    folder = os.path.realpath(cwd)
    if not os.path.isdir(folder):
        raise FumehoodError(f"its `cwd`, {cwd}, is not a folder")
    if within(folder, root):
        return None
    if within(os.path.abspath(cwd), root):  # A call could have planted that link.
        raise FumehoodError(f"its `cwd`, {cwd}, is a link that leaves the workspace")
    if within(user_home(), folder) or within(folder, str(state)):
        message = f"its `cwd`, {cwd}, would show it your home folder, or fumehood's state"
        raise FumehoodError(message, fix="name the server's own folder")
    return Path(folder)


def _installation(command: str, root: str) -> tuple[Mount, ...]:
    """A program that is named by its path is shown as if its folder were on the PATH."""
    if not os.path.isabs(command):
        return ()
    return sandbox.find_toolchain({"PATH": os.path.dirname(command)}, user_home(), root).mounts


def _split(env: Mapping[str, str], known: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Plain values, which stay out of the command and so of the log; and the shell's part."""
    env = {name: _filled(value, known) for name, value in env.items()}
    plain = {name: value for name, value in env.items() if not VARIABLE.search(value)}
    return plain, [f"{name}={_word(value, {})}" for name, value in env.items() if name not in plain]


def _filled(text: str, known: Mapping[str, str]) -> str:
    return VARIABLE.sub(lambda found: known.get(found[1], found[0]), text)


def _word(text: str, known: Mapping[str, str]) -> str:
    """One word for the shell, in which nothing but these variables has a meaning."""
    first, *rest = VARIABLE.split(_filled(text, known))
    parts = [shlex.quote(first)] * bool(first or not rest)
    for name, default, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [f'"${{{name}?{UNSET}}}"' if default is None else f'"${{{name}:-{default}}}"']
        parts += [shlex.quote(after)] * bool(after)
    return "".join(parts)
