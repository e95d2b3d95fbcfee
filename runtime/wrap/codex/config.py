"""Codex's settings inside its sandbox, made from an allowlist at each start.

Guarantees: no setting that names a command, a server or a key is copied, from the user's files or
the workspace's; and no file that the program obeys is left from an earlier run.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.tools.files.access import with_reader
from fumehood.sandbox import top_of, within
from fumehood.sandbox.view.reader import ViewReader

from ..outer.sandbox import SHIMS
from ..program import MODEL_URL, Context
from ..trees import Tree, users_tree, workspace_tree
from .settings import COMPANY, Table, as_toml, config_folder, document_at, merged, parsed, table
from .threads import FULL_ACCESS, READ_ONLY, WORKSPACE_WRITE

SERVER = "fumehood-exec-server"
NAME = "fumehood"
"""Of the provider, and of the environment."""
_OF_THE_MODEL = re.compile(
    r"(?:review_)?model|(?:plan_mode|model)_reasoning_\w+|model_(?:verbosity|context_window)"
    r"|model_auto_compact_\w+|service_tier|personality|tool_output_token_limit|project_doc_\w+"
)
_OF_THE_USER = re.compile(
    r"(?:developer_)?instructions|compact_prompt|include_\w+|(?:hide_|show_raw_)agent_reasoning"
    r"|tui|notice|history|features|tools|web_search|agents|skills|memories|file_opener"
    r"|disable_paste_burst|background_terminal_max_timeout|forced_\w+|suppress_\w+"
)
_TEXT_FILES = ("model_instructions_file", "model_catalog_json", "experimental_compact_prompt_file")
_OF_THE_COMPANY_OUTSIDE = ("mcp_servers", "hooks", "notify", "model_providers", "otel")
_OF_ITS_SANDBOX = (("permissions", "filesystem"), ("experimental_network",))
_OFF = (
    "enable_request_compression apps plugins remote_plugin tool_suggest shell_snapshot memories "
    "skill_mcp_dependency_install browser_use computer_use in_app_updates daemon_auto_start "
    "network_proxy secret_auth_storage"
)
_KEPT = re.compile(
    r"(?:archived_)?sessions|auth\.json|(?:history|session_index)\.jsonl|\w+\.sqlite(?:-\w+)?"
    r"|installation_id|models_cache\.json|\.\w+_migration|thread-writer-locks|tmp"
)
# Codex refuses `rm -f` where it has no sandbox of its own. A user's `forbidden` still wins.
_RULES = b'prefix_rule(pattern=["rm"], decision="allow")\n'


class Config:
    """`layers` are the user's files, the lowest first, with the command line's last."""

    def __init__(self, context: Context, layers: Mapping[str, Table]) -> None:
        self._context, self._layers, self._folder = context, layers, config_folder()
        self._tree, self._root = users_tree(context.gate), context.gate.root
        self.requirements = document_at(f"{COMPANY}/requirements.toml")
        self.whole = merged(*layers.values())
        for keys in _OF_ITS_SANDBOX:
            if table(self.requirements, *keys):
                why = f"{COMPANY}/requirements.toml has {'.'.join(keys)}, which would not hold here"
                raise FumehoodError(why, fix="have it moved to the team's fumehood policy")
        if "default_permissions" in self.whole:
            context.note("Codex's default_permissions do not apply here; the policy does.")
        self.projects: Table = {}
        """The workspace's config.toml."""

    def clear(self) -> None:
        skeleton = self._context.skeleton
        if not skeleton.covers(self._folder):
            skeleton.cover(self._folder)
        skeleton.bind(self._folder, self._context.private)
        for name in skeleton.names(self._folder):
            if not _KEPT.fullmatch(name):
                skeleton.remove(f"{self._folder}/{name}")

    def copy_users(self) -> None:
        skeleton, folder, root = self._context.skeleton, self._folder, self._root
        trust = {place: {"trust_level": "trusted"} for place in (top_of(root) or root, root)}
        for file, layer in {f"{folder}/config.toml": {}, **self._layers}.items():
            if within(file, folder):
                self._put(file, as_toml(self._allowed(layer) | {"projects": trust}))
        self._copy_rules(self._tree, folder)
        skeleton.write(f"{folder}/rules/fumehood.rules", _RULES)
        for name in self._tree.names(f"{folder}/agents"):
            if name.endswith(".toml"):
                self._copy_role(f"{folder}/agents/{name}")
        server = {"id": NAME, "program": f"{SHIMS}/{SERVER}"}
        environments = {"default": NAME, "include_local": False, "environments": [server]}
        skeleton.write(f"{folder}/environments.toml", as_toml(environments))

    def copy_workspaces(self) -> None:
        """As in Codex, they count only if the user has trusted the project."""
        root, folder = self._root, f"{self._root}/.codex"
        if not os.path.isdir(folder):
            return
        self._context.skeleton.make_folder(folder)  # By which it looks for skills there.
        places = (table(self.whole, "projects", place) for place in (root, top_of(root) or root))
        if next(filter(None, places), {}).get("trust_level") != "trusted":
            return

        def copy(reader: ViewReader) -> None:
            tree, file = workspace_tree(reader), f"{folder}/config.toml"
            self._copy_rules(tree, folder)
            self.projects = parsed(tree.text(file), file)
            kept = {k: v for k, v in self.projects.items() if _OF_THE_MODEL.fullmatch(k)}
            self._put(file, as_toml(kept))
            unused = sorted(self.projects.keys() - {*kept, "mcp_servers"})
            if unused := unused + ["hooks.json"] * ("hooks.json" in tree.names(folder)):
                self._context.note(f"of the workspace's .codex, left out: {', '.join(unused)}.")

        with_reader(self._context.gate, "load settings", copy)

    def _put(self, path: str, data: bytes) -> None:
        self._context.skeleton.write(path, self._context.gate.state.redactor.redact(data))

    def _copy_rules(self, tree: Tree, top: str) -> None:
        for path in (
            f"{top}/rules/{n}" for n in tree.names(f"{top}/rules") if n.endswith(".rules")
        ):
            if (data := tree.text(path)) is None:
                raise FumehoodError(f"{path} is hidden or too large, so its rules would not hold")
            self._put(path, data)

    def _copy_role(self, file: str) -> None:
        role = parsed(self._tree.text(file), file)
        own = {k: v for k, v in role.items() if k in ("name", "description", "nickname_candidates")}
        self._put(file, as_toml(self._allowed(role) | own))

    def _allowed(self, layer: Table) -> Table:
        kept = merged(
            {
                k: v
                for k, v in layer.items()
                if _OF_THE_MODEL.fullmatch(k) or _OF_THE_USER.fullmatch(k)
            }
        )
        table(kept, "tui").pop("status_line_provider", None)
        if layer.get("sandbox_mode") == READ_ONLY:
            kept["sandbox_mode"] = READ_ONLY
        for key in (key for key in _TEXT_FILES if key in layer):
            if (data := self._tree.text(path := self._named(layer[key]))) is None:
                raise FumehoodError(f"Codex's {key}, {path}, is missing, hidden or too large")
            kept[key] = f"{self._folder}/{key}-{PurePath(path).name}"
            self._put(kept[key], data)
        for role in table(kept, "agents").values():
            if "config_file" in table(role):
                role["config_file"] = self._named(role["config_file"])
                if within(role["config_file"], self._folder):
                    self._put_role_once(role["config_file"])
                else:
                    del role["config_file"]
        return kept

    def _put_role_once(self, file: str) -> None:
        if self._context.skeleton.read(file, 1) is None:
            self._put(file, b"")
            self._copy_role(file)

    def _named(self, path: object) -> str:
        return os.path.normpath(os.path.join(self._folder, os.path.expanduser(str(path))))

    def write_managed(self, hooks: Table, servers: Table, notify: Sequence[str]) -> None:
        """The company's files, with fumehood's settings. No other file can override these."""
        folder = self._context.skeleton.bind(COMPANY, writable=False)
        modes = self.requirements.get("allowed_sandbox_modes") or [FULL_ACCESS]
        mode = next(
            m for m in (FULL_ACCESS, WORKSPACE_WRITE, READ_ONLY) if m in (*modes, READ_ONLY)
        )
        system, managed = (
            {
                k: v
                for k, v in document_at(f"{COMPANY}/{name}").items()
                if k not in _OF_THE_COMPANY_OUTSIDE
            }
            for name in ("config.toml", "managed_config.toml")
        )
        if system.get("sandbox_mode") != READ_ONLY:
            system["sandbox_mode"] = mode
        forced = {"mcp_servers": servers, "notify": notify, **self._forced()}
        required = {k: v for k, v in self.requirements.items() if k != "mcp_servers"}
        documents = {
            "config.toml": system,
            "managed_config.toml": merged(managed, forced),
            "requirements.toml": required | {"hooks": hooks, "allow_managed_hooks_only": True},
        }
        for name, document in documents.items():
            (folder / name).write_bytes(as_toml(document))
        (folder / "rules").mkdir()
        for file in Path(COMPANY, "rules").glob("*.rules"):
            (folder / "rules" / file.name).write_bytes(file.read_bytes())

    def _forced(self) -> dict[str, Any]:
        own = table(self.whole, "model_providers", str(self.whole.get("model_provider")))
        provider = {
            "name": own.get("name") or "OpenAI",
            "base_url": MODEL_URL,
            "wire_api": "responses",
            "supports_websockets": False,
            "requires_openai_auth": self._context.upstream.takes_login,
            "stream_idle_timeout_ms": 1_800_000,
            **{k: v for k, v in own.items() if k.endswith("_max_retries")},
        }
        return {
            "model_provider": NAME,
            "model_providers": {NAME: provider},
            "features": dict.fromkeys(_OFF.split(), False) | {"hooks": True},
            "skills": {"bundled": {"enabled": False}},
            "cli_auth_credentials_store": "file",
            "check_for_update_on_startup": False,
            "analytics": {"enabled": False},
            "feedback": {"enabled": False},
        }
