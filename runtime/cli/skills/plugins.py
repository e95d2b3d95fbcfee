"""`fumehood plugin`."""

from dataclasses import asdict

import click

from fumehood.approvals import shortened, visible
from fumehood.policy import Subject
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.judging.approved import pin_lines
from fumehood.runtime.result import count
from fumehood.runtime.skills.installed.plugins import list_plugins

from ..options import WorkspaceGroup, json_option
from ..output import print_json, print_table, say
from . import install
from .formatting import pin_text


@click.group(cls=WorkspaceGroup, commands=install.PLUGIN_COMMANDS)
def plugin() -> None:
    """Install plugins in the Claude or Codex layout."""
    click.get_current_context().meta["kind"] = "plugin"


@plugin.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List them, with what each brings."""
    plugins = list_plugins()
    if as_json:
        print_json([asdict(one) | {"path": str(one.path)} for one in plugins])
        return
    rows = []
    for p in plugins:
        brought = {"skill": p.skills, "command": p.commands, "agent": p.agents}
        brought |= {"hooked event": p.hooks, "MCP server": p.mcp_servers}
        counts = ", ".join(count(len(names), noun) for noun, names in brought.items() if names)
        rows.append((p.name, p.version, "(cannot be loaded)" if p.error else counts, p.source))
    print_table(("NAME", "VERSION", "BRINGS", "SOURCE"), rows, "no plugin is installed.")
    for error in filter(None, (one.error for one in plugins)):
        say(f"fumehood: error: {shortened(error, 600)}")


@plugin.command()
@json_option
@click.argument("name")
def show(name: str, as_json: bool) -> None:
    """Show one, with the names to use its parts by."""
    if not (found := next((one for one in list_plugins() if one.name == name.lower()), None)):
        raise FumehoodError(f"there is no plugin called {name!r}", fix="fumehood plugin list")
    facts = asdict(found) | {"path": str(found.path)}
    kept = install.registry().versions(found.name)
    pins = pin_lines([Subject(f"plugin:{found.name}", found.source, found.digest)])
    if as_json:
        print_json(facts | {"versions": list(map(asdict, kept)), "pin": pins})
        return
    for key, value in (facts | {"also kept": tuple(v.digest[:19] for v in kept[1:])}).items():
        for text in filter(None, value if isinstance(value, tuple) else [value]):
            click.echo(f"{key:<14}{visible(text)}")
    click.echo(pin_text(pins))
