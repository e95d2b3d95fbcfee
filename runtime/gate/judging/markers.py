"""Keeping a redaction marker from overwriting the value that it stands for.

A model that reads a file sees markers where secrets are. If it writes the file back, the real
values would be lost. That may be in another conversation, or after the secret has been replaced.
"""

from collections.abc import Collection, Iterator

from fumehood.credentials import MARKER, Redactor, marker_of
from fumehood.rollback import Kind, open_file
from fumehood.runtime.result import Denial
from fumehood.sandbox import Report

_RULE = 'sandbox  "It would put a redaction marker in the place of the real value of {}."'
_MAX_BYTES = 64 << 20  # Far more than passes through a model.
_MAX_NAMES = 100
_FIX = "change only the lines around it, with the edit tool or sed"


def overwritten_secrets(
    report: Report,
    redactor: Redactor,
    names_of_secrets: Collection[str],
    subject: str,
) -> Iterator[Denial]:
    matcher = redactor.stored()
    unknown = set(names_of_secrets) - {*redactor.values, *(matcher.names if matcher else ())}
    for change in report.changes:
        before, after = change.before, change.after
        if not before or change.in_place:
            continue
        if not all(entry and entry.kind is Kind.FILE and entry.size for entry in (before, after)):
            continue
        if max(entry.size for entry in (before, after) if entry) > _MAX_BYTES:
            continue
        with open_file(report.staged.locate(change.path)) as file:
            new = file.read()
        if not (names := sorted({name.decode() for name in MARKER.findall(new)})):
            continue
        with open_file(report.workspace.locate(change.path)) as file:
            old = file.read()
        old_redacted, new_redacted = redactor.redact(old), redactor.redact(new)
        for name in names[:_MAX_NAMES]:
            marker = marker_of(name)
            added = new.count(marker) - old.count(marker)
            loses_value = new_redacted.count(marker) - old_redacted.count(marker) < added
            if loses_value or (added > 0 and (name in unknown or _replaces_text(marker, old, new))):
                yield Denial(subject, "write", change.path, _RULE.format(name), _FIX)


def _replaces_text(marker: bytes, old: bytes, new: bytes) -> bool:
    """Whether a line is the same as before, except that the marker stands for a part of it."""
    before, after = set(old.splitlines()), set(new.splitlines())
    added = [line.split(marker) for line in after - before if marker in line][:_MAX_NAMES]
    return any(
        line.startswith(parts[0])
        and line.endswith(parts[-1])
        and (middle := line[len(parts[0]) : len(line) - len(parts[-1])])
        and not MARKER.search(middle)
        for line in before - after
        for parts in added
    )
