"""Fetching a policy and its signature from a git repository, an HTTPS URL or a file.

Nothing here is trusted: results are limited in size, and the caller must verify them.
"""

import os
import re
import tempfile
import time
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import urlsplit

from fumehood.frozen import frozen
from fumehood.git_process import GitResult, run_git
from fumehood.policy import MAX_BYTES
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.programs import SYSTEM_PATH, find_program
from fumehood.runtime.host.web import opened
from fumehood.runtime.result import Outcome

from . import signature

TIMEOUT = 120
_GIT_ENVIRONMENT = re.compile(r"(?!GIT_).*|GIT_(SSH.*|SSL_.*|ASKPASS|CONFIG.*)")


@frozen
class Origin:
    """Where a policy is published. `ref` and `file` apply to a git repository."""

    source: str
    ref: str = "HEAD"
    file: str = "policy.yaml"

    def __str__(self) -> str:
        return _without_credentials(self.source)

    def fetch(self) -> tuple[bytes | None, bytes | None]:
        """The policy and its signature; None for either that is missing."""
        limits = {"": MAX_BYTES, signature.SUFFIX: signature.MAX_BYTES}
        is_file = self.source.partition("?")[0].lower().endswith((".yaml", ".yml", ".json"))
        if self.source.lower().startswith(("http://", "git://", "ftp://")):
            raise FumehoodError(f"{self} is not encrypted; use https:// or ssh://")
        if is_file and self.source.lower().startswith("https://"):
            policy, signed = (self._download(*each) for each in limits.items())
        elif os.path.isfile(self.source) or (is_file and self.source.startswith("/")):
            policy, signed = (self._read(*each) for each in limits.items())
        else:
            with tempfile.TemporaryDirectory() as folder:
                self._clone(folder)
                policy, signed = (self._blob(folder, *each) for each in limits.items())
        return policy, signed

    def _check_size(self, size: int, suffix: str, limit: int) -> None:
        if size > limit:
            kind = "signature" if suffix else "policy"
            raise signature.refusal(f"the {kind} at {self} is over {limit >> 10:,} KiB")

    def _failure(self, cause: str) -> FumehoodError:
        message = f"cannot fetch {self}: {_without_credentials(cause)}. Nothing was changed"
        return FumehoodError(message, Outcome.FAILED)

    def _read(self, suffix: str, limit: int) -> bytes | None:
        if not os.path.isfile(self.source + suffix):
            return None
        with open(self.source + suffix, "rb") as file:
            data = file.read(limit + 1)
        self._check_size(len(data), suffix, limit)
        return data

    def _download(self, suffix: str, limit: int) -> bytes | None:
        data, deadline = bytearray(), time.monotonic() + TIMEOUT
        try:
            url = urlsplit(self.source)
            if url.username:
                raise ValueError("a login in the URL works only for a git repository")
            with opened(url._replace(path=url.path + suffix).geturl(), TIMEOUT / 4) as response:
                while chunk := response.read1(65536):
                    data += chunk
                    self._check_size(len(data), suffix, limit)
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it took more than {TIMEOUT} seconds")
        except HTTPError as error:
            if error.code == 404:
                return None
            raise self._failure(f"the server answered {error.code}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise self._failure(str(getattr(error, "reason", error))) from None
        return bytes(data)

    def _clone(self, folder: str) -> None:
        if not re.fullmatch(r"\w[\w./@+-]*", self.ref):
            raise FumehoodError(f"{self.ref!r} is not a branch, a tag or a commit")
        fetch = ("fetch", "-q", "--depth=1", "--no-tags", "--", self.source, self.ref)
        for step in (("init", "-q", "--bare", "--template="), fetch):
            if (done := self._git(folder, *step)).returncode:
                raise self._failure(done.stderr.decode(errors="replace").strip().partition("\n")[0])

    def _blob(self, folder: str, suffix: str, limit: int) -> bytes | None:
        """Read the blob with no checkout, so no filter, symlink or line-ending setting applies."""
        name = f"FETCH_HEAD:{os.path.normpath(self.file)}{suffix}"
        if (size := self._git(folder, "cat-file", "-s", name)).returncode:
            return None
        self._check_size(int(size.stdout), suffix, limit)
        done = self._git(folder, "cat-file", "blob", name)
        return None if done.returncode else done.stdout

    def _git(self, folder: str, *arguments: str) -> GitResult:
        if not (git := find_program("git", os.getcwd(), SYSTEM_PATH)):
            raise self._failure("git is not installed")
        environment = {k: v for k, v in os.environ.items() if _GIT_ENVIRONMENT.fullmatch(k)}
        environment |= {"GIT_ALLOW_PROTOCOL": "https:ssh:file", "GIT_TERMINAL_PROMPT": "0"}
        try:
            return run_git(
                [git, f"--git-dir={folder}", *arguments], environment, cwd=None, timeout=TIMEOUT
            )
        except TimeoutError:
            raise self._failure(f"it took more than {TIMEOUT} seconds") from None


def _without_credentials(text: str) -> str:
    return re.sub(r"\?[^\s']*", "", re.sub(r"(?i)(https?://)[^/\s]*@", r"\1", text))
