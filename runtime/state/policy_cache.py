"""Parsed policy files, kept so that a command starts without the parser.

Guarantees: the team's file is never taken from a place that anyone but root can write.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from fumehood.policy import (
    Layer,
    PolicyError,
    PolicyFile,
    PolicyReader,
    from_compiled,
    parse_policy,
    to_compiled,
)
from fumehood.runtime.host.atomic import replace_file

_KEPT = 64
_MAX_BYTES = 64 << 20


def beside(team_policy: str) -> Path:
    """Where `policy pull` leaves the team's file in its parsed form."""
    return Path(team_policy).with_name("parsed.json")


def parsed(data: bytes, path: str, layer: Layer, state: Path | None) -> PolicyFile:
    is_team = layer is Layer.TEAM
    name = hashlib.sha256(os.fsencode(f"{layer}:{path}")).hexdigest()[:24]
    own = state / f"cache/policy-{name}" if state and not (is_team and os.geteuid()) else None
    for place in filter(None, (beside(path) if is_team else None, own)):
        with contextlib.suppress(PolicyError):
            kept = PolicyReader(
                str(place), Layer.TEAM if is_team else Layer.USER, _MAX_BYTES
            ).read()
            if file := kept and from_compiled(kept, data, path, layer):
                return file
    file = parse_policy(data, path, layer)
    if own:
        with contextlib.suppress(OSError):  # With no state yet, or no room, it is parsed again.
            _keep(own, to_compiled(file))
    return file


def _keep(place: Path, compiled: bytes) -> None:
    if place.parents[1].stat().st_uid != os.geteuid():
        return
    place.parent.mkdir(exist_ok=True)
    replace_file(place, compiled, durable=False)
    for old in sorted(place.parent.glob("policy-*"), key=os.path.getmtime)[:-_KEPT]:
        old.unlink()
