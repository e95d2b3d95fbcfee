"""The accesses that calls made or requested, read back from the audit log."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from fumehood.policy import Action, Chain, Subject
from fumehood.rollback import ancestors_of
from fumehood.runtime.gate.judging.judge import MOST_LETTERS
from fumehood.sandbox import host_and_port

from ..audit_filter import Entry

Access = tuple[str, str]
"""An action, and its target."""

CHANGES = (Action.WRITE, Action.DELETE)


@dataclass(slots=True)
class Accesses:
    """The accesses of one chain, with one digest for each skill."""

    calls: int = 0
    requested: set[Access] = field(default_factory=set)
    sensitive: set[Access] = field(default_factory=set)
    """Those that the built-in lists ask about."""
    denied: set[Access] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    """The servers that its conversations were sent to."""
    _declined: set[Access] = field(default_factory=set)
    _private: set[str] = field(default_factory=set)

    def add_connection(self, host: str, port: int, address: str) -> None:
        with contextlib.suppress(ValueError):  # The host's own proxy reports no address.
            if not ipaddress.ip_address(address).is_global:
                self._private.add(host_and_port(host, port))

    def was_private(self, request: str) -> bool:
        """Whether a rule let the request's host resolve to a private address."""
        return _host_port(request) in self._private

    def is_declined(self, access: Access) -> bool:
        """Whether the user's latest answer about this access was no."""
        return _without_default_port(access) in self._declined

    def add_answer(self, accesses: Iterable[Access], *, allow: bool) -> None:
        asked = set(map(_without_default_port, accesses))
        self._declined = self._declined - asked if allow else self._declined | asked

    def add_outcome(self, outcome: Entry) -> set[Access]:
        """Record a call's outcome entry, and return the accesses that it requested."""
        is_kept, rows = outcome["outcome"] in ("applied", "held"), outcome.get("verdicts", ())
        found = self._changes(outcome["changes"]) if is_kept else set()
        for row in rows:
            judged = {(row["action"], t) for t in row["targets"] if len(t) < MOST_LETTERS}
            if row["verdict"] == "deny":
                self.denied |= judged
            elif is_kept or row["action"] not in CHANGES:
                found |= judged
                if row["rule"] == "built-in":
                    self.sensitive |= judged
        if "verdicts" not in outcome or any(r["more"] and r["action"] == "net" for r in rows):
            for c in outcome["connections"]:
                found.add(("net", host_and_port(c["host"], c["port"])))
                found.update(("secret", name) for name in c["secrets"])
        for denial in outcome["denials"]:
            if denial["action"] == "read":
                self.denied.add(("read", denial["target"]))
            elif "verdicts" not in outcome and "approvals allow" in denial["fix"]:
                found.add((denial["action"], denial["target"]))
        # A name that resolves to a private address is first allowed and then denied.
        denials = (r for r in rows if (r["verdict"], r["action"]) == ("deny", "net"))
        blocked = {target for row in denials for target in row["targets"]}
        found = {a for a in found if a[0] != "net" or _host_port(a[1]) not in blocked}
        self.calls += 1
        self.requested |= found
        return found

    def _changes(self, changes: list[dict[str, str]]) -> set[Access]:
        parents = {parent for change in changes for parent in ancestors_of(change["path"])}
        return {
            ("delete" if c["change"] == "delete" else "write", c["path"])
            for c in changes
            if c["path"] not in parents or c["change"] == "modify"  # Else its files imply it.
        }


def _host_port(request: str) -> str:
    return request.partition("/")[0].rpartition(" ")[2]


def _without_default_port(access: Access) -> Access:
    action, target = access
    return action, re.sub(
        r":(80|443)(?=/|$)|:22(?=/)", "", target, count=1
    ) if action == "net" else target


def accesses_in(entries: Iterable[Entry], workspace: str) -> dict[Chain, Accesses]:
    """Group a workspace's accesses by chain, with the most recently active chain last."""
    found: dict[Chain, Accesses] = {}
    calls: dict[str, tuple[Accesses, set[Access]]] = {}
    for entry in entries:
        event, call = entry["event"], entry.get("call", "")
        if event in ("call", "model") and entry["workspace"] == workspace:
            named = zip(entry["chain"][1:], entry["digests"], strict=True)
            chain = Chain(tuple(Subject(name, digest=d, chosen=True) for name, d in named))
            found[chain] = found.pop(chain, Accesses())
            if event == "model":
                found[chain].models.add(host_and_port(entry["host"], entry["port"], (443,)))
            else:
                calls[call] = found[chain], set()
        elif event == "connect" and call in calls:
            calls[call][0].add_connection(entry["host"], entry["port"], entry["address"])
        elif event == "outcome" and call in calls:
            accesses, requested = calls[call]
            requested |= accesses.add_outcome(entry)
            if not entry["question"] and not entry["denials"]:
                del calls[call]  # No answer can follow.
        elif event == "answer" and call in calls:
            accesses, requested = calls[call]
            accesses.add_answer(map(tuple, entry.get("items", requested)), allow=entry["allow"])
    return found
