"""A plain TCP tunnel's throughput each way, beside a direct connection's in the same run.

    .venv/bin/python benchmarks/tunnel.py [--mib 4096] [--rounds 5]

The client has no proxy setting, and the server, on loopback, speaks first. The client times the
transfer itself, so the start of a call is left out.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from fumehood import Conversation

MIB = 1 << 20
CLIENT = """
import os, socket, sys, time
port, way, size = int(sys.argv[1]), sys.argv[2].encode(), int(sys.argv[3]) << 20
server, block = socket.create_connection(("127.0.0.1", port)), bytearray(os.urandom(1 << 20))
assert server.recv(1) == b"+"
began, done = time.perf_counter(), 0
server.sendall(way[:1] + (size >> 20).to_bytes(4, "big"))
if way == b"upload":
    for _ in range(size >> 20):
        server.sendall(block)
    server.shutdown(socket.SHUT_WR)
    done = int(server.recv(20))
else:
    while count := server.recv_into(block):
        done += count
assert done == size
print((size >> 20) / (time.perf_counter() - began))
"""


def serve(listener: socket.socket) -> None:
    block = bytearray(os.urandom(MIB))
    while True:
        with listener.accept()[0] as client:
            client.sendall(b"+")
            request, done = client.recv(5, socket.MSG_WAITALL), 0
            if request.startswith(b"u"):
                while count := client.recv_into(block):
                    done += count
                client.sendall(b"%d" % done)
            else:
                for _ in range(int.from_bytes(request[1:])):
                    client.sendall(block)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        port = listener.getsockname()[1]
        server = multiprocessing.get_context("fork").Process(target=serve, args=(listener,))
        server.start()
        stack.callback(server.kill)
        os.environ["FUMEHOOD_HOME"] = f"{folder}/state"
        rule = f'{{who: agent, allow: {{net: ["127.0.0.1:{port}"]}}}}'
        (policy := folder / "policy.yaml").write_text(f"{{version: 1, rules: [{rule}]}}")
        (folder / "work").mkdir()
        conversation = stack.enter_context(Conversation(folder / "work", policy=policy))

        for way in ("download", "upload"):
            command = ["python3", "-c", CLIENT, str(port), way, str(options.mib)]
            pairs = [
                (float(subprocess.check_output(command)), float(conversation.call(command).stdout))
                for _ in range(options.rounds)
            ]
            direct, tunnel = map(statistics.median, zip(*pairs, strict=True))
            print(f"{way:<9} direct {direct:6.0f} MiB/s, fumehood {tunnel:6.0f} MiB/s", end="")
            print(f" {tunnel / direct:5.2f}x")


if __name__ == "__main__":
    main()
