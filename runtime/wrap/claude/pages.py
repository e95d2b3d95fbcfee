"""Claude Code's WebFetch. The page comes through the gate, and the tool is pointed at its text."""

import secrets

from fumehood.runtime.result import Outcome
from fumehood.runtime.tools.files.access import CallFailedError

from ..calls.attribution import Attribution
from ..outer.http import Exchange
from ..program import PAGES_URL

_MOST_KEPT = 20


class Pages:
    """Each text is served once."""

    def __init__(self, attribution: Attribution) -> None:
        self._attribution, self._texts = attribution, dict[str, bytes]()

    def fetch(self, agent: str, url: str) -> str:
        """Returns the URL at which the program finds it."""
        from fumehood.runtime.tools.web.fetch import fetch

        self._attribution.check_no_login(url)
        result = fetch(self._attribution.gate(agent), url)
        if result.outcome is not Outcome.APPLIED or result.status:
            raise CallFailedError(result)
        self._texts[path := f"/{secrets.token_hex(8)}"] = result.stdout
        for old in list(self._texts)[:-_MOST_KEPT]:
            self._texts.pop(old, None)
        return PAGES_URL + path

    def serve(self, exchange: Exchange) -> None:
        text = self._texts.pop(exchange.path, None)
        headers = [("Content-Type", "text/markdown; charset=utf-8")]
        exchange.stream(404 if text is None else 200, headers, [text or b""])
