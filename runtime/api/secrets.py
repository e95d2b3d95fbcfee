"""Storing secrets. No method returns a secret's value."""

import io
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Sequence
from pathlib import Path

from fumehood.credentials import (
    AskPassword,
    Binding,
    CredentialError,
    Secret,
    StoreError,
    checked_value,
)
from fumehood.credentials.binding import MAX_LENGTH
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import OnState, PathLike, State

NOT_YET = "the store has not been unlocked since an upgrade or a restart"
NOT_RUN = "its command has not run yet"
TOO_SHORT = "too short to be told from ordinary text"
_MAX_FILE_BYTES = 1 << 20
_MODEL_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")


@frozen
class StoredSecret:
    """A secret's name and binding, without its value."""

    name: str
    hosts: tuple[str, ...]
    headers: tuple[str, ...]
    query: tuple[str, ...]
    file: str
    store: str
    """`system`, `encrypted` or `command`."""
    from_command: str = ""
    form: tuple[str, ...] = ()
    token_path: str = ""
    aws: bool = False


def _stored(secret: Secret) -> StoredSecret:
    b = secret.binding
    where = (b.name, b.hosts, b.headers, b.query, b.file, secret.store)
    return StoredSecret(*where, secret.command, b.form, b.token_path, b.aws)


def checked_binding(binding: Binding) -> Binding:
    with explained():
        checked = binding.checked()
    if not checked.hosts and (checked.name not in _MODEL_KEYS or checked.aws or checked.form):
        message = f"{checked.name} needs a host that it may be sent to"
        raise FumehoodError(message, fix="add --host HOST")
    return checked


class Secrets(OnState):
    """The user's secret store."""

    def __init__(
        self, *, home: PathLike | None = None, ask_password: AskPassword | None = None
    ) -> None:
        super().__init__(home, ask_password=ask_password)

    @explained()
    def set(
        self,
        name: str,
        value: str | None = None,
        *,
        hosts: Sequence[str] = (),
        headers: Sequence[str] = (),
        query: Sequence[str] = (),
        file: str = "",
        template: str = "{}",
        from_command: str | None = None,
        form: Sequence[str] = (),
        token_path: str = "",
        aws: bool = False,
    ) -> StoredSecret:
        """Store a secret, replacing any of that name. Only a model's key needs no host."""
        places = (_tuple(hosts), _tuple(headers), _tuple(query), file, template, _tuple(form))
        binding, vault = checked_binding(Binding(name, *places, token_path, aws)), self._state.vault
        if value is not None and from_command is None:
            stored = _stored(vault.set(binding, value))
        elif value is None and from_command is not None:
            if re.match(r"\s*\.\.?/", from_command):
                raise FumehoodError("a secret's command starts in /", fix="give its whole path")
            stored = _stored(vault.set_command(binding, from_command))
        else:
            raise FumehoodError(f"{name} needs either a value or a command that prints it")
        self._state.audit.append("secret set", secret=name, hosts=stored.hosts, store=stored.store)
        return stored

    @explained()
    def import_file(
        self, file: PathLike, names: Sequence[str] = (), *, hosts: Sequence[str]
    ) -> list[StoredSecret]:
        """Store these names from a `.env` file, or its only one. All are checked first."""
        values, faults = _read_env(Path(file))
        if not names and len(values) != 1:
            # Or a database's password would be bound to some API's host, along with its token.
            found = ", ".join(values) or "no values"
            raise FumehoodError(f"{file} has {found}; name those that go to these hosts")
        wanted = _tuple(names) or tuple(values)
        for name in wanted:
            checked_binding(Binding(name, _tuple(hosts)))
            if name in faults:
                fix = "mend that line, or give the value to `fumehood secret set`"
                raise FumehoodError(f"{file}: {name} {faults[name]}", fix=fix)
            try:
                checked_value(values[name])
            except KeyError:
                raise FumehoodError(f"{file} has no value for {name}") from None
            except CredentialError as error:
                raise FumehoodError(f"{file}: {name}: {error}") from None
        return [self.set(name, values[name], hosts=hosts) for name in wanted]

    @explained()
    def remove(self, name: str) -> None:
        self._state.vault.remove(name)
        self._state.audit.append("secret removed", secret=name)

    @explained()
    def check(self, name: str) -> None:
        """Fetch its value, or raise why not. A command's standard error is this process's."""
        if (secret := self._state.vault.find(name)) is None:
            raise FumehoodError("there is no secret of that name", fix="fumehood secret list")
        try:
            self._state.credential(secret, shows_errors=True)
        except StoreError as error:
            fix = "log in with that tool, or set the secret again" if secret.command else error.fix
            raise FumehoodError(f"{name} cannot be had: {error}", Outcome.FAILED, fix) from None

    @explained()
    def stored(self) -> list[StoredSecret]:
        return [_stored(secret) for secret in self._state.secrets()]

    @explained()
    def cover(self) -> None:
        """Unlock the stores once, so that `uncovered` secrets are redacted from now on."""
        self._state.vault.cover()

    @explained()
    def uncovered(self) -> dict[str, str]:
        """The secrets that are redacted only in a conversation that uses them, each with why."""
        return uncovered(self._state)


def uncovered(state: State) -> dict[str, str]:
    if not (secrets := state.secrets()):
        return {}
    waiting, matcher = state.vault.uncovered(), state.redactor.stored()
    return {
        secret.binding.name: (NOT_RUN if secret.command else NOT_YET)
        if secret in waiting
        else TOO_SHORT
        for secret in secrets
        if secret in waiting or not matcher or secret.binding.name not in matcher.names
    }


def _tuple(texts: Sequence[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def _read_env(file: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The values, and for those that cannot be known, why not."""
    from dotenv.parser import parse_stream

    if not file.is_file() or file.stat().st_size > _MAX_FILE_BYTES:
        raise FumehoodError(f"{file} is not a file, or is over {_MAX_FILE_BYTES >> 20} MiB")
    try:
        rows = list(parse_stream(io.StringIO(file.read_text(encoding="utf-8-sig"))))
    except UnicodeDecodeError:
        raise FumehoodError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    for row in rows:
        if row.error:
            blank = len(row.original.string) - len(row.original.string.lstrip("\n"))
            raise FumehoodError(f"{file}:{row.original.line + blank}: this is not like NAME=value")
    return _expanded((row.key, row.value) for row in rows if row.key and row.value is not None)


def _expanded(rows: Iterable[tuple[str, str]]) -> tuple[dict[str, str], dict[str, str]]:
    """As `dotenv_values` does it, which however takes an undefined name for empty text."""
    from dotenv.variables import Variable, parse_variables

    values: dict[str, str] = {}
    faults: dict[str, str] = {}
    known = ChainMap(values, os.environ)
    for name, text in rows:
        atoms, fault = list(parse_variables(text)), ""
        for atom in (atom for atom in atoms if isinstance(atom, Variable)):
            if atom.name in faults:
                fault = faults[atom.name]
            elif "${" in (atom.default or ""):
                fault = "has a reference inside a default, which cannot be read"
            elif atom.name not in known and atom.default is None:
                # What stands in the braces may be a part of a password.
                is_name = re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", atom.name)
                fault = f"refers to {atom.name if is_name else 'a ${name}'}, which is not defined"
        pieces = [atom.resolve(known) for atom in atoms]
        if sum(map(len, pieces)) > MAX_LENGTH:  # Or each line could double the last.
            pieces, fault = [], f"has over {MAX_LENGTH:,} characters"
        values[name] = "".join(pieces)
        faults.pop(name, None)
        if fault:
            faults[name] = fault
    return {name: value for name, value in values.items() if value or name in faults}, faults
