"""What the tests share."""

import json
import os
import stat
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fumehood import Conversation, Records
from fumehood.runtime.gate import Request
from fumehood.sandbox import Streams

from .machine_cache import lend_system_copies

PROJECT = Path(__file__).parents[2]
FUMEHOOD = (sys.executable, "-m", "fumehood")
LONG = bool(os.environ.get("LONG"))
"""Whether the tests run in their long forms: see CONTRIBUTING.md."""
_DOCKERS = ("/var/lib/docker", "/run/docker", "/run/containerd")


class Hood:
    def __init__(self, base, warm):
        self._warm = warm
        self.base, self.ws, self.home, self.state = base, base / "ws", base / "home", base / "state"
        self.ws.mkdir()
        write(self.home, {".gitconfig": "[user]\nname = Test Name\nemail = test@example.com\n"})
        self._stack = ExitStack()

    def close(self):
        self._stack.close()

    def write(self, files):
        write(self.ws, files)

    def read(self, path):
        return (self.ws / path).read_text()

    def snapshot(self):
        return snapshot(self.ws)

    def conversation(self, workspace=None, **options):
        return self._stack.enter_context(Conversation(workspace or self.ws, **options))

    def call(self, command, *, workspace=None, stdin=b"", timeout=60, **options):
        with Conversation(workspace or self.ws, **options) as conversation:
            return conversation.call(command, stdin=stdin, timeout=timeout)

    def ok(self, command, **options):
        """The output of a call that must succeed."""
        result = self.call(command, **options)
        assert (result.outcome, result.status) == ("applied", 0), (result.summary(), result.stderr)
        return result.stdout.decode()

    def records(self, workspace=None):
        return self._stack.enter_context(Records(workspace or self.ws))

    def python(self, script, *arguments, **options):
        """Runs it in a process that has fumehood imported. See warm.py."""
        return self._warm.run(["-c", script, *map(str, arguments)], **options)

    def cli(self, *arguments, prefix=(), cold=False, **options):
        """The command, in a process of its own. warm.py says when that must be `cold`."""
        options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
        options |= {"capture_output": True, "text": True}
        command = [*FUMEHOOD, *map(str, arguments)]
        if prefix or cold:
            done = subprocess.run([*prefix, *command], **options)
        else:
            done = self._warm.run(command[1:], **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json").stdout)

    def start(self, *arguments, cold=True, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command, options = [*FUMEHOOD, *map(str, arguments)], pipes | options | {"text": True}
        if cold:
            lend_system_copies()
            process = subprocess.Popen(command, **options)
        else:
            process = self._warm.start(command[1:], **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def skill(self, name="helper", files=None):
        manifest = f"---\nname: {name}\ndescription: For a test.\n---\nDo as {name} does.\n"
        write(self.base / "skills" / name, {"SKILL.md": manifest, **(files or {})})
        return self.base / "skills" / name

    def policy(self, *rules, name="policy.yaml", **more):
        path = self.base / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"version": 1, "rules": rules, **more}, indent=1, default=str))
        return path

    def git(self, *arguments, cwd=None):
        return subprocess.check_output(["git", *arguments], cwd=cwd or self.ws, text=True)

    def repository(self, files, folder=None):
        folder = folder or self.ws
        write(folder, files)
        for step in ("init -q -b main --template=", "add -A -f", "commit -q -m first"):
            self.git(*step.split(), cwd=folder)

    def call_during(self, command, meanwhile, **options):
        """Run `command`, then `meanwhile` on the host, and only then let the call end."""
        conversation = self.conversation(**options)
        reader, writer = os.pipe()

        def on_stdout(data):
            if b"ready" in data:
                meanwhile()
                os.write(writer, b"\n")

        with open(reader), open(writer, "w"):
            streams = Streams(on_stdout, bool, reader)
            return conversation.submit(Request(f"{command}; echo ready; read -r _", streams, 60))


def examples(count):
    """How many a property test tries. `count` is for the long form."""
    return int(os.environ.get("EXAMPLES") or (count if LONG else count // 4))


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def snapshot(folder, prefix=""):
    """Every path with its type, mode and content, whatever its mode."""
    found = {}
    for name in os.listdir(folder):
        path, key = os.path.join(folder, name), prefix + name
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            found[key] = ("link", os.readlink(path))
        elif stat.S_ISDIR(mode):
            with _opened_up(path, mode, 0o500):
                found |= {key: ("folder", stat.S_IMODE(mode)), **snapshot(path, key + "/")}
        elif stat.S_ISREG(mode):
            with _opened_up(path, mode, 0o400):
                found[key] = ("file", stat.S_IMODE(mode), Path(path).read_bytes())
        else:
            found[key] = ("special",)
    return found


@contextmanager
def _opened_up(path, mode, need):
    shut = mode & need != need
    if shut:
        os.chmod(path, mode | need)
    yield
    if shut:
        os.chmod(path, mode)


def until(condition):
    """The first true value of `condition`."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def in_thread(function):
    """Starts `function`, and returns a function that waits for its value."""
    values = []
    thread = threading.Thread(target=lambda: values.append(function()), daemon=True)
    thread.start()
    return lambda: (thread.join(), values[0])[1]


def processes_with(word):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [file.parent.name] * (word.encode() in file.read_bytes())
        except OSError:
            continue
    return found


def whole_machine(folder="/"):
    """bubblewrap's arguments for showing all but Docker's mounts: it fails if one goes meanwhile."""
    arguments = []
    for entry in os.scandir(folder):
        if entry.is_symlink():
            arguments += ["--symlink", os.readlink(entry), entry.path]
        elif any(busy.startswith(f"{entry.path}/") for busy in _DOCKERS):
            arguments += whole_machine(entry.path)
        elif entry.path not in _DOCKERS:
            arguments += ["--dev-bind-try", entry.path, entry.path]
    return arguments


def with_tmpfs(folder, size):
    """A command prefix that puts a small file system at `folder`, for that command alone."""
    return ["bwrap", *whole_machine(), "--size", str(size), "--tmpfs", str(folder)]
