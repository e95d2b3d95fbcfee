"""Searching a memory of 100,000 entries, beside one of 10,000 in the same run.

    .venv/bin/python benchmarks/memory.py

Words are made up, and drawn by Zipf's law. A quarter of the entries are Chinese, with a Latin word
here and there. A search ranks only the newest entries that have a common word, so its results are
also held against those of ranking every match.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

from fumehood import Memory, MemoryEntry
from fumehood.runtime.tools.memory.entry import Author
from fumehood.runtime.tools.memory.search import search

SMALL, LARGE, TARGET = 10_000, 100_000, 5
YEAR = 365 * 86400
Query = Callable[[list[str]], str]


class Language:
    def __init__(self, dice: random.Random, letters: list[str], lengths: list[int]) -> None:
        weights = list(accumulate(1 / rank for rank in range(1, len(letters) + 1)))
        made = (dice.choices(letters, cum_weights=weights, k=n) for n in lengths)
        self.words = list(dict.fromkeys(map("".join, made)))
        self._dice = dice
        self._weights = list(accumulate(1 / rank for rank in range(1, len(self.words) + 1)))

    def some(self, count: int) -> list[str]:
        return self._dice.choices(self.words, cum_weights=self._weights, k=count)

    def ranked(self, first: int, last: int, length: int = 0) -> str:
        return self._dice.choice([w for w in self.words[first:last] if length in (0, len(w))])


def fill(memory: Memory, texts: list[str]) -> None:
    """Over a year, and one in ten the person's."""
    store, now = memory._store, time.time()
    with store.writing():
        for number, text in enumerate(texts):
            then, author = (
                now - YEAR * (1 - number / len(texts)),
                Author(is_person=number % 10 == 0),
            )
            terms = ("archive", "workspace", "permanent", then, author)
            store.put(MemoryEntry(store.fresh_id(), 1, text, "", *terms), None)


def agreement(memory: Memory, query: str) -> tuple[bool, float]:
    """Whether the best of all matches comes first, and how many of the ten best are found."""
    store, found = memory._store, memory.search(query)
    with store.reading():
        best = search(store, store.shelves(), query, 10, window=10**9)
    return found[:1] == best[:1], len(set(found) & set(best)) / len(best) if best else 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--queries", type=int, default=60, help="of each kind")
    parser.add_argument("--compared", type=int, default=20, help="with ranking every match")
    options, dice = parser.parse_args(), random.Random(1)
    syllables = [c + v for v in "aouie" for c in "tnrlkmdpbgvzfh"]
    latin = Language(dice, syllables, dice.choices((2, 3, 4), k=80_000))
    characters = [chr(0x4E00 + number) for number in range(3500)]
    chinese = Language(dice, characters, dice.choices((1, 2, 3, 4), (2, 6, 1, 1), k=50_000))

    def text() -> str:
        if dice.random() < 0.25:
            return "".join(chinese.some(dice.randint(8, 30)) + latin.some(dice.randint(0, 1)))
        return " ".join(latin.some(dice.randint(8, 40)))

    def from_an_entry(texts: list[str]) -> str:
        return " ".join(dice.sample(next(t for t in dice.sample(texts, 50) if " " in t).split(), 4))

    kinds: dict[str, Query] = {
        "one of the 10 commonest words": lambda _: latin.ranked(0, 10),
        "three of the 100 commonest": lambda _: " ".join(latin.ranked(0, 100) for _ in range(3)),
        "a middling word (rank 500 to 2,000)": lambda _: latin.ranked(500, 2000),
        "a rare word (rank 10,000 to 20,000)": lambda _: latin.ranked(10_000, 20_000),
        "four words of one entry": from_an_entry,
        "a sentence of ten words": lambda _: " ".join(latin.some(10)),
        "Chinese: one common character": lambda _: chinese.ranked(0, 200, 1),
        "Chinese: a word of two": lambda _: chinese.ranked(0, 2000, 2),
        "Chinese: a phrase, with a Latin word": lambda _: "".join(chinese.some(4) + latin.some(1)),
    }
    texts = [text() for _ in range(LARGE)]
    with (
        tempfile.TemporaryDirectory() as folder,
        Memory(folder, home=Path(folder, "small")) as small,
        Memory(folder, home=Path(folder, "large")) as large,
    ):
        fill(small, texts[:SMALL])
        fill(large, texts)
        print(f"{'medians':<38}{SMALL:>10,}{LARGE:>10,}  ratio  best first  of the best ten")
        for kind, make in kinds.items():
            queries = [make(texts[:SMALL]) for _ in range(options.queries)]
            times: dict[Memory, list[float]] = {small: [], large: []}
            for query in queries:
                for memory, taken in times.items():
                    began = time.process_time()  # The file is in the page cache.
                    memory.search(query)
                    taken.append((time.process_time() - began) * 1000)
            few, many = map(statistics.median, times.values())
            agreed = zip(*(agreement(large, q) for q in queries[: options.compared]), strict=True)
            first, ten = map(statistics.mean, agreed)
            figures = f"{few:7.2f} ms{many:7.2f} ms {many / few:5.1f}x {first:11.0%} {ten:16.0%}"
            print(f"{kind:<38}{figures}{'  MISSED' * (many / few > TARGET)}", flush=True)
        began = time.perf_counter()
        large.forget(large.search(latin.words[0])[0].id)
        seconds, size = time.perf_counter() - began, Path(folder, "large/memory.db").stat().st_size
        print(f"forgetting one of {LARGE:,} takes {seconds:.1f} s, in {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
