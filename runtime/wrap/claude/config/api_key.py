"""The model's server and key, as Claude Code would find them. The key stays outside.

Guarantees: only the person's and their company's settings count; and a key goes only to the server
that it was configured with.
"""

import os
import re
import shlex
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.sandbox import leads_through

from .sources import Sources, is_on

if TYPE_CHECKING:
    from fumehood.credentials.command import SecretCommand

_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "MANTLE", "GATEWAY")
_HELPER_MS = "300000"
_SHORTEST = 12


class ApiKey:
    """`url` is the server that the settings or the environment name, if any."""

    def __init__(self, sources: Sources, gate: Gate) -> None:
        for name in (f"CLAUDE_CODE_USE_{cloud}" for cloud in _CLOUDS):
            if is_on(sources.variable(name)):
                why = f"{name} is set, and fumehood cannot keep that provider's credentials outside"
                fix = "unset it; or name a gateway that speaks the Messages API with --base-url"
                raise FumehoodError(why, fix=fix)
        self._sources, self._gate = sources, gate
        self.url = sources.variable("ANTHROPIC_BASE_URL") or None
        self._headers: dict[str, str] = {}
        self._is_bearer, self._renew_at = False, 0.0
        self._helper: SecretCommand | None = None

    def find(self, usual: str, *, is_configured: bool) -> str:
        """`usual` is ANTHROPIC_API_KEY from the environment, or the stored secret."""
        variable = self._sources.variable if is_configured else lambda n: os.environ.get(n, "")
        for line in variable("ANTHROPIC_CUSTOM_HEADERS").splitlines():
            if not (found := re.fullmatch(r"([\w-]+): *([ -~]*)", line.strip(), re.ASCII)):
                raise FumehoodError("each line of ANTHROPIC_CUSTOM_HEADERS must be `Name: value`")
            self._headers[found[1].lower()] = found[2]
        if token := variable("ANTHROPIC_AUTH_TOKEN").strip():
            self._is_bearer = True
            return self._learnt(token)
        if key := variable("ANTHROPIC_API_KEY").strip() or usual:
            return self._learnt(key)
        if is_configured and (line := self._sources.own("apiKeyHelper")):
            return self._start_helper(str(line))
        is_own = is_configured and not leads_through(self._sources.state_file, self._gate.root)
        return self._learnt(str(self._sources.state.get("primaryApiKey") or "")) if is_own else ""

    def headers(self, key: str) -> Mapping[str, str]:
        if self._helper:
            key = self._from_helper()
            return self._headers | {"x-api-key": key, "authorization": f"Bearer {key}"}
        own = {"authorization": f"Bearer {key}"} if self._is_bearer else {"x-api-key": key}
        return self._headers | own

    def _learnt(self, key: str) -> str:
        if len(key) >= _SHORTEST:
            self._gate.state.redactor.learn("ANTHROPIC_API_KEY", key)
        return key

    def _start_helper(self, line: str) -> str:
        from fumehood.credentials.command import SecretCommand

        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = (os.path.expanduser(os.path.expandvars(word)) for word in lexer)
        try:
            is_exposed = any(w.startswith("/") and leads_through(w, self._gate.root) for w in words)
        except ValueError:
            raise FumehoodError("apiKeyHelper has a quote that is never closed") from None
        if is_exposed:
            why = "apiKeyHelper runs outside the sandbox, and names a file of the workspace"
            raise FumehoodError(why, fix="move that file out of the workspace")
        self._helper = SecretCommand("ANTHROPIC_API_KEY", line, aws=False)
        return self._from_helper()

    def _from_helper(self) -> str:
        from fumehood.credentials import CredentialError
        from fumehood.credentials.command import SECONDS, Launch
        from fumehood.runtime.host.secret_command import environment_outside

        assert self._helper
        if time.monotonic() > self._renew_at:
            if last := self._helper.current():
                self._helper.reject(last)
            given = self._sources.variable("CLAUDE_CODE_API_KEY_HELPER_TTL_MS")
            lasts = given if re.fullmatch(r"[0-9]{1,12}", given) else _HELPER_MS
            self._renew_at = time.monotonic() + int(lasts) / 1000
        launch = Launch(environment_outside(self._gate.root), SECONDS)
        try:
            return self._learnt(self._helper.fetch(launch, lambda _: None).value)
        except CredentialError as error:
            why = f"apiKeyHelper gave no key: {error}"
            raise FumehoodError(why, fix="run its command by hand, to see why") from None
