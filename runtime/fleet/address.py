"""The address of a fleet's database.

Guarantees: no error raised here, and no text made from an address, holds its password.
"""

import os
import re
from dataclasses import field
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError

VARIABLE = "FUMEHOOD_DATABASE_URL"
_FORM = "write it as postgresql://ROLE@HOST:PORT/NAME, with odd characters as %40 and the like"
_HIDDEN = ("password", "sslpassword")


class UnreachableError(FumehoodError):
    """The database cannot be reached. Trying again may help."""


@frozen
class DbAddress:
    """A validated PostgreSQL URL, and a form of it without the password."""

    shown: str
    url: str = field(repr=False)
    passwords: tuple[str, ...] = field(repr=False)

    @classmethod
    def find(cls, url: str | None) -> "DbAddress | None":
        """By default from the environment."""
        text = (os.environ.get(VARIABLE, "") if url is None else url).strip()
        return cls.of(text) if text or url is not None else None

    @classmethod
    def of(cls, url: str) -> "DbAddress":
        # A `/`, `?` or `#` in a password ends the host early, and the rest would be shown.
        try:
            parts = urlsplit(url)
            is_whole = parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
        except ValueError:
            is_whole = False
        is_whole = is_whole and url.isprintable() and parts.netloc.count("@") < 2
        if not is_whole or parts.scheme not in ("postgresql", "postgres") or parts.fragment:
            raise FumehoodError("the database's URL cannot be read", fix=_FORM)
        if not parts.path.strip("/"):
            raise FumehoodError("the database's URL names no database", fix=_FORM)
        options = parse_qsl(parts.query)
        passwords = [unquote(parts.password or ""), *(v for k, v in options if k in _HIDDEN)]
        if not "".join(passwords).isprintable():
            raise FumehoodError("the database's URL cannot be read", fix=_FORM)
        server = parts.netloc.rpartition("@")[2]
        role = f"{parts.username}@" if parts.username else ""
        # Written anew, since libpq quotes a password that it cannot decode.
        secret = f":{quote(passwords[0], safe='')}@"
        login = f"{parts.username}{secret}" if passwords[0] else role
        query = f"?{urlencode(options, quote_via=quote)}" if options else ""
        return cls(
            f"postgresql://{role}{server}{parts.path}",
            f"postgresql://{login}{server}{parts.path}{query}",
            tuple(filter(None, passwords)),
        )


def queue_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name := text.strip().lower()):
        message = f"a queue's name has up to 40 letters, digits, - and _, unlike {text!r}"
        raise FumehoodError(message)
    return name
