"""Memory entries, their authors, and the validation of what is to be stored."""

import hashlib
import re
import time
import unicodedata
from collections.abc import Iterable
from dataclasses import astuple, field, replace
from enum import IntEnum
from typing import Any

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.policy import Subject
from fumehood.runtime.errors import FumehoodError

WORKSPACE, GLOBAL = "workspace", "global"
CORE, LOG, ARCHIVE = TIERS = ("core", "log", "archive")
LIFETIMES = {"permanent": None, "90d": 90 * 86400, "30d": 30 * 86400}
MAX_TEXT, MAX_TOPIC = 4000, 80
_SCOPE = re.compile(r"workspace|global|(skill|plugin|mcp):[^\s*,]{1,200}")


class Standing(IntEnum):
    """An author's trust level. Each has its own quota, in the core and in search results."""

    UNTRUSTED = 0
    AGENT = 1
    PERSON = 2


@frozen
class Author:
    """Who wrote an entry. `chain` has the subjects that acted besides `agent`."""

    chain: tuple[Subject, ...] = ()
    influences: tuple[Subject, ...] = ()
    is_person: bool = False

    @property
    def subjects(self) -> tuple[Subject, ...]:
        """The subjects whose text it may be. They influence any conversation that reads it."""
        return tuple(dict.fromkeys((*self.chain, *self.influences)))

    @property
    def standing(self) -> Standing:
        if self.subjects:
            return Standing.UNTRUSTED
        return Standing.PERSON if self.is_person else Standing.AGENT

    def outranks(self, other: "Author") -> bool:
        """Whether it is trusted at least as much: it has no subject that `other` lacks."""
        if self.is_person or other.is_person:
            return self.is_person
        return _identities(self.subjects) <= _identities(other.subjects)

    def plain(self) -> dict[str, Any]:
        chain, influences = ([astuple(s) for s in some] for some in (self.chain, self.influences))
        return {"chain": chain, "influences": influences, "is_person": self.is_person}

    @classmethod
    def of(cls, plain: dict[str, Any]) -> "Author":
        chain, influences = (tuple(Subject(*s) for s in plain[k]) for k in ("chain", "influences"))
        return cls(chain, influences, plain["is_person"])


def _identities(subjects: Iterable[Subject]) -> set[tuple[str, str]]:
    """An updated skill keeps its identity; a skill of that name from elsewhere has another."""
    return {(subject.name, subject.source) for subject in subjects}


def names_of(subjects: Iterable[Subject]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(subject.name for subject in subjects))


@frozen
class MemoryEntry:
    """One version of a remembered fact."""

    id: str
    version: int
    """From 1. An entry that supersedes another has its id, and the next version."""
    text: str
    topic: str
    tier: str
    scope: str
    lifetime: str
    created: float
    author: Author = field(repr=False)

    @property
    def expires(self) -> float | None:
        seconds = LIFETIMES[self.lifetime]
        return seconds and self.created + seconds

    @property
    def chain(self) -> tuple[str, ...]:
        """Who wrote it: `user`; or `agent`, and those who acted with it."""
        return ("user",) if self.author.is_person else ("agent", *names_of(self.author.chain))

    @property
    def influences(self) -> tuple[str, ...]:
        """The subjects that influence a conversation once it reads this entry."""
        return names_of(self.author.subjects)

    @property
    def day(self) -> str:
        return time.strftime("%Y-%m-%d", time.localtime(self.created))

    @property
    def byline(self) -> str:
        others = [name for name in self.influences if name not in self.chain]
        chain = " > ".join(self.chain)
        return f"{chain}, influenced by {', '.join(others)}" if others else chain


@frozen
class Draft:
    """An entry to be stored. Fields left as None come from the entry that it supersedes."""

    text: str
    scope: str
    topic: str | None = None
    tier: str | None = None
    lifetime: str | None = None
    replaces: str | None = None

    def checked(self) -> "Draft":
        text = "\n".join(map(str.rstrip, self.text.removeprefix("\ufeff").strip().splitlines()))
        topic = self.topic and " ".join(self.topic.split())
        if not text:
            raise FumehoodError("there is no text to remember")
        for name, value, most in (("text", text, MAX_TEXT), ("topic", topic or "", MAX_TOPIC)):
            if len(value) > most:
                raise FumehoodError(f"a memory's {name} may have {most:,} characters")
            if re.search("[\0\ud800-\udfff]", value):
                raise FumehoodError(f"a memory's {name} must be UTF-8 text, with no NUL")
        return replace(
            self,
            text=text,
            topic=topic,
            scope=checked_scope(self.scope),
            tier=one_of(TIERS, self.tier, "tier"),
            lifetime=one_of(LIFETIMES, self.lifetime, "lifetime"),
        )

    @property
    def key(self) -> str | None:
        """Two entries of one scope conflict if this is equal. Nothing in the log conflicts."""
        if self.tier == LOG:
            return None
        what = f"topic {self.topic}" if self.topic else f"text {self.text}"
        folded = " ".join(unicodedata.normalize("NFKC", what).casefold().split())
        return hashlib.sha256(folded.encode()).hexdigest()[:32]


def checked_scope(written: str) -> str:
    if not (_SCOPE.fullmatch(scope := written.strip().lower()) and scope.isprintable()):
        message = f"'{shortened(written, 60)}' is not a scope"
        raise FumehoodError(f"{message}; write workspace, global, or a subject such as skill:NAME")
    return scope


def one_of(choices: Iterable[str], written: str | None, noun: str) -> str | None:
    if written is not None and written.strip().lower() not in choices:
        raise FumehoodError(f"'{shortened(written, 60)}' is not a {noun}: {', '.join(choices)}")
    return written and written.strip().lower()
