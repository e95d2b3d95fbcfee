"""Keys that are written out in the user's own entry. No placeholder can stand for one."""

import json
from dataclasses import replace

from fumehood.approvals import Item
from fumehood.credentials import Redactor
from fumehood.policy import Action, Chain, Policy, Verdict
from fumehood.policy.rule import ENV
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.judging.judge import item_of
from fumehood.runtime.result import Outcome

from .entry import inline_secrets, secret_name, secret_warnings
from .settings import McpServer

_FIX = "store it with `fumehood secret set`, and write ${NAME} instead"


class InlineKeys:
    """Has them redacted, and judges whether the server may be given them."""

    def __init__(self, server: McpServer, redactor: Redactor) -> None:
        self._server, self._names, self.warnings = server, list[str](), list[str]()
        # Only the user's own file may choose what is redacted from a diff.
        if server.origin != "user" or (entry := server.entry) is None:
            return
        self.warnings = secret_warnings(entry, server.name, server.file)
        found = {text: secret_name(what) for text, what in inline_secrets(entry).items()}
        for text, name in found.items():
            in_shell, in_json = text.replace("'", "'\"'\"'"), json.dumps(text, ensure_ascii=False)
            for form in (in_shell, in_json[1:-1], text):
                redactor.learn(name, form)
        if not entry.url:  # A remote server's sandbox runs nothing but fumehood's own relay.
            self._names = sorted(set(found.values()))

    def to_approve(self, policy: Policy, chain: Chain) -> list[Item]:
        """What needs a yes before the server starts. Raises if the policy denies a key."""
        items, server = [], f"mcp:{self._server.name}"
        for name in self._names:
            decision = policy.decide(chain, Action.SECRET, name)
            gives = f"The entry gives {server} the real value of {name}"
            if rule := decision.rule if decision.verdict is Verdict.DENY else policy.locks.get(ENV):
                raise FumehoodError(f"{gives}, which is denied by {rule}", Outcome.REFUSED, _FIX)
            if decision.verdict is Verdict.ASK:
                rule = f'{self._server.file}  "{gives}, to send to any host that it may reach."'
                items.append(replace(item_of(decision), action="run", target=server, rule=rule))
        return items
