"""Validates a server's entry in `mcp.json`, and finds secrets that are written out in it."""

import re
import shlex
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

VARIABLE = re.compile(r"""\$\{(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-([^}'"`$\\]*))?\}""")
_TYPES = ("stdio", "http", "streamable-http", "streamable_http", "streamablehttp", "sse")
_SECRET_NAME = re.compile(r"(?i)token|key|secret|passw|authorization|bearer|credential")
_SECRET_OPTION = re.compile(r"(?i)-[\w-]*(password|passwd|secret|api[-_]?key|token)")
_PAIR = re.compile(r"(?<![\w-])([\w-]+)(?:=|: *)(?!//)(?=((?:Bearer |Basic )?[^\s&;]+))")
_LOGIN = re.compile(r"://([^\s/]+)@")
_KEY = re.compile(r"(?<![\w-])(?:sk-|sk_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA)[\w-]{16,}")
_SHORTEST_SECRET = 12


def _text(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("it holds a NUL, or is not valid text")
    return text


Text = Annotated[str, AfterValidator(_text)]


class OAuth(BaseModel):
    """A client that was registered beforehand, as Claude Code's entries name it."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    client_id: Text = Field("", alias="clientId")
    port: int = Field(0, alias="callbackPort", ge=0, le=65535)


class Entry(BaseModel):
    """A server's settings, in the format of Claude Code and Cursor. Unknown keys are ignored."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    type: str = ""
    command: Text = ""
    args: tuple[Text, ...] = ()
    env: dict[Text, Text] = {}
    cwd: Text = ""
    url: Text = ""
    headers: dict[Text, Text] = {}
    disabled: bool = False
    oauth: OAuth | bool = Field(False, exclude=True)
    """Only `mcp login` reads it, so it is no part of the server's digest."""

    @field_validator("type")
    @classmethod
    def _known(cls, text: str) -> str:
        if (text := text.strip().lower()) and text not in _TYPES:
            raise ValueError("it must be stdio, http or sse")
        return text

    @field_validator("env")
    @classmethod
    def _variables(cls, env: dict[str, str]) -> dict[str, str]:
        if not all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) for name in env):
            raise ValueError("a variable's name is letters, digits and underscores")
        return dict(sorted(env.items()))

    @field_validator("headers")
    @classmethod
    def _headers(cls, headers: dict[str, str]) -> dict[str, str]:
        for name, value in headers.items():
            if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or not re.fullmatch(r"[ -~]*", value):
                raise ValueError("a header is a plain name, and one line of ASCII")
        return dict(sorted(headers.items()))

    @field_validator("url")
    @classmethod
    def _url(cls, url: str) -> str:
        """The destination must be evident, so only the query may have variables."""
        place, mark, query = url.strip().partition("?")
        place = VARIABLE.sub(lambda found: found[0] if found[2] is None else found[2], place)
        parts = urlsplit(place)
        if "${" in place or "@" in parts.netloc:
            raise ValueError("a variable or a login belongs in `headers`, or in the query")
        is_plain = re.fullmatch(r"[!-~]+", place + query) and "#" not in place + query
        if parts.scheme not in ("http", "https") or not parts.hostname or not is_plain:
            raise ValueError("it must be an http:// or https:// address, in ASCII")
        if parts.port == 0:
            raise ValueError("0 is no port")
        return place + mark + query

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command.strip()) == bool(self.url):
            raise ValueError("it needs either a `command` or a `url`")
        if self.type and (self.type == "stdio") == bool(self.url):
            raise ValueError(f"the type {self.type} needs a `{'command' if self.url else 'url'}`")
        if self.headers and not self.url:
            raise ValueError("`headers` are for a server with a `url`")
        return self

    @property
    def is_fumehood(self) -> bool:
        names = [word.rpartition("/")[2] for word in (self.command, *self.args)]
        return "fumehood" in names and "mcp" in self.args[names.index("fumehood") :]

    @property
    def has_authorization(self) -> bool:
        return "authorization" in map(str.lower, self.headers)

    @property
    def target(self) -> str:
        """Its command, or its URL without the query, which may hold a key."""
        return self.url.partition("?")[0] or shlex.join((self.command, *self.args))


def parsed_entry(settings: object) -> Entry:
    if not isinstance(settings, dict):
        raise ValueError("an entry must be an object")
    try:
        return Entry.model_validate({k: v for k, v in settings.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{part}: " for part in first["loc"][:1])
        cause = first["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
        raise ValueError(place + cause) from None


def inline_secrets(entry: Entry) -> dict[str, str]:
    """Each text that looks like a secret, with what it is: an option, a variable, "a login"."""
    found: dict[str, str] = {}
    for name, text in _secret_candidates(entry):
        if "${" not in text and not text.startswith(("/", "~")):
            found.setdefault(text, name)
    return found


def secret_name(what: str) -> str:
    """The name by which the policy and the redactor know one of `inline_secrets`."""
    return re.sub(r"\W", "_", what.lstrip("-")).upper()


def secret_warnings(entry: Entry, name: str, file: object) -> list[str]:
    return [
        f"{what} is written out in {file}, so mcp:{name} would get its real value. "
        "Store it with `fumehood secret set`, and write ${NAME} instead."
        for what in dict.fromkeys(inline_secrets(entry).values())
    ]


def _secret_candidates(entry: Entry) -> Iterator[tuple[str, str]]:
    """A short value includes its prefix, or the redactor would blank it everywhere."""
    options = [(a, b) for a, b in pairwise(entry.args) if re.fullmatch(r"-[\w-]+", a)]
    options = [(option, value) for option, value in options if not value.startswith("-")]
    texts = (entry.command, *entry.args, *entry.env.values(), *entry.headers.values(), entry.url)
    pairs = [pair for text in texts for pair in _PAIR.findall(text)]
    for name, value in (*entry.env.items(), *entry.headers.items(), *options, *pairs):
        secret = value.rpartition(" ")[2]
        if _SECRET_NAME.search(name) and "${" not in value and len(secret) >= _SHORTEST_SECRET:
            yield name, secret
    for option, value in options:
        if _SECRET_OPTION.fullmatch(option) and (len(value) < _SHORTEST_SECRET or " " in value):
            yield option, f"{option} {shlex.quote(value)}"
    for option, value in pairs:
        if _SECRET_OPTION.fullmatch(option) and len(value) < _SHORTEST_SECRET:
            yield option, f"{option}={value}"
    for text in texts:
        for login in _LOGIN.findall(text):
            if ":" in login:
                yield "a login", f"{login}@"
            if len(password := login.rpartition(":")[2]) >= _SHORTEST_SECRET:
                yield "a login", password
        yield from (("a key", key) for key in _KEY.findall(text))
