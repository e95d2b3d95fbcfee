"""Plugins to install."""

import json

from fumehood import Registry
from support import write


def plugin(hood, name="kit", files=None, layout=".claude-plugin", **manifest):
    folder = hood.base / "plugins" / name
    write(
        folder, {f"{layout}/plugin.json": json.dumps({"name": name, **manifest}), **(files or {})}
    )
    return folder


def install(source, **options):
    with Registry(kind="plugin") as registry:
        plan = registry.plan_install(source, **options)
        assert registry.apply(plan) == {}
    return plan


def hooked(hood, name="kit", files=None, **events):
    """Installs one. Each event has a command, or a handler with its matcher, or a list of them."""
    hooks = {}
    for event, written in events.items():
        for one in written if isinstance(written, list) else [written]:
            handler = {"type": "command", **({"command": one} if isinstance(one, str) else one)}
            group = {"matcher": handler.pop("matcher", None), "hooks": [handler]}
            hooks.setdefault(event, []).append(group)
    return install(
        plugin(hood, name, {"hooks/hooks.json": json.dumps({"hooks": hooks}), **(files or {})})
    )


def saying(**fields):
    return f"echo '{json.dumps({'hookSpecificOutput': fields})}'"
