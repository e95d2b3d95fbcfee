"""Policies from plain values, through the real parser."""

import json

from fumehood.policy import Action, Chain, Context, Layer, Policy, Subject, parse_policy

CONTEXT = Context("/ws", "/home/u", "u", frozenset({"staff"}))


def file_of(*rules, layer=Layer.GIVEN, **more):
    data = json.dumps({"version": 1, "rules": rules, **more}).encode()
    return parse_policy(data, f"/{layer}.yaml", layer)


def chain_of(*names, depth=0, chosen=True):
    return Chain(tuple(Subject(n, chosen=chosen) for n in names if n != "agent"), depth)


def verdict(files, who, action, target, **options):
    policy = Policy(files if isinstance(files, list) else [files], CONTEXT)
    chain = who if isinstance(who, Chain) else chain_of(*who.split(","), **options)
    return str(policy.decide(chain, Action(action), target).verdict)
