"""Finding the plugins of a source, by their manifests and by its marketplace.

What a marketplace's entry adds is written into the copy's manifest, so the digest covers it.
"""

import json
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fumehood.approvals import shortened
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import count, listed
from fumehood.runtime.skills.plugins.layout import (
    MANIFESTS,
    PluginLayout,
    load_plugin,
    manifest_of,
    name_of,
    read_layout,
)
from fumehood.runtime.skills.skill import Skill

from .fetcher import Fetcher, described
from .marketplace import Entry, document_at, entries_for
from .sources import SourceTree

_DEFAULT_PLACES = ("skills", "commands", "agents", "hooks", ".mcp.json")


class PluginFetcher(Fetcher):
    """A `Fetcher` for plugins."""

    @cached_property
    def _entries(self) -> dict[tuple[SourceTree, str, str], Entry]:
        """By source, folder and the name that the plugin gets."""
        return {}

    def _manifest_in(self, tree: SourceTree, folder: str) -> str | None:
        paths = (posixpath.join(folder, name) for name in MANIFESTS)
        return next((path for path in paths if tree.resolve(path) in tree.files), None)

    def _name_in(self, tree: SourceTree, manifest: str) -> str:
        return name_of(document_at(tree, manifest), manifest)

    def _find(self, tree: SourceTree, top: str) -> tuple[dict[str, str], list[str]]:
        available, problems = super()._find(tree, top)
        entries = entries_for(tree, top, problems)
        if not (available or problems or entries) and tree.folders[top] & set(_DEFAULT_PLACES):
            name = name_of({"name": posixpath.basename(top) or tree.name}, "its folder")
            entries = [Entry(name, top, {"name": name})]  # A manifest is optional.
        sharing = Counter(entry.folder for entry in entries)
        own_names = {folder: name for name, folder in available.items()}
        available = {name: folder for name, folder in available.items() if not sharing[folder]}
        for entry in entries:
            folder = entry.folder
            name = own_names.get(folder, entry.name) if sharing[folder] == 1 else entry.name
            if not entry.is_available:
                problems.append(f"its marketplace marks {name} as not available")
            else:  # It takes the name from a copy that the marketplace does not list.
                available[name], self._entries[tree, folder, name] = folder, entry
        return available, problems

    def _by_default(self, tree: SourceTree, available: Mapping[str, str]) -> list[str]:
        def is_enabled(name: str, folder: str) -> bool:
            entry, file = self._entries.get((tree, folder, name)), self._manifest_in(tree, folder)
            fields = (document_at(tree, file) if file else {}) | (entry.fields if entry else {})
            return fields.get("defaultEnabled") is not False

        wanted = [name for name, folder in available.items() if is_enabled(name, folder)]
        if len(available) == 1:  # The user has chosen it by naming its source.
            return list(available)
        if off := [name for name in available if name not in wanted]:
            self.notes.append(f"left out unless you name it with --only: {listed(off, 30)}")
        return wanted

    def _load(self, folder: Path, tree: SourceTree, path: str) -> tuple[Skill, Sequence[str]]:
        try:
            if entry := self._entries.get((tree, path, folder.name)):
                _write_manifest(folder.resolve(), entry)
            plugin = load_plugin(folder)
            layout = read_layout(plugin.folder)
        except FumehoodError as error:
            raise FumehoodError(f"{folder.name}: {error}") from None
        return replace(plugin, warnings=(*_summary(layout), *layout.warnings)), layout.unmet


def _write_manifest(folder: Path, entry: Entry) -> None:
    has_own = any((folder / name).is_file() for name in MANIFESTS)
    file, own = manifest_of(folder) if has_own else (MANIFESTS[0], None)
    if (manifest := entry.manifest(own, folder.name)) != own:
        (place := folder / file).parent.mkdir(exist_ok=True)
        place.unlink(missing_ok=True)
        place.write_text(json.dumps(manifest, indent=2) + "\n")
        place.chmod(0o644)


def _summary(layout: PluginLayout) -> Iterator[str]:
    """For the user. Hooks and servers start automatically, so each is listed."""
    for kind in ("skill", "command", "agent"):
        if names := [part.name for part in layout.parts if part.kind == kind]:
            yield f"it has {count(len(names), kind)}: {listed(names, 8)}"
    if not (layout.parts or layout.hooks or layout.servers):
        yield "it has nothing that fumehood can use"
    if layout.hooks:
        yield "its hooks run in every task, and see what you, the model and its tools write"
    yield from map(described, layout.hooks)
    for name, entry in layout.servers.items():
        parts = (entry.get(key) for key in ("url", "command", "args") if isinstance(entry, dict))
        words = (w for p in parts for w in (p if isinstance(p, list) else [p]) if w is not None)
        yield f"MCP server {shortened(name, 80)}: {' '.join(map(str, words))}"
