"""What calls did or wanted to do, read back from the audit log."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from fumehood.policy import Action, Chain, Subject
from fumehood.rollback import ancestors_of
from fumehood.runtime.gate.judging.verdicts import MOST_LETTERS
from fumehood.sandbox import place_of

from ..audit_selection import Entry

Access = tuple[str, str]
"""An action, and its target."""

CHANGES = (Action.WRITE, Action.DELETE)


@dataclass(slots=True)
class Accesses:
    """Of one chain, with one digest for each skill."""

    calls: int = 0
    wanted: set[Access] = field(default_factory=set)
    delicate: set[Access] = field(default_factory=set)
    """Those that the built-in lists ask about."""
    denied: set[Access] = field(default_factory=set)
    _declined: set[Access] = field(default_factory=set)
    _private: set[str] = field(default_factory=set)

    def connected(self, host: str, port: int, address: str) -> None:
        with contextlib.suppress(ValueError):  # The host's own proxy tells no address.
            if not ipaddress.ip_address(address).is_global:
                self._private.add(place_of(host, port))

    def was_private(self, request: str) -> bool:
        """Whether a rule let its host lead to a private address."""
        return _place(request) in self._private

    def is_declined(self, access: Access) -> bool:
        """Whether the person's last answer about it was a no."""
        return _as_asked(access) in self._declined

    def answered(self, accesses: Iterable[Access], *, allow: bool) -> None:
        asked = set(map(_as_asked, accesses))
        self._declined = self._declined - asked if allow else self._declined | asked

    def ended(self, outcome: Entry) -> set[Access]:
        """Returns what this call wanted."""
        stands, rows = outcome["outcome"] in ("applied", "held"), outcome.get("verdicts", ())
        found = self._changes(outcome["changes"]) if stands else set()
        for row in rows:
            met = {(row["action"], t) for t in row["targets"] if len(t) < MOST_LETTERS}
            if row["verdict"] == "deny":
                self.denied |= met
            elif stands or row["action"] not in CHANGES:
                found |= met
                self.delicate |= met if row["rule"] == "built-in" else set()
        if "verdicts" not in outcome or any(r["more"] and r["action"] == "net" for r in rows):
            for c in outcome["connections"]:
                found |= {
                    ("net", place_of(c["host"], c["port"])),
                    *(("secret", s) for s in c["secrets"]),
                }
        for denial in outcome["denials"]:
            if denial["action"] == "read":
                self.denied.add(("read", denial["target"]))
            elif "verdicts" not in outcome and "approvals allow" in denial["fix"]:
                found.add((denial["action"], denial["target"]))
        # A name that led to a private address was denied after it had been let through.
        shut = {
            t for r in rows if (r["verdict"], r["action"]) == ("deny", "net") for t in r["targets"]
        }
        found = {a for a in found if a[0] != "net" or _place(a[1]) not in shut}
        self.calls += 1
        self.wanted |= found
        return found

    def _changes(self, changes: list[dict[str, str]]) -> set[Access]:
        holders = {above for change in changes for above in ancestors_of(change["path"])}
        return {
            ("delete" if c["change"] == "delete" else "write", c["path"])
            for c in changes
            if c["path"] not in holders or c["change"] == "modify"  # Else its files speak for it.
        }


def _place(request: str) -> str:
    return request.partition("/")[0].rpartition(" ")[2]


def _as_asked(access: Access) -> Access:
    action, target = access
    return action, re.sub(r":(80|443)(?=/|$)", "", target, count=1) if action == "net" else target


def accesses_in(entries: Iterable[Entry], workspace: str) -> dict[Chain, Accesses]:
    """The chain that acted last comes last."""
    found: dict[Chain, Accesses] = {}
    calls: dict[str, tuple[Accesses, set[Access]]] = {}
    for entry in entries:
        event, call = entry["event"], entry.get("call", "")
        if event == "call" and entry["workspace"] == workspace:
            named = zip(entry["chain"][1:], entry["digests"], strict=True)
            chain = Chain(tuple(Subject(name, digest=d, chosen=True) for name, d in named))
            found[chain] = found.pop(chain, Accesses())
            calls[call] = found[chain], set()
        elif event == "connect" and call in calls:
            calls[call][0].connected(entry["host"], entry["port"], entry["address"])
        elif event == "outcome" and call in calls:
            accesses, wanted = calls[call]
            wanted |= accesses.ended(entry)
            if not entry["question"] and not entry["denials"]:
                del calls[call]  # Nothing of it is left to answer.
        elif event == "answer" and call in calls:
            accesses, wanted = calls[call]
            accesses.answered(map(tuple, entry.get("items", wanted)), allow=entry["allow"])
    return found
