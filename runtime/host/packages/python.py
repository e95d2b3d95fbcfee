"""The settings of pip and uv."""

import os
import re
from collections.abc import Mapping
from functools import partial

from fumehood.sandbox import OWN_FILES

from . import toml
from .settings import MALFORMED, Source, is_secret_name

_REGISTRY = r"((extra-)?index-url|pypi-url|(default-)?index|find-links|url)"
_INPUT = r"(build-)?constraints?|overrides?|requirement"
# The proxy, certificates and caches are the sandbox's own.
_DROPPED = (
    r"proxy|https?-proxy|(client-)?cert|config-file|keyring-provider|link-mode|env-file|publish-.*"
    r"|python-install-dir|run-recursion-depth|internal-.*"
)
_OUTPUT = r".*-dir|target|prefix|root|src|log(-file)?|project(-environment)?"


def _value(source: Source, tool: str, key: str, text: str) -> str | None:
    key = key.lower().replace("_", "-").removeprefix("--")
    if key == "cache-dir":
        source.move_cache(tool, text)
        return None if source.is_outside(text) else text
    if re.fullmatch(_DROPPED, key) or is_secret_name(key):
        return None
    if re.fullmatch(_REGISTRY, key) or re.fullmatch(_INPUT, key):
        named = (re.split(r"^([\w.-]+=)", word)[-2:] for word in text.split())  # uv's name=URL.
        return " ".join("".join(w[:-1]) + source.registry(w[-1], netrc=True) for w in named)
    return None if re.fullmatch(_OUTPUT, key) and source.is_outside(text) else source.other(text)


def pip_files(environ: Mapping[str, str], home: str) -> list[str]:
    """In pip's own order, the last winning."""
    own = environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    files = [f"{top}/pip/pip.conf" for top in environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")]
    files += ["/etc/pip.conf", f"{home}/.pip/pip.conf", f"{own}/pip/pip.conf"]
    chosen = environ.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull or os.path.isfile(chosen):
        return [] if chosen == os.devnull else [*files[:-2], chosen]
    return files


def pip_conf(*files: Source) -> str:
    import configparser

    sections: dict[str, dict[str, str]] = {}
    for file in files:
        parser = configparser.RawConfigParser()
        try:
            parser.read_string(file.checked_text())
        except (configparser.Error, ValueError):
            return file.unreadable
        for name in parser.sections():
            for key, text in parser.items(name):
                if (value := _value(file, "pip", key, text)) is not None:
                    lines = value.replace("\n", "\n    ")
                    sections.setdefault(name, {})[key.replace("_", "-")] = lines
    return "".join(
        f"[{name}]\n" + "".join(f"{key} = {value}\n" for key, value in section.items())
        for name, section in sections.items()
    )


def add_pip(user: Source) -> None:
    files = list(user.files(*pip_files(user.environ, user.home)))
    if files and (text := pip_conf(*files)):
        user.result.files[".config/pip/pip.conf"] = text
    for prefix in filter(None, map(user.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))):
        for file in (file for file in user.files(f"{prefix}/pip.conf") if file.is_trusted):
            user.result.stand_ins[os.path.realpath(file.path)] = pip_conf(file).encode()
    _add_variables(user, "pip")


def _add_variables(user: Source, tool: str) -> None:
    prefix = f"{tool.upper()}_"
    for name, text in user.environ.items():
        is_own = name.startswith(prefix) and not re.fullmatch(r"UV_INDEX_\w+_USERNAME", name)
        if is_own and (value := _value(user, tool, name.removeprefix(prefix), text)) is not None:
            user.result.variables[name] = value


def add_uv(user: Source) -> None:
    environ, result = user.environ, user.result
    system = [f"{top}/uv/uv.toml" for top in environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")]
    places = {
        ".config/system/uv/uv.toml": [*system, "/etc/uv/uv.toml"],
        ".config/uv/uv.toml": [f"{user.config_home}/uv/uv.toml"],
    }
    if chosen := environ.get("UV_CONFIG_FILE"):
        places = {".config/uv/uv.toml": [chosen]}
    urls: dict[str, str] = {}
    for place, paths in places.items():
        if file := next(user.files(*paths), None):
            result.files[place] = _uv_toml(file, urls)
            if chosen:
                result.variables["UV_CONFIG_FILE"] = f"{OWN_FILES}/{place}"
            elif "/system/" in place:
                result.variables["XDG_CONFIG_DIRS"] = f"{OWN_FILES}/.config/system:/etc/xdg"
    _add_variables(user, "uv")
    listed = " ".join(environ.get(name, "") for name in ("UV_INDEX", "UV_DEFAULT_INDEX"))
    urls |= dict(re.findall(r"(?<!\S)([\w.-]+)=(\S+)", listed))
    _add_index_logins(user, {re.sub(r"[^A-Z0-9]", "_", n.upper()): url for n, url in urls.items()})


def _uv_toml(file: Source, urls: dict[str, str]) -> str:
    """Adds the URLs of its named indexes to `urls`."""
    try:
        table = toml.load(file)
        indexes = (*table.get("pip", {}).get("index", ()), *table.get("index", ()))
        urls |= {i["name"]: str(i["url"]) for i in indexes if "name" in i and file.is_trusted}
        return toml.dumps(toml.converted(table, partial(_uv_value, file)))
    except MALFORMED:
        return file.unreadable


def _uv_value(file: Source, keys: tuple[str, ...], text: str) -> str | None:
    return _value(file, "uv", keys[-1], text)


def _add_index_logins(user: Source, urls: Mapping[str, str]) -> None:
    found = (re.fullmatch(r"UV_INDEX_(\w+)_(USERNAME|PASSWORD)", name) for name in user.environ)
    for index in dict.fromkeys(match[1] for match in found if match):
        names = (f"UV_INDEX_{index}_USERNAME", f"UV_INDEX_{index}_PASSWORD")
        if index not in urls:
            user.hint(
                "index",
                f"{names[1]} was not lent, since only a project says where it goes. "
                "Add that index to ~/.config/uv/uv.toml, with explicit = true.",
            )
        elif lent := user.lend_basic(urls[index], *(user.environ.get(n, "") for n in names)):
            user.result.variables |= {n: text for n, text in zip(names, lent, strict=True) if text}
