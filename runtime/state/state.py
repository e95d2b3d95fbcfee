"""FUMEHOOD_HOME, and the stores in it."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import ClassVar, Self

from fumehood import approvals, credentials, rollback
from fumehood.frozen import frozen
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

    state = platformdirs.user_data_path("fumehood")
    settings = platformdirs.user_config_path("fumehood")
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


@frozen
class StateFolder:
    """What it takes to set up a sandbox. It gives no access to secrets, questions or the log."""

    is_lasting: ClassVar[bool] = True
    """A job's is not, and so it has no memory and no schedules."""

    folder: Path
    user_policy: Path
    workspace: str
    homes: Path
    git: str
    scanner: TreeScanner
    git_index: GitIndex

    def holds(self, path: str) -> bool:
        """Whether the path is one of fumehood's own folders, or lies in one."""
        return path == str(self.folder) or any(
            within(path, f"{self.folder}/{n}") for n in _OWN_FOLDERS.split()
        )


@frozen
class State(StateFolder):
    """The state folder with its open stores."""

    conversations_root: Path
    """The folder that has `conversations/`."""
    audit: AuditLog
    queue: approvals.Queue
    approvals_db: Database
    vault: credentials.Vault
    issued: credentials.IssuedTokens
    redactor: credentials.Redactor
    notifier: Notifier
    history: rollback.History
    close: Callable[[], None]

    def secrets(self) -> list[credentials.Secret]:
        return self.vault.secrets() if (self.folder / "secrets.db").exists() else []

    def secret_entries(self) -> set[str]:
        return self.vault.entries() if os.access(f"{self.folder}/secrets.db", os.F_OK) else set()

    def credential(
        self,
        secret: credentials.Secret,
        is_abandoned: Callable[[], bool] = bool,
        *,
        shows_errors: bool = False,
    ) -> credentials.Credential:
        """From its store or its command. The redactor knows it when this returns."""
        if secret.command:
            from fumehood.credentials.command import SECONDS, Launch
            from fumehood.runtime.host.secret_command import environment_outside

            seconds = number_setting("FUMEHOOD_SECRET_COMMAND_SECONDS", SECONDS)
            launch = Launch(
                environment_outside(self.workspace), seconds, is_abandoned, shows_errors
            )
            return self.learnt(secret, self.vault.run_command(secret, launch))
        return self.learnt(secret, self.vault.value(secret))

    def learnt(
        self, secret: credentials.Secret, found: credentials.Credential
    ) -> credentials.Credential:
        name = secret.binding.name
        if found.session_token:
            self.redactor.learn(f"{name}_SESSION", found.session_token, credentials.tokens_of(name))
        self.redactor.learn(name, found.value)
        return found

    def redacted(self, lines: Iterable[Line], known: Collection[str]) -> Iterator[Line]:
        """Another process may have known values that this one has yet to fetch."""
        covered = matcher.names if (matcher := self.redactor.stored()) else set()
        for secret in self.secrets():
            name = secret.binding.name
            if name in known and name not in covered and name not in self.redactor.values:
                try:
                    self.credential(secret)
                except credentials.StoreError as error:
                    message = (
                        f"the diff is not shown, as {name} could not be kept out of it: {error}"
                    )
                    raise FumehoodError(message, Outcome.FAILED, error.fix) from None
        return ((role, self.redactor.text(text)) for role, text in lines)

    def before_landing(self, call_id: str, chain: Chain) -> None:
        """A call's changes are about to be applied. A job's state keeps who made them."""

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


def open_state(
    home: PathLike | None, workspace: str, ask_password: credentials.AskPassword | None = None
) -> State:
    """Also finishes or reverts an apply in the workspace that was killed."""
    folder, user_policy = places(home)
    (folder / "scratch").mkdir(parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        message = f"{folder} belongs to another user"
        raise FumehoodError(message, fix="set FUMEHOOD_HOME to a folder of your own")
    folder.chmod(0o700)
    git = _find_git(workspace)
    timeout = number_setting("FUMEHOOD_KEYRING_SECONDS", credentials.KEYRING_SECONDS)
    cap = int(number_setting("FUMEHOOD_CHECKPOINT_MIB", rollback.DEFAULT_CAP >> 20) * 2**20)
    approvals_db = Database(folder / "approvals.db", approvals.SCHEMA)
    checkpoints_db = Database(folder / "checkpoints.db", rollback.SCHEMA)
    secrets_db = Database(folder / "secrets.db", credentials.SCHEMA)
    redactor = credentials.redactor_in(folder)
    audit = AuditLog(folder / "audit.jsonl", redactor.json)
    notifier, scanner = Notifier(audit, redactor.text), TreeScanner(folder)
    git_index = GitIndex(git, folder / "scratch")
    history = rollback.History(
        folder / "checkpoints", checkpoints_db, git, git_index.equivalent, log_recovery, cap
    )
    history.recover(workspace)
    sweep_all(folder)

    def close() -> None:
        notifier.wait()
        for part in (scanner, approvals_db, checkpoints_db, secrets_db):
            part.close()

    return State(
        folder=folder,
        user_policy=user_policy,
        workspace=workspace,
        conversations_root=folder,
        homes=folder / "homes",
        git=git,
        audit=audit,
        queue=approvals.Queue(approvals_db),
        approvals_db=approvals_db,
        vault=credentials.Vault(folder, secrets_db, ask_password, timeout),
        issued=credentials.IssuedTokens(),
        redactor=redactor,
        notifier=notifier,
        scanner=scanner,
        git_index=git_index,
        history=history,
        close=close,
    )


def _find_git(workspace: str) -> str:
    if found := find_program("git", workspace, SYSTEM_PATH):
        return found
    fix = "install it: `sudo apt install git` or `sudo dnf install git`"
    raise FumehoodError("git is not installed, and checkpoints need it", Outcome.FAILED, fix)


def log_recovery(message: str) -> None:
    """Any command or program may be the one that finds a killed apply, so this is logged."""
    import logging

    logging.getLogger("fumehood").warning("fumehood: %s", approvals.shortened(message, 2000))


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
            self._state = open_state(home, workspace_at(workspace), ask_password)

    def close(self) -> None:
        self._state.close()
