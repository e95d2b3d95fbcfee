"""From what git asks of `ssh` inside a sandbox to the command line of the user's ssh outside.

Guarantees: of the sandbox's arguments only a user, a host, a port and a path are used, none of
which can be an option or mean anything to a shell; the remote command is one of git's three; and
nothing is forwarded, shared or run locally, whatever the user's settings say.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fumehood.frozen import frozen

from ..contract import RefusedError

_NAME = r"\w[\w.-]{0,252}"
_DESTINATION = re.compile(rf"(?a)(?:(\w[\w.+@-]{{0,127}})@)?({_NAME}|[0-9A-Fa-f:.]{{2,45}})")
_COMMAND = re.compile(r"git[- ](upload-pack|upload-archive|receive-pack) '(.*)'")
_PATH = re.compile(r"(?!/?-)[\w./+@=,~% -]{1,1024}")
_FIXED = (
    *("BatchMode=yes", "ClearAllForwardings=yes", "Tunnel=no", "PermitLocalCommand=no"),
    *("RemoteCommand=none", "ControlMaster=no", "ControlPath=none", "SendEnv=GIT_PROTOCOL"),
    "CanonicalizeHostname=no",  # That would look a name up before it is allowed.
)
_MUST_BE_OFF = ("forwardagent", "forwardx11", "permitlocalcommand", "tunnel", "controlmaster")
_FORWARDS = ("localforward", "remoteforward", "dynamicforward", "controlpath")


@frozen
class SshProgram:
    """The user's ssh, as their git would start it."""

    command: tuple[str, ...]
    environment: Mapping[str, str]
    is_custom: bool
    passes_names_on: bool
    """Merely reading its settings gives the host's name to a program, or to DNS."""
    aliases: frozenset[str]
    """The hosts that its settings spell out."""
    steered_proxy: str | None
    """A path in the workspace that some `ProxyCommand` of its settings names."""


def in_workspace(path: str) -> RefusedError:
    why = f"ssh would obey {path} outside the sandbox, and that is in the workspace"
    return RefusedError(502, f"{why}; run this git command outside")


@frozen
class SshCall:
    """One run of ssh that git has asked for."""

    user: str | None
    host: str
    port: str | None
    service: str
    path: str
    protocol: str

    @classmethod
    def parse(cls, protocol: str, *words: str) -> "SshCall | None":
        """None for anything else than git's own use of ssh. `protocol` is $GIT_PROTOCOL."""
        options = re.fullmatch(
            r"(?:-o SendEnv=GIT_PROTOCOL )?(?:-[46] )?(?:-p ([0-9]{1,5}) )?",
            "".join(f"{word} " for word in words[:-2]),
        )
        place = _DESTINATION.fullmatch(words[-2]) if len(words) > 1 else None
        if not (options and place and (command := _COMMAND.fullmatch(words[-1]))):
            return None
        if not _PATH.fullmatch(command[2]):
            raise RefusedError(400, "a repository's path has characters that are not sent over SSH")
        version = protocol if re.fullmatch("version=[012]", protocol) else "version=0"
        return cls(place[1], place[2], options[1], command[1], command[2], version)

    def arguments(self, *options: str) -> list[str]:
        return [
            *("-a", "-k", "-x", "-T"),  # No agent, Kerberos ticket, X11 or terminal.
            *(f"-o{option}" for option in _FIXED),
            *options,
            *(("-l", self.user) if self.user else ()),
            *(("-p", self.port) if self.port else ()),
            *("--", self.host, f"git-{self.service} '{self.path}'"),
        ]


class SshSettings:
    """What `ssh -G` prints: the settings in force for one host."""

    def __init__(self, listing: str) -> None:
        self._values = values = defaultdict[str, list[str]](list)
        for line in listing.splitlines():
            key, _, value = line.partition(" ")
            values[key].append(value)
        self.host, self.port, self.user = (self._one(key) for key in ("hostname", "port", "user"))
        self.is_proxied = any(self._is_on(key) for key in ("proxycommand", "proxyjump"))
        if not (self.host and self.port):
            raise RefusedError(502, "your ssh command is not OpenSSH's, so its host cannot be told")
        for key in filter(self._is_on, (*_MUST_BE_OFF, *_FORWARDS)):
            raise RefusedError(502, f"your ssh command forces {key}; move that to ~/.ssh/config")

    def has_credentials(self, environment: Mapping[str, str]) -> bool:
        files: Sequence[str] = self._values["identityfile"]
        return (
            self.is_proxied
            or any(environment.get(name) for name in ("SSH_AUTH_SOCK", "KRB5CCNAME"))
            or any(self._is_on(key) for key in ("identityagent", "pkcs11provider"))
            or any(re.search("[%$]", file) or _may_exist(file) for file in files)
        )

    def _one(self, key: str) -> str:
        return next(iter(self._values[key]), "")

    def _is_on(self, key: str) -> bool:
        return self._one(key) not in ("", "no", "none", "false")


def _may_exist(file: str) -> bool:
    """ssh takes `~` from the user database, and not from $HOME."""
    import pwd

    if file.startswith("~/"):
        file = pwd.getpwuid(os.getuid()).pw_dir + file[1:]
    return os.path.exists(os.path.join("/", os.path.expanduser(file)))
