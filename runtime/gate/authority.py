"""On whose behalf a call acts. This is what keeps a subagent or skill from widening its rights.

Guarantees: a derived authority has every subject and influence of its parent, at least its depth,
and at most its writable folder. The strictest verdict in a chain holds, so deriving gains nothing.
Only a person can give a child more: by choosing a skill, which then brings its own rights in place
of `agent`'s if they also chose every subject before it; or by an `allow` for certain depths.
A conversation shares one influence with its skills and subagents, since they share files; and
whoever stores it has done so before `Influence.add` returns.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import field, replace

from fumehood.frozen import frozen
from fumehood.policy import Chain, Subject
from fumehood.runtime.errors import FumehoodError
from fumehood.sandbox import within

from .principal import Principal

Storer = Callable[[tuple[Subject, ...]], object]


class Influence:
    """The subjects whose output the model has read. Their rules bind what cannot be undone."""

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


@frozen
class Authority:
    """The chain, subagent depth, influence and writable folder that a gate's calls have."""

    principals: tuple[Principal, ...]
    """Outermost first. The last is the one that acts."""
    influence: Influence = field(default_factory=Influence)
    depth: int = 0
    folder: str = ""
    """If set, the only part of the workspace that calls may change."""

    def derive(
        self,
        principal: Principal | None = None,
        *,
        depth: int = 0,
        folder: str = "",
        own_influence: bool = False,
    ) -> "Authority":
        """A child's authority. With `own_influence`, what influences it later stays its own."""
        if folder and self.folder and not within(folder, self.folder):
            raise FumehoodError(f"the folder must lie in {self.folder}")
        influence = self.influence
        if own_influence:
            influence = Influence()
            influence.add(self.influence.subjects)
        principals = (*self.principals, principal) if principal else self.principals
        return Authority(principals, influence, max(depth, self.depth), folder or self.folder)

    def led_by(self, principal: Principal) -> "Authority":
        """For a bundle: the same subjects in another order, which changes no verdict.

        If `principal` has other subjects than the one that acts now, this is `derive`.
        """
        old, new = (
            {(s.name, s.source, s.chosen) for s in each.subjects}
            for each in (self.principals[-1], principal)
        )
        above = replace(self, principals=self.principals[:-1]) if new == old else self
        return above.derive(principal)

    def chain(self) -> Chain:
        """With the digests of what its skills' folders hold now."""
        subjects: dict[Subject, None] = {}
        for principal in self.principals:
            own = principal.reloaded().subjects
            if not all(subject.chosen for subject in subjects):
                own = tuple(replace(subject, chosen=False) for subject in own)
            subjects |= dict.fromkeys(own)
        return Chain(tuple(subjects), self.depth)
