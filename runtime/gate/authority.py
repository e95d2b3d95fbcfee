"""On whose behalf a call acts.

Guarantees: a derived authority has every subject and influence of its parent, at least its depth,
and at most its writable folder. The strictest verdict in a chain holds, so a skill, plugin or
subagent gains nothing by being derived. Only a skill that the person chose brings its own rights
in place of `agent`'s, and only if the person also chose every subject before it.
"""

from dataclasses import field, replace

from fumehood.frozen import frozen
from fumehood.policy import Chain, Subject
from fumehood.runtime.errors import FumehoodError
from fumehood.sandbox import within

from .influence import Influence
from .principal import Principal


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
