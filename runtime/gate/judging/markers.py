"""Keeping a redaction marker from overwriting the value that it stands for.

A model that reads a file sees markers where known secrets are. If it writes the file back, the
real values would be lost.
"""

from collections.abc import Collection, Iterator

from fumehood.credentials import MARKER, Redactor
from fumehood.rollback import Kind, open_file
from fumehood.runtime.result import Denial
from fumehood.sandbox import Report

_RULE = 'sandbox  "It would put a redaction marker in the place of the real value of {}."'
_MAX_BYTES = 64 << 20  # Far more than passes through a model.
_FIX = "change only the lines around it, with the edit tool or sed"


def overwritten_secrets(
    report: Report,
    redactor: Redactor,
    names_of_secrets: Collection[str],
    subject: str,
) -> Iterator[Denial]:
    for change in report.changes:
        before, after = change.before, change.after
        if not before or change.in_place:
            continue
        if not all(entry and entry.kind is Kind.FILE and entry.size for entry in (before, after)):
            continue
        if max(entry.size for entry in (before, after) if entry) > _MAX_BYTES:
            continue
        with open_file(report.staged.locate(change.path)) as file:
            names = set(MARKER.findall(file.read()))
        for name in sorted(
            {name.decode() for name in names} & {*names_of_secrets, *redactor.values}
        ):
            marker = f"[fumehood:redacted:{name}]".encode()
            # In another conversation the value is not known, so any new marker is suspect.
            forms = [form for form, its in redactor.forms if its == marker]
            with open_file(report.workspace.locate(change.path)) as file:
                old = file.read()
            if any(form in old for form in forms) if forms else marker not in old:
                yield Denial(subject, "write", change.path, _RULE.format(name), _FIX)
