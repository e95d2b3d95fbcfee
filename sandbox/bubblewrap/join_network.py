"""Run as a script: make sockets inside a sandbox's network, and hand them out.

A process with threads cannot enter a user namespace, and none can leave one. So this small
process stays beside fumehood, and forks for each request. A request, on standard input, is the
network namespace's descriptor with one byte for each socket: its type.
"""

import _socket
import ctypes
import fcntl
import os
import struct

_NS_GET_USERNS = 0xB701
_RIGHTS = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS)


def _sockets(libc: ctypes.CDLL, network: int, kinds: bytes) -> list[_socket.socket]:
    for namespace in (fcntl.ioctl(network, _NS_GET_USERNS), network):
        if libc.setns(namespace, 0) != 0:
            raise OSError(f"setns: {os.strerror(ctypes.get_errno())}")
    return [_socket.socket(type=kind) for kind in kinds]


def _main() -> None:
    line, libc = _socket.socket(fileno=0), ctypes.CDLL(None, use_errno=True)
    while True:
        request, rights, _, _ = line.recvmsg(65536, _socket.CMSG_LEN(4))
        if not request:
            os._exit(0)  # fumehood waits for this.
        (network,) = struct.unpack("i", rights[0][2])
        if (child := os.fork()) == 0:
            try:
                doors = _sockets(libc, network, request)
                numbers = struct.pack(f"{len(doors)}i", *(door.fileno() for door in doors))
                line.sendmsg([b"ok"], [(*_RIGHTS, numbers)])
            except OSError as error:
                line.send(str(error).encode())
            finally:
                os._exit(0)
        os.close(network)
        os.waitpid(child, 0)


if __name__ == "__main__":
    _main()
