"""`policy init`, `check` and `explain`."""

import click

from fumehood.approvals import visible

from .. import policy_tools
from ..result import count
from .common import json_option, policy_option, print_json, say, workspace, workspace_option


@click.group()
@workspace_option
def policy() -> None:
    """Write, check and question the policy."""


@policy.command()
@workspace_option
@click.argument("file", required=False)
def init(file: str | None) -> None:
    """Write a starting policy; by default as your own."""
    say(f"fumehood: wrote {visible(policy_tools.init_policy(file))}")


@policy.command()
@workspace_option
@click.argument("file", required=False)
def check(file: str | None) -> None:
    """Check a policy file; by default all that are in force."""
    files = policy_tools.check_policy(file, workspace=workspace())
    for path, rules in files.items():
        click.echo(f"{visible(path)}: valid, {count(rules, 'rule')}")
    if not files:
        say("fumehood: no policy file, so the defaults hold. `fumehood policy init` writes one.")


@policy.command()
@workspace_option
@click.argument("who")
@click.argument("action")
@click.argument("target")
@click.option("--depth", type=click.IntRange(min=0), default=0, help="The subagent's depth.")
@click.option("--by-model", is_flag=True, help="As if the model, not you, had chosen WHO.")
@policy_option
@json_option
def explain(
    who: str,
    action: str,
    target: str,
    depth: int,
    by_model: bool,
    policy: tuple[str, ...],
    as_json: bool,
) -> None:
    """Give the verdict, and the rule behind it.

    WHO is agent, skill:NAME, plugin:NAME, mcp:NAME or a skill's folder; or several, with commas.
    """
    d = policy_tools.explain(
        who, action, target, depth=depth, policy=policy, workspace=workspace(), by_model=by_model
    )
    if as_json:
        fields = ("verdict", "subject", "action", "target", "basis", "origin", "why")
        print_json({name: str(getattr(d, name)) for name in fields})
    else:
        click.echo(visible(f"{d.verdict!s}: {d.subject} {d.action} {d.target}"))
        click.echo(visible(f"  rule  {d.rule}"))
