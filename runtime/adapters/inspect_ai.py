"""A sandbox environment for Inspect, which finds it by its entry point."""

import errno
import os
import tempfile
from contextlib import ExitStack
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits as Limits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.result import Outcome
from fumehood.sandbox import user_name

from . import files
from .calls import Calls


class FumehoodConfig(BaseModel, frozen=True, extra="forbid"):
    """The arguments of each sample's `Conversation`."""

    workspace: str | None = None
    """By default each sample gets an empty folder, which is removed afterwards."""
    policy: tuple[str, ...] = ()
    skill: str | None = None
    backend: str | None = None
    image: str | None = None
    wait: float = 0


@sandboxenv(name="fumehood")
class FumehoodSandbox(SandboxEnvironment):
    """Makes each command and file operation of a sample a call of its own conversation."""

    def __init__(self, config: FumehoodConfig) -> None:
        super().__init__()
        with ExitStack() as stack:
            workspace = config.workspace or stack.enter_context(
                tempfile.TemporaryDirectory(prefix="fumehood-sample-")
            )
            options = config.model_dump(exclude={"workspace"})
            self.conversation = stack.enter_context(Conversation(workspace, **options))
            self._calls, self._stack = Calls(self.conversation), stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return FumehoodConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """A `config` that is a string names a policy file."""
        if config is None or isinstance(config, str):
            config = FumehoodConfig(policy=(config,) if config else ())
        if not isinstance(config, FumehoodConfig):
            raise TypeError("the sandbox's config must be a policy file or a FumehoodConfig")
        return {"default": await anyio.to_thread.run_sync(cls, config)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await anyio.to_thread.run_sync(environment.as_type(FumehoodSandbox).close)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,  # noqa: A002
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _check_user(user)
        stdin = input.encode() if isinstance(input, str) else input or b""
        most = Limits.MAX_EXEC_OUTPUT_SIZE
        done = await self._calls.in_thread(
            lambda c: c.shell(cmd, stdin=stdin, cwd=cwd, env=env, seconds=timeout, most=most)
        )
        result = done.result
        if result.outcome is Outcome.TIMEOUT:
            raise SandboxTimeoutError(result.message, done.stdout + done.stderr, reason="command")
        if result.outcome is Outcome.FAILED and result.status is None:
            raise SandboxUnavailableError(result.summary())
        if done.is_truncated:
            raise OutputLimitExceededError(
                Limits.MAX_EXEC_OUTPUT_SIZE_STR, done.stdout + done.stderr
            )
        if result.status == 126 and result.stderr.endswith(
            os.fsencode(f"{cmd[0]}: Permission denied\n")
        ):
            raise PermissionError(errno.EACCES, done.stderr.strip(), cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, done.stdout, done.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        _check_user(user)
        data = contents.encode() if isinstance(contents, str) else contents
        await self._calls.in_thread(lambda calls: files.write(calls, file, data))

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        _check_user(user)
        most = Limits.MAX_READ_FILE_SIZE
        try:
            data = await self._calls.in_thread(lambda calls: files.read(calls, file, most))
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(Limits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return data.decode() if text else data


def _check_user(user: str | None) -> None:
    if user not in (None, user_name(), str(os.geteuid())):
        raise SandboxUserUnsupportedError(f"a call runs as {user_name()}, and never as {user!r}")
