"""Choosing entries of the audit log by subject, verdict, time and call, in constant memory."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from typing import Any

from fumehood.frozen import frozen
from fumehood.policy import Verdict
from fumehood.runtime.errors import FumehoodError

Entry = dict[str, Any]
Moment = datetime | str
"""As text: a date, a date with a time, or an age such as `2h`."""

_REMEMBERED = 10_000
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


@frozen
class Selection:
    subject: str | None
    verdict: str | None
    since: datetime | None
    until: datetime | None
    call: str | None

    @classmethod
    def of(
        cls,
        subject: str | None,
        verdict: str | None,
        since: Moment | None,
        until: Moment | None,
        call: str | None,
    ) -> "Selection":
        verdict = None if verdict is None else str(verdict).lower()
        if verdict not in (None, *map(str, Verdict)):
            raise FumehoodError(f"{verdict!r} is not a verdict; they are allow, ask and deny")
        if subject is not None and not re.fullmatch(
            r"(?i)\*|agent|(skill|plugin|mcp):\S+", subject
        ):
            raise FumehoodError(f"{subject!r} is not agent, skill:NAME, plugin:NAME or mcp:NAME")
        moments = (None if moment is None else _moment(moment) for moment in (since, until))
        return cls(subject and subject.lower(), verdict, next(moments), next(moments), call)

    def __call__(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        chains: dict[str, list[str]] = {}  # Only a call's first entry is sure to have its chain.
        for entry in entries:
            if self.subject and entry["event"] in ("call", "proposal"):
                chains[entry["call"]] = entry["chain"]
                if len(chains) > _REMEMBERED:
                    del chains[next(iter(chains))]
            if self._passes(entry, entry.get("chain") or chains.get(entry.get("call", ""))):
                yield entry

    def _passes(self, entry: Entry, chain: list[str] | None) -> bool:
        # Every chain starts with `agent`, so that name stands for the agent on its own.
        acting = (chain[1:] or chain) if chain else ()
        return (
            (not self.call or str(entry.get("call")).startswith(self.call.lower()))
            and (not self.subject or any(fnmatchcase(name, self.subject) for name in acting))
            and (not self.verdict or verdict_of(entry) == self.verdict)
            and (not self.since or self.since <= datetime.fromisoformat(entry["time"]))
            and (not self.until or self.until > datetime.fromisoformat(entry["time"]))
        )


def verdict_of(entry: Entry) -> str | None:
    """The strictest that the entry tells of; for an answer, the person's."""
    match entry["event"]:
        case "blocked" | "expired":
            return "deny"
        case "connect" | "secret":
            return "allow"
        case "answer":
            return "allow" if entry["allow"] else "deny"
        case "outcome" | "settled":
            met = {row["verdict"] for row in entry.get("verdicts", ())}
            if entry.get("denials") or "deny" in met:
                return "deny"
            if entry.get("question") or "ask" in met:
                return "ask"
            return None if entry.get("status") is None else "allow"
    return None


def _moment(moment: Moment) -> datetime:
    if isinstance(moment, datetime):
        return moment.astimezone(UTC)
    try:
        if age := re.fullmatch(r"([0-9]{1,9}) ?([smhd])", moment.strip().lower()):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
        return datetime.fromisoformat(moment.strip()).astimezone(UTC)
    except (ValueError, OverflowError):
        message = f"{moment!r} is not a time like 2026-01-31, 2026-01-31T09:30 or 2h"
        raise FumehoodError(message) from None
