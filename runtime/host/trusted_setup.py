"""Telling whether a call could have written what the user's ssh or signing program obeys.

`places` are where calls can write: the workspace first, then any git folder.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence

from fumehood.sandbox import leads_through

from .git_settings import user_settings_in
from .secret_command import programs_in


class UntrustedError(Exception):
    """The settings cannot be relied on, for the reason given."""


def is_steered(path: str, places: Sequence[str]) -> bool:
    return not path.startswith("/") or any(leads_through(path, place) for place in places)


def trusted_settings(git: str, places: Sequence[str], needed: tuple[str, ...]) -> dict[str, str]:
    """The system's and the user's git settings whose keys start with one of `needed`.

    The repository decides only which `includeIf` holds.
    """
    if (listed := user_settings_in(git, places[0])) is None:
        raise UntrustedError("git cannot read its settings outside")
    settings, untrusted = {}, set[str]()
    for s in listed:
        is_needed = s.key.startswith(needed)
        if not s.file or not (is_steered(s.file, places) or os.path.realpath(s.file) in untrusted):
            if is_needed:
                settings[s.key.replace("gpg.program", "gpg.openpgp.program")] = s.value
            continue
        is_include = s.key.startswith(("include.", "includeif."))
        # Only git knows where `%(prefix)/` and `:(optional)` lead.
        if is_needed or (is_include and s.value.startswith(("%(", ":("))):
            raise UntrustedError(f"{s.key} is set in {s.file}, which a call could have written")
        if is_include:
            included = os.path.join(os.path.dirname(s.file), os.path.expanduser(s.value))
            untrusted.add(os.path.realpath(included))
    return settings


def steered_in(line: str, places: Sequence[str]) -> str | None:
    """A path or a program on PATH that this shell line names, and that a call has a say in."""
    pieces = (p for word in _words(line) for p in (word, *re.split(r"[=:;|&<>()`]", word)))
    named = (os.path.expanduser(os.path.expandvars(piece)) for piece in pieces)
    paths = [p for n in named if "/" in n for p in (os.path.join("/", n), n[n.index("/") :])]
    return next((p for p in (*paths, *programs_in(line, places[0])) if is_steered(p, places)), None)


def _words(line: str) -> Iterator[str]:
    """Also those of a word that is a shell line itself."""
    words = line.split()
    with contextlib.suppress(ValueError):
        words = shlex.split(line)
    for word in words:
        yield word
        yield from _words(word) if word != line else ()
