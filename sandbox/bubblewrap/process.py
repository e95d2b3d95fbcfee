"""One bubblewrap process, from its start until nothing of its sandbox is alive.

Guarantees: the sandbox inherits no descriptor and no variable of ours; the command does not
begin until `release`; and when `close` returns, every process in the sandbox is dead.
"""

import contextlib
import os
import re
import shlex
import signal
import socket
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from ..base_system import channel_file
from ..errors import SetupError
from ..process.pipes import is_readable
from ..spec import RUNTIME

# Runs in the sandbox. Descriptor 3 is its control socket, and 4 is the command's standard error,
# kept apart from bubblewrap's; 8 is a file that will hold the command and its variables. It says
# S when the sandbox is ready, N for no such command, and L if processes are left over. A server
# `lingers`: after a command that succeeded, it waits for those, and sends them SIGTERM on Ctrl-C.
# The file says W if the working directory cannot be entered.
# If supervisor.c was built, that takes over once the command is found.
_STARTER = """
printf S >&3; read -r fumehood <&3 || exit 125
. /proc/self/fd/8; exec 8<&-
command -v -- "$1" >/dev/null || { printf N >&3; exit 127; }
[ -z "$fumehood_by" ] || exec "$fumehood_by" "$fumehood_job" "$fumehood_lingers" "$@"
trap : HUP INT QUIT TERM USR1 USR2
(exec "$@" 2>&4 3>&- 4>&-)
fumehood=$?
trap 'kill -s TERM -- -1' HUP INT QUIT TERM
while [ "$fumehood$fumehood_lingers" = 0yes ] && kill -s 0 -- -1; do sleep 0.25; done
kill -s 0 -- -1 && printf L >&3
exit $fumehood
"""
OWN_PROCESSES = 2
"""Processes in each sandbox that are not the command's: bubblewrap's init, and the starter."""
_ISOLATION = (
    *("--unshare-user", "--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts"),
    *("--unshare-cgroup-try", "--cap-drop", "ALL", "--die-with-parent", "--new-session"),
)
_INFO, _ARGUMENTS, _SECCOMP, _FIRST_FILE = 5, 6, 7, 9
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_SETUP_SECONDS = 120
_MOST_READS = 16
_CREDENTIALS = struct.Struct("iII")
_SUPERVISOR = f"{RUNTIME}/supervisor"
_JOB_MODES = {None: "none", True: "fg", False: "bg"}


@cache
def _built_supervisor() -> str | None:
    built = map(str, Path(__file__).parent.glob("_supervisor*.so"))
    return next((path for path in built if os.access(path, os.X_OK)), None)


def _memory_file(data: bytes) -> int:
    fd = os.memfd_create("fumehood")
    os.pwrite(fd, data, 0)
    return fd


class BubblewrapProcess:
    """A bubblewrap process whose starter script waits for the command."""

    def __init__(
        self,
        program: Sequence[str],
        arguments: Sequence[str],
        files: Mapping[str, bytes],
        seccomp: bytes,
        stdio: tuple[int, int, int],
    ) -> None:
        """It takes `stdio` over, and closes our copies."""
        options = [*_ISOLATION, "--info-fd", str(_INFO), "--seccomp", str(_SECCOMP)]
        if supervisor := _built_supervisor():
            files = {**files, **channel_file(_SUPERVISOR)}
        for number, (path, content) in enumerate(files.items(), _FIRST_FILE):
            options += ["--perms", "0555"] if content.startswith(b"#!") else []
            options += ["--file", str(number), path]
        if supervisor:
            options += ["--ro-bind", supervisor, _SUPERVISOR]
        encoded = os.fsencode("\0".join((*options, *arguments, "")))
        # On a pty of its own, the command needs it as its controlling terminal.
        starter = ["setsid", "-c"] if os.isatty(stdio[0]) else []
        starter += ["/bin/sh", "-c", _STARTER, "fumehood"]

        self._control, their_control = socket.socketpair()
        self._control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.control_fd, self._said = self._control.fileno(), b""
        self._errors, their_errors = os.pipe()
        self._info, their_info = os.pipe()
        data = [_memory_file(part) for part in (encoded, seccomp, b"", *files.values())]
        self._command = os.dup(data[2])
        theirs = [*stdio[:2], their_errors, their_control.detach(), stdio[2], their_info, *data]
        self.pid, self._init, self._mounts, self.fd = 0, -1, -1, -1
        self._outer: int | None = None
        try:
            self._outer = _spawn([*program, "--args", str(_ARGUMENTS), "--", *starter], theirs)
            self.fd = os.pidfd_open(self._outer)
            """Readable once the command has ended."""
        except BaseException:
            self.close()
            raise
        finally:
            for fd in theirs:
                os.close(fd)

    def await_namespaces(self) -> None:
        """Wait for the namespaces, which precede the mounts. On failure `await_setup` says why."""
        if is_readable(self._info, _SETUP_SECONDS * 1000):
            found = re.search(rb'"child-pid": *(\d+)', os.read(self._info, 4096))
            self.pid = int(found[1]) if found else 0

    def await_setup(self) -> int:
        """Returns the pid of the starter, from which all of the command will descend."""
        self._control.settimeout(_SETUP_SECONDS)
        try:
            said, sender, _, _ = self._control.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
        except TimeoutError:
            raise SetupError(f"bubblewrap did not start within {_SETUP_SECONDS} seconds") from None
        if said != b"S":
            raise SetupError(os.fsdecode(os.read(self._errors, 4096)).strip() or "no message")
        self._init = os.pidfd_open(self.pid)
        # Unmounting takes long. Held like this, it is left until `close`.
        self._mounts = os.open(f"/proc/{self.pid}/ns/mnt", os.O_RDONLY)
        return int(_CREDENTIALS.unpack(sender[0][2])[0])

    def release(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        *,
        cwd: str | None,
        lingers: bool,
        has_input: bool,
        in_foreground: bool | None,
    ) -> None:
        """`in_foreground` is None for a command that is no job."""
        variables = shlex.join(f"{name}={value}" for name, value in environment.items())
        with open(self._command, "wb", closefd=False) as file:
            if cwd:
                file.write(os.fsencode(f"cd {shlex.quote(cwd)} || {{ printf W >&3; exit 125; }}\n"))
            file.write(os.fsencode(f"command export {variables}\nset -- {shlex.join(argv)}\n"))
            if not has_input:
                file.write(b"exec </dev/null\n")
            if lingers:
                file.write(b"fumehood_lingers=yes\n")
            if self.is_supervised:
                mode = _JOB_MODES[in_foreground]
                file.write(f"fumehood_by={_SUPERVISOR} fumehood_job={mode}\n".encode())
        self._control.send(b"\n")
        self._control.setblocking(False)

    @property
    def is_supervised(self) -> bool:
        return _built_supervisor() is not None

    def order(self, letter: bytes) -> None:
        """To the supervisor, which may be dead or stopped."""
        if self.is_supervised:
            with contextlib.suppress(OSError):
                self._control.send(letter, socket.MSG_NOSIGNAL)

    def reports(self) -> bytes | None:
        """What the supervisor has said. None once it is gone."""
        try:
            said = self._control.recv(16)
        except OSError:
            return None
        self._said = bytes(letter for letter in b"NWL" if letter in self._said + said)
        return said or None

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._init, signal.SIGKILL)

    def finish(self) -> tuple[int, bytes]:
        """Ends whatever is left. Returns the command's status, and what the starter said."""
        if self._init >= 0:
            # bubblewrap exits before its sandbox is dead. Its init does not.
            self.kill()
            is_readable(self._init, None)
        elif self._outer is not None:
            os.kill(self._outer, signal.SIGKILL)
        status = 0
        if self._outer is not None:
            status = os.waitstatus_to_exitcode(os.waitpid(self._outer, 0)[1])
            self._outer = None
            self._control.setblocking(False)
            for _ in range(_MOST_READS):
                if self.reports() is None:
                    break
        return status if status >= 0 else 128 - status, self._said

    def close(self) -> None:
        self.finish()
        self._control.close()
        for fd in (self._errors, self._info, self._command, self._init, self._mounts, self.fd):
            if fd >= 0:
                os.close(fd)


def _spawn(command: list[str], descriptors: list[int]) -> int:
    """Start a program whose descriptors 0, 1, 2... are these, and which has no others."""
    free = max(*descriptors, len(descriptors)) + 1
    steps: list[tuple[int, ...]] = []
    for number, fd in enumerate(descriptors):
        steps.append((os.POSIX_SPAWN_DUP2, fd, free + number))
    for number in range(len(descriptors)):
        steps.append((os.POSIX_SPAWN_DUP2, free + number, number))
        steps.append((os.POSIX_SPAWN_CLOSE, free + number))
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if fd >= len(descriptors) and os.get_inheritable(fd):
                steps.append((os.POSIX_SPAWN_CLOSE, fd))
    return os.posix_spawn(
        command[0], command, {}, file_actions=steps, setsid=True, setsigdef=_SIGNALS, setsigmask=()
    )
