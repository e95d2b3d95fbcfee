"""The check of the team's policy: which one this machine has, and how fresh it is."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import count
from fumehood.runtime.state import policies

from ..admin.rollout import last_installed
from ..admin.signature import digest_of
from .fixture import Check

_PULL = "sudo fumehood policy pull"
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


def check_team_policy() -> Iterator[Check]:
    """Nothing on a machine that has pulled none. No call fails by what is found here."""
    path, now = Path(policies.TEAM_POLICY), time.time()
    try:
        with explained():
            if (installed := last_installed(path)) is None:
                return
            statement, signer, pulled = installed
            is_intact = path.is_file() and digest_of(path.read_bytes()) == statement.digest
    except FumehoodError as error:
        yield Check("team", "warning", f"its serial is not known: {error}", error.fix or _PULL)
        return
    signed, expires = statement.serial / 1000, statement.expires
    has_expired = expires is not None and expires < now
    detail = f"{statement.name}, serial {statement.serial}, signed by {signer} "
    detail += f"{_span(now - signed)} ago; last pulled {_span(now - pulled)} ago; "
    if expires is None:
        detail += "it has no expiry"
    elif has_expired:
        detail += (
            f"it expired {_span(now - expires)} ago, at {_date(expires)}, and is still in force"
        )
    else:
        detail += f"it expires in {_span(expires - now)}, at {_date(expires)}"
    fix = f"have it signed again, then `{_PULL}`" if has_expired else ""
    if not is_intact:
        detail, fix = f"{path} is not the policy that was pulled: {detail}", fix or _PULL
    facts = {"name": statement.name, "serial": statement.serial, "signer": signer}
    facts |= {"signed": _date(signed), "age_seconds": int(now - signed), "pulled": _date(pulled)}
    facts |= {"expires": expires and _date(expires), "expired": has_expired}
    yield Check("team", "warning" if fix else "ok", detail, fix, facts=facts)


def _date(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")


def _span(seconds: float) -> str:
    unit, size = next((pair for pair in _UNITS if seconds >= pair[1]), ("second", 1))
    return count(max(round(seconds / size), 0), unit)
