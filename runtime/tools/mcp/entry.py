"""One server's entry, in the form that Claude Code and Cursor write."""

import re
import shlex
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationError,
    field_validator,
    model_validator,
)

VARIABLE = re.compile(r"""\$\{(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-([^}'"`$\\]*))?\}""")
_TYPES = ("stdio", "http", "streamable-http", "streamable_http", "streamablehttp", "sse")


def _text(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("it holds a NUL, or is not valid text")
    return text


Text = Annotated[str, AfterValidator(_text)]


class Entry(BaseModel):
    """Keys of other clients are passed over."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    type: str = ""
    command: Text = ""
    args: tuple[Text, ...] = ()
    env: dict[Text, Text] = {}
    cwd: Text = ""
    url: Text = ""
    headers: dict[Text, Text] = {}
    disabled: bool = False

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
        """Where it leads must be plain to see, so only its query may have variables."""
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
    def _one_way(self) -> Self:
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
    def target(self) -> str:
        """With no query, which may hold a key."""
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
