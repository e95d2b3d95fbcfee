"""The `skill` and `plugin` subcommands that change what is installed."""

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click

from fumehood.approvals import shortened, visible
from fumehood.runtime.result import count, listed

from ..confirm import confirm, require_confirmation
from ..options import WorkspaceCommand, workspace
from ..output import print_diff, say
from ..terminal import prompt
from .formatting import joined, package_lines, package_rows, row, step_lines

if TYPE_CHECKING:
    from fumehood.runtime.registry.plan import Plan
    from fumehood.runtime.registry.registry import Registry

_yes = click.option("--yes", "-y", is_flag=True, help="Go ahead without asking.")
_ref = click.option("--ref", default="", help="The branch, tag or commit of a git repository.")
_path = click.option("--path", default="", metavar="FOLDER", help="The subfolder of the source.")
_no_deps = click.option("--no-deps", is_flag=True, help="Do not build packages.")


def registry() -> "Registry":
    from fumehood.runtime.registry.registry import Registry

    opened = Registry(workspace(), ask=prompt(), kind=_kind())
    return click.get_current_context().with_resource(opened)


def _kind() -> str:
    """`skill` or `plugin`: the group under which the command was run."""
    return str(click.get_current_context().meta.get("kind", "skill"))


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(line)
    sys.stdout.flush()


def _confirm_fetch(yes: bool) -> Callable[[str, str, str], bool]:
    return lambda by, name, url: yes or confirm(visible(f"{by} requires {name}. Fetch {url}?"))


def _apply_plan(skills: "Registry", plan: "Plan", *, yes: bool, build: bool) -> None:
    steps = [step for step in plan.steps if step.action != "keep"]
    for step in steps:
        print_diff(step.diff())
        _print(step_lines(step))
    for note in plan.notes:
        say(f"fumehood: {shortened(note, 400)}")
    if kept := [step.name for step in plan.steps if step.action == "keep"]:
        say(f"fumehood: up to date: {listed(kept, 10)}.")
    if steps:
        serious = sum(len(step.scan.serious) for step in steps)
        what = f"{listed(step.name for step in steps)}, with {count(serious, 'serious finding')}"
        require_confirmation(f"Install {what}?", yes)
    build, add = build and (yes or bool(steps)), {}
    for step in steps if build and not yes else ():
        if step.packages.suggested and confirm(
            _guesses_question(step.name, step.packages.suggested)
        ):
            add[step.name] = step.packages.suggested
    unbuilt = (
        s for s in plan.steps if (s.packages.declared and not s.packages.built) or s.name in add
    )
    if build and (names := [step.name for step in unbuilt]):
        say(f"fumehood: building the packages of {listed(names, 10)}, in a sandbox.")
    failures = skills.apply(plan, build=build, add=add)
    if steps:
        say(f"fumehood: installed {listed((step.name for step in steps), 30)}.")
    for name, error in failures.items():
        say(f"fumehood: warning: {shortened(str(error), 1500)}")
        fix = f"{error.fix or 'mend that'}; then run: fumehood {_kind()} deps {name}"
        say(visible(f"  fix   {fix}"))
    drafts = {s.name: s.scan.draft for s in steps if s.scan.draft and s.action != "repair"}
    if len(drafts) == 1 and not yes:
        ((name, draft),) = drafts.items()
        _print(draft.splitlines())
        if confirm("Allow this? Otherwise each is asked about when it is used."):
            _accept(skills, name, drafts.pop(name))
    guessed = [s.name for s in steps if s.packages.suggested and s.name not in add]
    _suggest("deps", "undeclared packages", guessed)
    _suggest("accept", "hosts or secrets", list(drafts))


def _suggest(command: str, what: str, names: list[str]) -> None:
    if names:
        see = f"fumehood {_kind()} {command} {names[0] if len(names) == 1 else 'NAME'}"
        say(f"fumehood: {listed(names, 30)} may need {what}; see `{see}`.")


def _accept(skills: "Registry", name: str, draft: str) -> None:
    say(visible(f"fumehood: accepted; to change that, edit or delete {skills.accept(name, draft)}"))


def _guesses_question(name: str, packages: tuple[str, ...]) -> str:
    return f"{name} seems to import {joined(packages)}. These names are guesses. Add them?"


@click.command(cls=WorkspaceCommand)
@_ref
@_path
@click.option("--only", multiple=True, metavar="NAME", help="This skill of a collection.")
@click.option("--locked", is_flag=True, help="SOURCE is a lock file; by default, the workspace's.")
@_no_deps
@_yes
@click.argument("source", required=False)
def install(
    source: str | None,
    ref: str,
    path: str,
    only: tuple[str, ...],
    locked: bool,
    no_deps: bool,
    yes: bool,
) -> None:
    """Install the skills of a folder, an archive or a git URL. None of their code is run."""
    if locked and (ref or path or only):
        raise click.UsageError("a lock file says itself which skills, refs and folders")
    if source is None and not locked:
        raise click.UsageError("name a folder, an archive or a git URL; or use --locked")
    skills = registry()
    if locked or source is None:
        plan = skills.plan_locked(source)
    else:
        plan = skills.plan_install(
            source, ref=ref, path=path, only=only, follow=_confirm_fetch(yes)
        )
    _apply_plan(skills, plan, yes=yes, build=not no_deps)


@click.command(cls=WorkspaceCommand)
@_ref
@_no_deps
@_yes
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def update(names: tuple[str, ...], ref: str, no_deps: bool, yes: bool) -> None:
    """Show how its source has changed, in content and in needs, and install that."""
    skills = registry()
    plan = skills.plan_update(*names, ref=ref, follow=_confirm_fetch(yes))
    _apply_plan(skills, plan, yes=yes, build=not no_deps)


@click.command(cls=WorkspaceCommand)
@click.option("--to", default="", metavar="DIGEST", help="Another of the versions that are kept.")
@click.argument("name")
def rollback(name: str, to: str) -> None:
    """Go back to the version before."""
    version = registry().rollback(name, to=to)
    say(visible(f"fumehood: {version.name} is now {version.digest[:19]}, from {version.origin}."))


@click.command(cls=WorkspaceCommand)
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def remove(names: tuple[str, ...]) -> None:
    """Remove them, with their kept versions and their packages."""
    registry().remove(*names)
    say(f"fumehood: removed {listed(names, 30)}.")


@click.command(cls=WorkspaceCommand)
@_yes
@click.argument("name")
def accept(name: str, yes: bool) -> None:
    """Put its draft policy in force, for the version that is installed."""
    from fumehood.runtime.registry.scanning import scan_skills

    skills = registry()
    (scan,) = scan_skills(skills.versions(name)[0].skill_name, workspace())
    if scan.draft:
        _print(scan.draft.splitlines())
        require_confirmation("Allow this?", yes)
    _accept(skills, name, scan.draft)


@click.command(cls=WorkspaceCommand)
@click.option("--file", metavar="FILE", help="In the place of .fumehood/skills.lock.")
@click.argument("names", metavar="[NAME...]", nargs=-1)
def lock(names: tuple[str, ...], file: str | None) -> None:
    """Write the lock file, from which `install --locked` gets the same bytes."""
    if local := registry().lock(*names, file=file):
        say(f"fumehood: warning: only this machine has the source of {listed(local, 10)}.")
    say(visible(f"fumehood: wrote {file or '.fumehood/skills.lock'}."))


@click.command(cls=WorkspaceCommand)
@click.option("--add", multiple=True, metavar="PACKAGE", help="This one, and no guesses.")
@click.option("--afresh", is_flag=True, help="Build again, without what was added before.")
@_yes
@click.argument("name", metavar="NAME|PATH")
def deps(name: str, add: tuple[str, ...], afresh: bool, yes: bool) -> None:
    """Build its own packages, in a sandbox that reaches only your package index."""
    skills = registry()
    packages = skills.packages(name)
    guesses = () if add or afresh else packages.suggested
    _print([*package_lines(packages), *(row("note", note) for note in packages.notes)])
    _print(package_rows("guessed", guesses))
    if guesses and (yes or confirm(_guesses_question(visible(name), guesses))):
        add = guesses
    elif guesses:
        say("fumehood: the guesses are left out; confirm all with --yes, or some with --add.")
    if skills.build(name, add=add, afresh=afresh):
        say("fumehood: its packages are built.")
    else:
        say(f"fumehood: {'they are built already' if packages.built else 'nothing to build'}.")


@click.command("install", cls=WorkspaceCommand)
@_ref
@_path
@click.option("--only", multiple=True, metavar="NAME", help="This plugin of a marketplace.")
@_no_deps
@_yes
@click.argument("source")
def install_plugins(
    source: str, ref: str, path: str, only: tuple[str, ...], no_deps: bool, yes: bool
) -> None:
    """Install the plugins of a folder, an archive or a git URL. None of their code is run."""
    plugins = registry()
    plan = plugins.plan_install(source, ref=ref, path=path, only=only)
    _apply_plan(plugins, plan, yes=yes, build=not no_deps)


PLUGIN_COMMANDS = (install_plugins, update, rollback, remove, accept, deps)
COMMANDS = (install, update, rollback, remove, accept, lock, deps)
