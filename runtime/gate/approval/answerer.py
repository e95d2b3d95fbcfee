"""Who gave an answer, and whether that is someone other than who asked."""

import contextlib
import os
import pwd
from collections.abc import Callable, Iterator
from pathlib import Path

from fumehood.approvals import Answer, Question
from fumehood.frozen import frozen
from fumehood.runtime.state.diffs import Line
from fumehood.sandbox import user_name


@frozen
class Vouched(Answer):
    """An answer that was given elsewhere, to a server that knows who gave it."""

    by: str = ""
    by_other: bool = False


@frozen
class Relay:
    """An `Ask` that gets every question, also one that nobody at this terminal may allow."""

    ask: Callable[[Question, Iterator[Line], Callable[[], bool]], Answer | None]

    def __call__(
        self, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        return self.ask(question, lines, is_waiting)


@frozen
class Answerer:
    """Who gave an answer, or ended a grant."""

    user: str
    login: str
    """Who logged in, as the kernel has it: `sudo` and `su` do not change that."""
    on_behalf_of: str
    grant_of: str

    @classmethod
    def here(cls, on_behalf_of: str = "", grant_of: str = "") -> "Answerer":
        login = _login()
        claimed = "" if login else os.environ.get("SUDO_USER", "")  # Anyone can set it.
        return cls(user_name(), login, on_behalf_of or claimed[:200], grant_of)

    @classmethod
    def of(cls, answer: Answer, grant_of: str = "") -> "Answerer":
        if isinstance(answer, Vouched):
            return cls(answer.by, "", answer.on_behalf_of, grant_of)
        return cls.here(answer.on_behalf_of, grant_of)

    @property
    def names(self) -> list[str]:
        return [name for name in (self.user, self.login) if name]

    def facts(self) -> dict[str, str]:
        """For the audit log. `by` is the person, where that differs from the account."""
        facts = {"by": self.login or self.user, "account": self.user, "login": self.login}
        facts["on_behalf_of"] = self.on_behalf_of
        return facts | {"grant_of": self.grant_of} if self.grant_of else facts

    def __str__(self) -> str:
        login = f" (logged in as {self.login})" if self.login not in ("", self.user) else ""
        by = f"the grant of {self.grant_of}" if self.grant_of else self.user
        return by + login + (f" for {self.on_behalf_of}" if self.on_behalf_of else "")


def may_allow(question: Question, answer: Answer | None = None) -> bool:
    """Only one account can open a queue, so at this machine people differ by their login alone."""
    if not question.needs_other_approver:
        return True
    if isinstance(answer, Vouched):
        return answer.by_other
    return _login() not in ("", user_name(), *question.context["requester"])


def _login() -> str:
    with contextlib.suppress(OSError, ValueError, KeyError, OverflowError):
        return pwd.getpwuid(int(Path("/proc/self/loginuid").read_text())).pw_name
    return ""
