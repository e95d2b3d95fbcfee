"""The gate as its callers see it. `steps.py` has what it does with a call."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fumehood.policy import Chain, Subject
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import State
from fumehood.sandbox import Streams

from .approval.asker import Asker
from .approval.service import Ask
from .authority import Authority
from .authorship import authored_files, subjects_of
from .cleanup import clean_if_due
from .confining.backends import BackendChoice, Backends
from .confining.confinement import Confinement, Confinements
from .hooks import CallHooks
from .principal import Principal
from .reporting.outside_writes import OutsideWrites
from .request import AnyRequest, Asks, InProcessRequest, InProcessTool, Permission
from .steps import CallContext, run_call

if TYPE_CHECKING:
    from fumehood.runtime.skills import Skill


@dataclass(frozen=True, eq=False)
class Gate(CallContext):
    """Runs calls under one authority. It is immutable, and several threads may call at once."""

    @classmethod
    @contextmanager
    def open(
        cls,
        state: State,
        root: str,
        policies: Policies,
        choice: BackendChoice,
        *,
        skill: "Skill | None" = None,
        ask: Ask | None = None,
        wait: float = 0,
    ) -> Iterator["Gate"]:
        """A conversation's first gate. All that are derived from it last as long as it does."""
        if state.holds(root):
            raise FumehoodError(f"{root} holds fumehood's own state, and cannot be a workspace")
        authority = Authority((Principal(skill),))
        chain = authority.chain()
        with ExitStack() as stack:
            stack.callback(clean_if_due, state)
            confinements = stack.enter_context(closing(Confinements(state, root)))
            confinements.of(chain)
            backends = stack.enter_context(closing(Backends(state, choice)))
            backends.runner(policies.current(), chain)
            asker, outside = Asker(state, ask, wait), OutsideWrites(state.folder, root)
            gate = cls(authority, root, policies, state, asker, backends, confinements, outside)
            gate.load(gate.principal.own_folders)
            yield gate

    def derive(
        self,
        principal: Principal | None = None,
        *,
        depth: int = 0,
        folder: str = "",
        own_influence: bool = False,
    ) -> "Gate":
        """See `Authority.derive`. Gates of one chain share a home and a /tmp."""
        authority = self.authority.derive(
            principal, depth=depth, folder=folder, own_influence=own_influence
        )
        child = replace(self, authority=authority)
        if principal:
            self.confinements.of(authority.chain())
            child.load(principal.own_folders)
        return child

    def led_by(self, principal: Principal) -> "Gate":
        """See `Authority.led_by`."""
        return replace(self, authority=self.authority.led_by(principal))

    def with_policies(self, policies: Policies) -> "Gate":
        """For further files that the person has given or accepted."""
        return replace(self, policies=policies)

    def with_asker(self, asker: Asker) -> "Gate":
        return replace(self, asker=asker)

    def asking(self, ask: Ask | None) -> "Gate":
        """With its questions put in another way."""
        return self.with_asker(replace(self.asker, ask=ask))

    def with_hooks(self, *hooks: CallHooks) -> "Gate":
        return replace(self, hooks=hooks)

    def with_remark(self, remark: str) -> "Gate":
        return replace(self, remarks=(remark,))

    @contextmanager
    def with_own_tmp(self) -> Iterator["Gate"]:
        with closing(Confinements(self.state, self.root)) as confinements:
            confinements.of(self.chain())
            yield replace(self, confinements=confinements)

    @property
    def principal(self) -> Principal:
        return self.authority.principals[-1].latest

    @property
    def skill(self) -> "Skill | None":
        return self.principal.skill

    @property
    def confinement(self) -> Confinement:
        return self.confinements.of(self.chain())

    def chain(self) -> Chain:
        return self.authority.chain()

    def influenced_chain(self, chain: Chain | None = None) -> Chain:
        """The chain that `net`, `secret` and tools that are not built in are judged for."""
        return self.authority.influence.over(chain or self.chain())

    @property
    def influences(self) -> tuple[Subject, ...]:
        return self.authority.influence.subjects

    def influence(self, subjects: Iterable[Subject]) -> None:
        self.authority.influence.add(subjects)

    def load(self, paths: Collection[str]) -> None:
        """For files and folders whose text is taken as instructions, with no call to read them."""
        if paths:
            files = authored_files(self.state, self.root, self.chain().others, paths)
            self.influence(subjects_of(files))

    def call(self, request: AnyRequest) -> Result:
        with ExitStack() as cleanup:
            for hooks in reversed(self.hooks):
                if isinstance(next_step := hooks.before_call(request, cleanup), Result):
                    return next_step
                request = next_step
            result = run_call(self, request)
        for hooks in self.hooks:
            hooks.after_call(request, result)
        return result

    def use(
        self,
        tool: str,
        label: str,
        run: InProcessTool,
        content: bytes = b"",
        permissions: Sequence[Permission] = (),
    ) -> Result:
        """Use an in-process tool. A question about it shows `content`."""
        return self.call(InProcessRequest(tool, label, _showing(content), run, permissions))

    def admit(
        self, tool: str, label: str, *, content: bytes = b"", permissions: Sequence[Permission] = ()
    ) -> Result | None:
        """None if such a tool may be used, and otherwise its refusal."""
        request = InProcessRequest(tool, label, _showing(content), permissions=permissions)
        return _refusal(self.call(request))

    def confirm(self, label: str, content: bytes, asks: Asks) -> Result | None:
        """None if a person has said yes to `asks`, and otherwise the refusal."""
        return _refusal(self.call(InProcessRequest(None, label, _showing(content), asks=asks)))


def _showing(content: bytes) -> Streams:
    return Streams(stdin=content)


def _refusal(result: Result) -> Result | None:
    return None if result.outcome is Outcome.APPLIED else result
