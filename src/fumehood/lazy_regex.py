"""Regular expressions that are compiled when they are first used, since most calls use few."""

import re
from typing import Any, AnyStr, cast


class _LazyPattern:
    """Has the methods of the compiled pattern. The functions of `re` do not take it for one."""

    def __init__(self, pattern: Any, flags: int) -> None:
        self._source = pattern, flags

    def __getattr__(self, name: str) -> object:
        found = getattr(re.compile(*self._source), name)
        setattr(self, name, found)
        return found


def lazy_regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    return cast("re.Pattern[AnyStr]", _LazyPattern(pattern, flags))
