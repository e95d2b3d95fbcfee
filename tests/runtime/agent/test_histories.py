"""Any history and any tool make a request that a strict server accepts."""

import json
from contextlib import ExitStack, closing
from itertools import count

import pytest
from hypothesis import Phase, example, given, settings, strategies as st

from fumehood.runtime.agent.messages import Reply, Tool, user_message
from fumehood.runtime.agent.providers.fallback import connect_all
from fumehood.runtime.agent.providers.profile import Endpoint
from fumehood.runtime.conversations.session import close_calls
from fumehood.runtime.conversations.storage.compaction import compact
from fumehood.runtime.host.images import image_of
from support.images import png
from support.model import ScriptedModel
from support.transcripts import new_transcript

MODELS = (
    "anthropic:a",
    "anthropic:b",
    "responses:a",
    "responses:b",
    "openai:gemini",
    "openai:deepseek",
)
SECRET = "CANARY-0123456789"
NAMES = count()
QUICK = settings(derandomize=True, deadline=None, phases=[Phase.explicit, Phase.generate])

texts = st.sampled_from(["", " \n", "word", "\udc80\0\u2028", SECRET, "long " * 600])
images = st.sampled_from([(), (), (image_of(png()),), (image_of(png(2)),) * 15])
arguments = st.sampled_from(["", "{}", '{"cut', "[1]", '{"a": NaN}', json.dumps({"a": SECRET})])
calls = st.lists(
    st.tuples(st.sampled_from(["shell", "no such"]), arguments), min_size=1, max_size=3
)
asking = st.tuples(st.just("ask"), calls | st.sampled_from(["", " ", "Done.", SECRET]))
actions = st.one_of(
    asking,
    asking,
    st.tuples(st.just("say"), texts, images),
    st.tuples(st.just("answer"), texts, images),
    st.tuples(st.just("switch"), st.sampled_from(MODELS)),
    st.tuples(st.sampled_from(["interrupt", "compact", "resume", "retool", "secret"])),
)


@pytest.fixture(scope="module")
def servers():
    """For each model, its server and a client. All of them reuse their calls' ids."""
    with ExitStack() as stack:
        found = {}
        for name in MODELS:
            model = stack.enter_context(ScriptedModel(()))
            model.dialect = name.partition(":")[2]
            model.id_prefix = "functions.shell:" + "x" * 60 if "openai" in name else "id"
            provider = connect_all([Endpoint(name, model.url)], lambda *_: "", len)
            found[name] = model, stack.enter_context(closing(provider))
        yield found


def ask(servers, name, history, tools, step):
    model, provider = servers[name]
    model.steps, model.requests, model.rejected = [step], [], []
    try:
        return provider.reply("Be brief.", history, tools, len)
    finally:
        rejected, model.rejected = model.rejected, []
        assert rejected == []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("histories")


@settings(QUICK, max_examples=60)
@given(first=st.sampled_from(MODELS), script=st.lists(actions, min_size=6, max_size=20))
def test_any_history_makes_a_valid_request(servers, folder, first, script):
    name, tools = first, [Tool("shell", "Run it.", {"type": "object"})]
    with new_transcript(folder, f"c{next(NAMES)}") as transcript:
        transcript.add("go")
        for action, *values in [*script, ("ask", "Done.")]:
            if action in ("ask", "say", "interrupt"):
                close_calls(transcript)
            if action == "ask":
                if isinstance(transcript.messages[-1], Reply):
                    transcript.add("go on")
                transcript.add(ask(servers, name, transcript.messages, tools, *values))
            elif action == "say":
                transcript.add(user_message(*values))
            elif action == "answer" and transcript.next_call():
                transcript.answer(values[0], is_error=True, images=values[1])
            elif action == "switch":
                (name,) = values
            elif action == "compact":
                compact(transcript, 500, lambda: "notes")
            elif action == "retool":
                tools = tools[:1] if tools[1:] else [*tools, Tool("more", "", {})]
            elif action in ("resume", "secret"):
                if action == "secret":
                    transcript.store.redactor.learn("KEY", SECRET)
                transcript.reload()


def test_thinking_outlasts_a_resume_and_goes_when_what_came_before_it_changes(servers, folder):
    def sent(tools=()):
        close_calls(transcript)
        transcript.reload()
        transcript.add(ask(servers, "anthropic:a", transcript.messages, tools, [("shell", {})]))
        return json.dumps(servers["anthropic:a"][0].requests).count('"signature"')

    with new_transcript(folder, "thinking") as transcript:
        transcript.add("long " * 2000)
        counts = [sent(), sent(), sent()]
        assert compact(transcript, 500, str)
        counts += [sent(), sent(), sent([Tool("more", "", {})])]
    assert counts == [0, 1, 2, 0, 1, 0]


leaves = st.sampled_from(
    [
        *({}, True, {"type": "array"}, {"type": "any"}, {"const": 1}, {"enum": [1, "a"]}),
        *({"$ref": to} for to in ("#", "#/$defs/d", "#/oneOf/0", "https://example.com/s")),
        {"type": ["string", "null"], "required": True},
        {"type": "number", "minimum": 0, "exclusiveMinimum": True},
    ]
)


def nested(parts):
    several = st.lists(parts, max_size=2)
    named = st.dictionaries(st.sampled_from(["d", "$filter", "type", "items"]), parts, max_size=2)
    optional = dict.fromkeys(("oneOf", "anyOf", "allOf"), several) | {"items": parts | several}
    optional |= {"properties": named, "$defs": named, "required": st.just(["d", "d"])}
    return st.fixed_dictionaries({}, optional=optional)


@settings(QUICK, max_examples=25)
@given(schema=nested(st.recursive(leaves, nested, max_leaves=5)))
@example(schema={"oneOf": [{"$ref": "#"}] * 2, "properties": {"d": {"$ref": "#"}}})
def test_any_schema_makes_a_valid_request(servers, schema):
    for name in ("anthropic:a", "responses:a", "openai:gemini"):
        assert ask(servers, name, ["go"], [Tool("t", "", schema)], "A").text == "A"
