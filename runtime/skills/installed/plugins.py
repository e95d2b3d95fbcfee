"""Installed plugins: listing them, and loading a plugin or one of its parts as a `Skill`."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.state.state import PathLike, places

from ..cache import read_cache, write_cache
from ..discovery import SkillEntry
from ..plugins.hook import Hook
from ..plugins.layout import PluginLayout, PluginPart, read_layout, read_part, with_its_agent
from ..skill import PLUGIN, Skill
from .database import RegistryDb, Version
from .environments import with_dependencies
from .store import installed_skill, stored_skill


@frozen
class Plugin:
    """An installed plugin, as `list_plugins` shows it."""

    name: str
    description: str
    path: Path
    source: str
    commit: str | None
    digest: str
    version: str = ""
    """As its author gives it."""
    skills: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    agents: tuple[str, ...] = ()
    hooks: tuple[str, ...] = ()
    """The events on which it runs a command."""
    mcp_servers: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    error: str | None = None


@frozen
class ActivePlugin:
    """A plugin that takes part in every task, because it has hooks or MCP servers."""

    plugin: Skill
    layout: PluginLayout


@explained()
def list_plugins(*, home: PathLike | None = None) -> list[Plugin]:
    state = places(home)[0]
    with closing(RegistryDb(state)) as db:
        return [_entry(version, state) for version in db.installed("plugin")]


def _entry(v: Version, state: Path) -> Plugin:
    origin = (v.origin.source, v.origin.commit or None)
    entry = Plugin(v.name, v.description, v.folder(state), *origin, v.digest)
    try:
        layout = layout_of(v, state)
    except FumehoodError as error:
        return replace(entry, error=str(error))

    def names(kind: str) -> tuple[str, ...]:
        return tuple(f"{v.name}:{part.name}" for part in layout.parts if part.kind == kind)

    return replace(
        entry,
        version=layout.version,
        skills=names("skill"),
        commands=names("command"),
        agents=names("agent"),
        hooks=tuple(dict.fromkeys(hook.event for hook in layout.hooks)),
        mcp_servers=tuple(layout.servers),
        warnings=(*_unmet(layout), *layout.warnings),
    )


def _unmet(layout: PluginLayout) -> tuple[str, ...]:
    """Only a plugin that an earlier release has installed has any."""
    return tuple(f"fumehood cannot obey {what}" for what in layout.unmet)


def parts_of(versions: list[Version], state: Path) -> Iterator[SkillEntry]:
    """The plugins' skills, commands and agents, as entries of the list of skills."""
    for v in versions:
        whole = replace(v.entry(state), description="", plugin=v.name)
        try:
            parts = layout_of(v, state).parts
        except FumehoodError as error:
            yield replace(whole, name=f"{v.name}:", error=str(error), implicit=False)
            continue
        for p in parts:
            path = (whole.path / p.path).parent if p.kind == "skill" else whole.path / p.path
            entry = replace(whole, name=f"{v.name}:{p.name}", path=path)
            yield replace(entry, description=p.description, implicit=p.implicit)


def active_plugins(state: Path) -> list[ActivePlugin]:
    """A plugin whose files were altered raises, and is not skipped: its hooks may be guards."""
    with closing(RegistryDb(state)) as db:
        layouts = ((v, layout_of(v, state)) for v in db.installed("plugin"))
        return [
            ActivePlugin(replace(plugin, warnings=_unmet(layout)), layout)
            for version, layout in layouts
            if layout.hooks or layout.servers or layout.unmet
            for plugin in [plugin_with_dependencies(version, db, state)]
        ]


def layout_of(version: Version, state: Path) -> PluginLayout:
    """Cached by digest, and read only from files that match that digest."""
    name = f"plugin-{version.name}"
    if cached := read_cache(state, name, _cached_layout, version.digest):
        return cached
    layout = read_layout(stored_skill(version, state).folder)
    write_cache(state, name, {"digest": version.digest, "layout": asdict(layout)})
    return layout


def _cached_layout(document: dict[str, Any]) -> PluginLayout:
    layout = document["layout"]
    parts = tuple(PluginPart(**part) for part in layout["parts"])
    hooks = tuple(Hook(**hook) for hook in layout["hooks"])
    texts = {key: tuple(layout[key]) for key in ("warnings", "unmet", "unmet_in_tasks")}
    return PluginLayout(**layout | texts | {"parts": parts, "hooks": hooks})


def plugin_with_dependencies(version: Version, db: RegistryDb, state: Path) -> Skill:
    plugin = with_dependencies(installed_skill(version, db, state), db, state)
    # Missing programs were reported at install, and most are for parts that are not in use.
    unbuilt = (lack for lack in plugin.lacks if "fumehood skill deps" in lack)
    return replace(plugin, lacks=tuple(unbuilt))


def plugin_skill(name: str, db: RegistryDb, state: Path) -> Skill | None:
    """Load `PLUGIN:PART`, or the whole plugin for `plugin:PLUGIN`."""
    first, _, second = name.partition(":")
    if (version := db.current(second if name.startswith(PLUGIN) else first, "plugin")) is None:
        return None
    plugin = plugin_with_dependencies(version, db, state)
    if name.startswith(PLUGIN):
        return plugin
    parts = layout_of(version, state).parts
    if not (part := next((p for p in parts if p.name == second), None)):
        return None
    text = read_part(plugin.folder, part.kind, part.path)
    text = with_its_agent(text, plugin.folder, version.name, parts)
    return replace(
        plugin,
        name=name,
        description=part.description,
        folder=(plugin.folder / part.path).parent if part.kind == "skill" else plugin.folder,
        body=text.body,
        allowed_tools=text.allowed_tools,
        metadata=text.metadata,
        implicit=part.implicit,
        in_store=False,
        positional=text.positional or part.kind == "command",
        plugin=plugin,
        restrictions=text.restrictions,
        arguments=text.arguments,
        hooks=text.hooks,
        is_agent=part.kind == "agent",
    )
