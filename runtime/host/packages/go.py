"""Go's settings: its variables, and the file that `go env -w` writes."""

import re
from collections.abc import Mapping

from .settings import Source

_PASSED = (
    r"GO(PROXY|NOPROXY|PRIVATE|SUMDB|NOSUMDB|INSECURE|VCS|FLAGS|TOOLCHAIN|111MODULE|EXPERIMENT"
    r"|OS|ARCH|AMD64|ARM|ARM64|FIPS140)|CGO_ENABLED"
)
_IN_FILE = rf"{_PASSED}|CGO_\w+|CC|CXX|AR|PKG_CONFIG"


def _converted(source: Source, settings: Mapping[str, str], passed: str) -> dict[str, str]:
    def proxy(found: re.Match[str]) -> str:
        text = found[0].strip()
        is_named = text in ("direct", "off") or ":/" in text
        return source.registry(text if is_named else f"https://{text}", netrc=True)

    return {
        name: re.sub(r"[^,|]+", proxy, text) if name == "GOPROXY" else source.other(text)
        for name, text in settings.items()
        if re.fullmatch(passed, name)
    }


def add_go(user: Source) -> None:
    chosen, places = user.environ.get("GOENV"), dict[str, str]()
    for file in user.files("" if chosen == "off" else chosen or f"{user.config_home}/go/env"):
        settings = dict(re.findall(r"(?m)^([A-Z]\w*)=(.*)", file.text))
        places = settings if file.is_trusted else {}
        if shown := _converted(file, settings, _IN_FILE):
            user.result.files[".config/go/env"] = "".join(f"{k}={v}\n" for k, v in shown.items())
    user.result.variables |= _converted(user, user.environ, _PASSED)
    cache, path = (user.environ.get(name) or places.get(name) for name in ("GOMODCACHE", "GOPATH"))
    if cache or path:
        user.move_cache("go", cache or f"{str(path).partition(':')[0]}/pkg/mod")
