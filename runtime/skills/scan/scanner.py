"""Scanning a skill's files. A file that could be run but cannot be read is reported as `unread`."""

import bisect
import codecs
import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from fumehood.rollback import open_file
from fumehood.runtime.errors import FumehoodError, explained

from ..content import is_auxiliary, list_files
from ..manifest import manifest_in, read_manifest
from .code import DISTRIBUTIONS, needs_of_code
from .finding import SEVERITIES, Finding, Occurrence, Severity
from .needs import named_needs
from .suspicious import suspicious_patterns

MAX_FILE_BYTES = 2 << 20
MAX_BYTES = 16 << 20
MAX_FINDINGS = 500
"""Per kind and severity, so that a flood of one cannot hide another."""
_LANGUAGES = {
    **dict.fromkeys(("sh", "bash", "zsh", "shell", "console"), "shell"),
    **dict.fromkeys(("py", "python", "python3"), "python"),
    **dict.fromkeys(("js", "mjs", "cjs", "ts", "mts", "javascript", "typescript"), "node"),
    **dict.fromkeys(("rb", "pl", "php", "ps1", "go", "rs", "swift", "lua"), "other"),
}
_BY_SHEBANG = re.compile(r"#![^\n]{0,80}?\b(?:(?:ba|da|z)?(sh)|(python|uv)|(node|bun))[\d.]*\b")
_INTERPRETERS = {"python": "python3", "node": "node"}
_FENCE = re.compile(r"^[ \t>]{0,12}(```+|~~~+)[ \t]*+([\w+-]*+)[^`\n]*+$", re.MULTILINE)
_INLINE = re.compile(r"(!?)`([^`\n]{1,1000}+)`")
_COMMENT = re.compile(r"[ \t]{0,40}(?:#(?!!)|//|\* |/\*)")
_MEDIA = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|%PDF|wOF[F2]|OTTO|ttcf|\0\x01\0\0|\0\0\x01\0|OggS|ID3|....ftyp",
    re.DOTALL,
)
_COMPILED = re.compile(
    rb"\x7fELF|MZ\x90|\xcf\xfa\xed\xfe|\xca\xfe\xba\xbe|\0asm|..\r\n\0\0\0", re.DOTALL
)
_ARCHIVE = re.compile(rb"PK\x03\x04|\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!")


def scan_folder(folder: Path, *, brief: bool = False) -> tuple[Finding, ...]:
    """The findings, serious ones first. `brief` looks only for needed programs and packages."""
    listing, manifest = list_files(folder), manifest_in(folder)
    main = manifest.name if manifest else ""
    own = {part.partition(".")[0] for path, *_ in listing for part in path.split("/")}
    found: dict[tuple[str, str, str, str], Finding] = {}
    counts: Counter[tuple[str, str]] = Counter()
    functions: set[str] = set()
    left = MAX_BYTES

    def add(f: Finding) -> None:
        if f.kind == "function":
            functions.add(f.value)
            return
        if f.kind == "import":
            if f.value in own or not (package := DISTRIBUTIONS.get(f.value, f.value.lower())):
                return
            f = replace(f, kind="package", value=f"pip:{package}")
        if (key := (f.kind, f.value, f.file, f.severity)) not in found:
            counts[f.kind, f.severity] += 1
            if counts[f.kind, f.severity] <= MAX_FINDINGS:
                found[key] = f
            elif counts[f.kind, f.severity] == MAX_FINDINGS + 1 and f.severity != "mention":
                value = f"more than {MAX_FINDINGS} findings of the kind {f.kind}"
                found[key] = Finding("unread", value, f.file, f.line, "serious")

    for path, *_ in sorted(listing, key=lambda f: (f[0] != main, is_auxiliary(f[0]))):
        if not path.isprintable():
            add(Finding("hidden-text", "its name has an invisible character", path, 1, "serious"))
        # The loader follows SKILL.md if it is a link. Other links lead to what is scanned anyway.
        name = os.path.realpath(folder / path) if path == main else str(folder / path)
        if os.path.islink(name) or not os.path.isfile(name) or (brief and is_auxiliary(path)):
            continue
        with open_file(name) as file:
            data, is_cut = file.read(max(min(MAX_FILE_BYTES, left), 64)), bool(file.read(1))
        if (text := _text_of(data, path)) is None:
            findings = list(_of_binary(data, path))
        else:
            left -= len(data)
            findings = list(_of_text(text, path, is_main=path == main, brief=brief))
            if is_cut:
                last = text.count("\n") + 1
                findings.insert(
                    0, Finding("unread", "too much text to scan", path, last, "serious")
                )
        for finding in findings:
            add(finding)
    for finding in _declared(manifest) if manifest else ():
        add(finding)
    kept = (f for f in found.values() if f.kind != "program" or f.value not in functions)
    return tuple(sorted(kept, key=lambda finding: SEVERITIES.index(finding.severity)))


def _text_of(data: bytes, path: str) -> str | None:
    """Decode leniently: a script still runs with a few odd bytes in it. None if it is binary."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    is_named_text = _suffix(path) in (*_LANGUAGES, "md", "txt") or data.startswith(b"#!")
    is_known = _MEDIA.match(data) or _COMPILED.match(data) or _ARCHIVE.match(data)
    if not is_wide and not is_named_text and (is_known or data[:8000].count(0) > 8):
        return None
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _suffix(path: str) -> str:
    return PurePosixPath(path).suffix[1:].lower()


def _of_binary(data: bytes, path: str) -> Iterator[Finding]:
    if _COMPILED.match(data):
        yield Finding("unread", "compiled code", path, 1, "serious")
    elif not _MEDIA.match(data):
        what = "an archive" if _ARCHIVE.match(data) else "binary data"
        yield Finding("unread", what, path, 1, "mention" if is_auxiliary(path) else "need")


def _of_text(text: str, path: str, *, is_main: bool, brief: bool) -> Iterator[Finding]:
    breaks = [found.start() for found in re.finditer("\n", text)]
    language = _LANGUAGES.get(_suffix(path), "")
    if shebang := _BY_SHEBANG.match(text):
        language = ("shell", "python", "node")[(shebang.lastindex or 1) - 1]
    if language:
        pieces = [(0, len(text), language)]
    else:
        pieces = list(_code_in(text)) if _suffix(path) == "md" else []
    starts = [start for start, _, _ in pieces]
    counts = is_main or (bool(language) and not is_auxiliary(path))

    def finding(hit: Occurrence) -> Finding:
        line = bisect.bisect_left(breaks, hit.offset)
        piece = bisect.bisect_right(starts, hit.offset) - 1
        in_code = piece >= 0 and hit.offset < pieces[piece][1]
        in_code = in_code and not _COMMENT.match(text, breaks[line - 1] + 1 if line else 0)
        is_need = counts and (in_code or (is_main and hit.kind in ("secret", "path")))
        is_need = is_need and not hit.is_mention
        severity: Severity = "serious" if hit.serious else "need" if is_need else "mention"
        return Finding(hit.kind, hit.value[:200], path, line + 1, severity)

    if not brief:
        yield from map(finding, suspicious_patterns(text))
        yield from map(finding, named_needs(text))
    if counts:
        if language in _INTERPRETERS and not text.startswith("#!"):
            yield Finding("program", _INTERPRETERS[language], path, 1, "need")
        for start, end, its_language in pieces:
            for hit in needs_of_code(text[start:end], its_language):
                yield finding(hit._replace(offset=start + hit.offset))


def _code_in(text: str) -> Iterator[tuple[int, int, str]]:
    """Markdown's blocks and spans of code, in order, each with its language."""
    prose, opening = 0, None
    for fence in _FENCE.finditer(text):
        if opening is None:
            yield from _spans(text, prose, fence.start())
            opening = fence
        elif fence[1].startswith(opening[1]) and not fence[2]:
            yield opening.end() + 1, fence.start(), _LANGUAGES.get(opening[2].lower(), "inline")
            prose, opening = fence.end(), None
    if opening:
        yield opening.end() + 1, len(text), _LANGUAGES.get(opening[2].lower(), "inline")
    else:
        yield from _spans(text, prose, len(text))


def _spans(text: str, start: int, end: int) -> Iterator[tuple[int, int, str]]:
    for span in _INLINE.finditer(text, start, end):
        yield span.start(2), span.end(2), "shell" if span[1] else "inline"


def _declared(manifest: Path) -> Iterator[Finding]:
    """What its metadata says that it requires, as OpenClaw writes it."""
    with contextlib.suppress(FumehoodError), explained():
        metadata = read_manifest(manifest, "").metadata
        lines = manifest.read_text(encoding="utf-8-sig").split("\n")
        section = _part(metadata, "openclaw") or _part(metadata, "clawdbot")
        requires = _part(section, "requires")
        any_of = ["|".join(choices)] if (choices := _names(requires.get("anybins"))) else []
        for kind, names in (
            ("program", [*_names(requires.get("bins")), *any_of]),
            ("secret", _names(requires.get("env")) + _names(section.get("primaryenv"))),
        ):
            for name in names:
                first = name.partition("|")[0]
                line = next((n for n, text in enumerate(lines[:200], 1) if first in text), 1)
                yield Finding(kind, name[:200], manifest.name, line, "need")


def _part(mapping: dict[str, Any], key: str) -> dict[str, Any]:
    return part if isinstance(part := mapping.get(key), dict) else {}


def _names(value: object) -> list[str]:
    words = value[:100] if isinstance(value, list) else [value]
    return [w for w in words if isinstance(w, str) and re.fullmatch(r"(?a)\w[\w.+-]{0,80}", w)]
