"""Claude Code's plugins: the person's own, and those that fumehood has installed.

Guarantees: the program gets a plugin's texts and a manifest of fumehood's making, and so nothing
that it would run; and each text carries the plugin's subject.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from fumehood.policy.rule import SKILLS
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.judging.approved import check_approved
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.manifest import SkillManifest
from fumehood.runtime.tools.files.access import with_reader
from fumehood.sandbox import leads_through, within

from ...installed import installed_versions
from ...program import Context
from ...trees import Tree, folder_tree, markdown_below, workspace_tree
from ..instructions import Instructions
from .documents import document_at, parsed
from .sources import Json, Sources, part, texts

_MANIFEST = ".claude-plugin/plugin.json"
_KINDS = {"skills": "skills", "commands": "commands", "agents": "agents"}
_KINDS |= {"outputStyles": "output-styles"}
_UNUSED = (".lsp.json", "monitors")
_MAX_PLUGINS = 200


@dataclass(eq=False)
class Plugin:
    """`hooks` and `servers` are as they are written."""

    name: str
    folder: str
    load: Callable[[], Skill]
    hooks: list[Json]
    servers: Json

    @cached_property
    def whole(self) -> Skill:
        """Its files are hashed only once it is used."""
        return replace(self.load(), chosen=False)

    def part(self, name: str, folder: str | None, text: SkillManifest) -> Skill:
        whole = self.whole
        place = Path(folder or self.folder)
        return replace(whole, name=name, folder=place, body=text.body, plugin=whole, in_store=False)


def give_plugins(context: Context, sources: Sources, instructions: Instructions) -> list[Plugin]:
    """Of two with one name, the first counts."""
    plugins: dict[str, Plugin] = {}

    def give(folder: str, entry: Json, stored: Callable[[], Skill] | None, tree: Tree) -> None:
        plugin, manifest = _read(folder, entry, stored, tree)
        if plugin.name in plugins:
            return
        if len(plugins) >= _MAX_PLUGINS:
            raise FumehoodError(f"a run may have {_MAX_PLUGINS} plugins")
        if SKILLS in (policy := context.gate.policies.current()).locks:
            try:
                check_approved(policy, plugin.whole.subjects)
            except FumehoodError as error:
                context.note(f"left out, with its hooks and servers: {error}")
                return
        plugins[plugin.name] = plugin
        _copy(context, instructions, plugin, manifest, tree)

    for named, entry, stored in _find(context, sources):
        folder = os.path.realpath(named)
        if ":" in folder:
            raise FumehoodError(f"the path of the plugin {folder} has a colon", fix="rename it")
        with explained():
            if within(folder, sources.root):
                use = partial(give, folder, entry, stored)
                with_reader(context.gate, "load a plugin", lambda r: use(workspace_tree(r)))  # noqa: B023
            elif leads_through(named, sources.root):
                raise FumehoodError(f"the plugin {named} is a link that leaves the workspace")
            else:
                give(folder, entry, stored, folder_tree(context.gate, folder))
    return list(plugins.values())


def _find(
    context: Context, sources: Sources
) -> Iterator[tuple[str, Json, Callable[[], Skill] | None]]:
    """Each one's folder, what stands in for a missing manifest, and how fumehood loads it."""
    for value in sources.options.values("--plugin-dir"):
        if not os.path.isdir(folder := os.path.abspath(os.path.join(sources.root, value))):
            raise FumehoodError(f"--plugin-dir {value} is not a folder", fix="unpack the plugin")
        yield folder, {"name": os.path.basename(folder)}, None
    for version, load in installed_versions(context.gate, "plugin"):
        yield str(version.folder(context.gate.state.folder)), {}, load
    enabled: Json = {}
    for layer in sources.layers:  # A stranger's workspace overrides no choice of the person's.
        named = part(layer.values, "enabledPlugins").items()
        has_say = layer.is_trusted or sources.trusts_workspace
        enabled |= {k: v for k, v in named if has_say or (v and k not in enabled)}
    top = f"{sources.config}/plugins"
    if not any(enabled.values()) or leads_through(top, sources.root):
        return
    installed = part(document_at(f"{top}/installed_plugins.json"), "plugins")
    for key in (key for key, is_enabled in enabled.items() if is_enabled):
        given = installed.get(key)
        copies = [part(one) for one in (given if isinstance(given, list) else [given])]
        here = [
            one for one in copies if within(sources.root, str(one.get("projectPath", sources.root)))
        ]
        if folder := next(filter(os.path.isdir, texts([c.get("installPath") for c in here])), ""):
            yield folder, {} if os.path.exists(f"{folder}/{_MANIFEST}") else _entry(top, key), None
        elif not key.endswith("@builtin"):
            context.note(f"the plugin {key} is not installed; install it with claude outside.")


def _entry(top: str, key: str) -> Json:
    """A plugin's entry in its marketplace."""
    name, _, market = key.partition("@")
    with contextlib.suppress(FumehoodError):
        place = part(document_at(f"{top}/known_marketplaces.json"), market).get("installLocation")
        entries = document_at(f"{place}/.claude-plugin/marketplace.json").get("plugins")
        for entry in entries if isinstance(entries, list) else ():
            if part(entry).get("name") == name:
                return part(entry)
    return {"name": name}


def _paths(folder: str, named: object) -> list[str]:
    given = (text.removeprefix("${CLAUDE_PLUGIN_ROOT}/") for text in texts(named))
    paths = (os.path.normpath(os.path.join(folder, text)) for text in given if "\0" not in text)
    return [path for path in dict.fromkeys(paths) if within(path, folder)]


def _read(
    folder: str, entry: Json, stored: Callable[[], Skill] | None, tree: Tree
) -> tuple[Plugin, Json]:
    """Hooks that cannot be read are an error, as they may be guards."""
    from fumehood.runtime.skills.plugins.layout import MANIFESTS, load_plugin, name_of

    def document(path: str) -> Json:
        if (data := tree.text(path)) is None and os.path.lexists(path):
            raise FumehoodError(f"{path} is hidden, too large, or no file of the plugin's")
        return parsed(data or b"", path)

    def documents(key: str, default: str) -> list[Json]:
        named = manifest.get(key)
        inline = [one for one in (named if isinstance(named, list) else [named]) if part(one)]
        return [*map(document, _paths(folder, [default, *texts(named)])), *map(part, inline)]

    manifest = next(filter(None, (document(f"{folder}/{name}") for name in MANIFESTS)), entry)
    hooks = [part(one, "hooks") or one for one in documents("hooks", "hooks/hooks.json")]
    servers: Json = {}
    for one in documents("mcpServers", ".mcp.json"):
        servers |= part(one.get("mcpServers", one))
    load = stored or partial(load_plugin, Path(folder), manifest)
    return Plugin(name_of(manifest, folder), folder, load, hooks, servers), manifest


def _copy(
    context: Context, instructions: Instructions, plugin: Plugin, manifest: Json, tree: Tree
) -> None:
    folder, made = plugin.folder, dict[str, object](name=plugin.name)
    if not context.skeleton.covers(folder):
        context.skeleton.cover(folder)
    instructions.plugins.append(folder)
    for key, default in _KINDS.items():
        files: dict[str, str] = {}  # With their names.
        for top in _paths(folder, [default, *texts(manifest.get(key))]):
            if key == "skills":
                for skill in (top, *(f"{top}/{name}" for name in sorted(tree.names(top)))):
                    if "SKILL.md" in tree.names(skill):
                        files[f"{skill}/SKILL.md"] = os.path.basename(skill)
            else:
                for file in [top] if top.endswith(".md") else markdown_below(tree, top):
                    below = file.removeprefix(f"{top}/") if file != top else os.path.basename(top)
                    files[file] = below.removesuffix(".md").replace("/", ":")
        given = []
        for file, name in files.items():
            own = os.path.dirname(file) if key == "skills" else None
            load = partial(plugin.part, name := f"{plugin.name}:{name}".lower(), own)
            has_hooks = key != "agents"  # Claude Code ignores a plugin's agent's.
            if instructions.offer(
                tree, file, name, is_skill=bool(own), load=load, has_hooks=has_hooks
            ):
                given.append(own or file)
        if elsewhere := [path for path in given if not within(path, f"{folder}/{default}")]:
            usual = [f"{folder}/{default}"] if key != "agents" else given
            every = dict.fromkeys((*(usual if len(given) > len(elsewhere) else ()), *elsewhere))
            made[key] = [f"./{os.path.relpath(path, folder)}" for path in every]
    instructions.put(f"{folder}/{_MANIFEST}", json.dumps(made).encode())
    if manifest.get("lspServers") or any(os.path.exists(f"{folder}/{n}") for n in _UNUSED):
        context.note(f"the plugin {plugin.name} goes without its language servers and monitors.")
