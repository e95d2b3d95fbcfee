"""The AWS region that the user's own tools would take. It is no secret, and clients need one."""

import contextlib
import re
from collections.abc import Mapping

_PROFILE = re.compile(r"(?:--profile[ =]+|AWS_PROFILE=)['\"]?([\w.+@-]+)")


def region_variables(environ: Mapping[str, str], home: str, command: str) -> dict[str, str]:
    """`command` gives the key, and may name its profile."""
    import configparser

    region = environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION") or ""
    named = _PROFILE.search(command)
    profile = named[1] if named else environ.get("AWS_PROFILE", "default")
    settings = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error, UnicodeError):
        settings.read(environ.get("AWS_CONFIG_FILE") or f"{home}/.aws/config")
    for section in (f"profile {profile}", profile):
        region = region or settings.get(section, "region", fallback="")
    is_valid = re.fullmatch(r"[a-z0-9-]{1,32}", region)
    return dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), region) if is_valid else {}
