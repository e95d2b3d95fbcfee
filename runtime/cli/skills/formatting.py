"""Formatting scans and install plans as lines of text. All text from a skill is escaped here."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from fumehood.approvals import shortened, visible
from fumehood.runtime.result import count

if TYPE_CHECKING:
    from fumehood.runtime.registry.packages.environment import Packages
    from fumehood.runtime.registry.plan import PlanStep
    from fumehood.runtime.skills.scan import Finding, Scan

_KINDS = ("host", "secret", "program", "path", "package", "unread")
_MAX_ROWS = 40


def row(label: str, text: str) -> str:
    return f"  {label:<9} {shortened(text, 1000)}"


def _rows(
    findings: Iterable["Finding"], sign: str = "", limit: int | None = _MAX_ROWS
) -> Iterator[str]:
    ordered = sorted(
        findings, key=lambda f: -1 if f.severity == "serious" else _KINDS.index(f.kind)
    )
    for number, f in enumerate(ordered):
        if limit is not None and number >= limit and f.severity != "serious":
            yield row("", f"and {len(ordered) - number:,} more; see `fumehood skill scan --all`")
            return
        label, text = ("SERIOUS", f"{f.kind}: ") if f.severity == "serious" else (f.kind, "")
        text += f"{shortened(f.value, 160)}  ({shortened(f.file, 100)}:{f.line}"
        yield row(sign + label, text + (", a mention)" if f.severity == "mention" else ")"))


def pin_text(lines: Iterable[str]) -> str:
    return "\n".join(["\n# To pin it, put this in a policy file:", *map(visible, lines)])


def scan_lines(scan: "Scan", *, everything: bool) -> Iterator[str]:
    yield f"{shortened(scan.name, 100)}: {count(len(scan.serious), 'serious finding')}"
    if scan.error:
        yield row("error", scan.error)
    needs = [*scan.serious, *(f for f in scan.needs if f.severity == "need")]
    yield from _rows(scan.findings, limit=None) if everything else _rows(needs)


def package_lines(packages: "Packages") -> Iterator[str]:
    for label, names in (("declares", packages.declared), ("added", packages.added)):
        yield from package_rows(label, names)


def package_rows(label: str, packages: Sequence[str]) -> Iterator[str]:
    """Never truncated, since every package would be installed."""
    for number, line in enumerate(textwrap.wrap(joined(packages), 86, break_on_hyphens=False)):
        yield row("" if number else label, line)


def joined(packages: Sequence[str]) -> str:
    return ", ".join(package.split(" --hash")[0] for package in packages)


def step_lines(step: "PlanStep") -> Iterator[str]:
    version, previous = step.version, step.previous
    yield f"{step.action} {shortened(step.name, 100)}"
    yield row("from", str(version.origin))
    if previous and previous.origin != version.origin:
        yield row("was", str(previous.origin))
    yield row("digest", version.digest)
    if step.action == "install" or (previous and previous.description != version.description):
        yield row("says", shortened(" ".join(version.description.split()), 200))
    if step.action == "install":
        yield from _rows(step.scan.needs)
    else:
        yield from _rows(step.new_needs, "+")
        yield from _rows(step.dropped_needs, "-")
        if not step.new_needs and not step.dropped_needs:
            yield row("needs", "seem the same")
    yield from package_lines(step.packages)
    yield from (row("note", note) for note in step.notes)
