"""The texts that Claude Code loads with no hook: instructions files, skills, commands and agents.

Guarantees: a workspace's text is copied only if a call could read it; the user's is never a file on
the built-in hidden list; and each skill and command that is copied is known to the attribution.
"""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

from fumehood.policy import ReadAccess, Subject
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.manifest import MAX_BYTES, parse_manifest
from fumehood.runtime.skills.skill import load
from fumehood.runtime.state.policies import user_home
from fumehood.sandbox import within
from fumehood.sandbox.view.reader import ViewReader

from ..calls.attribution import Offer
from ..calls.files import shown_names, shown_text, with_reader
from ..program import Context

_FILES = ("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md")
FOLDERS = ("skills", "commands", "agents", "rules", "output-styles")
_SETTINGS = (".claude/settings.json", ".claude/settings.local.json", ".mcp.json")
_MAX_DEPTH, _MAX_IMPORT_DEPTH, _MAX_FILES = 4, 5, 5000


class Tree(NamedTuple):
    """How to read one of the two sources."""

    text: Callable[[str], bytes | None]
    names: Callable[[str], dict[str, bool]]


class Instructions:
    """Thread-safe."""

    def __init__(self, context: Context, mentions_in: Callable[[str, str], list[str]]) -> None:
        self._context, self._root, self._mentions_in = context, context.gate.root, mentions_in
        self._config, self._lock = f"{user_home()}/.claude", threading.RLock()
        self._entered: set[str] = set()
        self._copied: set[str] = set()

    def keeps(self, path: str) -> bool:
        return path in self._copied

    def is_settings(self, path: str) -> bool:
        """The program would obey a copy of it, and run what it names in its own sandbox."""
        return path.lower().endswith(tuple(f"/{name}" for name in _SETTINGS))

    def copy_users(self) -> None:
        """Those of the config folder, and of the folders above the workspace."""
        gate = self._context.gate
        access = ReadAccess(gate.policies.current(), gate.chain())

        def text(path: str) -> bytes | None:
            real = os.path.realpath(path)
            if within(real, self._root) or within(real, str(gate.state.folder)):
                return None
            if any(access.hides(p, is_folder=False, on_purpose=True) for p in (path, real)):
                return None
            with contextlib.suppress(OSError):
                if os.path.isfile(real) and os.path.getsize(real) <= MAX_BYTES:
                    return Path(real).read_bytes()
            return None

        def names(folder: str) -> dict[str, bool]:
            with contextlib.suppress(OSError):
                return {name: os.path.isdir(f"{folder}/{name}") for name in os.listdir(folder)}
            return {}

        tree = Tree(text, names)
        self._copy_text(tree, f"{self._config}/CLAUDE.md")
        self._copy_folders(tree, self._config)
        for name in FOLDERS:
            self._context.skeleton.prune(f"{self._config}/{name}", self._copied)
        for above in Path(self._root).parents[:-1]:
            status = above.stat()
            if status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o002:
                for name in _FILES:
                    self._copy_text(tree, f"{above}/{name}", depth=_MAX_IMPORT_DEPTH)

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
            tree = Tree(
                lambda path: shown_text(reader, path, MAX_BYTES), partial(shown_names, reader)
            )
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
            files = (n for n in tree.names(f"{top}/skills/{name}") if n.lower() == "skill.md")
            for file in list(files)[:1] if is_folder else ():
                self._offer(tree, f"{top}/skills/{name}/{file}", name, is_skill=True)
        for path in _markdown_below(tree, commands := f"{top}/commands"):
            name = path.removeprefix(f"{commands}/").removesuffix(".md").replace("/", ":")
            self._offer(tree, path, name, is_skill=False)
        for name in FOLDERS[2:]:
            for path in _markdown_below(tree, f"{top}/{name}"):
                self._copy_text(tree, path)

    def _offer(self, tree: Tree, file: str, name: str, *, is_skill: bool) -> None:
        """One that cannot be given a subject is left out."""
        if (data := tree.text(file)) is None:
            return
        try:
            text = parse_manifest(data, PurePath(file), name.rpartition(":")[2], bare=True)
        except FumehoodError as error:
            self._context.note(f"left out: {error}")
            return
        path = os.path.dirname(file) if is_skill else file
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"

        def loader() -> Skill | Subject:
            if is_skill:
                return load(Path(path), manifest=text)
            return Subject(f"skill:{text.name}", path, digest)

        names = (name.lower(), name.rpartition(":")[2].lower(), text.name)
        self._context.attribution.offer([Offer(names, path, text.description, text.body, loader)])
        self._put(file, data)

    def _copy_text(self, tree: Tree, path: str, depth: int = 0) -> None:
        """With the files that it imports."""
        if self.is_settings(path) or (depth and path in self._copied):
            return
        if (data := tree.text(path)) is not None and self._put(path, data):
            imports = self._mentions_in(data.decode(errors="replace"), os.path.dirname(path))
            for imported in imports if depth < _MAX_IMPORT_DEPTH else ():
                self._copy_text(tree, imported, depth + 1)

    def _put(self, path: str, data: bytes) -> bool:
        skeleton = self._context.skeleton
        with self._lock:
            if len(self._copied) >= _MAX_FILES and path not in self._copied:
                raise FumehoodError(f"there are over {_MAX_FILES:,} files of instructions")
            if skeleton.covers(path):
                self._copied.add(path)
                skeleton.write(path, self._context.gate.state.redactor.redact(data))
            return path in self._copied


def _has_any(folder: str, names: tuple[str, ...]) -> bool:
    return any(os.path.lexists(f"{folder}/{name}") for name in names)


def _markdown_below(tree: Tree, folder: str, depth: int = 0) -> Iterator[str]:
    for name, is_folder in sorted(tree.names(folder).items()):
        if is_folder and depth < _MAX_DEPTH:
            yield from _markdown_below(tree, f"{folder}/{name}", depth + 1)
        elif name.endswith(".md"):
            yield f"{folder}/{name}"
