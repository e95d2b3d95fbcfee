"""The user's signing key, and the program that uses it.

Guarantees: the key, the program and the identity come from the system's and the user's git
settings alone, and from no file that a call could have written; and the program starts in `/`,
with arguments in which a call has no say.
"""

import contextlib
import os
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from fumehood.git_process import GitResult, run_git
from fumehood.sandbox import HOME

from ..programs import find_program
from ..secret_command import environment_outside
from ..trusted_setup import UntrustedError, is_steered, steered_in, trusted_settings

SECONDS = 120
"""For a passphrase, or a touch."""
_PROGRAMS = {"openpgp": "gpg", "ssh": "ssh-keygen"}
_IDENTITY = ("user.name", "user.email", "committer.name", "committer.email")
_NEEDED = ("gpg.", "user.signingkey", *_IDENTITY)


class SigningError(Exception):
    """Nothing was signed, for the reason given."""

    def __init__(self, cause: str, fix: str = "sign outside, or use --no-gpg-sign") -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix


class Signer:
    """Signs as the user's git would in one workspace."""

    def __init__(self, git: str, places: Sequence[str]) -> None:
        """`places` are where calls can write: the workspace first, then any git folder."""
        self._places = places
        outside = environment_outside(places[0])
        self._environment = {k: v for k, v in outside.items() if not k.startswith("GIT_")}
        self._environment |= {k: v for k, v in os.environ.items() if k == "GPG_TTY"}
        try:
            self._settings = settings = trusted_settings(git, places, _NEEDED)
        except UntrustedError as error:
            raise SigningError(str(error)) from None
        self.format = settings.get("gpg.format", "openpgp")
        self.identity = self._identity(git)
        """As `Name <email>`."""
        self.key = settings.get("user.signingkey", "" if self.format == "ssh" else self.identity)
        """Empty if `gpg.ssh.defaultKeyCommand` has to tell."""

    def _identity(self, git: str) -> str:
        """git itself knows its fallbacks, and what it strips from a name."""
        given = (f"{key}={self._settings[key]}" for key in _IDENTITY if key in self._settings)
        variables = {k: v for k, v in os.environ.items() if k.startswith("GIT_COMMITTER_")}
        variables |= dict.fromkeys(
            ("GIT_DIR", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"), os.devnull
        )
        options = [word for setting in given for word in ("-c", setting)]
        done = self._run([git, *options, "var", "GIT_COMMITTER_IDENT"], variables=variables)
        if done.returncode:
            raise SigningError("your global git settings have no user.name and user.email")
        return os.fsdecode(done.stdout).rsplit(" ", 2)[0]

    def has_key(self, form: str, key: str) -> bool:
        """Whether git inside means the user's key by this: its name, its path or its text."""
        if form != self.format:
            return False
        if form == "ssh" and not self.key:
            return key == "default" and "gpg.ssh.defaultkeycommand" in self._settings
        inside = HOME + self.key[1:] if self.key.startswith("~/") else self.key
        return key.strip() in (inside.removeprefix("key::").strip(), os.path.expanduser(self.key))

    def sign(self, text: bytes) -> tuple[bytes, bytes]:
        """The signature, and what the program said."""
        named = self._settings.get(f"gpg.{self.format}.program", _PROGRAMS[self.format])
        program = self._program(named)
        if self.format == "ssh":
            done, signature = self._sign_by_ssh(program, text)
        else:
            folder = self._outside(os.environ.get("GNUPGHOME") or "~/.gnupg")
            for file in Path(folder).glob("*.conf"):  # They can name programs.
                self._outside(str(file))
            done = self._run([program, "--status-fd=2", "-bsau", self.key], text)
            signature = done.stdout
        if done.returncode or not signature.startswith(b"-----BEGIN "):
            lines = done.stderr.decode(errors="replace").splitlines()
            said = " ".join(line for line in lines if not line.startswith("[GNUPG:]"))
            raise SigningError(f"{named} failed outside: {said[-300:].rstrip('.')}")
        return signature, done.stderr

    def _sign_by_ssh(self, program: str, text: bytes) -> tuple[GitResult, bytes]:
        """Through files, as git does: programs such as 1Password's take nothing else."""
        key = self.key or self._default_key()
        with tempfile.TemporaryDirectory(prefix="fumehood-signing-") as folder:
            if key.startswith(("key::", "ssh-")):
                Path(file := f"{folder}/key").write_bytes(os.fsencode(key.removeprefix("key::")))
            else:
                file = self._outside(key)
            Path(buffer := f"{folder}/object").write_bytes(text)
            command = [program, "-Y", "sign", "-n", "git", "-f", file, buffer]
            # With a pipe for its input, it would pass the terminal over.
            prompt = {"SSH_ASKPASS_REQUIRE": "never"} if os.isatty(0) else {}
            done = self._run(command, variables=prompt)
            with contextlib.suppress(FileNotFoundError):
                return done, Path(f"{buffer}.sig").read_bytes()
            return done, b""

    def _default_key(self) -> str:
        if path := steered_in(line := self._settings["gpg.ssh.defaultkeycommand"], self._places):
            raise SigningError(f"gpg.ssh.defaultKeyCommand names {path}, in the workspace")
        name, *arguments = shlex.split(line) or [""]
        key = os.fsdecode(self._run([self._program(name), *arguments]).stdout).partition("\n")[0]
        if not key.startswith(("key::", "ssh-")):
            raise SigningError("gpg.ssh.defaultKeyCommand printed no key")
        return key

    def _outside(self, path: str) -> str:
        if is_steered(expanded := os.path.expanduser(path), self._places):
            raise SigningError(f"{path} must be an absolute path outside the workspace")
        return expanded

    def _program(self, name: str) -> str:
        if found := name if "/" in name else find_program(name, self._places[0]):
            return self._outside(found)
        raise SigningError(f"{name} is not on PATH outside the workspace")

    def _run(
        self, command: Sequence[str], stdin: bytes = b"", variables: Mapping[str, str] = {}
    ) -> GitResult:
        environment = {**variables, **self._environment}
        try:
            return run_git(command, environment, cwd="/", timeout=SECONDS, stdin=stdin)
        except TimeoutError:
            raise SigningError(f"{command[0]} did not finish in {SECONDS} seconds") from None
        except OSError as error:
            raise SigningError(f"{command[0]} cannot be run: {error.strerror}") from None
