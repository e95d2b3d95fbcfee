"""The subjects whose output the model has read.

Guarantees: one conversation has one influence, with all its skills and subagents, since they
share files and talk to each other; and whoever stores it has done so before `add` returns.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from fumehood.policy import Chain, Subject

Storer = Callable[[tuple[Subject, ...]], object]


class Influence:
    """The subjects whose output the model has read. Their rules also apply to network, secrets and
    memory writes."""

    def __init__(self) -> None:
        self.subjects: tuple[Subject, ...] = ()
        self._lock, self._storers = threading.Lock(), list[Storer]()

    def add(self, subjects: Iterable[Subject]) -> None:
        # A chosen subject would lift the defaults of `agent`.
        more = [replace(subject, chosen=False) for subject in subjects if not subject.is_agent]
        with self._lock:
            self._become(tuple(dict.fromkeys((*self.subjects, *more))))

    def clear(self, names: Iterable[str]) -> None:
        """Only the person may."""
        with self._lock:
            cleared = set(names)
            self._become(tuple(s for s in self.subjects if s.name not in cleared))

    @property
    def is_shared(self) -> bool:
        return len(self._storers) > 1

    def _become(self, subjects: tuple[Subject, ...]) -> None:
        if subjects != self.subjects:
            for store in self._storers:
                store(subjects)
            self.subjects = subjects

    @contextmanager
    def kept_by(self, store: Storer) -> Iterator[None]:
        with self._lock:
            store(self.subjects)
            self._storers.append(store)
        try:
            yield
        finally:
            with self._lock:
                self._storers.remove(store)

    def over(self, chain: Chain) -> Chain:
        """The chain that what cannot be undone is judged for."""
        if not (influence := self.subjects):
            return chain
        acting = {replace(subject, chosen=False) for subject in chain.others}
        return replace(chain, others=(*(s for s in influence if s not in acting), *chain.others))
