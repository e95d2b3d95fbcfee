"""Codex's exec-server protocol: one JSON object a line, with overlapping requests.

Codex has no other environment, so each of its commands, reads and writes comes through here.
"""

import base64
import contextlib
import json
import logging
import os
import secrets
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol
from urllib.parse import quote, unquote_to_bytes

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.state.policies import user_home

from ...outer.channels import Invocation
from ...outer.http import MAX_BODY, parsed_object

Json = Mapping[str, Any]
Send = Callable[..., None]
_INVALID, _NO_METHOD, _NOT_FOUND = -32600, -32601, -32004
_WORKERS, _MAX_WAITING = 16, 256


def path_of(uri: object) -> str:
    if not isinstance(uri, str) or not uri.startswith("file:///"):
        raise FumehoodError("a path must be a file:/// URI")
    if "\0" in (path := os.fsdecode(unquote_to_bytes(uri.removeprefix("file://")))):
        raise FumehoodError("a path may hold no NUL")
    return "/" + os.path.normpath(path).lstrip("/")


def uri_of(path: str) -> str:
    return f"file://{quote(os.fsencode(path))}"


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


class Methods(Protocol):
    """Serves a family of requests. It gives None for a method that it does not have."""

    def answer(self, method: str, params: Json, invocation: Invocation) -> Json | None: ...


class ProcessMethods(Methods, Protocol):
    """Those of one connection. They never block, and are served in order."""

    def close(self) -> None: ...


class ExecServer:
    """`serve` is a channel's handler."""

    def __init__(
        self, root: str, files: Methods, processes: Callable[[Send], ProcessMethods]
    ) -> None:
        self._root, self._files, self._processes = root, files, processes
        self.has_served = False

    def serve(self, invocation: Invocation) -> int:
        writing, room = threading.Lock(), threading.BoundedSemaphore(_MAX_WAITING)

        def send(**message: object) -> None:
            with writing:
                invocation.write(json.dumps(message).encode() + b"\n")

        self.has_served = True
        with (
            contextlib.closing(self._processes(send)) as processes,
            ThreadPoolExecutor(_WORKERS) as workers,
        ):
            for line in filter(bytes.strip, invocation.lines(MAX_BODY)):
                if "id" not in (message := parsed_object(line)):
                    continue
                method, params = str(message.get("method")), message.get("params") or {}
                family = {"fs": self._files, "process": processes}.get(method.split("/")[0], self)
                work = partial(family.answer, method, params, invocation)
                if family is self._files:
                    room.acquire()
                    future = workers.submit(_reply, partial(send, id=message["id"]), work)
                    future.add_done_callback(lambda _: room.release())
                else:
                    _reply(partial(send, id=message["id"]), work)
        return 0

    def answer(self, method: str, params: Json, invocation: Invocation) -> Json | None:
        info = {
            "shell": {"name": "bash", "path": "/bin/bash"},
            "cwd": uri_of(self._root),
            "userHomeDir": uri_of(user_home()),
            "platformOs": "linux",
            "tempDir": uri_of("/tmp"),
        }
        return {
            "initialize": {"sessionId": secrets.token_hex(16), "environmentInfo": info},
            "environment/info": info,
            "environment/status": {"status": "ready"},
        }.get(method)  # type: ignore[return-value]


def _reply(send: Send, work: Callable[[], Json | None]) -> None:
    code, why = _NO_METHOD, "fumehood: this method is not served."
    try:
        with explained():
            try:
                if (result := work()) is not None:
                    send(result=result)
                    return
            except (FileNotFoundError, NotADirectoryError):
                code, why = _NOT_FOUND, "No such file or directory (os error 2)"
    except FumehoodError as error:
        code, why = _INVALID, error.result.summary().replace("fumehood: fumehood:", "fumehood:")
    except Exception as error:  # Codex would wait for ever.
        logging.getLogger("fumehood").debug("a request failed", exc_info=True)
        code, why = _INVALID, f"fumehood: this request failed ({type(error).__name__})."
    send(error={"code": code, "message": why})
