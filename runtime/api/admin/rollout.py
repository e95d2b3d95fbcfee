"""Installing a signed policy as the team's.

Guarantees: the team's file is replaced, whole, only by a valid policy that an allowed signer has
signed, that has the name which this machine follows, and that is no older than any it has had
under that name.
"""

import contextlib
import fcntl
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.policy import Layer, check_root_only, parse_policy, read_policy, to_compiled
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.atomic import replace_file
from fumehood.runtime.result import Outcome
from fumehood.runtime.state import policies
from fumehood.runtime.state.policy_cache import beside

from .fetch import Origin
from .signature import Statement, refusal, serial_at, verified

VERSION = 1
_CLOCK_SKEW = 3600


@frozen
class Pulled:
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
) -> Pulled:
    """As root. What is left out is as it was the last time."""
    place = Path(policies.TEAM_POLICY)
    if os.geteuid():
        message = f"only root can install {place}"
        raise FumehoodError(message, Outcome.FAILED, "run `fumehood policy pull` with sudo")
    signers, record = _signers(place.with_name("allowed_signers")), place.with_name("pulled.json")
    with _alone(place.with_name("pull.lock")):
        known, last, newest = _last_pull(record)
        origin = _origin(known, source, ref, file)
        policy, signature = origin.fetch()
        if policy is None:
            raise FumehoodError(f"there is no {origin.file} at {origin}. Nothing was changed")
        if signature is None:
            raise refusal("it is unsigned", "publish what `fumehood policy sign` writes beside it")
        statement, signer = verified(policy, signature, signers)
        _require_current(statement, name or (last or statement).name, newest.get(statement.name))
        others = [asdict(other) for other in newest.values() if other.name != statement.name]
        parsed = parse_policy(policy, str(place), Layer.TEAM)
        changed = not place.is_file() or place.read_bytes() != policy
        # The serial first: after a crash, this policy can be pulled again, and no older one.
        body = {"version": VERSION, "origin": asdict(origin), "statement": asdict(statement)}
        replace_file(
            record, json.dumps(body | {"signer": signer, "others": others}, indent=1).encode()
        )
        replace_file(beside(str(place)), to_compiled(parsed), 0o644)
        replace_file(place, policy, 0o644)
    return Pulled(str(place), statement.name, statement.serial, statement.digest, signer, changed)


def _signers(path: Path) -> bytes:
    if (signers := read_policy(str(path), Layer.TEAM)) is None:
        fix = "install it, with a line such as `you@example.com ssh-ed25519 AAAA...`"
        raise FumehoodError(f"there is no {path}, so no signature can be checked", fix=fix)
    if path.parent.stat().st_mode & 0o001 == 0:
        message = f"users cannot enter {path.parent}, so all their calls would be stopped"
        raise FumehoodError(message, fix=f"chmod 755 {path.parent}")
    return signers


@contextlib.contextmanager
def _alone(path: Path) -> Iterator[None]:
    """On a file that only root can open, since whoever can open one can keep it locked."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _last_pull(record: Path) -> tuple[Origin | None, Statement | None, dict[str, Statement]]:
    """With the newest statement under each name that this machine has followed."""
    check_root_only(str(record))
    if not record.exists():
        return None, None, {}
    try:
        body = json.loads(record.read_bytes())
        if body["version"] != VERSION:
            raise FumehoodError(f"{record} is from a newer fumehood", fix="upgrade fumehood")
        every = [Statement(**fields) for fields in (*body.get("others", ()), body["statement"])]
        return Origin(**body["origin"]), every[-1], {s.name: s for s in every}
    except (ValueError, TypeError, LookupError):
        fix = "remove it, and pull from a source that you know to be current"
        raise FumehoodError(f"{record} is damaged", fix=fix) from None


def _origin(
    known: Origin | None, source: str | os.PathLike[str] | None, ref: str | None, file: str | None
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
