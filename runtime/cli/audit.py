"""`audit`."""

import json

import click

from fumehood.approvals import shortened

from ..result import count
from .common import json_option, records, workspace_option


@click.group(invoke_without_command=True)
@workspace_option
@json_option
@click.pass_context
def audit(context: click.Context, as_json: bool) -> None:
    """Print the audit log, oldest first."""
    if context.invoked_subcommand:
        return
    opening = "["
    for entry in records().audit():
        if as_json:
            click.echo(f"{opening}\n{json.dumps(entry)}", nl=False)
            opening = ","
        else:
            keys: tuple[str, ...] = (
                "time",
                "call",
                "event",
                "outcome",
                "command",
                "question",
                "by",
                "why",
                "scope",
            )
            keys += ("secret", "method", "host", "port", "path", "target")
            answer = {True: ["allow"], False: ["deny"]}.get(entry.get("allow", ...), [])
            words = [str(entry[key]) for key in keys if entry.get(key)] + answer
            click.echo(shortened("  ".join(words), 300))
    if as_json:
        click.echo("[]" if opening == "[" else "\n]")


@audit.command()
@workspace_option
def verify() -> None:
    """Check that no entry was altered, removed or moved."""
    entries, head = records().verify_audit()
    click.echo(f"intact: {count(entries, 'line')}, ending in {head}")
