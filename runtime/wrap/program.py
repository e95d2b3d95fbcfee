"""What fumehood must know of a program in order to wrap it, and what it is given for that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import field
from pathlib import Path
from typing import Any, ClassVar

from fumehood.frozen import frozen
from fumehood.runtime.gate import Gate

from .calls.attribution import Attribution
from .calls.commands import Commands
from .outer.channels import Handler
from .outer.http import Exchange
from .outer.model_proxy import Dialect, Upstream
from .outer.skeleton import Skeleton

MODEL_PORT, CONTROL_PORT, PAGES_PORT = 61090, 61091, 61092
PAGES_URL = f"https://127.0.0.1:{PAGES_PORT}"
MODEL_URL, CONTROL_URL = (f"http://127.0.0.1:{port}" for port in (MODEL_PORT, CONTROL_PORT))


@frozen
class Context:
    """One run's parts."""

    gate: Gate
    """The run's own. A call's gate comes from `attribution`."""
    attribution: Attribution
    commands: Commands
    skeleton: Skeleton
    executable: Path
    """The program on the host."""
    private: Path
    """A folder that lasts from run to run, for this program and workspace. It is hostile."""
    scratch: Path
    """A folder for this run, which the program does not see."""
    upstream: Upstream
    stack: ExitStack
    """It is closed when the program has ended."""
    note: Callable[[str], object]
    """Tells the person, before the program starts or else after it has ended."""
    misfit: Callable[[str], Exception]
    """Takes how the program has not behaved as it must. No request reaches the model after that."""


@frozen
class Launch:
    """How to start the program, and what serves it."""

    argv: Sequence[str]
    variables: Mapping[str, str]
    channels: Mapping[str, Handler]
    """Each is a command on the program's PATH."""
    control: Callable[[Exchange], None] | None = None
    """Serves `CONTROL_URL`."""
    on_request: Callable[[Mapping[str, Any]], None] = field(default=lambda _: None)
    """Is given each request to the model, and may refuse it."""
    on_line: Callable[[bytes], None] = field(default=lambda _: None)
    """Is given what the person has typed or piped, up to Enter, before the program gets that."""
    pages: Callable[[Exchange], None] | None = None
    """Serves `PAGES_URL`."""
    on_keys: Callable[[bytes], bytes] = field(default=lambda data: data)
    """Gives what to pass on of the keys that are typed."""
    preludes: Mapping[str, str] = field(default_factory=dict)
    """For a channel, a shell line that its command runs first, in the program's sandbox."""


class Program(ABC):
    """A wrapped program."""

    name: ClassVar[str]
    install: ClassVar[str]
    """The next step if it is not installed."""
    key: ClassVar[str]
    """The name of its API key."""
    url_variable: ClassVar[str]
    api_url: ClassVar[str]
    login_url: ClassVar[str]
    """Where a subscription's requests go."""
    login_requests: ClassVar[Collection[str]]
    """See `LoginAuthorizer`."""
    dialect: ClassVar[Dialect]
    resume: ClassVar[str] = "--resume"
    """The argument before a session's id."""

    def configure(self, gate: Gate, arguments: Sequence[str]) -> None:  # noqa: B027
        """It is called first."""

    def base_url(self, given: str | None, arguments: Sequence[str]) -> str | None:
        """The model's server, if the person has named one: here, or in the program's settings."""
        return given

    def chosen_key(self, usual: str) -> str:
        """The key for that server. `usual` is the variable's, or the stored secret."""
        return usual

    def credentials(self, key: str) -> Mapping[str, str]:
        return self.dialect.credentials(key)

    def additions(self) -> tuple[Mapping[str, str], str]:
        """The headers and the query that the person has set for that server."""
        return {}, ""

    def stored_key(self) -> str:
        """An API key from the program's own files on the host."""
        return ""

    @abstractmethod
    def trial(self, file: str, line: str) -> tuple[Sequence[str], list[bytes]]:
        """For `doctor`: its arguments, and the model's event streams that have it create the file
        with its own tool, run the line, and end."""

    @abstractmethod
    def prepare(self, context: Context, arguments: Sequence[str]) -> Launch:
        """Fill the skeleton. Raises `FumehoodError` for an argument that cannot work."""
