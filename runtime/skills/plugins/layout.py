"""Reading a plugin's folder. No path in its files is followed out of that folder."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained

from ..content import digest_of, list_files
from ..discovery import skills_below
from ..manifest import SkillManifest, manifest_in, parse_manifest, read_manifest
from ..skill import PLUGIN, Skill
from .hook import Hook, hooks_in

MANIFESTS = (".claude-plugin/plugin.json", ".codex-plugin/plugin.json")
MAX_BYTES = 1 << 20
MAX_PARTS, MAX_HOOKS, MAX_SERVERS = 5000, 100, 100
_NAME = re.compile(r"[^\W_][\w.-]{0,63}")


@frozen
class PluginPart:
    """A skill, a command or an agent: a text for the model to follow."""

    kind: str
    name: str
    path: str
    """Of its file, within the plugin."""
    description: str
    implicit: bool


@frozen
class PluginLayout:
    """Everything that a plugin contains."""

    name: str
    version: str
    description: str
    parts: tuple[PluginPart, ...]
    hooks: tuple[Hook, ...]
    servers: dict[str, Any]
    """Each MCP server's entry, as it is written."""
    warnings: tuple[str, ...]


def document_of(data: bytes, file: object) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise FumehoodError(f"{file}: it may be at most {MAX_BYTES >> 20} MiB")
    try:
        document = json.loads(data)
        json.dumps(document, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise FumehoodError(f"{file}:{error.lineno}: this is not JSON: {error.msg}") from None
    except UnicodeError:
        raise FumehoodError(f"{file}: this is not UTF-8 text; save it as UTF-8") from None
    except (RecursionError, ValueError):
        raise FumehoodError(f"{file}: it is nested too deeply, or has too long a number") from None
    if not isinstance(document, dict):
        raise FumehoodError(f"{file}:1: expected a JSON object")
    return document


def name_of(manifest: dict[str, Any], file: object) -> str:
    raw = manifest.get("name")
    name = "-".join(raw.lower().split()) if isinstance(raw, str) else ""
    # `plugin:NAME` always means a whole plugin.
    if not _NAME.fullmatch(name) or name == "plugin" or len(name.encode()) > 128:
        raise FumehoodError(f"{file}: it needs a `name` of up to 64 letters, digits and hyphens")
    return name


def manifest_of(folder: Path) -> tuple[str, dict[str, Any]]:
    for name in MANIFESTS:
        if (folder / name).is_file():
            return name, _document(folder, name)
    raise FumehoodError(f"{folder} is no plugin: it has no {' and no '.join(MANIFESTS)}")


def read_layout(folder: Path) -> PluginLayout:
    """An unreadable part is left out. Unreadable hooks are an error, as they may be guards."""
    file, manifest = manifest_of(folder)
    warnings: list[str] = []
    parts: dict[str, PluginPart] = {}
    for part in _parts(folder, manifest, warnings):
        if (first := parts.setdefault(part.name, part)).path != part.path:
            warnings.append(f"{part.path} is left out: {first.path} has its name")
        if len(parts) > MAX_PARTS:
            raise FumehoodError(f"a plugin may have {MAX_PARTS:,} skills, commands and agents")
    hooks = [
        hook
        for place, document in _settings(folder, file, manifest.get("hooks"), "hooks/hooks.json")
        for hook in hooks_in(document, place, warnings)
    ]
    servers: dict[str, Any] = {}
    for place, document in _settings(folder, file, manifest.get("mcpServers"), ".mcp.json"):
        if not isinstance(entries := document.get("mcpServers", document), dict):
            raise FumehoodError(f"{place}: `mcpServers` must map names to servers")
        servers |= entries
    if len(hooks) > MAX_HOOKS or len(servers) > MAX_SERVERS:
        raise FumehoodError(f"a plugin may have {MAX_HOOKS} hooks and {MAX_SERVERS} MCP servers")
    unused = ("lspServers", "outputStyles", "apps", "userConfig", "dependencies")
    warnings += [f"fumehood makes no use of its `{key}`" for key in unused if manifest.get(key)]
    version, description = (str(manifest.get(key) or "") for key in ("version", "description"))
    shown = tuple(shortened(warning, 400) for warning in dict.fromkeys(warnings))[:50]
    found = (tuple(parts.values()), tuple(hooks), servers, shown)
    return PluginLayout(name_of(manifest, file), version, description, *found)


def read_part(folder: Path, kind: str, path: str) -> SkillManifest:
    file = folder / path
    if kind == "skill":
        return read_manifest(file, file.parent.name)
    with file.open("rb") as opened:
        return parse_manifest(opened.read(MAX_BYTES + 1), PurePath(path), file.stem, bare=True)


def _within(folder: Path, path: object) -> Path:
    if isinstance(path, str) and "\0" not in path and len(path) < 1024:
        place = Path(os.path.realpath(folder / path.removeprefix("${CLAUDE_PLUGIN_ROOT}/")))
        if place.is_relative_to(folder):
            return place
    raise FumehoodError(f"plugin.json: {shortened(repr(path), 200)} is no path within the plugin")


def _document(folder: Path, path: str) -> dict[str, Any]:
    if not (file := _within(folder, path)).is_file():
        raise FumehoodError(f"plugin.json: there is no file {shortened(path, 200)}")
    with file.open("rb") as opened:
        return document_of(opened.read(MAX_BYTES + 1), file.relative_to(folder))


def _as_list(value: object) -> list[Any]:
    values = value if isinstance(value, list) else [] if value is None else [value]
    if len(values) > MAX_HOOKS * 10:
        raise FumehoodError(f"plugin.json: a list may have {MAX_HOOKS * 10:,} entries")
    return values


def _settings(
    folder: Path, manifest: str, named: object, default: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The default file's settings, then those that the manifest names or holds inline."""
    seen, defaults = set[Path](), [default] if (folder / default).is_file() else []
    for entry in [*defaults, *_as_list(named)]:
        if isinstance(entry, dict):
            yield manifest, entry
        elif (place := _within(folder, entry)) not in seen:
            seen.add(place)
            yield str(place.relative_to(folder)), _document(folder, entry)


def _parts(folder: Path, manifest: dict[str, Any], warnings: list[str]) -> Iterator[PluginPart]:
    for kind in ("skill", "command", "agent"):
        named = [f"{kind}s", *_as_list(manifest.get(f"{kind}s"))]
        tops = dict.fromkeys(_within(folder, path) for path in named)
        files = {file: top for top in tops for file in _files(top, kind)}
        for file, top in files.items():
            path = str(file.relative_to(folder))
            try:
                with explained():
                    text = read_part(folder, kind, path)
            except FumehoodError as error:
                warnings.append(f"left out: {str(error).replace(f'{folder}/', '')}")
                continue
            name = text.name
            if kind == "command":  # A command is named after its file.
                below = (file.relative_to(top) if file != top else Path(file.name)).with_suffix("")
                name = ":".join(re.sub(r"[^\w.-]+", "-", part.lower()) for part in below.parts)
            description = text.description or text.body[:200].partition("\n")[0].lstrip("# ")
            yield PluginPart(kind, name[:128], path, description[:2000], text.implicit)


def _files(top: Path, kind: str) -> list[Path]:
    if kind == "skill":
        return list(filter(None, (manifest_in(found.path) for found in skills_below(top))))
    files = [top] if top.is_file() else sorted(top.rglob("*.[mM][dD]"))
    return [file for file in files if file.is_file() and file.name.lower() != "readme.md"]


def load_plugin(folder: Path, given: dict[str, Any] | None = None) -> Skill:
    """Load a whole plugin as a `Skill` with no body. `given` stands in for its manifest."""
    listing = list_files(folder := folder.resolve())
    file, manifest = (str(folder), given) if given else manifest_of(folder)
    return Skill(
        name=PLUGIN + name_of(manifest, file),
        description=str(manifest.get("description") or ""),
        folder=folder,
        digest=digest_of(folder, listing),
        body="",
        allowed_tools=(),
        metadata={},
        warnings=(),
        installed=True,
        folder_name="",
        file_listing=listing,
        source=str(folder),
        implicit=False,
    )
