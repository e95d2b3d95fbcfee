"""Storing secrets. No method returns a secret's value."""

import io
from collections.abc import Sequence
from pathlib import Path

from fumehood.credentials import AskPassword, Binding, CredentialError, Secret, checked_value
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.state.state import OnState, PathLike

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
    """`system` or `encrypted`."""


def _stored(secret: Secret) -> StoredSecret:
    b = secret.binding
    return StoredSecret(b.name, b.hosts, b.headers, b.query, b.file, secret.store)


def checked_binding(binding: Binding) -> Binding:
    with explained():
        checked = binding.checked()
    if not checked.hosts and checked.name not in _MODEL_KEYS:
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
        value: str,
        *,
        hosts: Sequence[str] = (),
        headers: Sequence[str] = (),
        query: Sequence[str] = (),
        file: str = "",
        template: str = "{}",
    ) -> StoredSecret:
        """Store a secret, replacing any of that name. Only a model's key needs no host."""
        binding = Binding(name, _tuple(hosts), _tuple(headers), _tuple(query), file, template)
        binding = checked_binding(binding)
        stored = _stored(self._state.vault.set(binding, value))
        self._state.audit.append("secret set", secret=name, hosts=stored.hosts, store=stored.store)
        return stored

    @explained()
    def import_file(
        self, file: PathLike, names: Sequence[str] = (), *, hosts: Sequence[str]
    ) -> list[StoredSecret]:
        """Store these names from a `.env` file, or its only one. All are checked first."""
        values = _read_env(Path(file))
        if not names and len(values) != 1:
            # Or a database's password would be bound to some API's host, along with its token.
            found = ", ".join(values) or "no values"
            raise FumehoodError(f"{file} has {found}; name those that go to these hosts")
        wanted = _tuple(names) or tuple(values)
        for name in wanted:
            checked_binding(Binding(name, _tuple(hosts)))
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
    def stored(self) -> list[StoredSecret]:
        return [_stored(secret) for secret in self._state.secrets()]


def _tuple(texts: Sequence[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def _read_env(file: Path) -> dict[str, str]:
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
    return {row.key: row.value for row in rows if row.key and row.value}
