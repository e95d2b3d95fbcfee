"""The options that several commands share, and the workspace that `-C` selects."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from fumehood.runtime.api.records import Records

F = TypeVar("F", bound=Callable[..., Any])


def _remember(context: click.Context, _: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta["workspace"] = value


def workspace_option(command: F) -> F:
    """`-C` is taken both before and after the command's name."""
    text = "The workspace, if it is not the current directory."
    option = click.option(
        "-C", "folder", metavar="DIR", expose_value=False, callback=_remember, help=text
    )
    return option(command)


def json_option(command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


def policy_option(command: F) -> F:
    text = "One more policy file, beside yours."
    return click.option("--policy", metavar="FILE", multiple=True, help=text)(command)


def workspace() -> str:
    return str(click.get_current_context().meta.get("workspace", "."))


def records() -> "Records":
    from fumehood.runtime.api.records import Records

    return click.get_current_context().with_resource(Records(workspace()))
