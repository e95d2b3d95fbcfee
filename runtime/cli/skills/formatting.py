"""Scans and plans, as lines for a person. Every piece of a skill's own text is made safe here."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from fumehood.approvals import shortened
from fumehood.runtime.result import count

if TYPE_CHECKING:
    from fumehood.runtime.registry.packages.workshop import Packages
    from fumehood.runtime.registry.plan import Step
    from fumehood.runtime.skills.scan import Finding, Scan

_KINDS = ("host", "secret", "program", "path", "package", "unread")
_MOST = 40


def row(label: str, text: str) -> str:
    return f"  {label:<9} {shortened(text, 1000)}"


def _rows(findings: Iterable["Finding"], sign: str = "", most: int | None = _MOST) -> Iterator[str]:
    ordered = sorted(
        findings, key=lambda f: -1 if f.severity == "serious" else _KINDS.index(f.kind)
    )
    for number, f in enumerate(ordered):
        if most is not None and number >= most and f.severity != "serious":
            yield row("", f"and {len(ordered) - number:,} more; see `fumehood skill scan --all`")
            return
        label, text = ("SERIOUS", f"{f.kind}: ") if f.severity == "serious" else (f.kind, "")
        text += f"{shortened(f.value, 160)}  ({shortened(f.file, 100)}:{f.line}"
        yield row(sign + label, text + ", a mention" * (f.severity == "mention") + ")")


def scan_lines(scan: "Scan", *, everything: bool) -> Iterator[str]:
    yield f"{shortened(scan.name, 100)}: {count(len(scan.serious), 'serious finding')}"
    if scan.error:
        yield row("error", scan.error)
    needs = [*scan.serious, *(f for f in scan.needs if f.severity == "need")]
    yield from _rows(scan.findings, most=None) if everything else _rows(needs)


def package_lines(packages: "Packages") -> Iterator[str]:
    for label, names in (("declares", packages.declared), ("added", packages.added)):
        yield from package_rows(label, names)


def package_rows(label: str, packages: Sequence[str]) -> Iterator[str]:
    """All of them, since all would be installed."""
    for number, line in enumerate(textwrap.wrap(joined(packages), 86, break_on_hyphens=False)):
        yield row("" if number else label, line)


def joined(packages: Sequence[str]) -> str:
    return ", ".join(package.split(" --hash")[0] for package in packages)


def step_lines(step: "Step") -> Iterator[str]:
    version, previous = step.version, step.previous
    yield f"{step.action} {shortened(step.name, 100)}"
    yield row("from", str(version.origin))
    yield from (
        [row("was", str(previous.origin))] if previous and previous.origin != version.origin else []
    )
    yield row("digest", version.digest)
    if step.action == "install" or (previous and previous.description != version.description):
        yield row("says", shortened(" ".join(version.description.split()), 200))
    if step.action == "install":
        yield from _rows(step.scan.needs)
    else:
        yield from _rows(step.new_needs, "+")
        yield from _rows(step.dropped_needs, "-")
        yield from [row("needs", "seem the same")] * (not step.new_needs + step.dropped_needs)
    yield from package_lines(step.packages)
    yield from (row("note", note) for note in step.notes)
