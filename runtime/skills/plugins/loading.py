"""A plugin, and each of its texts, as a `Skill`: that is what a gate acts for."""

import contextlib
import json
from dataclasses import asdict, replace
from pathlib import Path

from fumehood.sandbox.scratch import write_atomically

from ..digest import digest_of, list_files
from ..installed.ledger import Ledger, Version
from ..installed.readiness import made_ready
from ..installed.store import installed_skill, stored_skill
from ..skill import PLUGIN, Skill
from .hook import Hook
from .layout import Layout, Part, manifest_of, name_of, read_layout, read_part

_VERSION = 1


def load_plugin(folder: Path) -> Skill:
    """The whole of it, with no text of its own."""
    listing, (file, manifest) = list_files(folder := folder.resolve()), manifest_of(folder)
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
        _called="",
        _listing=listing,
        source=str(folder),
        implicit=False,
    )


def layout_of(version: Version, state: Path) -> Layout:
    """Worked out once for each digest, and only from files that have that digest."""
    file = state / "cache" / f"plugin-{version.name}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads(file.read_bytes())
        if (kept["version"], kept["digest"]) == (_VERSION, version.digest):
            found = Layout(**kept["layout"])
            parts = tuple(Part(**part) for part in kept["layout"]["parts"])
            hooks = tuple(Hook(**hook) for hook in kept["layout"]["hooks"])
            return replace(found, parts=parts, hooks=hooks, warnings=tuple(found.warnings))
    layout = read_layout(stored_skill(version, state).folder)
    with contextlib.suppress(OSError):
        facts = {"version": _VERSION, "digest": version.digest, "layout": asdict(layout)}
        write_atomically(file, json.dumps(facts).encode())
    return layout


def ready_plugin(version: Version, ledger: Ledger, state: Path) -> Skill:
    plugin = made_ready(installed_skill(version, ledger, state), ledger, state)
    # The install has named the programs that are missing. Most are for parts that are not in use.
    unbuilt = (lack for lack in plugin.lacks if "fumehood skill deps" in lack)
    return replace(plugin, lacks=tuple(unbuilt))


def plugin_skill(name: str, ledger: Ledger, state: Path) -> Skill | None:
    """For `PLUGIN:PART`, or for `plugin:PLUGIN`."""
    first, _, second = name.partition(":")
    if (version := ledger.current(second if name.startswith(PLUGIN) else first, "plugin")) is None:
        return None
    plugin = ready_plugin(version, ledger, state)
    if name.startswith(PLUGIN):
        return plugin
    if not (part := next((p for p in layout_of(version, state).parts if p.name == second), None)):
        return None
    text = read_part(plugin.folder, part.kind, part.path)
    return replace(
        plugin,
        name=name,
        description=part.description,
        folder=(plugin.folder / part.path).parent if part.kind == "skill" else plugin.folder,
        body=text.body,
        allowed_tools=text.allowed_tools,
        metadata=text.metadata,
        implicit=text.implicit,
        _stored=False,
        _positional=text.positional or part.kind == "command",
        _plugin=plugin,
        _tools=text.tools if part.kind == "agent" else (),
    )
