"""`fumehood audit`."""

import json
from typing import Any

import click

from fumehood.approvals import shortened
from fumehood.runtime.result import count
from fumehood.runtime.state.audit import well_formed

from ..options import WorkspaceGroup, combine, json_option, records
from ..output import print_json, say

_SHOWN = (
    "time call event outcome command question by on_behalf_of why scope "
    "run workflow state requester schedule conversation skill plugin url "
    "secret model method host port path target to error serial signer"
)
_filters = combine(
    click.option("--subject", metavar="WHO", help="agent, or a name such as skill:acme-*."),
    click.option("--since", metavar="TIME", help="From 2026-01-31, 2026-01-31T09:30 or 2h ago."),
    click.option("--until", metavar="TIME", help="Before this time."),
)


@well_formed()
def _line(entry: dict[str, Any]) -> str:
    words = [str(entry[key]) for key in _SHOWN.split() if entry.get(key)]
    if chain := entry.get("chain"):
        words.insert(3 if entry.get("call") else 2, str(chain[-1]))
    if "allow" in entry:
        words.append("allow" if entry["allow"] else "deny")
    words += [entry["workspace"]] if str(entry.get("event")).startswith("trust") else []
    kind, _, act = str(entry.get("event")).partition(" ")
    words += entry.get(f"{kind}s", ()) if act == "remove" else ()
    lines = ["  ".join(words)]
    for row in entry.get("verdicts", ()):
        if row["rule"] != "default" or row["verdict"] != "allow":
            about = f"{row['action']} {', '.join(row['targets'])}"
            lines.append(f"    {row['verdict']} by {row['rule']}: {about}")
    # Some denials, such as a blocked read, have no verdict.
    judged = {row["action"] for row in entry.get("verdicts", ()) if row["verdict"] == "deny"}
    for denial in entry.get("denials", ()):
        if denial["action"] not in judged:
            rule = denial["rule"].partition('  "')[0]
            lines.append(f"    deny by {rule}: {denial['action']} {denial['target']}")
    return "\n".join(shortened(line, 300) for line in lines)


@click.group(cls=WorkspaceGroup, invoke_without_command=True)
@_filters
@click.option("--verdict", type=click.Choice(["allow", "ask", "deny"], case_sensitive=False))
@click.option("--call", metavar="ID", help="One call's entries.")
@json_option
@click.option("--jsonl", is_flag=True, help="Print JSON Lines: one object on each line.")
@click.pass_context
def audit(context: click.Context, /, as_json: bool, jsonl: bool, **filters: str | None) -> None:
    """Print the audit log, oldest first."""
    if context.invoked_subcommand:
        if jsonl or any(filters.values()):
            raise click.UsageError(f"Options of {context.invoked_subcommand} go after its name.")
        return
    opening = "["
    for entry in records().audit(**filters):
        if jsonl:
            click.echo(json.dumps(entry, separators=(",", ":")))
        elif as_json:
            click.echo(f"{opening}\n{json.dumps(entry)}", nl=False)
            opening = ","
        else:
            click.echo(_line(entry))
    if as_json and not jsonl:
        click.echo("[]" if opening == "[" else "\n]")


@audit.command()
@click.option("--head", metavar="HASH", help="An earlier last hash, which must still be there.")
@click.option("--file", metavar="FILE", help="Check this copy of a log instead of your own.")
@json_option
def verify(head: str | None, file: str | None, as_json: bool) -> None:
    """Check that no entry was altered, removed or moved."""
    entries, last = records().verify_audit(head=head, file=file)
    if as_json:
        print_json({"entries": entries, "head": last})
    else:
        click.echo(f"intact: {count(entries, 'line')}, ending in {last}")


@audit.command()
@click.argument("endpoint", metavar="[URL]", required=False)
@_filters
def export(endpoint: str | None, **filters: str | None) -> None:
    """Send the log to an OpenTelemetry collector, as spans over OTLP/HTTP."""
    say(f"fumehood: sent {count(records().export_audit(endpoint, **filters), 'span')}.")
