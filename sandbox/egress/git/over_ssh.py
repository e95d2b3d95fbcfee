"""Git over SSH: the user's own ssh runs outside, and only git's protocol crosses the channel.

Guarantees: the host that is judged is the one that the user's settings lead to, and unless those
name a proxy, ssh is handed a connection to an address that was checked. It logs in only once that
is allowed. No byte of a push reaches the server before all its commands are allowed.
"""

import asyncio
import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..channel import Channel
from ..contract import AllowedRequest, Outbound, RefusedError, host_and_port
from ..naming import parse_host
from ..stream import ByteStream, in_thread, pump
from .held_input import HeldInput
from .push import has_pack, read_push
from .request import GitRequest, SshLogin
from .ssh_command import SshCall, SshProgram, SshSettings, in_workspace

_MAX_TEXT = 1 << 16
_SSH_FAILED = 255
_HINTS = {
    b"Host key verification failed": "the host key of {host} is unknown or has changed; "
    "check it with `{login}` outside",
    b"Permission denied (": "{host} accepted none of your SSH keys; one with a passphrase "
    "must be in your agent: run `ssh-add` outside",
}


class _Process:
    """ssh, with no terminal to prompt on. It and its helpers end with the block."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        self._streams = self.stdin, self.stdout, self.stderr = tuple(map(ByteStream, ours))
        with theirs[0] as stdin, theirs[1] as stdout, theirs[2] as stderr:
            self._process = subprocess.Popen(
                command,
                stdin=stdin.fileno(),
                stdout=stdout.fileno(),
                stderr=stderr.fileno(),
                cwd="/",
                env=environment,
                start_new_session=True,
            )

    def __enter__(self) -> "_Process":
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        self._process.wait()
        for stream in self._streams:
            stream.close()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):  # It is not reaped yet, so the id is its own.
            os.killpg(self._process.pid, signal.SIGKILL)

    async def status(self) -> int:
        wait = partial(os.waitid, os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        ended = await in_thread(wait)
        self._kill()
        return ended.si_status if ended and ended.si_code == os.CLD_EXITED else _SSH_FAILED


async def serve(
    channel: Channel, call: SshCall, ssh: SshProgram, check_alias: Callable[[Outbound], None]
) -> int:
    """`check_alias` may refuse the request as it is written, before any setting is looked at."""
    dialer = channel.dialer
    git = GitRequest("list" if call.service == "receive-pack" else "fetch", call.path)
    as_written = replace(git, ssh=SshLogin(call.user or "", call.host, has_credentials=False))
    check_alias(out := Outbound(*_place(call.host, call.port or "22"), git=as_written))
    if ssh.passes_names_on and (call.port or call.host not in ssh.aliases):
        await dialer.admit(out)
    settings = await _settings(call, ssh, dialer.egress.timeout)
    if settings.is_proxied and ssh.steered_proxy:  # It may be that of a jump host.
        raise in_workspace(ssh.steered_proxy)
    host, port = _place(settings.host, settings.port)
    login = SshLogin(
        settings.user, call.host, ssh.is_custom or settings.has_credentials(ssh.environment)
    )
    git, named = replace(git, ssh=login), [(b"User", os.fsencode(login.user))]
    out = Outbound(host, port, None, os.fsencode(call.path), named, git=git)
    allowed = await dialer.admit(out)
    options = [] if login.has_credentials else ["-oPreferredAuthentications=none"]
    with contextlib.ExitStack() as stack:
        if settings.is_proxied:
            await dialer.check_proxied(host, port)
        else:
            connection = stack.enter_context(await dialer.dial_directly(host, port))
            options += stack.enter_context(_handing_over(connection))
        dialer.authorizer.sending(out, allowed)
        environment = {**ssh.environment, "GIT_PROTOCOL": call.protocol}
        process = stack.enter_context(
            _Process([*ssh.command, *call.arguments(*options)], environment)
        )
        status, errors = await _relay(channel, process, out, git, allowed)
    for sign, hint in _HINTS.items() if status == _SSH_FAILED else ():
        if sign in errors:
            words = ["ssh -T", *(["-p", call.port] if call.port else [])]
            words.append(f"{call.user}@{call.host}" if call.user else call.host)
            raise RefusedError(502, hint.format(host=host, login=" ".join(words)))
    return status


def _place(host: str, port: str) -> tuple[str, int]:
    return parse_host(f"{host_and_port(host, 0, [0])}:{port}".encode(), 22)


async def _settings(call: SshCall, ssh: SshProgram, timeout: float) -> SshSettings:
    with _Process([*ssh.command, *call.arguments("-G")], ssh.environment) as process:
        await process.stdin.finish()
        try:
            async with asyncio.timeout(timeout):
                listing, errors, status = await asyncio.gather(
                    _text_of(process.stdout), _text_of(process.stderr), process.status()
                )
        except TimeoutError:
            raise RefusedError(504, "`ssh -G` took too long to read your settings") from None
    if status:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise RefusedError(502, f"your ssh cannot read its settings: {cause}")
    return SshSettings(os.fsdecode(listing))


async def _text_of(stream: ByteStream) -> bytes:
    text = b""
    while data := await stream.receive():
        text = (text + data)[:_MAX_TEXT]
    return text


@contextlib.contextmanager
def _handing_over(connection: socket.socket) -> Iterator[list[str]]:
    """The options with which ssh takes this connection. It closes what it inherits."""
    loop = asyncio.get_running_loop()
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:

        def hand_over() -> None:
            loop.remove_reader(listener)
            with listener.accept()[0] as taker, connection:
                socket.send_fds(taker, [b"\0"], [connection.fileno()])

        fd = os.open(folder, os.O_PATH)  # A socket's own path may have 107 bytes.
        try:
            listener.bind(path := f"/proc/{os.getpid()}/fd/{fd}/socket")
            listener.listen()
            loop.add_reader(listener, hand_over)
            script = str(Path(__file__).with_name("hand_over.py"))
            command = shlex.join([sys.executable, "-I", "-S", script, path]).replace("%", "%%")
            yield [f"-oProxyCommand={command}", "-oProxyUseFdpass=yes"]
        finally:
            loop.remove_reader(listener)
            os.close(fd)


async def _relay(
    channel: Channel, process: _Process, out: Outbound, git: GitRequest, allowed: AllowedRequest
) -> tuple[int, bytes]:
    """Returns ssh's exit status, and the end of its stderr."""

    async def upload() -> None:
        checked = allowed.checked
        if git.kind == "list":
            if not (first := await channel.stdin.receive()):
                return await process.stdin.finish()
            channel.stdin.unread(first)
            push = await read_push(source := HeldInput(channel.stdin.receive), git)
            if push.updates:
                checked = (await channel.dialer.admit(replace(out, git=push))).checked
            await process.stdin.send(checked(bytes(source.held)))
            if not has_pack(push):
                return await process.stdin.finish()
        return await pump(channel.stdin, process.stdin, checked)

    async def download(stream: ByteStream, fd: int) -> bytes:
        end = b""
        while data := await stream.receive():
            await channel.write(data, fd)
            end = (end + data[-1024:])[-1024:]
        return end

    uploading = asyncio.create_task(upload())
    ending = asyncio.gather(
        process.status(), download(process.stdout, 1), download(process.stderr, 2)
    )
    try:
        await asyncio.wait((uploading, ending), return_when=asyncio.FIRST_COMPLETED)
        if uploading.done():
            with contextlib.suppress(BrokenPipeError):  # The server's answer may say why.
                uploading.result()
        status, _, errors = await ending
        return status, errors
    finally:
        uploading.cancel()
        ending.cancel()
        await asyncio.gather(uploading, ending, return_exceptions=True)
