"""Whether one pattern matches all that another does.

Guarantees: a yes is always right. A no may only mean that it could not be shown.
"""

import posixpath
import re

from ..patterns.commands import SHELLS, CommandPattern
from ..patterns.destinations import EVERY_HOST, Destination, covers_name, split_secret
from ..patterns.git import GitPattern
from ..patterns.hosts import SSH_PORT, HostPattern, HostTarget
from ..patterns.paths import PathGlob, glob_matches
from ..patterns.wildcards import name_matches
from ..verdict import PATH_ACTIONS, Action


def covers(action: Action, effect: str, wide: str, narrow_effect: str, narrow: str) -> bool:
    """For an `allow`, that includes what naming a path or a host literally unlocks."""
    if wide == narrow and effect == narrow_effect:
        return True
    if action in PATH_ACTIONS:
        is_exact = "[" in wide or not narrow.isascii()
        if narrow_effect in ("deny", "ask") and is_exact and re.search(r"[?\[]", wide):
            return False  # The narrow one may match in another letter case or encoding.
        return _path(wide, narrow, naming=effect == "allow")
    if action is Action.NET:
        return _host(effect, wide, narrow_effect, narrow)
    if action is Action.MODEL:
        return _destination(effect, wide, narrow_effect, narrow)
    if action is Action.SECRET:
        (names, here), (name, there) = map(split_secret, (wide, narrow))
        has_name = covers_name(names, name, restricts=effect in ("deny", "ask"))
        return has_name and _destination(effect, here, narrow_effect, there)
    if action is Action.RUN:
        return _command(wide, narrow, restricts=narrow_effect in ("deny", "ask"))
    return name_matches(wide.lower(), narrow.lower())


def is_private(pattern: HostPattern) -> bool:
    host = f"[{pattern.host}]" if ":" in pattern.host else pattern.host
    return "*" not in host and HostTarget.parse(host).private


def _path(wide: str, narrow: str, *, naming: bool) -> bool:
    # The home folder and the workspace could be anywhere, so patterns for each are kept apart.
    ours, theirs = (PathGlob(text, "/\0", restricts=True) for text in (wide, narrow))
    anchors = {(glob.is_absolute, glob.glob.startswith("/\0")) for glob in (ours, theirs)}
    if len(anchors) > 1 or (theirs.glob.startswith("**") and not ours.glob.startswith("**")):
        return False
    if naming and theirs.names_a_path:
        return ours.names_a_path and _glob(ours.glob[:-3], theirs.glob[:-3])
    return _glob(ours.glob, theirs.glob)


def _glob(wide: str, narrow: str) -> bool:
    if wide == narrow:
        return True
    if re.search(r"[?\[]|[^/]\*\*|\*\*[^/]", wide):
        return not re.search(r"[*?\[]", narrow) and glob_matches(wide, narrow)
    # Taken as a path, its wildcards are letters that only a wildcard as wide can match.
    parts = re.sub(r"\[!?[^\]/]+\]|\?", "\1", narrow).split("/")
    return _parts(wide.split("/"), ["**" if "**" in part else part for part in parts])


def _parts(wide: list[str], narrow: list[str]) -> bool:
    reached = {0}  # How many parts of `narrow` may have been matched by now.
    for part in wide:
        if part == "**":
            reached = set(range(min(reached, default=len(narrow) + 1), len(narrow) + 1))
        else:
            single = (at for at in reached if at < len(narrow) and narrow[at] != "**")
            reached = {at + 1 for at in single if name_matches(part, narrow[at])}
    return len(narrow) in reached


def _host(effect: str, wide: str, narrow_effect: str, narrow: str) -> bool:
    ours = HostPattern(wide, denies=effect == "deny", asks=effect == "ask")
    theirs = HostPattern(narrow, denies=narrow_effect == "deny", asks=narrow_effect == "ask")
    if ours.is_public and not theirs.is_public:
        return False
    is_literal = "*" not in theirs.host and (effect != "ask" or is_private(theirs))
    if is_literal and effect != "deny":
        same_place = (ours.host, ours.port) == (theirs.host, theirs.port)
    else:
        our_ports, their_ports = _ports(ours, effect), _ports(theirs, narrow_effect)
        has_ports = our_ports == {"*"} or their_ports <= our_ports
        same_place = has_ports and name_matches(ours.host, theirs.host)
    if ours.git or theirs.git:
        has_ssh = bool(ours.git or ours.port or effect == "deny")
        return same_place and has_ssh and _git(ours, theirs.git)
    if not same_place or ours.method not in (None, "*", theirs.method):
        return False
    if ours.path in (None, "/**"):
        return True
    if ours.path is None or theirs.path is None:
        return False
    path = theirs.path
    if effect != narrow_effect:  # A deny reads a request's path more laxly.
        if re.search(r"[*?\[;]", ours.path.removesuffix("/**")):
            return False
        path = path.lower()
    return _glob(ours.path.rstrip("/"), path.rstrip("/"))


def _git(wide: HostPattern, theirs: GitPattern | None) -> bool:
    if not (ours := wide.git) or not theirs:
        return not wide.is_detailed
    if not theirs.methods <= ours.methods or (theirs.restricts and not ours.restricts):
        return False
    if ours.restricts != theirs.restricts and (ours.ref or "[" in ours.repository):
        return False  # Only an allow for a ref also covers listing the refs.
    has_refs = not ours.ref or bool(theirs.ref and name_matches(ours.ref, theirs.ref))
    return has_refs and _glob(ours.repository, ours.folded(theirs.repository))


def _destination(effect: str, wide: str, narrow_effect: str, narrow: str) -> bool:
    if EVERY_HOST in (wide, narrow):
        return wide == EVERY_HOST
    ours, theirs = (
        Destination(text, restricts=kind in ("deny", "ask"))
        for text, kind in ((wide, effect), (narrow, narrow_effect))
    )
    if theirs.is_wide and not ours.is_wide:
        return False
    return _host(
        "deny" if ours.is_wide else "allow", wide, "deny" if theirs.is_wide else "allow", narrow
    )


def _ports(pattern: HostPattern, effect: str) -> set[str]:
    usual = {"80", "443", SSH_PORT} if pattern.git else {"80", "443"}
    return {pattern.port} if pattern.port else {"*"} if effect == "deny" else usual


def _command(wide: str, narrow: str, *, restricts: bool) -> bool:
    ours, theirs = (CommandPattern(text, restricts=True) for text in (wide, narrow))
    if theirs.text == "* *":  # This alone matches a command whose name is computed.
        return ours.text == theirs.text
    # A leading `*` passes over a shell whose script is judged in its place.
    first = posixpath.basename(theirs.program.partition(" ")[0])
    may_be_shell = "*" in first or first in (*SHELLS, "eval")
    if ours.program == "*" and theirs.program != "*" and may_be_shell:
        return False
    # Where the narrow one sees through options, the wide one must too.
    sees_as_much = (
        not (restricts and theirs.arguments)
        or ours.text == "* *"
        or bool(ours.arguments and theirs.arguments and ours.arguments.include(theirs.arguments))
    )
    return sees_as_much and name_matches(ours.text, theirs.text)
