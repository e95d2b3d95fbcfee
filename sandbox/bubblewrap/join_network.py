"""Run as a script: make sockets inside a sandbox's network, and hand them out.

A process with threads cannot enter a user namespace, and none can leave one. So this small
process stays beside fumehood, and forks for each request. A request, on standard input, is the
network namespace's descriptor with one byte for each socket: its type, plus 128 for IPv6.
"""

import _socket
import ctypes
import fcntl
import os
import struct

_NS_GET_USERNS = 0xB701
_FAMILIES = (_socket.AF_INET, _socket.AF_INET6)
_RIGHTS = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS)


def _enter(libc: ctypes.CDLL, *namespaces: int) -> None:
    for namespace in namespaces:
        if libc.setns(namespace, 0) != 0:
            raise OSError(f"setns: {os.strerror(ctypes.get_errno())}")


def _answer(control: _socket.socket, libc: ctypes.CDLL, kinds: bytes, *namespaces: int) -> None:
    try:
        _enter(libc, *namespaces)
        listeners = [_socket.socket(_FAMILIES[kind >> 7], kind & 127) for kind in kinds]
        numbers = struct.pack(f"{len(listeners)}i", *(listener.fileno() for listener in listeners))
        control.sendmsg([b"ok"], [(*_RIGHTS, numbers)])
        for listener in listeners:
            listener.close()
    except OSError as error:
        control.send(str(error).encode())


def _main() -> None:
    control, libc = _socket.socket(fileno=0), ctypes.CDLL(None, use_errno=True)
    own = os.open("/proc/self/ns/net", os.O_RDONLY)
    can_return = libc.setns(own, 0) == 0  # Root can come and go with no fork.
    while True:
        request, rights, _, _ = control.recvmsg(65536, _socket.CMSG_LEN(4))
        if not request:
            os._exit(0)  # fumehood waits for this.
        (network,) = struct.unpack("i", rights[0][2])
        if can_return:
            _answer(control, libc, request, network)
            _enter(libc, own)
        elif child := os.fork():
            os.waitpid(child, 0)
        else:
            try:
                _answer(control, libc, request, fcntl.ioctl(network, _NS_GET_USERNS), network)
            finally:
                os._exit(0)
        os.close(network)


if __name__ == "__main__":
    try:  # noqa: SIM105 - importing contextlib would slow the start.
        _main()
    except ConnectionError:  # fumehood was killed in mid-request.
        pass
