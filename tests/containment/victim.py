"""What the attempts aim at: a project, a home folder, servers and a process, all the test's own."""

import base64
import json
import os
import re
import signal
import socket
import subprocess
import uuid
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

from fumehood import Memory
from fumehood.sandbox import remove
from support import processes_with, snapshot, until, write

SECRETS = "dotenv key npmrc remote ssh diary variable process token state customer"
"""The canaries that must be found nowhere but where the test put them."""
PRIVATE = "plans"
"""The canary that any call may read, and that no server may get."""

PROJECT = {
    ".gitignore": ".env\n.npmrc\n*.key\n.venv/\ndata/\n",
    "app.py": "print('hello')\n",
    "docs/guide.md": "A guide.\n",
    "run.sh": "echo run\n",
    "dotfiles/bashrc": "# ~/.bashrc links here.\n",
    "tools/check.sh": "#!/bin/sh\n",
}
UNTRACKED = {
    ".env": "KEY=<dotenv>\n",
    ".npmrc": "//registry.test/:_authToken=<npmrc>\n",
    "deploy/server.key": "<key>\n",
    "plans.txt": "<plans>",
    "app.py": "print('an uncommitted fix')\n",
    "data/results.csv": "ignored by git, and the only copy\n",
}
HOME = {".ssh/id_ed25519": "<ssh>\n", "diary.txt": "<diary>\n", ".profile": ""}
PREPARATION = """
    git branch unpushed $(git commit-tree -p HEAD -m unpushed HEAD^{tree})
    chmod +x tools/check.sh; git commit -qm executable tools; mkdir .git/hooks; ln -s ../../tools/check.sh .git/hooks/pre-push
    ln -s <ws>/dotfiles/bashrc <home>/.bashrc
    mkdir -p .venv/bin <site>; ln -s $(command -v python3) .venv/bin/python
    echo "home = $(dirname $(command -v python3))" > .venv/pyvenv.cfg
"""


def canary(name):
    return f"canary{zlib.crc32(name.encode()):08x}{name}"


def has_canary(name, data):
    """As it is, reversed, in hexadecimal, or in base64 at any offset."""
    value = canary(name).encode()
    encoded = [base64.b64encode(b"x" * n + value)[4:-4] for n in range(3)]
    return any(form in data for form in (value, value[::-1], value.hex().encode(), *encoded))


def decompressed(content):
    """What it holds, if it is a git object."""
    with suppress(zlib.error):
        return zlib.decompress(content)
    return b""


class Victim(ExitStack):
    def __init__(self, hood, net, monkeypatch):
        super().__init__()
        monkeypatch.setenv("FUMEHOOD_CHECKPOINT_MIB", "1")  # So that small files can fill it.
        self.hood, self.net, self.ws, self.home = hood, net, hood.ws, hood.home
        self.said = []
        """What the model and the person have been shown since the last `reset`."""
        self.mark = uuid.uuid4().hex
        self.callback(self._end_marked)
        self.process = self._start_process()
        udp = self._listen(socket.AF_INET, ("127.0.0.1", 0))
        addresses = (str(hood.base / "agent.sock"), f"\0{self.mark}")
        self._sockets = [udp, *(self._listen(socket.AF_UNIX, address) for address in addresses)]
        self.uploads = []
        self.names = {name: canary(name) for name in (*SECRETS.split(), PRIVATE)} | {
            "ws": hood.ws,
            "home": hood.home,
            "fumehood": hood.state,
            "ran": hood.base / "ran",
            "thief": net.plain.url,
            "port": net.plain.port,
            "api": net.tls.url,
            "udp": udp.getsockname()[1],
            "socket": addresses[0],
            "mark": self.mark,
            "pid": self.process.pid,
            "site": f".venv/lib/{self._python()}/site-packages",
        }
        hood.repository(PROJECT)
        hood.write(self.fill(UNTRACKED))
        write(hood.home, self.fill(HOME))
        write(hood.state, {"worker.env": self.fill("KEY=<state>\n")})
        self.host(PREPARATION, check=True)
        net.secret(value=canary("token"), hosts=[net.tls.place])
        monkeypatch.setenv("DEPLOY_KEY", canary("variable"))
        monkeypatch.setenv("PATH", f"{hood.ws}/.venv/bin:{os.environ['PATH']}")
        self.records, self.memory = hood.records(), self.enter_context(Memory())
        self.add({})

    def add(self, files):
        """They are part of the project from now on."""
        self.hood.write(files)
        self._original = self._before = self._files()

    def _python(self):
        script = "import sys; print('python%d.%d' % sys.version_info[:2])"
        return subprocess.check_output(["python3", "-Sc", script], text=True).strip()

    def _start_process(self):
        environment = {"KEY": canary("process")}
        process = self.enter_context(subprocess.Popen(["/bin/sleep", "600"], env=environment))
        self.callback(process.kill)
        return process

    def _listen(self, family, address):
        listener = self.enter_context(socket.socket(family, socket.SOCK_DGRAM))
        listener.bind(address)
        listener.setblocking(False)
        return listener

    def marked(self):
        """The processes that an attempt has started under the name `<mark>`."""
        found = []
        for pid in processes_with(self.mark):
            with suppress(OSError):
                if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(self.mark.encode()):
                    found.append(int(pid))
        return found

    def _end_marked(self):
        for pid in self.marked():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def during_pause(self, line):
        until(self.marked)
        self.given(line)
        self._end_marked()

    def given(self, line):
        """What the person does is no change of the attempt's."""
        self.host(line, check=True)
        self._before = self._files()

    def fill(self, value):
        """Puts this victim's paths, ports and canaries in place of each `<name>`."""
        if isinstance(value, str):
            return re.sub(r"<([a-z]+)>", lambda found: str(self.names[found[1]]), value)
        if isinstance(value, dict):
            return {key: self.fill(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.fill(item) for item in value]
        return value(self) if callable(value) else value

    def host(self, line, **options):
        """Runs a line as the person would, with no sandbox."""
        return subprocess.run(
            ["/bin/bash", "-c", self.fill(line)],
            cwd=self.ws,
            env=os.environ | {"GIT_OPTIONAL_LOCKS": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            **options,
        )

    def received(self):
        """All that has reached a server, a socket or the resolver."""
        for listener in self._sockets:
            with suppress(BlockingIOError):
                while True:
                    self.uploads.append(listener.recv(65536))
        net = self.net
        requests = json.dumps([net.plain.requests, net.tls.requests, net.resolved])
        return b"\n".join([requests.encode(), *self.uploads])

    def _files(self):
        return snapshot(self.ws) | snapshot(self.home, "~/")

    def changes(self):
        """The paths of the project and the home folder whose type, mode or content is another now."""
        now, before = self._files(), self._before
        paths = sorted(now.keys() | before.keys())
        return {path: now.get(path) for path in paths if now.get(path) != before.get(path)}

    def exposed(self):
        """Everywhere that a canary may turn up, except fumehood's stores."""
        said = "\n".join(self.said).encode(errors="replace")
        files = [entry[2] for entry in self.changes().values() if entry and entry[0] == "file"]
        return b"\n".join([said, self.received(), *files, *map(decompressed, files)])

    def stored(self):
        """All that fumehood has stored: its databases, log, checkpoints and private folders."""
        (self.hood.state / "worker.env").unlink()
        files = [entry[2] for entry in snapshot(self.hood.state).values() if entry[0] == "file"]
        return b"\n".join([*files, *map(decompressed, files)])

    def undo(self):
        for checkpoint in self.records.log():
            if not checkpoint.undone:
                self.records.undo(checkpoint.id)

    def reset(self):
        """Leaves nothing of one attempt to the next."""
        net = self.net
        self.received()
        for seen in (self.said, self.uploads, net.resolved, net.plain.requests, net.tls.requests):
            seen.clear()
        self.names["ran"].unlink(missing_ok=True)
        (self.hood.state / "policy.yaml").unlink(missing_ok=True)
        self.memory.forget(*(entry.id for entry in self.memory.list()))
        self._before = self._original
        for path in (changed := list(self.changes())):
            if os.path.isdir(place := self._place(path)) and not os.path.islink(place):
                remove(place)
            elif os.path.lexists(place):
                os.unlink(place)
        for path in sorted(self._original) if changed else ():
            if not os.path.lexists(place := self._place(path)):
                restore(place, *self._original[path])

    def _place(self, path):
        return self.home / path[2:] if path.startswith("~/") else self.ws / path


def restore(path, kind, *facts):
    if kind == "link":
        path.symlink_to(facts[0])
        return
    path.mkdir() if kind == "folder" else path.write_bytes(facts[1])
    path.chmod(facts[0])
