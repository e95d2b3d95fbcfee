"""The hosts, secrets and paths that a skill mentions, and a draft policy that allows them.

Guarantees: the draft allows only single public hosts and single secrets, each by a name that has
been checked; and none from a line with a serious finding. Paths are only ever comments.
"""

import json
import re
from collections.abc import Iterator, Sequence

from fumehood.approvals import shortened
from fumehood.policy.builtin import unreadable
from fumehood.policy.patterns.paths import PathTarget

from ..skill import subject_name
from .finding import Finding, Occurrence

_NAME = r"(?:[a-z0-9-]{1,63}+\.){1,8}[a-z0-9-]{1,63}+"
_URL = re.compile(
    rf"(?ai)\b(?:https?|wss?)://(?:[^\s/@\"'`]{{1,200}}+@)?({_NAME}|localhost)(?![.]?[${{<\w])"
    r"(?::(\d{1,5})\b)?"
)
_NAMED_HOST = re.compile(
    rf"(?ai)(?:\bhost(?:name)?[\"']?\s{{0,2}}[:=]\s{{0,2}}|HTTPS?Connection\()[\"']({_NAME})[\"']()"
)
# Hosts in examples and XML namespaces, which are never contacted.
_NOT_CALLED = re.compile(
    r"(?:.*\.)?(?:example(?:\.\w+)?|test|invalid|w3\.org|openxmlformats\.org|purl\.org"
    r"|json-schema\.org|ns\.adobe\.com|schemas\.microsoft\.com|oasis-open\.org|openoffice\.org)"
    r"|(?:.*\.)?your[\w-]*\..*|localhost|127\.0\.0\.1|0\.0\.0\.0"
)
_LINK_ATTRIBUTES = ('href="', 'src="', '"$schema": "')  # A browser or an editor follows these.
_WORD = re.compile(r"\b[A-Z][A-Z0-9_]{3,80}+\b")
_SECRET = re.compile(
    r"(?!YOUR|MY_)(?:\w+_)?(?:TOKEN|SECRET|PASSWORD|APIKEY|(?:API|ACCESS|SECRET|PRIVATE|APP)_KEY)"
    r"|\w+_(?:PAT|KEY|KEY_ID|PASS|CREDENTIALS)"
)
_FROM_ENVIRONMENT = re.compile(r"(?i)(?:\$\{?|export |env(?:iron|::var)?(?:\.get)?[.(\[][\"']?)\Z")
_SURELY_SECRET = ("_API_KEY", "_ACCESS_TOKEN", "_AUTH_TOKEN", "_BOT_TOKEN", "_CLIENT_SECRET")
_REST = r"[\w.@+/-]{1,200}+"
_PATH = re.compile(
    rf"(?<![\w/.:~-])(?:(?:~|\$HOME\"?|\$\{{HOME\}}\"?)(/{_REST})"
    rf"|(/(?:etc|var|opt|home|root|Users|mnt|srv|Library|Applications)/{_REST}))"
)
_JOINED = re.compile(
    r"(?:Path\.home\(\)|homedir\(\)|expanduser\([\"']~[\"']\))"
    r"((?:\s{0,2}[/,+]\s{0,2}[\"'][\w./-]{1,80}[\"']){1,6})"
)
_SYSTEM_SECRETS = ("/etc/shadow", "/etc/sudoers", "/var/run/docker.sock")


def named_needs(text: str) -> Iterator[Occurrence]:
    for found in (*_URL.finditer(text), *_NAMED_HOST.finditer(text)):
        host, port = found[1].lower(), int(found[2] or 443)
        if not _NOT_CALLED.fullmatch(host):
            place = host if port in (80, 443) else f"{host}:{port}"
            is_mention = text.endswith(_LINK_ATTRIBUTES, 0, found.start())
            yield Occurrence("host", place, found.start(), is_mention=is_mention)
    for found in _WORD.finditer(text):
        if _SECRET.fullmatch(name := found[0]) and (
            name.endswith(_SURELY_SECRET)
            or _FROM_ENVIRONMENT.search(text, max(found.start() - 16, 0), found.start())
        ):
            yield Occurrence("secret", name, found.start())
    for found in _PATH.finditer(text):
        if not text.endswith(("from '", 'from "'), 0, found.start()):  # A TypeScript alias.
            yield _path(found[2] or f"~{found[1]}", found.start())
    for found in _JOINED.finditer(text):
        parts = re.findall(r"[\"']/?([^\"']*)[\"']", found[1])
        yield _path("/".join(["~", *parts]), found.start())


def _path(path: str, offset: int) -> Occurrence:
    path = path.rstrip("./") or path
    is_secret = path in _SYSTEM_SECRETS or any(
        unreadable(PathTarget(path.replace("~", "/home/user", 1), None, is_folder))
        for is_folder in (False, True)
    )
    return Occurrence("path", path, offset, serious=is_secret)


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
