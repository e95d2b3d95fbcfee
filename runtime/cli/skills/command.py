"""`fumehood skill`. Its subcommands that change what is installed are in `install`."""

import json
from collections.abc import Sequence
from dataclasses import asdict

import click

from fumehood.approvals import shortened, visible
from fumehood.runtime.gate.judging.approved import pin_lines
from fumehood.runtime.result import count
from fumehood.runtime.skills import list_skills, load_skill, search_skills
from fumehood.runtime.skills.discovery import SkillEntry

from ..options import WorkspaceGroup, json_option, model_options, policy_option, workspace
from ..output import print_json, print_table, say, when
from ..terminal import password_prompt
from . import install
from .formatting import pin_text, scan_lines


@click.group(cls=WorkspaceGroup, commands=install.COMMANDS)
def skill() -> None:
    """Install, scan and find skills."""


@skill.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List them, with any that cannot be loaded."""
    _print(list_skills(workspace()), as_json)


@skill.command()
@json_option
@click.argument("words", nargs=-1, required=True)
def search(words: tuple[str, ...], as_json: bool) -> None:
    """Find them by words of their names and descriptions."""
    _print(search_skills(" ".join(words), workspace()), as_json)


def _print(found: Sequence[SkillEntry], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps([asdict(entry) for entry in found], indent=2, default=str))
        return
    rows = (
        (
            f.name,
            f.source or str(f.path),
            "(cannot be loaded)" if f.error else " ".join(f.description.split()),
        )
        for f in found
    )
    print_table(("NAME", "SOURCE", "DESCRIPTION"), rows, "no skills were found.")
    for entry in found:
        if entry.error:
            say(f"fumehood: error: {shortened(entry.error, 600)}")
        if entry.shadowed_by:
            clash = f"{entry.name} means {entry.shadowed_by}, not {entry.path}"
            say(visible(f"fumehood: clash: {clash}"))
        for warning in entry.warnings:
            say(f"fumehood: warning: skill {shortened(f'{entry.name}: {warning}', 400)}")


@skill.command()
@json_option
@click.argument("name", metavar="NAME|PATH")
def show(name: str, as_json: bool) -> None:
    """Show one skill, with the source and digest to pin it by."""
    found = load_skill(name, workspace())
    facts: dict[str, str | Sequence[str]] = {
        "name": found.name,
        "description": found.description,
        "source": found.source,
        "digest": found.digest,
        "folder": str(found.folder),
        "allowed_tools": found.allowed_tools,
        "requires": [other.name for other in found.requires],
        "environment": str(found.environment or ""),
        "policy_files": [str(file) for file in found.policy_files],
        "warnings": found.warnings,
        "lacks": found.lacks,
    }
    versions = (
        install.registry().versions(found.name) if found.in_store and ":" not in found.name else []
    )
    for key in ("path", "ref", "commit"):
        facts[key] = getattr(versions[0].origin, key) if versions else ""
    pins = pin_lines(found.subjects)
    if as_json:
        kept = list(map(asdict, versions))
        print_json(facts | {"metadata": found.metadata, "versions": kept, "pin": pins})
        return
    facts["also kept"] = [
        f"{v.digest[:19]}  {when(v.time)}  {v.origin.commit[:12]}" for v in versions[1:]
    ]
    for key, value in facts.items():
        for text in [value] if isinstance(value, str) else value:
            if text or key == "description":
                click.echo(f"{key:<14}{visible(text)}")
    click.echo(pin_text(pins))


@skill.command()
@json_option
@click.option("--all", "everything", is_flag=True, help="Every finding, with mere mentions.")
@click.option("--draft", is_flag=True, help="Print only the draft policy, for --policy.")
@click.argument("name", metavar="NAME|PATH")
def scan(name: str, as_json: bool, everything: bool, draft: bool) -> None:
    """Say what a skill, or each in a folder, seems to need, and what looks wrong."""
    from fumehood.runtime.registry.scanning import scan_skills

    scans = scan_skills(name, workspace())
    if as_json:
        print_json([asdict(one) for one in scans])
    elif draft and len(scans) > 1:
        raise click.UsageError(f"a draft is for one skill, and there are {len(scans)}")
    elif draft:
        click.echo(scans[0].draft or "version: 1\n", nl=False)
    else:
        for one in scans:
            click.echo("\n".join(scan_lines(one, everything=everything)))
        if len(scans) == 1 and scans[0].draft:
            click.echo(f"\n{scans[0].draft}", nl=False)


@skill.command()
@json_option
@click.option("--by-plugin", is_flag=True, help="One row for each plugin.")
@click.option("--days", type=float, metavar="N", help="Only the last so many.")
def stats(as_json: bool, by_plugin: bool, days: float | None) -> None:
    """Count the tasks in which you chose each skill, and those in which the model did."""
    from fumehood.runtime.skills.usage import skill_stats

    usages = skill_stats(by_plugin=by_plugin, days=days)
    if as_json:
        print_json([asdict(usage) for usage in usages])
        return
    header = ("NAME", "EXPLICIT", "IMPLICIT", "FAILURES", "FAILED CALLS", "DENIALS", "LAST USED")
    rows = (
        (
            u.name,
            *map(str, (u.explicit, u.implicit, u.failures, u.failed_calls, u.denials)),
            when(u.last_used),
        )
        for u in usages
    )
    print_table(header, rows, "no such use has been counted.")


@skill.command()
@json_option
@policy_option
@model_options()
@click.argument("file")
def route(
    file: str, model: str | None, base_url: str | None, policy: tuple[str, ...], as_json: bool
) -> int:
    """Check which prompts make a model pick which skill. Exits with 1 if any goes wrong."""
    from fumehood.runtime.conversations.conversation import Conversation

    with Conversation(workspace(), policy=policy, ask_password=password_prompt()) as conversation:
        routings = conversation.check_routing(file, model=model, base_url=base_url)
    failed = [routing for routing in routings if not routing.passed]
    if as_json:
        print_json([asdict(routing) for routing in routings])
    else:
        for r in failed:
            wrong = f"should pick {r.name}, and picked {r.picked or 'none'}"
            wrong = wrong if r.should else f"should not pick {r.name}, and did"
            click.echo(f'"{shortened(r.prompt, 100)}" {shortened(wrong, 400)}')
    say(f"fumehood: {len(routings) - len(failed):,} of {count(len(routings), 'prompt')} passed.")
    return 1 if failed else 0
