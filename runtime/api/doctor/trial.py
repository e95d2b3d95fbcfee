"""Trying an installed Claude Code or Codex, with a scripted model on loopback.

It runs as a process of its own, whose home folder is empty. If the program does not fit, it prints
the cause.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.confining.backends import BackendChoice
from fumehood.runtime.host.output import Output
from fumehood.runtime.wrap.program import Program
from fumehood.runtime.wrap.programs import PROGRAMS
from fumehood.runtime.wrap.run import WrappedRun
from fumehood.sandbox import Streams

from .fixture import ProbeFixture


@contextlib.contextmanager
def _model(replies: list[bytes]) -> Iterator[str]:
    """It repeats the last reply."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_: object) -> None:
            """Its output is the verdict alone."""

        def do_POST(self) -> None:
            request = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            is_next = replies[1:] and b'"tools":[{' in request.replace(b" ", b"")
            self.wfile.write(replies.pop(0) if is_next else replies[-1])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"


def cause_of_misfit(program: Program, state: Path, choice: BackendChoice) -> str:
    """Empty if its edit and its command have both landed as calls."""
    os.environ[program.key] = "a-made-up-key-for-a-trial"
    with ProbeFixture(state, choice) as fixture:
        root, output = fixture.root, Output(kept=400)
        arguments, replies = program.trial(f"{root}/edited", "cp edited copied")
        with _model(replies) as url:
            run = WrappedRun(Conversation.on_gate(fixture.gate), program, lambda _: None)
            try:
                status = run.run(arguments, Streams(output, output), url)
            except FumehoodError as error:
                return str(error).rpartition("cannot be wrapped: ")[2]
        if status:
            return f"it ended with status {status}: {bytes(output).decode(errors='replace')}"
        missing = (what for what in ("edited", "copied") if not (root / what).exists())
        kinds = {"edited": "an edit", "copied": "a command"}
        return next((f"{kinds[what]} of its did not reach the gate" for what in missing), "")


if __name__ == "__main__":
    name, owner, backend, image = sys.argv[1:]
    print(cause_of_misfit(PROGRAMS[name](), Path(owner), BackendChoice(backend, image or None)))
