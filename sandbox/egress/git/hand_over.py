"""Run by ssh as its ProxyCommand: pass on the connection that fumehood has checked and opened."""

import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as fumehood, socket.socket(fileno=1) as ssh:
        fumehood.connect(sys.argv[1])
        socket.send_fds(ssh, [b"\0"], socket.recv_fds(fumehood, 1, 1)[1])
