"""Whether a policy leaves a server no tool, whatever its tools turn out to be called."""

from fumehood.policy import Action, Chain, Policy


def bans(policy: Policy, chain: Chain, server: str) -> bool:
    """By a deny of them all, or by an `only` list or a team's lock that has room for none."""
    prefix = f"{server}/"
    samples = {f"{prefix}*"} | {
        sample
        for file in policy.files
        for rule in file.rules
        for patterns in (rule.allow, rule.only, rule.ask)
        for pattern in patterns.get(Action.TOOL, ())
        if (sample := _sample(pattern.text.lower(), prefix))
    }
    engines = policy.engines(chain, Action.TOOL)
    left = [s for s in samples if not any(engine.denied.find(s) for engine in engines)]
    bounds = [b for e in engines for b in (*([only] for _, only in e.only), *e.team_bounds)]
    return not left or not all(any(p.find(s) for p in bound for s in left) for bound in bounds)


def _sample(pattern: str, prefix: str) -> str | None:
    """A name with this prefix that the pattern matches, if there is one. A star matches itself."""
    if pattern.startswith(prefix):
        return pattern
    head, star, rest = pattern.partition("*")
    return f"{prefix}*{rest}" if star and prefix.startswith(head) else None
