"""cargo's settings. A token there is keyed by a registry's name, which any project can redefine."""

import os
import re
from functools import partial

from . import toml
from .settings import MALFORMED, Source, is_secret_name

_MAX_INCLUDE_DEPTH = 8
_PASSED = r"CARGO_(INCREMENTAL|(REGISTRY|REGISTRIES|NET|HTTP|BUILD|PROFILE|TARGET|TERM|ALIAS)_\w+)"
# The proxy and certificates are the sandbox's own.
_DROPPED = r"http[._](proxy|cainfo|proxy.cainfo)|credential-alias\..*"
_OUTPUT = r"(build[._])?(target|build).dir|install.root"
_PROVIDER = r"regist.*credential.providers?"
_LOCAL = r"source\..+\.(directory|local-registry)|paths|patch\..+\.path"


def _value(source: Source, keys: tuple[str, ...], text: str) -> str | None:
    key = ".".join(keys)
    if re.fullmatch(_PROVIDER, key):
        if text != "cargo:token":
            source.hint(
                "cargo",
                "cargo's credential providers do not run. Put the token in credentials.toml.",
            )
        return "cargo:token"
    if re.fullmatch(_DROPPED, key) or (re.fullmatch(_OUTPUT, key) and source.is_outside(text)):
        return None
    if re.fullmatch(r"registries[._].+[._]index|source\..+\.registry", key):
        return source.registry(text)
    if re.fullmatch(_LOCAL, key):  # Relative to the folder above that of the file.
        return source.registry(os.path.join(os.path.dirname(os.path.dirname(source.path)), text))
    if keys[0] == "env" and (not source.for_owner or is_secret_name(keys[1])):
        return None
    return None if is_secret_name(keys[-1]) and keys[0] != "alias" else source.other(text)


def _with_includes(file: Source, depth: int = 0) -> toml.Table:
    table, merged = toml.load(file), dict[str, object]()
    for entry in table.pop("include", ()):
        name = entry if isinstance(entry, str) else entry["path"]
        for other in file.files(os.path.join(os.path.dirname(file.path), name)):
            if depth == _MAX_INCLUDE_DEPTH or other.is_trusted != file.is_trusted:
                raise ValueError
            _merge(merged, _with_includes(other, depth + 1))
    _merge(merged, table)
    return merged


def _merge(table: toml.Table, later: toml.Table) -> None:
    for key, value in later.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            _merge(table[key], value)
        else:
            is_list = isinstance(value, list) and isinstance(table.get(key), list)
            table[key] = table[key] + value if is_list else value


def _as_variable(name: str) -> str:
    return name.upper().replace("-", "_")


def _field(table: toml.Table, key: str) -> dict[str, str]:
    registries = table.get("registries", {}).items()
    return {_as_variable(name): str(own[key]) for name, own in registries if key in own}


def add_cargo(user: Source) -> None:
    folder, result = user.environ.get("CARGO_HOME") or "~/.cargo", user.result
    urls: dict[str, str] = {}
    tokens: dict[str, str] = {}
    for name in ("config", "credentials"):  # cargo prefers the name with no extension.
        if not (file := next(user.files(f"{folder}/{name}", f"{folder}/{name}.toml"), None)):
            continue
        try:
            table = _with_includes(file)
            tokens |= _field(table, "token")
            if name == "config":
                urls |= _field(table, "index") if file.is_trusted else {}
                shown = toml.converted(table, partial(_value, file))
                result.files[".cargo/config.toml"] = toml.dumps(shown)
        except MALFORMED:
            result.files[f".cargo/{name}.toml"] = file.unreadable
    for name, text in user.environ.items():
        if found := re.fullmatch(r"CARGO_REGISTRIES_(\w+)_(INDEX|TOKEN)", name):
            (urls if found[2] == "INDEX" else tokens)[found[1]] = text
        if re.fullmatch(_PASSED, name) and (value := _value(user, (name[6:].lower(),), text)):
            result.variables[name] = value
    for name, token in tokens.items():
        if name not in urls:
            user.hint(
                name,
                f"cargo's token for {name.lower()} was not lent, since only a project says where "
                "it goes. Add that registry's index to ~/.cargo/config.toml.",
            )
        elif lent := user.lend_token(urls[name], token):
            result.variables[f"CARGO_REGISTRIES_{name}_TOKEN"] = lent


def project_toml(file: Source) -> str | None:
    """For cargo's or uv's file in a project. None if it has no login, and so is shown as it is."""
    table = toml.load(file)

    def convert(keys: tuple[str, ...], text: str) -> str | None:
        if keys[0] not in ("registry", "registries") or keys[-1] not in ("token", "secret-key"):
            return file.other(text)
        url = table["registries"][keys[1]].get("index") if keys[0] == "registries" else None
        return file.lend_token(str(url), text) if url and keys[-1] == "token" else None

    shown = toml.converted(table, convert)
    return None if shown == table else toml.dumps(shown)
