"""`skill`, `audit` and `doctor`: commands that only look."""

import json
from dataclasses import asdict

import click

from fumehood.approvals import shortened, visible

from ..result import EXIT_CODES, Outcome, count
from ..skills import list_skills, load_skill
from .common import json_option, print_json, print_table, records, say, workspace, workspace_option

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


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


@click.command()
@workspace_option
@json_option
def doctor(as_json: bool) -> int:
    """Start a real sandbox, and name the fix for whatever is wrong."""
    from ..doctor import doctor as examine

    checks = examine(workspace())
    if as_json:
        print_json([asdict(check) for check in checks])
    else:
        for check in checks:
            status = click.style(f"{check.status:<8}", fg=_COLOURS[check.status])
            click.echo(f"{status}{check.name:<12}{visible(check.detail)}")
            if check.fix:
                click.echo(f"{'':<8}{'fix':<12}{visible(check.fix)}")
    failed = {check.name for check in checks if check.status == "failed"}
    return EXIT_CODES[Outcome.INVALID if failed == {"policy"} else Outcome.FAILED] if failed else 0
