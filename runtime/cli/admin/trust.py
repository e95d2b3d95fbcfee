"""`fumehood trust`."""

import os

import click

from fumehood.approvals import visible
from fumehood.runtime.api.trust import Project, Trust
from fumehood.runtime.state.projects import PROJECT_POLICY

from ..confirm import require_confirmation
from ..options import WorkspaceCommand, json_option, workspace
from ..output import print_json, print_table, say


@click.command(cls=WorkspaceCommand)
@click.option("--show", is_flag=True, help="Only show what it would gain.")
@click.option("--yes", is_flag=True, help="Do not ask first. It is needed with no terminal.")
@click.option("--list", "listing", is_flag=True, help="List the projects that you have trusted.")
@click.option("--revoke", is_flag=True, help="End the trust in this project.")
@json_option
def trust(show: bool, yes: bool, listing: bool, revoke: bool, as_json: bool) -> None:
    """Let this project's policy allow things, until it or its skills are edited."""
    if show + yes + listing + revoke > 1 or (as_json and not listing):
        raise click.UsageError(
            "Give one of --show, --yes, --list and --revoke; --json is for --list."
        )
    store = click.get_current_context().with_resource(Trust())
    if as_json:
        print_json([{"name": name, "state": state} for name, state in store.projects().items()])
    elif listing:
        rows = ((state, name) for name, state in store.projects().items())
        print_table(("STATE", "WORKSPACE"), rows, "no project is trusted.")
    elif revoke:
        was = "is no longer" if store.revoke(workspace()) else "was not"
        say(f"fumehood: this project {was} trusted.")
    elif (project := store.review(workspace())) is None:
        say(f"fumehood: there is nothing to trust: this project has no {PROJECT_POLICY}.")
    else:
        _show(project)
        if show:
            return
        require_confirmation("Trust it?", yes)
        store.trust(project)
        say("fumehood: trusted, until the policy is edited. An edited or new skill gains nothing.")


def _show(project: Project) -> None:
    """Nothing is shortened: the end of a pattern matters as much as its start."""
    changed = f": {', '.join(project.changed)}" if project.changed else ""
    lines = [f"{project.workspace} is {project.state}{changed}"]
    lines.append(f"  {PROJECT_POLICY}  sha256:{project.policy}")
    for skill in project.skills:
        place = os.path.relpath(skill.source, project.workspace)
        lines.append(f"  {skill.name} in {place}  {skill.digest}")
    lines.append("With trust:" if project.gains else "It allows nothing, so trust changes nothing.")
    for gain in project.gains:
        lines.append(f"  for {gain.who}, line {gain.origin.rpartition(':')[2]} {gain.sentence}")
    click.echo("\n".join(map(visible, lines)))
