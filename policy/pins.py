"""Whether a subject is the one that a file has pinned under its name."""

import os

from fumehood.lazy_regex import lazy_regex

from .rule import Context, Pin, PolicyFile
from .subject import Chain, Subject

UNPINNED = "The team's policy locks skills, and does not pin this one as it is."
_URL = lazy_regex(r".*://|[\w.-]+@[\w.-]+:")  # The second is git's short form for SSH.


def fits(pin: Pin, file: PolicyFile, subject: Subject, context: Context) -> bool:
    if not subject.source:  # A bare name, as in `policy explain`, stands for the pinned one.
        return True
    digest = "sha256:" + subject.digest.removeprefix("sha256:")  # A server's has no prefix.
    return pin.digest in (None, digest) and source_of(pin, file, context) in (None, subject.source)


def source_of(pin: Pin, file: PolicyFile, context: Context) -> str | None:
    """A URL as it is, or a path with every symlink resolved."""
    source = pin.source
    if not source or _URL.match(source):
        return source
    if source[:2] == "~/":
        source = context.home_for(file.layer) + source[1:]
    return os.path.realpath(os.path.join(os.path.dirname(file.path), source))


def unpinned(chain: Chain, file: PolicyFile, context: Context) -> list[Subject]:
    """The subjects that the file does not pin. A plugin's pin covers the servers that it brings."""

    def is_pinned(subject: Subject) -> bool:
        pin = file.pins.get(subject.name)
        return subject.is_web or (pin is not None and fits(pin, file, subject, context))

    left = [subject for subject in chain.others if not is_pinned(subject)]
    plugins = {s.source for s in chain.others if s.name.startswith("plugin:") and s not in left}
    return [s for s in left if not (s.name.startswith("mcp:") and s.source in plugins)]
