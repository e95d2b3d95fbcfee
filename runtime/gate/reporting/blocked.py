"""Explaining, after a call, what it was kept from.

That a hidden file was opened is known for sure. All else is simply absent from the sandbox, so
it is read from the command's complaints. This only informs: it never changes a verdict.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fumehood.policy import (
    Basis,
    Decision,
    NetAccess,
    ReadAccess,
    Verdict,
    is_bytecode,
    is_tool_cache,
)
from fumehood.runtime.host.output import clipped
from fumehood.runtime.result import ASK_ADMINISTRATOR, Denial, listed
from fumehood.sandbox import HOME, SYSTEM_FOLDERS, Report, Spec, listening_ports, top_of, within

from ..call import Call

_MOST = 50
_SCANNED_BYTES = 32_000
_MISSING = re.compile(r"No such file|ENOENT|[Nn]ot found|[Cc]an(not|'t) (open|access|cd)|not exist")
_READ_ONLY = re.compile(r"Read-only file system|EROFS")
_REFUSED = re.compile(
    rb"(?i)Connection refused|ECONNREFUSED|(Couldn't|Failed to|Could not) connect"
)
_LOCAL_PORT = re.compile(r"(?:localhost|127\.0\.0\.1)(?::|['\"]?,? (?:port )?)([0-9]{1,5})")
_QUOTED = re.compile(r"['\"`\u2018]([^'\"`\u2019\n]+)['\"`\u2019]")
_WORD = re.compile(r"[^\s'\"`:,;()<>=\u2018\u2019]+")


def touched_hidden(report: Report, call: Call, read_access: ReadAccess) -> Iterator[Denial]:
    for path in report.hidden_changes:
        if path.startswith("../"):
            rule = 'sandbox  "Only the workspace can be changed, and git needs this above it."'
            fix = f"run it from {top_of(call.workspace)}, the top of the repository"
            yield Denial(call.chain.names[-1], "write", path, rule, fix)
            continue
        absolute = f"{call.workspace}/{path}"
        decision = read_access.decide(absolute, is_folder=os.path.isdir(absolute))
        rule = decision.rule if decision.verdict is Verdict.DENY else 'sandbox  "It is hidden."'
        fix = (
            "a call can neither change what it may not read, nor move its folder, nor `git add` it"
        )
        yield Denial(call.chain.names[-1], "write", path, rule, fix)


def blocked(
    report: Report, call: Call, output: bytes, read_access: ReadAccess, home: str
) -> list[Denial]:
    subject, command, root = call.chain.names[-1], call.command, call.workspace
    text = clipped(output, _SCANNED_BYTES).decode(errors="replace")
    shown = [root, *SYSTEM_FOLDERS, *(p for m in report.visible for p in (m.path, m.name))]
    reads, writes = dict.fromkeys(report.opened_hidden), dict[str, None]()
    lines = [line for line in text.splitlines() if _MISSING.search(line)]
    if report.exit.status:
        lines.append(command[:_SCANNED_BYTES])
    for line in lines:
        for path in _paths(line, root, home):
            in_hidden = any(path.startswith(hidden + "/") for hidden in report.hidden)
            absent = not any(within(path, top) or within(top, path) for top in shown)
            made_up = re.match(r"/(dev|proc|tmp$|etc/(passwd|group|hosts)$)", path)
            if (in_hidden or absent) and not made_up and os.path.lexists(path):
                reads[path] = None
    for line in filter(_READ_ONLY.search, text.splitlines()):
        for path in _paths(line, root, home):
            if path in report.hidden or (not within(path, root) and "/" in line):
                writes[path] = None

    denials = [_read(path, read_access, subject, root, home) for path in list(reads)[:_MOST]]
    for path in [path for path in writes if not re.match("/(usr/)?s?bin/", path)][:_MOST]:
        why = "It is hidden." if path in report.hidden else "Only the workspace can be changed."
        denials.append(Denial(subject, "write", _short(path, root, home), f'sandbox  "{why}"'))
    return denials


def git_notes(report: Report, spec: Spec, output: bytes) -> Iterator[str]:
    """Where git inside could not do what it does outside."""
    root, top = spec.workspace.root, top_of(spec.workspace.root)
    history = spec.git.history.notes if spec.git.history else []
    if history and re.search(rb"\bgit\b", os.fsencode(" ".join(spec.argv)) + b" " + output):
        yield from history
    elif b"not a git repository" in output and top not in (None, root) and not spec.git.above:
        yield (
            "the repository starts above the workspace, out of sight; run fumehood at its top, "
            f"or allow `read` of {top}/**."
        )
    if re.search(rb"failed to sign|unable to sign|failed to write commit object", output):
        yield "git cannot sign inside, since keys stay outside. Sign outside, or use --no-gpg-sign."
    if above := [
        path for path in report.git.left_out if not is_bytecode(path) and not is_tool_cache(path)
    ]:
        yield f"left out, since they are above the workspace: {listed(above)}."
    if any("/.git/" in f"/{change.path}" for change in report.changes):
        yield from spec.git.notes
        if count := report.git.unseen_above:
            yield f"git did not see the untracked paths above the workspace ({count:,})."
        if edited := report.git.unseen_edits:
            yield f"git did not see your edits to hidden files: {listed(edited)}."


def unreached_ports(call: Call, output: bytes, reach: NetAccess) -> Iterator[Denial]:
    """Inside, `localhost` is the sandbox's own. The host may have a server on that port."""
    output = clipped(output, _SCANNED_BYTES)
    text = f"{call.command[:_SCANNED_BYTES]} {output.decode(errors='replace')}"
    ports = {int(port) for port in _LOCAL_PORT.findall(text)} if _REFUSED.search(output) else set()
    for port in sorted(ports & listening_ports(Path("/proc/net"))) if ports else ():
        decision = reach.decide("127.0.0.1", port)
        if decision.verdict is Verdict.DENY:
            fix = _fix(
                decision, decision.subject, f"127.0.0.1:{port}", "to reach the host's server"
            )
            yield Denial.of(decision, fix)


def denied_request(decision: Decision) -> Denial:
    return Denial.of(decision, _fix(decision, decision.subject, decision.target))


def _fix(decision: Decision, subject: str, target: str, purpose: str = "if it should") -> str:
    """It offers a rule only where the user's own rule would take effect."""
    if decision.by_team:
        return ASK_ADMINISTRATOR
    if decision.basis not in (Basis.DEFAULT, Basis.BUILT_IN):
        return "change that rule"
    pattern = json.dumps(target, ensure_ascii=False)
    rule = f"{{who: {subject}, allow: {{{decision.action}: [{pattern}]}}}}"
    return f"{purpose}, give it a --policy with the rule {rule}"


def _paths(line: str, root: str, home: str) -> Iterator[str]:
    for word in (*_QUOTED.findall(line), *_WORD.findall(line))[:200]:
        if "\0" not in word and len(word) < 1000:
            named = re.sub(rf"^({HOME}|~|\$HOME)(?=/)", lambda _: home, word)
            yield os.path.normpath(os.path.join(root, named))


def _short(path: str, root: str, home: str) -> str:
    if path.startswith(root + "/"):
        return path[len(root) + 1 :]
    return "~" + path[len(home) :] if path.startswith(home + "/") else path


def _read(path: str, read_access: ReadAccess, subject: str, root: str, home: str) -> Denial:
    decision, target = read_access.decide(path), _short(path, root, home)
    if decision.verdict is not Verdict.DENY:
        why = (
            "It is hidden: a hidden link leads to it, it cannot be listed, or it is fumehood's own."
        )
        return Denial(subject, "read", target, f'sandbox  "{why}"')
    return Denial(decision.subject, "read", target, decision.rule, _fix(decision, subject, target))
