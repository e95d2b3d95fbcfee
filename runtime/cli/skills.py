"""`skill`."""

import json
from dataclasses import asdict

import click

from fumehood.approvals import shortened, visible

from ..skills import list_skills, load_skill
from .common import json_option, print_json, print_table, say, workspace, workspace_option


@click.group()
@workspace_option
def skill() -> None:
    """See the skills that can be used by name."""


@skill.command("list")
@workspace_option
@json_option
def list_(as_json: bool) -> None:
    """List them, with any that cannot be loaded."""
    found = list_skills(workspace())
    if as_json:
        click.echo(json.dumps([asdict(entry) for entry in found], indent=2, default=str))
        return
    rows = (
        (f.name, str(f.path), "(cannot be loaded)" if f.error else " ".join(f.description.split()))
        for f in found
    )
    print_table(("NAME", "FOLDER", "DESCRIPTION"), rows, "no skills were found.")
    for entry in found:
        if entry.error:
            say(f"fumehood: error: {shortened(entry.error, 600)}")
        if entry.shadowed_by:
            say(
                visible(
                    f"fumehood: clash: {entry.name} means {entry.shadowed_by}, not {entry.path}"
                )
            )
        for warning in entry.warnings:
            say(f"fumehood: warning: skill {shortened(f'{entry.name}: {warning}', 400)}")


@skill.command()
@workspace_option
@json_option
@click.argument("name", metavar="NAME|PATH")
def show(name: str, as_json: bool) -> None:
    """Show one skill, with the source and digest to pin it by."""
    found = load_skill(name, workspace())
    facts = {
        "name": found.name,
        "description": found.description,
        "source": str(found.folder),
        "digest": found.digest,
        "allowed_tools": found.allowed_tools,
        "warnings": found.warnings,
    }
    if as_json:
        print_json(facts | {"metadata": found.metadata})
        return
    for key, value in facts.items():
        for text in [value] if isinstance(value, str) else value:
            click.echo(f"{key:<14}{visible(text)}")
