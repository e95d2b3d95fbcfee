"""The proxy between a wrapped program and its model.

Guarantees: the API key joins a request here, and no answer brings it inside; the program's own
login goes only to its provider; each request is judged and redacted; the skills whose text it holds
are in the chain before it is sent; and the provider's own tools stay only as the policy says.
"""

import contextlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from email.message import Message
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from fumehood.approvals import Item
from fumehood.credentials import Stream
from fumehood.frozen import frozen
from fumehood.policy import Action, Basis, Verdict
from fumehood.runtime.agent.providers.connections import Connections
from fumehood.runtime.agent.providers.errors import AttemptError
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.judging.model_access import ModelAccess
from fumehood.runtime.result import Outcome
from fumehood.sandbox import TrustStore

from ..calls.attribution import Attribution, Text
from .http import Exchange, parsed_object

PLACEHOLDER = "fumehood-keeps-the-real-key-outside"
_ANY_HOST = "any-host.example.com"
_SHORTEST_LOGIN = 12
_SILENCE_SECONDS, _BLOCK = 1800, 1 << 16
_OF_THE_CONNECTION = re.compile(
    r"(?i)host|connection|keep-alive|te|upgrade|expect|transfer-encoding|proxy-.*|(set-)?cookie"
    r"|content-(length|encoding)|accept-encoding|location"
)
_CREDENTIALS = ("authorization", "x-api-key")

MayUse = Callable[[str, str | None], bool]
"""Takes the name of a provider's tool, and what to show if a question about it is in place."""


class Sender(NamedTuple):
    """Who a request is from, by the program's word."""

    session: str
    agent: str | None
    """Empty for the main agent, and None if there is no telling."""


class Dialect(ABC):
    """A provider's protocol. The paths are below the base URL."""

    routes: Collection[str]
    """As in `POST /v1/messages`."""
    headers: re.Pattern[str]
    query: re.Pattern[str]
    """The names of the headers that are passed on, and the queries. A gateway obeys others."""
    hosted: Mapping[str, str] = {}
    """The routes that are each a use of a provider's tool, with its name."""

    def shown(self, request: Mapping[str, Any]) -> str:
        """What a question about such a use shows."""
        return json.dumps(request)

    def is_task(self, request: Mapping[str, Any]) -> bool:
        """It offers tools, as a request for a title does not."""
        return bool(request.get("tools"))

    @abstractmethod
    def credentials(self, key: str) -> Mapping[str, str]: ...

    @abstractmethod
    def sender(self, headers: Message, request: Mapping[str, Any]) -> Sender: ...

    @abstractmethod
    def texts(self, request: Mapping[str, Any]) -> Iterable[Text]:
        """All that the model reads and has not written itself."""

    @abstractmethod
    def restrict(self, request: dict[str, Any], may_use: MayUse) -> bool:
        """Take out what would have the provider contact others. Returns whether there was any."""


@frozen
class Upstream:
    """The model's server."""

    url: str
    key: str
    takes_login: bool
    """It is the provider itself, and there is no key."""
    credentials: Callable[[str], Mapping[str, str]]
    """Takes the key, and gives the headers for one request."""
    headers: Mapping[str, str]
    query: str
    """These two are the person's own for that server, and may hold a key too."""


class ModelProxy:
    """`on_request` is told of each, with whether it has a history, and may refuse it."""

    def __init__(
        self,
        gate: Gate,
        attribution: Attribution,
        conversation: str,
        dialect: Dialect,
        upstream: Upstream,
        on_request: Callable[[Sender, Mapping[str, Any], bool], None],
    ) -> None:
        self._gate, self._attribution, self._conversation = gate, attribution, conversation
        self._dialect, self._upstream, self._on_request = dialect, upstream, on_request
        self._redactor, self._allowed = gate.state.redactor, set[Item]()
        url = urlsplit(upstream.url)
        self._base = quote(url.path.rstrip("/"), "/%:@")
        url = url._replace(query="&".join(filter(None, (url.query, upstream.query))))
        environ = gate.confinement.environ
        self._connections = Connections(url, lambda: TrustStore(environ).client_context)

    def close(self) -> None:
        self._connections.close()

    def serve(self, exchange: Exchange) -> None:
        path, _, query = exchange.path.partition("?")
        if f"{exchange.command} {path}" not in self._dialect.routes or not self._is_usual(query):
            exchange.answer({"error": {"message": "fumehood: only the model is served here."}}, 404)
            return
        headers = self._headers(exchange.headers)
        request = exchange.json() if exchange.command == "POST" else {}
        sender, texts = (
            self._dialect.sender(exchange.headers, request),
            self._dialect.texts(request),
        )
        self._on_request(sender, request, self._attribution.saw(texts, sender))
        with self._attribution.given_up_if(exchange.is_abandoned):
            gate = self._attribution.gate(sender.agent)
        # What is judged is what is sent: so it is in one spelling, and redacted first.
        plain = json.dumps(request).encode() if request else b""
        if (body := self._redactor.redact(plain)) != plain:
            request = parsed_object(body)
        if tool := self._dialect.hosted.get(f"{exchange.command} {path}"):
            _may_use(gate, tool, self._dialect.shown(request))
        if self._dialect.restrict(request, lambda tool, shown: _may_use(gate, tool, shown)):
            body = json.dumps(request).encode()
        access = ModelAccess(gate, self._conversation, self._allowed)
        access.admit(str(request.get("model", ""))[:200], self._upstream.url, len(body))
        self._forward(exchange, {**headers, **self._upstream.headers}, body)

    def _is_usual(self, query: str) -> bool:
        return "#" not in query and bool(self._dialect.query.fullmatch(query))

    def _headers(self, given: Message) -> dict[str, str]:
        headers = {n.lower(): v for n, v in given.items() if not _OF_THE_CONNECTION.fullmatch(n)}
        own = {name: headers.pop(name) for name in _CREDENTIALS if name in headers}
        headers = {n: v for n, v in headers.items() if self._dialect.headers.fullmatch(n)}
        headers["content-type"] = "application/json"
        if self._upstream.key:
            return headers | dict(self._upstream.credentials(self._upstream.key))
        for value in own.values():
            if len(token := value.rpartition(" ")[2]) >= _SHORTEST_LOGIN and token != PLACEHOLDER:
                self._attribution.learn_login(token)
        return headers | (own if self._upstream.takes_login else {})

    def _forward(self, exchange: Exchange, headers: Mapping[str, str], body: bytes) -> None:
        request = (exchange.command, self._base + exchange.path, headers, body or None)
        with contextlib.ExitStack() as stack:
            try:
                reply = stack.enter_context(self._connections.exchange(*request, _SILENCE_SECONDS))
                if reply.getheader("Content-Encoding", "identity").lower() != "identity":
                    raise AttemptError("its reply is compressed, so it cannot be redacted")
            except AttemptError as error:  # The program retries this status.
                why = self._redactor.text(f"fumehood: the model did not answer: {error}")
                exchange.answer({"error": {"type": "api_error", "message": why}}, 502)
                return
            passed = [
                (name, " ".join(self._redactor.text(value).split()))
                for name, value in reply.getheaders()
                if not _OF_THE_CONNECTION.fullmatch(name)
            ]
            pieces = iter(lambda: reply.read1(_BLOCK), b"")
            exchange.stream(reply.status, passed, self._redacted(pieces))

    def _redacted(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        stream = Stream(self._redactor, same_length=True)
        yield from map(stream.feed, pieces)
        yield stream.flush()


def _may_use(gate: Gate, tool: str, shown: str | None) -> bool:
    """It can reach any host, so a rule about all hosts decides unless one names the tool."""
    policy, chain = gate.policies.current(), gate.influenced_chain()
    own, net = policy.decide(chain, Action.TOOL, tool), policy.decide(chain, Action.NET, _ANY_HOST)
    if Verdict.DENY in (own.verdict, net.verdict):
        rule = (own if own.verdict is Verdict.DENY else net).rule
        why = f"the policy does not allow the provider's {tool}: {rule}"
        if shown is None:
            return False
        raise FumehoodError(why, Outcome.REFUSED)
    if own.verdict is Verdict.ALLOW or (
        own.basis is Basis.DEFAULT and net.verdict is Verdict.ALLOW
    ):
        return True
    if shown is None:
        return False
    label = f"the provider's {tool}"
    if refusal := gate.admit(tool, label, content=shown.encode(errors="replace")):
        raise FumehoodError(refusal.summary().removeprefix("fumehood: "), Outcome.REFUSED)
    return True
