"""Why changes are held although the policy allows them. Stored questions carry these texts."""

from collections.abc import Mapping

from fumehood.runtime.result import listed

Conflicts = Mapping[str, str]
"""For each path, one of the rules below."""

OVERWRITES = (
    'conflict  "It changed outside the call. Allowing replaces that version; undo brings it back."'
)
MERGED = 'conflict  "It changed outside the call. Both edits are merged, as shown."'
OVERLAPS = (
    'conflict  "It changed after the call, and the edits overlap. A yes applies nothing unless you '
    'put your edit aside first."'
)
STALE = (
    'conflict  "This git data or database changed outside the call, and no yes overwrites that. '
    'Run the call again."'
)
BUSY = (
    'conflict  "Another program has it open for writing, and would lose what it writes next. '
    'Close that program, then allow."'
)
SPLIT_LINK = (
    'conflict  "It is a hard link, and the call saw the old content under its other names. '
    'Allowing changes what is shown."'
)
MOVED = 'conflict  "The workspace was moved here during the call. Allowing applies it here."'
UNKEPT = 'checkpoint  "What is there now is too large or odd to keep, so this cannot be undone."'

CAUSES = {
    OVERWRITES: "{} changed outside the call.",
    MERGED: "{} changed outside the call.",
    OVERLAPS: "{} changed outside the call.",
    STALE: "{} changed outside the call, and no yes overwrites that; run it again.",
    BUSY: "another program has {} open for writing; close that program first.",
    SPLIT_LINK: "{} is a hard link, whose other names did not show the call's write.",
    MOVED: "the workspace was moved to {} during the call.",
}


def causes(conflicts: Conflicts) -> str:
    paths: dict[str, list[str]] = {}
    for path, rule in sorted(conflicts.items()):
        paths.setdefault(CAUSES[rule], []).append(path)
    return " ".join(cause.format(listed(some)) for cause, some in paths.items())
