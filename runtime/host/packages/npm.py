"""npm's settings. Each login there is keyed by the host and path that it is for."""

import base64
import contextlib
import json
import re
from collections.abc import Mapping

from .settings import Source, is_secret_name

_LOGIN = r"(?:(//.+):)?(_authToken|_authtoken|_auth|_password)"
_REFERENCE = r"\$\{(\w+)\??\}"
_REGISTRY = "https://registry.npmjs.org/"
# The proxy and certificates are the sandbox's own. npm sets the last ones for its scripts.
_DROPPED = (
    r"(https?-)?proxy|no-?proxy|ca(\[\])?|cafile|cert|(.*:)?(certfile|keyfile)|(user|global)config"
    r"|(local|global)-prefix|user-agent|npm-version|node-gyp|init-module"
)
_OUTPUT = r"prefix|tmp|.*-?dir|pack-destination"


def npm_files(environ: Mapping[str, str], home: str) -> list[str]:
    """The last wins."""
    named = npm_variables(environ)
    system = ["/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"]
    return [*system, named.get("globalconfig", ""), named.get("userconfig") or f"{home}/.npmrc"]


def npm_variables(environ: Mapping[str, str]) -> dict[str, str]:
    named = {k[11:]: v for k, v in environ.items() if k.lower().startswith("npm_config_") and v}
    return {k if k[:2] == "//" else re.sub("(?!^)_", "-", k).lower(): v for k, v in named.items()}


def npm_lines(text: str, environ: Mapping[str, str] | None) -> list[tuple[str, str]]:
    """As npm's `ini` reads them, up to the first section. With no `environ`, `${NAME}` stays."""
    lines = []
    for line in re.split(r"[\r\n]+", text):
        if re.fullmatch(r"\[[^\]]*\]\s*", line):
            break
        key, equals, value = line.partition("=")
        pair = [_unquoted(key), _unquoted(value) if equals else "true"]
        if environ is not None:
            pair = [re.sub(_REFERENCE, lambda name: environ.get(name[1], ""), p) for p in pair]
        # A line with no = may be a token that was wrapped, and one in UTF-16 may be anything.
        if pair[0] and "\0" not in line and (equals or re.fullmatch(r"[a-z-]{1,30}", pair[0])):
            lines.append((pair[0], pair[1]))
    return lines


def _unquoted(text: str) -> str:
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        with contextlib.suppress(ValueError):
            return str(json.loads(text))
        return text[1:-1]
    return re.sub(r"\\([\\;#])|[;#].*", lambda found: found[1] or "", text).strip()


def _converted(
    source: Source, lines: list[tuple[str, str]], registry: str
) -> list[tuple[str, str]]:
    kept = []
    for key, text in lines:
        value: str | None = None
        if login := re.fullmatch(_LOGIN, key):
            place = login[1] or "//" + re.sub(r"^.*?//(.*@)?", "", registry)
            is_reference = not source.is_trusted and re.fullmatch(_REFERENCE, text)
            value = text if is_reference else _login(source, place, login[2], text)
        elif key == "cache":
            source.move_cache("npm", text)
            value = None if source.is_outside(text) else text
        elif re.fullmatch(r"(@.+:)?registry", key):
            value = source.registry(text)
        elif not re.fullmatch(_DROPPED, key) and (
            text in ("true", "false") or not is_secret_name(key)
        ):
            is_elsewhere = re.fullmatch(_OUTPUT, key) and source.is_outside(text)
            value = None if is_elsewhere else source.other(text)
        if value is not None and not re.match(r"//[^/]*@", key):
            kept.append((key, value))
    return kept


def _login(source: Source, place: str, kind: str, text: str) -> str | None:
    """The place has no scheme. With no port it is taken for https, which a login needs."""
    url = f"https:{place}"
    if kind.lower() == "_authtoken":
        return source.lend(url, text) if text else None
    try:
        plain = base64.b64decode(text + "==").decode()
    except ValueError:
        return source.lend(url, text) if kind == "_auth" else None
    if kind == "_password":
        shown = source.lend(url, plain)
    else:
        user, _, password = plain.partition(":")
        pair = source.lend_basic(url, user, password) if password else None
        if not password:
            return source.lend(url, text)
        shown = pair and ":".join(pair)
    return shown and base64.b64encode(shown.encode()).decode()


def _written(lines: list[tuple[str, str]]) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text) if re.search(r"""[;#\\\r\n"']|^\s|\s$""", text) else text

    return "".join(f"{quoted(key)}={quoted(value)}\n" for key, value in lines)


def add_npm(user: Source) -> None:
    named, result = npm_variables(user.environ), user.result
    files = [
        (file, npm_lines(file.text, user.environ if file.is_trusted else None))
        for file in user.files(*npm_files(user.environ, user.home))
    ]
    trusted = {key: text for file, lines in files if file.is_trusted for key, text in lines}
    registry = (trusted | named).get("registry", _REGISTRY)
    lines = [line for file, own in files for line in _converted(file, own, registry)]
    for key, value in _converted(user, list(named.items()), registry):
        if key.startswith("//"):  # Not every shell passes such a variable on.
            lines.append((key, value))
        else:
            result.variables[f"npm_config_{key.replace('-', '_')}"] = value
    if lines:
        result.files[".npmrc"] = _written(lines)


def project_npmrc(file: Source) -> str:
    """Its `${NAME}` is left to npm, which finds at most a placeholder there."""
    lines, result = npm_lines(file.text, None), file.result
    kept = _converted(file, lines, dict(lines).get("registry", _REGISTRY))
    for key, text in kept:
        if not re.fullmatch(_LOGIN, key) or not (reference := re.fullmatch(_REFERENCE, text)):
            continue
        name, users = reference[1], dict(npm_lines(result.files.get(".npmrc", ""), None))
        if key in users and is_secret_name(name):
            result.variables.setdefault(name, users[key])
        elif name in file.environ:
            file.hint(
                "npm",
                f"a project's .npmrc may not say where ${name} goes. "
                "If you trust that line, copy it to ~/.npmrc.",
            )
    return _written(kept)
