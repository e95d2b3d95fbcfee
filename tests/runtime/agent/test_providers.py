import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import pairwise, repeat

import pytest

from fumehood import FumehoodError
from fumehood.runtime.agent.messages import Reply, ToolCall, ToolResult, Usage
from fumehood.runtime.agent.providers.fallback import connect_all
from fumehood.runtime.agent.providers.profile import Endpoint, Profile
from fumehood.runtime.agent.providers.profiles import profile_named
from fumehood.runtime.agent.providers.provider import ContextFullError
from fumehood.runtime.conversations.settings import Settings, profile_for
from support.model import ScriptedModel, shell
from support.providers import every

both = pytest.mark.parametrize("protocol", ["openai", "anthropic"])


@every
def test_usage_is_reported_or_else_estimated(line, protocol):
    line = line(**{protocol: ["x" * 400, "Hi."]})
    line.model.thinks = False
    guess = line.reply("y" * 4000).usage
    assert (1000 < guess.input_tokens < 1100, 100 <= guess.output_tokens < 105) == (True, True)
    line.model.usage = (900, 700, 20)
    assert line.reply().usage == Usage(900, 20, 700, 1)


@both
def test_any_history_makes_a_valid_request_that_begins_as_the_last_did(line, protocol):
    line = line(**{protocol: [shell("ls"), "Done."]})
    odd = "functions.shell:0/" + "x" * 60
    own, foreign = (
        {"type": "thinking", "thinking": t, "signature": "s"} for t in ("OWN", "THEIRS")
    )
    history = [
        *("one", "two \udc80", Reply(" "), "three"),
        Reply("", (ToolCall(odd, "no such", '{"cut'),), reasoning=(foreign,), model="anthropic:x"),
        *((ToolResult(odd, ""),), "four"),
        Reply("So.", (ToolCall("id1_0", "shell", "{}"),), reasoning=(own,), model="anthropic:m"),
        (ToolResult("id1_0", "ok"),),
    ]
    reply = line.reply(*history)
    line.reply(*history, reply, (ToolResult(reply.calls[0].id, "a b"),))
    first, second = line.model.requests
    assert json.dumps(second).startswith(json.dumps(first).removesuffix("]}"))
    text = json.dumps(second)
    assert all(a["role"] != b["role"] for a, b in pairwise(second["messages"]))
    assert {"role": "user", "content": "one\n\ntwo ?\n\nthree"} in second["messages"]
    assert ("four" in text, "THEIRS" in text, "no such" in text) == (True, False, False)
    ids = re.findall(r'"id": "([\w-]{1,40})"', text)  # The server has used id1_0 a second time.
    assert (len(set(ids)), re.findall(r'"tool_\w+_id": "(.*?)"', text)) == (3, ids)
    marked = ["cache_control" in part for part in (second, second.get("system", [{}])[0])]
    assert [*marked, "Hm." in text] == [protocol == "anthropic"] * 3
    assert "OWN" not in text  # An earlier release stored it, and nothing shows what it fits.


@every
def test_a_field_that_a_server_does_not_know_is_left_out(line, protocol):
    field = {"openai": "stream_options", "anthropic": "cache_control", "responses": "include"}[
        protocol
    ]
    line = line(**{protocol: [(400, f"{field}: Extra inputs are not permitted"), "A", "B"]})
    assert (line.reply().text, line.reply().text, line.notes) == ("A", "B", [])
    assert [field in request for request in line.model.requests] == [True, False, False]


@both
def test_a_full_context_is_neither_tried_again_nor_taken_elsewhere(line, protocol):
    refusals = [
        (400, "This model's maximum context length is 8192 tokens. However, you requested 9000"),
        (400, "Your input exceeds the context window of this model."),
        (400, "prompt is too long: 210000 tokens > 200000 maximum"),
        (400, "request (9000 tokens) exceeds the available context size (4096 tokens)"),
        (500, "Context size has been exceeded."),
        (400, "The decoder prompt (length 9000) is longer than the maximum model length of 4096."),
        (
            400,
            "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)",
        ),
        (
            400,
            "The number of tokens to keep from the initial prompt is greater than the context length",
        ),
        (400, "Trying to keep the first 9000 tokens when context the overflows."),
        (
            400,
            "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
        ),
        (413, "Too big."),
    ]
    line = line(**{protocol: refusals} | {"anthropic" if protocol == "openai" else "openai": []})
    for _ in refusals:
        with pytest.raises(ContextFullError):
            line.reply()
    assert ([len(model.requests) for model in line.models], line.notes) == ([11, 0], [])
    assert line.provider.window == 131072


def test_retries_and_then_the_next_model_which_stays_for_a_while(line):
    line = line(openai=[None, 429, 500, 503, 502, 401], anthropic=[529, "A", "B", (404, "gone")])
    assert [line.reply().model, line.reply().text] == ["anthropic:m", "B"]
    assert [len(model.requests) for model in line.models] == [5, 3]
    assert line.notes[0].startswith("openai:m: its reply broke off. Trying again in 0.")
    assert line.notes[1].endswith("Trying again in 0.1 s (2 of 4).")
    assert re.fullmatch("no answer from openai:m: status 502.*asking anthropic:m.", line.notes[4])
    with pytest.raises(FumehoodError, match="anthropic:m: status 404: gone; openai:m: status 401"):
        line.reply()
    assert ("KEYCANARY" in line.model.headers[0], "KEYCANARY" in str(line.notes)) == (True, False)


@pytest.mark.parametrize("when", ["3600", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_a_long_wait_is_not_waited_out(line, when):
    line = line(openai=[429], anthropic=["Here."])
    line.model.error_headers = [("Retry-After", when)]
    assert (line.reply().text, len(line.model.requests)) == ("Here.", 1)


@every
def test_no_redirect_takes_the_key_elsewhere(line, protocol):
    line = line(**{protocol: [307]})
    with ScriptedModel(["Mine now."]) as other, suppress(FumehoodError):
        path = {"openai": "chat/completions", "anthropic": "messages"}.get(protocol, protocol)
        line.model.error_headers = [("Location", f"{other.url}/{path}")]
        line.reply()
    assert ["KEYCANARY" in str(model.headers) for model in (line.model, other)] == [True, False]


@every
def test_what_the_listener_raises_ends_a_stream_or_a_wait(line, protocol):
    hung_up, error = threading.Event(), KeyError("enough")

    def endless():
        try:
            yield from repeat("more ")
        finally:
            hung_up.set()

    def stop(_):
        raise error

    line = line(**{protocol: [endless, 429]})
    for on_text in (lambda piece: piece and stop(piece), stop):
        with pytest.raises(KeyError) as raised:
            line.reply(on_text=on_text)
        assert (raised.value is error, hung_up.wait(30)) == (True, True)
    assert len(line.model.requests) == 2


@every
def test_32_threads_are_answered_at_once(line, protocol):
    together = threading.Barrier(32, timeout=60)
    line = line(**{protocol: [lambda: f"n{together.wait()}"] * 32})
    with ThreadPoolExecutor(32) as pool:
        assert len({reply.text for reply in pool.map(line.reply, map(str, range(32)))}) == 32


def test_a_bad_name_anywhere_in_the_line_is_an_error_at_once():
    with pytest.raises(FumehoodError, match="name a model as"):
        connect_all([Endpoint("openai:m"), Endpoint("gpt")], lambda *_: "key", print)


PROFILES = """\
version: 1
profiles:
  default:
    models: openai:small
  Work:
    models:
      - Anthropic:big
      - {model: "openai:a", base_url: "http://127.0.0.1:1/v1"}
      - {model: "openai:b", base_url: "http://127.0.0.1:2/v1", key: B_KEY}
    max_tokens: 2,000,000
    tools: shell, read
    learn: yes
"""


def test_profiles_are_found_by_name_as_people_save_them(tmp_path, monkeypatch):
    assert profile_named(None, tmp_path) == Profile()
    (tmp_path / "profiles.yaml").write_text("# None yet.\n")
    assert profile_named(None, tmp_path) == Profile()
    (tmp_path / "profiles.yaml").write_text(PROFILES, encoding="utf-8-sig", newline="\r\n")
    assert profile_named(None, tmp_path) == Profile("default", (Endpoint("openai:small"),))
    monkeypatch.setenv("FUMEHOOD_PROFILE", "WORK")
    models = (
        Endpoint("anthropic:big"),
        Endpoint("openai:a", "http://127.0.0.1:1/v1", ""),
        Endpoint("openai:b", "http://127.0.0.1:2/v1", "B_KEY"),
    )
    expected = Profile("work", models, max_tokens=2_000_000, tools=("shell", "read"), learn=True)
    assert profile_named(None, tmp_path) == expected
    with pytest.raises(FumehoodError, match=r"no profile called 'play'.*it has default"):
        profile_named("play", tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("version: 1", "version: 2", ":1: version"),
        ("Anthropic:big", "big", ":7: .*name a model as"),
        ("http://127.0.0.1:1", "127.0.0.1:1", ":8: .*base URL"),
        ("B_KEY", "sk-abc", ":9: .*the name of a variable or secret, such as MY_KEY, and no key$"),
        ("2,000,000", "-1", ":10: .*greater than 0"),
        ("learn", "lern", ":12: .*no such key"),
    ],
)
def test_a_fault_in_a_profile_is_told_with_its_line(tmp_path, old, new, told):
    (tmp_path / "profiles.yaml").write_text(PROFILES.replace(old, new))
    with pytest.raises(FumehoodError, match=r"profiles\.yaml" + told):
        profile_named("work", tmp_path)


@both
@pytest.mark.parametrize("key", [None, "", "OWN_KEY"])
def test_headers_from_the_environment_go_only_with_the_usual_key(monkeypatch, protocol, key):
    monkeypatch.setenv(f"{protocol.upper()}_CUSTOM_HEADERS", "X-Gateway: CANARY\nx-api-key: CANARY")
    with ScriptedModel(["Hi."]) as model:
        endpoints = [Endpoint(f"{protocol}:m", model.url, key)]
        with closing(connect_all(endpoints, lambda *_: "sk-GIVEN", len)) as provider:
            provider.reply("", ["hello"], (), len)
    assert ("CANARY" in model.headers[0]) == (key is None)
    assert "sk-GIVEN" in model.headers[0] or key != "OWN_KEY"


@both
def test_a_client_that_cannot_be_set_up_is_a_plain_failure(line, monkeypatch, protocol):
    monkeypatch.setenv("http_proxy", "gopher://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(FumehoodError, match=r"did not answer.*gopher"):
        line(**{protocol: ["Hi."]}).reply()


def test_a_resumed_conversation_stays_with_its_host_and_its_key(hood, monkeypatch):
    state = hood.records()._state

    def again(earlier, **options):
        stored = Settings(earlier, {}, "bwrap", None, "tmp").plain()
        return profile_for(options, Settings.parse(stored).profile, state).models

    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    at_home, url = profile_for({"model": "openai:m"}, None, state), "http://127.0.0.1:1/v1"
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:2/v1")
    provider = connect_all(again(at_home), lambda *_: "sk-GIVEN", len)
    with closing(provider):  # Nothing is sent.
        address = provider._current
        assert (address.base_url, address.api) == ("https://api.openai.com/v1", "responses")
    local = Profile(models=(Endpoint("openai:m", url, "OWN_KEY"),))
    assert again(local, model="openai:n") == (Endpoint("openai:n", url, "OWN_KEY"),)
    assert again(local, base_url=(login := url.replace("//", "//me:pw@")))[0].key == "OWN_KEY"
    assert again(local, base_url=login.replace(":1/", ":3/"))[0].key is None
