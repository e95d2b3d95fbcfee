"""What a call did on the network, for the audit log and for its result."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fumehood.policy import Decision
from fumehood.runtime.result import Connection, Denial
from fumehood.runtime.state.state import State
from fumehood.sandbox import AllowedRequest, Outbound, RefusedError, host_and_port

from ..call import Call

ASKED = "the user has been asked; try again once they have answered"
_MAX_REPORTED = 100  # Denials, and notes: a call that loops on a refusal must not fill the disk.
USUAL_PORTS = (80, 443)


class EgressRecord:
    """One call's connections, uses of secrets and refusals. What cannot be logged is refused."""

    def __init__(self, state: State, call: Call) -> None:
        self._state, self._call = state, call
        self._connections: Counter[tuple[str, int]] = Counter()
        self._uses = defaultdict[tuple[str, int], Counter[str]](Counter)
        self.denials: dict[Denial, None] = {}
        self.notes: dict[str, None] = {}

    @property
    def connections(self) -> tuple[Connection, ...]:
        return tuple(
            Connection(*place, count, dict(self._uses.get(place, {})))
            for place, count in self._connections.copy().items()  # A service's are still growing.
        )

    def judged(self, out: Outbound, nets: Sequence[Decision], secrets: Sequence[Decision]) -> None:
        """For the audit log, where the usual ports are spelt out too."""
        if out.git:  # Each ref has its own verdict.
            strictest = {d.target: d for d in sorted(nets, key=lambda d: d.verdict)}
            self._call.verdicts.add(
                [*(self._with_port(out, d) for d in strictest.values()), *secrets]
            )
            return
        net = max(nets, key=lambda decision: decision.verdict)
        short, whole = (host_and_port(out.host, out.port, usual) for usual in (USUAL_PORTS, ()))
        method, space, rest = net.target.partition(" ") if net.target != short else ("", "", short)
        path = rest.removeprefix(short)
        target = method + space + whole + (path and self._state.redactor.text(path))
        self._call.verdicts.add([replace(net, target=target), *secrets])

    def _with_port(self, out: Outbound, decision: Decision) -> Decision:
        method, space, rest = decision.target.rpartition(" ")
        _, slash, path = rest.partition("/")
        target = f"{method}{space}{host_and_port(out.host, out.port)}{slash}{path}"
        return replace(decision, target=self._state.redactor.text(target))

    def refusal(self, denial: Denial) -> RefusedError:
        denial = replace(denial, target=self._state.redactor.text(denial.target))
        if denial not in self.denials and len(self.denials) < _MAX_REPORTED:
            self.denials[denial] = None
            self._log("blocked", action=denial.action, target=denial.target, rule=denial.rule)
        # A model reads this, and may have a shell outside the sandbox.
        fix = ASKED if "fumehood approvals" in denial.fix else denial.fix
        return RefusedError(403, f"{denial.sentence}\n  rule  {denial.rule}\n  fix   {fix}")

    def connected(self, host: str, port: int, address: str) -> None:
        self._log("connect", host=host, port=port, address=address)
        self._connections[host, port] += 1

    def sending(self, outbound: Outbound, leave: AllowedRequest) -> None:
        place = outbound.host, outbound.port
        path = outbound.target.partition(b"?")[0].decode("latin-1")[:200]  # The log redacts it.
        for name in leave.secrets:
            self._log(
                "secret",
                secret=name,
                host=place[0],
                port=place[1],
                method=outbound.method,
                path=path,
            )
            self._uses[place][name] += 1

    def signing(self, kind: str, signer: str, digest: str) -> None:
        self._log("sign", kind=kind, signer=signer, sha256=digest)

    def failed(self, why: str) -> None:
        if len(self.notes) < 5:
            self.notes[f"network: {self._state.redactor.text(why)}."] = None

    def _log(self, event: str, **facts: object) -> None:
        try:
            self._state.audit.append(event, call=self._call.id, **facts)
        except OSError as error:
            raise RefusedError(503, f"the audit log cannot be written: {error.strerror}") from None
