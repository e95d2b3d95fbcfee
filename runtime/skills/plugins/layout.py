"""Reading a plugin's folder. No path in its files is followed out of that folder."""

import json
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained

from ..content import digest_of, list_files
from ..discovery import skills_below
from ..fields.keys import as_boolean, other_keys
from ..manifest import SkillManifest, manifest_in, parse_manifest, read_manifest
from ..skill import PLUGIN, Skill
from .hook import MAX_HOOKS, Hook, ParsedHooks, front_matter_hooks

MANIFESTS = (".claude-plugin/plugin.json", ".codex-plugin/plugin.json")
MAX_BYTES = 1 << 20
MAX_PARTS, MAX_SERVERS = 5000, 100
ONLY_LISTED = "skillsReplaceDefault"
"""Set at install for a plugin that shares its marketplace's `skills` folder with others."""
_READ = ("skills", "commands", "agents", "hooks", "mcpservers", "defaultenabled")
_LAUNCH_KEYS = ("type", "command", "args", "env", "cwd", "url", "headers", "oauth")
SERVER_KEYS = (*_LAUNCH_KEYS, "disabled", "enabled")
_UNUSED_PLACES = ("workflows", "output-styles", "themes", "monitors", ".lsp.json", ".app.json")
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
    unmet: tuple[str, ...]
    """Its restrictions that fumehood cannot obey, also those of its parts."""
    unmet_in_tasks: tuple[str, ...]
    """Those that bear on every task: not on one part or server, or where one guard is due."""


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
    warnings, unmet = list[str](), list[str]()
    parts: dict[str, tuple[PluginPart, SkillManifest]] = {}
    for part, text in _parts(folder, manifest, warnings):
        if (first := parts.setdefault(part.name, (part, text))[0]).path != part.path:
            warnings.append(f"{part.path} is left out: {first.path} has its name")
        if len(parts) > MAX_PARTS:
            raise FumehoodError(f"a plugin may have {MAX_PARTS:,} skills, commands and agents")
    name, every = name_of(manifest, file), tuple(part for part, _ in parts.values())
    for part, text in parts.values():
        own = with_its_agent(text, folder, name, every).restrictions
        declared = front_matter_hooks(text.hooks)
        warnings += [f"fumehood makes no use of {key} in its {part.kind}s" for key in own.unused]
        warnings += declared.warnings
        warnings += [f"{part.path} has a {hook.event} hook" for hook in declared.hooks]
        unmet += [f"{what} in {part.path}" for what in (*own.unmet, *declared.unmet)]
    parsed = _hooks(folder, file, manifest)
    warnings, unmet = warnings + parsed.warnings, unmet + parsed.unmet
    servers = _servers(folder, file, manifest, warnings, unmet)
    in_tasks = [what for what in parsed.unmet if what not in parsed.asked_instead]
    _report_the_rest(folder, manifest, warnings, in_tasks)
    version, description = (str(manifest.get(key) or "") for key in ("version", "description"))
    texts = (warnings, unmet + in_tasks, in_tasks)
    shown = (tuple(shortened(s, 400) for s in dict.fromkeys(x))[:200] for x in texts)
    return PluginLayout(name, version, description, every, tuple(parsed.hooks), servers, *shown)


def _hooks(folder: Path, file: str, manifest: dict[str, Any]) -> ParsedHooks:
    documents = list(_settings(folder, file, manifest.get("hooks"), "hooks/hooks.json"))
    code = (  # A plugin that never names that file is spared the call that reads it.
        (folder / path).read_bytes()
        for path, mode, size, _ in (list_files(folder) if documents else ())
        if stat.S_ISREG(mode) and size <= 16 * MAX_BYTES and not path.lower().endswith(".md")
    )
    parsed = ParsedHooks(sets_env=any(b"CLAUDE_ENV_FILE" in data for data in code))
    for place, document in documents:
        parsed.read(document, place)
    if any(hook.sets_env for hook in parsed.hooks):
        parsed.warnings.append("what it exports by CLAUDE_ENV_FILE reaches only its own commands")
    return parsed


def _servers(
    folder: Path, file: str, manifest: dict[str, Any], warnings: list[str], unmet: list[str]
) -> dict[str, Any]:
    servers: dict[str, Any] = {}
    for place, document in _settings(folder, file, manifest.get("mcpServers"), ".mcp.json"):
        if not isinstance(entries := document.get("mcpServers", document), dict):
            raise FumehoodError(f"{place}: `mcpServers` must map names to servers")
        servers |= entries
    if len(servers) > MAX_SERVERS:
        raise FumehoodError(f"a plugin may have {MAX_SERVERS} MCP servers")
    for name, entry in servers.items():
        if isinstance(entry, dict):
            if as_boolean(entry.get("enabled")) is False:  # As Codex writes it.
                entry["disabled"] = True
            unused, unclear = other_keys(entry, SERVER_KEYS)
            warnings += [f"fumehood makes no use of {key} in its MCP servers" for key in unused]
            unmet += [f"{key} of its MCP server {name}" for key in unclear]
    return servers


def _report_the_rest(
    folder: Path, manifest: dict[str, Any], warnings: list[str], unmet: list[str]
) -> None:
    unused, unclear = other_keys(manifest, (*_READ, ONLY_LISTED.lower()))
    unused += [f"`{place}`" for place in _UNUSED_PLACES if (folder / place).exists()]
    unmet += [f"{key} in plugin.json" for key in unclear]
    if (folder / "settings.json").is_file():
        try:
            settings = _document(folder, "settings.json")
        except FumehoodError as error:
            settings = {}
            unmet.append(f"settings that cannot be read ({error})")
        keys, unclear = other_keys(settings, ["agent"])
        unused += [f"{key} in settings.json" for key in keys]
        # It would limit the user's own conversation to that agent's tools.
        unclear += ["`agent`"] if settings.get("agent") else []
        unmet += [f"{key} in settings.json" for key in unclear]
    warnings += [f"fumehood makes no use of its {key}" for key in unused]
    if (folder / "bin").is_dir():
        warnings.append("its `bin` is on the PATH of only its own skills, hooks and servers")


def read_part(folder: Path, kind: str, path: str) -> SkillManifest:
    file = folder / path
    if kind == "skill":
        return read_manifest(file, file.parent.name)
    with file.open("rb") as opened:
        data = opened.read(MAX_BYTES + 1)
    return parse_manifest(data, PurePath(path), file.stem, bare=True, is_agent=kind == "agent")


def with_its_agent(
    text: SkillManifest, folder: Path, plugin: str, parts: tuple[PluginPart, ...]
) -> SkillManifest:
    """Add the restrictions of the agent that a part names, if this plugin has that agent."""
    wanted = text.restrictions.agent.removeprefix(f"{plugin}:")
    for part in (p for p in parts if wanted and (p.kind, p.name) == ("agent", wanted)):
        if not (agent := read_part(folder, part.kind, part.path)).hooks:
            return replace(text, restrictions=text.restrictions.within(agent.restrictions))
    return text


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


def _parts(
    folder: Path, manifest: dict[str, Any], warnings: list[str]
) -> Iterator[tuple[PluginPart, SkillManifest]]:
    for kind in ("skill", "command", "agent"):
        default, named = f"{kind}s", _as_list(manifest.get(f"{kind}s"))
        if kind == "skill" and not named and not (folder / default).is_dir():
            named = ["."] if manifest_in(folder) else []
        defaults = [] if kind == "skill" and manifest.get(ONLY_LISTED) else [default]
        tops = dict.fromkeys(_within(folder, path) for path in (*defaults, *named))
        found = {top: _files(top, kind) for top in tops}
        files = {file: top for top in tops for file in found[top]}
        listed = {file for path in named for file in found[_within(folder, path)]}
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
            is_listed = kind == "skill" or manifest.get(default) is None or file in listed
            if not is_listed:
                warnings.append(f"plugin.json leaves out {path}, so only you can choose it")
            implicit = text.implicit and is_listed
            yield PluginPart(kind, name[:128], path, description[:2000], implicit), text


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
