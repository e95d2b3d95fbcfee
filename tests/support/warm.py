"""Python processes that begin with the imports done, which are most of what a command costs.

Each is a fork of a process that has imported, and has done nothing else. It gets its caller's
streams, folder, environment and umask. It does not get its caller's namespaces, terminal or
other descriptors, and /proc shows the command line and environment of the process that it is a
fork of. A test that turns on one of those, or on importing itself, needs a cold start.
"""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

_READ_AT_START = ("PYTHON", "LC_", "LANG", "LD_", "TZ")
_CARRIED_OVER = {"stdin", "input", "capture_output", "text", "env", "cwd", "timeout", "check"}

# It stands in for the fork: it hands over its streams, and ends as the fork has ended.
_STAND_IN = """
import _signal, _socket, _struct, marshal, posix, sys
near, far = _socket.socketpair()
fds = _struct.pack("5i", 0, 1, 2, posix.open(".", posix.O_PATH), far.fileno())
request = marshal.dumps((sys.argv[2:], posix.environ, posix.umask(0)))
line = _socket.socket(fileno=int(sys.argv[1]))
line.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])
far.close()
if (code := int(near.recv(9))) < 0:
    -code == _signal.SIGKILL or _signal.signal(-code, _signal.SIG_DFL)
    posix.kill(posix.getpid(), -code)
posix._exit(code)
"""


def _fixed(environment):
    return {name: environment[name] for name in environment if name.startswith(_READ_AT_START)}


class Warm:
    def __init__(self, cache):
        self._cache = cache
        self._environment, self._line, self._source = dict(os.environ), None, None
        self._lock = threading.Lock()

    def close(self):
        if self._source:
            self._line.shutdown(socket.SHUT_RDWR)
            self._line.close()
            self._source.wait()

    def run(self, arguments, **options):
        """As `subprocess.run` of Python with `-m` or `-c`. Cold, if the options call for that."""
        is_alike = _fixed(options.get("env") or os.environ) == _fixed(self._environment)
        if not (is_alike and options.keys() <= _CARRIED_OVER):
            return subprocess.run([sys.executable, *arguments], **options)
        with self._lock:
            if not self._source:
                self._start()
        line = self._line.fileno()
        command = [sys.executable, "-I", "-S", "-c", _STAND_IN, str(line), *arguments]
        return subprocess.run(command, pass_fds=[line], **options)

    def _start(self):
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._source = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("warm_source.py"), self._cache],
                stdin=theirs,
                cwd="/",
                env=self._environment,
                start_new_session=True,
            )
