"""A parsed policy file as JSON, which loads without a YAML parser or pydantic.

Guarantees: it loads only for the very content, path, layer and parser that it was made from. It
cannot claim a layer or trust, or hold a number that would undo another file's smaller one.
"""

import hashlib
import json
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

from ..rule import Layer, Limits, Notify, Pattern, Patterns, Pin, PolicyFile, Rule, SandboxOptions
from ..verdict import Action, Terms

VERSION = 1


@cache
def _code_digest() -> str:
    """Changes with any code that affects how a file is parsed."""
    digest, package = hashlib.sha256(), Path(__file__).parent.parent
    for folder in (package, package / "files", package / "patterns"):
        for source in sorted(folder.glob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _key(digest: str, path: str, layer: Layer) -> list[object]:
    return [VERSION, _code_digest(), digest, path, str(layer)]


def to_compiled(file: PolicyFile) -> bytes:
    body = {
        "key": _key(file.digest, file.path, file.layer),
        "rules": [_plain(rule) for rule in file.rules],
        "pins": {name: astuple(pin) for name, pin in file.pins.items()},
        "locks": file.locks,
        "notify": file.notify and astuple(file.notify),
    }
    return json.dumps(body, separators=(",", ":")).encode()


def from_compiled(compiled: bytes, data: bytes, path: str, layer: Layer) -> PolicyFile | None:
    """None unless it was made from `data`, and is intact."""
    digest = hashlib.sha256(data).hexdigest()
    try:
        body = json.loads(compiled)
        if body["key"] != _key(digest, path, layer):
            return None
        rules = tuple(map(_rule, body["rules"]))
        pins = {name: Pin(*row) for name, row in body["pins"].items()}
        notify = body["notify"] and Notify(tuple(body["notify"][0]), body["notify"][1])
        return PolicyFile(path, layer, digest, rules, pins, dict(body["locks"]), notify)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None


def _plain(rule: Rule) -> list[object]:
    effects = [
        {action: [pattern.text for pattern in found] for action, found in patterns.items()}
        for patterns in (rule.allow, rule.ask, rule.deny, rule.only)
    ]
    binds = [rule.who, [rule.depths.start, rule.depths.stop], rule.users, rule.groups]
    values = astuple(rule.limits), astuple(rule.sandbox), astuple(rule.terms)
    return [rule.origin, rule.why, binds, effects, rule.env, rule.max_depth, *values]


def _rule(row: list[Any]) -> Rule:
    origin, why, binds, effects, env, max_depth, limits, sandbox, terms = row

    def patterns(lists: dict[str, list[str]]) -> Patterns:
        return {Action(a): tuple(Pattern(t, origin, why) for t in ts) for a, ts in lists.items()}

    if not all(n is None or n > 0 for n in limits) or not all(n >= 0 for n in terms):
        raise ValueError("no policy has such a number")
    who, depths, users, groups = binds
    allow, ask, deny, only = map(patterns, effects)
    return Rule(
        origin,
        why,
        tuple(who),
        range(*depths),
        users=None if users is None else tuple(users),
        groups=None if groups is None else tuple(groups),
        allow=allow,
        ask=ask,
        deny=deny,
        only=only,
        env=tuple(env),
        limits=Limits(*limits),
        max_depth=max_depth,
        sandbox=SandboxOptions(*sandbox),
        terms=Terms(*terms),
    )
