"""One loop's append-only history, and the part of it that the model is sent.

An entry is `user` text, a `reply`, the `result` of one tool call, or a `digest` that replaces
all before some earlier entry. The `mail` table is each loop's inbox of messages and reports.

Guarantees: each tool call gets exactly one result, before anything else is added; and an inbox
message counts as delivered exactly if the entry that contains it is stored. What is stored, and
what the model is sent, has passed the redactor.
"""

import base64
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, replace
from typing import Any

from fumehood.approvals import new_id
from fumehood.policy import Subject
from fumehood.runtime.agent.messages import (
    MAX_IMAGES,
    MAX_IMAGES_BYTES,
    Message,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    user_message,
    valid_utf8,
)
from fumehood.runtime.host.output import clipped
from fumehood.runtime.result import Image

from ..loop_spec import LoopSpec, subjects_in, subjects_to_json
from .store import ConversationStore

_INDEXED = 100_000


class Transcript:
    """The stored messages of one loop."""

    def __init__(self, store: ConversationStore, loop: str) -> None:
        self.store, self.id = store, loop
        self.lineage, spec = store.rows("SELECT lineage, brief FROM loops WHERE id = ?", loop)[0]
        self.spec = LoopSpec.parse(spec)
        self._as_made: tuple[int, tuple[ToolCall, ...]] = 0, ()
        """The last reply's entry, and its calls before redaction, as which they run."""
        self.reload()

    @classmethod
    def begin(
        cls,
        store: ConversationStore,
        parent: "Transcript | None",
        origin: str,
        spec: LoopSpec,
        opening: Iterable[str | UserMessage | Reply] = (),
    ) -> "Transcript":
        loop = new_id() if parent else store.id
        above, lineage = (parent.id, parent.lineage) if parent else ("", "")
        facts = {"parent": above, "lineage": f"{lineage}{loop}/", "origin": origin}
        with store.transaction():
            store.insert("loops", id=loop, brief=store.redactor.text(spec.plain()), **facts)
            made = cls(store, loop)
            for message in opening:
                made.add(message)
        return made

    def child(self, origin: str) -> str | None:
        query = "SELECT id FROM loops WHERE conversation = ? AND parent = ? AND origin = ?"
        rows = self.store.rows(query, self.store.id, self.id, origin)
        return rows[0][0] if rows else None

    def reload(self) -> None:
        """From the last digest on, so that the cost is bounded by the model's context."""
        redactor = self.store.redactor  # A secret may have been stored since.
        query = "SELECT system FROM loops WHERE id = ?"
        self.system = redactor.json(self.store.rows(query, self.id)[0][0])
        self.messages: list[Message] = []
        self.entries: list[int] = []
        """For each message, the id of its first entry."""
        self._taken: list[int] = []
        query = "SELECT id, body FROM entries WHERE loop = ? AND kind = 'digest' ORDER BY id DESC"
        self.digested, self.digest = 0, dict[str, Any]()
        for entry, body in self.store.rows(f"{query} LIMIT 1", self.id):
            self.digested, self.digest = entry, json.loads(body)
            self._fold(0, "user", redactor.text(self.digest["text"]))
        query = "SELECT id, kind, body FROM entries WHERE loop = ? AND id >= ? ORDER BY id"
        for entry, kind, body in self.store.rows(query, self.id, self.digest.get("kept", 0)):
            value = self._redacted(kind, json.loads(body))
            if kind == "result" and entry < self.digested:
                text = clipped(value["text"].encode(), self.digest["room"])
                value["text"] = text.decode(errors="replace")
            self._fold(entry, kind, value)

    def _redacted(self, kind: str, value: Any) -> Any:
        if kind != "reply" and isinstance(value, dict) and value.get("images"):
            images = [Image(t, base64.b64decode(data)) for t, data in value["images"]]
            text, kept = self._allowed(value["text"], images)
            return self.store.redactor.json(value | {"text": text, "images": ()}) | {"images": kept}
        clean = self.store.redactor.json(value)
        if kind == "reply" and clean["reasoning"] != value["reasoning"]:
            clean["reasoning"] = ()  # A provider refuses a block that has changed.
        return clean

    def _allowed(self, text: str, images: Sequence[Image]) -> tuple[str, tuple[Image, ...]]:
        """Leave out images past the limits, and any whose bytes hold a secret, and say so."""
        kept, room = list[Image](), MAX_IMAGES_BYTES
        for number, image in enumerate(images[:MAX_IMAGES], 1):
            if self.store.redactor.redact(image.data) != image.data:
                text += f"\n[Image {number} is left out: its file holds a secret.]"
            elif (room := room - len(image.data)) < 0:
                text += f"\n[Image {number} is left out: the images are too large together.]"
            else:
                kept.append(image)
        if len(images) > MAX_IMAGES:
            text += f"\n[Only the first {MAX_IMAGES} of {len(images):,} images are shown.]"
        return text, tuple(kept)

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
        elif kind == "user" and isinstance(value, dict):
            value = user_message(**value)
        self.messages.append((ToolResult(**value),) if kind == "result" else value)
        self.entries.append(entry)

    def set_system(self, text: str) -> None:
        text = self.store.redactor.text(valid_utf8(text))
        self.store.rows("UPDATE loops SET system = ? WHERE id = ?", text, self.id)
        self.system = text

    @property
    def final_reply(self) -> Reply | None:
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
        calls, answered, entry = self.open_reply()
        if entry == self._as_made[0]:
            calls = self._as_made[1]
        return calls[answered] if answered < len(calls) else None

    @property
    def slot(self) -> str:
        """A key for the next tool call. A model's own ids need not be unique."""
        _, answered, entry = self.open_reply()
        return f"{entry}:{answered}"

    def add(self, message: str | UserMessage | Reply) -> None:
        if self.next_call():
            raise RuntimeError("a tool call has no result")
        if isinstance(message, str):
            self._append("user", text := valid_utf8(message), text)
            return
        if isinstance(message, UserMessage):
            text = valid_utf8(message.text)
            self._append("user", {"text": text, "images": _encoded(message.images)}, text)
            return
        reply = replace(message, text=valid_utf8(message.text))
        with self.store.transaction():
            words = "\n".join((reply.text, *(call.arguments for call in reply.calls)))
            self._append("reply", asdict(reply), valid_utf8(words))
            self._as_made = self.entries[-1], reply.calls
            self.count(reply.usage)

    def answer(self, text: str, *, is_error: bool, images: Sequence[Image] = ()) -> None:
        if (call := self.next_call()) is None:
            raise RuntimeError("no tool call is waiting for a result")
        value = {"call_id": call.id, "text": valid_utf8(text), "is_error": is_error}
        self._append("result", value | {"images": _encoded(images)} if images else value, "")

    def add_digest(self, digest: dict[str, Any]) -> None:
        self.store.insert("entries", loop=self.id, kind="digest", body=json.dumps(digest))
        self.reload()

    def _append(self, kind: str, value: Any, words: str) -> None:
        store = self.store
        value, words = self._redacted(kind, value), store.redactor.text(words)
        with store.transaction():
            body = json.dumps(value, default=lambda image: _encoded([image])[0])
            entry = store.insert("entries", loop=self.id, kind=kind, body=body)
            if words.strip():
                query = "INSERT INTO words (rowid, text) VALUES (?, ?)"
                store.rows(query, entry, words[:_INDEXED].replace("\0", " "))
            for message_id in self._taken:
                store.rows("UPDATE mail SET delivered = ? WHERE id = ?", store.turn, message_id)
        self._taken = []
        self._fold(entry, kind, value)

    def count(self, usage: Usage) -> None:
        query = """
            UPDATE loops SET input_tokens = input_tokens + ?, output_tokens = output_tokens + ?,
                cached_tokens = cached_tokens + ?, replies = replies + ?, cost = cost + ?
            WHERE id = ?
        """
        self.store.rows(query, *astuple(usage), self.id)

    def take_inbox(self, *, reports: bool, senders: Iterable[str] = ()) -> list[str]:
        """The next entry must contain what this returns."""
        wanted = set(senders)
        messages = [
            (message_id, text)
            for message_id, sender, text in undelivered(self.store, self.id)
            if bool(sender) == reports and (not wanted or sender in wanted)
        ]
        self._taken += [message_id for message_id, _ in messages]
        return [text for _, text in messages]


def _encoded(images: Iterable[Image]) -> list[tuple[str, str]]:
    return [(image.media_type, base64.b64encode(image.data).decode()) for image in images]


def enqueue(store: ConversationStore, loop: str, text: str, sender: str = "", **more: Any) -> None:
    store.insert(
        "mail", loop=loop, sender=sender, text=store.redactor.text(valid_utf8(text)), **more
    )


def unseen_in(store: ConversationStore, loop: str) -> tuple[Subject, ...]:
    return subjects_in(json.loads(store.rows("SELECT unseen FROM loops WHERE id = ?", loop)[0][0]))


def mark_unseen(store: ConversationStore, cleared: Sequence[Subject]) -> None:
    """The user has read only the top loop, so cleared subjects still influence the others."""
    query = "SELECT id FROM loops WHERE conversation = ?1 AND id != ?1"
    with store.transaction():
        for (loop,) in store.rows(query, store.id):
            subjects = subjects_to_json(dict.fromkeys((*unseen_in(store, loop), *cleared)))
            store.rows("UPDATE loops SET unseen = ? WHERE id = ?", subjects, loop)


def undelivered(store: ConversationStore, loop: str) -> list[tuple[int, str, str]]:
    query = "SELECT id, sender, text FROM mail WHERE loop = ? AND delivered IS NULL ORDER BY id"
    return store.rows(query, loop)
