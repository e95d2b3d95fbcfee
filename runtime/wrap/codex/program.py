"""Codex as a wrapped program."""

import json
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.skills import Skill
from fumehood.sandbox import within

from ..calls.own_commands import run_git
from ..outer.channels import Handler, Invocation
from ..outer.sandbox import SHIMS, package_of, show_program
from ..program import Context, Launch, Program
from . import login
from .arguments import Arguments
from .composer import Composer
from .config import SERVER, Config
from .exec_server.filesystem import Filesystem
from .exec_server.patches import VARIABLES, Patches
from .exec_server.processes import Processes, Shell
from .exec_server.protocol import ExecServer
from .hooks import HOOK, Hooks
from .instructions import Instructions
from .responses import Responses, scripted_reply
from .servers import serve_servers
from .settings import COMPANY, Table, config_folder, document_at, listed, merged, override, table
from .threads import Threads
from .user_hooks import NOTIFY, USERS_HOOK, Declared, UsersHooks, hooks_in

# As Codex gives them to its commands.
_VARIABLES = {"NO_COLOR": "1", "TERM": "dumb", "CODEX_CI": "1", **VARIABLES}
_VARIABLES |= dict.fromkeys(("PAGER", "GIT_PAGER", "GH_PAGER"), "cat")
_FOR_A_REVIEW = {"merge-base", "rev-list", "--verify", "--symbolic-full-name"}
_FOR_A_REVIEW |= {"--is-inside-work-tree", "--show-toplevel"}
_SECRET = re.compile("KEY|SECRET|TOKEN|PASSW", re.IGNORECASE)
_MANAGED, _SHORTEST_KEY = f"{COMPANY}/managed_config.toml", 12


class Codex(Program):
    """See `Program`."""

    name, key, url_variable = "codex", "OPENAI_API_KEY", "OPENAI_BASE_URL"
    install = "install Codex, as its own documentation says"
    api_url, login_url = "https://api.openai.com/v1", "https://chatgpt.com/backend-api/codex"
    login_requests = login.REQUESTS
    resume = "resume"
    dialect = Responses()

    def configure(self, gate: Gate, arguments: Sequence[str]) -> None:
        self._gate, self._arguments, folder = gate, Arguments(arguments), config_folder()
        if within(os.path.realpath(folder), gate.root):
            raise FumehoodError(f"Codex's own folder, {folder}, lies in the workspace")
        names = ["config", *(f"{name}.config" for name in self._arguments.values("--profile"))]
        names = names[1:] if "--ignore-user-config" in arguments else names
        files = (f"{COMPANY}/config.toml", *(f"{folder}/{name}.toml" for name in names))
        self._layers = {file: document_at(file) for file in files if os.path.exists(file)}
        self._layers["-c"] = merged(*map(override, self._arguments.values("--config")))
        self._layers[_MANAGED] = document_at(_MANAGED)
        self._settings = whole = merged(*self._layers.values())
        self._has_no_key = self._arguments.command in ("login", "logout")
        name = str(whole.get("model_provider", "openai"))
        self._provider = table(whole, "model_providers", name)
        if name != "openai" and not self._provider.get("base_url"):
            fix = "give it one, or use --base-url"
            raise FumehoodError(f"Codex's model provider {name} has no base_url", fix=fix)

    def base_url(self, given: str | None, arguments: Sequence[str]) -> str | None:
        if given:
            self._provider = {}
        return given or self._provider.get("base_url") or self._settings.get("openai_base_url")

    def chosen_key(self, usual: str) -> str:
        """Another provider gets only the key that its entry names."""
        provider = self._provider
        if self._has_no_key:
            return ""
        if provider and not provider.get("requires_openai_auth"):
            name, usual = (
                str(provider.get("env_key", "")),
                usual if self.key == provider.get("env_key") else "",
            )
            key = str(provider.get("experimental_bearer_token") or os.environ.get(name, "").strip())
            if name and not (key or usual):
                raise FumehoodError(f"Codex's model provider needs the variable {name}")
        else:
            key = os.environ.get(name := "CODEX_API_KEY", "").strip()
        if len(key) >= _SHORTEST_KEY:
            self._gate.state.redactor.learn(name or self.key, key)
        return key or usual

    def additions(self) -> tuple[Mapping[str, str], str]:
        named = table(self._provider, "env_http_headers").items()
        headers = table(self._provider, "http_headers")
        headers = headers | {h: os.environ[v] for h, v in named if os.environ.get(v)}
        query = table(self._provider, "query_params")
        for name, value in (*headers.items(), *query.items()):
            is_secret = _SECRET.search(name) or name.lower() == "authorization"
            if is_secret and len(key := str(value).rpartition(" ")[2]) >= _SHORTEST_KEY:
                self._gate.state.redactor.learn(re.sub(r"\W", "_", f"MODEL_{name.upper()}"), key)
        return {h.lower(): str(v) for h, v in headers.items()}, urlencode(query)

    def stored_key(self) -> str:
        return "" if self._has_no_key else login.stored_key()

    def trial(self, file: str, line: str) -> tuple[Sequence[str], list[bytes]]:
        patch = f"*** Begin Patch\n*** Add File: {file}\n+x\n*** End Patch\n"
        given = json.dumps({"cmd": line, "yield_time_ms": 30_000})
        done = [{"type": "output_text", "text": "Done."}]
        items: list[Table] = [
            {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": patch},
            {"type": "function_call", "call_id": "b", "name": "exec_command", "arguments": given},
            {"type": "message", "role": "assistant", "content": done},
        ]
        return ("exec", "--skip-git-repo-check", "go"), list(map(scripted_reply, items))

    def prepare(self, context: Context, arguments: Sequence[str]) -> Launch:
        config, instructions = Config(context, self._layers), Instructions(context)
        config.clear()
        login.seed_login(context)
        config.copy_users()
        config.copy_workspaces()
        instructions.copy_users()
        plugins = instructions.give_plugins(config.whole)
        _mark_repository(context, instructions.repository)

        binary, variables = _binary(context.executable), _VARIABLES | _users_variables(config.whole)
        threads, patches = Threads(context.attribution), Patches(context, binary)
        notify = [str(word) for word in listed(config.whole.get("notify"))]
        users = UsersHooks(context, list(self._hooks(config, plugins)), notify)
        composer = Composer(context, variables)
        hooks = Hooks(context, threads, patches, users, composer)
        servers, serve_mcp = serve_servers(context, config, plugins, threads)
        config.write_managed(hooks.declared(), servers, [f"{SHIMS}/{NOTIFY}"] if notify else [])
        processes = partial(Processes, Shell(context, threads, patches, variables, serve_mcp))
        files = Filesystem(context, instructions, patches, threads)
        server = ExecServer(context.gate.root, files, processes)

        def on_request(request: Mapping[str, Any]) -> None:
            if request.get("input") and not server.has_served:
                raise context.misfit("it does not use the exec server of its environments.toml")
            login.learn_login(context)
            threads.saw(request)

        channels: dict[str, Handler] = {SERVER: server.serve, HOOK: hooks.serve}
        channels |= {USERS_HOOK: users.serve, NOTIFY: users.notify, "git": partial(_git, context)}
        program = show_program(context.skeleton, binary, package_of(binary, "codex-package.json"))
        argv = (program, *self._arguments.passed(context))
        launch = Launch(argv, {"CODEX_HOME": config_folder()}, channels, on_request=on_request)
        if not self._arguments.is_interactive:
            return launch
        return replace(launch, on_keys=composer.on_keys)

    def _hooks(self, config: Config, plugins: Sequence[Skill]) -> Iterator[Declared]:
        yield from hooks_in(table(config.requirements, "hooks"), "", {})
        is_limited = config.requirements.get("allow_managed_hooks_only")
        is_limited = is_limited or table(config.whole, "features").get("hooks") is False
        files = [f"{folder}/hooks.json" for folder in (COMPANY, config_folder())]
        states = table(config.whole, "hooks", "state")
        for file, layer in ({f: document_at(f) for f in files} | self._layers).items():
            if within(file, COMPANY):
                yield from hooks_in(table(layer, "hooks"), file, {})
            elif not is_limited:
                yield from hooks_in(table(layer, "hooks"), file, states)
        for plugin in () if is_limited else plugins:
            from fumehood.runtime.skills.plugins.layout import read_layout

            for hook in read_layout(plugin.folder).hooks:
                handler = {"command": hook.command, "timeout": hook.seconds}
                yield Declared(hook.event, hook.matcher, handler, plugin)


def _binary(executable: Path) -> Path:
    """npm installs a launcher, with the program in a package below or beside it."""
    if executable.suffix != ".js":
        return executable
    package, vendor = executable.parents[1], f"vendor/{platform.machine()}-*linux*/*/codex"
    for pattern in (vendor, f"node_modules/@openai/*/{vendor}", f"../codex-linux-*/{vendor}"):
        if found := next(package.glob(pattern), None):
            return found.resolve()
    raise FumehoodError(f"{package} has no codex for this machine", fix="install it again")


def _users_variables(settings: Table) -> dict[str, str]:
    """Those that may be secrets are left out, as Codex's own default leaves them."""
    given = table(settings, "shell_environment_policy", "set").items()
    return {name: str(v) for name, v in given if not _SECRET.search(name)}


def _mark_repository(context: Context, repository: str | None) -> None:
    if repository and context.skeleton.covers(repository):
        for name in ("objects", "refs"):
            context.skeleton.make_folder(f"{repository}/{name}")
        context.skeleton.write(f"{repository}/HEAD", b"ref: refs/heads/unknown\n")


def _git(context: Context, invocation: Invocation) -> int:
    """Codex also runs git at each turn, for its telemetry, and to fetch plugins."""
    return run_git(context, invocation) if _FOR_A_REVIEW & set(invocation.arguments) else 128
