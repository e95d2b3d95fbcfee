"""What came of a call."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from shlex import quote
from typing import Any

from fumehood.approvals import Item, shortened
from fumehood.frozen import frozen
from fumehood.policy import Decision, always_asked
from fumehood.rollback import Change, Kind, is_git_object
from fumehood.sandbox import host_and_port

_GIT_TARGET = r"(FETCH|PUSH|DELETE(?=.*#)) (.*)"
ASK_ADMINISTRATOR = (
    "the team's policy refuses this, and no rule of yours can allow it; ask your administrator"
)
_DENIALS_SHOWN = 5
_MOST_LOOKED_UP = 1000
_KINDS = {kind: str(kind) for kind in Kind}


class Outcome(StrEnum):
    """How a call ended."""

    APPLIED = "applied"
    HELD = "held"
    REFUSED = "refused"
    INVALID = "invalid"
    TIMEOUT = "timeout"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


EXIT_CODES = {
    Outcome.HELD: 75,
    Outcome.REFUSED: 77,
    Outcome.INVALID: 78,
    Outcome.TIMEOUT: 124,
    Outcome.FAILED: 125,
    Outcome.INTERRUPTED: 130,
}


@frozen
class ChangedPath:
    """One path that a call changed."""

    path: str
    change: str
    """`create`, `modify` or `delete`."""
    kind: str
    """`file`, `link`, `folder` or `special`."""
    gains_execute: bool = field(default=False, compare=False, repr=False)
    seems_renamed: bool = field(default=False, compare=False, repr=False)


def gains_execute(change: Change) -> bool:
    """Whether it is a file that can be run now, and could not before."""
    before, after = change.before, change.after
    if after is None or not after.mode & 0o111 or after.kind is not Kind.FILE:
        return False
    return before is None or before.kind is not Kind.FILE or not before.mode & 0o111


def likely_renames(changes: Sequence[Change]) -> list[tuple[Change, Change]]:
    """Pairs of a deleted and a new file with one size and time, and no hashes that differ."""
    gone: dict[object, list[Change]] = {}
    for change in changes:
        if not change.after and (old := change.before) and old.kind is Kind.FILE:
            gone.setdefault((old.size, old.mtime_ns), []).append(change)
    for some in gone.values():
        some.reverse()
    pairs = []
    for change in changes if gone else ():
        new = None if change.before else change.after
        if new and new.kind is Kind.FILE and (some := gone.get((new.size, new.mtime_ns), [])):
            hashes = {entry.content for entry in (some[-1].before, new) if entry and entry.content}
            if len(hashes) < 2:
                pairs.append((some.pop(), change))
    return pairs


def is_run_by_host(item: Item) -> bool:
    """Whether it is asked about because the host runs, obeys or follows the path."""
    return item.action == "write" and item.rule.startswith("built-in ")


def changed_paths(changes: Iterable[Change]) -> tuple[ChangedPath, ...]:
    """Without the files of which only another name came or went."""
    changes = list(changes)
    moved = {old.path for old, _ in likely_renames(changes)}
    return tuple(
        ChangedPath(c.path, c.verb, _KINDS[entry.kind], gains_execute(c), c.path in moved)
        for c in changes
        if (entry := c.after or c.before) and not (c.in_place and c.is_unaltered)
    )


@frozen
class Denial:
    """Something that a subject may not do, with the deciding rule and the fix."""

    subject: str
    action: str
    target: str
    rule: str
    fix: str = ""

    @classmethod
    def of(cls, decision: Decision, fix: str = "") -> "Denial":
        d = decision
        return cls(
            d.subject,
            str(d.action),
            d.target,
            d.rule,
            fix or (ASK_ADMINISTRATOR if d.by_team else ""),
        )

    @property
    def sentence(self) -> str:
        verb = {"net": "reach", "tool": "use the tool", "secret": "use the secret"}.get(
            self.action, self.action
        )
        if self.action == "skills":
            return f"{self.subject} is not approved by the team."
        if self.action == "net" and (git := re.fullmatch(_GIT_TARGET, self.target)):
            verb = {"FETCH": "fetch from", "PUSH": "push to", "DELETE": "delete"}[git[1]]
            return f"{self.subject} may not {verb} {shortened(git[2], 200)}."
        if self.action == "model":
            verb = "send the conversation to"
        if self.action == "memory":
            verb, _, scope = self.target.partition(":")
            return f"{self.subject} may not {verb} the memory of {shortened(scope, 200)}."
        return f"{self.subject} may not {verb} {shortened(self.target, 200)}."


@frozen
class Connection:
    """A host that a call reached."""

    host: str
    port: int
    count: int
    """How many connections were made."""
    secrets: Mapping[str, int]
    """For each secret that was sent there, in how many requests."""


@frozen
class Image:
    """An image for a model. `host.images.image_of` makes one, and checks it."""

    media_type: str
    data: bytes = field(repr=False)


def hosts_of(connections: Iterable[Connection]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(host_and_port(c.host, c.port, (80, 443)) for c in connections))


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The outcome, output and changes of a call."""

    outcome: Outcome
    id: str = ""
    """The call's id, which is also that of its checkpoint."""
    command: str = ""
    status: int | None = None
    """The command's own exit status; None if it never ran."""
    changes: tuple[ChangedPath, ...] = ()
    """What the command changed. They have landed only if the outcome is `applied`."""
    denials: tuple[Denial, ...] = ()
    connections: tuple[Connection, ...] = ()
    question: str | None = None
    message: str = ""
    hints: tuple[tuple[str, str], ...] = ()
    """Next steps, each with a one-word label."""
    notes: tuple[str, ...] = ()
    stdout: bytes = b""
    stderr: bytes = b""
    policy_files: tuple[str, ...] = ()
    """Those that were given for this call, beside the standing ones."""
    left_out: tuple[ChangedPath, ...] = ()
    """What the command also changed, and the person who answered did not pick."""
    images: tuple[Image, ...] = ()
    """What a tool shows the model, beside `stdout`."""

    @property
    def hosts(self) -> tuple[str, ...]:
        """Those that it reached, with the port unless that is 80 or 443."""
        return hosts_of(self.connections)

    @property
    def secrets(self) -> tuple[str, ...]:
        """The names of those that were sent."""
        return tuple(dict.fromkeys(name for c in self.connections for name in c.secrets))

    @property
    def exit_code(self) -> int:
        return EXIT_CODES.get(self.outcome, self.status or 0)

    def summary(self) -> str:
        """All that the person or the model should be told, safe to print; often empty."""
        lines = [f"fumehood: {shortened(note, 2000)}" for note in self.notes]
        message = self.message
        for denial in self.denials[:_DENIALS_SHOWN]:
            # A refusal's own sentence leads the message, and is said once.
            leads = message.startswith(denial.sentence)
            lines.append(f"fumehood: {message if leads else denial.sentence}")
            message = "" if leads else message
            lines += [f"  rule  {shortened(denial.rule, 400)}"]
            if denial.fix:
                lines.append(f"  fix   {shortened(denial.fix, 400)}")
            has_verdict = denial.action != "skills" and not denial.rule.startswith("sandbox")
            if len(denial.target) <= 200 and has_verdict:
                see = f"{denial.subject} {denial.action} {quote(denial.target)}"
                see += "".join(f" --policy {quote(file)}" for file in self.policy_files)
                lines.append(f"  see   fumehood policy explain {shortened(see, 1000)}")
        if (more := len(self.denials) - _DENIALS_SHOWN) > 0:
            lines.append(f"fumehood: {more:,} more were denied.")
        if message:
            lines.append(f"fumehood: {shortened(message, 2000)}")
        lines += [f"  {label:<5} {shortened(hint, 1000)}" for label, hint in self.hints]
        if self.connections and self.outcome is not Outcome.APPLIED:
            lines.append(
                f"fumehood: it had reached {listed(self.hosts, 20)}, which cannot be undone."
            )
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "id": self.id,
            "command": self.command,
            "outcome": str(self.outcome),
            "status": self.status,
            "changes": _as_json(self.changes),
            **({"left_out": _as_json(self.left_out)} if self.left_out else {}),
            "denials": [asdict(denial) for denial in self.denials],
            "hosts": list(self.hosts),
            "secrets": list(self.secrets),
            "connections": [asdict(connection) for connection in self.connections],
            "question": self.question,
            "message": self.message,
            "notes": list(self.notes),
        }


def _as_json(changes: Iterable[ChangedPath]) -> list[dict[str, str]]:
    return [{"path": c.path, "change": c.change, "kind": c.kind} for c in changes]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(paths: Iterable[str], most: int = 3) -> str:
    names = list(paths)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(shortened(name, 100) for name in names[:most]) + more


def by_risk(changes: Sequence[ChangedPath], items: Iterable[Item] = ()) -> list[ChangedPath]:
    """Deletions, what the host runs and new executables first; generated files and git's last."""
    from fumehood.rollback.generated import MARKERS

    run = {item.target for item in items if is_run_by_host(item)}
    new = {c.path for c in changes if c.kind == "folder" and c.change == "create"}
    names = (c.path.rpartition("/") for c in changes) if new else ()
    made = tuple(f"{folder}/" for folder, _, name in names if name in MARKERS and folder in new)
    is_small = len(changes) <= _MOST_LOOKED_UP

    def rank(c: ChangedPath) -> int:
        # A look-up takes as long as applying a file. Nearly all listed paths have a dotted name.
        in_git = "/.git/" in f"/{c.path}"
        is_suspect = is_small or "/" not in c.path or "/." in f"/{c.path}"
        is_run = c.path in run or (
            is_suspect and not is_git_object(c.path) and always_asked(c.path)
        )
        if in_git and not is_run:
            return 5
        if c.change == "delete" and not c.seems_renamed:
            return 0
        if is_run:
            return 1
        return 4 if c.path.startswith(made) else 2 if c.gains_execute else 3

    return sorted(changes, key=rank)


def described(changes: Iterable[ChangedPath], items: Iterable[Item] = ()) -> str:
    """As in `2 changes (a.md, b.md)`, where a folder counts only if no file does."""
    every = list(changes)
    every = by_risk(every, items) if len(every) > 1 else every
    paths = [c.path for c in every if c.kind != "folder"] or [c.path for c in every]
    return f"{count(len(paths), 'change')} ({listed(paths)})" if paths else "no changes"
