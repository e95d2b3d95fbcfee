"""`fumehood approvals` and `grants`."""

import time
from typing import TYPE_CHECKING, Any

import click

from fumehood.approvals import Question, shortened
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.fleet.address import UnreachableError
from fumehood.runtime.result import listed

from ..options import WorkspaceGroup, json_option, records, review_options
from ..output import print_json, print_table, say, when
from ..terminal import prompt
from ..workflows.database import database, database_option, fleet

if TYPE_CHECKING:
    from fumehood.runtime.api.records import Records
    from fumehood.runtime.fleet.fleet import Fleet

_POLL_SECONDS = 0.2


def _queue_of(question_id: str) -> "Records | Fleet":
    """This machine's queue, unless it has no such question and there is a fleet."""
    store = records()
    try:
        store.question(question_id)
    except FumehoodError as error:
        if database() and str(error).startswith("no question"):
            return fleet()
    return store


def _waiting(store: "Records | Fleet") -> list[Question]:
    """The waiting questions; none while the database is unreachable."""
    try:
        return store.questions()
    except UnreachableError:
        return []


def _to_json(question: Question) -> dict[str, Any]:
    fields = ("id", "kind", "state", "call", "workspace", "chain", "command", "created", "expires")
    return {name: getattr(question, name) for name in fields} | {
        "items": [{"action": i.action, "target": i.target, "rule": i.rule} for i in question.items],
        "always": [str(scope) for scope in question.offers],
    }


def _row(question: Question) -> tuple[str, ...]:
    about = listed(f"{item.action} {item.target}" for item in question.items)
    return question.id, when(question.created), question.chain[-1], question.workspace, about


_behalf_option = click.option(
    "--on-behalf-of",
    metavar="NAME",
    default="",
    help="For the audit log: whose answer a script passes on.",
)


@click.group(cls=WorkspaceGroup)
@database_option
def approvals() -> None:
    """See and answer the questions that are waiting."""


@approvals.command("list")
@database_option
@json_option
def list_(as_json: bool) -> None:
    """List the waiting questions, of every workspace, and of the fleet if there is one."""
    questions, fleet_error = records().questions(), None
    try:
        questions += fleet().questions() if database() else []
    except FumehoodError as error:
        fleet_error = error
    if as_json:
        print_json([_to_json(question) for question in questions])
    else:
        header = ("ID", "ASKED", "WHO", "WORKSPACE", "ABOUT")
        empty = "no question is waiting here." if fleet_error else "no question is waiting."
        print_table(header, map(_row, questions), empty)
    if fleet_error:
        raise fleet_error


@approvals.command()
@database_option
@click.argument("question_id", metavar="ID")
@review_options
def show(question_id: str, stat: bool, as_json: bool, no_pager: bool) -> None:
    """Show a question with its whole diff."""
    from .review import print_review

    store = _queue_of(question_id)
    question = store.question(question_id)
    print_review(store.question_diff(question.id), question, stat, as_json, no_pager)


@approvals.command()
@database_option
@click.argument("question_id", metavar="ID")
@click.option("--always", is_flag=True, help="Also grant the pattern that the question shows.")
@click.option("--only", metavar="PATH", multiple=True, help="Apply just this file or folder.")
@click.option("--except", "without", metavar="PATH", multiple=True, help="Leave this one out.")
@_behalf_option
def allow(
    question_id: str,
    always: bool,
    only: tuple[str, ...],
    without: tuple[str, ...],
    on_behalf_of: str,
) -> int:
    """Say yes. Held changes are checked again, and applied.

    Paths are as `approvals show ID --stat` lists them, and both options can be repeated. What is
    left out is kept for `fumehood recover`.
    """
    result = _queue_of(question_id).allow(
        question_id, always=always, on_behalf_of=on_behalf_of, only=only or None, without=without
    )
    say(result.summary() or "fumehood: allowed; the workspace already has these changes.")
    return result.exit_code


@approvals.command()
@database_option
@click.argument("question_id", metavar="ID")
@click.option("--why", metavar="TEXT", default="", help="The model and the audit log are told.")
@_behalf_option
def deny(question_id: str, why: str, on_behalf_of: str) -> None:
    """Say no. Held changes are thrown away."""
    say(_queue_of(question_id).deny(question_id, why=why, on_behalf_of=on_behalf_of).summary())


@approvals.command()
@database_option
def watch() -> None:
    """Stay open, and ask each question as it comes. With no terminal, print them."""
    stores: list[Records | Fleet] = [records(), fleet()] if database() else [records()]
    ask, seen = prompt(), set[str]()
    say("fumehood: waiting for questions; Ctrl-C ends.")
    while True:
        waiting = ((store, q) for store in stores for q in _waiting(store) if q.id not in seen)
        if (found := next(waiting, None)) is None:
            time.sleep(_POLL_SECONDS)
            continue
        store, question = found
        seen.add(question.id)
        if ask is None:
            click.echo("  ".join(shortened(cell, 200) for cell in _row(question)))
            continue
        try:
            result = store.ask(question.id, ask)
        except FumehoodError as error:
            result = error.result
        seen.add(result.question or question.id)
        say(result.summary())


@click.group(cls=WorkspaceGroup)
def grants() -> None:
    """See and forget what was answered with "always"."""


@grants.command("list")
@json_option
def list_grants(as_json: bool) -> None:
    """List the grants, of every workspace."""
    found = records().grants()
    if as_json:
        fields = ("id", "chain", "workspace", "created")
        print_json(
            [{name: getattr(g, name) for name in fields} | {"pattern": str(g.scope)} for g in found]
        )
    else:
        rows = ((g.id, g.chain[-1], str(g.scope), g.workspace) for g in found)
        print_table(("ID", "WHO", "MAY", "WORKSPACE"), rows, "there are no grants.")


@grants.command()
@click.argument("grant_id", metavar="ID")
def forget(grant_id: str) -> None:
    """Forget a grant, so that it is asked about again."""
    grant = records().forget(grant_id)
    say(f"fumehood: forgot that {shortened(f'{grant.chain[-1]} may {grant.scope}', 400)}")
