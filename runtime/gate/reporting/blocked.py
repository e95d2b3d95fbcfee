"""Explaining, after a call, what it was kept from.

That a hidden file was opened is known for sure. All else is simply absent from the sandbox, so
it is read from the command's complaints. This only informs: it never changes a verdict.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fumehood.lazy_regex import lazy_regex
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
from fumehood.sandbox import (
    COPIED_FOLDERS,
    HOME,
    SYSTEM_FOLDERS,
    Report,
    Spec,
    listening_ports,
    top_of,
    within,
)

from ..call import Call

_MOST = 50
_MOST_PATTERNS = 5
_SCANNED_BYTES = 32_000
_NEVER = (
    'sandbox  "No socket of the host can be reached, and of /sys only the processors are shown."'
)
_HIDDEN = (
    'sandbox  "It is hidden: a hidden link leads to it, it cannot be listed, '
    "or it is fumehood's own.\""
)
_NOT_PUBLIC = (
    'sandbox  "Of the system, a call sees only what programs need and every user may read."'
)
_MISSING = lazy_regex(
    r"No such file|ENOENT|[Nn]ot found|[Cc]an(not|'t) (open|access|cd)|not exist"
    r"|Permission denied|EACCES"
)
_MADE_UP = lazy_regex(r"/(dev|proc|(var/)?tmp$|etc/(passwd|group|hosts)$)")
_READ_ONLY = lazy_regex(r"Read-only file system|EROFS")
_REFUSED = lazy_regex(
    rb"(?i)Connection refused|ECONNREFUSED|(Couldn't|Failed to|Could not) connect"
)
_LOCAL_PORT = lazy_regex(r"(?:localhost|127\.0\.0\.1)(?::|['\"]?,? (?:port )?)([0-9]{1,5})")
_NAME_PORT = lazy_regex(r"\b127\.(?:12[89]|1[3-8][0-9]|19[01])(?:\.[0-9]+){2}:([0-9]{1,5})")
_NO_ROUTE = lazy_regex(r"dial tcp (\S+): connect: network is unreachable")
_STATIC = 'sandbox  "A statically linked program gets no question, and connects by name only."'
_QUOTED = lazy_regex(r"['\"`\u2018]([^'\"`\u2019\n]+)['\"`\u2019]")
_WORD = lazy_regex(r"[^\s'\"`:,;()<>=\u2018\u2019]+")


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
    reads, writes = dict.fromkeys(report.opened_hidden), dict[str, None]()
    lines = [line for line in text.splitlines() if _MISSING.search(line)]
    if report.exit.status:
        lines.append(command[:_SCANNED_BYTES])
    if lines:
        reads |= dict.fromkeys(_missing(report, call, lines, home))
    for line in (line for line in text.splitlines() if _READ_ONLY.search(line)):
        for path in _paths(line, root, home):
            if path in report.hidden or (not within(path, root) and "/" in line):
                writes[path] = None
    for line in (line for line in text.splitlines() if "Permission denied" in line):
        # To write a hidden file fails before it is opened, so no event tells of that.
        hidden = (path for path in _paths(line, root, home) if path in report.hidden)
        writes |= dict.fromkeys(path for path in hidden if path not in reads)

    denials = list(_reads(list(reads)[:_MOST], report, call, read_access, home)) if reads else []
    for path in [path for path in writes if not re.match("/(usr/)?s?bin/", path)][:_MOST]:
        why = "It is hidden." if path in report.hidden else "Only the workspace can be changed."
        denials.append(Denial(subject, "write", _short(path, root, home), f'sandbox  "{why}"'))
    return denials


def _missing(report: Report, call: Call, lines: list[str], home: str) -> Iterator[str]:
    """What the host has and the sandbox had not, of all that these complaints may be about."""
    from . import missing

    root = call.workspace
    own = [root, *(p for m in report.visible for p in (m.path, m.name))]

    def is_absent(path: str) -> bool:
        if any(path.startswith(hidden + "/") for hidden in report.hidden):
            return True
        if any(within(path, top) or within(top, path) for top in own):
            return False
        if any(within(path, top) or within(top, path) for top in SYSTEM_FOLDERS):
            return missing.is_closed_to_others(path)
        return not report.system_shows(path) and not _MADE_UP.match(path)

    programs = [name for line in lines for name in missing.programs_in(line)]
    programs += call.command.split()[:1] if report.exit.status in (126, 127) else []
    paths = [path for name in programs[:_MOST] for path in missing.needed_by(name, root)]
    paths += [path for line in lines[:_MOST] for path in missing.libraries_in(line, root)]
    paths += [path for line in lines for path in _paths(line, root, home)]
    for path in filter(os.path.lexists, dict.fromkeys(paths)):
        real = os.path.realpath(path)
        # A link of the system may lead out of it, and the home folder may have a second name.
        if is_absent(real) and os.path.exists(real):
            yield path if is_absent(path) else real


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
    is_unsigned = re.search(rb"failed to sign|unable to sign|failed to write commit object", output)
    if is_unsigned and b"may not use the secret signing-key" not in output:
        yield (
            "git signs only with the key of your global git settings, by SSH or GPG, and not in a "
            "fleet's job. Sign outside, or use --no-gpg-sign."
        )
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
    named = _NAME_PORT.findall(text) if _REFUSED.search(output) else []
    for place in list(dict.fromkeys([*(f"HOST:{n}" for n in named), *_NO_ROUTE.findall(text)]))[:5]:
        fix = f"give it a rule that names its host with :{place.rpartition(':')[2]}"
        yield Denial(call.chain.names[-1], "net", place, _STATIC, fix)
    for port in sorted(ports & listening_ports(Path("/proc/net"))) if ports else ():
        decision = reach.decide("127.0.0.1", port)
        if decision.verdict is Verdict.DENY:
            fix = _fix(
                decision, decision.subject, f"127.0.0.1:{port}", "to reach the host's server"
            )
            yield Denial.of(decision, fix)


def denied_request(decision: Decision) -> Denial:
    return Denial.of(decision, _fix(decision, decision.subject, decision.target))


def _fix(
    decision: Decision, subject: str, target: str | list[str], purpose: str = "if it should"
) -> str:
    """It offers a rule only where the user's own rule would take effect."""
    if decision.by_team:
        return ASK_ADMINISTRATOR
    if decision.basis not in (Basis.DEFAULT, Basis.BUILT_IN):
        return "change that rule"
    patterns = json.dumps([target] if isinstance(target, str) else target, ensure_ascii=False)
    rule = f"{{who: {subject}, allow: {{{decision.action}: {patterns}}}}}"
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


def _reads(
    paths: list[str], report: Report, call: Call, read_access: ReadAccess, home: str
) -> Iterator[Denial]:
    """All that is only out of sight gets one rule. What is hidden on purpose gets its own."""
    from .missing import patterns_for

    subject, root = call.chain.names[-1], call.workspace
    decisions = {path: read_access.decide(path, toolchain=path in report.hidden) for path in paths}
    never = {p for p in paths if within(p, "/sys") or Path(p).is_socket()}
    unseen = [p for p, d in decisions.items() if d.basis is Basis.DEFAULT and p not in never]
    patterns = patterns_for([p for p in unseen if decisions[p].verdict is Verdict.DENY], home)
    covering = list(dict.fromkeys(_short(pattern, root, home) for pattern in patterns.values()))
    for path, decision in decisions.items():
        target = _short(path, root, home)
        if path in never:
            yield Denial(subject, "read", target, _NEVER)
        elif decision.verdict is not Verdict.DENY:
            yield Denial(subject, "read", target, _HIDDEN)
        else:
            is_system = any(path.startswith(f"{f}/") for f in (*SYSTEM_FOLDERS, *COPIED_FOLDERS))
            rule = _NOT_PUBLIC if is_system and path in patterns else decision.rule
            fix = _fix(decision, subject, covering[:_MOST_PATTERNS] if path in patterns else target)
            yield Denial(decision.subject, "read", target, rule, fix)
