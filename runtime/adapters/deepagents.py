"""A sandbox backend for LangChain's deepagents."""

import errno
import os
import shlex
from collections.abc import Callable
from typing import TypeVar

from deepagents.backends.protocol import (
    DeleteResult,
    EditResult,
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    GlobResult,
    GrepResult,
    LsResult,
    ReadResult,
    SandboxBackendProtocol,
    WriteResult,
)
from deepagents.backends.sandbox import BaseSandbox

from fumehood.runtime.conversations.conversation import Conversation

from . import files
from .calls import Calls

_ERRORS = {
    errno.ENOENT: "file_not_found",
    errno.EISDIR: "is_directory",
    errno.EACCES: "permission_denied",
    errno.ENOTDIR: "invalid_path",
    errno.EINVAL: "invalid_path",
}
_T = TypeVar("_T")


class FumehoodBackend(SandboxBackendProtocol):
    """Makes each command and file operation of an agent a call of `conversation`."""

    def __init__(self, conversation: Conversation) -> None:
        self._calls = Calls(conversation)

    @property
    def id(self) -> str:
        return f"fumehood:{self._calls.root}"

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return _execute(self._calls, command, timeout)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return await self._calls.in_thread(lambda calls: _execute(calls, command, timeout))

    def ls(self, path: str) -> LsResult:
        tool = _FileTool(self._calls, "read", f"list {path}")
        return _or_error(LsResult, lambda: tool.ls(path))

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        # The script would take a hidden file for an empty one, without opening it.
        opening = "[ ! -f {0} ] || true 2>/dev/null <{0}\n".format(shlex.quote(file_path))
        tool = _FileTool(self._calls, "read", f"read {file_path}", opening)
        return _or_error(ReadResult, lambda: tool.read(file_path, offset, limit))

    def grep(
        self,
        pattern: str,
        path: str | None = None,
        glob: str | None = None,
        *,
        max_count: int | None = None,
    ) -> GrepResult:
        path = path or self._calls.root
        tool = _FileTool(self._calls, "search", f"search {pattern} in {path}")
        return _or_error(GrepResult, lambda: tool.grep(pattern, path, glob, max_count=max_count))

    def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        path = path or self._calls.root
        tool = _FileTool(self._calls, "search", f"find {pattern} in {path}")
        return _or_error(GlobResult, lambda: tool.glob(pattern, path))

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> EditResult:
        tool = _FileTool(self._calls, "edit", f"edit {file_path}")
        return _or_error(
            EditResult, lambda: tool.edit(file_path, old_string, new_string, replace_all)
        )

    def write(self, file_path: str, content: str) -> WriteResult:
        try:
            files.write(self._calls, file_path, content.encode())
        except OSError as error:
            return WriteResult(error=f"Failed to write file '{file_path}': {error.strerror}")
        return WriteResult(path=file_path)

    def delete(self, file_path: str) -> DeleteResult:
        try:
            files.remove(self._calls, file_path)
        except FileNotFoundError:
            return DeleteResult(error=f"Error: '{file_path}' not found")
        except (OSError, ValueError) as error:
            return DeleteResult(error=f"Error deleting file '{file_path}': {error}")
        return DeleteResult(path=file_path)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [_upload(self._calls, path, data) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [_download(self._calls, path) for path in paths]


def _or_error(result: Callable[..., _T], work: Callable[[], _T]) -> _T:
    try:
        return work()
    except OSError as error:
        return result(error=error.strerror)


class _FileTool(BaseSandbox):
    """Runs deepagents' own script for a file tool. One that was held would report success."""

    def __init__(self, calls: Calls, tool: str, label: str, first: str = "") -> None:
        self._calls, self._tool, self._label, self._first = calls, tool, label, first

    @property
    def id(self) -> str:
        return self._label

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        done = self._calls.tool(self._tool, self._label, self._first + command)
        files.check_applied(done, self._label)
        if done.result.denials and self._tool != "search":  # A search passes over hidden files.
            raise PermissionError(errno.EACCES, done.result.summary())
        output = done.stdout + done.result.stderr.decode(errors="replace")
        return ExecuteResponse(output, done.result.status, done.is_truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [_upload(self._calls, path, data) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [_download(self._calls, path) for path in paths]


def _execute(calls: Calls, command: str, timeout: int | None) -> ExecuteResponse:
    done = calls.shell(command, seconds=timeout or None, merged=True)
    gap = "\n" if done.stderr and done.stdout[-1:] not in ("", "\n") else ""
    return ExecuteResponse(
        done.stdout + gap + done.stderr, done.result.exit_code, done.is_truncated
    )


def _upload(calls: Calls, path: str, data: bytes) -> FileUploadResponse:
    try:
        files.write(calls, _absolute(path), data)
    except OSError as error:
        return FileUploadResponse(path=path, error=_code_of(error))
    return FileUploadResponse(path=path)


def _download(calls: Calls, path: str) -> FileDownloadResponse:
    try:
        return FileDownloadResponse(path=path, content=files.read(calls, _absolute(path)))
    except OSError as error:
        return FileDownloadResponse(path=path, error=_code_of(error))


def _absolute(path: str) -> str:
    if not os.path.isabs(path):
        raise OSError(errno.EINVAL, "the path must be absolute")
    return path


def _code_of(error: OSError) -> str:
    return _ERRORS.get(error.errno or 0, str(error))
