"""What a git client asks of a server, whichever way it travels."""

from typing import Literal, NamedTuple

from fumehood.frozen import frozen


class RefUpdate(NamedTuple):
    """One command of a push. An id of zeros stands for no ref."""

    old: str
    new: str
    ref: str

    @property
    def creates(self) -> bool:
        return not self.old.strip("0")

    @property
    def deletes(self) -> bool:
        return not self.new.strip("0")


class Commit(NamedTuple):
    """A commit or an annotated tag. A tag's parent is what it names."""

    id: str
    parents: tuple[str, ...]
    subject: str


@frozen
class SshLogin:
    """How the user's ssh would reach a host."""

    user: str
    alias: str
    """The host's name in the URL."""
    has_credentials: bool


@frozen
class GitRequest:
    """`list` is the listing of refs that precedes a push, and `lfs` an upload of large files."""

    kind: Literal["fetch", "list", "lfs", "push"]
    path: str
    """The repository, as the client spelt it."""
    updates: tuple[RefUpdate, ...] = ()
    options: tuple[str, ...] = ()
    commits: tuple[Commit, ...] = ()
    """Those at the start of the pack. They are shown, and no verdict rests on them."""
    ssh: SshLogin | None = None
