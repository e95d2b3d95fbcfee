"""Reading what git asks to have signed.

Guarantees: only the whole text of one commit or one tag is accepted, with known headers in git's
order, and with exactly one committer or tagger.
"""

import re

from fumehood.frozen import frozen

MAX_OBJECT = 1 << 20
_ID = rb"(?:[0-9a-f]{40}|[0-9a-f]{64})"
_WHO = rb"[^<>\n]* <[^<>\n]*>"
_WHEN = rb" (?:0|[1-9][0-9]{0,18}) [+-][0-9]{4}\n"
# An amend keeps the headers that Jujutsu and GitButler add.
_COMMIT = re.compile(
    rb"tree %b\n(?:parent %b\n)*+author %b%bcommitter (%b)%b(?:encoding [\w.:-]+\n)?"
    rb"(?:mergetag object %b\n(?: [^\n]*\n)++|(?:change-id|gitbutler-[a-z-]+) [\w-]+\n)*+\n"
    % (_ID, _ID, _WHO, _WHEN, _WHO, _WHEN, _ID)
)
_TAG = re.compile(
    rb"object %b\ntype (?:commit|tree|blob|tag)\ntag ([^\x00-\x20\x7f]+)\ntagger (%b)%b\n"
    % (_ID, _WHO, _WHEN)
)
_SIGNATURE = re.compile(rb"(?m)^-----BEGIN (?:PGP|SSH|SIGNED) ")


@frozen
class GitObject:
    """A commit or a tag that is yet to be signed."""

    kind: str
    signer: bytes
    """Its committer or tagger, as `Name <email>`."""
    title: bytes
    """A commit's subject, or a tag's name."""


def parse_object(text: bytes) -> GitObject | None:
    if len(text) > MAX_OBJECT or b"\0" in text:
        return None
    if commit := _COMMIT.match(text):
        return GitObject("commit", commit[1], text[commit.end() :].partition(b"\n")[0])
    # A tag's signature follows its message, so readers could disagree on where that ends.
    if (tag := _TAG.match(text)) and not _SIGNATURE.search(text):
        return GitObject("tag", tag[2], tag[1])
    return None
