"""The `skill` commands about how skills get chosen."""

from dataclasses import asdict

import click

from fumehood.approvals import shortened
from fumehood.runtime.result import count

from .common import (
    json_option,
    policy_option,
    print_json,
    print_table,
    say,
    when,
    workspace,
    workspace_option,
)
from .terminal import password_prompt


@click.command()
@workspace_option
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


@click.command()
@workspace_option
@json_option
@policy_option
@click.option("--model", metavar="PROVIDER:NAME", help="openai:NAME or anthropic:NAME.")
@click.option("--base-url", metavar="URL", help="Another server that speaks that protocol.")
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
    for r in () if as_json else failed:
        wrong = f"should pick {r.name}, and picked {r.picked or 'none'}"
        wrong = wrong if r.should else f"should not pick {r.name}, and did"
        click.echo(f'"{shortened(r.prompt, 100)}" {shortened(wrong, 400)}')
    say(f"fumehood: {len(routings) - len(failed):,} of {count(len(routings), 'prompt')} passed.")
    return int(bool(failed))


COMMANDS = (stats, route)
