"""`fumehood bundle`."""

from dataclasses import asdict
from typing import Any

import click

from fumehood.approvals import shortened, visible
from fumehood.runtime.skills.bundles import create_bundle, list_bundles, remove_bundle

from ..options import WorkspaceGroup, json_option, workspace
from ..output import print_json, print_table, say


@click.group(cls=WorkspaceGroup)
def bundle() -> None:
    """Put several skills under one /name."""


@bundle.command()
@click.option("--description", default="", metavar="TEXT", help="For the list.")
@click.option("--instruction", default="", metavar="TEXT", help="For the model, with the skills.")
@click.option("--replace", is_flag=True, help="Overwrite a bundle of that name.")
@click.argument("name")
@click.argument("skills", metavar="SKILL...", nargs=-1, required=True)
def create(name: str, skills: tuple[str, ...], **options: Any) -> None:
    """Make a bundle of skills that are there."""
    made = create_bundle(name, skills, workspace(), **options)
    say(visible(f'fumehood: wrote {made.path}. Use it: fumehood run "/{made.name} TASK"'))


@bundle.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List them, with any that cannot be read."""
    bundles = list_bundles()
    if as_json:
        print_json([asdict(one) | {"path": str(one.path)} for one in bundles])
        return
    rows = ((b.name, ", ".join(b.skills) or "(cannot be read)", b.description) for b in bundles)
    print_table(("NAME", "SKILLS", "DESCRIPTION"), rows, "there are no bundles.")
    first = {one.name: one.path for one in reversed(bundles)}
    for one in bundles:
        if one.error:
            say(f"fumehood: error: {shortened(one.error, 600)}")
        if first[one.name] != one.path:
            say(visible(f"fumehood: clash: {one.name} means {first[one.name]}, not {one.path}"))


@bundle.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove a bundle. Its skills stay."""
    remove_bundle(name)
    say(visible(f"fumehood: removed the bundle {name}."))
