"""Secrets that are written out in a server's entry."""

import re
import shlex
from collections.abc import Iterator
from itertools import pairwise

from .entry import Entry

_NAME = re.compile(r"(?i)token|key|secret|passw|authorization|bearer|credential")
_SURE_OPTION = re.compile(r"(?i)-[\w-]*(password|passwd|secret|api[-_]?key|token)")
_PAIR = re.compile(r"(?<![\w-])([\w-]+)(?:=|: *)(?!//)(?=((?:Bearer |Basic )?[^\s&;]+))")
_LOGIN = re.compile(r"://([^\s/]+)@")
_KEY = re.compile(r"(?<![\w-])(?:sk-|sk_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA)[\w-]{16,}")
_SHORTEST = 12


def written_secrets(entry: Entry) -> dict[str, str]:
    """Each text that looks like one, with what to call it."""
    found: dict[str, str] = {}
    for name, text in _candidates(entry):
        if "${" not in text and not text.startswith(("/", "~")):
            found.setdefault(text, name)
    return found


def warnings_about(entry: Entry, name: str, file: object) -> list[str]:
    return [
        f"{what} is written out in {file}, so the sandbox of mcp:{name} has it. "
        "Store it with `fumehood secret set`, and write ${NAME} instead."
        for what in dict.fromkeys(written_secrets(entry).values())
    ]


def _candidates(entry: Entry) -> Iterator[tuple[str, str]]:
    """A short value is taken with what stands before it, or it would be blanked everywhere."""
    options = [(a, b) for a, b in pairwise(entry.args) if re.fullmatch(r"-[\w-]+", a)]
    options = [(option, value) for option, value in options if not value.startswith("-")]
    texts = (entry.command, *entry.args, *entry.env.values(), *entry.headers.values(), entry.url)
    pairs = [pair for text in texts for pair in _PAIR.findall(text)]
    for name, value in (*entry.env.items(), *entry.headers.items(), *options, *pairs):
        secret = value.rpartition(" ")[2]
        if _NAME.search(name) and "${" not in value and len(secret) >= _SHORTEST:
            yield name, secret
    for option, value in options:
        if _SURE_OPTION.fullmatch(option) and (len(value) < _SHORTEST or " " in value):
            yield option, f"{option} {shlex.quote(value)}"
    for option, value in pairs:
        if _SURE_OPTION.fullmatch(option) and len(value) < _SHORTEST:
            yield option, f"{option}={value}"
    for text in texts:
        for login in _LOGIN.findall(text):
            if ":" in login:
                yield "a login", f"{login}@"
            if len(password := login.rpartition(":")[2]) >= _SHORTEST:
                yield "a login", password
        yield from (("a key", key) for key in _KEY.findall(text))
