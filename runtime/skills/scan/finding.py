"""The result types of a scan."""

from typing import Literal, NamedTuple

from fumehood.frozen import frozen

Severity = Literal["serious", "need", "mention"]
SEVERITIES: tuple[Severity, ...] = ("serious", "need", "mention")


@frozen
class Finding:
    """One thing that a scan found, and where."""

    kind: str
    """`host`, `secret`, `program`, `path` or `package`; `hidden-text`, `piped-installer`,
    `encoded-payload` or `unread`."""
    value: str
    """The skill's own text, so it is untrusted."""
    file: str
    line: int
    severity: Severity
    """A `need` is in a script, or in the code of SKILL.md. A `mention` is anywhere else."""


@frozen
class Scan:
    """The findings for one skill, with a draft policy."""

    name: str
    findings: tuple[Finding, ...]
    draft: str = ""
    """A policy that allows the hosts and secrets that it needs; empty if there are none."""
    error: str | None = None
    """Why the skill cannot be loaded, if it cannot."""

    @property
    def serious(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "serious")

    @property
    def needs(self) -> tuple[Finding, ...]:
        """The first finding of each thing that is needed, or is serious."""
        first: dict[tuple[str, str], Finding] = {}
        for finding in self.findings:
            if finding.severity != "mention":
                first.setdefault((finding.kind, finding.value), finding)
        return tuple(first.values())


class Occurrence(NamedTuple):
    """A finding at an offset in a text, before it is given a file, a line and a severity."""

    kind: str
    value: str
    offset: int
    serious: bool = False
    is_mention: bool = False
