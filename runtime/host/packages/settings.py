"""What the readers of each tool's settings share, and the result that they fill in.

Guarantees: a login is bound to the URL that its own source gives it. A file that the workspace has
a say in is untrusted: it expands no variable, shows no folder, and gets no login but its own.
"""

import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote, urlsplit

from fumehood.credentials import CredentialError, checked_value
from fumehood.policy import ReadAccess
from fumehood.policy.builtin import LOGIN_PREFIX
from fumehood.real_path import real_path
from fumehood.sandbox import host_and_port, read_file, within
from fumehood.sandbox.view.toolchain import leads_through

from .logins import NO_PASSWORDS, Login, has_token_in_path

MAX_FILE, MAX_LOGINS = 1 << 20, 100
MALFORMED = (ValueError, TypeError, AttributeError, LookupError, RecursionError)
"""What reading a file of the wrong shape raises."""
_URL = r"(?i)\b[a-z][a-z0-9+.-]{0,30}://\S+"
_SECRET_NAME = (
    r"(?i)token|passw|passphrase|secret|credential|login|(^|[\W_])(_?auth|otp|pass|pwd|\w*key)$"
)
_HIDDEN_URL = "fumehood-hid-a-token-in-this-url://{}/"
_INDEX_FOLDERS = ("simple", "+simple", "index", "index.git")  # The packages are beside these.
# A tool's check for a newer version of itself raises a question about a host, even in `npm test`.
_NO_UPDATE_CHECKS = {"npm_config_update_notifier": "false", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}


@dataclass(slots=True)
class Settings:
    """The variables, files and logins that one chain gets."""

    variables: dict[str, str] = field(default_factory=_NO_UPDATE_CHECKS.copy)
    files: dict[str, str] = field(default_factory=dict)
    """By path in the private home."""
    stand_ins: dict[str, bytes] = field(default_factory=dict)
    """For files of the workspace, by absolute path."""
    shown: list[str] = field(default_factory=list)
    """The local registries and files of constraints that the settings name."""
    caches: dict[str, str] = field(default_factory=dict)
    """For each tool whose settings move its cache, where to."""
    logins: dict[tuple[str, str, bool], Login] = field(default_factory=dict)
    hints: dict[str, str] = field(default_factory=dict)
    """Why a login is missing, each with a host or a word that shows a failure to be about it."""
    read: dict[str, object] = field(default_factory=dict)
    """The `stamp` of each file that this rests on."""


def stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def is_secret_name(name: str) -> bool:
    return bool(re.search(_SECRET_NAME, name))


@dataclass(frozen=True)
class Source:
    """Where some settings come from: the environment, or one file with its `text`."""

    result: Settings
    environ: Mapping[str, str]
    home: str
    workspace: str
    for_owner: bool
    access: ReadAccess
    offers: Callable[[str, str], bool]
    """Whether the chain gets a login, by its name and host."""
    path: str = ""
    text: str = ""
    is_trusted: bool = True

    @property
    def config_home(self) -> str:
        return self.environ.get("XDG_CONFIG_HOME") or f"{self.home}/.config"

    def files(self, *paths: str) -> Iterator["Source"]:
        """Those of the files that exist, and that no rule denies."""
        for path in (self.absolute(path) for path in paths if path and "\0" not in path):
            self.result.read[path] = found = stamp(path)
            if not found:
                continue
            real = real_path(path)
            if not os.path.isfile(real) or any(
                self.access.denies(p, is_folder=False) for p in (path, real)
            ):
                continue
            is_trusted = self.is_trusted and not leads_through(path, self.workspace)
            if is_trusted or self._is_workspaces_own(path, real):
                text = read_file(real, MAX_FILE + 1).decode("utf-8-sig", "replace")
                yield replace(
                    self, path=path, text=re.sub("\r\n?", "\n", text), is_trusted=is_trusted
                )

    def _is_workspaces_own(self, path: str, real: str) -> bool:
        """A call could have made a symlink to any file, such as `.env`."""
        is_same_kind = os.path.basename(path) == os.path.basename(real)
        return within(real, self.workspace) and (is_same_kind or not self.access.forbids(real))

    def checked_text(self) -> str:
        if len(self.text.encode()) >= MAX_FILE or "\0" in self.text:
            raise ValueError
        return self.text

    @property
    def unreadable(self) -> str:
        """In place of the file, so that its tool stops as it would outside, and shows the cause."""
        return f"fumehood cannot read {self.path} (it must be valid, in UTF-8 and under 1 MiB)\n"

    def absolute(self, path: str) -> str:
        return os.path.join(
            self.workspace, self.home + path[1:] if path[:2] in ("~", "~/") else path
        )

    def is_outside(self, value: str) -> bool:
        return value.startswith(("/", "~")) and not within(self.absolute(value), self.workspace)

    def move_cache(self, tool: str, path: str) -> None:
        if self.is_trusted:
            self.result.caches[tool] = self.absolute(path)

    def hint(self, about: str, text: str) -> None:
        self.result.hints[text] = about

    def lend(self, url: str, value: str, header: str = "") -> str | None:
        """A placeholder for downloads from below `url`. None if the chain gets no such login."""
        logins = self.result.logins
        try:
            parts = urlsplit(re.sub(r"^\w+\+", "", url))
            host, port = parts.hostname or "", parts.port or (80 if parts.scheme == "http" else 443)
        except ValueError:
            return None
        if not re.fullmatch(r"[\w.:-]+", host) or len(logins) >= MAX_LOGINS:
            return None
        try:
            value = checked_value(value)
        except CredentialError as error:
            self.hint(host, f"the login for {host} is not used: {error}.")
            return None
        if parts.scheme == "http" and host not in ("localhost", "127.0.0.1"):
            self.hint(host, f"the login for {host} is sent only over https.")
        above, _, last = (path := parts.path.rstrip("/")).rpartition("/")
        place = (port, above if last in _INDEX_FOLDERS else path)
        if not (login := logins.get(key := (host, f"{header} {value}", self.is_trusted))):
            name = LOGIN_PREFIX + re.sub(r"[^A-Z0-9]", "_", host.upper())[:100]
            while any(other.name == name for other in logins.values()):
                name += f"_{len(logins)}"
            if not self.offers(name, where := host_and_port(host, port, (443,))):
                rule = f'allow: {{secret: ["{LOGIN_PREFIX}*@{where}"]}}'
                self.hint(
                    host, f"your login for {where} was not lent. The rule that lends it is {rule}"
                )
                return None
            login = Login(name, host, (), header, secrets.token_hex(18), value)
        logins[key] = replace(login, places=(*login.places, place))
        return login.placeholder

    def lend_token(self, url: str, value: str, header: str = "") -> str | None:
        """For the whole value of a header, which may begin with a scheme such as `Bearer`."""
        scheme, space, token = value.strip().rpartition(" ")
        if not re.fullmatch(r"[A-Za-z]{0,10}", scheme):
            scheme, space, token = "", "", value
        placeholder = self.lend(url, token, header)
        return placeholder and scheme + space + placeholder

    def lend_basic(self, url: str, user: str, password: str) -> tuple[str, str] | None:
        """An ordinary username is no secret, or it would be redacted from all output."""
        if password in NO_PASSWORDS:
            is_token = bool(password) or len(user) >= (8 if re.search(r"\d", user) else 20)
        else:
            is_token = len(user) >= 16 and bool(re.search(r"\d", user))
        shown_user = self.lend(url, user) if is_token and "@" not in user else user
        shown = password if password in NO_PASSWORDS else self.lend(url, password)
        return None if shown_user is None or shown is None else (shown_user, shown)

    def registry(self, text: str, *, netrc: bool = False) -> str:
        """The URL or path of a registry, with a placeholder for any login."""
        if text.startswith(("file:", "/", "~")):
            path = self.absolute(unquote(re.sub(r"^file:(//(localhost)?)?", "", text)))
            self.result.shown += [path] if self.is_trusted else []
            return path if text.startswith("~") else text
        if not (found := re.fullmatch(r"(?s)(.*?://)(?:(.*?)@(?![^/]*@))?([^@]*(?:/.*)?)", text)):
            return text.rpartition("@")[2]
        start, login, rest = found[1], found[2] or "", found[3]
        if re.match(r"[^:/]*(:\d*)?/", login):  # The @ is in the path.
            login, rest = "", f"{login}@{rest}"
        try:
            url = urlsplit(start + rest)
        except ValueError:
            return _HIDDEN_URL.format("")
        if has_token_in_path(url, self.environ.get("FUMEHOOD_INDEX_HOSTS", "")):
            self.hint(
                "hid-a-token",
                f"the URL of the registry at {url.hostname} seems to hold a token. "
                "Give it as a login; if its path has none, name that in FUMEHOOD_INDEX_HOSTS.",
            )
            return _HIDDEN_URL.format(url.netloc)
        user, colon, password = login.partition(":")
        if netrc and not password and self.is_trusted:
            self._add_netrc(start + rest, url.hostname or "")
        if start.endswith("ssh://") and not colon:
            return text
        if login and (lent := self.lend_basic(start + rest, unquote(user), unquote(password))):
            return f"{start}{quote(lent[0], safe='')}{colon}{lent[1]}@{rest}"
        return start + rest

    def registries(self, text: str, *, netrc: bool = False) -> str:
        return " ".join(self.registry(word, netrc=netrc) for word in text.split())

    def other(self, text: str) -> str:
        """The value of any other setting. Each URL in it is treated as a registry's."""
        return re.sub(_URL, lambda url: self.registry(url[0]) if "@" in url[0] else url[0], text)

    def _add_netrc(self, url: str, host: str) -> None:
        for file in self.files(self.environ.get("NETRC") or "~/.netrc"):
            user, password = netrc_login(file.path, host)
            if password and (lent := file.lend_basic(url, user, password)):
                lines = self.result.files.get(".netrc", "")
                line = f"machine {host} login {lent[0] or 'token'} password {lent[1]}\n"
                self.result.files[".netrc"] = lines if line in lines else lines + line


def netrc_login(file: str, host: str) -> tuple[str, str]:
    import netrc

    try:
        user, _, password = netrc.netrc(file).hosts.get(host, ("", "", ""))
    except (OSError, UnicodeError, netrc.NetrcParseError):  # pip ignores these too.
        return "", ""
    return user, password or ""
