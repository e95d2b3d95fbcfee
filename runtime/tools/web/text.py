"""A response's body as text that a model can read."""

import re
import subprocess
import sys
from email.message import Message
from pathlib import Path

CONVERSION_SECONDS = 20
_HTML = ("text/html", "application/xhtml+xml")
_TEXT = re.compile(r"text/.*|.*[/+-](json|xml|yaml|toml|javascript)")


class UnreadableError(Exception):
    """The body cannot be given as text."""


def readable(body: bytes, content_type: str, url: str) -> str:
    stated = Message()
    stated["Content-Type"] = content_type
    kind, charset = stated.get_content_type(), stated.get_content_charset("")
    charset = charset if re.fullmatch(r"[\w:.-]{1,40}", charset) else ""
    if kind in _HTML or (not content_type and re.match(rb"(?i)\s*<(!doctype )?html", body)):
        return _markdown(body, url, charset)
    is_text = bool(content_type and _TEXT.fullmatch(kind))
    if charset.replace("-", "").startswith(("utf", "iso", "windows", "euc", "gb", "shift", "koi")):
        try:
            return body.decode(charset, errors="replace")
        except LookupError:
            pass
    try:
        if is_text or not (b"\0" in body or body.startswith(b"%PDF")):
            return body.decode("utf-8-sig", errors="replace" if is_text else "strict")
    except UnicodeError:
        pass
    raise UnreadableError("it is not text; download it with the shell")


def _markdown(html: bytes, url: str, charset: str) -> str:
    # -P keeps the script's folder off the module path, and `cwd` keeps the workspace off it.
    argv = [sys.executable, "-P", str(Path(__file__).with_name("markdown.py")), url, charset]
    try:
        done = subprocess.run(
            argv, input=html, capture_output=True, cwd="/", timeout=CONVERSION_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        limits = f"{CONVERSION_SECONDS} seconds and 1 GiB"
        why = f"its HTML could not be converted within {limits}; download it with the shell"
        raise UnreadableError(why) from None
    return done.stdout.decode()
