"""FUMEHOOD_HOME, and the stores in it."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

from fumehood import approvals, credentials, rollback
from fumehood.policy import Chain
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.programs import SYSTEM_PATH, find_program
from fumehood.runtime.result import Outcome
from fumehood.sandbox import GitIndex, TreeScanner, sweep_all, within

from .audit import AuditLog
from .database import Database
from .diffs import Line
from .notifier import Notifier

PathLike = str | os.PathLike[str]
_OWN_FOLDERS = (
    "cache checkpoints containers conversations environments homes learned mirrors outside runs "
    "scratch skills store trust"
)


def places(home: PathLike | None) -> tuple[Path, Path]:
    """The folder for state, and the user's policy file. Neither need exist."""
    if chosen := home or os.environ.get("FUMEHOOD_HOME"):
        folder = Path(os.path.realpath(os.path.expanduser(chosen)))
        return folder, folder / "policy.yaml"
    import platformdirs

    state, settings = (
        platformdirs.user_data_path("fumehood"),
        platformdirs.user_config_path("fumehood"),
    )
    return state.resolve(), settings / "policy.yaml"


def workspace_at(path: PathLike) -> str:
    try:
        root = os.path.realpath(path, strict=True)
    except OSError as error:
        raise FumehoodError(f"the workspace {path} cannot be opened: {error.strerror}") from None
    if not os.path.isdir(root):
        raise FumehoodError(f"the workspace {path} is not a folder")
    return root


def number_setting(name: str, default: float) -> float:
    try:
        value = float(os.environ.get(name) or default)
    except ValueError:
        value = math.nan
    if not 0 < value < 1e9:
        raise FumehoodError(f"{name} must be a number above 0, not {os.environ[name]!r}")
    return value


class State:
    """The open stores of one state folder."""

    is_lasting = True
    """A job's is not, and so it has no memory and no schedules."""

    def __init__(
        self,
        home: PathLike | None,
        workspace: str,
        ask_password: credentials.AskPassword | None = None,
    ) -> None:
        self.folder, self.user_policy = places(home)
        self.workspace = workspace
        self.talks = self.folder
        """Where conversations are kept."""
        (self.folder / "scratch").mkdir(parents=True, exist_ok=True)
        if self.folder.stat().st_uid != os.geteuid():
            message = f"{self.folder} belongs to another user"
            raise FumehoodError(message, fix="set FUMEHOOD_HOME to a folder of your own")
        self.folder.chmod(0o700)
        self.audit = AuditLog(self.folder / "audit.jsonl")
        self.questions = Database(self.folder / "approvals.db", approvals.SCHEMA)
        self._checkpoints = Database(self.folder / "checkpoints.db", rollback.SCHEMA)
        self.queue = approvals.Queue(self.questions)
        self._secrets = Database(self.folder / "secrets.db", credentials.SCHEMA)
        patience = number_setting("FUMEHOOD_KEYRING_SECONDS", credentials.KEYRING_SECONDS)
        self.vault = credentials.Vault(self.folder, self._secrets, ask_password, patience)
        self.redactor = credentials.Redactor()
        self.announcer = Notifier(self.audit, self.redactor.text)
        self.surveyor = TreeScanner(self.folder)
        self.git_index = GitIndex(self.git, self.folder / "scratch")
        cap = int(number_setting("FUMEHOOD_CHECKPOINT_MIB", rollback.DEFAULT_CAP >> 20) * 2**20)
        parts = (self._checkpoints, self.git, self.git_index.equivalent, self.tell_recovery)
        self.history = rollback.History(self.folder / "checkpoints", *parts, cap)
        self.history.recover(workspace)
        sweep_all(self.folder)

    def close(self) -> None:
        self.announcer.wait()
        self.surveyor.close()
        self.questions.close()
        self._checkpoints.close()
        self._secrets.close()

    def tell_recovery(self, message: str) -> None:
        """Any command or program may be the one that finds a killed apply, so this is logged."""
        import logging

        logging.getLogger("fumehood").warning("fumehood: %s", approvals.shortened(message, 2000))

    def secrets(self) -> list[credentials.Secret]:
        return self.vault.secrets() if (self.folder / "secrets.db").exists() else []

    def redacted(self, lines: Iterable[Line], known: Collection[str]) -> Iterator[Line]:
        """Another process may have known values that this one has yet to fetch."""
        for secret in self.secrets():
            name = secret.binding.name
            if name in known and name not in self.redactor.values:
                try:
                    self.redactor.learn(name, self.vault.value(secret))
                except credentials.StoreError as error:
                    message = (
                        f"the diff is not shown, as {name} could not be kept out of it: {error}"
                    )
                    raise FumehoodError(message, Outcome.FAILED, error.fix) from None
        return ((role, self.redactor.text(text)) for role, text in lines)

    def what_is_asked(
        self,
        chain: Chain,
        workspace: str,
        command: str,
        content: bytes,
        items: list[approvals.Item],
    ) -> str:
        """Equal for questions about the very same call."""
        identity = hashlib.sha256(ascii(chain.identity).encode()).hexdigest()
        other = " other" if any(item.other_approver for item in items) else ""
        return ascii((identity, workspace, command, content, items)) + other

    def private_home(self, key: str) -> Path:
        return self.folder / "homes" / key

    def holds(self, path: str) -> bool:
        """Whether the path is one of fumehood's own folders, or lies in one."""
        return path == str(self.folder) or any(
            within(path, f"{self.folder}/{n}") for n in _OWN_FOLDERS.split()
        )

    @cached_property
    def git(self) -> str:
        if found := find_program("git", self.workspace, SYSTEM_PATH):
            return found
        fix = "install it: `sudo apt install git` or `sudo dnf install git`"
        raise FumehoodError("git is not installed, and checkpoints need it", Outcome.FAILED, fix)


class Closing(ABC):
    """What a program opens, uses in a `with` block or for as long as it likes, and closes."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...


class OnState(Closing):
    """An API object that opens the state folder for one workspace."""

    def __init__(
        self,
        home: PathLike | None,
        workspace: PathLike = ".",
        ask_password: credentials.AskPassword | None = None,
    ) -> None:
        with explained():
            self._state = State(home, workspace_at(workspace), ask_password)

    def close(self) -> None:
        self._state.close()
