"""Where a chain may connect: the `net` rules, in the form that a proxy needs."""

import ipaddress
from dataclasses import replace
from functools import lru_cache

from .hosts import HostPattern, HostTarget
from .policy import Policy
from .subject import Chain
from .verdict import Action, Basis, Decision, Verdict


class Reach:
    def __init__(self, policy: Policy, chain: Chain) -> None:
        self._policy, self._chain = policy, chain
        engines = policy.engines(chain, Action.NET)
        # For each subject whose allows have a say.
        self._allowed = [
            [p for s in e.allowed for p in s.hosts] for e in engines if not e.rules_only
        ]
        opening = [p for e in engines for s in (*e.allowed, e.asked) for p in s.hosts]
        self._detailed = [
            p for e in engines for s in e.pattern_sets for p in s.hosts if p.is_detailed
        ]
        self.named_ports = {(p.host, int(p.port)) for p in opening if p.port and p.port != "*"}
        """Each host and port that a rule spells out, and might let through."""
        self.named_ports |= {(p.host, n) for p in opening if not p.port for n in (80, 443)}
        self.decide = lru_cache(maxsize=256)(self._decide)
        self.needs_detail = lru_cache(maxsize=256)(self._needs_detail)

    @property
    def has_detail(self) -> bool:
        return bool(self._detailed)

    def _needs_detail(self, host: str, port: int) -> bool:
        """Whether the verdict for this host may depend on a request's method or path."""
        if not self._detailed:
            return False
        target = HostTarget.parse(_place(host, port))
        return any(pattern.matches_host(target) for pattern in self._detailed)

    def _decide(self, host: str, port: int, method: str | None = None, path: str = "") -> Decision:
        place = _place(host, port)
        target = f"{method} {place}{path}" if method else place
        return self._policy.decide(self._chain, Action.NET, target)

    def objection(self, host: str, port: int, address: str) -> Decision | None:
        """Why a name that was admitted may not lead to this address, if it may not.

        Whoever owns a name chooses its address. So a wildcard or a person's yes covers public
        addresses only; a rule that spells out the name also covers a private network; and one
        that spells out the port as well covers this machine. Link-local must be named itself.
        """
        parsed = ipaddress.ip_address(address.partition("%")[0])
        ip = getattr(parsed, "ipv4_mapped", None) or parsed
        decision = self.decide(str(ip), port)
        if decision.basis is Basis.DENY:
            return decision
        target, is_here = HostTarget.parse(_place(host, port)), ip.is_loopback or ip.is_unspecified

        def spells_it_out(pattern: HostPattern) -> bool:
            fits = pattern.host == host and pattern.matches_host(target)
            return fits and not ip.is_link_local and (pattern.port == str(port) or not is_here)

        named = all(any(map(spells_it_out, patterns)) for patterns in self._allowed)
        # Rules about the address's requests could not be held to under another name.
        whole = decision.verdict is Verdict.ALLOW and not self.needs_detail(str(ip), port)
        if named or whole or ip.is_global:
            return None
        why = f"{host} leads to {ip}, a private address, which a rule must name."
        return replace(
            decision, verdict=Verdict.DENY, basis=Basis.DEFAULT, origin="default", why=why
        )


def _place(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
