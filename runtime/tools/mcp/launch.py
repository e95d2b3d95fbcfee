"""Builds the sandboxed command that starts an MCP server from its entry.

Guarantees: `${NAME}` is expanded inside the sandbox, where a secret is a placeholder and the host's
variables are absent; only the user's own file can mount a folder of the host; and a user's or a
plugin's server neither starts nor looks for code in the workspace, unless its entry says so, which
then needs approval; and no argument that could be a key is recorded.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from fumehood import sandbox
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Principal
from fumehood.runtime.host.programs import path_outside
from fumehood.runtime.skills.mounts import mounts_and_env, plugin_variables
from fumehood.runtime.state.policies import user_home
from fumehood.sandbox import Mount, within
from fumehood.sandbox.spec import RUNTIME

from .entry import VARIABLE, Entry
from .settings import McpServer

UNSET = "is not set in the sandbox"
_SEARCHED = re.compile(
    r"(PYTHON|NODE_|CLASS|GO|GEM_|LD_LIBRARY_)?PATH|(PYTHON|JAVA_|GEM_)HOME|PYTHONUSERBASE|GOROOT"
    r"|VIRTUAL_ENV|CONDA_PREFIX|(RUBY|PERL5)LIB|BASH_ENV|LD_PRELOAD|NODE_OPTIONS"
    r"|UV_(PROJECT|PROJECT_ENVIRONMENT|WORKING_DIR|CONFIG_FILE)"
)
"""Variables that say where code is found."""
_BEFORE_CODE = re.compile(
    r"(.*/)?(python[\d.]*|node|npx|bunx?|deno|tsx|uvx|run|exec)"
    r"|-[yeC]|--(yes|from|with|with-editable|directory|project|prefix|package|spec|cwd)"
)
"""After one of these words, a folder argument is code and not data."""
_OPTION = re.compile(r"--[a-z][a-z-]{0,30}(?==|$)|-[A-Za-z]$")
_CODE_NAME = re.compile(r"[\w@/.-]+")


@frozen
class Launch:
    """The shell line that starts a server, and the principal that it runs as."""

    principal: Principal
    line: str
    shown: str
    """What questions and the audit log have in its place."""
    is_own: bool = False
    """The command is fumehood's own."""
    may_run_workspace: bool = False
    """Its entry points into the workspace, so workspace files may run as its code."""


def launch_of(server: McpServer, entry: Entry, root: str, state: Path) -> Launch:
    plugin, known = server.plugin, {"workspaceFolder": root, "CLAUDE_PROJECT_DIR": root}
    known |= plugin_variables(plugin) if plugin else {}
    if entry.url:
        return _relay_launch(server, entry, known, state)
    command, folders, mounts = entry.command, list[Path | None](), tuple[Mount, ...]()
    cwd = _expand(entry.cwd, known)
    if server.origin == "user":
        command, cwd = (os.path.expanduser(text) for text in (command, cwd))
        folders = [_own_folder(cwd, root, state)] if os.path.isabs(cwd) else []
        mounts = _program_mounts(command, root)
    elif plugin and cwd:
        cwd = os.path.join(plugin.folder, cwd)
    variables, assignments = _split_env(entry.env, known)
    program = _expand(command, known)
    args, is_risky = [_expand(word, known) for word in entry.args], False
    if server.origin != "workspace":
        if not cwd:
            cwd = str(plugin.folder) if plugin else sandbox.HOME
            args = [re.sub(r"\A(-[\w-]+=)?\./?\Z", lambda m: (m[1] or "") + root, a) for a in args]
        env = {name: _expand(value, known) for name, value in entry.env.items()}
        is_risky = _may_run_workspace(root, cwd, [program, *args], env)
        variables = _search_paths(server, root) | variables
    words = [*assignments, *map(_quote, (program, *args))]
    principal = Principal(
        plugin,
        others=server.subjects[-1:],
        folders=tuple(filter(None, folders)),
        variables=variables,
        mounts=mounts,
    )
    line = " ".join(["cd", _quote(cwd), "&&", *words] if cwd else words)
    return Launch(principal, line, _without_values([program, *args]), may_run_workspace=is_risky)


def _without_values(words: Sequence[str]) -> str:
    """The program, its options' names, and the script or package that it launches."""

    def shown(before: str, word: str) -> str:
        if option := _OPTION.match(word):
            return word if option[0] == word else f"{option[0]}=..."
        is_code = _BEFORE_CODE.fullmatch(before) and _CODE_NAME.fullmatch(word)
        return word if is_code else "..."

    return " ".join([shlex.quote(words[0]), *(shown(*pair) for pair in pairwise(words))])


def _search_paths(server: McpServer, root: str) -> dict[str, str]:
    """Overrides for the user's environment variables that would load code from the workspace."""
    variables = {
        name: ""
        for name, value in os.environ.items()
        if _SEARCHED.fullmatch(name) and name != "PATH"
        if root in value or any(_is_in(part, root) for part in value.split(":") if "/" in part)
    }
    variables["PATH"] = path = f"{path_outside(root)}:{RUNTIME}/bin"
    return variables | dict(
        mounts_and_env(server.plugin, path, user_home())[1] if server.plugin else {}
    )


def _is_in(path: str, root: str) -> bool:
    """Whether a path is in the workspace or passes through it. Relative paths start there."""
    whole = Path(root, path)
    return any(within(os.path.realpath(step), root) for step in (whole, *whole.parents))


def _may_run_workspace(root: str, cwd: str, words: Sequence[str], env: Mapping[str, str]) -> bool:
    """The workspace's root may be passed as data; any other path in it may be code.

    So may a plugin's folder there: Node, uv and git search the folders above for code and settings.
    """
    passed = {**os.environ, "OLDPWD": root, "PWD": cwd, "HOME": sandbox.HOME, "PATH": ""}

    def in_workspace(text: str) -> bool:
        """Whether or not the policy passes the variables that it names."""
        unset = VARIABLE.sub(lambda found: found[2] or "", text)
        text = f"{VARIABLE.sub(lambda found: passed.get(found[1], ''), text)}/ {unset}/"
        paths = re.findall(r"(?<![\w.~/-])/[^\s:;'\"]*", text)
        return f"{root}/" in text or any(_is_in(path, root) for path in paths)

    def is_data(before: str, word: str) -> bool:
        option, _, value = word.partition("=") if word.startswith("-") else (before, "", word)
        return value.removesuffix("/") == root and not _BEFORE_CODE.fullmatch(option)

    return (
        not os.path.isabs(cwd)
        or in_workspace(cwd)
        or in_workspace(words[0])
        or any(in_workspace(word) and not is_data(before, word) for before, word in pairwise(words))
        or any(in_workspace(value) for name, value in env.items() if _SEARCHED.fullmatch(name))
    )


def _relay_launch(server: McpServer, entry: Entry, known: Mapping[str, str], state: Path) -> Launch:
    """The relay needs no workspace, so it gets an empty one and nothing is copied."""
    env = {f"MCP_HEADER_{n}": f"{k}: {v}" for n, (k, v) in enumerate(entry.headers.items())}
    variables, assignments = _split_env(env | {"MCP_QUERY": entry.url.partition("?")[2]}, known)
    variables["MCP_HTTP_RELAY"] = Path(__file__).with_name("http_relay.py").read_text()
    (empty := state / "mcp" / "empty").mkdir(parents=True, exist_ok=True)
    principal = Principal(others=server.subjects, variables=variables, workspace=str(empty))
    line = " ".join([*assignments, 'python3 -I -c "$MCP_HTTP_RELAY"'])
    return Launch(principal, line, f"connect to {entry.target}", is_own=True)


def _own_folder(cwd: str, root: str, state: Path) -> Path | None:
    folder = os.path.realpath(cwd)
    if not os.path.isdir(folder):
        raise FumehoodError(f"its `cwd`, {cwd}, is not a folder")
    if within(folder, root):
        return None
    if within(os.path.abspath(cwd), root):  # A call could have planted that symlink.
        raise FumehoodError(f"its `cwd`, {cwd}, is a link that leaves the workspace")
    if within(user_home(), folder) or within(folder, str(state)):
        message = f"its `cwd`, {cwd}, would show it your home folder, or fumehood's state"
        raise FumehoodError(message, fix="name the server's own folder")
    return Path(folder)


def _program_mounts(command: str, root: str) -> tuple[Mount, ...]:
    """Mount a program given by absolute path as if its folder were on the PATH."""
    if not os.path.isabs(command):
        return ()
    return sandbox.find_toolchain({"PATH": os.path.dirname(command)}, user_home(), root).mounts


def _split_env(
    env: Mapping[str, str], known: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Literal values, which stay out of the command and the log; and assignments for the shell."""
    env = {name: _expand(value, known) for name, value in env.items()}
    plain = {name: value for name, value in env.items() if not VARIABLE.search(value)}
    return plain, [f"{name}={_quote(v)}" for name, v in env.items() if name not in plain]


def _expand(text: str, known: Mapping[str, str]) -> str:
    return VARIABLE.sub(lambda found: known.get(found[1], found[0]), text)


def _quote(text: str) -> str:
    """Quote as one shell word, in which only `${NAME}` and `${NAME:-default}` expand."""
    first, *rest = VARIABLE.split(text)
    parts = [shlex.quote(first)] if first or not rest else []
    for name, default, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [f'"${{{name}?{UNSET}}}"' if default is None else f'"${{{name}:-{default}}}"']
        parts.append(shlex.quote(after) if after else "")
    return "".join(parts)
