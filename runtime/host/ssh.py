"""The ssh that the user's git would run, for use outside the sandbox.

Guarantees: no repository's settings choose it, and it is not run if the workspace has a say in its
command or in the files that it reads its settings from, since those can name programs.
"""

import glob
import os
import pwd
import shlex
from collections.abc import Iterator, Sequence

from fumehood.git_process import run_git
from fumehood.sandbox import RefusedError, leads_through, read_file
from fumehood.sandbox.egress.git.ssh_command import SshProgram

from .programs import find_program, path_outside

_MAX_FILE = 1 << 20


def user_ssh(git: str, workspace: str) -> SshProgram:
    environment = dict(os.environ, PATH=path_outside(workspace), SSH_ASKPASS_REQUIRE="never")
    line = os.environ.get("GIT_SSH_COMMAND") or _ssh_command_setting(git, workspace)
    line = line or shlex.join(filter(None, [os.environ.get("GIT_SSH")]))
    if not line and not find_program("ssh", workspace):
        raise RefusedError(502, "ssh is not installed outside; install openssh-client")
    try:
        words = [os.path.expanduser(os.path.expandvars(word)) for word in shlex.split(line)]
    except ValueError:
        raise RefusedError(502, "your git's ssh command has an unclosed quote") from None
    home = pwd.getpwuid(os.getuid()).pw_dir
    pairs = list(zip(["", *words], words, strict=False))
    named = [word[word.find("/") :] for flag, word in pairs if "/" in word and flag != "-i"]
    given = [word for flag, word in pairs if flag == "-F"]
    for path in (*named, *_config_files(given or [f"{home}/.ssh/config"], home)):
        if leads_through(path, workspace):
            why = f"ssh would obey {path} outside the sandbox, and that is in the workspace"
            raise RefusedError(502, f"{why}; run this git command outside")
    command = ("/bin/sh", "-c", f'{line or "exec ssh"} "$@"', "ssh")
    return SshProgram(command, environment, is_custom=bool(line))


def _ssh_command_setting(git: str, workspace: str) -> str:
    """Looked up in the workspace, for the sake of the user's `includeIf`."""
    listing = ("config", "-z", "--show-scope", "--show-origin", "--get-all", "core.sshCommand")
    try:
        done = run_git([git, *listing], os.environ, cwd=workspace, timeout=5)
    except TimeoutError:
        raise RefusedError(504, "git took too long to read your settings") from None
    fields, line = os.fsdecode(done.stdout).split("\0"), ""
    for scope, origin, value in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        file = os.path.join(workspace, origin.removeprefix("file:"))
        if scope in ("system", "global") and not leads_through(file, workspace):
            line = value
    return line


def _config_files(files: Sequence[str], home: str) -> Iterator[str]:
    """These, and whatever their `Include` lines could lead to."""
    pending, seen = list(files), set[str]()
    while pending:
        yield (pattern := pending.pop())
        for file in set(glob.glob(pattern)) - seen:
            yield file
            seen.add(file)
            for line in os.fsdecode(read_file(os.path.realpath(file), _MAX_FILE)).splitlines():
                key, *names = line.replace("=", " ", 1).replace('"', "").split() or [""]
                for name in names if key.lower() == "include" else ():
                    path = home + name[1:] if name.startswith("~/") else os.path.expandvars(name)
                    pending.append(os.path.normpath(os.path.join(home, ".ssh", path)))
