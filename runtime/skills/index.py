"""The index of skills that the model is shown: names and descriptions, within a size budget."""

import heapq
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from difflib import get_close_matches
from functools import cached_property
from itertools import chain
from pathlib import Path

from fumehood.approvals import shortened
from fumehood.runtime.state.state import number_setting

from .catalog import plugin_parts
from .discovery import discover_summaries
from .installed.database import RegistryDb

BUDGET = 16_000
"""The most bytes in the listing, and in each search result."""
_LONGEST, _SHORT, _SHORTEST = 1024, 250, 80
_FOUND = 10
_MAX_WORDS = 32
_MORE = "{:,} more are not listed. Find them with `search_skills`."
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(f"(?=([{_UNSPACED}]{{2}}))|([^\\W_{_UNSPACED}]{{2,}})")
_ENDING = re.compile(r"(?<=\w{3})(?:ing|ed|es|s|e)$")
_COMMON = re.compile(
    r"a[nst]|and|are|be|by|can|do|for|from|how|i[nst]|m[ey]|o[fnr]|th(e|at|is)|to|with"
)


def normalize_name(name: str) -> str:
    """The listed form of a name that the model wrote."""
    return name.strip().lstrip("/").lower()


class SkillIndex:
    """The skills that the model may choose, with listing and keyword search."""

    def __init__(self, descriptions: Mapping[str, str]) -> None:
        self._descriptions = descriptions
        self._budget = int(number_setting("FUMEHOOD_SKILL_BUDGET", BUDGET))

    @classmethod
    def of(
        cls, workspace: str, state: Path, hides: Callable[[str], bool] | None = None
    ) -> "SkillIndex":
        """Build the index. Names have the same precedence as in `load_skill`.

        `hides` says whether the caller may not read the folder of a skill that is not installed.
        """
        with closing(RegistryDb(state)) as db:
            every = db.descriptions()
            every |= {p.name: p.description for p in plugin_parts(db, state) if p.implicit}
        for summary, installed in discover_summaries(workspace, state):
            is_shown = summary.implicit and (installed or not (hides and hides(summary.path)))
            every.setdefault(summary.name, summary.description if is_shown else None)
        return cls({name: text for name, text in every.items() if text is not None})

    def __len__(self) -> int:
        return len(self._descriptions)

    def __contains__(self, name: str) -> bool:
        return name in self._descriptions

    def without(self, names: Collection[str]) -> "SkillIndex":
        return SkillIndex({n: text for n, text in self._descriptions.items() if n not in names})

    @cached_property
    def _all_lines(self) -> list[str] | None:
        names = sorted(self._descriptions)
        tries = (self._lines(names, length, self._budget) for length in (_LONGEST, _SHORT))
        return next((lines for lines in tries if len(lines) == len(names)), None)

    @property
    def fits(self) -> bool:
        return self._all_lines is not None

    def listing(self, task: str = "") -> str:
        """Every skill if all fit the budget; otherwise the best matches for `task` come first."""
        if self._all_lines is not None:
            return "\n".join(self._all_lines)
        best = self._ranked(task, self._budget // 20)
        names = dict.fromkeys(chain(best, sorted(self._descriptions)))
        lines = self._lines(names, _SHORT, self._budget - len(_MORE.format(len(self))))
        return "\n".join([*lines, _MORE.format(len(self) - len(lines))])

    def brief(self, budget: int) -> str:
        """A listing for a reader that has room for only so many bytes."""
        names, budget = sorted(self._descriptions), min(budget, self._budget)
        for length in (_LONGEST, _SHORT, _SHORTEST):
            if len(lines := self._lines(names, length, budget)) == len(names):
                return "\n".join(lines)
        lines = self._lines(names, _SHORTEST, budget - len(_MORE.format(len(self))))
        return "\n".join([*lines, _MORE.format(len(self) - len(lines))])

    def search(self, query: str) -> str:
        return "\n".join(
            self._lines(self._ranked(query, _FOUND), _LONGEST, max(self._budget, BUDGET))
        )

    def not_found_message(self, name: str, *, is_active: bool = False) -> str:
        """What to tell a model that asked for a name which is not in the index."""
        if is_active:
            return f"{name} is at work already; follow its instructions"
        parts = [other for other in self._descriptions if other.endswith(f":{name}")]
        near = ", ".join(parts[:3] or get_close_matches(name[:128], self._descriptions))
        return "there is no such skill to use" + (f"; there is {near}" if near else "")

    def _lines(self, names: Iterable[str], length: int, budget: int) -> list[str]:
        lines = []
        for name in names:
            # One line each, so that a description cannot forge another entry or the prompt.
            text = " ".join(self._descriptions[name][: 4 * length].split())
            line = f"- {name}: {shortened(text, length)}"
            if (budget := budget - len(line.encode()) - 1) < 0:
                break
            lines.append(line)
        return lines

    @cached_property
    def _texts(self) -> list[tuple[str, str]]:
        return [(n, f"{n} {text[:_LONGEST].casefold()}") for n, text in self._descriptions.items()]

    def _ranked(self, query: str, most: int) -> list[str]:
        """The best matches. Rare words weigh more, and so do words in the name."""
        raw = (pair or word for pair, word in _WORD.findall(query[:4000].casefold()))
        words = dict.fromkeys(_ENDING.sub("", word) for word in raw if not _COMMON.fullmatch(word))
        scores = dict.fromkeys({query.strip().lower()} & self._descriptions.keys(), math.inf)
        for word in list(words)[:_MAX_WORDS]:
            names = [name for name, text in self._texts if word in text]
            weight = math.log(1 + len(self) / (len(names) or 1)) * min(len(word), 4)
            for name in names:
                scores[name] = scores.get(name, 0) + weight * (3 if word in name else 1)
        return heapq.nsmallest(most, scores, key=lambda name: (-scores[name], name))
