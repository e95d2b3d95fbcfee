"""`fumehood secret`."""

import sys
from dataclasses import asdict
from typing import Any

import click

from fumehood.approvals import visible
from fumehood.credentials import Binding
from fumehood.runtime.api.secrets import Secrets, StoredSecret, checked_binding
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import count

from ..options import WorkspaceGroup, json_option
from ..output import print_json, print_table, say
from ..terminal import password_prompt

_MAX_INPUT = 1 << 17
_host_option = click.option(
    "--host",
    "hosts",
    metavar="HOST[:PORT]",
    multiple=True,
    help="Where it may be sent; may be repeated.",
)


def _secrets() -> Secrets:
    return click.get_current_context().with_resource(Secrets(ask_password=password_prompt()))


def _print_stored(stored: StoredSecret) -> None:
    hosts = ", ".join(stored.hosts) or "the model alone"
    if stored.form:
        hosts = f"{stored.hosts[0]}{stored.token_path}; the tokens that it gets are for {hosts}"
    kept = "comes from its command" if stored.from_command else f"is in the {stored.store} store"
    say(visible(f"fumehood: {stored.name} {kept}, for {hosts}."))


def _place(stored: StoredSecret) -> str:
    places = [*stored.headers, *(f"?{q}" for q in stored.query), *(f"{f}=" for f in stored.form)]
    return "AWS signature" if stored.aws else " ".join(places) or "usual headers"


def _print_uncovered(secrets: Secrets, names: list[str]) -> int:
    uncovered = {name: why for name, why in secrets.uncovered().items() if name in names}
    for name, why in uncovered.items():
        say(f"fumehood: {name} is redacted only in a conversation that uses it: {why}.")
    return len(uncovered)


@click.group(cls=WorkspaceGroup)
def secret() -> None:
    """Keep API keys outside the sandbox, each bound to its hosts."""


@secret.command("set", context_settings={"allow_extra_args": True})
@click.argument("name")
@_host_option
@click.option(
    "--header", "headers", metavar="NAME", multiple=True, help="Its header, if not a usual one."
)
@click.option("--query", metavar="NAME", multiple=True, help="Its query parameter.")
@click.option("--file", metavar="~/PATH", default="", help="Also put the placeholder in this file.")
@click.option("--template", default="{}", help="That file's text, with {} for the placeholder.")
@click.option(
    "--from-command", metavar="LINE", help="Run this outside for the value, when it is needed."
)
@click.option(
    "--form",
    metavar="FIELD",
    multiple=True,
    help="Its field in an OAuth token request to the first host. Its tokens go to every host.",
)
@click.option("--token-path", metavar="PATH", default="", help="The one path for such a request.")
@click.option("--aws", is_flag=True, help="It is an AWS key, as KEY_ID:SECRET_KEY, and signs.")
def set_(name: str, from_command: str | None, **binding: Any) -> None:
    """Store a secret. Its value is read from standard input, unless a command gives it."""
    if click.get_current_context().args:
        raise FumehoodError(
            "a value is never an argument, where others could see it; give it on standard input"
        )
    checked_binding(Binding(name, **binding))
    if from_command is not None:
        _print_stored(_secrets().set(name, from_command=from_command, **binding))
        say(f"fumehood: it runs on first use. `fumehood secret check {name}` tries it now.")
        return
    if sys.stdin.isatty():
        what = "KEY_ID:SECRET_KEY" if binding["aws"] else "Value"
        value = click.prompt(f"{what} of {name}", hide_input=True, err=True)
    else:
        try:
            value = sys.stdin.buffer.read(_MAX_INPUT).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise FumehoodError("the value is not UTF-8 text") from None
    secrets = _secrets()
    _print_stored(secrets.set(name, value, **binding))
    _print_uncovered(secrets, [name])


@secret.command("import")
@click.argument("file")
@click.argument("names", metavar="[NAME...]", nargs=-1)
@_host_option
def import_(file: str, names: tuple[str, ...], hosts: tuple[str, ...]) -> None:
    """Store secrets from a .env file, which is left as it is."""
    secrets = _secrets()
    imported = secrets.import_file(file, names, hosts=hosts)
    for stored in imported:
        _print_stored(stored)
    _print_uncovered(secrets, [stored.name for stored in imported])


@secret.command()
@click.argument("name")
def check(name: str) -> None:
    """Fetch a secret's value as a call would, without showing it."""
    _secrets().check(name)
    say(visible(f"fumehood: {name} has a value."))


@secret.command()
def cover() -> None:
    """Unlock the store once, so that every secret is redacted even where it is not used."""
    secrets = _secrets()
    secrets.cover()
    names = [stored.name for stored in secrets.stored()]
    left = _print_uncovered(secrets, names)
    say(f"fumehood: {len(names) - left} of {count(len(names), 'secret')} covered by redaction.")


@secret.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the secrets, without their values."""
    found = _secrets().stored()
    if as_json:
        print_json([asdict(stored) for stored in found])
        return
    rows = (
        (
            s.name,
            " ".join(s.hosts),
            _place(s),
            f"$({s.from_command})" if s.from_command else s.store,
        )
        for s in found
    )
    print_table(("NAME", "HOSTS", "PLACE", "STORE"), rows, "there are no secrets.")


@secret.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove a secret, value and all."""
    _secrets().remove(name)
    say(visible(f"fumehood: removed {name}."))
