"""Taking logins out of the settings of any program, so that the other settings still hold.

A login is recognised by its form, or by the name of its setting. Quotes, tags and line ends stay,
so that the file can still be parsed.
"""

import codecs
import re
from collections.abc import Callable

from ..egress.addresses import PROXY_PORT
from ..egress.dns import PROXY_HOST
from ..git.credentials import scrubbed_text, without_logins as without_url_logins

# Only a line with one of these is looked at, since /etc has megabytes of text.
_NAME_HINTS = b"pass pw secret token key auth credential psk _pat proxy user -u".split()
_TOKEN_HINTS = b"ghp_ gho_ ghr_ ghs_ ghu_ github_pat_ glpat- xox sk- hf_ akia bearer".split()
_WORD = rb"passw(?:or)?d|passphrase|secret|token|credentials?"
_SECRET_NAME = re.compile(
    rb"(?i:(?:%b|authorization|extraheader|requirepass|(?:bind|root)pw"
    rb"|(?:api|access|secret|private|license|account|auth|shared)[_.-]?key"
    rb"|(?<![a-z])(?:pass|pwd?|psk|auth|pat)|auth_?(?:pass|ident))\Z)"
    rb"|[a-z]Pass\Z|PASS\Z|(?:PASSWORD|SECRET|TOKEN)_" % _WORD
)
_SUSPECT_NAME = re.compile(rb"(?i)pass|pw|secret|token|key|auth|credential|psk|pat|extraheader")
_KEY_NAME = re.compile(rb"(?i)%b|(?<![a-z])key\Z" % _WORD)
_PUBLIC_NAME = re.compile(rb"(?i)public|challenge")
_RANDOM = re.compile(rb"(?=\S*\d)(?=\S*[A-Za-z])\S{12,}")
_NO_SECRET = re.compile(
    rb"(?i)true|false|yes|no|on|off|none|null|nil|auto|basic|-?\d{0,3}|[{\[(]|\w+://\S*"
    rb"|(?:/(?:etc|usr|var|run|opt|home)|~|\$[a-z]+)/.*|\d+/(?:tcp|udp)|(?:&quot;)?%[a-z]\W.*"
    rb"|\$(?:[{(].*|(?-i:[A-Z_]+|[a-z_]+)|\d)|[\w.]+\(.*\);?"
)
_NAME = rb"(?<![\w.-])(?P<name>[\w.-]{1,80}+)"
_ASSIGNED = re.compile(rb"""%b["']?\]?[ \t]*(?:=>|:?=|:)[ \t]*""" % _NAME)
_VALUE = re.compile(rb""""((?:\\.|[^"\\])*)"(?!")|'([^']*)'(?!')|([^=:\s][^\r\n]*)""")
_IN_STRING = re.compile(rb'(?![=:])((?:\\.|[^"\\\r])+)')
_DIRECTIVE = re.compile(
    rb"[\s#;]*(?:set[ \t]+(?:-\w+[ \t]+)?|setenv[ \t]+|\w+::)*%b[ \t]+"
    rb"(?=(?:\".*\"|'.*'|\S+);?\s*\Z)" % _NAME
)
_NETRC = re.compile(rb"(\b(?:machine|login)[ \t]+\S+[ \t]+password[ \t]+)\S+")
_OPTION = re.compile(
    rb"""(?i)(--[\w-]{0,40}(?:%b|api-key)[ \t]+["']?|(?:\s-u|\buser)[ \t=]+["']?[^\s:"']+:(?!//))"""
    rb"""[^\s"'$-][^\s"']*""" % _WORD
)
_URL_LOGIN = re.compile(rb"""://(?!git@)(?:[^\s/:"'<>]*:(?!\d+/)[^\s"<>]{0,500}|[^\s/"'<>]+)@""")
_URL = re.compile(rb"""://[^\s"'<>]+""")
_URL_TOKEN = re.compile(
    rb"(?<=/t/)[\w-]{8,}"
    rb"|(?<=/)(?=\w*\d)(?:(?=\w*[a-z])(?=\w*[A-Z])[^\W_]{16,}|[0-9a-f]{32,})(?![\w.-])"
)
_PROXY = re.compile(
    rb"""(?i)((?<!no_)(?<!no)proxy["']?[ \t]*[=: \t][ \t]*["']?)"""
    rb"""(?:(?:https?|socks\w*)://[^\s"';]+|[^\s"';]+@[^\s"';]+|[\w.-]+:\d+)"""
)
_ELEMENT = re.compile(
    rb"<(?=(?i:[\w.:-]*(?:pass|pw|secret|token|key|auth|credential)))"
    rb"([\w.:-]+)(?:\s[^<>]*)?(?<!/)>(\s*<!\[CDATA\[.{0,999}?\]\]>\s*|[^<]+)(?=</\1)"
)
# <add key="Password" value="…"/>, and <name>Private-Token</name><value>…</value>
_PAIR = re.compile(
    rb"""(?:key|name)(?:=["']|>)([\w.-]+)(?:["']\s+value=["']|</\w+>\s*<value>)([^"<]*?)(?=["<]|'\s*/?>)"""
)
_YAML_BLOCK = re.compile(rb"(?m)^([ \t]*+)([\w.-]+):[ \t]*[|>][+-]?\r?\n((?:\1[ \t]+.*\n?)+)")
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])*[\w#]")


def has_private_key(data: bytes) -> bool:
    return bool(_PRIVATE_KEY.search(data)) or b"AGE-SECRET-KEY-1" in data


def without_logins(data: bytes) -> bytes | None:
    """None for a file that cannot be shown in part: a private key, or a binary one with a login."""
    if has_private_key(data):
        return None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace").encode()
        return data if without_logins(text) == text else None
    if b"\0" in data:
        return None if re.search(rb"://[\w.%-]+:[!-.0-~]+@\w", data) else data
    if b"</" in data or b"/>" in data:
        data = _PAIR.sub(_without_last_group, _ELEMENT.sub(_without_last_group, data))
    if b": |" in data or b": >" in data:
        data = _YAML_BLOCK.sub(_without_last_group, data)
    if len(data.split(maxsplit=1)) == 1 and len(data) < 500:  # It may be a token alone.
        data = scrubbed_text(data)
    data = _changing_lines(data, [b"://", b"proxy"], _without_url_logins)
    data = _changing_lines(data, _NAME_HINTS, _without_named_logins)
    # With the space, no line of a certificate passes for a token alone.
    return _changing_lines(data, _TOKEN_HINTS, lambda line: scrubbed_text(b" " + line)[1:])


def _changing_lines(text: bytes, hints: list[bytes], change: Callable[[bytes], bytes]) -> bytes:
    lowered, starts = text.lower(), set()
    for hint in hints:
        end = 0
        while end >= 0 and (found := lowered.find(hint, end)) >= 0:
            starts.add(lowered.rfind(b"\n", 0, found) + 1)
            end = lowered.find(b"\n", found)
    parts, end = [], 0
    for start in sorted(starts):
        parts.append(text[end:start])
        end = text.find(b"\n", start) % (len(text) + 1)
        parts.append(change(text[start:end]))
    return b"".join([*parts, text[end:]])


def _is_login(name: bytes, value: bytes) -> bool:
    value = value.strip()
    if _SECRET_NAME.search(name) or (_KEY_NAME.search(name) and _RANDOM.fullmatch(value)):
        is_plain = _NO_SECRET.fullmatch(value.removesuffix(b",").removesuffix(b";"))
        return not is_plain and not _PUBLIC_NAME.search(name)
    return False


def _without_last_group(found: re.Match[bytes]) -> bytes:
    *_, name, value = found.groups()
    return found[0].removesuffix(value) if _is_login(name, value) else found[0]


def _without_url_logins(line: bytes) -> bytes:
    # The machine's own proxy is out of a sandbox's reach. fumehood's passes requests on to it.
    line = _PROXY.sub(rb"\1http://%b:%d" % (PROXY_HOST.encode(), PROXY_PORT), line)
    line = _URL_LOGIN.sub(b"://", line)
    return _URL.sub(lambda url: _URL_TOKEN.sub(b"", without_url_logins(url[0])), line)


def _without_named_logins(line: bytes) -> bytes:
    if line.translate(None, b"+/\r").isalnum():  # As in a certificate.
        return line
    line = _OPTION.sub(rb"\1", _NETRC.sub(rb'\1""', line))
    directive = _DIRECTIVE.match(line)
    for setting in reversed([*filter(None, [directive]), *_ASSIGNED.finditer(line)]):
        is_query = line.endswith((b"?", b"&"), 0, setting.start()) and b"://" in line
        if is_query or not _SUSPECT_NAME.search(setting["name"]):
            continue
        is_in_string = line.count(b'"', 0, setting.end()) % 2
        if value := (_IN_STRING if is_in_string else _VALUE).match(line, setting.end()):
            start, end = value.span(value.lastindex or 0)
            if _is_login(setting["name"], line[start:end]):
                rest = b'""' if setting is directive and start == setting.end() else b""
                line = line[:start] + rest + line[end:]
    return line
