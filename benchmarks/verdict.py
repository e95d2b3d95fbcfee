"""A verdict at 10,000 rules, beside one at 10 rules in the same run.

    .venv/bin/python benchmarks/verdict.py

All rules bind the subject. Each target is new, and half of them match a rule.
"""

import json
import random
import statistics
import time
from collections.abc import Iterator

from fumehood.policy import Action, Chain, Context, Layer, Policy, Subject, parse_policy

TARGET = 3
CHAIN = Chain((Subject("skill:tidy", installed=True, chosen=True),))
# An action; a pattern for rule {n}, which is also ({a}, {b}); and target {k}, which it matches.
SHAPES = (
    ("write", "services/app{n}/src/**", "services/app{n}/src/m{k}/main.py"),
    ("write", "**/*.ext{n}", "docs/d{k}/page.ext{n}"),
    ("write", "src/generated/part{n}_*.py", "src/generated/part{n}_{k}.py"),
    ("read", "**/private{n}/**", "data/private{n}/f{k}.csv"),
    ("read", "teams/t{a}/**/report{b}.*", "teams/t{a}/y{k}/report{b}.pdf"),
    ("net", "*.tenant{n}.example.com", "h{k}.tenant{n}.example.com"),
    ("net", "GET api.example.com/repos/org{n}/**", "GET api.example.com/repos/org{n}/i/{k}"),
    ("net", "build{n}-*.example.org:8443", "build{n}-{k}.example.org:8443"),
    ("run", "npm run task{n}", "npm run task{n} -- f{k}"),
    ("run", "* --profile p{n}", "tool{k} --profile p{n}"),
)


def filled(text: str, n: int, k: int = 0) -> str:
    return text.format(n=n, a=n // 320, b=n % 320, k=k)


def policy_of(count: int) -> Policy:
    rules = []
    for n in range(count):
        action, pattern, _ = SHAPES[n % len(SHAPES)]
        effects = ("allow", "deny") if action == "read" else ("allow", "deny", "ask")
        effect = effects[(n + n // len(SHAPES)) % len(effects)]
        rules.append({"who": "skill:tidy", effect: {action: [filled(pattern, n)]}})
    data = json.dumps({"version": 1, "rules": rules}).encode()
    return Policy([parse_policy(data, "policy.yaml", Layer.USER)], Context("/ws", "/home/u"))


def timings(rounds: int) -> Iterator[tuple[int, int, float]]:
    """The shape, the number of rules, and the seconds."""
    policies, chance = {count: policy_of(count) for count in (10_000, 10)}, random.Random(0)
    for k in range(rounds):
        for shape, (action, _, target) in enumerate(SHAPES):
            for count, policy in policies.items():
                hits = k % 2 == 0
                n = chance.randrange(shape, count, len(SHAPES)) + (0 if hits else 20_000)
                text = filled(target, n, k)
                began = time.perf_counter()
                decision = policy.decide(CHAIN, Action(action), text)
                seconds = time.perf_counter() - began
                if hits != decision.origin.startswith("policy.yaml"):
                    raise SystemExit(f"the wrong rule decided: {decision}")
                yield shape, count, seconds


def medians(rows: list[tuple[int, int, float]]) -> tuple[float, float]:
    many, few = (statistics.median(s for _, n, s in rows if n == count) for count in (10_000, 10))
    return many, few


def measure() -> tuple[float, float]:
    """The median seconds at 10,000 rules, and at 10."""
    return medians(list(timings(200)))


def main() -> None:
    rows = list(timings(400))
    parts = {f"{a} {p}": [r for r in rows if r[0] == n] for n, (a, p, _) in enumerate(SHAPES)}
    print(f"{'':<42}{'10,000':>9}{'10':>10}")
    for name, part in (parts | {"all": rows}).items():
        many, few = medians(part)
        print(f"{name:<42}{many * 1e6:6.0f} µs {few * 1e6:6.0f} µs {many / few:5.2f}x")
    print(f"the target is {TARGET}x: {'met' if many <= TARGET * few else 'MISSED'}")


if __name__ == "__main__":
    main()
