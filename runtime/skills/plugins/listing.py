"""The plugins that are installed."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.state.state import PathLike, places

from ..installed.ledger import Ledger, Version
from ..loose import Found
from ..skill import Skill
from .layout import Layout
from .loading import layout_of, ready_plugin


@frozen
class Plugin:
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
class Active:
    """One that takes part in every task, by its hooks or its servers."""

    plugin: Skill
    layout: Layout


@explained()
def list_plugins(*, home: PathLike | None = None) -> list[Plugin]:
    state = places(home)[0]
    with closing(Ledger(state)) as ledger:
        return [_entry(version, state) for version in ledger.installed("plugin")]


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
        warnings=layout.warnings,
    )


def parts_of(versions: list[Version], state: Path) -> Iterator[Found]:
    """Their skills, commands and agents, as entries among the skills."""
    for v in versions:
        whole = Found(v.name, "", v.folder(state), True, source=v.origin.source, digest=v.digest)
        whole = replace(whole, commit=v.origin.commit or None, plugin=v.name)
        try:
            parts = layout_of(v, state).parts
        except FumehoodError as error:
            yield replace(whole, name=f"{v.name}:", error=str(error), implicit=False)
            continue
        for p in parts:
            path = (whole.path / p.path).parent if p.kind == "skill" else whole.path / p.path
            name = f"{v.name}:{p.name}"
            yield replace(
                whole, name=name, description=p.description, path=path, implicit=p.implicit
            )


def active_plugins(state: Path) -> list[Active]:
    """One whose files were altered is an error, and is not skipped: its hooks may guard."""
    with closing(Ledger(state)) as ledger:
        layouts = ((v, layout_of(v, state)) for v in ledger.installed("plugin"))
        return [
            Active(ready_plugin(version, ledger, state), layout)
            for version, layout in layouts
            if layout.hooks or layout.servers
        ]
