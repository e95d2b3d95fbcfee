"""The package indexes that the user has configured. No skill or workspace can set them.

Guarantees: a login appears only in `logins`. Everywhere else there is `{NAME}`, which the build
replaces with the placeholder of that name. No placeholder can stand in a path or a query, so a URL
that seems to have a token there is refused.
"""

import base64
import configparser
import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urlsplit

from fumehood.credentials import Binding, checked_value
from fumehood.policy.patterns.hosts import HOST_SETS
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.packages.logins import NO_PASSWORDS, has_token_in_path
from fumehood.runtime.host.packages.npm import npm_files, npm_lines, npm_variables
from fumehood.runtime.host.packages.python import pip_files
from fumehood.runtime.host.packages.settings import netrc_login
from fumehood.runtime.state.policies import user_home

from ..sources.location import is_secure_url

_PYPI, _NPM = "https://pypi.org/simple", "https://registry.npmjs.org/"
_YES = ("1", "true", "yes", "on")


@dataclass(slots=True)
class Indexes:
    """The settings, network access and logins that a build gets."""

    pip: dict[str, str] = field(default_factory=dict)
    """pip's variables."""
    npm: dict[str, str] = field(default_factory=dict)
    """The lines of an `.npmrc`."""
    net_patterns: list[str] = field(default_factory=list)
    """As `net` patterns, without a method."""
    folders: list[str] = field(default_factory=list)
    """Local folders of wheels."""
    logins: dict[Binding, str] = field(default_factory=dict, repr=False)

    def allow(self, url: SplitResult, below: str) -> None:
        """Allow only the paths under `below`: the same login may open more than packages."""
        if has_token_in_path(url, " ".join(_extra_patterns())):
            message = (
                f"the URL of the package index at {url.hostname} seems to hold a token, "
                "which a build could read"
            )
            fix = "give it as a login; if its path has none, name that in FUMEHOOD_INDEX_HOSTS"
            raise FumehoodError(message, fix=fix)
        self.net_patterns.append(f"{_host_port(url)}{below.rstrip('/')}/**")
        if url.hostname == HOST_SETS["pypi"][0]:
            self.net_patterns += [f"{host}:443" for host in HOST_SETS["pypi"][1:]]

    def add_login(self, url: SplitResult, value: str) -> str:
        if not is_secure_url(url.geturl()):
            raise FumehoodError(f"the login for {url.hostname} is sent only over https")
        name = f"INDEX_LOGIN_{len(self.logins)}"
        self.logins[Binding(name, (_host_port(url),)).checked()] = checked_value(value)
        return f"{{{name}}}"


def _extra_patterns() -> list[str]:
    return os.environ.get("FUMEHOOD_INDEX_HOSTS", "").replace(",", " ").split()


def configured_indexes(*, pip: bool, npm: bool) -> Indexes:
    found = Indexes(net_patterns=_extra_patterns())
    if pip:
        _add_pip(found)
    if npm:
        _add_npm(found)
    return found


def _parsed(text: str) -> SplitResult:
    try:
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass
    shown = re.sub(r"(?<=[^:/])[/?].*", "", re.sub(r"(^|(?<=//))[^/]*@|(?<=//).*@", "", text))
    raise FumehoodError(f"the package index {shown!r}, in your settings, is no http(s) URL")


def _host_port(url: SplitResult) -> str:
    host = f"[{url.hostname}]" if ":" in (url.hostname or "") else url.hostname
    return f"{host}:{url.port or (443 if url.scheme == 'https' else 80)}"


def _bare(url: SplitResult) -> SplitResult:
    return url._replace(netloc=url.netloc.rpartition("@")[2])


def _add_pip(found: Indexes) -> None:
    settings = _pip_settings()
    offline = settings.get("no-index", "").lower() in _YES
    wanted = {
        "PIP_INDEX_URL": "" if offline else settings.get("index-url") or _PYPI,
        "PIP_EXTRA_INDEX_URL": "" if offline else settings.get("extra-index-url", ""),
        "PIP_FIND_LINKS": settings.get("find-links", ""),
    }
    found.pip = {
        name: " ".join(_pip_url(found, t) for t in text.split()) for name, text in wanted.items()
    }
    found.pip |= {
        "PIP_NO_INDEX": "1" if offline else "",
        "PIP_TRUSTED_HOST": settings.get("trusted-host", ""),
    }


def _pip_url(found: Indexes, text: str) -> str:
    if text.startswith(("file://", "/", "~")):
        folder = os.path.expanduser(unquote(text.removeprefix("file://")))
        found.folders.append(folder)
        return Path(folder).as_uri()
    url = _parsed(text)
    found.allow(url, url.path.rstrip("/").rpartition("/")[0])  # Files are beside `simple`.
    user, password = unquote(url.username or ""), unquote(url.password or "")
    if not user:
        user, password = netrc_login(
            os.environ.get("NETRC") or f"{user_home()}/.netrc", url.hostname or ""
        )
    if not user and not password:
        return text
    # Some hosts take the token as the username. An ordinary username is not made a secret, since
    # secrets are redacted from every response.
    is_username = password not in NO_PASSWORDS and (len(user) < 16 or "@" in user)
    login = quote(user, safe="") if is_username else found.add_login(url, user)
    if password:
        login += f":{password if password in NO_PASSWORDS else found.add_login(url, password)}"
    return url._replace(netloc=f"{login}@{_bare(url).netloc}").geturl()


def _pip_settings() -> dict[str, str]:
    """In pip's own order, the last winning. uv's index counts where pip has none."""
    environ, home = os.environ, user_home()
    own = environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    parser = configparser.RawConfigParser()
    for file in pip_files(environ, home):
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):  # Its message could quote a password.
            raise FumehoodError(f"{file} cannot be read", fix="see `pip config list`") from None
    settings = dict(_uv_settings(f"{own}/uv/uv.toml"))
    for section in filter(parser.has_section, ("global", "install")):
        settings |= {key.replace("_", "-"): value for key, value in parser.items(section)}
    named = ((k[4:].lower().replace("_", "-"), v) for k, v in environ.items() if k[:4] == "PIP_")
    return settings | {key: value for key, value in named if value}


def _uv_settings(file: str) -> Iterator[tuple[str, str]]:
    try:
        table = tomllib.loads(Path(file).read_text("utf-8-sig")) if os.path.isfile(file) else {}
        indexes = [
            (index["url"], index.get("default"))
            for index in table.get("index", ())
            if not index.get("explicit")
        ]
        default = next((url for url, is_default in indexes if is_default), table.get("index-url"))
        yield "extra-index-url", " ".join(url for url, is_default in indexes if not is_default)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FumehoodError(f"{file} cannot be read as uv's settings") from None
    yield (
        "index-url",
        os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL") or str(default or ""),
    )


def _add_npm(found: Indexes) -> None:
    settings = {"registry": _NPM} | _npm_settings()
    for key, text in settings.items():
        if re.fullmatch(r"(@[\w.-]+:)?registry", key):
            url = _parsed(text.rstrip("/") + "/")
            found.allow(url, url.path)
            found.npm[key] = _bare(url).geturl()
            place = f"//{_bare(url).netloc}{url.path}"
            for kind, value in _npm_login(settings, place, url):
                found.npm[f"{place}:{kind}"] = found.add_login(url, value)


def _npm_login(settings: dict[str, str], place: str, url: SplitResult) -> Iterator[tuple[str, str]]:
    """The login for the longest prefix of the URL's path that has one."""
    if url.username:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}"
        yield "_auth", base64.b64encode(login.encode()).decode()
        return
    while len(place) > 2:
        for kind in ("_authToken", "_auth"):
            if value := settings.get(f"{place}:{kind}"):
                yield kind, value
                return
        if (user := settings.get(f"{place}:username")) and f"{place}:_password" in settings:
            try:
                password = base64.b64decode(settings[f"{place}:_password"])
            except ValueError:
                raise FumehoodError(f"npm's _password for {place} is not base64") from None
            yield "_auth", base64.b64encode(f"{user}:".encode() + password).decode()
            return
        place = re.sub(r"([^/]+|/)$", "", place)


def _npm_settings() -> dict[str, str]:
    settings: dict[str, str] = {}
    for file in npm_files(os.environ, user_home()):
        if os.path.isfile(file) and os.access(file, os.R_OK):
            settings |= npm_lines(Path(file).read_text("utf-8-sig", "replace"), os.environ)
    return settings | npm_variables(os.environ)
