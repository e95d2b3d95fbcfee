"""Filtering the audit log by subject, verdict, time and call, in constant memory."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from typing import Any

from fumehood.policy import Verdict
from fumehood.runtime.errors import FumehoodError

Entry = dict[str, Any]
Moment = datetime | str
"""As text: a date, a date with a time, or an age such as `2h`."""

_MAX_CHAINS = 10_000
_SUBJECT = r"(?i)\*|agent|(skill|plugin|mcp):\S+"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


class AuditFilter:
    """Passes the entries that match every criterion given."""

    def __init__(
        self,
        subject: str | None,
        verdict: str | None,
        since: Moment | None,
        until: Moment | None,
        call: str | None,
    ) -> None:
        verdict = None if verdict is None else str(verdict).lower()
        if verdict not in (None, *map(str, Verdict)):
            raise FumehoodError(f"{verdict!r} is not a verdict; they are allow, ask and deny")
        if subject is not None and not re.fullmatch(_SUBJECT, subject):
            raise FumehoodError(f"{subject!r} is not agent, skill:NAME, plugin:NAME or mcp:NAME")
        self.subject, self.verdict, self.call = subject and subject.lower(), verdict, call
        self.since = None if since is None else _parse_time(since)
        self.until = None if until is None else _parse_time(until)

    def __call__(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        chains: dict[str, list[str]] = {}  # Only a call's first entry is sure to have its chain.
        for entry in entries:
            if self.subject and entry["event"] in ("call", "proposal"):
                chains[entry["call"]] = entry["chain"]
                if len(chains) > _MAX_CHAINS:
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
    """The strictest verdict in an entry; for an answer, the user's decision."""
    match entry["event"]:
        case "blocked" | "expired":
            return "deny"
        case "connect" | "secret" | "sign":
            return "allow"
        case "model":
            return str(entry["verdict"])
        case "answer":
            return "allow" if entry["allow"] else "deny"
        case "outcome" | "settled":
            verdicts = {row["verdict"] for row in entry.get("verdicts", ())}
            if entry.get("denials") or "deny" in verdicts:
                return "deny"
            if entry.get("question") or "ask" in verdicts:
                return "ask"
            return None if entry.get("status") is None else "allow"
    return None


def _parse_time(moment: Moment) -> datetime:
    if isinstance(moment, datetime):
        return moment.astimezone(UTC)
    try:
        if age := re.fullmatch(r"([0-9]{1,9}) ?([smhd])", moment.strip().lower()):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
        return datetime.fromisoformat(moment.strip()).astimezone(UTC)
    except (ValueError, OverflowError):
        message = f"{moment!r} is not a time like 2026-01-31, 2026-01-31T09:30 or 2h"
        raise FumehoodError(message) from None
