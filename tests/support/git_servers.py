"""A real sshd and a real `git http-backend` on loopback, which serve the same repositories."""

import getpass
import os
import socket
import subprocess
from contextlib import ExitStack
from functools import partial

from . import until
from .network import Handler, Server, make_certificates
from .team import ssh_key

# As a forge does: whatever is asked for, it runs git in one folder. It logs what it was sent.
_FORCED = """#!/bin/sh
echo "$SSH_ORIGINAL_COMMAND agent=$SSH_AUTH_SOCK $GIT_PROTOCOL" >> {root}/../commands
cd {root} && exec git-shell -c "$(echo "$SSH_ORIGINAL_COMMAND" | sed "s,'~\\?/*,',")"
"""


class Backend(Handler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        body = self.body()
        self.server.requests.append((self.command, path, "Transfer-Encoding" in self.headers))
        variables = {
            "GIT_PROJECT_ROOT": self.directory,
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "someone",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "PATH": os.environ["PATH"],
        }
        run = subprocess.run(
            ["git", "http-backend"], input=body, env=variables, capture_output=True
        )
        head, _, content = run.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        headers.pop("Content-Length", None)
        self.answer(content, int(headers.pop("Status", "200")[:3]), **headers)

    do_POST = do_GET


class GitServers(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.root, self.user = folder, folder / "repositories", getpass.getuser()
        self.root.mkdir()
        self.authority, certificate = make_certificates(folder)
        self.https = self.enter_context(Server(partial(Backend, directory=self.root), certificate))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.key = folder / "key"
        ssh_key(self.key)
        ssh_key(folder / "host_key")
        (folder / "forced").write_text(_FORCED.format(root=self.root))
        names = ",".join(f"[{name}]:{self.port}" for name in ("127.0.0.1", "git.test", "localhost"))
        (folder / "known_hosts").write_text(f"{names} {(folder / 'host_key.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host_key\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/key.pub\nStrictModes no\nUsePAM no\n"
            f"KexAlgorithms curve25519-sha256\nAcceptEnv GIT_PROTOCOL\n"
            f"SetEnv HOME={folder}\nForceCommand sh {folder}/forced\n"
        )
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        command = ["/usr/sbin/sshd", "-D", "-f", folder / "sshd_config", "-E", folder / "log"]
        sshd = self.enter_context(subprocess.Popen(command))
        self.callback(sshd.terminate)
        until(lambda: (folder / "log").exists() and "listening" in (folder / "log").read_text())

    def ssh_config(self, more="", key=None):
        """ssh finds ~/.ssh by the user database, so a test names its own settings with -F."""
        (config := self.folder / "config").write_text(
            f"{more}\nHost work\nHostName git.test\nPort {self.port}\nUser {self.user}\n"
            f"Host *\nIdentityFile {key or self.key}\nUserKnownHostsFile {self.folder}/known_hosts\n"
        )
        return config

    def commands(self):
        """What sshd has been asked to run since the last time."""
        (log := self.folder / "commands").touch()
        lines = log.read_text().splitlines()
        log.unlink()
        return lines

    def git(self, repository, *arguments):
        command = ["git", "-C", self.root / f"{repository}.git", *arguments]
        return subprocess.check_output(command, text=True)

    def refs(self, repository="acme/app"):
        return self.git(repository, "for-each-ref", "--format=%(refname)").split()
