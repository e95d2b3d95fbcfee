"""A parsed policy file as JSON, which loads without a YAML parser or pydantic.

Guarantees: it loads only for the very content, path, layer and parser that it was made from. It
cannot claim a layer or trust, or hold a number that would undo another file's smaller one.
"""

import hashlib
import json
import os
from dataclasses import astuple
from functools import cache
from typing import Any

from .rule import Layer, Limits, Notify, Pattern, Patterns, Pin, PolicyFile, Rule, Sandbox
from .verdict import Action, Terms

VERSION = 1


@cache
def _parser() -> str:
    """Changes with any code that has a say in what a file means."""
    digest, folder = hashlib.sha256(), os.path.dirname(__file__)
    for name in sorted(os.listdir(folder)):
        if name.endswith(".py"):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(file.read())
    return digest.hexdigest()


def _key(digest: str, path: str, layer: Layer) -> list[object]:
    return [VERSION, _parser(), digest, path, str(layer)]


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
    """None unless it was made from `data`, and is whole."""
    digest = hashlib.sha256(data).hexdigest()
    try:
        body = json.loads(compiled)
        if body["key"] != _key(digest, path, layer):
            return None
        rules = tuple(_rule(*row) for row in body["rules"])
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


def _rule(
    origin: str,
    why: str,
    binds: list[Any],
    effects: list[dict[str, list[str]]],
    env: list[str],
    max_depth: int | None,
    limits: list[Any],
    sandbox: list[Any],
    terms: list[Any],
) -> Rule:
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
        sandbox=Sandbox(*sandbox),
        terms=Terms(*terms),
    )
