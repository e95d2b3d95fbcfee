"""`fumehood influence`."""

from dataclasses import asdict

import click

from fumehood.runtime.result import count

from ..options import WorkspaceCommand, WorkspaceGroup, json_option, records
from ..output import print_json, print_table, say


@click.group(cls=WorkspaceGroup, invoke_without_command=True)
@json_option
@click.pass_context
def influence(context: click.Context, as_json: bool) -> None:
    """List or clear the files that hold a skill's or plugin's unreviewed text."""
    if context.invoked_subcommand is None:
        context.invoke(list_files, as_json=as_json)


@influence.command("list", cls=WorkspaceCommand)
@json_option
def list_files(as_json: bool) -> None:
    """List the files whose readers are influenced, and by whom."""
    files = records().unreviewed()
    if as_json:
        print_json([asdict(file) for file in files])
        return
    rows = ((",".join(file.subjects), file.calls[-1], file.id) for file in files)
    print_table(("WHO", "CHECKPOINT", "FILE"), rows, "no file here influences its readers.")
    if files:
        say("fumehood: see `fumehood diff CHECKPOINT`, then `fumehood influence clear PATH`.")


@influence.command(cls=WorkspaceCommand)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
def clear(paths: tuple[str, ...]) -> None:
    """Say that you have reviewed these files or folders; `.` is all of them."""
    cleared = records().mark_reviewed(*paths)
    say(f"fumehood: cleared the influence of {count(cleared, 'file')}.")
