"""What the adapters share: a call with its whole output, and cancelling one from async code."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import anyio

from fumehood.frozen import frozen
from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.gate import InternalRequest, Request, Streams
from fumehood.runtime.host.output import Output
from fumehood.runtime.result import Outcome, Result

MAX_OUTPUT = 10 << 20
_FILE_SECONDS = 600
# Errors are told by their English text, and no module of the workspace may shadow Python's own.
_TOOL_VARIABLES = {"LC_ALL": "C", "PYTHONSAFEPATH": "1"}
_T = TypeVar("_T")


@frozen
class Done:
    """A call's result, with as much of its output as was asked for."""

    result: Result
    is_truncated: bool

    @property
    def stdout(self) -> str:
        return self.result.stdout.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """With what fumehood has to say, since a model is shown nothing else."""
        result = self.result
        if result.outcome is Outcome.APPLIED and not result.left_out:  # That goes without saying.
            result = replace(result, message="", hints=())
        text, summary = result.stderr.decode(errors="replace"), result.summary()
        return f"{text.removesuffix(chr(10))}\n{summary}\n".lstrip("\n") if summary else text


@frozen
class Calls:
    """A model's commands and file tools, under the same `tool` rules as fumehood's own."""

    conversation: Conversation
    stop: threading.Event | None = None

    @property
    def root(self) -> str:
        return self.conversation.gate.root

    def shell(
        self,
        command: str | Sequence[str],
        *,
        stdin: bytes = b"",
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        seconds: float | None = None,
        merged: bool = False,
        most: int = MAX_OUTPUT,
    ) -> Done:
        streams = Streams(stdin=stdin, merged=merged)
        return self._run(Request(command, streams, seconds, "shell", cwd=cwd, env=env or {}), most)

    def tool(
        self,
        tool: str,
        label: str,
        command: str | Sequence[str],
        *,
        stdin: bytes = b"",
        most: int = MAX_OUTPUT,
    ) -> Done:
        """`run` rules skip this command, so the model's words may be only data in it."""
        streams = Streams(stdin=stdin)
        request = InternalRequest(
            command, streams, _FILE_SECONDS, tool, env=_TOOL_VARIABLES, label=label
        )
        return self._run(request, most)

    def _run(self, request: Request, most: int) -> Done:
        out, err = Output(kept=most), Output(kept=most)
        request = replace(request, streams=replace(request.streams, stdout=out, stderr=err))
        result = self.conversation.submit(request, self.stop)
        stdout, stderr = bytes(out), bytes(err)
        is_truncated = max(len(stdout), len(stderr)) > most
        return Done(replace(result, stdout=stdout, stderr=stderr), is_truncated)

    async def in_thread(self, work: "Callable[[Calls], _T]") -> _T:
        """If the task is cancelled, its call is stopped, and has ended before this raises."""
        stop, running = threading.Event(), threading.Lock()

        def run() -> _T:
            with running:
                return work(replace(self, stop=stop))

        def await_end() -> None:
            with running:
                pass

        try:
            return await anyio.to_thread.run_sync(run, abandon_on_cancel=True)
        except anyio.get_cancelled_exc_class():
            stop.set()
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(await_end, limiter=anyio.CapacityLimiter(1))
            raise
