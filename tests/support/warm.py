"""Python processes that begin with the imports done, which are most of what a command costs.

Each is a fork of a process that has imported, and has done nothing else. It gets its caller's
streams, folder, environment and umask. It does not get its caller's namespaces, terminal or
other descriptors, and /proc shows the command line and environment of the process that it is a
fork of. A test that turns on one of those, or on importing itself, needs a cold start.
"""

import marshal
import os
import re
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path

_READ_AT_START = ("PYTHON", "LC_", "LANG", "LD_", "TZ")
_CARRIED_OVER = {"stdin", "stdout", "stderr", "text", "env", "cwd"}
# These commands are forks of a second process, which has imported the large libraries too.
_WITH_LIBRARIES = {"chat", "fleet", "job", "jobs", "run", "schedule", "worker", "workflow"}


def _fixed(environment):
    return {name: environment[name] for name in environment if name.startswith(_READ_AT_START)}


class Fork(subprocess.Popen):
    """The process at the other end of `line` makes it, and reports its id and then its end."""

    def __init__(self, line, arguments, **options):
        self._line = line
        super().__init__(arguments, **options)

    def _execute_child(self, arguments, *more):
        (cwd, env), pipes = more[4:6], more[9:15]
        streams = [n if fd == -1 else fd for n, fd in enumerate((pipes[0], pipes[3], pipes[5]))]
        variables = dict(os.environb if env is None else (map(os.fsencode, v) for v in env.items()))
        umask = int(re.search(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes())[1], 8)
        request = marshal.dumps((list(map(os.fspath, arguments)), variables, umask))
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            folder = os.open(cwd or ".", os.O_PATH)
            socket.send_fds(self._line, [request], [*streams, folder, theirs.fileno()])
            os.close(folder)
        self._close_pipe_fds(*pipes)
        self.pid = int(self._reports.recv(20))

    def _try_wait(self, flags):
        if flags and not select.select([self._reports], [], [], 0)[0]:
            return 0, 0
        with self._reports:
            return self.pid, int(self._reports.recv(20))

    def poll(self):
        try:
            return self.wait(0)
        except subprocess.TimeoutExpired:
            return None


class Warm:
    def __init__(self, cache):
        self._cache, self._environment = cache, dict(os.environ)
        self._sources, self._lock = {}, threading.Lock()

    def close(self):
        for line, source in self._sources.values():
            line.shutdown(socket.SHUT_RDWR)
            line.close()
            source.wait()

    def start(self, arguments, **options):
        """As `subprocess.Popen` of Python with `-m` or `-c`. Cold, if the options call for that."""
        is_alike = _fixed(options.get("env") or os.environ) == _fixed(self._environment)
        if not (is_alike and options.keys() <= _CARRIED_OVER):
            return subprocess.Popen([sys.executable, *arguments], **options)
        kind = "all" if _WITH_LIBRARIES.intersection(arguments[2:3]) else "own"
        with self._lock:
            if kind not in self._sources:
                self._sources[kind] = self._start_source(kind)
        return Fork(self._sources[kind][0], arguments, **options)

    def run(self, arguments, *, capture_output=False, timeout=None, check=False, **options):
        """As `subprocess.run`."""
        if (given := options.pop("input", None)) is not None:
            options["stdin"] = subprocess.PIPE
        if capture_output:
            options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self.start(arguments, **options) as process:
            try:
                said = process.communicate(given, timeout)
            finally:
                process.kill()
        done = subprocess.CompletedProcess(arguments, process.returncode, *said)
        if check:
            done.check_returncode()
        return done

    def _start_source(self, kind):
        line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        script = Path(__file__).with_name("warm_source.py")
        with theirs:
            return line, subprocess.Popen(
                [sys.executable, "-P", script, self._cache, kind],
                stdin=theirs,
                cwd="/",
                env=self._environment,
                start_new_session=True,
            )
