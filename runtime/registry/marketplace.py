"""A marketplace's entries for the plugins stored in it, and the manifests that they make."""

import posixpath
from collections.abc import Iterator
from typing import Any

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.skills.fields.keys import other_keys
from fumehood.runtime.skills.plugins.layout import MAX_BYTES, ONLY_LISTED, document_of, name_of

from .sources import SourceTree

_FILES = (".claude-plugin/marketplace.json", ".agents/plugins/marketplace.json")
_COMPONENTS = ("skills", "commands", "agents", "hooks", "mcpServers")
_ABOUT_THE_LISTING = ("source", "strict", "relevance", "policy", "defaultEnabled")
MAX_ENTRIES = 10_000


@frozen
class Entry:
    """One plugin, as a marketplace lists it."""

    name: str
    folder: str
    fields: dict[str, Any]
    is_at_root: bool = False

    @property
    def is_available(self) -> bool:
        policy = self.fields.get("policy")
        return not isinstance(policy, dict) or policy.get("installation") != "NOT_AVAILABLE"

    def manifest(self, own: dict[str, Any] | None, name: str) -> dict[str, Any]:
        """The plugin's own manifest with what this entry adds. Equal, if that is only metadata."""
        fields = {key: v for key, v in self.fields.items() if key not in _ABOUT_THE_LISTING}
        if self.is_at_root and fields.get("skills"):
            fields[ONLY_LISTED] = True
        if own is None:
            return fields
        merged = own | ({} if name_of(own, "plugin.json") == name else {"name": name})
        for key, value in fields.items():
            if key in _COMPONENTS and own.get(key) not in (None, value):
                merged[key] = [*_as_list(own[key]), *_as_list(value)]
            elif key in ("commands", "agents") and key not in own:  # It adds to the default.
                merged[key] = [key, *_as_list(value)]
            elif any(other_keys({key: value}, ())):
                merged.setdefault(key, value)
        return merged


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def document_at(tree: SourceTree, path: str) -> dict[str, Any]:
    if (file := tree.files[tree.resolve(path) or ""]).size > MAX_BYTES:
        raise FumehoodError(f"{path}: it may be at most {MAX_BYTES >> 20} MiB")
    return document_of(b"".join(tree.read(file)), path)


def entries_for(tree: SourceTree, top: str, problems: list[str]) -> list[Entry]:
    """Those in or below `top`, from the nearest marketplace in or above it."""
    root = top
    while True:
        files = (posixpath.join(root, name) for name in _FILES)
        if found := [file for file in files if tree.resolve(file) in tree.files]:
            break
        if not root:
            return []
        root = posixpath.dirname(root)
    entries: dict[str, Entry] = {}
    for file in found:
        for entry in _entries(tree, root, file, problems if root == top else []):
            if not top or f"{entry.folder}/".startswith(f"{top}/"):
                entries.setdefault(entry.name, entry)
    return list(entries.values())


def _entries(tree: SourceTree, root: str, file: str, problems: list[str]) -> Iterator[Entry]:
    """An unreadable marketplace is an error: its entries may have guards."""
    document, elsewhere = document_at(tree, file), 0
    listed, metadata = document.get("plugins", []), document.get("metadata")
    if not isinstance(listed, list) or len(listed) > MAX_ENTRIES:
        raise FumehoodError(f"{file}: `plugins` must be a list of up to {MAX_ENTRIES:,} entries")
    base = metadata.get("pluginRoot") if isinstance(metadata, dict) else None
    for number, fields in enumerate(listed, 1):
        source = fields.get("source") if isinstance(fields, dict) else None
        if isinstance(source, dict) and source.get("source") != "local":
            elsewhere += 1
            continue
        source = source.get("path") if isinstance(source, dict) else source
        try:
            if not isinstance(source, str):
                raise FumehoodError(f"{file}: entry {number} has no `source`")
            name = name_of(fields, f"{file}: entry {number}")
            if isinstance(base, str) and "/" not in source and source != ".":
                source = f"{base}/{source}"
            folder = tree.resolve(f"{root}/{source}", root)
            if folder is None or folder not in tree.folders or source.startswith("/"):
                raise FumehoodError(f"{file}: the source of {name} is no folder of the marketplace")
        except FumehoodError as error:
            problems.append(str(error))
        else:
            yield Entry(name, folder, fields, folder == root)
    if elsewhere:
        problems.append(f"{file} lists {elsewhere:,} more, to be installed from their own URLs")
