"""The `fetch` tool. Every name leads to the test's own servers."""

import gzip
import threading
from urllib.parse import quote

import pytest

from fumehood import Answer
from fumehood.policy import Action, Chain, Layer, Policy, Subject, Verdict
from fumehood.runtime.tools.web.fetch import MAX_BYTES, fetch
from fumehood.runtime.tools.web.text import UnreadableError, readable
from support.model import run_task
from support.network import CANARY, Handler
from support.rules import CONTEXT, file_of

PAGE = """<!doctype html><meta charset="windows-1252"><title>The  docs</title>
<style>p {}</style><script>alert("no")</script><h1>Café</h1>
<p>See <a href="../more?a=1">my_page</a>.<img alt="" src="data:image/png;base64,AAAA">
<pre>if a &lt; b:\n    go()</pre><ul><li>one<li>two</ul>"""


class Site(Handler):
    def do_GET(self):
        match self.path:
            case "/docs/page":
                page = gzip.compress(PAGE.encode("windows-1252"))
                self.answer(page, Content_Type="text/html", Content_Encoding="gzip")
            case "/loop":
                self.answer(b"", 302, Location="loop")
            case "/large":
                self.answer(bytes(MAX_BYTES + 1))
            case "/bomb":
                self.answer(gzip.compress(bytes(MAX_BYTES + 1)), Content_Encoding="gzip")
            case "/picture":
                self.answer(b"\x89PNG\0", Content_Type="image/png")
            case "/forbidden":
                self.answer(b"members only", 403)
            case "/cut":
                self.answer(b"half", Content_Length=100)
                self.close_connection = True
            case "/copy":
                self.answer(CANARY.encode())
            case _:
                super().do_GET()


@pytest.fixture
def site(net):
    return net.server(tls=True, handler=Site)


def test_the_model_reads_a_page_and_its_later_work_asks_nothing(net, site, backend):
    conversation = net.conversation(policy=net.allowing(site.place), ask=pytest.fail)
    model = run_task(
        conversation,
        [("fetch", {"url": f"{site.url}/redirect/%2Fdocs%2Fpage"})],
        [("shell", {"command": f"curl -fsS {site.url}/x > a"}), ("remember", {"text": "docs"})],
        "done",
    )
    page, _, remembered = model.tool_results()
    assert page.splitlines()[:10] == [
        *(f"[{site.url}/docs/page]", "The docs", "", "# Café", ""),
        *(f"See [my_page]({site.url}/more?a=1).![]()", "", "```", "if a < b:", "    go()"),
    ]
    assert ("alert" in page, "remembered as" in remembered) == (False, True)
    assert (conversation.influences, backend.read("a")) == (("web:api.test",), '{"ok": 0}')


def test_the_url_and_each_redirect_are_judged(net, site):
    other = f"other.test:{net.tls.port}"
    policy = net.allowing(site.place, other, deny={"net": [f"GET {other}/private/**"]})
    gate = net.conversation(policy=policy)._gate

    def by_redirect(url):
        return fetch(gate, f"{site.url}/redirect/{quote(url, safe='')}")

    assert (fetch(gate, net.plain.url).outcome, gate.influences) == ("refused", ())
    for url in (net.plain.url, f"https://{other}/private/a", f"https://{other}/a/../private/a"):
        result = by_redirect(url)
        assert (result.outcome, result.summary().count("may not reach")) == ("refused", 1)
    assert (net.plain.connections, net.tls.connections) == (0, 0)
    assert (
        by_redirect(f"https://{other}/a b").stdout
        == f'[https://{other}/a%20b]\n{{"ok": 0}}\n'.encode()
    )
    assert [subject.name for subject in gate.influences] == ["web:api.test", "web:other.test"]

    wild = net.conversation(policy=net.allowing("*:*"))._gate
    assert "a private address" in fetch(wild, site.url).summary()
    without = net.conversation(policy=net.allowing(site.place, deny={"tool": ["fetch"]}))._gate
    assert "may not use the tool fetch" in fetch(without, site.url).summary()


def test_a_question_is_asked_on_the_callers_thread_and_always_outlasts_the_influence(net, site):
    asked = []

    def ask(question, *_):
        asked.append((threading.current_thread(), question.chain))
        return Answer(allow=True, always=True)

    gate = net.conversation(
        policy=net.allowing(site.place, ask={"net": [site.place]}), ask=ask
    )._gate
    assert [fetch(gate, site.url).status for _ in range(2)] == [0, 0]
    fetch(gate, f"https://other.test:{site.port}")  # The agent asks, and not the page.
    assert asked == [(threading.current_thread(), ("agent",))] * 2


def test_rules_for_a_page_restrict_from_then_on(net, site, hood):
    net.secret(hosts=[net.tls.place])
    allow = {"who": "agent", "allow": {"net": [site.place, net.tls.place], "secret": ["*"]}}
    conversation = net.conversation(
        policy=hood.policy(allow, {"who": "web:*", "deny": {"secret": ["*"]}})
    )
    use = f'curl -fsS -H "x-api-key: $TOKEN" {net.tls.url}'
    conversation.call(use)
    assert CANARY.encode() not in fetch(conversation._gate, f"{site.url}/copy").stdout
    conversation.call(use)
    assert [request.get("x-api-key") for request in net.tls.requests] == [CANARY, None]


def test_a_page_has_no_rights_and_no_defaults():
    def decide(*rules, lock=()):
        policy = Policy([file_of(*rules, layer=Layer.TEAM, lock=lock)], CONTEXT)
        return policy.explain(Chain((Subject("web:a.test"),)), Action.NET, "b.test")

    allow, ask = ({effect: {"net": ["b.test"]}} for effect in ("allow", "ask"))
    assert decide({"who": "agent", **allow}, lock=["net", "skills"]).verdict is Verdict.ALLOW
    assert decide({"who": "web:*", **allow}).verdict is Verdict.ASK
    assert decide({"who": "*", **ask}).grantable
    assert not decide({"who": "*", **ask}, {"who": "web:*.test", **ask}).grantable
    assert decide({"who": "agent", **allow}, {"who": "web:c.test", **ask}).verdict is Verdict.ALLOW


def test_what_cannot_be_fetched_is_explained(net, site, monkeypatch):
    gate = net.conversation(policy=net.allowing(site.place))._gate
    for url, why in {
        "file:///a": "must start with http",
        "api.test/a": "must start with http",
        "https://me:pass@api.test": "may not hold a login",
        "https://api.test:x": "is not valid",
        "https://[a": "is not valid",
        f"{site.url}/{'a' * 8000}": "8,000 characters",
        f"{site.url}/redirect/file%3A%2Fa": "must start with http",
        f"{site.url}/loop": "more than 10 times",
        f"{site.url}/large": "larger than 5 MiB",
        f"{site.url}/bomb": "larger than 5 MiB",
        f"{site.url}/picture": "not text",
        f"{site.url}/cut": "not valid HTTP",
        f"{site.url}/forbidden": f"[HTTP 403 from {site.url}/forbidden]\nmembers only",
    }.items():
        result = fetch(gate, url)
        assert (result.outcome, result.status, why in result.stdout.decode()) == (
            "applied",
            1,
            True,
        ), result

    assert (
        fetch(gate, f"{site.url}/events", lambda: site.requests[-1]["path"] == "/events").outcome
        == "interrupted"
    )
    monkeypatch.setattr("fumehood.runtime.tools.web.fetch.SECONDS", 0.2)
    assert b"more than 0.2 seconds" in fetch(gate, f"{site.url}/events").stdout


def test_hostile_html_is_bounded(monkeypatch):
    assert readable(b"<div>" * 3000 + b"deep", "text/html; charset=nonsense", "http://a") == "deep"
    assert readable("é".encode("utf-16"), "text/plain; charset=UTF-16", "") == "é"
    monkeypatch.setattr("fumehood.runtime.tools.web.text.CONVERSION_SECONDS", 0.2)
    with pytest.raises(UnreadableError, match="could not be converted"):
        readable(b"<a>" * 1000000, "text/html", "http://a")
