"""The user's AGENTS.md, prompts, skills and plugins, and the workspace's skills.

Guarantees: each skill that Codex can read is known to the attribution, and one that the team has
not approved is left out. Of a plugin, Codex gets only the skills' texts.
"""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path, PurePath

from fumehood.policy.rule import SKILLS
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.judging.approved import check_approved
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.manifest import MAX_BYTES, SkillManifest, parse_manifest
from fumehood.runtime.skills.skill import load
from fumehood.runtime.state.policies import user_home
from fumehood.sandbox import top_of

from ..calls.attribution import Offer
from ..installed import installed_versions
from ..program import Context
from ..trees import Tree, above_tree, folder_tree, markdown_below, users_tree
from .settings import Table, config_folder, table

MAX_TEXT = MAX_BYTES
_FILES = ("AGENTS.md", "AGENTS.override.md")
_MAX_DEPTH = 6
Loader = Callable[[SkillManifest], Skill]


class Instructions:
    """For one run."""

    def __init__(self, context: Context) -> None:
        self._context, self._gate, self._folder = context, context.gate, config_folder()
        self._tree, top = users_tree(context.gate, context.note), top_of(context.gate.root)
        self.repository = top and f"{top}/.git"
        above = (f for f in Path(context.gate.root).parents if top and f.is_relative_to(top))
        files = (f"{folder}/{name}" for folder in above for name in _FILES)
        tree = above_tree(context.gate, context.note)
        self.above = {file: data for file in files if (data := tree.text(file)) is not None}
        """The repository's files of instructions that lie above the workspace."""

    def copy_users(self) -> None:
        folder, tree = self._folder, self._tree
        for file in (
            *(f"{folder}/{n}" for n in _FILES),
            *markdown_below(tree, f"{folder}/prompts"),
        ):
            self._copy(tree, file, file)
        for top in (f"{folder}/skills", f"{user_home()}/.agents/skills"):
            for skill in _skills_below(tree, top):
                self._give(tree, skill, skill)
        # Codex unpacks these from itself. Only the host's copy can be shown to a call.
        for skill in _skills_below(tree, f"{folder}/skills/.system"):
            self._give(tree, skill, skill.replace("/skills/.system/", "/skills/system/"))
        for version, stored in installed_versions(self._gate, "skill"):
            source = str(version.folder(self._gate.state.folder))
            place, loader = f"{folder}/skills/{version.name}", partial(_stored, stored)
            self._give(folder_tree(self._gate, source), source, place, loader)

    def give_plugins(self, settings: Table) -> list[Skill]:
        """Those that fumehood has installed, and the user's that are enabled."""
        loaders = [stored for _, stored in installed_versions(self._gate, "plugin")]
        for key, entry in table(settings, "plugins").items():
            name, _, market = key.partition("@")
            versions = Path(self._folder, "plugins/cache", market, name).glob("*/")
            if table(entry).get("enabled", True) and (found := list(versions)):
                from fumehood.runtime.skills.plugins.layout import load_plugin

                loaders.append(partial(load_plugin, max(found, key=os.path.getmtime)))
        plugins = (replace(loader(), chosen=False) for loader in loaders)
        return [plugin for plugin in plugins if self._give_plugin(plugin)]

    def _give_plugin(self, plugin: Skill) -> bool:
        from fumehood.runtime.skills.plugins.layout import read_layout

        try:
            check_approved(self._gate.policies.current(), plugin.subjects)
        except FumehoodError as error:
            self._context.note(f"left out, with its hooks and servers: {error}")
            return False
        layout, tree = read_layout(plugin.folder), folder_tree(self._gate, str(plugin.folder))
        top, manifest = f"{self._folder}/skills/plugin-{layout.name}", {"name": layout.name}
        self._context.skeleton.write(
            f"{top}/.codex-plugin/plugin.json", json.dumps(manifest).encode()
        )
        for part in (part for part in layout.parts if part.kind == "skill"):
            source = (plugin.folder / part.path).parent
            loader = partial(_part_of, plugin, f"{layout.name}:{part.name}", source)
            self._give(tree, str(source), f"{top}/{part.name}", loader)
        return True

    def _copy(self, tree: Tree, source: str, place: str) -> None:
        if (data := tree.text(source)) is not None:
            self._context.skeleton.write(place, self._gate.state.redactor.redact(data))

    def _give(self, tree: Tree, source: str, place: str, loader: Loader | None = None) -> None:
        data = tree.text(f"{source}/SKILL.md")
        loader = loader or (lambda text: load(Path(source), manifest=text))
        if data is not None and self.offer(f"{place}/SKILL.md", data, loader):
            self._context.skeleton.write(
                f"{place}/SKILL.md", self._gate.state.redactor.redact(data)
            )
            self._copy(tree, f"{source}/agents/openai.yaml", f"{place}/agents/openai.yaml")

    def offer(self, file: str, data: bytes, loader: Loader | None = None) -> bool:
        """Whether Codex may have this SKILL.md."""
        folder, name = os.path.dirname(file), PurePath(file).parent.name.lower()
        try:
            with explained():
                text = parse_manifest(data, PurePath(file), name, bare=True)
                loaded = cache(
                    lambda: loader(text) if loader else load(Path(folder), manifest=text)
                )
                if SKILLS in (policy := self._gate.policies.current()).locks:
                    check_approved(policy, loaded().subjects)
        except FumehoodError as error:
            self._context.note(f"left out: {error}")
            return False
        root = self._gate.root
        offer = Offer((name, text.name), folder, text.description, text.body, loaded, root)
        self._context.attribution.offer([offer])
        return True


def _stored(stored: Callable[[], Skill], _: SkillManifest) -> Skill:
    return stored()


def _part_of(plugin: Skill, name: str, folder: Path, text: SkillManifest) -> Skill:
    return replace(plugin, name=name, folder=folder, body=text.body, plugin=plugin, in_store=False)


def _skills_below(tree: Tree, folder: str, depth: int = 0) -> Iterator[str]:
    names = tree.names(folder)
    if depth and "SKILL.md" in names:
        yield folder
    elif depth < _MAX_DEPTH:
        for name in sorted(n for n, is_folder in names.items() if is_folder and n[0] != "."):
            yield from _skills_below(tree, f"{folder}/{name}", depth + 1)
