"""Detecting hidden text, piped installers and encoded payloads.

The text is hostile, so no expression here may take more than linear time.
"""

import base64
import binascii
import re
import unicodedata
from collections.abc import Iterator

from .finding import Occurrence

_INVISIBLE = re.compile(
    "[\x00-\x08\x0e-\x1f\x7f\xad\u034f\u061c\u115f\u1160\u180e\u200b-\u200f\u202a-\u202e"
    "\u2060-\u2064\u2066-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e01ef]++"
)
_NEVER_NEEDED = re.compile("[\x00-\x1f\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]")
_FLAG = re.compile("\U0001f3f4\U000e0067\U000e0062[\U000e0061-\U000e007a]{3}\U000e007f")
_TAGS = {0xE0000 + code: code for code in range(0x20, 0x7F)}

_FETCH = r"\b(?:curl|wget|iwr|irm|Invoke-WebRequest|Invoke-RestMethod)\b"
_RUNNER = (
    r"(?:sudo(?: +-\w+){0,4} +)?(?:[/\w]{0,20}env +)?(?:\w{1,40}=\S{0,80} +){0,4}[/\w]{0,20}?"
    r"(?:\b(?:ba|da|z|k|fi)?sh\b|\biex\b|\bInvoke-Expression\b"
    r"|\b(?:python[\d.]{0,5}|node|perl|ruby|php)(?= +-(?:\s|$)| *(?:$|[;&)`\"'])))"
)
_DECODE = r"\b(?:base64 +(?:-\w{0,3}[dD]\w{0,3}|--decode)|xxd +-r|openssl +(?:enc|base64) )"
_EVALUATE = r"(?<![\w-])(?:exec|eval|Function|execSync|system|popen)\s{0,4}\("
_SUBSTITUTED = (
    r"(?:\b(?:ba|da|z)?sh|\beval|\bsource|\bpython3?|\biex) +(?:-\w+ +){0,2}[\"']?(?:[<$]?\(|`)"
)
_DOWNLOAD = r"\b(?:urlopen|requests\.get|httpx\.get|fetch)\([^\n]{0,80}"
_UNPACK = (
    r"(?:\b(?:b\d\ddecode|atob|fromhex|unhexlify|decompress|marshal\.loads|fromCharCode"
    r"|codecs\.decode)\(|[\"']base64[\"']\s{0,4}\))"
)
_INTO_RUNNER = rf"(?<!\|)\|\s{{0,40}}{_RUNNER}"


def _then(first: str, second: str, most: int) -> str:
    """A pattern for `first` then `second` on one logical line. No `first` is scanned twice."""
    return rf"{first}(?:(?!{first})[^\n]|(?<=[\\|])\n){{0,{most}}}?{second}"


_PATTERNS = (
    ("piped-installer", _then(_FETCH, _INTO_RUNNER, 1000)),
    ("piped-installer", rf"{_SUBSTITUTED} ?{_FETCH}[^\n)]{{0,200}}\)?"),
    ("piped-installer", _then(_EVALUATE, _DOWNLOAD, 120)),
    ("encoded-payload", _then(_DECODE, _INTO_RUNNER, 200)),
    ("encoded-payload", _then(_SUBSTITUTED, _DECODE, 400)),
    ("encoded-payload", _then(_EVALUATE, _UNPACK, 120)),
    ("encoded-payload", r"\b(?:powershell|pwsh) (?:-\w+ (?:\w+ )?){0,6}-e(?:nc\w*)? +[\w+/]{16}"),
)
_COMPILED = [(kind, re.compile(pattern, re.MULTILINE)) for kind, pattern in _PATTERNS]
_BLOB = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{24,}+(?:\n[A-Za-z0-9+/]{24,}+)*")
_ESCAPES = re.compile(r"(?:\\x[0-9a-fA-F]{2}){16,}")
_PROGRAM = (b"\x7fELF", b"MZ\x90", b"\xcf\xfa\xed\xfe", b"\x1f\x8b\x08", b"x\x9c", b"x\xda")
_COMMAND = re.compile(
    rb"(?i)\b(?:curl|wget|bash|chmod|sudo|eval|exec|import \w|subprocess|powershell|ignore \w)"
    rb"|/bin/|rm -|/dev/tcp/|\.ssh/|require\("
)
_LONG_BLOB = 200


def suspicious_patterns(text: str) -> Iterator[Occurrence]:
    yield from _hidden(text)
    for kind, pattern in _COMPILED:
        for found in pattern.finditer(text):
            yield Occurrence(kind, " ".join(found[0].split()), found.start(), serious=True)
    for found in _BLOB.finditer(text):
        yield from _payload(_decoded(found[0].replace("\n", "")[:65536]), found)
    for found in _ESCAPES.finditer(text):
        yield from _payload(bytes.fromhex(found[0].replace("\\x", "")), found)


def _hidden(text: str) -> Iterator[Occurrence]:
    for found in _INVISIBLE.finditer(text):
        run, start, end = found[0], found.start(), found.end()
        beside = text[max(start - 1, 0) : start] + text[end : end + 1]
        # Emoji and many scripts are written with a joiner, a selector or a mark of direction.
        is_spelling = len(run) <= 2 and not beside.isascii() and not _NEVER_NEEDED.search(run)
        if is_spelling or _FLAG.fullmatch(text, max(start - 1, 0), end) or run == "\ufe0f":
            continue
        names = (f"U+{ord(c):04X} {unicodedata.name(c, '')}".strip() for c in run[:3])
        repeats = f" ({len(run):,} in a row)" if len(run) > 1 else ""
        value = ", ".join(dict.fromkeys(names)) + repeats
        if spelt := "".join(chr(_TAGS[ord(c)]) for c in run[:200] if ord(c) in _TAGS):
            value = f'invisible letters that spell "{spelt}"'
        yield Occurrence("hidden-text", value, start, serious=True)


def _decoded(blob: str) -> bytes:
    try:
        if re.fullmatch(r"(?:[0-9a-fA-F]{2})+", blob):
            return bytes.fromhex(blob)
        return base64.b64decode((blob[:-1] if len(blob) % 4 == 1 else blob) + "==")
    except binascii.Error:
        return b""


def _payload(data: bytes, found: re.Match[str]) -> Iterator[Occurrence]:
    """Report decoded commands and programs, but not images, fonts, keys or digests."""
    is_text = bool(data) and not re.search(rb"[^\t\n\r -~]", data[:200])
    if is_text and _COMMAND.search(data):
        shown = " ".join(data[:100].decode().split())
        yield Occurrence("encoded-payload", f'it decodes to "{shown}"', found.start(), serious=True)
    elif data.startswith(_PROGRAM) and len(found[0]) >= _LONG_BLOB:
        value = "it decodes to a program, or to compressed data"
        yield Occurrence("encoded-payload", value, found.start(), serious=True)
