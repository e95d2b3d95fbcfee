"""Taking plugins out of their sources, with the guarantees that skills have."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fumehood.approvals import shortened
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import count, listed
from fumehood.runtime.skills.plugins.layout import (
    MANIFESTS,
    MAX_BYTES,
    PluginLayout,
    document_of,
    load_plugin,
    name_of,
    read_layout,
)
from fumehood.runtime.skills.skill import PLUGIN, Skill

from .fetcher import Fetcher
from .sources import Tree


class PluginFetcher(Fetcher):
    def _manifests(self, tree: Tree, top: str) -> Iterator[tuple[str, str]]:
        """A marketplace's are found wherever they lie. One within another is a part of that."""
        level = [top]
        while level:
            folders, level = level, []
            for folder in folders:
                paths = (posixpath.join(folder, name) for name in MANIFESTS)
                if manifest := next((p for p in paths if tree.resolve(p) in tree.files), None):
                    yield manifest, folder
                else:
                    names = sorted(tree.folders[folder] - {"node_modules"})
                    below = (posixpath.join(folder, name) for name in names)
                    level += filter(tree.folders.__contains__, below)

    def _name_in(self, tree: Tree, manifest: str) -> str:
        if (file := tree.files[tree.resolve(manifest) or ""]).size > MAX_BYTES:
            raise FumehoodError(f"{manifest}: it may be at most {MAX_BYTES >> 20} MiB")
        return name_of(document_of(b"".join(tree.read(file)), manifest), manifest)

    def _load(self, folder: Path) -> Skill:
        plugin = load_plugin(folder)
        try:
            layout = read_layout(plugin.folder)
        except FumehoodError as error:
            raise FumehoodError(f"{plugin.name.removeprefix(PLUGIN)}: {error}") from None
        return replace(plugin, warnings=(*_described(layout), *layout.warnings))


def _described(layout: PluginLayout) -> Iterator[str]:
    """For the person who decides. Hooks and servers start by themselves, so each is named."""
    for kind in ("skill", "command", "agent"):
        if names := [part.name for part in layout.parts if part.kind == kind]:
            yield f"it has {count(len(names), kind)}: {listed(names, 8)}"
    if layout.hooks:
        yield "its hooks run in every task, and see what you, the model and its tools write"
    for h in layout.hooks:
        when = " ".join(filter(None, (h.event, shortened(h.matcher, 80))))
        yield f"on {when}: {' '.join([h.command, *(h.args or ())])}"
    for name, entry in layout.servers.items():
        parts = (entry.get(key) for key in ("url", "command", "args") if isinstance(entry, dict))
        words = (w for p in parts for w in (p if isinstance(p, list) else [p]) if w is not None)
        yield f"MCP server {shortened(name, 80)}: {' '.join(map(str, words))}"
