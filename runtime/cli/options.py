"""The options that several commands share, and the workspace that `-C` selects."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from fumehood.runtime.api.records import Records

F = TypeVar("F", bound=Callable[..., Any])


def combine(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator that adds these options, in the order in which `--help` lists them."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _store_workspace(context: click.Context, _: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta["workspace"] = value


# Kept in the context, so that it is accepted both before and after the command's name.
workspace_option = click.option(
    "-C",
    "folder",
    metavar="DIR",
    expose_value=False,
    callback=_store_workspace,
    help="The workspace, if it is not the current directory.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
review_options = combine(
    click.option("--stat", is_flag=True, help="Only list the files, riskiest first."),
    click.option("--json", "as_json", is_flag=True, help="Print that list as JSON."),
    click.option("--no-pager", is_flag=True, help="Do not use a pager."),
)
policy_option = click.option(
    "--policy", metavar="FILE", multiple=True, help="One more policy file, beside yours."
)
timeout_option = click.option(
    "--timeout", type=click.FloatRange(min=0), metavar="S", help="Stop a call after so long."
)
input_option = click.option(
    "--input", "-i", "given", metavar="NAME=VALUE", multiple=True, help="Set an input."
)


def wait_option(text: str) -> Callable[[F], F]:
    return click.option("--wait", type=click.FloatRange(min=0), default=0, metavar="S", help=text)


def skill_option(text: str = "The skill on whose behalf to act.") -> Callable[[F], F]:
    return click.option("--skill", metavar="NAME|PATH", help=text)


def model_options(text: str = "openai:NAME or anthropic:NAME.") -> Callable[[F], F]:
    return combine(
        click.option("--model", metavar="PROVIDER:NAME", help=text),
        click.option("--base-url", metavar="URL", help="Another server that speaks that protocol."),
    )


class WorkspaceCommand(click.Command):
    """A command whose first option is `-C`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        workspace_option(self)
        self.params.insert(0, self.params.pop())


class WorkspaceGroup(WorkspaceCommand, click.Group):
    """A group that takes `-C`, as do the subcommands that its `command` decorator makes."""

    command_class = WorkspaceCommand


def workspace() -> str:
    return str(click.get_current_context().meta.get("workspace", "."))


def records() -> "Records":
    from fumehood.runtime.api.records import Records

    return click.get_current_context().with_resource(Records(workspace()))
