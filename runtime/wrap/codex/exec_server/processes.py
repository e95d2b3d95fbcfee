"""The `process/` requests of one connection. Each process is a call, or an MCP server's stdio.

Guarantees: no variable that Codex names reaches a command.
"""

import base64
import contextlib
import itertools
import logging
import os
import queue
import select
import signal
import termios
import threading
import tty
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from fumehood.frozen import frozen
from fumehood.runtime.agent.stop import StopCause, StopToken
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import CallHooks
from fumehood.runtime.result import Outcome, Result
from fumehood.sandbox import Signals, Streams

from ...calls.commands import Command
from ...outer.channels import Handler, Invocation
from ...program import Context
from ..threads import READ_ONLY, Threads
from .patches import Patches
from .protocol import Json, Send, encoded, path_of

MCP = "fumehood-mcp"
_MAX_PROCESSES, _MAX_WRITES = 256, 1024
_POLL_SECONDS = 0.1


@frozen
class Shell:
    """What the processes of all connections share."""

    context: Context
    threads: Threads
    patches: Patches
    variables: Mapping[str, str]
    serve_mcp: Handler | None


class _ReadOnly(CallHooks):
    """Codex's own sandbox would have refused the writes."""

    def before_apply(self, call_id: str, so_far: Result) -> None:
        raise FumehoodError("Codex is in read-only mode. Nothing was applied", Outcome.REFUSED)


class _Process(Invocation):
    """It is fed and heard through the protocol, where a channel's command has a socket."""

    def __init__(self, key: str, params: Json, send: Send) -> None:
        self.cwd, self.arguments = path_of(params["cwd"]), [str(word) for word in params["argv"]]
        self.stop, self.signals = StopToken(), list[Signals]()
        self.has_tty = bool(params.get("tty"))
        self.has_stdin = self.has_tty or bool(params.get("pipeStdin"))
        self.input = queue.Queue[bytes](_MAX_WRITES)
        self.lock, self._numbers = threading.Lock(), itertools.count(1)
        self._key, self._send = key, send

    def tell(self, event: str, **more: object) -> None:
        with self.lock:
            params = {"processId": self._key, "seq": next(self._numbers), **more}
            self._send(method=f"process/{event}", params=params)

    def write(self, data: bytes, fd: int = 1) -> None:
        stream = "pty" if self.has_tty else "stdout" if fd == 1 else "stderr"
        self.tell("output", stream=stream, chunk=encoded(data))

    def receive(self) -> bytes:
        while not self.stop.cause and not (data := self.input.get()):
            pass
        return b"" if self.stop.cause else data

    def end(self) -> None:
        self.stop.set(StopCause.CANCEL)
        with contextlib.suppress(queue.Full):
            self.input.put_nowait(b"")

    @contextlib.contextmanager
    def streams(self) -> Iterator[Streams]:
        with contextlib.ExitStack() as stack:
            self.signals.append(signals := stack.enter_context(contextlib.closing(Signals())))
            stack.callback(self._forget_signals)
            stdin: bytes | int = b""
            if self.has_stdin:
                ours, stdin = os.openpty() if self.has_tty else os.pipe()[::-1]
                for fd in (ours, stdin):
                    stack.callback(os.close, fd)
                if self.has_tty:  # The command's own terminal does the line editing.
                    tty.setraw(stdin)
                    termios.tcsetwinsize(stdin, (24, 80))
                os.set_blocking(ours, False)
                (feeder := threading.Thread(target=self._feed, args=(ours,), daemon=True)).start()
                stack.callback(feeder.join)
                stack.callback(self.end)
            yield Streams(self.write, self.error, stdin, self.has_tty, True, signals)

    def _forget_signals(self) -> None:
        with self.lock:
            self.signals.clear()

    def _feed(self, fd: int) -> None:
        (room := select.poll()).register(fd, select.POLLOUT)
        while data := self.receive():
            while data and not self.stop.cause:
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(fd, data) :] if room.poll(_POLL_SECONDS * 1000) else data


class Processes:
    """See `ProcessMethods`."""

    def __init__(self, shell: Shell, send: Send) -> None:
        self._shell, self._send = shell, send
        self._running: dict[str, tuple[_Process, threading.Thread]] = {}

    def close(self) -> None:
        running = list(self._running.values())
        for process, _ in running:
            process.end()
        for _, thread in running:
            thread.join()

    def answer(self, method: str, params: Json, invocation: Invocation) -> Json | None:
        key = str(params["processId"])
        process, _ = self._running.get(key, (None, None))
        match method:
            case "process/start":
                return self._start(key, params)
            case "process/write" if process is None or not process.has_stdin:
                return {"status": "stdinClosed" if process else "unknownProcess"}
            case "process/write" if process:
                self._shell.context.attribution.check_no_login(
                    data := base64.b64decode(params["chunk"])
                )
                process.input.put_nowait(data)
                return {"status": "accepted"}
            case "process/signal":
                with process.lock if process else contextlib.nullcontext():
                    for signals in process.signals if process else ():
                        signals.send(signal.SIGINT)
                return {}
            case "process/terminate":
                if process:
                    process.end()
                return {"running": bool(process)}
        return None

    def _start(self, key: str, params: Json) -> Json:
        if key in self._running or len(self._running) >= _MAX_PROCESSES:
            raise FumehoodError(f"{_MAX_PROCESSES} commands may run, each with an id of its own")
        process = _Process(key, params, self._send)
        thread = threading.Thread(target=partial(self._work, key, process, params), daemon=True)
        self._running[key] = (process, thread)
        thread.start()
        return {"processId": key}

    def _work(self, key: str, process: _Process, params: Json) -> None:
        status = 125
        try:
            with explained():
                if process.arguments[:1] == [MCP] and self._shell.serve_mcp:
                    del process.arguments[0]
                    status = self._shell.serve_mcp(process)
                else:
                    status = self._run(process, params)
        except FumehoodError as error:
            process.error(f"{error.result.summary()}\n".encode(errors="replace"))
            status = error.result.exit_code
        except Exception as error:  # A traceback would land on the program's screen.
            logging.getLogger("fumehood").debug("a process failed", exc_info=True)
            process.error(f"fumehood: this failed ({type(error).__name__}).\n".encode())
        finally:
            del self._running[key]
            process.tell("exited", exitCode=status, sandboxDenied=False)
            process.tell("closed")

    def _run(self, process: _Process, params: Json) -> int:
        shell, thread = self._shell, (params.get("metadata") or {}).get("threadId")
        shell.threads.check_hooks(shell.context.misfit)
        is_read_only = params.get("sandbox") and shell.threads.mode(thread) == READ_ONLY
        shell.threads.awaits(thread, process.end)
        with process.streams() as streams:
            command = Command(
                _unwrapped(process.arguments),
                streams,
                process.cwd,
                shell.threads.agent(thread),
                variables=shell.variables,
                hooks=(_ReadOnly(),) if is_read_only else (),
            )
            ended = shell.context.commands.run(shell.patches.with_program(command), process.stop)
        if ended.remarks:
            process.error(f"\n{ended.remarks}\n".encode(errors="replace"))
        return ended.status


def _unwrapped(argv: Sequence[str]) -> str | Sequence[str]:
    """The line of `bash -lc LINE`, which is what rules and the log are about."""
    is_line = len(argv) == 3 and os.path.basename(argv[0]) == "bash" and argv[1] in ("-lc", "-c")
    return argv[2] if is_line else tuple(argv)
