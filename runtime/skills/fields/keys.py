"""Sorting the keys that fumehood does not act on: harmless ones, and ones that may restrict."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from fumehood.approvals import shortened
from fumehood.lazy_regex import lazy_regex

_DESCRIPTIVE = lazy_regex(
    r"name|displayname|title|description|version|authors?|license|homepage|repository|keywords"
    r"|tags|category|color|metadata|interface|\$schema|\$?comment"
)
_RESTRICTIVE = lazy_regex(
    r"^(disallow|deny|denied|block(ed|list|$)|forbid|prohibit|restrict|disable|exclude|never|only"
    r"|readonly|sandbox|isolat|permission|max|allow|(require|need)s?(approval|confirm|permission))"
    r"|(enabled|included?)tools|(allow|deny|white|black)list"
)
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


def plain_key(key: str) -> str:
    """The same for `disallowedTools`, `disallowed-tools` and `disallowed_tools`."""
    return re.sub(r"[-_\s]", "", key.lower())


def as_boolean(value: object) -> bool | None:
    return _BOOLEANS.get(str(value).strip().lower())


def other_keys(fields: Mapping[str, Any], known: Collection[str]) -> tuple[list[str], list[str]]:
    """The quoted keys beside `known` that ask for something: the harmless, then the restrictive."""
    unused, unmet = list[str](), list[str]()
    for key, value in fields.items():
        plain = plain_key(key)
        if value is None or plain in known or _DESCRIPTIVE.fullmatch(plain):
            continue
        # `allowNetwork: false` restricts, and so does `readOnly: true`. Their opposites do not.
        is_lifted = as_boolean(value) is plain.startswith("allow") and not plain.startswith("max")
        restricts = _RESTRICTIVE.search(plain) and not is_lifted
        (unmet if restricts else unused).append(f"`{shortened(key, 60)}`")
    return unused, unmet
