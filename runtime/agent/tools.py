"""The shell and file tools. Each is a call through the gate: none opens a file in this process."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from pydantic import BaseModel, Field

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.admission import checked
from fumehood.runtime.gate.reporting.trace import REDACTED
from fumehood.runtime.host.images import MAX_IMAGE_BYTES, image_of, media_type_of
from fumehood.runtime.host.output import KEPT_BYTES, Output
from fumehood.runtime.result import Outcome, Result

from .tool_provider import FunctionTool, function_tool, nothing_ran

SHELL_SECONDS = 600
_READ_LINES = 2000


class Caller(Protocol):
    """The gate, as a tool sees it."""

    def __call__(
        self,
        command: str | Sequence[str],
        *,
        tool: str,
        label: str | None = None,
        stdin: bytes = b"",
        seconds: float | None = None,
        prepares: bool = False,
        on_stdout: Callable[[bytes], object] = len,
    ) -> Result: ...


def _script(text: str, *arguments: object) -> tuple[str, ...]:
    """What the model wrote is passed as arguments, and is never part of the script."""
    return ("sh", "-c", text, "fumehood", *map(str, arguments))


class Arguments(BaseModel):
    """The validated arguments of a built-in tool. A subclass's docstring is for the model."""

    def problem(self) -> str | None:
        """Why these cannot be a command's arguments, if so. File content is not checked."""
        words = [value for name, value in self if name in ("command", "path", "pattern", "glob")]
        try:
            checked([words[0] if isinstance(self, Shell) else "sh", *words])
        except FumehoodError as error:
            return str(error)
        return None

    @abstractmethod
    def run(self, call: Caller) -> Result: ...


class Shell(Arguments):
    """Run a bash command line in the workspace. Each call starts afresh: the working directory,
    variables and background processes do not carry over, but files in /tmp do."""

    command: str
    timeout: float = Field(SHELL_SECONDS, gt=0, le=86400, description="In seconds.")

    def run(self, call: Caller) -> Result:
        return call(self.command, tool="shell", seconds=self.timeout)


class Read(Arguments):
    """Read a text file, look at an image, or list a folder."""

    path: str = Field(min_length=1)
    offset: int = Field(1, ge=1, le=10**9, description="The first line.")
    limit: int = Field(_READ_LINES, ge=1, le=10**9, description="How many lines.")

    def run(self, call: Caller) -> Result:
        script = """
            [ -e "$1" ] || [ ! -e "${SKILL_DIR:-/nowhere}/$1" ] || cd "$SKILL_DIR"
            [ -d "$1" ] && exec ls -Ap -- "$1"
            [ -f "$1" ] && case $(od -An -N12 -tx1 2>/dev/null < "$1") in
                " 89 50 4e 47 0d"* | " ff d8 ff"* | " 47 49 46 38 3"[79]" 61"* | \\
                    " 52 49 46 46"*" 57 45 42 50")
                    exec head -c "$4" -- "$1"
            esac
            exec sed -n "$2,$3p; $(($3 + 1)){s/.*/[more from line $(($3 + 1))]/p;q}" -- "$1"
        """
        last, whole = self.offset + self.limit - 1, Output(kept=2 * MAX_IMAGE_BYTES + 2)
        argv = _script(script, self.path, self.offset, last, MAX_IMAGE_BYTES + 1)
        label = f"read {self.path}"
        result = call(argv, tool="read", label=label, seconds=SHELL_SECONDS, on_stdout=whole)
        if result.exit_code or not media_type_of(result.stdout):
            return result
        try:
            if REDACTED in result.notes:
                raise FumehoodError(f"{self.path} is not shown, since it holds a secret")
            image = image_of(bytes(whole), self.path)
        except FumehoodError as error:
            return replace(result, status=1, stdout=b"", stderr=error.result.summary().encode())
        return replace(result, stdout=self.path.encode(errors="replace"), images=(image,))


class Write(Arguments):
    """Create or overwrite a file, and any folders above it."""

    path: str = Field(min_length=1)
    content: str

    def run(self, call: Caller) -> Result:
        argv = _script('mkdir -p -- "$(dirname -- "$1")" && cat > "$1"', self.path)
        return call(argv, tool="write", label=f"write {self.path}", stdin=self.content.encode())


class Edit(Arguments):
    """Replace `old`, which must occur exactly once unless `all` is set, by `new` in a file."""

    path: str = Field(min_length=1)
    old: str = Field(min_length=1)
    new: str
    all: bool = False

    def run(self, call: Caller) -> Result:
        label = f"edit {self.path}"
        argv = _script('cat < "$1"', self.path)
        read = call(argv, tool="edit", label=label, seconds=SHELL_SECONDS, prepares=True)
        if read.outcome is not Outcome.APPLIED or read.status or read.denials:
            return replace(read, stdout=b"")
        content, old, new = read.stdout, self.old.encode(), self.new.encode()
        if b"\r\n" in content and old.replace(b"\n", b"\r\n") in content and b"\r" not in old + new:
            old, new = (text.replace(b"\n", b"\r\n") for text in (old, new))
        found, why = content.count(old), ""
        if len(content) > KEPT_BYTES:
            why = "the file is too large; use the shell"
        elif not found or (found > 1 and not self.all):
            why = f"`old` occurs {found} times"
        if why:
            stderr = f"Nothing was edited: {why}.".encode()
            return replace(read, status=1, stdout=b"", stderr=stderr)
        script = """
            [ "$(sha256sum < "$1")" = "$2  -" ] ||
                { echo "The file just changed; read it again." >&2; exit 1; }
            cat > "$1"
        """
        argv = _script(script, self.path, hashlib.sha256(content).hexdigest())
        return call(argv, tool="edit", label=label, stdin=content.replace(old, new))


class Search(Arguments):
    """Find the lines that match an extended regular expression."""

    pattern: str
    path: str = "."
    glob: str = Field("*", description="Only files with such a name, as in *.py.")

    def run(self, call: Caller) -> Result:
        script = """
            grep -rnIE --include="$3" --exclude-dir=.git --exclude-dir=node_modules \\
                --exclude-dir=.venv -e "$1" -- "$2"
            status=$?; [ $status = 1 ] || exit $status; echo "No line matches."
        """
        argv = _script(script, self.pattern, self.path or ".", self.glob or "*")
        label = f"search {self.pattern} in {self.path}"
        return call(argv, tool="search", label=label, seconds=SHELL_SECONDS)


_BUILT_IN: tuple[type[Arguments], ...] = (Shell, Read, Write, Edit, Search)
TOOLS = {tool.__name__.lower(): tool for tool in _BUILT_IN}


def built_in(caller: Caller) -> list[FunctionTool]:
    def run(arguments: Arguments) -> Result:
        problem = arguments.problem()
        return arguments.run(caller) if problem is None else nothing_ran(problem)

    return [function_tool(name, arguments, run) for name, arguments in TOOLS.items()]
