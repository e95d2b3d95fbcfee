"""The texts that Claude Code loads with no hook: instructions files, skills, commands and agents.

Guarantees: a workspace's text is copied only if a call could read it; the user's is never a file on
the built-in hidden list; each skill and command that is copied is known to the attribution; and one
that is left out gets no copy by another way.
"""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from fumehood.policy import Subject
from fumehood.policy.rule import SKILLS
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.judging.approved import check_approved
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.manifest import SkillManifest, parse_manifest
from fumehood.runtime.skills.skill import load as load_folder
from fumehood.runtime.tools.files.access import with_reader
from fumehood.runtime.tools.files.mentions import mentions_in
from fumehood.sandbox import within
from fumehood.sandbox.view.reader import ViewReader

from ..calls.attribution import Offer
from ..installed import installed_versions
from ..program import Context
from ..trees import Tree, above_tree, folder_tree, markdown_below, users_tree, workspace_tree
from .folder import config_folder

_FILES = ("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md")
_OBEYED = re.compile(
    r"(?i)/\.mcp\.json\Z|/\.claude/(?:settings(?:\.local)?|scheduled_tasks)\.json\Z"
    r"|/\.claude/.*/\.claude-plugin/"
)
_OBEYED_IN_A_PLUGIN = re.compile(r"(?i)/(?:\.claude-plugin/.*|(?:(?:hooks|monitors)/)?[^/]*\.json)")
_MAX_IMPORT_DEPTH, _MAX_FILES = 5, 5000
Loader = Callable[[], Skill | Subject]


class FrontMatter(NamedTuple):
    """The hooks of a skill or a subagent. `applies` takes an event. Only a skill has `load`."""

    file: str
    hooks: object
    applies: Callable[[Mapping[str, Any]], bool]
    load: Loader | None = None

    @classmethod
    def of_agent(cls, file: str, names: Collection[str], hooks: object) -> "FrontMatter":
        known = {name.lower() for name in names}
        return cls(file, hooks, lambda event: str(event.get("agent_type")).lower() in known)


class Instructions:
    """Thread-safe."""

    def __init__(self, context: Context) -> None:
        self._context, self._root = context, context.gate.root
        self._config, self._lock = config_folder(), threading.RLock()
        self._entered: set[str] = set()
        self._copied: set[str] = set()
        self._left_out: set[str] = set()
        self._judged: dict[str, bytes] = {}
        self._hooks: dict[str, FrontMatter] = {}
        self._has_started, self._is_locked = False, SKILLS in context.gate.policies.current().locks
        self.plugins: list[str] = []
        """The folders that the program takes for plugins."""

    def keeps(self, path: str) -> bool:
        return path in self._copied

    def has_gone(self, path: str) -> None:
        if within(path, self._root):
            self._copied.discard(path)

    def is_settings(self, path: str) -> bool:
        """The program would obey a copy of it, and run what it names in its own sandbox."""
        below = (path.removeprefix(top) for top in self.plugins if within(path, top))
        is_plugins = any(map(_OBEYED_IN_A_PLUGIN.fullmatch, below))
        return is_plugins or path in self._left_out or bool(_OBEYED.search(path))

    def take_hooks(self) -> list[FrontMatter]:
        """No more can be declared after this."""
        self._has_started = True
        return list(self._hooks.values())

    def copy_users(self) -> None:
        """What fumehood has installed, the config folder, and the folders above the workspace."""
        gate = self._context.gate
        for version, load in installed_versions(gate, "skill"):
            self._offer_installed(version.name, str(version.folder(gate.state.folder)), load)
        tree = users_tree(gate, self._context.note)
        self._copy_text(tree, f"{self._config}/CLAUDE.md")
        self._copy_folders(tree, self._config)
        tree = above_tree(gate, self._context.note)
        for above in Path(self._root).parents[:-1]:
            status = above.stat()
            if status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o002:
                for name in _FILES:
                    self._copy_text(tree, f"{above}/{name}", depth=_MAX_IMPORT_DEPTH)

    def _offer_installed(self, name: str, folder: str, load: Callable[[], Skill]) -> None:
        tree = folder_tree(self._context.gate, folder)
        for file in [n for n in tree.names(folder) if n.lower() == "skill.md"][:1]:
            moved = Tree(lambda _: tree.text(f"{folder}/{file}"), tree.names)  # noqa: B023
            place = f"{self._config}/skills/{name}/SKILL.md"
            self.offer(moved, place, name, is_skill=True, load=lambda _: load())

    def copy_down_to(self, folder: str) -> None:
        way = (str(one) for one in (Path(folder), *Path(folder).parents))
        if new := [f for f in way if within(f, self._root) and f not in self._entered]:
            self._copy_workspaces(new)

    def refresh(self) -> None:
        self._copy_workspaces(sorted(self._entered))

    def before_copy(self, path: str) -> None:
        """The program loads a skill as soon as it has a copy, so that must be known first."""
        if "/.claude/" in path and within(path, self._root):
            self._copy_workspaces([path.partition("/.claude/")[0]])

    def _copy_workspaces(self, folders: list[str]) -> None:
        def copy(reader: ViewReader) -> None:
            tree = workspace_tree(reader)
            for folder in folders:
                for name in (*_FILES, ".claude/CLAUDE.md"):
                    self._copy_text(tree, f"{folder}/{name}")
                self._copy_folders(tree, f"{folder}/.claude")
            if self._root in folders and (head := tree.text(f"{self._root}/.git/HEAD")):
                self._context.skeleton.write(f"{self._root}/.git/HEAD", head)

        wanted = (*_FILES, ".claude")
        self._entered.update(folders)
        folders = [f for f in folders if f == self._root or _has_any(f, wanted)]
        if folders:
            with_reader(self._context.gate, "load instructions", copy)

    def _copy_folders(self, tree: Tree, top: str) -> None:
        for name, is_folder in sorted(tree.names(f"{top}/skills").items()):
            folder = f"{top}/skills/{name}"
            if is_folder and not (top == self._config and f"{folder}/SKILL.md" in self._judged):
                for file in [n for n in tree.names(folder) if n.lower() == "skill.md"][:1]:
                    self.offer(tree, f"{folder}/{file}", name, is_skill=True)
        for path in markdown_below(tree, commands := f"{top}/commands"):
            name = path.removeprefix(f"{commands}/").removesuffix(".md").replace("/", ":")
            self.offer(tree, path, name, is_skill=False)
        for path in markdown_below(tree, f"{top}/agents"):
            self._judge(tree, path, self._check_agent)
        for name in ("rules", "output-styles"):
            for path in markdown_below(tree, f"{top}/{name}"):
                self._copy_text(tree, path)

    def _judge(self, tree: Tree, file: str, check: Callable[[str, bytes], None]) -> bool:
        """Copy it, unless `check` raises. Returns whether the program has it."""
        if (data := tree.text(file)) is None:
            return False
        with self._lock:
            if self._judged.get(file) != (digest := hashlib.sha256(data).digest()):
                self._judged[file] = digest
                try:
                    with explained():
                        check(file, data)
                    self._left_out.discard(file)
                except FumehoodError as error:
                    self._context.note(f"left out: {error}")
                    self._left_out.add(file)
                    self._copied.discard(file)
                    self._context.skeleton.remove(file)
            return file not in self._left_out and self.put(file, data)

    def _check_agent(self, file: str, data: bytes) -> None:
        if b"hooks" in data:
            text = parse_manifest(data, PurePath(file), stem := PurePath(file).stem, bare=True)
            self._declare(FrontMatter.of_agent(file, (text.name, stem), text.hooks))

    def _declare(self, found: FrontMatter) -> None:
        if found.hooks and not self._has_started:
            self._hooks[found.file] = found
        elif found.hooks and found.hooks != getattr(self._hooks.get(found.file), "hooks", None):
            raise FumehoodError(f"{found.file} has hooks that are new since the start; start again")

    def offer(
        self,
        tree: Tree,
        file: str,
        name: str,
        *,
        is_skill: bool,
        load: Callable[[SkillManifest], Skill] | None = None,
        has_hooks: bool = True,
    ) -> bool:
        """One that cannot be given a subject, or that the team has not approved, is left out."""
        path, short = os.path.dirname(file) if is_skill else file, name.rpartition(":")[2]

        def check(_: str, data: bytes) -> None:
            text = parse_manifest(data, PurePath(file), short, bare=True)
            used = threading.Event()

            @cache
            def loaded() -> Skill | Subject:
                if load or is_skill:
                    return load(text) if load else load_folder(Path(path), manifest=text)
                digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
                return Subject(f"skill:{text.name}", path, digest)

            def use() -> Skill | Subject:
                used.set()
                return loaded()

            if self._is_locked:
                one, policy = loaded(), self._context.gate.policies.current()
                check_approved(policy, one.subjects if isinstance(one, Skill) else [one])
            if has_hooks:
                self._declare(
                    FrontMatter(file, text.hooks, lambda _: used.is_set(), lambda: offer.loaded)
                )
            own = name.lower().removesuffix(short.lower()) + text.name
            names = (name.lower(), short.lower(), own, text.name)
            offer = Offer(names, path, text.description, text.body, use, self._root)
            self._context.attribution.offer([offer])

        return self._judge(tree, file, check)

    def _copy_text(self, tree: Tree, path: str, depth: int = 0) -> None:
        """With the files that it imports."""
        if self.is_settings(path) or (depth and (path in self._copied or _is_loaded(path))):
            return
        if (data := tree.text(path)) is not None and self.put(path, data):
            imports = mentions_in(data.decode(errors="replace"), os.path.dirname(path))
            for imported in imports if depth < _MAX_IMPORT_DEPTH else ():
                is_state = within(imported, self._config) and not imported.endswith((".md", ".txt"))
                if not (is_state or imported.endswith("/.claude.json")):
                    self._copy_text(tree, imported, depth + 1)

    def put(self, path: str, data: bytes) -> bool:
        skeleton = self._context.skeleton
        with self._lock:
            if len(self._copied) >= _MAX_FILES and path not in self._copied:
                raise FumehoodError(f"there are over {_MAX_FILES:,} files of instructions")
            if skeleton.covers(path):
                self._copied.add(path)
                skeleton.write(path, self._context.gate.state.redactor.redact(data))
            return path in self._copied


def _is_loaded(path: str) -> bool:
    """As a skill or a command, which gets its copy once it has been judged."""
    return bool(re.search(r"(?i)/\.claude/(?:commands/.*\.md|skills/[^/]+/skill\.md)\Z", path))


def _has_any(folder: str, names: tuple[str, ...]) -> bool:
    return any(os.path.lexists(f"{folder}/{name}") for name in names)
