"""Where a chain may connect: the `net` rules, in the form that a proxy needs."""

import ipaddress
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from ..errors import PolicyError
from ..patterns.git import is_git, repository_name
from ..patterns.hosts import LOCAL, HostPattern, HostTarget
from ..patterns.index import LiteralIndex
from ..patterns.pattern_set import PatternSet
from ..policy import Policy
from ..rule import Pattern
from ..subject import Chain
from ..verdict import Action, Basis, Decision, Verdict


class _ByHost:
    """Patterns, found by host and port alone."""

    def __init__(self, sets: Iterable[PatternSet], *, only_detailed: bool) -> None:
        rows = (row for patterns in sets for row in patterns.hosts)
        self.rows = [row for row in rows if row[0].is_detailed or not only_detailed]
        self._index = LiteralIndex([(row[0].host_literals, row) for row in self.rows])

    def of(self, target: HostTarget) -> Iterator[tuple[HostPattern, Pattern]]:
        candidates = self._index.candidates(target.index_text)
        return (row for row in candidates if row[0].matches_host(target))


class _Hosts:
    """A chain's `net` patterns, sorted once by what they are needed for."""

    def __init__(self, policy: Policy, chain: Chain) -> None:
        engines = policy.engines(chain, Action.NET)
        allowed = [e.allowed for e in engines if not e.rules_only]
        bounds = (bound for engine in engines for bound in engine.team_bounds)
        self.team_bounds = [_ByHost(sets, only_detailed=False) for sets in bounds]
        self.allowed = [_ByHost(sets, only_detailed=False) for sets in allowed] + self.team_bounds
        """One allowlist for each deciding subject, and for each of the team's bounds."""
        self.detailed = _ByHost((s for e in engines for s in e.pattern_sets), only_detailed=True)
        restricting = (s for e in engines for s in (e.denied, e.asked))
        self.restricting = _ByHost(restricting, only_detailed=True)
        of_another = (s for e in engines for s in e.asked_of_another)
        self.asked_of_another = _ByHost(of_another, only_detailed=False)
        allowing = [p for e in engines for s in (*e.allowed, e.asked) for p, _ in s.hosts]
        named = {(p.host, int(p.port)) for p in allowing if p.port and p.port != "*"}
        named |= {(p.host, n) for p in allowing if not p.port for n in (80, 443)}
        self.endpoints = frozenset((host, port) for host, port in named if host not in LOCAL)
        self.host_ports = {port: h for h, port in sorted(named, reverse=True) if h in LOCAL}


class NetAccess:
    """A chain's network verdicts, cached by host and port."""

    def __init__(self, policy: Policy, chain: Chain) -> None:
        self._policy, self._chain = policy, chain
        self._hosts = hosts = policy.cache(("net", chain), lambda: _Hosts(policy, chain))
        self.endpoints, self.host_ports = hosts.endpoints, hosts.host_ports
        """The ports that a rule names literally and might let through: those of other machines,
        and this machine's, each with its name or pattern."""
        self.has_detail = bool(hosts.detailed.rows)
        self.has_other_approver = bool(hosts.asked_of_another.rows)
        self.decide = lru_cache(maxsize=256)(self._decide)
        self.needs_detail = lru_cache(maxsize=256)(self._needs_detail)

    def _needs_detail(self, host: str, port: int) -> bool:
        """Whether the verdict for this host may depend on a request's method or path."""
        return self.has_detail and any(self._hosts.detailed.of(_target(host, port)))

    def asks_another(self, host: str, port: int) -> bool:
        """Whether a request to this host may need a second approver."""
        return self.has_other_approver and any(self._hosts.asked_of_another.of(_target(host, port)))

    def _decide(self, host: str, port: int, method: str | None = None, path: str = "") -> Decision:
        place = _place(host, port)
        if method and is_git(method.upper(), path):
            raise PolicyError(f"{method} is not an HTTP method")
        target = f"{method} {place}{path}" if method else place
        return self._policy.decide(self._chain, Action.NET, target)

    def git_rule(self, host: str, port: int) -> Pattern | None:
        """A rule about this host's repositories, if there is any."""
        rows = self._hosts.detailed.of(_target(host, port)) if self.needs_detail(host, port) else ()
        return next((written for pattern, written in rows if pattern.git), None)

    def decide_git(
        self,
        host: str,
        port: int,
        method: str,
        path: str,
        ref: str | None,
        request: tuple[str, str] | None,
    ) -> Decision:
        """Rules about HTTP go by `request`, the method and path that carry it, if there is one."""
        place, rest = _place(host, port), repository_name(path) + (f"#{ref}" if ref else "")
        target = HostTarget.parse(f"{method} {place}{rest}")
        if request:
            target = replace(HostTarget.parse(f"{request[0]} {place}{request[1]}"), git=target.git)
        shown = place.rpartition(":")[0] if port in (22, 80, 443) else place
        return self._policy.decide_request(self._chain, target, f"{method} {shown}{rest}")

    def address_denial(self, host: str, port: int, address: str) -> Decision | None:
        """The denial, if an allowed host name may not resolve to this address.

        A name's owner chooses its address. So a wildcard, `public:` or an approval covers public
        addresses only; a rule with the literal name also covers a private network; and one with
        the port as well covers this machine. A link-local address must be named itself.
        """
        parsed = ipaddress.ip_address(address.partition("%")[0])
        ip = getattr(parsed, "ipv4_mapped", None) or parsed
        decision = self.decide(str(ip), port)
        if decision.basis is Basis.DENY:
            return decision
        target, is_here = _target(host, port), ip.is_loopback or ip.is_unspecified
        denial = replace(decision, verdict=Verdict.DENY)
        for pattern, written in self._hosts.restricting.of(_target(str(ip), port)):
            if not pattern.matches_host(target):
                why = f"{host} leads to {ip}, and this rule for it cannot be held to under a name."
                denial = replace(denial, by_team=self._policy.is_teams(written.origin))
                return replace(denial, basis=Basis.DENY, origin=written.origin, why=why)

        def names_exactly(pattern: HostPattern) -> bool:
            fits = pattern.host == host and not pattern.is_public and not ip.is_link_local
            return fits and (pattern.port == str(port) or not is_here)

        def is_named(lists: Iterable[_ByHost]) -> bool:
            return all(any(names_exactly(p) for p, _ in some.of(target)) for some in lists)

        # The address's method and path rules could not be enforced under another name.
        whole = decision.verdict is Verdict.ALLOW and not self.needs_detail(str(ip), port)
        if is_named(self._hosts.allowed) or whole or ip.is_global:
            return None
        why = f"{host} leads to {ip}, a private address, which a rule must name."
        by_team = not is_named(self._hosts.team_bounds)
        return replace(denial, basis=Basis.DEFAULT, origin="default", why=why, by_team=by_team)


def _target(host: str, port: int) -> HostTarget:
    return HostTarget.parse(_place(host, port))


def _place(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
