"""Ranking entries by relevance and age.

Guarantees: what untrusted authors wrote has no effect on which trusted entries are found, or on
their order; and the user's best matches keep a third of the places against the agent's.

FTS5's own `bm25()` visits every entry that has a term, so a common word costs what the archive
costs. Here the index only names candidates, newest first and up to `WINDOW` for each of: a term,
a pair of the rarer common terms, and all terms together. BM25 is then worked out for those.
"""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations, islice

from .entry import MemoryEntry, Standing
from .store import Shelf, Store
from .tokenizer import is_pair

WINDOW = 200
MAX_QUERY, MAX_TERMS = 1000, 32
_PAIRED = 4
_K1, _B = 1.2, 0.5
_HALF_LIFE, _MIN_AGE_FACTOR = 30 * 86400, 0.6
"""With age, a score decays towards this fraction of itself."""


def search(
    store: Store,
    shelves: Sequence[Shelf],
    query: str,
    limit: int,
    keeps: Callable[[MemoryEntry], bool] = lambda _: True,
    window: int = WINDOW,
) -> list[MemoryEntry]:
    """Up to `limit` trusted entries, and then as many others. Call this inside `reading`."""
    terms = store.tokenizer.of_query(query[:MAX_QUERY])[:MAX_TERMS]
    window = max(window, limit)
    untrusted, agents, persons = (
        _Candidates(store, [s for s in shelves if s.standing is standing and s.size], window)
        for standing in Standing
    )
    ranked = _ranked(store, terms, (agents, persons))
    reserved = [number for number in ranked if number in persons.found][: math.ceil(limit / 3)]
    chosen = set(list(dict.fromkeys((*reserved, *ranked)))[:limit])
    found = [store.at(number) for number in ranked if number in chosen]
    others = filter(keeps, map(store.at, _ranked(store, terms, (untrusted,))))
    return found + list(islice(others, limit))


class _Candidates:
    """The candidates of one standing. Each has its own windows, so none crowds out another."""

    def __init__(self, store: Store, shelves: Sequence[Shelf], window: int) -> None:
        self._db, self._window = store.db(), window
        self._on = " OR ".join(f'"§{shelf.number}"' for shelf in shelves)
        self.size = sum(shelf.size for shelf in shelves)
        self.found: set[int] = set()
        ends = [
            self._db.execute(f"SELECT {end}(number) FROM entries WHERE shelf = ?", (shelf.number,))
            for shelf in shelves
            for end in ("min", "max")
        ]
        self._ends = [cursor.fetchone()[0] for cursor in ends]

    def gather(self, *terms: str) -> float:
        """Add the newest entries that have all these terms. Returns how many have them."""
        if not self.size:
            return 0
        match = " AND ".join((*(f'"{term}"' for term in terms), f"({self._on})"))
        query = "SELECT rowid FROM words WHERE words MATCH ? ORDER BY rowid DESC LIMIT ?"
        numbers = [number for (number,) in self._db.execute(query, (match, self._window))]
        self.found.update(numbers)
        if len(numbers) < self._window:
            return len(numbers)
        # Estimate the total, assuming the same density among the older entries.
        first, last = min(self._ends), max(self._ends)
        return float(min(self.size, len(numbers) * (last - first + 1) / (last - numbers[-1] + 1)))

    def count(self, terms: Sequence[str]) -> dict[str, float]:
        counts = {term: self.gather(term) for term in terms}
        common = sorted((t for t in terms if counts[t] >= self._window), key=counts.__getitem__)
        for pair in combinations(common[:_PAIRED], 2):
            self.gather(*pair)
        if len(common) > 2:
            self.gather(*common)
        return counts


def _ranked(store: Store, terms: Sequence[str], groups: Sequence[_Candidates]) -> list[int]:
    counts: Counter[str] = Counter()
    for group in groups:
        counts.update(group.count(terms))
    # In a phrase, a character that is in no known pair may well be a word by itself.
    if len(pairs := list(filter(is_pair, terms))) > 1:
        lone = {c for p in pairs for c in p} - {c for p in pairs if counts[p] for c in p}
        for group in groups:
            counts.update(group.count(sorted(lone.difference(terms))))
    size = sum(group.size for group in groups)
    weights = {f" {t} ": math.log(1 + (size - n + 0.5) / (n + 0.5)) for t, n in counts.items() if n}
    query = "SELECT number, created, terms FROM json_each(?) CROSS JOIN entries ON number = value"
    numbers = sorted(number for group in groups for number in group.found)
    rows = store.db().execute(query, (json.dumps(numbers),)).fetchall()
    mean_length = sum(indexed.count(" ") for *_, indexed in rows) / (len(rows) or 1)
    now = time.time()

    def score(created: float, indexed: str) -> float:
        damping = _K1 * (1 - _B + _B * indexed.count(" ") / mean_length)
        times = [(weight, n) for term, weight in weights.items() if (n := indexed.count(term))]
        # Coverage of the query counts twice, so that recency or brevity cannot outweigh it.
        relevance = sum(w * n / (n + damping) for w, n in times) * sum(w for w, _ in times)
        freshness: float = 0.5 ** (max(now - created, 0) / _HALF_LIFE)
        return relevance * (_MIN_AGE_FACTOR + (1 - _MIN_AGE_FACTOR) * freshness)

    return [n for _, n in sorted(((score(c, indexed), n) for n, c, indexed in rows), reverse=True)]
