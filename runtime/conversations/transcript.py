"""One loop's history, which only grows, and what of it the model is sent.

An entry is `user` text, a `reply`, the `result` of one tool call, or a `digest` that stands for
all before some earlier entry.

Guarantees: each tool call gets exactly one result, before anything else is added; and mail counts
as delivered exactly if the entry that holds it is stored.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, replace
from typing import Any

from fumehood.approvals import new_id
from fumehood.policy import Subject
from fumehood.runtime.agent.messages import Message, Reply, ToolCall, ToolResult, Usage
from fumehood.runtime.agent.telling import sendable
from fumehood.runtime.host.output import clipped

from .brief import Brief, plain_subjects, subjects_in
from .store import Book

_INDEXED = 100_000


class Transcript:
    def __init__(self, book: Book, loop: str) -> None:
        self.book, self.id = book, loop
        self.lineage, brief = book.rows("SELECT lineage, brief FROM loops WHERE id = ?", loop)[0]
        self.brief = Brief.parse(brief)
        self.reload()

    @classmethod
    def begin(
        cls,
        book: Book,
        parent: "Transcript | None",
        origin: str,
        brief: Brief,
        opening: Iterable[str | Reply] = (),
    ) -> "Transcript":
        loop = new_id() if parent else book.id
        above, lineage = (parent.id, parent.lineage) if parent else ("", "")
        facts = {"parent": above, "lineage": f"{lineage}{loop}/", "origin": origin}
        with book.together():
            book.insert("loops", id=loop, brief=brief.plain(), **facts)
            made = cls(book, loop)
            for message in opening:
                made.add(message)
        return made

    def child(self, origin: str) -> str | None:
        query = "SELECT id FROM loops WHERE conversation = ? AND parent = ? AND origin = ?"
        return next((row[0] for row in self.book.rows(query, self.book.id, self.id, origin)), None)

    def reload(self) -> None:
        """From the last digest on, so that the cost is bounded by the model's context."""
        self.system = self.book.rows("SELECT system FROM loops WHERE id = ?", self.id)[0][0]
        self.messages: list[Message] = []
        self.entries: list[int] = []
        """For each message, the id of its first entry."""
        self._taken: list[int] = []
        query = "SELECT id, body FROM entries WHERE loop = ? AND kind = 'digest' ORDER BY id DESC"
        self.digested, self.digest = 0, dict[str, Any]()
        for entry, body in self.book.rows(f"{query} LIMIT 1", self.id):
            self.digested, self.digest = entry, json.loads(body)
            self._fold(0, "user", self.digest["text"])
        query = "SELECT id, kind, body FROM entries WHERE loop = ? AND id >= ? ORDER BY id"
        for entry, kind, body in self.book.rows(query, self.id, self.digest.get("kept", 0)):
            value = json.loads(body)
            if kind == "result" and entry < self.digested:
                text = clipped(value["text"].encode(), self.digest["room"])
                value["text"] = text.decode(errors="replace")
            self._fold(entry, kind, value)

    def _fold(self, entry: int, kind: str, value: Any) -> None:
        if kind == "digest":
            return
        if kind == "result" and isinstance(last := self.messages[-1], tuple):
            self.messages[-1] = (*last, ToolResult(**value))
            return
        if kind == "reply":
            calls = tuple(ToolCall(**call) for call in value["calls"])
            parts = {"calls": calls, "reasoning": tuple(value["reasoning"])}
            value = Reply(**value | parts | {"usage": Usage(**value["usage"])})
        self.messages.append((ToolResult(**value),) if kind == "result" else value)
        self.entries.append(entry)

    def fix_system(self, text: str) -> None:
        self.book.rows("UPDATE loops SET system = ? WHERE id = ?", text := sendable(text), self.id)
        self.system = text

    @property
    def last_word(self) -> Reply | None:
        last = self.messages[-1] if self.messages else None
        return last if isinstance(last, Reply) and not last.calls else None

    def open_reply(self) -> tuple[tuple[ToolCall, ...], int, int]:
        """The last reply's calls, how many have their result, and that reply's entry."""
        last = self.messages[-1] if self.messages else ""
        results, at = (last, -2) if isinstance(last, tuple) else ((), -1)
        if not self.messages or not isinstance(reply := self.messages[at], Reply):
            return (), 0, 0
        return reply.calls, len(results), self.entries[at]

    def next_call(self) -> ToolCall | None:
        calls, answered, _ = self.open_reply()
        return calls[answered] if answered < len(calls) else None

    @property
    def slot(self) -> str:
        """Names the call that is next. A model's own ids need not be unique."""
        _, answered, entry = self.open_reply()
        return f"{entry}:{answered}"

    def add(self, message: str | Reply) -> None:
        if self.next_call():
            raise RuntimeError("a tool call has no result")
        if isinstance(message, str):
            self._store("user", text := sendable(message), text)
            return
        reply = replace(message, text=sendable(message.text))
        with self.book.together():
            words = "\n".join((reply.text, *(call.arguments for call in reply.calls)))
            self._store("reply", asdict(reply), sendable(words))
            self.count(reply.usage)

    def answer(self, text: str, *, is_error: bool) -> None:
        if (call := self.next_call()) is None:
            raise RuntimeError("no tool call is waiting for a result")
        self._store("result", asdict(ToolResult(call.id, sendable(text), is_error)), "")

    def add_digest(self, digest: dict[str, Any]) -> None:
        self.book.insert("entries", loop=self.id, kind="digest", body=json.dumps(digest))
        self.reload()

    def _store(self, kind: str, value: Any, words: str) -> None:
        book = self.book
        with book.together():
            entry = book.insert("entries", loop=self.id, kind=kind, body=json.dumps(value))
            if words.strip():
                query = "INSERT INTO words (rowid, text) VALUES (?, ?)"
                book.rows(query, entry, words[:_INDEXED].replace("\0", " "))
            for letter in self._taken:
                book.rows("UPDATE mail SET delivered = ? WHERE id = ?", book.turn, letter)
        self._taken = []
        self._fold(entry, kind, value)

    def count(self, usage: Usage) -> None:
        query = """
            UPDATE loops SET input_tokens = input_tokens + ?, output_tokens = output_tokens + ?,
                cached_tokens = cached_tokens + ?, replies = replies + ? WHERE id = ?
        """
        self.book.rows(query, *astuple(usage), self.id)

    def take_mail(self, *, reports: bool, senders: Iterable[str] = ()) -> list[str]:
        """The next entry must hold what this returns."""
        wanted = set(senders)
        letters = [
            (letter, text)
            for letter, sender, text in waiting_mail(self.book, self.id)
            if bool(sender) == reports and (not wanted or sender in wanted)
        ]
        self._taken += [letter for letter, _ in letters]
        return [text for _, text in letters]


def post(book: Book, loop: str, text: str, sender: str = "", **more: object) -> None:
    book.insert("mail", loop=loop, sender=sender, text=sendable(text), **more)


def unseen_in(book: Book, loop: str) -> tuple[Subject, ...]:
    return subjects_in(json.loads(book.rows("SELECT unseen FROM loops WHERE id = ?", loop)[0][0]))


def mark_unseen(book: Book, cleared: Sequence[Subject]) -> None:
    """The person has read the top loop alone, so what they clear lives on in the others."""
    query = "SELECT id FROM loops WHERE conversation = ?1 AND id != ?1"
    with book.together():
        for (loop,) in book.rows(query, book.id):
            subjects = plain_subjects(dict.fromkeys((*unseen_in(book, loop), *cleared)))
            book.rows("UPDATE loops SET unseen = ? WHERE id = ?", subjects, loop)


def waiting_mail(book: Book, loop: str) -> list[tuple[int, str, str]]:
    query = "SELECT id, sender, text FROM mail WHERE loop = ? AND delivered IS NULL ORDER BY id"
    return book.rows(query, loop)
