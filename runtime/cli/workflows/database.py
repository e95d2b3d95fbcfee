"""The `--database` option, and the fleet that it selects."""

import os
from typing import TYPE_CHECKING

import click

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.fleet.address import VARIABLE, DbAddress

if TYPE_CHECKING:
    from fumehood.runtime.fleet.fleet import Fleet


def _store_database(context: click.Context, _: click.Parameter, url: str | None) -> None:
    if url is None:
        return
    if DbAddress.of(url).passwords:
        fix = f"put the whole URL in {VARIABLE}, or the password in ~/.pgpass"
        raise FumehoodError("--database takes no password: any user can list processes", fix=fix)
    context.meta["database"] = url


# Kept in the context, so that it is accepted both before and after the command's name.
database_option = click.option(
    "--database",
    metavar="URL",
    expose_value=False,
    callback=_store_database,
    help=f"The fleet's PostgreSQL, with no password. By default ${VARIABLE}.",
)


def database() -> str | None:
    url: str | None = click.get_current_context().meta.get("database")
    return url or os.environ.get(VARIABLE, "").strip() or None


def fleet() -> "Fleet":
    from fumehood.runtime.fleet.fleet import Fleet

    return click.get_current_context().with_resource(Fleet(database()))
