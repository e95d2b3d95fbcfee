"""Judging a call's connections and requests. This is where a secret's value joins a request.

Guarantees: a secret's value is sent only once its use has been allowed, and is known to the
redactor before that; a host that was ever sent one is searched for it in every later call;
and each connection and use is in the audit log before it happens.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from fumehood.approvals import Item, Scope, Shape, shortened
from fumehood.credentials import Binding, Credential, Placeholders, Secret, Stream, tokens_of
from fumehood.policy import Action, Basis, Chain, Decision, NetAccess, Policy, PolicyError, Verdict
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.packages.logins import Login
from fumehood.runtime.result import Connection, Denial
from fumehood.runtime.state.state import State
from fumehood.sandbox import (
    AllowedRequest,
    ChannelHandler,
    Foreground,
    Outbound,
    RefusedError,
    host_and_port,
)

from ..approval.asker import Asker
from ..call import Call
from ..git_remotes.remotes import GitRemotes
from ..judging.judge import item_of
from ..reporting.blocked import denied_request
from ..reporting.egress_record import USUAL_PORTS, EgressRecord
from .secret_values import SecretValues

if TYPE_CHECKING:
    from .aws_use import AwsUse
    from .token_use import TokenUse

MAX_QUESTIONS = 20
_UPLOADS_NOTHING = (b"/advisories/bulk", b"/audits/quick")  # Each `npm install` posts there.
Terms = tuple[Policy, Chain]


def _decide_host(access: NetAccess, host: str, port: int) -> Decision:
    return replace(access.decide(host, port), target=host_and_port(host, port, USUAL_PORTS))


class EgressAuthorizer:
    """Answers the egress proxy for one call. A person's answer holds for the rest of that call."""

    def __init__(
        self,
        state: State,
        asker: Asker,
        call: Call,
        policy: Policy,
        lent: Mapping[Binding, str],
        before_connect: Callable[[str], None],
        logins: Iterable[Login] = (),
        mcp_login: str = "",
    ) -> None:
        self._state, self._asker, self._call = state, asker, call
        self.net_access = NetAccess(policy, call.chain)
        self.terms: tuple[Terms, ...] = ((policy, call.chain),)
        """Its own, and those that a service has been narrowed to since. The strictest holds."""
        self._net_accesses, self._narrowing = [self.net_access], threading.Lock()
        self._secrets = [secret for secret in state.secrets() if secret.binding.hosts]
        self._secrets += [Secret(binding, "", "lent", "", sent=True) for binding in lent]
        self._servers = ("", mcp_login)
        own = (s for s in self._secrets if s.binding.server in self._servers)
        offered = [s for s in own if not policy.withholds_secret(call.chain, s.binding.name)]
        self._logins = {login.name: login for login in logins}
        given = {
            x.placeholder: Secret(x.binding, "", "lent", "", sent=True)
            for x in self._logins.values()
        }
        self._secrets += given.values()
        self.placeholders = Placeholders(offered, given.items())
        self._decide_secret = lru_cache(maxsize=256)(Policy.decide_secret)
        self._decide_host = lru_cache(maxsize=256)(_decide_host)
        self._relevant_secrets = lru_cache(maxsize=256)(self._find_relevant_secrets)
        self._owners = lru_cache(maxsize=256)(self._find_owners)
        self.ended = threading.Event()
        self._values = SecretValues(state, self.ended, self.failed)
        for binding, value in (
            *lent.items(),
            *((x.binding, x.value) for x in self._logins.values()),
        ):
            self._values.lend(binding.name, value)
        self._marked: set[str] = set()
        self._proxy_has_password = False
        self._answers: dict[Item, Denial | None] = {}
        self._questions = 0
        self.left_open: dict[str, list[Item]] = {}
        """Its questions that got no answer, by id."""
        self.record = self._record = record = EgressRecord(state, call)
        self.denials, self.notes = record.denials, record.notes
        self._git = git = GitRemotes(state.git, call, record, self._net_accesses)
        self.ssh_aliases = git.ssh_aliases
        self.channels: dict[str, ChannelHandler] = {"ssh": git.serve_ssh}
        self._before_connect: Callable[[str], None] | None = before_connect
        self.holds: Callable[[], bool] = lambda: True
        """For a service: whether the policy and grants that it began with still hold."""

    @property
    def connections(self) -> tuple[Connection, ...]:
        return self._record.connections

    @property
    def opens_tls(self) -> bool:
        return (
            bool(self.placeholders)
            or self.net_access.has_detail
            or self.net_access.has_other_approver
            or any(s.sent for s in self._secrets)
        )

    @property
    def call_id(self) -> str:
        return self._call.id

    @property
    def chain(self) -> Chain:
        """Whom its questions name."""
        return self._call.chain

    def narrow(self, terms: Iterable[Terms]) -> bool:
        """Judge each request for these too, and let no earlier answer count. True if any is new."""
        with self._narrowing:
            known = {(policy.digest, chain) for policy, chain in self.terms}
            new = [
                (policy, chain) for policy, chain in terms if (policy.digest, chain) not in known
            ]
            for policy, chain in new:
                own = self._call.chain
                named = {(s.name, s.source, s.digest) for s in own.others}
                others = (s for s in chain.others if (s.name, s.source, s.digest) not in named)
                more = (replace(s, chosen=False) for s in others)
                self._call = replace(self._call, chain=replace(own, others=(*more, *own.others)))
                self._net_accesses.append(NetAccess(policy, chain))
                self.terms, self._answers = (*self.terms, (policy, chain)), {}
            return bool(new)

    def ask_again(self) -> None:
        """For a service: what was refused for want of an answer is a question once more."""
        with self._narrowing:
            left_open, self.left_open, self._questions = self.left_open, {}, 0
            again = {item for items in left_open.values() for item in items}
            self._answers = {i: d for i, d in self._answers.copy().items() if i not in again}

    def guard_proxy_password(self, login: str) -> None:
        """The host's own proxy gets it with each plain request, and may quote that in an error."""
        self._state.redactor.learn("PROXY_LOGIN", login)
        self._proxy_has_password = True

    def _find_relevant_secrets(self, host: str, port: int) -> list[Secret]:
        """Those that this call may send there, and those that the host may have kept from any."""
        offered = self.placeholders.bound_to(host, port).values()
        return [
            s for s in self._secrets if s in offered or (s.sent and s.binding.covers(host, port))
        ]

    def _find_owners(self, host: str, port: int) -> set[str]:
        """Of the values that the host may be sent, as the redactor knows them."""
        bindings = [secret.binding for secret in self._relevant_secrets(host, port)]
        sent = {b.name for b in bindings if b.is_sent_to(host, port, b.token_path.encode())}
        return sent | {tokens_of(binding.name) for binding in bindings}

    def inspects(self, host: str, port: int) -> bool:
        is_shown = any(access.asks_another(host, port) for access in self._net_accesses)
        return is_shown or not self.may_tunnel(host, port)

    def reads_body(self, host: str, port: int) -> bool:
        engines = (e for policy, chain in self.terms for e in policy.engines(chain, Action.SECRET))
        if relevant := self._relevant_secrets(host, port):
            has_form = any(secret.binding.form for secret in relevant)
            if has_form or any(e.asked_of_another for e in engines):
                return True
        return any(access.asks_another(host, port) for access in self._net_accesses)

    def reads_git(self, outbound: Outbound) -> bool:
        return self._git.is_read(outbound)

    def keeps_path(self, host: str, port: int) -> bool:
        """An object's key may hold `//` or `..`."""
        relevant, accesses = self._relevant_secrets(host, port), self._net_accesses
        is_signed = bool(relevant) and all(secret.binding.aws for secret in relevant)
        return is_signed and not any(access.needs_detail(host, port) for access in accesses)

    def may_tunnel(self, host: str, port: int) -> bool:
        needs_detail = any(access.needs_detail(host, port) for access in self._net_accesses)
        return not (needs_detail or self._relevant_secrets(host, port))

    def admit(self, outbound: Outbound, foreground: Foreground | None) -> AllowedRequest | None:
        """Judge a connection or request, and swap its placeholders for the secrets' values.

        None if that takes a question or a password, and there is no `foreground` to ask on.
        """
        if not self.holds():
            raise RefusedError(403, "what this server may do has changed since it started")
        out = self._without_unserved_logins(outbound)
        relevant = self._relevant_secrets(outbound.host, outbound.port)
        checked = self._copy_check(out)
        use = self._use_of(out) if out.protected and relevant else None
        carried, used = (use.carried, use.carried | use.sources) if use else ({}, {})
        for name in (n for n, secret in used.items() if secret.binding.server not in self._servers):
            raise RefusedError(403, f"a token from {name} serves only its MCP server")
        answers, nets = self._git.answers_for(out, self._answers), self._decide_net(out)
        place = host_and_port(out.host, out.port, (443,))
        uses = [self._decide_secret(*own, name, place) for name in used for own in self.terms]
        uses += self._git.decide_key(out, self.terms)
        decisions = [*nets, *uses]
        self._record.judged(out, nets, uses)
        for decision in decisions:
            if decision.verdict is Verdict.DENY:
                raise self._record.refusal(denied_request(decision))
        asks, remarks = self._asks(out, [d for d in decisions if d.verdict is Verdict.ASK])
        if unanswered := {item: d for item, d in asks.items() if item not in answers}:
            if foreground is None:
                return None
            remarks, content = self._git.shown(out, remarks)
            self._ask(unanswered, remarks, answers, foreground, content)
        for denial in filter(None, (answers[item] for item in asks)):
            raise self._record.refusal(denial)

        if (values := self._values_for(carried, used, relevant, foreground)) is None:
            return None
        self._run_connect_hook(out)
        has_password = self._proxy_has_password and not out.protected
        scrubber = partial(self._scrubber, out) if relevant or has_password else None
        allowed = AllowedRequest(out.target, out.headers, tuple(used), scrubber, checked)
        if relevant and not has_password and all(secret.binding.aws for secret in relevant):
            allowed = replace(allowed, verbatim=True)  # The secret key is never sent.
        if use and any(secret.command for secret in carried.values()):
            is_renewed = partial(self._values.is_renewed, use.rejected.items())
            allowed = replace(allowed, is_renewed=is_renewed)
        if use and used:
            allowed = use.applied(allowed, values)
        if out.method and self.placeholders.offered and not (use and used and use.is_signed):
            from ..reporting.unswapped import explaining

            allowed = explaining(allowed, out, self.placeholders, self._state.issued, self.failed)
        return allowed

    def _use_of(self, out: Outbound) -> "TokenUse | AwsUse":
        from .aws_use import AwsUse, key_id_in
        from .token_use import TokenUse

        parts = self._state, self.placeholders, self._values, out
        if key_id := key_id_in(out):
            return AwsUse(*parts, key_id, self._owners(out.host, out.port))
        return TokenUse(*parts)

    def _values_for(
        self,
        carried: Mapping[str, Secret],
        used: Mapping[str, Secret],
        relevant: Sequence[Secret],
        foreground: Foreground | None,
    ) -> dict[str, Credential] | None:
        """Those of `carried`. The redactor also gets to know what the host was ever sent."""
        # A server may outlast a secret whose value it has been sending. A lent one has no entry.
        stored = {"", *(self._state.secret_entries() if used else ())}
        for name in (name for name, secret in used.items() if secret.entry not in stored):
            raise RefusedError(403, f"{name} has been removed or replaced since this started")
        values = {}
        for name, secret in carried.items():
            if (value := self._values.get(secret, foreground)) is None:
                return None
            values[name] = value
        sent = (s for s in relevant if s.sent and s.binding.name not in values)
        return values if all(self._values.watch(secret, foreground) for secret in sent) else None

    def use_key(
        self, name: str, digest: str, remarks: Sequence[str], foreground: Foreground
    ) -> None:
        """Judge the use of a secret that goes to no host. A second person approves one `digest`."""
        if not self.holds():
            raise RefusedError(403, "what this server may do has changed since it started")
        answers = self._answers
        decisions = [policy.decide(chain, Action.SECRET, name) for policy, chain in self.terms]
        self._call.verdicts.add(decisions)
        for decision in decisions:
            if decision.verdict is Verdict.DENY:
                raise self._record.refusal(denied_request(decision))
        asks = {item_of(d): d for d in decisions if d.verdict is Verdict.ASK}
        if any(d.terms.other_approver for d in asks.values()):
            asks = {replace(i, target=f"{name} for sha256:{digest}"): d for i, d in asks.items()}
        if unanswered := {item: d for item, d in asks.items() if item not in answers}:
            self._ask(unanswered, remarks, answers, foreground)
        for denial in filter(None, (answers[item] for item in asks)):
            raise self._record.refusal(denial)

    def _without_unserved_logins(self, out: Outbound) -> Outbound:
        """A registry's login is for downloads. Any other request goes out as if it had none."""

        def is_kept(header: tuple[bytes, bytes]) -> bool:
            names = self.placeholders.carried(out.host, out.port, b"/", [header])
            return all(self._logins[name].serves(out) for name in names if name in self._logins)

        if not self._logins or all(map(is_kept, out.headers)):
            return out
        if out.method not in ("GET", "HEAD") and not out.target.endswith(_UPLOADS_NOTHING):
            self.failed(f"your login for {out.host} serves downloads only, so a request had none")
        return replace(out, headers=list(filter(is_kept, out.headers)))

    def _copy_check(self, out: Outbound) -> Callable[[bytes], bytes]:
        """Refuses a head with a copied secret, and returns the check for what follows the head."""
        if not (stored := self._state.redactor.stored()) or not stored.of_random:
            return bytes
        from .copied_secrets import CopyCheck

        subject = self._call.chain.names[-1]
        check = CopyCheck(self._state, stored.of_random, out, subject, self._record.refusal)
        check(b"\n".join([out.target, *(part for pair in out.headers for part in pair), b""]))
        return check

    def _run_connect_hook(self, out: Outbound) -> None:
        if self._before_connect:
            try:
                self._before_connect(host_and_port(out.host, out.port, USUAL_PORTS))
            except FumehoodError as error:
                raise RefusedError(503, str(error)) from None
            self._before_connect = None

    def _scrubber(self, out: Outbound, urgent: bool) -> Stream:
        eager, owners = 3 if urgent else 0, self._owners(out.host, out.port)
        return Stream(self._state.redactor, same_length=True, eager=eager, owners=owners)

    def _decide_net(self, out: Outbound) -> list[Decision]:
        each = (self._git.decide(a, out) or [self._decide(a, out)] for a in self._net_accesses)
        return [decision for decisions in each for decision in decisions]

    def _decide(self, access: NetAccess, out: Outbound) -> Decision:
        """Its target is the whole request only where a rule about requests has decided."""
        try:
            if out.method is None or not access.needs_detail(out.host, out.port):
                return self._decide_host(access, out.host, out.port)
            path = out.target.partition(b"?")[0].decode("latin-1")
            decision = access.decide(out.host, out.port, out.method, path)
        except PolicyError as error:
            raise RefusedError(
                400, f"a request cannot be judged: {shortened(error.cause, 200)}"
            ) from None
        place = host_and_port(out.host, out.port, USUAL_PORTS)
        by_default = decision.basis is Basis.DEFAULT
        return replace(decision, target=place if by_default else f"{out.method} {place}{path}")

    def _asks(
        self, out: Outbound, decisions: Sequence[Decision]
    ) -> tuple[dict[Item, Decision], list[str]]:
        """The items of a question about this request, and its remarks."""
        if not any(decision.terms.other_approver for decision in decisions):
            return {item_of(d): d for d in decisions}, []
        from ..approval.exact_request import ExactRequest

        exact = ExactRequest(out, self.placeholders.variables, self._state.redactor.text)
        return {exact.narrowed(item_of(d)): d for d in decisions}, exact.remarks(self._call.command)

    def _ask(
        self,
        asks: Mapping[Item, Decision],
        remarks: Sequence[str],
        answers: MutableMapping[Item, Denial | None],
        foreground: Foreground,
        content: bytes = b"",
    ) -> None:
        asker, call = self._asker, replace(self._call, remarks=(*self._call.remarks, *remarks))
        call = replace(call, content=call.content + content)  # A yes is good for no other.
        items = call.ungranted(self._state, asks)
        answers.update({item: None for item in asks if item not in items})
        if not items:
            return
        self._questions += 1
        if self._questions > MAX_QUESTIONS:
            rule = f'sandbox  "A call may raise {MAX_QUESTIONS} questions."'
            raise self._record.refusal(
                Denial(call.chain.names[-1], items[0].action, items[0].target, rule)
            )
        scopes = {item: Scope(item.action, Shape.EXACT, item.target) for item in items}
        request_approval = partial(asker.request_approval, call, "request", scopes, self.ended)
        question = foreground(request_approval) if asker.ask else request_approval()
        if question is None:
            answers.update(dict.fromkeys(items))
            return
        why = f': "{question.why}"' if question.why else ""
        fix = f"question {question.id} was {question.state}{why}"
        if question.state == "waiting":
            who = "have someone else run " if question.needs_other_approver else ""
            fix = f"{who}`fumehood approvals allow {question.id}`, and try again"
            self.left_open = {**self.left_open, question.id: items}
        answers.update({item: Denial.of(asks[item], fix) for item in items})

    def check_address(self, host: str, port: int, address: str) -> None:
        for objection in filter(
            None, (r.address_denial(host, port, address) for r in self._net_accesses)
        ):
            self._call.verdicts.add(
                [objection, replace(objection, target=host_and_port(host, port))]
            )
            raise self._record.refusal(denied_request(objection))

    def connected(self, host: str, port: int, address: str) -> None:
        self._record.connected(host, port, address)

    def sending(self, outbound: Outbound, leave: AllowedRequest) -> None:
        for secret in self._relevant_secrets(outbound.host, outbound.port):
            if (name := secret.binding.name) in leave.secrets and name not in self._marked:
                self._state.vault.mark_sent(secret)
                self._marked.add(name)
        self._record.sending(outbound, self._git.sending(outbound, leave))

    def failed(self, why: str) -> None:
        self._record.failed(why)
