"""The model's server and key, as Claude Code would find them. The key stays outside.

Guarantees: only the person's and their company's settings count; and a key goes only to the server
that it was configured with.
"""

import os
import re
from collections.abc import Mapping

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate

from .sources import Sources, is_on, leads_into

_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "MANTLE", "GATEWAY")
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
        self._is_bearer = False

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
        if is_configured and self._sources.own("apiKeyHelper"):
            raise FumehoodError("apiKeyHelper is not run", fix="set ANTHROPIC_API_KEY")
        is_own = is_configured and not leads_into(self._sources.state_file, self._gate.root)
        return self._learnt(str(self._sources.state.get("primaryApiKey") or "")) if is_own else ""

    def headers(self, key: str) -> Mapping[str, str]:
        own = {"authorization": f"Bearer {key}"} if self._is_bearer else {"x-api-key": key}
        return self._headers | own

    def _learnt(self, key: str) -> str:
        if len(key) >= _SHORTEST:
            self._gate.state.redactor.learn("ANTHROPIC_API_KEY", key)
        return key
