"""Signing a policy with an SSH key, and checking that signature.

A signature file is one line of JSON, the *statement*, followed by `ssh-keygen -Y`'s signature of
that line. The statement has the policy's name, serial and digest, so that none of an old policy,
another team's, or a signature made for another purpose can pass for the current one.

Guarantees: nothing that is signed is taken from an earlier signature file. Whoever can push could
have planted it, and even a genuine one may belong to another policy.
"""

import hashlib
import json
import os
import subprocess
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.policy import Layer, parse_policy, read_policy
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.atomic import replace_file
from fumehood.runtime.host.programs import SYSTEM_PATH, find_program
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import PathLike

from .review import require_passing_tests

VERSION = 1
NAMESPACE = "fumehood-policy"
SUFFIX = ".sig"
MAX_BYTES = 64 * 1024


@frozen
class Statement:
    """What a policy's signature covers."""

    name: str
    serial: int
    digest: str
    expires: int | None
    """When machines stop accepting it, in seconds since 1970."""

    def line(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}).encode() + b"\n"

    @classmethod
    def parse(cls, line: bytes) -> "Statement":
        try:
            fields = json.loads(line)
            if fields.pop("version") != VERSION:
                raise FumehoodError("the signature is a newer fumehood's", fix="upgrade fumehood")
            found = cls(**fields)
            if isinstance(found.serial, int) and isinstance(found.expires, int | None):
                return found
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            pass
        raise refusal("its signature was not made by `fumehood policy sign`")


def refusal(cause: str, fix: str = "") -> FumehoodError:
    message = f"the policy is refused: {cause}. Nothing was changed"
    return FumehoodError(message, Outcome.REFUSED, fix)


def serial_at(moment: float) -> int:
    return int(moment * 1000)


def digest_of(policy: bytes) -> str:
    return f"sha256:{hashlib.sha256(policy).hexdigest()}"


@explained()
def sign_policy(
    file: PathLike, key: PathLike, *, name: str, valid_days: float | None = None
) -> Statement:
    """Write FILE.sig. `key` is a private key, or the public half of one that ssh-agent holds."""
    path, output, now = os.fspath(file), Path(f"{os.fspath(file)}{SUFFIX}"), time.time()
    if not name.strip():
        raise FumehoodError("a policy is signed under a name, and this one is empty")
    if valid_days is not None and not 0 < valid_days < 1e5:
        raise FumehoodError("the days that a signature is valid must be a number above 0")
    policy = read_policy(path, Layer.GIVEN) or b""
    parse_policy(policy, path, Layer.TEAM)
    require_passing_tests(path)
    expires = None if valid_days is None else int(now + valid_days * 86400)
    statement = Statement(name, serial_at(now), digest_of(policy), expires)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "statement").write_bytes(statement.line())
        # From a file, since ssh-keygen asks for a passphrase only while its input is the terminal.
        key = os.path.expanduser(key)
        done = _ssh_keygen("sign", "-q", "-f", key, "-n", NAMESPACE, f"{folder}/statement")
        if done.returncode:
            raise FumehoodError(f"ssh-keygen could not sign: {_error_line(done)}")
        replace_file(output, statement.line() + Path(folder, "statement.sig").read_bytes(), 0o644)
    return statement


def verified(policy: bytes, signature: bytes, signers: bytes) -> tuple[Statement, str]:
    """Return the statement and its signer. Raises unless an allowed signer signed this policy."""
    line, _, armour = _normalized(signature).partition(b"\n")
    if not line.startswith(b"{") or b"BEGIN SSH SIGNATURE" not in armour:
        raise refusal("its signature was not made by `fumehood policy sign`")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "signature").write_bytes(armour)
        Path(folder, "signers").write_bytes(_normalized(signers))
        files = ("-s", f"{folder}/signature", "-f", f"{folder}/signers")
        found = _ssh_keygen("find-principals", *files, data=b"")
        if found.returncode:
            fix = "a line of allowed_signers is like `you@example.com ssh-ed25519 AAAA...`"
            raise refusal(f"no allowed signer has signed it ({_error_line(found)})", fix)
        for signer in found.stdout.decode(errors="replace").splitlines():
            found = _ssh_keygen("verify", *files, "-n", NAMESPACE, "-I", signer, data=line + b"\n")
            if not found.returncode:
                return _check_digest(policy, Statement.parse(line)), signer
    raise refusal(f"its signature does not hold ({_error_line(found)})")


def _check_digest(policy: bytes, statement: Statement) -> Statement:
    if statement.digest == digest_of(policy):
        return statement
    plain = policy.replace(b"\r\n", b"\n")
    if statement.digest in (digest_of(plain), digest_of(plain.replace(b"\n", b"\r\n"))):
        fix = "mark it `-text` in .gitattributes, and sign it again"
        raise refusal("its line ends were changed after it was signed", fix)
    raise refusal("it was altered after it was signed", "review it, and sign it again")


def _normalized(data: bytes) -> bytes:
    """Undo the encoding and line endings of an editor or a checkout on Windows."""
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    lines = (line.strip() for line in data.decode(encoding, "replace").splitlines())
    return "".join(f"{line}\n" for line in lines if line).encode()


def _ssh_keygen(*arguments: str, data: bytes | None = None) -> subprocess.CompletedProcess[bytes]:
    if not (program := find_program("ssh-keygen", os.getcwd(), SYSTEM_PATH)):
        fix = "install it: `sudo apt install openssh-client` or `sudo dnf install openssh`"
        raise FumehoodError("ssh-keygen is not installed", Outcome.FAILED, fix)
    return subprocess.run([program, "-Y", *arguments], input=data, capture_output=True)


def _error_line(done: subprocess.CompletedProcess[bytes]) -> str:
    first = (done.stderr or done.stdout).decode(errors="replace").strip().partition("\n")[0]
    return first.strip(" .\r").rpartition("/signers:")[2] or f"exit status {done.returncode}"
