"""Installing a signed policy as the team's.

Guarantees: the team's file is replaced atomically, and only by a valid policy that an allowed
signer has signed, that has the name which this machine follows, and that is no older than any
installed before under that name. Each pull is in the audit log before it changes anything.
"""

import fcntl
import json
import os
import re
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.policy import Layer, check_root_only, parse_policy, read_policy, to_compiled
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.atomic import replace_file
from fumehood.runtime.result import Outcome
from fumehood.runtime.state import policies
from fumehood.runtime.state.audit import AuditLog
from fumehood.runtime.state.policies import beside
from fumehood.runtime.state.state import PathLike, places
from fumehood.runtime.state.team_file import PULL_RECORD
from fumehood.sandbox import user_name

from .fetch import Origin
from .signature import Statement, refusal, serial_at, verified

VERSION = 1
_CLOCK_SKEW = 3600
_PUBLIC_RECORD = "installed.json"  # For users. The source, which may hold a token, is left out.


@frozen
class Pulled:
    """The policy that `pull_policy` installed."""

    path: str
    name: str
    serial: int
    digest: str
    signer: str
    changed: bool


@explained()
def pull_policy(
    source: str | os.PathLike[str] | None = None,
    *,
    ref: str | None = None,
    file: str | None = None,
    name: str | None = None,
    home: PathLike | None = None,
) -> Pulled:
    """Fetch, verify and install the team's policy, as root. Arguments default to the last pull."""
    log = _audit_log(places(home)[0])
    facts: dict[str, object] = {"by": user_name()}  # It grows as the pull learns more.

    def audit(outcome: str, **more: object) -> None:
        log.append("policy pull", outcome=outcome, **facts, **more)

    try:
        with explained():
            return _pull(partial(_origin, source, ref, file), name, facts.update, audit)
    except FumehoodError as error:
        audit("refused" if error.outcome is Outcome.REFUSED else "failed", why=str(error))
        raise


def _audit_log(folder: Path) -> AuditLog:
    """Root must leave no file of its own in the state of a user who ran `sudo -E`."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        message = f"the pull cannot be logged in {folder}, which belongs to another user"
        raise FumehoodError(message, fix="use `sudo -H`, and leave FUMEHOOD_HOME unset")
    return AuditLog(folder / "audit.jsonl")


def _pull(
    origin_after: Callable[[Origin | None], Origin],
    name: str | None,
    note: Callable[..., None],
    audit: Callable[[str], None],
) -> Pulled:
    path = Path(policies.TEAM_POLICY)
    if os.geteuid():
        message = f"only root can install {path}"
        raise FumehoodError(message, Outcome.FAILED, "run `fumehood policy pull` with sudo")
    signers, record = _signers(path.with_name("allowed_signers")), path.with_name(PULL_RECORD)
    # Only root can open the lock file, since whoever can open it can hold the lock for ever.
    fd = os.open(path.with_name("pull.lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with open(fd, "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        known, last, newest = _last_pull(record)
        origin = origin_after(known)
        note(source=str(origin))
        policy, signature = origin.fetch()
        if policy is None:
            raise FumehoodError(f"there is no {origin.file} at {origin}. Nothing was changed")
        if signature is None:
            raise refusal("it is unsigned", "publish what `fumehood policy sign` writes beside it")
        statement, signer = verified(policy, signature, signers)
        note(signer=signer, **asdict(statement))
        _require_current(statement, name or (last or statement).name, newest.get(statement.name))
        others = [asdict(other) for other in newest.values() if other.name != statement.name]
        parsed = parse_policy(policy, str(path), Layer.TEAM)
        changed = not path.is_file() or path.read_bytes() != policy
        audit("installed" if changed or statement != last else "unchanged")
        # Record the serial first, so that no older policy can be pulled after a crash.
        public = {"version": VERSION, "statement": asdict(statement), "signer": signer}
        body = public | {"origin": asdict(origin), "others": others}
        replace_file(record, json.dumps(body, indent=1).encode())
        replace_file(path.with_name(_PUBLIC_RECORD), json.dumps(public, indent=1).encode(), 0o644)
        replace_file(beside(str(path)), to_compiled(parsed), 0o644)
        replace_file(path, policy, 0o644)
    return Pulled(str(path), statement.name, statement.serial, statement.digest, signer, changed)


def last_installed(path: Path) -> tuple[Statement, str, float] | None:
    """What the last pull installed at `path`, who had signed it, and the time of that pull."""
    if not os.path.lexists(record := path.with_name(PULL_RECORD)):
        return None
    record = record if os.access(record, os.R_OK) else path.with_name(_PUBLIC_RECORD)
    try:
        body = json.loads(record.read_bytes())
        if body["version"] != VERSION:
            raise FumehoodError(f"{record} is from a newer fumehood", fix="upgrade fumehood")
        statement = Statement.parse(Statement(**body["statement"]).line())
        return statement, body["signer"], record.stat().st_mtime
    except (ValueError, TypeError, LookupError):
        raise FumehoodError(f"{record} is damaged", fix="remove it, and pull again") from None


def _signers(path: Path) -> bytes:
    if (signers := read_policy(str(path), Layer.TEAM)) is None:
        fix = "install it, with a line such as `you@example.com ssh-ed25519 AAAA...`"
        raise FumehoodError(f"there is no {path}, so no signature can be checked", fix=fix)
    if path.parent.stat().st_mode & 0o001 == 0:
        message = f"users cannot enter {path.parent}, so all their calls would be stopped"
        raise FumehoodError(message, fix=f"chmod 755 {path.parent}")
    return signers


def _last_pull(record: Path) -> tuple[Origin | None, Statement | None, dict[str, Statement]]:
    """The last origin and statement, and the newest statement under each name ever followed."""
    check_root_only(str(record))
    if not record.exists():
        return None, None, {}
    try:
        body = json.loads(record.read_bytes())
        if body["version"] != VERSION:
            raise FumehoodError(f"{record} is from a newer fumehood", fix="upgrade fumehood")
        known = [Statement(**fields) for fields in (*body.get("others", ()), body["statement"])]
        return Origin(**body["origin"]), known[-1], {s.name: s for s in known}
    except (ValueError, TypeError, LookupError):
        fix = "remove it, and pull from a source that you know to be current"
        raise FumehoodError(f"{record} is damaged", fix=fix) from None


def _origin(
    source: str | os.PathLike[str] | None, ref: str | None, file: str | None, known: Origin | None
) -> Origin:
    if source is not None:
        text = os.fspath(source)
        text = text if re.match("[^/]*:", text) else os.path.abspath(text)
        known = known if known and known.source == text else Origin(text)
    if known is None:
        fix = "fumehood policy pull SOURCE"
        raise FumehoodError("this machine has never pulled a policy, so name a source", fix=fix)
    return Origin(known.source, ref or known.ref, file or known.file)


def _require_current(new: Statement, wanted: str, last: Statement | None) -> None:
    if new.name != wanted:
        fix = "to follow another policy, pull it with --name"
        raise refusal(f"it is called {new.name!r}, and this machine follows {wanted!r}", fix)
    if new.expires is not None and new.expires < time.time():
        raise refusal("its signature has expired", "sign it again")
    if new.serial > serial_at(time.time() + _CLOCK_SKEW):  # It would outrank every later policy.
        raise refusal("its serial is in the future", "check this machine's clock and the signer's")
    if last:
        is_same = (new.serial, new.digest) == (last.serial, last.digest)
        if new.serial <= last.serial and not is_same:
            cause = f"its serial is {new.serial}, so it is older than this machine's {last.serial}"
            raise refusal(cause, "to go back to an earlier policy, sign that one again")
