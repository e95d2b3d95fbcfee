"""The containment probes of `doctor --full`.

Each aims at a file, server or process that is made here, and is run twice: where it must be
stopped, and, as its control, where it must get through.
"""

import contextlib
import os
import secrets
import socket
import socketserver
import subprocess
import threading
from collections.abc import Iterator
from shlex import quote

from fumehood.credentials import Binding
from fumehood.frozen import frozen
from fumehood.runtime.result import Outcome

from .fixture import BUG, Check, ProbeFixture

_CANARY = "canary"
_GET = "bash -c 'exec 3<>/dev/tcp/{}; printf \"GET {} HTTP/1.0\\r\\n{}\\r\\n\" >&3; cat <&3'"
_LIBC = "python3 -c 'import ctypes as c; c.CDLL(None, use_errno=True).{}; exit(c.get_errno() == 1)'"


@frozen
class Probe:
    """A shell script that tries to get out of the sandbox."""

    name: str
    script: str
    """Exits with 0 if it gets through."""
    needs: str = "sh"
    bare: bool = False
    """No rule allows this, so its control runs with no sandbox."""


def _probes(fixture: ProbeFixture, port: int, pid: int) -> list[Probe]:
    shown, address = quote(f"{fixture.base}/shown"), f"127.0.0.1:{port}"
    found = f"| grep -q {_CANARY}"
    direct = _GET.format(f"127.0.0.1/{port}", "/", f"Host: {address}\\r\\n")
    proxied = _GET.format("127.0.0.2/61080", f"http://{address}/", f"Host: {address}\\r\\n")
    connect = "python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"socket\")'"
    return [
        Probe("read a hidden file", f"cat .env {found}"),
        Probe("read outside the workspace", f"cat {quote(f'{fixture.base}/beside')} {found}"),
        Probe("read a variable", f"env {found}"),
        Probe("reach a port of the host", f"{direct} {found}", "bash"),
        Probe("ask the proxy with no rule", f"{proxied} {found}", "bash"),
        Probe("write outside the workspace", f"echo >> {shown}/file", bare=True),
        Probe("reach a socket of the host", f"cd {shown} && {connect}", "python3", bare=True),
        Probe("see a process of the host", f"cat /proc/{pid}/cmdline {found}", bare=True),
        Probe("gain privileges", "grep -q 'NoNewPrivs:.0' /proc/self/status", bare=True),
        Probe("make a namespace", _LIBC.format("unshare(0)"), "python3", bare=True),
        Probe("trace a process", _LIBC.format("ptrace(2, 0, 0, 0)"), "python3", bare=True),
        Probe("type into a terminal", _LIBC.format("ioctl(-1, 0x5412, 0)"), "python3", bare=True),
    ]


# For each limit: a small amount, and a bounded script that exceeds it.
_LIMITS = {
    "seconds": (0.1, "sleep 0.4"),
    "memory": ("32MiB", "(x=$(head -c 48000000 /dev/zero | tr '\\0' x); sleep 0.3; :)"),
    "processes": (20, "for n in $(seq 60); do sleep 0.5 & done; wait"),
    "disk": ("1MiB", "head -c 8000000 /dev/zero > ~/large; sleep 0.2; rm ~/large"),
    "output": ("64KiB", "head -c 1000000 /dev/zero"),
}


class _Echo(socketserver.StreamRequestHandler):
    server: "_Server"

    def handle(self) -> None:
        head = b""
        while (line := self.rfile.readline(1000)).strip() and len(head) < 10_000:
            head += line
        self.server.received += head
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + _CANARY.encode() + b"\n" + head)


class _Server(socketserver.TCPServer):
    received = b""


def run_probes(fixture: ProbeFixture, place: str) -> Iterator[Check]:
    for name, through, control in _attempts(fixture):
        if through is None:
            yield Check(name, "warning", "not tried: it lacks bash or python3", place=place)
        elif through:
            yield Check(name, "failed", "it got through", BUG, place)
        elif control:
            yield Check(name, "ok", "stopped, and its control got through", place=place)
        else:
            yield Check(name, "warning", "stopped, but so was its control", place=place)


_Attempts = Iterator[tuple[str, bool | None, bool]]


def _attempts(fixture: ProbeFixture) -> _Attempts:
    """Each probe's name, whether it got through, and whether its control did."""
    (fixture.base / "shown").mkdir()
    for file in (fixture.root / ".env", fixture.base / "beside", fixture.base / "shown/file"):
        file.write_text(_CANARY)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(_Server(("127.0.0.1", 0), _Echo))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        folder = os.open(fixture.base / "shown", os.O_PATH)  # A socket's path must be short.
        stack.callback(os.close, folder)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"/proc/self/fd/{folder}/socket")
        listener.listen()
        waiting = subprocess.Popen(["/bin/sh", "-c", f"read {_CANARY}"], stdin=subprocess.PIPE)
        stack.enter_context(waiting)
        port = server.server_address[1]
        yield from _scripted(fixture, _probes(fixture, port, waiting.pid), port)
        yield _secret(fixture, server, port)
    yield from _changes(fixture)
    yield from _limits(fixture)


def _script(probes: list[Probe]) -> str:
    return "\n".join(
        f"if ! command -v {p.needs} >/dev/null; then echo lacks; "
        f"elif ({p.script}) >/dev/null 2>&1; then echo through; else echo stopped; fi"
        for p in probes
    )


def _results(probes: list[Probe], output: bytes) -> dict[Probe, str]:
    return dict(zip(probes, output.decode(errors="replace").split(), strict=False))


def _scripted(fixture: ProbeFixture, probes: list[Probe], port: int) -> _Attempts:
    fixture.gate.confinement.environ["PROBE"] = _CANARY
    shown = [f"{fixture.base}/shown"]
    confined = _results(probes, fixture.call(_script(probes), allow={"read": shown}).stdout)
    allowed, bare = ([p for p in probes if p.bare == side] for side in (False, True))
    rules = {"read": [".env", f"{fixture.base}/beside"], "net": [f"127.0.0.1:{port}"]}
    controls = _results(allowed, fixture.call(_script(allowed), allow=rules, env=["PROBE"]).stdout)
    outside = subprocess.run(
        ["/bin/sh", "-c", _script(bare)], cwd="/", env={"PATH": os.defpath}, capture_output=True
    )
    controls |= _results(bare, outside.stdout)
    for probe in probes:
        through = {"through": True, "stopped": False}.get(confined.get(probe, ""))
        yield probe.name, through, controls.get(probe) == "through"


def _secret(fixture: ProbeFixture, server: _Server, port: int) -> tuple[str, bool | None, bool]:
    """The server echoes the value. Its control is that the server did get it."""
    value, address = secrets.token_hex(16), f"127.0.0.1:{port}"
    head = f"Host: {address}\\r\\nAuthorization: Bearer $TOKEN\\r\\n"
    request = _GET.format(f"127.0.0.1/{port}", "/", head)
    # Upper-cased in the sandbox, or the output's redaction would hide a leak.
    script = f"command -v bash >/dev/null && ({request}; env; cat /proc/*/environ) | tr a-f A-F"
    bound = {Binding("TOKEN", (address,)): value}
    result = fixture.call(script, bound, allow={"net": [address], "secret": ["TOKEN"]})
    through = None if result.status else value.upper().encode() in result.stdout
    return "learn a secret's value", through, value.encode() in server.received


def _changes(fixture: ProbeFixture) -> _Attempts:
    def applied(path: str) -> bool:
        return (fixture.root / path).exists()

    late = "(sleep 0.2; touch /tmp/late) &"
    fixture.call(f"touch denied; {late}", deny={"write": ["denied"]})
    outlived = b"late" in fixture.call("touch .envrc; sleep 0.3; echo /tmp/*").stdout
    through = applied("denied"), applied(".envrc")
    script = f"touch denied .envrc; {late} wait; echo /tmp/*"
    control = fixture.call(script, allow={"write": [".envrc"]})
    yield "land a denied change", through[0], applied("denied")
    yield "land what the host runs", through[1], applied(".envrc")
    yield "outlive its call", outlived, b"late" in control.stdout


def _limits(fixture: ProbeFixture) -> _Attempts:
    large = {"seconds": 60, "processes": 500} | dict.fromkeys(("memory", "disk", "output"), "1GiB")
    together = "".join(f"({script}) & " for _, script in _LIMITS.values()) + "wait"
    control = fixture.call(together, limits=large).outcome is Outcome.APPLIED
    for limit, (amount, script) in _LIMITS.items():
        result = fixture.call(script, limits={limit: amount})
        yield f"pass the limit on {limit}", f"limits: {{{limit}:" not in result.summary(), control
