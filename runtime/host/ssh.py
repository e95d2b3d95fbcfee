"""The ssh that the user's git would run, for use outside the sandbox.

Guarantees: no repository's settings choose it, and it is not run if the workspace has a say in its
command, in the files that it reads its settings from, or in a program that those name.
"""

import glob
import os
import pwd
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from fumehood.sandbox import RefusedError, read_file
from fumehood.sandbox.egress.git.ssh_command import SshProgram, in_workspace

from .programs import find_program
from .secret_command import environment_outside
from .trusted_setup import UntrustedError, is_steered, steered_in, trusted_settings

_MAX_FILE = 1 << 20
_SETTING = re.compile(r'(?m)^[ \t]*"?(\w+)"?[ \t=]+(.*)')
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\\.|\S)+""")
_PROGRAM_KEYS = ("knownhostscommand", "pkcs11provider", "securitykeyprovider")


def user_ssh(git: str, workspace: str) -> SshProgram:
    places, home = [workspace], pwd.getpwuid(os.getuid()).pw_dir
    line = _command_line(git, workspace)
    if not line and not find_program("ssh", workspace):
        raise RefusedError(502, "ssh is not installed outside; install openssh-client")
    try:
        words = shlex.split(line or "ssh")
    except ValueError:
        raise RefusedError(502, "your git's ssh command has an unclosed quote") from None
    pairs = list(zip(["", *words], words, strict=False))
    if path := steered_in(shlex.join(word for flag, word in pairs if flag != "-i"), places):
        raise in_workspace(path)
    given = [w if flag == "-F" else w[2:] for flag, w in pairs if "-F" in (flag, w[:2]) and w[2:]]
    files = [os.path.join("/", os.path.expanduser(os.path.expandvars(file))) for file in given]
    settings = list(_settings_in(files or [f"{home}/.ssh/config"], f"{home}/.ssh", places))
    settings += () if files else _settings_in(["/etc/ssh/ssh_config"], "/etc/ssh", places)

    def steered(lines: Iterable[str]) -> str | None:
        return next(filter(None, (steered_in(x.replace("%d", home), places) for x in lines)), None)

    matches = (re.search(r"(?i)\bexec\b(.*)", value) for key, value in settings if key == "match")
    tests = [found[1] for found in matches if found]
    if path := steered([*tests, *(value for key, value in settings if key in _PROGRAM_KEYS)]):
        raise in_workspace(path)
    follows_cnames = any(key == "canonicalizepermittedcnames" for key, _ in settings)
    named = " ".join(value for key, value in settings if key in ("host", "match"))
    return SshProgram(
        ("/bin/sh", "-c", f'{line or "exec ssh"} "$@"', "ssh"),
        environment_outside(workspace) | {"SSH_ASKPASS_REQUIRE": "never"},
        is_custom=bool(line),
        passes_names_on=follows_cnames or any(re.search("%[hknpr]", test) for test in tests),
        aliases=frozenset(re.split(r'[\s,"]+', named)),
        steered_proxy=steered(value for key, value in settings if key == "proxycommand"),
    )


def _command_line(git: str, workspace: str) -> str:
    """In git's order. Empty for plain ssh."""
    if line := os.environ.get("GIT_SSH_COMMAND"):
        return line
    try:
        line = trusted_settings(git, [workspace], ("core.sshcommand",)).get("core.sshcommand")
    except UntrustedError as error:
        raise RefusedError(502, f"{error}; run this git command outside") from None
    return line or shlex.join(filter(None, [os.environ.get("GIT_SSH")]))


def _settings_in(
    files: Sequence[str], folder: str, places: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """The keys and values of these, and of whatever their `Include` lines could lead to."""
    pending, seen, home = list(files), set[str](), pwd.getpwuid(os.getuid()).pw_dir
    while pending:
        found = glob.glob(pattern := pending.pop())
        for path in (path for path in (pattern, *found) if is_steered(path, places)):
            raise in_workspace(path)
        for file in set(map(os.path.realpath, found)) - seen:
            seen.add(file)
            for key, value in _SETTING.findall(os.fsdecode(read_file(file, _MAX_FILE))):
                yield key.lower(), value
                for word in _WORD.findall(value) if key.lower() == "include" else ():
                    name = os.path.expandvars(re.sub(r"""["']|\\(?=\s)""", "", word))
                    # Versions of ssh differ on whether `~` is $HOME.
                    paths = {os.path.expanduser(name), re.sub("^(~|%d)(?=/)", lambda _: home, name)}
                    pending += (os.path.join(folder, path) for path in paths)
