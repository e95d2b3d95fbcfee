"""A check's result, and the temporary environment in which doctor runs its probes."""

import json
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import field
from pathlib import Path

from fumehood.credentials import Binding
from fumehood.frozen import frozen
from fumehood.policy import Chain, Layer
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate, Request
from fumehood.runtime.gate.confining.backends import BackendChoice
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import open_state
from fumehood.sandbox import Scratch, Streams, sweep

BUG = "report this as a bug"


class _GivenPolicyOnly(Policies):
    """Only the given file applies: the probes aim at their own files and test just the machine."""

    def __init__(self, workspace: str, file: Path) -> None:
        super().__init__(workspace, file, {str(file): None})
        self.layers = [layer for layer in self.layers if layer[1] is Layer.GIVEN]
        self._sources = [source for source in self._sources if source.layer is Layer.GIVEN]


@frozen
class Check:
    """The result of one check or probe."""

    name: str
    status: str
    """`ok`, `warning` or `failed`."""
    detail: str
    fix: str = ""
    place: str = ""
    """For a probe of `full`: the backend and the stage, as in `docker overlay`."""
    facts: Mapping[str, object] = field(default_factory=dict, compare=False)
    """For `team`: what `detail` says, as values."""


def attempt(name: str, work: Callable[[], object], fix: str = "") -> Check:
    """Fails if `work` does. `fix` is for an error that has none."""
    try:
        with explained():
            return Check(name, "ok", str(work()))
    except FumehoodError as error:
        return Check(name, "failed", str(error), error.fix or fix)


class ProbeFixture(ExitStack):
    """A temporary workspace, state and policy, so that probes leave no trace in the user's."""

    def __init__(self, owner: Path, choice: BackendChoice, runtime: str | None = None) -> None:
        """`owner` is the user's state folder, whose cleanup then finds these containers too."""
        super().__init__()
        with ExitStack() as stack:
            sweep(parent := Path(tempfile.gettempdir()).resolve())
            self.base = stack.enter_context(closing(Scratch(parent))).path
            self.root, self._policy = self.base / "workspace", self.base / "policy.yaml"
            self._sandbox = {"sandbox": {"runtime": runtime}} if runtime else {}
            self.root.mkdir()
            self._set_rule({})
            self.state = stack.enter_context(
                closing(open_state(self.base / "state", str(self.root)))
            )
            (owner / "containers").mkdir(parents=True, exist_ok=True)
            (self.state.folder / "containers").symlink_to(owner / "containers")
            policies = _GivenPolicyOnly(str(self.root), self._policy)
            self.gate = stack.enter_context(Gate.open(self.state, str(self.root), policies, choice))
            self.runner = self.gate.backends.runner(policies.current(), Chain())
            self.runner.prewarms = False  # Each call has a policy of its own.
            stack.callback(self.runner.backend.forget_homes)
            self.push(stack.pop_all())

    def _set_rule(self, rule: Mapping[str, object]) -> None:
        rules = [{"who": "agent", **self._sandbox, **rule}]
        self._policy.write_text(json.dumps({"version": 1, "rules": rules}))

    def call(
        self, script: str, secrets: Mapping[Binding, str] | None = None, **rule: object
    ) -> Result:
        """Run a script under a policy that has this one rule."""
        self._set_rule(rule)
        request = Request(("sh", "-c", script), Streams(), 60, lent=secrets or {})
        result = self.gate.call(request)
        if result.status is None:
            cause = result.message.removesuffix(" Nothing was applied.")
            raise FumehoodError(cause, Outcome.FAILED, dict(result.hints).get("fix", BUG))
        return result
