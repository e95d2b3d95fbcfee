"""The git part of a `net` pattern or target: `FETCH /repo`, `PUSH /repo#ref`, `DELETE /repo#ref`.

Guarantees: the spellings of one repository (`.git`, `~/`, `//`, percent-encoding) have one name,
and a path that a server might read in yet another way has none. A `deny` or `ask` also matches in
any letter case, and one for `PUSH` covers deleting. An `allow` does neither.
"""

import re
from urllib.parse import quote, unquote

from fumehood.frozen import frozen

from ..errors import PolicyError
from .paths import check_glob, glob_matches
from .wildcards import name_matches

FETCH, PUSH, DELETE = "FETCH", "PUSH", "DELETE"
LIST, LFS, OPTION = "list", "lfs", "option:"
"""In place of a ref: listing the refs before a push, uploading LFS objects, and a push option."""
SSH_KEY = "ssh-key"
"""As a secret: whatever the user's ssh logs in with."""
SIGNING_KEY = "signing-key"
"""As a secret: whatever the user's git signs with. No stored secret can have either name."""
_SEGMENT = r"(?!\.+$)[\w.+@=,~-]+(?: +[\w.+@=,~-]+)*"
_REF = r"refs/\S+|list|lfs|option:\S*"


def is_git(method: str | None, text: str) -> bool:
    """`DELETE` is an HTTP method too, unless a ref follows."""
    return method in (FETCH, PUSH) or (method == DELETE and "#" in text)


def repository_name(path: str) -> str:
    """With a leading slash, and percent-encoded."""
    parts = _parts(unquote(path))
    if not all(re.fullmatch(_SEGMENT, part) for part in parts):
        raise PolicyError(f"{path!r} is no repository's plain name: it has `..` or odd characters")
    return quote("/" + "/".join(parts), safe="/+@=,")


def _parts(path: str) -> list[str]:
    parts = [part for part in path.split("/") if part]
    while parts and parts[-1].lower().endswith(".git"):
        parts[-1:] = filter(None, [parts[-1][:-4]])
    return parts[1:] if parts[:1] == ["~"] else parts


def _checked_ref(method: str, ref: str | None) -> str | None:
    if ref is not None and method == FETCH:
        raise PolicyError("FETCH takes no ref: a fetch can ask for any commit of a repository")
    if ref is None or ref in ("*", "**"):
        return None
    if not re.fullmatch(_REF, ref):
        raise PolicyError(f"#{ref} is no full ref; write #refs/heads/{ref or '*'}, or #* for all")
    return ref


@frozen
class GitTarget:
    """One thing that is done to a repository. With no ref, it is done to every ref."""

    method: str
    repository: str
    ref: str | None

    @classmethod
    def parse(cls, method: str, path: str, ref: str | None) -> "GitTarget":
        return cls(method, repository_name(path), _checked_ref(method, ref))

    @property
    def http_paths(self) -> tuple[str, str]:
        """Where it is posted over HTTP. Rules about paths bind SSH by these."""
        service = "git-upload-pack" if self.method == FETCH else "git-receive-pack"
        name = unquote(self.repository).rstrip("/")
        return f"{name}/{service}", f"{name}.git/{service}"


class GitPattern:
    """In a repository `*` stops at a slash. In a ref it does not, as in git's refspecs."""

    def __init__(self, method: str, path: str | None, ref: str | None, *, restricts: bool) -> None:
        self.restricts = restricts
        self.methods = {method, DELETE} if restricts and method == PUSH else {method}
        glob = "/" + "/".join(_parts(unquote(path or "/**")))
        if {".", ".."} & set(glob.split("/")):
            raise PolicyError(f"{path!r} has a `.` or `..`, which no repository's name has")
        check_glob(glob)
        self.repository = self.folded("/**" if restricts and glob == "/*" else glob)
        self.ref = (ref := _checked_ref(method, ref)) and self.folded(ref)

    def folded(self, text: str) -> str:
        return text.lower() if self.restricts else text

    def matches(self, target: GitTarget) -> bool:
        name = self.folded(unquote(target.repository))
        if target.method not in self.methods or not glob_matches(self.repository, name):
            return False
        if self.ref is None or target.ref is None:
            return self.ref is None or self.restricts
        if target.ref in (LIST, LFS) and not self.restricts and self.ref.startswith("refs/"):
            return True  # Pushing any ref takes these.
        return name_matches(self.ref, self.folded(target.ref))
