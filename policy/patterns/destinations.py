"""Where a conversation or a secret is sent: `host[:port]` and `NAME[@host[:port]]`.

Unlike `net`, a model is allowed by default, and a secret is often allowed by its name alone. So an
`ask` matches as much as a `deny` does: otherwise another port would get round the question.
"""

from dataclasses import replace

from fumehood.frozen import frozen

from ..errors import PolicyError
from .git import SIGNING_KEY, SSH_KEY
from .hosts import HostPattern, HostTarget
from .wildcards import name_matches

EVERY_HOST = "*"


class Destination:
    """A `model` pattern, or the host of a `secret` pattern. `*` alone is every host and port."""

    def __init__(self, text: str, *, restricts: bool) -> None:
        form = "is not of the form host[:port], with no method or path"
        self.is_wide = restricts or text.partition(":")[0] == EVERY_HOST
        """It also matches private addresses by a wildcard, and any port if it names none."""
        try:
            self._pattern = found = HostPattern(text, denies=self.is_wide)
        except PolicyError:
            raise PolicyError(f"{text!r} {form}") from None
        if found.method or found.is_public or found.path not in (None, "/"):
            raise PolicyError(f"{text!r} {form}")
        self.host, self.literals = found.host, found.host_literals

    def matches(self, target: HostTarget) -> bool:
        return self._pattern.matches_host(target)


@frozen
class SecretTarget:
    """A secret toward a host. With no host, only the patterns that name none match it."""

    name: str
    host: HostTarget | None = None

    @classmethod
    def parse(cls, text: str) -> "SecretTarget":
        name, at, place = text.partition("@")
        host = replace(HostTarget.parse(place), is_ssh_key=name.lower() == SSH_KEY) if at else None
        return cls(name.lower(), host)

    @property
    def index_text(self) -> str:
        return f"<{self.name}>" + (self.host.index_text if self.host else "")


class SecretPattern:
    """A `secret` pattern. A bare name means every host."""

    def __init__(self, text: str, *, restricts: bool) -> None:
        self.name, place = split_secret(text)
        self._restricts = restricts
        if not self.name or not place:
            raise PolicyError(f"{text!r} is not of the form NAME or NAME@host; * is any name")
        self.place = None if place == EVERY_HOST else Destination(place, restricts=restricts)
        self.literals = f"<{self.name}>".split("*") + (self.place.literals if self.place else [])

    def matches(self, target: SecretTarget) -> bool:
        is_there = not self.place or bool(target.host and self.place.matches(target.host))
        return is_there and covers_name(self.name, target.name, restricts=self._restricts)


def covers_name(pattern: str, name: str, *, restricts: bool) -> bool:
    """The user's own keys were never stored for calls to use, so no wildcard allows them."""
    is_own_key = name in (SSH_KEY, SIGNING_KEY)
    return pattern == name if is_own_key and not restricts else name_matches(pattern, name)


def split_secret(pattern: str) -> tuple[str, str]:
    """Its name, in lower case, and its host."""
    name, at, place = pattern.partition("@")
    return name.strip().lower(), place.strip() if at else EVERY_HOST
