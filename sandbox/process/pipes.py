"""The pipes, or the pty, between fumehood and a command.

The command never has a descriptor of the caller's, which could be opened again through /proc,
for writing too.
"""

import array
import fcntl
import os
import select
import socket
import sys
import termios

_BLOCK = 1 << 16


def is_readable(fd: int, milliseconds: int | None = 0) -> bool:
    waiter = select.poll()
    waiter.register(fd, select.POLLIN)
    return bool(waiter.poll(milliseconds))


def waiting_bytes(fd: int) -> int:
    return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)


def read_block(fd: int, most: int = _BLOCK) -> bytes | None:
    """Empty at the end, and None if there is nothing just now."""
    try:
        return os.read(fd, most)
    except BlockingIOError:
        return None
    except OSError:  # How a pty ends.
        return b""


def receive_sockets(control: socket.socket, most: int) -> tuple[bytes, list[socket.socket]]:
    """Unlike `socket.recv_fds`, it leaves no moment in which a new sandbox would inherit them."""
    fds = array.array("i")
    room = socket.CMSG_LEN(most * fds.itemsize)
    data, rights, _, _ = control.recvmsg(4096, room, socket.MSG_CMSG_CLOEXEC)
    fds.frombytes(b"".join(part for _, _, part in rights))
    return data, [socket.socket(fileno=fd) for fd in fds]


class Pipes:
    """Both ends of a command's stdin, stdout and stderr."""

    def __init__(self, *, pty: bool, merged: bool) -> None:
        self.terminal: int | None = None
        self.has_input = True
        """If not, the command gets /dev/null. `rg` and others take any pipe for their input."""
        if pty:
            self.terminal, their_in = os.openpty()
            self.input, out = os.dup(self.terminal), os.dup(self.terminal)
            their_out = os.dup(their_in)
        else:
            (their_in, self.input), (out, their_out) = os.pipe(), os.pipe()
        err, their_err = (None, os.dup(their_out)) if merged else os.pipe()
        self.outputs = (out,) if err is None else (out, err)
        self.theirs = (their_in, their_out, their_err)
        self._open = {self.input, *self.outputs, *self.theirs}
        self._unread = None if pty else os.dup(their_in)
        self._open |= {fd for fd in (self.terminal, self._unread) if fd is not None}
        for fd in (self.input, *self.outputs):
            os.set_blocking(fd, False)

    def unread(self) -> int:
        """How much input still lies in its pipe."""
        return 0 if self._unread is None else waiting_bytes(self._unread)

    def hides_input(self) -> bool:
        """Whether the command's terminal is set to read a line without echo, as for a password."""
        if self.terminal is None:
            return False
        modes = termios.tcgetattr(self.terminal)[3]
        return bool(modes & termios.ICANON and not modes & termios.ECHO)

    def hand_over(self) -> tuple[int, int, int]:
        """Return the command's ends, which the caller must now close."""
        self._open.difference_update(self.theirs)
        return self.theirs

    def close_fd(self, fd: int) -> None:
        self._open.remove(fd)
        os.close(fd)

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())
