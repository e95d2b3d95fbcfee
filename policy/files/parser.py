"""Turning a policy file into rules."""

import hashlib
import re
import sys
from collections.abc import Iterator, Sequence

from ..errors import PolicyError
from ..patterns.destinations import split_secret
from ..patterns.hosts import HOST_SETS
from ..patterns.mistakes import check_restriction
from ..patterns.pattern_set import check_pattern
from ..patterns.wildcards import name_matches
from ..rule import (
    ENV,
    PIN_KEYS,
    SKILLS,
    Layer,
    Limits,
    Notify,
    Pattern,
    Patterns,
    Pin,
    PolicyFile,
    Rule,
    SandboxOptions,
)
from ..verdict import Action, Terms
from .document import Node, read_yaml
from .models import EFFECTS, FileModel, RuleModel, unknown, validated

_WHO = re.compile(r"\*|agent|(skill|plugin|mcp|web|role):[^\s,]+")
_LOCKS = (*Action, ENV, SKILLS)
_HOST_SET = re.compile(r"(?i)(?P<method>\S+\s+)?set:\s*(?P<name>[^/]*)(?P<path>/.*)?")
_RESERVED_VARIABLES = re.compile(r"(OPENAI|ANTHROPIC|FUMEHOOD)_.*|HOME|PATH|LD_.*")


def parse(data: bytes, path: str, layer: Layer) -> PolicyFile:
    document = read_yaml(data, path)
    return _Parser(document, path).file(layer, hashlib.sha256(data).hexdigest())


class _Parser:
    def __init__(self, document: Node, path: str) -> None:
        self._document, self._path = document, path
        self._file = validated(FileModel, document, path, "policy")
        self._roles = self._file.roles or {}
        self._members: dict[str, tuple[str, ...]] = {}

    def _error(self, cause: str, *where: str | int) -> PolicyError:
        return PolicyError(cause, self._path, self._document.line_of(where))

    def _origin(self, *where: str | int) -> str:
        return f"{self._path}:{self._document.line_of(where)}"

    def file(self, layer: Layer, digest: str) -> PolicyFile:
        for role in self._roles:
            self._role(role, ())
        pins = {
            f"{kind}:{name}": Pin(
                self._origin(key, name),
                getattr(pin, "source", None),
                pin.digest and "sha256:" + pin.digest.lower().removeprefix("sha256:"),
            )
            for kind, key in PIN_KEYS.items()
            for name, pin in (getattr(self._file, key) or {}).items()
        }
        rules = tuple(self._rule(rule, i) for i, rule in enumerate(self._file.rules or ()))
        locks = _with_implied(dict(self._locks(layer)), rules)
        return PolicyFile(self._path, layer, digest, rules, pins, locks, self._notify(layer))

    def _notify(self, layer: Layer) -> Notify | None:
        if (notify := self._file.notify) is None:
            return None
        if layer not in (Layer.TEAM, Layer.USER):  # It acts outside every sandbox.
            raise self._error("only the team's or your own policy may have `notify`", "notify")
        if any("\0" in word for word in notify.command):
            raise self._error("a command cannot hold a NUL character", "notify", "command")
        if notify.command and re.match(r"(?!/|~/).*/", notify.command[0]):
            raise self._error("name the program, or give its whole path", "notify", "command")
        return Notify(tuple(notify.command), notify.webhook)

    def _locks(self, layer: Layer) -> Iterator[tuple[str, str]]:
        for index, name in enumerate(self._file.lock or ()):
            if layer is not Layer.TEAM:
                raise self._error("only the team's policy file may have `lock`", "lock")
            if name.lower() not in _LOCKS:
                raise self._error(unknown("action", name, _LOCKS), "lock", index)
            yield name.lower(), self._origin("lock", index)

    def _role(self, role: str, within: tuple[str, ...]) -> tuple[str, ...]:
        if role in within or len(within) > 32:
            raise self._error(f"role {role!r} contains itself, or nests too deep", "roles", role)
        if role not in self._members:
            self._members[role] = self._who(self._roles[role], (*within, role), "roles", role)
        return self._members[role]

    def _who(self, names: list[str], within: tuple[str, ...], *where: str | int) -> tuple[str, ...]:
        found: list[str] = []
        for index, written in enumerate(names):
            name = re.sub(r":\s+", ":", written.lower())
            if not _WHO.fullmatch(name):
                forms = "agent, skill:NAME, plugin:NAME, mcp:NAME, web:HOST, role:NAME or *"
                raise self._error(f"{written!r} is not {forms}", *where, index)
            if not name.startswith("role:"):
                found.append(name)
                continue
            wanted = name.removeprefix("role:")
            roles = [role for role in self._roles if name_matches(wanted, role)]
            if not roles:
                raise self._error(unknown("role", wanted, list(self._roles)), *where, index)
            found += [member for role in roles for member in self._role(role, within)]
        return tuple(dict.fromkeys(found))

    def _rule(self, rule: RuleModel, index: int) -> Rule:
        at = ("rules", index)
        why = " ".join((rule.why or "").split())
        if "read" in rule.ask:
            cause = (
                "a read cannot be asked about, since files are hidden up front; allow or deny it"
            )
            raise self._error(cause, *at, "ask", "read")
        for name in rule.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or _RESERVED_VARIABLES.fullmatch(
                name
            ):
                raise self._error(f"{name!r} is not a variable that may be passed in", *at, "env")
        other, sandbox = rule.approver == "other", SandboxOptions()
        if given := rule.sandbox:
            sandbox = SandboxOptions(bool(given.backend), given.image, given.runtime)
        if other and rule.always and "always" in rule.model_fields_set:
            raise self._error("with `approver: other` each call needs its own yes", *at, "always")
        anyone = bool(rule.ask) and not other and "approver" in rule.model_fields_set
        terms = Terms(0 if other else rule.always, rule.expires, other, anyone)
        if terms != Terms() and not rule.ask:
            cause = "`approver`, `always` and `expires` are for a rule that has `ask`"
            raise self._error(cause, *at)
        allow, ask, deny, only = (self._patterns(rule, effect, why, *at) for effect in EFFECTS)
        return Rule(
            origin=self._origin(*at),
            why=why,
            who=self._who(rule.who, (), *at, "who"),
            depths=self._depths(rule.depth, *at, "depth"),
            users=None if rule.users is None else tuple(rule.users),
            groups=None if rule.groups is None else tuple(rule.groups),
            allow=allow,
            ask=ask,
            deny=deny,
            only=only,
            env=tuple(rule.env),
            limits=Limits(**rule.limits.model_dump()) if rule.limits else Limits(),
            max_depth=rule.max_depth,
            sandbox=sandbox,
            terms=terms,
        )

    def _patterns(self, rule: RuleModel, effect: str, why: str, *at: str | int) -> Patterns:
        lists: dict[Action, list[str]] = getattr(rule, effect)
        origin, found = self._origin(*at), dict[Action, tuple[Pattern, ...]]()
        for action, written in lists.items():
            texts: list[str] = []
            for index, text in enumerate(written):
                try:
                    texts += _checked(action, effect, text)
                except PolicyError as error:
                    raise self._error(error.cause, *at, effect, action, index) from None
            found[action] = tuple(Pattern(text, origin, why) for text in texts)
        return found

    def _depths(self, text: str, *where: str | int) -> range:
        found = re.fullmatch(r"\s*(>=|<=|>|<|==?)?\s*([0-9]{1,6})\s*", text)
        if not found:
            raise self._error(f'depth {text!r} is not like 2, ">=2" or "<2"', *where)
        n, end = int(found[2]), sys.maxsize
        ranges = {">=": range(n, end), ">": range(n + 1, end), "<=": range(n + 1), "<": range(n)}
        return ranges.get(found[1], range(n, n + 1))


def _with_implied(locks: dict[str, str], rules: Sequence[Rule]) -> dict[str, str]:
    """A variable carries a key as a secret does, and a model's server is a host like any other.

    A file whose `model` rules are all denials has chosen to allow the other servers.
    """
    implied = {ENV: locks[Action.SECRET]} if Action.SECRET in locks else {}
    denies = any(Action.MODEL in rule.deny for rule in rules)
    lists = any(Action.MODEL in some for r in rules for some in (r.allow, r.ask, r.only))
    if Action.NET in locks and (lists or not denies):
        implied[str(Action.MODEL)] = locks[Action.NET]
    return implied | locks


def _checked(action: Action, effect: str, text: str) -> Sequence[str]:
    secret, place = split_secret(text)
    if action is Action.SECRET and place.lower().startswith("set:"):
        check_pattern(action, effect, f"{secret}@*")
        return [f"{secret}@{host}" for host in _checked(Action.NET, effect, place)]
    if action in (Action.NET, Action.MODEL) and (found := _HOST_SET.fullmatch(text)):
        method, name, path = found.groups("")
        if (hosts := HOST_SETS.get(name.lower())) is None:
            raise PolicyError(unknown("set of hosts", name, list(HOST_SETS)))
        return [each for host in hosts for each in _checked(action, effect, method + host + path)]
    check_pattern(action, effect, text)
    if effect not in ("deny", "ask"):
        return [text]
    check_restriction(action, text)
    if action is Action.NET and re.search(r"/$|^(\S+\s+)?(\w+://)?[^/]+/\*$", text):
        return [text.rstrip("*") + "**"]  # As pasted from a browser, it means the whole site.
    return [text]
