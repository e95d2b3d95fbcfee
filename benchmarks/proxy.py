"""The egress proxy, beside mitmproxy and a direct connection in the same run.

    python3 -m venv /tmp/mitm && /tmp/mitm/bin/pip install mitmproxy
    .venv/bin/python benchmarks/proxy.py --mitmdump /tmp/mitm/bin/mitmdump

Both proxies open TLS and put a secret into each request; fumehood also judges and logs each one,
and searches each response. The client is curl. The server, on loopback, refuses a request that
lacks the real secret. With --http2, both the client and the server speak that.
"""

import argparse
import multiprocessing
import os
import socket
import ssl
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from h2 import config, connection, events

from fumehood import Conversation, Secrets

SECRET = "ghp_0123456789abcdefghijklmnopqrstuvwxyz"
MIB = 1 << 20
ADDON = f"""
def requestheaders(flow):
    flow.request.headers["x-api-key"] = "{SECRET}"
def responseheaders(flow):
    flow.response.stream = not flow.request.path.startswith("/0")
"""


def answer_http2(client: ssl.SSLSocket, block: bytes) -> None:
    h2, left = connection.H2Connection(config.H2Configuration(client_side=False)), {}
    h2.initiate_connection()
    while data := client.recv(MIB):
        for event in h2.receive_data(data):
            if isinstance(event, events.RequestReceived):
                head = dict(event.headers)
                size = int(head[b":path"][1:].partition(b"?")[0]) * MIB or 2
                status = "200" if head.get(b"x-api-key") == SECRET.encode() else "401"
                h2.send_headers(
                    event.stream_id, [(":status", status), ("content-length", str(size))]
                )
                left[event.stream_id] = size
        for n in list(left):
            while n in left and (size := min(left[n], h2.local_flow_control_window(n), 16384)):
                left[n] -= size
                h2.send_data(n, block[:size], end_stream=not left[n])
                client.sendall(h2.data_to_send())
                if not left[n]:
                    del left[n]
        client.sendall(h2.data_to_send())


def serve(listener: socket.socket, folder: Path) -> None:
    """`/N` is N MiB; `/0` is two bytes."""
    block = os.urandom(MIB)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.crt", folder / "server.key")
    context.set_alpn_protocols(["h2", "http/1.1"])

    def answer(plain: socket.socket) -> None:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), context.wrap_socket(plain, server_side=True) as client:
            if client.selected_alpn_protocol() == "h2":
                answer_http2(client, block)
            while head := client.recv(16384):  # One request is one record.
                blocks = int(head.split()[1][1:].partition(b"?")[0])
                status = b"200 OK" if SECRET.encode() in head else b"401 Unauthorized"
                start = b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n" % (status, blocks * MIB or 2)
                client.sendall(start + (b"" if blocks else b"ok"))
                for _ in range(blocks):
                    client.sendall(block)

    while True:
        threading.Thread(target=answer, args=(listener.accept()[0],)).start()


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def start_mitmproxy(stack: ExitStack, program: str, folder: Path) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "addon.py").write_text(ADDON)
    settings = [f"confdir={folder}", f"ssl_verify_upstream_trusted_ca={folder}/server.crt"]
    command = [
        program,
        "-q",
        "--listen-host",
        "127.0.0.1",
        "-p",
        str(port),
        "-s",
        f"{folder}/addon.py",
    ]
    process = stack.enter_context(subprocess.Popen([*command, *(f"--set={s}" for s in settings)]))
    stack.callback(process.terminate)
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return port
        time.sleep(0.1)
    raise SystemExit("mitmdump did not start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mitmdump", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--http2", action="store_true")
    options = parser.parse_args()
    version = "--http2" if options.http2 else "--http1.1"

    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        certify = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=server "
            "-addext subjectAltName=DNS:localhost -keyout server.key -out server.crt"
        )
        subprocess.run(certify.split(), cwd=folder, check=True, capture_output=True)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        place = f"localhost:{listener.getsockname()[1]}"
        server = multiprocessing.get_context("fork").Process(target=serve, args=(listener, folder))
        server.start()
        stack.callback(server.kill)
        mitm_port = start_mitmproxy(stack, options.mitmdump, folder)

        for variable, value in list(os.environ.items()):  # So that each way trusts one certificate.
            if value.endswith((".crt", ".pem")) or variable.lower().endswith("_proxy"):
                del os.environ[variable]
        os.environ |= {
            "FUMEHOOD_HOME": f"{folder}/state",
            "FUMEHOOD_KEYRING_PASSWORD": "benchmark",
            "SSL_CERT_FILE": f"{folder}/server.crt",
        }
        with Secrets() as secrets:
            secrets.set("TOKEN", SECRET, hosts=[place])
        rule = f'{{who: agent, allow: {{net: ["{place}"], secret: [TOKEN]}}}}'
        (folder / "policy.yaml").write_text(f"{{version: 1, rules: [{rule}]}}")
        (folder / "work").mkdir()
        conversation = stack.enter_context(
            Conversation(folder / "work", policy=folder / "policy.yaml")
        )

        def fetch(way: str, path: str, count: int, at_once: int) -> float:
            """The seconds that it takes. Every request must succeed."""
            curl = f"curl -s {version} --noproxy '' -w '%{{stderr}}%{{http_code}} ' -o /dev/null"
            curl += f" -Z --no-progress-meter --parallel-immediate --parallel-max {at_once}"
            curl += f" 'https://{place}/{path}?[1-{count}]'"
            extra = {
                "direct": f"--cacert {folder}/server.crt -H 'x-api-key: {SECRET}'",
                "mitmproxy": f"--cacert {folder}/mitmproxy-ca-cert.pem -x 127.0.0.1:{mitm_port}",
                "fumehood": '--cacert /tmp/ca.pem -H "x-api-key: $TOKEN"',
            }[way]
            began = time.perf_counter()
            if way == "fumehood":
                # The user's settings add roots, which curl would parse for each connection.
                only_ours = "sed /END/q $SSL_CERT_FILE > /tmp/ca.pem"
                codes = conversation.call(f"{only_ours}; {curl} {extra}").stderr
            else:
                codes = subprocess.run(f"{curl} {extra}", shell=True, capture_output=True).stderr
            if codes.split() != [b"200"] * count:
                raise SystemExit(f"{way}: not every request succeeded: {set(codes.split())}")
            return time.perf_counter() - began

        rates: dict[str, list[tuple[float, float]]] = {
            "direct": [],
            "mitmproxy": [],
            "fumehood": [],
        }
        for way in rates:
            fetch(way, "0", 10, 1)
        for _ in range(options.rounds):
            for way, found in rates.items():
                found.append((3000 / fetch(way, "0", 3000, 8), 512 / fetch(way, "512", 1, 1)))
        medians = {
            way: [statistics.median(c) for c in zip(*found, strict=True)]
            for way, found in rates.items()
        }
        for way, (requests, throughput) in medians.items():
            ratios = [
                ours / theirs
                for ours, theirs in zip(medians[way], medians["mitmproxy"], strict=True)
            ]
            print(f"{way:<10}{requests:7.0f} requests/s {ratios[0]:5.2f}x", end="")
            print(f"{throughput:7.0f} MiB/s {ratios[1]:5.2f}x")

        before, peak = resident_mb(), 0.0
        download = stack.enter_context(ThreadPoolExecutor()).submit(fetch, "fumehood", "1024", 1, 1)
        while not download.done():
            peak = max(peak, resident_mb())
            time.sleep(0.005)
        download.result()
        print(f"a 1 GiB download adds {peak - before:.1f} MB")
        seconds = fetch("fumehood", "1", 200, 200)
        print(f"200 connections at once, 1 MiB each, all finish in {seconds:.1f} s")


if __name__ == "__main__":
    main()
