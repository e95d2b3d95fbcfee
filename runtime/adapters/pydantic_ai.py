"""A workspace backend for Pydantic AI."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.result import Outcome

from . import files
from .calls import MAX_OUTPUT, Calls

_T = TypeVar("_T")


class FumehoodWorkspace:
    """Makes each command and file operation of an agent a call of `conversation`."""

    def __init__(self, conversation: Conversation) -> None:
        self._calls = Calls(conversation)

    @property
    def ref(self) -> WorkspaceRef:
        return WorkspaceRef(provider="fumehood", id=self._calls.root)

    async def working_dir(self) -> str:
        self._check_available()
        return self._calls.root

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        root = self._calls.root
        return await self.run_in_directory(command, cwd=root, shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: str | Sequence[str],
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a string needs shell=True, and a list of arguments shell=False")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("the timeout must be a number of seconds above 0")
        folder = None if cwd == self._calls.root else cwd
        done = await self._do(lambda c: c.shell(command, cwd=folder, env=env, seconds=timeout))
        result, output = done.result, {"stdout": done.stdout, "stderr": done.stderr}
        if result.outcome is Outcome.TIMEOUT:
            raise WorkspaceTimeoutError(result.message, **output)
        if done.is_truncated:
            message = f"the command ran, but wrote over {MAX_OUTPUT >> 20} MiB"
            raise WorkspaceOutputLimitError(message, limit=MAX_OUTPUT, **output)
        return CommandResult(exit_code=result.exit_code, **output)

    async def read_bytes(self, path: str) -> bytes:
        return await self._do(lambda calls: files.read(calls, path))

    async def write_bytes(self, path: str, data: bytes) -> None:
        await self._do(lambda calls: files.write(calls, path, data))

    async def stat(self, path: str) -> FileEntry:
        size = await self._do(lambda calls: files.size_of(calls, path))
        return FileEntry(name=os.path.basename(path), path=path, is_dir=size is None, size=size)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        found = await self._do(lambda calls: files.entries(calls, path))
        return [
            FileEntry(name=name, path=os.path.join(path, name), is_dir=is_dir, size=None)
            for name, is_dir in found.items()
        ]

    async def exists(self, path: str) -> bool:
        return await self._do(lambda calls: files.exists(calls, path))

    async def realpath(self, path: str) -> str:
        return await self._do(lambda calls: files.real_path(calls, path))

    async def make_dir(self, path: str) -> None:
        await self._do(lambda calls: files.make_folder(calls, path))

    async def remove(self, path: str) -> None:
        await self._do(lambda calls: files.remove(calls, path))

    async def move(self, src: str, dst: str) -> None:
        await self._do(lambda calls: files.move(calls, src, dst))

    async def copy(self, src: str, dst: str) -> None:
        await self._do(lambda calls: files.copy(calls, src, dst))

    async def _do(self, work: Callable[[Calls], _T]) -> _T:
        try:
            done = await self._calls.in_thread(work)
        except OSError:
            self._check_available()
            raise
        self._check_available()
        return done

    def _check_available(self) -> None:
        if not os.path.isdir(self._calls.root):
            raise WorkspaceUnavailableError(f"the workspace {self._calls.root} is gone")
