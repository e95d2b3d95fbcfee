"""How replies end, and how real servers depart from the protocols."""

import json
import threading
from dataclasses import replace

import pytest

from fumehood import FumehoodError
from fumehood.runtime.agent.messages import Reply, Tool, ToolCall, ToolResult, Usage, UserMessage
from fumehood.runtime.agent.providers import fallback, prices
from fumehood.runtime.agent.providers.prices import cost_of
from fumehood.runtime.agent.providers.profile import Endpoint
from fumehood.runtime.agent.providers.provider import ContextFullError, DeclinedError, address_of
from fumehood.runtime.host.images import image_of
from support.images import png
from support.model import Ending, Raw, shell
from support.providers import every


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(fallback, "_FIRST_WAIT", 0)


def stream(*events):
    return Raw("".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events) + "data: [DONE]")


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def answered(reply):
    return reply, tuple(ToolResult(call.id, "ok") for call in reply.calls)


def test_every_refusal_fails_with_its_reason_and_goes_to_no_other_model(line):
    item = {"type": "message", "content": [{"type": "refusal", "refusal": "Not that."}]}
    details = {"stop_reason": "refusal", "stop_details": {"explanation": "Not that."}}
    blocked = {"code": "bio_policy", "message": "Not that."}
    refusals = {
        "openai": [
            (Ending("content_filter", shell("ls")), "content_filter"),
            (stream(delta(refusal="Not "), delta("stop", refusal="that.")), "Not that."),
            (Raw('{"error": {"code": "content_filter", "message": "Not that."}}', 400), "Not that"),
        ],
        "anthropic": [
            (Ending("refusal", shell("ls")), "refusal"),
            (stream({"type": "message_delta", "delta": details}), "Not that."),
        ],
        "responses": [
            (Ending("content_filter", shell("ls")), "content_filter"),
            (stream({"type": "response.completed", "response": {"output": [item]}}), "Not that."),
            (stream({"type": "response.failed", "response": {"error": blocked}}), "Not that."),
        ],
    }
    for protocol, cases in refusals.items():
        other = "openai" if protocol != "openai" else "anthropic"
        models = line(**{protocol: [step for step, _ in cases], other: []})
        for _, reason in cases:
            with pytest.raises(DeclinedError, match=f"{protocol}:m refused to answer: .*{reason}"):
                models.reply()
        assert [len(model.requests) for model in models.models] == [len(cases), 0]


@every
def test_a_reply_that_is_not_complete_is_never_taken_for_one(line, protocol):
    full = {"openai": "length", "anthropic": "max_tokens", "responses": "max_output_tokens"}[
        protocol
    ]
    steps = [Ending(full, "Half"), Ending(full, [("shell", "")]), Ending(full), Ending("new", "A")]
    steps.insert(2, Ending(full, [("shell", {"command": "rm -r build"})]))
    steps += [Ending("model_context_window_exceeded", "A")]
    steps += [*(Ending(r, "A") for r in ("pause_turn", "insufficient_system_resource")), "Whole."]
    line = line(**{protocol: steps})
    assert (line.reply().cut_off, line.reply().calls[0].arguments) == (True, "{")
    assert line.reply().calls[0].arguments == "{"
    for error, told in ((FumehoodError, "before it wrote"), (FumehoodError, "ended with new")):
        with pytest.raises(error, match=told):
            line.reply()
    with pytest.raises(ContextFullError):
        line.reply()
    assert (line.reply().text, len(line.notes)) == ("Whole.", 2)


@every
def test_text_from_a_stream_that_broke_off_is_shown_once(line, protocol):
    line = line(**{protocol: [None, None, "Working. Done.", None, "Other.", None, "Wo"]})
    shown = [[], [], []]
    for pieces in shown:
        line.reply(on_text=pieces.append)
    assert list(map("".join, shown)) == ["Working. Done.", "Workin\nOther.", "Workin\nWo"]


def test_the_streams_of_compatible_servers(line):
    def call(**function):
        return {"id": function.pop("id", None), "function": function}

    whole = {"choices": [{"message": {"content": "Hi."}, "finish_reason": "stop"}]}
    odd = [
        # Gemini: whole calls with no index and no id, and "stop". Ollama: an object.
        delta(tool_calls=[call(name="a", arguments='{"n":1}')]),
        delta("stop", tool_calls=[call(name="b", arguments={"n": 2})]),
    ]
    late = [delta(tool_calls=[call(id="x")]), delta(tool_calls=[call(name="a", arguments="{}")])]
    line = line(
        openai=[
            stream(*odd),
            stream(*late),
            Raw(json.dumps(whole, indent=1)),
            Raw(": OPENROUTER PROCESSING\n\n" + stream(delta(content="A\u2028B")).body),
            stream(delta(content="A"), {"error": {"code": 502, "message": "upstream"}}),
            Raw('error: {"code": 400, "message": "from llama.cpp"}\n\n'),
            Raw('[{"error": {"code": 400, "message": "from Gemini"}}]', 400),
            Raw('{"error": "from Ollama"}', 404),
            Raw("<html>a login page</html>"),
            stream({"choices": 7}),
        ]
    )
    calls = [(c.name, json.loads(c.arguments)) for _ in "12" for c in line.reply().calls]
    assert calls == [("a", {"n": 1}), ("b", {"n": 2}), ("a", {})]
    assert (line.reply().text, line.reply().text) == ("Hi.", "A\u2028B")
    for told in ("400: from llama.cpp$", "400: from Gemini$", "404: from Ollama$", "login", "form"):
        with pytest.raises(FumehoodError, match=told):
            line.reply()
    assert "status 502: upstream. Trying again" in line.notes[0]


def test_reasoning_goes_back_as_it_came(line):
    def detail(**fields):
        return {"type": "reasoning.text", "index": 0, **fields}

    sealed = {"type": "reasoning.encrypted", "index": 1, "data": "ZZ"}
    pieces = [detail(text="H"), detail(text="m."), detail(signature="S"), sealed]
    extra = {"google": {"thought_signature": "G"}}
    call = {"id": "c", "type": "function", "function": {"name": "shell", "arguments": "{}"}}
    events = [delta(reasoning_details=[piece], reasoning_content="r") for piece in pieces]
    line = line(openai=[stream(*events, delta(tool_calls=[call | {"extra_content": extra}])), "A"])
    line.reply("go", *answered(line.reply("go")))
    assert line.model.requests[1]["messages"][2] == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "rrrr",
        "reasoning_details": [detail(text="Hm.", signature="S"), sealed],
        "tool_calls": [call | {"extra_content": extra}],
    }


@pytest.mark.parametrize("protocol", ["anthropic", "responses"])
def test_reasoning_keeps_its_order_until_the_server_rejects_it(line, protocol):
    complaint = (400, "Invalid `signature` in `thinking` block")
    line = line({"effort": "high"}, **{protocol: [shell("a") + shell("b"), "A", complaint, "B"]})
    history = ["go", *answered(line.reply("go"))]
    assert [line.reply(*history).text for _ in "12"] == ["A", "B"]
    kept, stripped = (line.model.requests[n] for n in (1, 3))
    if protocol == "anthropic":
        kinds = [[block["type"] for block in r["messages"][1]["content"]] for r in (kept, stripped)]
        assert kinds == [["thinking", "tool_use"] * 2, ["tool_use"] * 2]
        assert kept["output_config"] == {"effort": "high"}
    else:
        kinds = [[item["type"] for item in r["input"][1:-2]] for r in (kept, stripped)]
        assert kinds == [["reasoning", "function_call"] * 2, ["function_call"] * 2]
        assert (kept["reasoning"], kept["store"]) == ({"effort": "high"}, False)


@pytest.mark.parametrize("dialect", ["gemini", "deepseek"])
def test_a_server_under_another_name_is_learnt_from_one_complaint_of_each_kind(line, dialect):
    line = line(openai=["A", "B"])
    line.model.dialect = dialect
    tools = [Tool("t", "", {"properties": {"n": {"type": "integer", "exclusiveMinimum": 0}}})]
    history = ["go", *answered(Reply("", (ToolCall("c", "t", "{}"),), model="anthropic:x"))]
    assert [line.reply(*history, tools=tools).text for _ in "12"] == ["A", "B"]
    assert len(line.model.rejected) == {"gemini": 2, "deepseek": 1}[dialect]
    line.model.rejected.clear()


def test_alternatives_at_the_top_of_a_schema_become_one_object(line):
    def form(kind, name):
        properties = {"kind": {"const": kind}, name: {"type": "array"}}
        return {"type": "object", "properties": properties, "required": ["kind", name]}

    schema = {"$defs": {"b": form("b", "y")}, "oneOf": [form("a", "x"), {"$ref": "#/$defs/b"}]}
    line = line(openai=["A"])
    line.reply(tools=[Tool("t", "Do.", schema)])
    sent = line.model.requests[0]["tools"][0]["function"]
    assert sent["description"].endswith("one of these forms: kind, x; or kind, y.")
    assert sent["parameters"]["required"] == ["kind"]
    assert sent["parameters"]["properties"] == {
        "kind": {"anyOf": [{"const": "a"}, {"const": "b"}]},
        **{name: {"type": "array", "items": {}} for name in "xy"},
    }


def test_the_output_limit_is_the_profiles_or_the_servers(line):
    stated, told, given = line(anthropic=["A"]), line(anthropic=["A"]), {"max_output": 500}
    stated.model.pages["/v1/models/m"] = {"max_tokens": 100_000, "max_input_tokens": 50_000}
    told.model.output_limit = 8192
    limited = line(given, anthropic=["A"])
    limited.model.pages = stated.model.pages
    newer = (400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens'.")
    lines = [stated, told, limited, line(given, openai=[newer, "A"])]
    lines.append(line(given, responses=["A"]))
    assert {each.reply().text for each in lines} == {"A"}
    limits = [{k: v for k, v in each.model.requests[-1].items() if "max_" in k} for each in lines]
    assert limits == [
        *({"max_tokens": limit} for limit in (100_000, 8192, 500)),
        *({"max_completion_tokens": 500}, {"max_output_tokens": 500}),
    ]
    assert (stated.provider.window, len(told.model.rejected)) == (50_000, 1)
    assert limited.provider.window == 50_000
    told.model.rejected.clear()


def test_prices_load_while_the_server_is_at_work(line, monkeypatch):
    asked = threading.Event()
    monkeypatch.setattr(prices, "cost_of", lambda *_: asked.set())
    assert line(openai=[lambda: "Yes." if asked.wait(20) else "No."]).reply().text == "Yes."


def test_a_conversation_that_the_server_has_cut_is_noticed(line):
    usage = {"usage": {"prompt_tokens": 4000}}
    ollama = line(
        openai=[stream(delta("stop", content="A") | usage | {"system_fingerprint": "fp_ollama"})]
        * 2
    )
    ollama.model.pages["/api/ps"] = {"models": [{"name": "m:latest", "context_length": 4096}]}
    assert (ollama.reply().text, ollama.provider.window) == ("A", 4096)
    with pytest.raises(ContextFullError, match="raise OLLAMA_CONTEXT_LENGTH"):
        ollama.reply("word " * 10_000)
    other = line(openai=[stream(delta("stop", content="A") | usage)] * 2)
    other.reply("word " * 4000)
    assert other.notes == []
    other.reply("word " * 10_000)
    assert ("only 4,096" in ollama.notes[0], "seems to have cut" in other.notes[0]) == (True, True)


@every
def test_old_and_rejected_images_give_way(line, protocol):
    images = [image_of(png(n + 1)) for n in range(22)]
    history = [m for image in images for m in (UserMessage("see", (image,)), Reply("Seen."))]
    line = line(**{protocol: ["A", (500, "image input is not supported"), "B"]})
    assert [line.reply(*history, "and?").text for _ in "12"] == ["A", "B"]
    assert [json.dumps(r).count("iVBOR") for r in line.model.requests] == [11, 11, 0]
    assert "asked again without images" in line.notes[0]


def test_a_price_is_the_profiles_the_servers_or_the_list_price():
    def cost(endpoint, **report):
        return cost_of(address_of(endpoint, lambda *_: "key"), Usage(1000, 100, 600), report)

    local = Endpoint("openai:claude-haiku-4-5", "http://127.0.0.1:1/v1")
    priced = replace(local, price={"input": 10, "output": 50, "cached": 1})
    listed = cost(Endpoint("anthropic:claude-haiku-4-5"), cache_creation_input_tokens=200)
    found = [cost(local), cost(local, cost=0.5), cost(priced, cost=0.5), listed]
    assert found == pytest.approx([0, 0.5, 0.0096, (200 + 250 + 60 + 500) / 1e6])
    assert cost(Endpoint("openai:m", "https://models.example.com/v1")) == 0


def test_only_a_server_that_lacks_the_field_is_not_told_to_store_nothing(line):
    lost = "Item 'rs_1' not found. Items are not persisted when `store` is set to false."
    knows = line(responses=["A", (404, lost), "B"])
    knows.reply("hello", knows.reply(), "again")
    assert [request.get("store") for request in knows.model.requests] == [False] * 3
    lacks = line(responses=[(400, "Unknown parameter: 'store'."), "A"])
    assert (lacks.reply().text, "store" in lacks.model.requests[-1]) == ("A", False)
