"""`fumehood policy`."""

from dataclasses import asdict
from itertools import groupby
from typing import Any

import click

from fumehood.approvals import visible
from fumehood.policy import STARTERS, json_schema
from fumehood.runtime.api import policy_tools
from fumehood.runtime.result import ASK_ADMINISTRATOR, count

from ..options import WorkspaceGroup, json_option, policy_option, skill_option, workspace
from ..output import print_json, say


@click.group(cls=WorkspaceGroup)
def policy() -> None:
    """Write, check, question and roll out the policy."""


@policy.command()
@click.argument("file", required=False)
@click.option("--template", type=click.Choice(STARTERS, case_sensitive=False), default=STARTERS[0])
@click.option("--team", is_flag=True, help="With locks, and by default as policy.yaml here.")
def init(file: str | None, template: str, team: bool) -> None:
    """Write a starting policy; by default as your own."""
    say(f"fumehood: wrote {visible(policy_tools.init_policy(file, template=template, team=team))}")


@policy.command()
@click.argument("files", metavar="[FILE...]", nargs=-1)
@click.option("--strict", is_flag=True, help="Exit with 1 if there is a warning.")
def check(files: tuple[str, ...], strict: bool) -> int:
    """Check policy files, each on its own; by default all that are in force, together."""
    from fumehood.runtime.api.admin.review import lint_files, near_misses

    warned = False
    for file in files or (None,):
        found = policy_tools.policy_files(file, workspace(), None)  # Read once: may be a pipe.
        for each in found:
            click.echo(f"{visible(each.path)}: valid, {count(len(each.rules), 'rule')}")
        for warning in lint_files(found) + ([] if file else near_misses(workspace())):
            say(visible(f"{warning.origin}: warning: {warning.sentence}"))
            warned = True
        if not found:
            say(
                "fumehood: no policy file, so the defaults hold. `fumehood policy init` writes one."
            )
    return int(warned and strict)


@policy.command()
@click.argument("files", metavar="[FILE...]", nargs=-1)
def test(files: tuple[str, ...]) -> int:
    """Check the verdicts that policy.test.yaml expects. Exits with 1 if any is another."""
    from fumehood.runtime.api.admin.review import try_policy

    every = [e for file in files or (None,) for e in try_policy(file, workspace=workspace())]
    unmet = [expectation for expectation in every if not expectation.met]
    for e in unmet:
        request = f"{e.who} {e.decision.action} {e.target}"
        click.echo(visible(f"{e.origin}: {request}: {e.difference}"))
        click.echo(visible(f"  rule  {e.decision.rule}"))
    click.echo(f"{len(every) - len(unmet):,} passed, {len(unmet):,} failed")
    return 1 if unmet else 0


@policy.command()
@click.argument("old")
@click.argument("new")
@click.option("--check", "checks", is_flag=True, help="Exit with 1 if anything may be looser.")
@json_option
def diff(old: str, new: str, checks: bool, as_json: bool) -> int:
    """Say what becomes looser and what tighter, for each subject."""
    from fumehood.runtime.api.admin.review import diff_policies

    found = diff_policies(old, new)
    looser, unknown = (sum(d.direction == way for d in found) for way in ("looser", "unknown"))
    code = 1 if checks and (looser or unknown) else 0
    if as_json:
        print_json([{"name": d.who, **asdict(d)} for d in found])
        return code
    for who, differences in groupby(found, lambda d: d.who):
        click.echo(visible(who))
        for d in differences:
            label = "cannot tell" if d.direction == "unknown" else d.direction
            click.echo(visible(f"  {label:<12} {d.sentence}  ({d.origin})"))
            if d.example:
                click.echo(visible(f"  {'':<12} e.g. {d.example}"))
    if looser or unknown:
        click.echo(f"{looser:,} looser" + (f", and {unknown:,} that may be" if unknown else ""))
    else:
        click.echo("nothing is loosened" if found else "no verdict changes")
    return code


@policy.command()
@click.argument("who", required=False)
@skill_option("The same as WHO.")
def learn(who: str | None, skill: str | None) -> None:
    """Print the least policy under which this workspace's calls would have needed no question.

    WHO is a skill's name or folder, or agent; by default, every skill. Nothing is granted.
    """
    from fumehood.runtime.api.admin.learn import learn_policy

    click.echo(learn_policy(who or skill, workspace=workspace()), nl=False)


@policy.command()
def schema() -> None:
    """Print the JSON Schema of a policy file, for editors."""
    click.echo(json_schema(), nl=False)


@policy.command()
@click.argument("file", default="policy.yaml")
@click.option(
    "--key", metavar="FILE", required=True, help="An SSH key; or its .pub, with ssh-agent."
)
@click.option(
    "--name",
    metavar="NAME",
    required=True,
    help="Tells this policy from others that the key signs.",
)
@click.option("--valid-days", type=float, metavar="N", help="After so long, no machine pulls it.")
def sign(file: str, key: str, name: str, valid_days: float | None) -> None:
    """Sign a team's policy, if the tests beside it pass. Publish FILE.sig beside it."""
    from fumehood.runtime.api.admin.signature import sign_policy

    signed = sign_policy(file, key, name=name, valid_days=valid_days)
    say(visible(f"fumehood: wrote {file}.sig: {signed.name}, serial {signed.serial}"))


@policy.command()
@click.argument("source", required=False)
@click.option("--ref", metavar="REF", help="The repository's branch or tag.")
@click.option("--file", metavar="PATH", help="The file in the repository, if not policy.yaml.")
@click.option("--name", metavar="NAME", help="The name that the policy must be signed under.")
def pull(source: str | None, ref: str | None, file: str | None, name: str | None) -> None:
    """As root, install a signed policy as the team's.

    SOURCE is a git repository, or the HTTPS URL or path of a .yaml file; by default the last one.
    """
    from fumehood.runtime.api.admin.rollout import pull_policy

    p = pull_policy(source, ref=ref, file=file, name=name)
    now = "is now" if p.changed else "is already"
    say(visible(f"fumehood: {p.path} {now} {p.name}, serial {p.serial}, signed by {p.signer}"))


@policy.command()
@click.argument("who")
@click.argument("action")
@click.argument("target")
@click.option("--depth", type=click.IntRange(min=0), default=0, help="The subagent's depth.")
@click.option("--by-model", is_flag=True, help="As if the model, not you, had chosen WHO.")
@policy_option
@json_option
def explain(who: str, action: str, target: str, as_json: bool, **options: Any) -> None:
    """Give the verdict, and the rule behind it.

    WHO is agent, skill:NAME, plugin:NAME, mcp:NAME, web:HOST or a skill's folder; or several,
    with commas.
    """
    d = policy_tools.explain(who, action, target, workspace=workspace(), **options)
    if as_json:
        fields = ("verdict", "subject", "action", "target", "basis", "origin", "why")
        print_json({name: str(getattr(d, name)) for name in fields})
    else:
        click.echo(visible(f"{d.verdict!s}: {d.subject} {d.action} {d.target}"))
        click.echo(visible(f"  rule  {d.rule}"))
        if d.by_team:
            click.echo(f"  fix   {ASK_ADMINISTRATOR}")
