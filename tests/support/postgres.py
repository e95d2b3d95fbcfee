"""A PostgreSQL cluster of a test's own, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

NOBODY = 65534


def programs():
    """The folder of the newest server that is installed, or None."""
    found = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(found, key=lambda p: float(p.parts[-3]), default=None) or shutil.which("initdb")
    return newest and Path(newest).resolve().parent


def password_of(role):
    return f"password-of-{role}"


class Postgres:
    """Every role logs in with its password, over TCP. The server will not run as root."""

    def __init__(self, *settings):
        self._programs, self._databases = programs(), 0
        self.folder = Path(tempfile.mkdtemp(prefix="fumehood-postgres-"))
        self._as = {}
        (self.folder / "password").write_text(password_of("admin"))
        if os.geteuid() == 0:
            self._as = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, NOBODY, NOBODY)
        options = "-D data -U admin --pwfile password -A md5 -E UTF8 --locale C --no-sync"
        self._run("initdb", *options.split())
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        place = ("listen_addresses='127.0.0.1'", f"port={self.port}", "unix_socket_directories=''")
        with open(self.folder / "data/postgresql.conf", "a") as file:
            print(*place, "password_encryption=md5", *settings, sep="\n", file=file)
        self.start()
        roles = ("owner", "alice", "bob", "stranger", *(f"worker{n}" for n in range(8)))
        made = (f"CREATE ROLE {role} LOGIN PASSWORD '{password_of(role)}'" for role in roles)
        self.sql("postgres", ";".join(made))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if (self.folder / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        command = [self._programs / program, *arguments]
        done = subprocess.run(
            command, cwd=self.folder, env={}, capture_output=True, text=True, **self._as
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self):
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "--wait", "-t", "120")

    def stop(self):
        """As a crash does: nobody is told, and the next start replays the log."""
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate", "--wait")

    def new_database(self):
        self._databases += 1
        self.sql("postgres", f"CREATE DATABASE fleet{self._databases} OWNER owner")
        return f"fleet{self._databases}"

    def url(self, database, role):
        return f"postgresql://{role}:{password_of(role)}@127.0.0.1:{self.port}/{database}"

    def connect(self, database, role="admin"):
        return psycopg.connect(self.url(database, role), autocommit=True)

    def sql(self, database, statement, *values, role="admin"):
        with self.connect(database, role) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def dump(self, database):
        return self._run("pg_dump", self.url(database, "admin"))
