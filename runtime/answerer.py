"""Who gave an answer."""

import contextlib
import pwd
from dataclasses import dataclass
from pathlib import Path

from fumehood.sandbox import user_name


@dataclass(frozen=True, slots=True)
class Answerer:
    user: str
    login: str
    """Who logged in, as the kernel has it: `sudo` and `su` do not change that."""
    on_behalf_of: str
    grant_of: str

    @classmethod
    def here(cls, on_behalf_of: str, grant_of: str) -> "Answerer":
        login = ""
        with contextlib.suppress(OSError, ValueError, KeyError, OverflowError):
            login = pwd.getpwuid(int(Path("/proc/self/loginuid").read_text())).pw_name
        return cls(user_name(), login, on_behalf_of, grant_of)

    @property
    def _by(self) -> str:
        return f"the grant of {self.grant_of}" if self.grant_of else self.user

    def facts(self) -> dict[str, str]:
        return {"by": self._by, "login": self.login, "on_behalf_of": self.on_behalf_of}

    def __str__(self) -> str:
        login = f" (logged in as {self.login})" * (self.login not in ("", self.user))
        return self._by + login + f" for {self.on_behalf_of}" * bool(self.on_behalf_of)
