"""Drafting a policy that allows what a skill seems to need, for the user to accept or not.

Guarantees: it allows only single public hosts and single secrets, each by a name that has been
checked; and none from a line with a serious finding. Paths are only ever comments.
"""

import json
import re
from collections.abc import Sequence

from fumehood.approvals import shortened

from ..skill import subject_name
from .finding import Finding

_ALLOWED = {
    # An address, a port or a name of the local network is never drafted.
    "host": re.compile(
        r"(?:[a-z0-9][a-z0-9-]{0,62}\.)+(?!(?:localhost|local|internal|lan|home|corp|arpa)$)"
        r"[a-z]{2,63}"
    ),
    "secret": re.compile(r"(?a)[A-Za-z_]\w*"),
}
_ACTIONS = {"host": "net", "secret": "secret"}


def draft_policy(names: Sequence[str], findings: Sequence[Finding]) -> str:
    """`names` are the skill and the skills that it requires, which are all in its calls' chain."""
    tainted = {(f.file, f.line) for f in findings if f.severity == "serious"}
    needs = [f for f in findings if f.severity == "need" and (f.file, f.line) not in tainted]
    allowed = []
    for kind, action in _ACTIONS.items():
        first = {f.value: f for f in reversed(needs) if f.kind == kind}
        rows = [_row(f) for value, f in sorted(first.items()) if _ALLOWED[kind].fullmatch(value)]
        allowed += [f"      {action}:", *(f"        {row}" for row in rows)] if rows else []
    if not allowed:
        return ""
    paths = {f.value: f for f in reversed(needs) if f.kind == "path"}
    return "\n".join(
        [
            "# Drafted from the skill's own text. Its changes to files are still asked about.",
            "version: 1",
            "rules:",
            f"  - who: {json.dumps(list(map(subject_name, names)), ensure_ascii=False)}",
            "    allow:",
            *allowed,
            *(["      # read:"] if paths else []),
            *(f"      #   {_row(finding)}" for _, finding in sorted(paths.items())),
            "",
        ]
    )


def _row(finding: Finding) -> str:
    pattern = f"public:{finding.value}" if finding.kind == "host" else finding.value
    return f"- {json.dumps(pattern)}  # {shortened(finding.file, 80)}:{finding.line}"
