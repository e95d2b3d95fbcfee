"""What a call's `EgressAuthorizer` needs to know of git.

Guarantees: on a host with a rule about repositories, nothing that may be git's is judged as a plain
request or connection; the user's SSH key has a verdict of its own, for that host; and a yes to a
push is good for those very commits.
"""

from collections import ChainMap
from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import unquote

from fumehood.approvals import Item
from fumehood.policy import Action, Basis, Chain, Decision, NetAccess, Policy, PolicyError, Verdict
from fumehood.policy.patterns.git import SSH_KEY
from fumehood.runtime.result import Denial
from fumehood.sandbox import AllowedRequest, Outbound, RefusedError, host_and_port

from ..call import Call
from ..reporting.blocked import denied_request
from ..reporting.egress_record import EgressRecord

if TYPE_CHECKING:
    from fumehood.sandbox.egress.channel import Channel

    from .ssh_channel import SshChannel

Answers = MutableMapping[Item, Denial | None]
_ONLY_GIT = 'built-in  "Your SSH keys serve git\'s fetch and push, and nothing else."'
_UNSEEN = "It is about this host's repositories, so only git and HTTP may go there."
_USUAL_PORTS = (22, 80, 443)


class GitRemotes:
    """One call's."""

    def __init__(
        self, git: str, call: Call, record: EgressRecord, accesses: Sequence[NetAccess]
    ) -> None:
        """`accesses` grows when the call is narrowed."""
        self._git, self._call, self._record, self._accesses = git, call, record, accesses
        self._ssh: SshChannel | None = None
        self._pushes: dict[object, Answers] = {}
        self.ssh_aliases: set[str] = set()
        """The names by which URLs called the hosts that were reached."""

    def is_read(self, out: Outbound) -> bool:
        """With no rule about it, a push that can be seen is still asked about as a push."""
        if any(access.git_rule(out.host, out.port) for access in self._accesses):
            return True
        if out.method in (None, "GET", "HEAD"):
            return False
        path = out.target.partition(b"?")[0].decode("latin-1")
        resembles = "git-receive-pack" in unquote(unquote(path)).lower()
        return resembles and any(_is_asked(access, out, path) for access in self._accesses)

    def decide(self, access: NetAccess, out: Outbound) -> list[Decision]:
        """Empty for what is judged as any other request is."""
        rule, git = access.git_rule(out.host, out.port), out.git
        if not rule and not (git and (git.ssh or git.updates)):
            return []
        from fumehood.sandbox.egress.git.over_http import classify

        from .verdicts import decide_git

        if rule and not git and out.method is None:
            fix = "run ssh outside; git inside needs no GIT_SSH_COMMAND or core.sshCommand"
            place = host_and_port(out.host, out.port)
            raise self._refusal("net", place, f'{rule.origin}  "{_UNSEEN}"', fix)
        git = git or classify(out)  # The rule may have come since the request was read.
        return decide_git(access, out, git) if git else []

    def decide_key(self, out: Outbound, terms: Iterable[tuple[Policy, Chain]]) -> list[Decision]:
        """The key is bound to no host, so a grant for it always names one."""
        if not (out.git and out.git.ssh and out.git.ssh.has_credentials):
            return []
        whole, short = (f"{SSH_KEY}@{host_and_port(out.host, out.port, u)}" for u in ((), (22,)))
        return [replace(p.decide(chain, Action.SECRET, whole), target=short) for p, chain in terms]

    def answers_for(self, out: Outbound, answers: Answers) -> Answers:
        """Those about one push are kept apart, and last only as long as `answers` do."""
        if not (out.git and out.git.updates):
            return answers
        key = (id(answers), out.git.updates)  # The map keeps `answers`, and so its id.
        return self._pushes.setdefault(key, ChainMap({}, answers))

    def shown(self, out: Outbound, remarks: Sequence[str]) -> tuple[list[str], bytes]:
        """A question's remarks, and what its yes is tied to besides its items."""
        if not (git := out.git):
            return list(remarks), b""
        from .description import describe

        place = host_and_port(out.host, out.port, _USUAL_PORTS)
        return [*describe(git, place), *remarks], ascii(git.updates).encode()

    def sending(self, out: Outbound, allowed: AllowedRequest) -> AllowedRequest:
        if not (login := out.git and out.git.ssh):
            return allowed
        self.ssh_aliases.add(login.alias.lower())
        return replace(allowed, secrets=(SSH_KEY,) if login.has_credentials else ())

    async def serve_ssh(self, channel: "Channel") -> int:
        from .ssh_channel import SshChannel

        self._ssh = self._ssh or SshChannel(self._git, self._call.workspace, self._check_alias)
        if (status := await self._ssh.serve(channel)) is None:
            command = " ".join(["ssh", *channel.arguments[1:]])[:200]
            raise self._refusal("secret", f"{SSH_KEY} for `{command}`", _ONLY_GIT, "run it outside")
        return status

    def _check_alias(self, out: Outbound) -> None:
        """A deny holds for the name in the URL too, before the user's settings look at it."""
        from .verdicts import decide_git

        for access in self._accesses:
            for decision in decide_git(access, out, out.git) if out.git else ():
                if decision.basis is Basis.DENY:
                    self._record.judged(out, [decision], [])
                    raise self._record.refusal(denied_request(decision))

    def _refusal(self, action: str, target: str, rule: str, fix: str) -> RefusedError:
        return self._record.refusal(Denial(self._call.chain.names[-1], action, target, rule, fix))


def _is_asked(access: NetAccess, out: Outbound, path: str) -> bool:
    try:
        return access.decide(out.host, out.port, out.method, path).verdict is Verdict.ASK
    except PolicyError:
        return True
