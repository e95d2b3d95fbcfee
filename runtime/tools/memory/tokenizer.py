"""Splits entries and queries alike into index terms, so a query is never parsed as FTS5 syntax.

SQLite's own tokenizer folds and stems them. Scripts that have no spaces are first cut into
single characters and overlapping pairs, so that a word of any length can be found.
"""

import re
import sqlite3
import threading
import unicodedata
from collections.abc import Callable
from itertools import pairwise

# Thai, kana, the Han blocks, and Hangul, whose particles are joined to their words.
_UNSPACED = re.compile(
    "[\u0e01-\u0e4e\u3005\u3007\u3041-\u30fa\u30fc\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3"
    "\uf900-\ufaff\U00020000-\U000323af]+"
)
_STOP_WORDS = re.compile(
    r"\b(a[nst]?|about|and|are|be|by|did|do|does|for|from|how|i[nst]?|m[ey]|o[fnr]|our"
    r"|th(e|at|is)|to|was|we|wh(at|en|ere|ich|o)|with)\b"
)
_TABLES = """
    CREATE VIRTUAL TABLE sample USING fts5(
        text, content = '', columnsize = 0,
        tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* Co Mc Mn'"
    );
    CREATE VIRTUAL TABLE terms USING fts5vocab(sample, instance);
"""


class Tokenizer:
    """Runs SQLite's FTS5 tokenizer in an in-memory database."""

    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._db.executescript(_TABLES)
        self._lock = threading.Lock()

    def close(self) -> None:
        self._db.close()

    def of_entry(self, text: str) -> list[str]:
        return self._terms(_folded(text), lambda run: [*run, *_pairs(run)])

    def of_query(self, text: str) -> list[str]:
        def cut(run: str) -> list[str]:
            return _pairs(run) or [run]

        text = _folded(text)
        terms = self._terms(_STOP_WORDS.sub(" ", text), cut) or self._terms(text, cut)
        return list(dict.fromkeys(terms))

    def _terms(self, text: str, cut: Callable[[str], list[str]]) -> list[str]:
        spaced = _UNSPACED.sub(lambda run: f" {' '.join(cut(run[0]))} ", text)
        with self._lock:
            self._db.execute("BEGIN")
            try:
                self._db.execute("INSERT INTO sample (rowid, text) VALUES (1, ?)", (spaced,))
                rows = self._db.execute("SELECT term FROM terms ORDER BY offset")
                # Porter's stem of "deploy" ends in i, and that of "deployment" in y.
                return [f"{t[:-1]}i" if t[3:].endswith("y") else t for (t,) in rows if t]
            finally:
                self._db.execute("ROLLBACK")


def is_pair(term: str) -> bool:
    return len(term) == 2 and _UNSPACED.fullmatch(term) is not None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text.encode(errors="replace").decode()).casefold()


def _pairs(run: str) -> list[str]:
    return [first + second for first, second in pairwise(run)]
