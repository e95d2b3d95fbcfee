import json

import pytest

from fumehood import FumehoodError, Registry, list_plugins
from support import write
from support.plugins import install, plugin
from support.skills import manifest


def marketplace(hood, *entries, file=".claude-plugin/marketplace.json", **more):
    write(hood.base / "plugins", {file: json.dumps({"plugins": entries, **more})})
    return hood.base / "plugins"


def test_an_entry_stands_in_for_a_manifest_or_adds_to_it(hood):
    alone = install(plugin(hood, "plain", {"commands/a.md": "A"})).steps[0].version.digest
    with Registry(kind="plugin") as registry:
        registry.remove("plain")
    plugin(hood, "guarded", {"commands/a.md": "A", "more/b.md": "B"})
    plugin(hood, "off", defaultEnabled=False)
    files = {f"skills/{name}/SKILL.md": manifest(name) for name in "xy"}
    write(hood.base / "plugins", {"all/lsp/README.md": "", **files})
    guard = {"PreToolUse": [{"hooks": [{"command": "exit 2"}]}]}
    source = marketplace(
        hood,
        {"name": "lsp", "source": "lsp", "strict": False, "lspServers": {"c": {}}},
        {"name": "renamed", "source": "./plain", "description": "Plain.", "category": "x"},
        {"name": "guarded", "source": "./guarded", "hooks": guard, "commands": "./more"},
        *({"name": n, "source": "./", "strict": False, "skills": [f"./skills/{n}"]} for n in "xy"),
        {"name": "far", "source": {"source": "github", "repo": "a/b"}},
        {"name": "out", "source": "../ws"},
        metadata={"pluginRoot": "./all"},
    )
    notes = "\n".join(install(source).notes)
    found = {p.name: p for p in list_plugins()}
    assert {name: (*p.skills, *p.commands, *p.hooks) for name, p in found.items()} == {
        "guarded": ("guarded:a", "guarded:b", "PreToolUse"),
        "lsp": (),
        "plain": ("plain:a",),
        "x": ("x:x",),
        "y": ("y:y",),
    }
    assert found["lsp"].warnings == ("fumehood makes no use of its `lspServers`",)
    assert found["plain"].digest == alone
    assert all(part in notes for part in ("--only: off", "lists 1 more", "source of out is no"))
    with Registry(kind="plugin") as registry:
        assert {step.action for step in registry.plan_update(*found).steps} == {"keep"}
    assert [step.name for step in install(source, only=["off"]).steps] == ["off"]


def test_codexs_marketplace_and_a_folder_with_no_manifest(hood):
    plugin(hood, "gone", layout=".codex-plugin")
    entry = {"name": "gone", "source": {"source": "local", "path": "./gone"}}
    entry["policy"] = {"installation": "NOT_AVAILABLE"}
    source = marketplace(hood, entry, file=".agents/plugins/marketplace.json")
    with pytest.raises(FumehoodError, match="marks gone as not available"):
        install(source)
    write(hood.base, {"bare/commands/go.md": "Go."})
    install(hood.base / "bare")
    assert [p.commands for p in list_plugins()] == [("bare:go",)]
