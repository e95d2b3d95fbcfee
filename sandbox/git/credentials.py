"""Taking credentials out of the text of git's files, and putting them back after an edit.

Guarantees: a line gets its credential back only if the call left that line as it was shown, and
only in a place where the next call would not see it either.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

SECRET_VALUE = (
    r"(?i:authorization|bearer\s|extraheader|credential\."
    r"|(token|passw(or)?d|passphrase|secret|api[_-]?key)\w{0,40}(\s*[=:]|\"\s*:)"
    r"|--[\w-]{0,40}(token|passw|secret|key)[\w-]{0,40}\s+\S|\s(-u|--user)[\s=]*[^\s:]+:\S"
    r"|sshpass\s)"
    r"|\b(gh[oprsu]_|github_pat_|glpat-|xox[abps]-|sk-|hf_|AKIA)[\w-]{8}"
    r"|(?<![\w/])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{24}"  # Random, and no part of a path.
)
"""What a setting's value looks like if it may hold a credential, besides a URL's login."""

# Patterns are compiled on first use, since most repositories need few of them.
# A name with a password, or a token in the place of the name. A plain name may stay.
_LOGIN = rb"://(?:[^/\s:]*+:[^/\s]*|[^/\s]{20,}|(?=[^/\s@]*[\d_])[^/\s]{12,})@"
_QUERY = rb"([?&](?i:[\w-]{0,40}(?:token|key|secret|passw(?:or)?d|sig(?:nature)?))=)[^\s&\"']+"
_TOKEN = (
    rb"\b(?:gh[oprsu]_|github_pat_|glpat-|xox[abps]-|sk-|hf_|AKIA)[\w-]{16,}"
    rb"|(?i:(?<=bearer )|(?<=authorization: basic )|(?<=authorization: token ))[\w.+/=~-]+"
)
# A word, and no code: it follows a bare `=` or a quote, or else it has a digit.
_ASSIGNED = (
    rb"(?i)((?:token|passw(?:or)?d|passphrase|secret|api[_-]?key)[\"']?"
    rb"(?:[ \t]*[=:][ \t]*[\"']|=|[ \t]*[=:][ \t]*(?=\S{0,99}\d)))"
    rb"[\w+/][\w+/=.@!#%~-]{5,}+(?=[\s\"';,\\]|\Z)"
)
_TOKEN_ALONE = rb"\A(?![0-9a-f]{40}(?:[0-9a-f]{24})?\s*\Z)(?=\D*\d)[\w+=-]{20,}(?=\s*\Z)"
_PRIVATE_KEY = rb"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----).*"
_SECRET_KEY = (
    rb"(?i)token|passw|pass(phrase)?\Z|secret|api-?key|access-?key|extraheader|cookie\Z|auth\Z"
)
_HEADER = rb'(?:\xef\xbb\xbf)?(?:[ \t]*\[(?:[^\]"\n]|"(?:[^"\\\n]|\\.)*+")*+\])+'
# As git reads it: a backslash continues a line, but not a comment.
_LINE = rb'(?s)(?=.)(?:[^\n\\"#;]|\\\r?.|"(?:[^\n\\"]|\\\r?.)*+"?|\\)*+[^\n]*+\n?'
_SETTING = rb"(?s)([\s#;]*+([\w.-]++)[ \t]*=)(.*?)(\r?\n?)\Z"
_NO_SECRET = rb"(?i)\s*+(true|false|yes|no|on|off|basic|auto|none|\d{0,3})\s*"


class Line(NamedTuple):
    """One line of a file. In a config, a continued line is one."""

    real: bytes
    shown: bytes
    section: bytes = b""
    """The header that a line of a config stands under."""


def without_logins(text: bytes) -> bytes:
    """Enough for what git writes itself, such as a reflog: only a URL brings a credential there."""
    if b"://" in text:
        text = re.sub(_LOGIN, b"://", text) if b"@" in text else text
        text = re.sub(_QUERY, rb"\1", text) if b"?" in text else text
    return text


def scrubbed_text(text: bytes) -> bytes:
    """For a file of any other program. The lines keep their numbers."""
    text = re.sub(_TOKEN_ALONE, b"", without_logins(text))
    text = re.sub(_PRIVATE_KEY, lambda found: found[1] + b"\n" * found[0].count(b"\n"), text)
    return re.sub(_ASSIGNED, rb"\1", re.sub(_TOKEN, b"", text))


def paired(real: bytes, shown: bytes) -> list[Line]:
    """The lines of a text and of its scrubbed form."""
    return [Line(*pair) for pair in zip(real.split(b"\n"), shown.split(b"\n"), strict=False)]


def config_lines(text: bytes) -> list[Line]:
    """A value is emptied and its key stays, so that `git config` can set or unset it as usual."""
    lines, section = [], b""
    for real in re.findall(_LINE, text):
        header = found[0] if (found := re.match(_HEADER, real)) else b""
        if header:
            section = without_logins(header[header.index(b"[") :])
        rest = without_logins(real[len(header) :])
        setting = re.match(_SETTING, rest)
        if setting and _is_secret(section.lower(), setting[2].lower(), setting[3]):
            rest = setting[1] + setting[4]
        elif b"#" in rest or b";" in rest:
            rest = scrubbed_text(rest)
        lines.append(Line(real, without_logins(header) + rest, section))
    return lines


def _is_secret(section: bytes, key: bytes, value: bytes) -> bool:
    if re.fullmatch(_NO_SECRET, value):
        return False
    if re.search(_SECRET_KEY, key):
        return True
    if key in (b"url", b"pushurl", b"fetch", b"push", b"worktree", b"path"):
        return False
    if section.startswith((b"[branch", b"[user")) and key != b"description":
        return False
    value = re.sub(rb'\\\r?\n|"', b"", value).strip()
    if key == b"helper" and not re.fullmatch(rb"[\w/.-]+( +--(timeout|file)[ =]\S+)*", value):
        return True
    if key.endswith(b"proxy") and b"@" in value:
        return True
    is_random = key == b"username" and len(value) >= 20 and b"@" not in value
    return is_random or re.search(SECRET_VALUE.encode(), value) is not None


def named_files(lines: Iterable[Line]) -> Iterator[tuple[str, bytes]]:
    """The files that a config names: each `config`, credential `store`, `secret`, or `word`."""
    for line in lines:
        found = re.match(_HEADER, line.real)
        if not (setting := re.match(_SETTING, line.real[found.end() if found else 0 :])):
            continue
        key, value = setting[2].lower(), re.sub(rb'"|\s[#;].*', b"", setting[3]).strip()
        if key == b"path" and line.section.lower().startswith(b"[include"):
            yield "config", value
        elif key in (b"cookiefile", b"sslkey", b"proxysslkey"):
            yield "secret", value
        elif key in (b"helper", b"askpass"):
            yield from (("store", path) for path in re.findall(rb"--file[ =]+'?([^\s']+)", value))
            yield from (("word", word) for word in re.findall(rb"[\w./-]*\.git/[\w./-]+", value))


def restored(edited: Iterable[Line], original: Iterable[Line]) -> list[bytes]:
    """The lines of what a call wrote, each with what was hidden in it."""
    renamed: dict[tuple[bytes, bytes], deque[bytes]] = defaultdict(deque)
    by_section: dict[tuple[bytes, bytes], deque[bytes]] = defaultdict(deque)
    edited, original = list(edited), list(original)
    sections = {line.section for line in edited}
    for line in original:
        if line.section in sections or not line.section.startswith(b"[remote "):
            by_section[line.section, line.shown.strip()].append(line.real)
        else:  # `git remote rename` changes only the header.
            renamed[b"[remote ", line.shown.strip()].append(line.real)
    lines = []
    for line in edited:
        text = line.real.strip()
        reals = by_section.get((line.section, text)) or renamed.get((line.section[:8], text))
        real = reals.popleft() if reals else line.real
        is_hidden = real.strip() != text
        lines.append(
            real.rstrip() + line.real[len(line.real.rstrip()) :] if is_hidden else line.real
        )
    return lines
