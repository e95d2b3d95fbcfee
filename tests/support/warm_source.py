"""Run as a script: the process that `warm.py` has forked, once for each request."""

import atexit
import contextlib
import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys
from importlib import import_module
from pathlib import Path

# None of them looks at the environment as it is imported. GitPython does, so each fork imports that.
LIBRARIES = "casbin gitdb pyseccomp rich.console yaml"
LARGE = "anthropic botocore dbos mcp openai opentelemetry psycopg sqlalchemy"
NEVER = "bs4 deepagents git inspect_ai markdownify pydantic_ai"


def import_all(without):
    """Every module of fumehood that can do without those libraries."""
    for name in LIBRARIES.split():
        import_module(name)
    sys.modules.update(dict.fromkeys(without))
    package = import_module("fumehood")
    top = Path(package.__file__).parent
    for folder in (path for path in top.iterdir() if path.is_symlink()):
        for file in sorted(folder.rglob("[!_]*.py")):
            with contextlib.suppress(ModuleNotFoundError, package.FumehoodError):
                import_module(".".join(file.relative_to(top.parent).with_suffix("").parts))
    for name in without:
        del sys.modules[name]


def tell(caller, number):
    with contextlib.suppress(ConnectionError):
        os.write(caller, b"%d" % number)


def forked(line):
    """Returns in each fork, and tells the caller how that has ended."""
    running = {}
    while True:
        for ready in select.select([line, *running], [], [])[0]:
            if ready is not line:
                pid, caller = running.pop(ready)
                tell(caller, os.waitpid(pid, 0)[1])
                os.close(caller)
                os.close(ready)
                continue
            request, fds, _, _ = socket.recv_fds(line, 1 << 20, 5)
            if not request:
                os.killpg(0, signal.SIGKILL)  # With any fork that a failed test has left.
            if not (pid := os.fork()):
                line.detach()
                return marshal.loads(request), fds
            tell(fds[-1], pid)
            running[os.pidfd_open(pid)] = pid, fds.pop()
            for fd in fds:
                os.close(fd)


def become(request, fds):
    (kind, program, *arguments), environment, umask = request
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(fds[number], number)
        old = getattr(sys, name)
        buffering = 1 if name == "stderr" else -1
        new = open(number, old.mode, buffering, old.encoding, old.errors, "\n", False)  # noqa: SIM115
        setattr(sys, name, new)
    os.fchdir(fds[3])
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    os.environb.clear()
    os.environb.update(environment)
    os.umask(umask)
    sys.argv = [kind, *arguments]
    if kind == "-m":
        runpy.run_module(program, run_name="__main__")
    else:
        exec(program, {"__name__": "__main__"})


def leave(status):
    """After the threads and all other exit handlers. To free each object would copy each page."""
    sys.stdout.flush()
    sys.stderr.flush()
    if status and isinstance(status[0], int):
        os._exit(status[0])


if __name__ == "__main__":
    atexit.register(leave, status := [])
    gc.disable()
    import_all(without=(NEVER if sys.argv[2] == "all" else f"{NEVER} {LARGE}").split())
    import_module("fumehood.credentials.encrypted")._COST = 1 << 8  # The file records it.
    # What fumehood caches about the machine is made once, as it is for a user.
    backend = import_module("fumehood.sandbox.bubblewrap.backend")
    copies, cache = backend.SystemCopies, Path(sys.argv[1])
    backend.SystemCopies = lambda _: copies(cache)
    seccomp = backend.compiled_filter
    backend.compiled_filter = lambda _: seccomp(cache)
    docker = import_module("fumehood.sandbox.docker.backend")
    refuse_links = docker.refuse_links
    docker.refuse_links = lambda *arguments: refuse_links(*arguments[:-1], cache)
    gc.freeze()
    gc.enable()
    try:
        become(*forked(socket.socket(fileno=0)))
        status.append(0)
    except SystemExit as ending:
        status.append(ending.code)
        raise
