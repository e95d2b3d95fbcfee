"""Telling a person that a question waits, by the policy's `notify`.

Guarantees: a call's text reaches a command only as JSON on its standard input, and is never part
of `text`, which chat services render. No announcement delays or decides a call.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import urlsplit

from fumehood.approvals import Question, shortened
from fumehood.lazy_regex import lazy_regex
from fumehood.policy import Notify
from fumehood.runtime.host.programs import SYSTEM_PATH
from fumehood.sandbox import user_name, within

from .audit import AuditLog

VERSION = 1
SECONDS = 5
_MOST_ITEMS = 20
_PATH = lazy_regex(r"[^\s'\"=:,;|&<>()`@]+")
_PASSED = lazy_regex(
    r"HOME|USER|LANG|LC_\w+|TZ|(WAYLAND_)?DISPLAY|DBUS_SESSION_BUS_ADDRESS|XDG_RUNTIME_DIR"
    r"|SSL_CERT_(FILE|DIR)|(?i:(https?|no)_proxy)"
)


def _which(name: str) -> str | None:
    import shutil

    return shutil.which(name, path=":".join(SYSTEM_PATH))


def guarded_for(command: Sequence[str], workspace: str) -> Iterator[str]:
    """What the command names, and the folders of the workspace from which that may load more."""
    program = _which(command[0]) if command else ""
    yield from (path for word in command if (path := os.path.expanduser(word))[0] == "/")
    # Also in `--config=/a/b` and in a line for `sh -c`. It runs in `/`.
    pieces = (piece for word in command for piece in (word, *_PATH.findall(word)))
    for piece in (program or "", *(piece for piece in pieces if "/" in piece)):
        named = os.path.join("/", os.path.expanduser(re.sub(r"^\$\{?HOME\}?", "~", piece)))
        above, name = os.path.split(named)
        for path in (os.path.join(os.path.realpath(above), name), os.path.realpath(named)):
            folder = path if os.path.isdir(path) else os.path.dirname(path)
            if os.path.exists(f"{folder}/../pyvenv.cfg"):
                folder = os.path.dirname(folder)
            yield from (named, folder) if within(folder, workspace) else ()


class Notifier:
    """Runs the policy's `notify` command and webhook, in the background."""

    def __init__(self, audit: AuditLog, redact: Callable[[str], str]) -> None:
        self._audit, self._redact = audit, redact
        self._threads: set[threading.Thread] = set()

    def announce(self, notify: Notify, question: Question) -> None:
        body = self._body(question)
        ways: dict[str, Callable[[], None]] = {}
        if notify.command:
            ways[notify.command[0]] = lambda: _run(notify.command, body)
        if notify.webhook:  # Its path is often its password, and so is not logged.
            ways[urlsplit(notify.webhook).netloc] = lambda: _post(notify.webhook, body)
        for name, send in ways.items():
            thread = threading.Thread(target=self._try, args=(name, send, question), daemon=True)
            thread.start()
            self._threads.add(thread)
        self._threads -= {thread for thread in self._threads.copy() if not thread.is_alive()}

    def wait(self) -> None:
        deadline = time.monotonic() + SECONDS + 1
        for thread in self._threads.copy():
            thread.join(max(deadline - time.monotonic(), 0))

    def _body(self, question: Question) -> dict[str, object]:
        def shown(text: str) -> str:
            return shortened(self._redact(text), 500)

        q, host = question, os.uname().nodename
        who = re.sub(r"[^a-z0-9:_-]", "_", q.chain[-1])[:80]
        return {
            "version": VERSION,
            "text": f"{who} has a question for {user_name()} on {host}: "
            f"fumehood approvals show {q.id}",
            "id": q.id,
            "kind": q.kind,
            "call": q.call,
            "user": user_name(),
            "host": host,
            "workspace": shown(q.workspace),
            "chain": [shown(name) for name in q.chain],
            "command": shown(q.command),
            "items": [
                {"action": i.action, "target": shown(i.target)} for i in q.items[:_MOST_ITEMS]
            ],
            "expires": q.expires,
        }

    def _try(self, name: str, send: Callable[[], None], question: Question) -> None:
        from http.client import HTTPException

        facts = {"call": question.call, "question": question.id, "chain": question.chain}
        error = None
        try:
            send()
        except (OSError, HTTPException, ValueError) as caught:
            error = shortened(str(caught), 300)
        with contextlib.suppress(OSError):
            self._audit.append("announced", **facts, to=name, error=error)


def _run(command: tuple[str, ...], body: dict[str, object]) -> None:
    # The user's PATH may lead into a workspace, as an active venv's does.
    path, words = ":".join(SYSTEM_PATH), [os.path.expanduser(word) for word in command]
    if not (program := _which(words[0])):
        raise OSError(f"{words[0]} is no program that can be run, or is not in {path}")
    words = [
        word.replace("{text}", str(body["text"])).replace("{id}", str(body["id"])) for word in words
    ]
    with subprocess.Popen(
        [program, *words[1:]],
        cwd="/",
        env={k: v for k, v in os.environ.items() if _PASSED.fullmatch(k)} | {"PATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            process.communicate(json.dumps(body).encode() + b"\n", SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise OSError(f"it was ended after {SECONDS} seconds") from None
    if process.returncode:
        raise OSError(f"it exited with {process.returncode}")


def _post(url: str, body: dict[str, object]) -> None:
    from fumehood.runtime.host.web import opened

    opened(url, SECONDS, json.dumps(body).encode()).close()
