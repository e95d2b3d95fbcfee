"""MCP servers as they are: of every age, with every kind of content, and with faults."""

import json
import subprocess

import pytest
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import Response

from fumehood import Answer, McpClient, add_server
from fumehood.runtime.mcp_server.tools import ServedTools
from fumehood.runtime.tools.mcp.content import answer_of
from support import PROJECT, until, write
from support.mcp_remote import serving
from support.model import run_task
from support.skills import manifest

ALL_TOOLS = {"who": "*", "allow": {"tool": ["*"]}}
SCRIPTED = """
import json, sys
said = json.load(open("said.json"))
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        answer = {"error": {"code": -32601, "message": "No."}}
        if request["method"] in said:
            answer = {"result": said[request["method"]]}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


def yes(*_):
    return Answer(allow=True)


def client(hood, *rules):
    return McpClient(hood.conversation(policy=hood.policy(ALL_TOOLS, *rules), ask=yes))


def scripted(hood, name, said):
    write(folder := hood.base / name, {"s.py": SCRIPTED, "said.json": json.dumps(said)})
    add_server(name, ["python3", "s.py"], cwd=folder)


def hello(version="2025-06-18", **has):
    about = {"protocolVersion": version, "serverInfo": {"name": "s", "version": "1"}}
    return {"initialize": about | {"capabilities": {"tools": {}, **has}}}


@pytest.fixture(scope="module")
def made():
    return subprocess.check_output([PROJECT / "scripts/mcp-servers"], text=True).strip()


def test_servers_from_pypi_on_older_sdks_list_and_answer(hood, made):
    with client(hood) as c:
        for sdk in ("1.2.0", "1.9.0", "1.30.0"):
            add_server(sdk, [f"{made}/{sdk}/bin/mcp-server-time", "--local-timezone", "UTC"])
            assert [tool.name for tool in c.tools(sdk)] == ["get_current_time", "convert_time"]
            zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
            assert b"T21:00" in c.call(f"{sdk}/convert_time", zones | {"time": "12:00"}).stdout


def test_each_version_of_the_protocol_is_spoken(hood):
    tools = {"tools": [{"name": "t", "inputSchema": {"type": "object"}}]}
    answer = {"content": [{"type": "text", "text": "hi"}]}
    versions = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"]
    for version in versions:
        scripted(hood, version, hello(version) | {"tools/list": tools, "tools/call": answer})
    new = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    about = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {"listChanged": True}}}
    said = {"server/discover": about, "tools/list": tools, "tools/call": answer}
    scripted(hood, "new", {method: result | new for method, result in said.items()})
    with client(hood) as c:
        for name in (*versions, "new"):
            assert (result := c.call(f"{name}/t")).stdout == b"hi", result.summary()


def test_the_oldest_and_the_newest_http_servers_need_no_type(hood, net):
    server = MCPServer("r", log_level="CRITICAL")

    @server.tool()
    async def grow(context: Context) -> str:
        server.add_tool(lambda: "hi", name="later")
        await context.notify_tools_changed()
        return context.protocol_version

    old, new = server.sse_app(), server.streamable_http_app()

    async def app(scope, receive, send):
        if scope.get("path", "/mcp") != "/mcp":
            await old(scope, receive, send)
        elif "path" in scope and b"mcp-method" not in dict(scope["headers"]):
            await Response(status_code=400)(scope, receive, send)
        else:
            await new(scope, receive, send)

    with serving(net, lambda _: app) as url:
        add_server("new", url=f"{url}/mcp"), add_server("old", url=f"{url}/sse")
        with client(hood, {"who": "*", "allow": {"net": [url.removeprefix("https://")]}}) as c:
            assert c.call("new/grow").stdout == b"2026-07-28"
            until(lambda: "later" in [tool.name for tool in c.tools("new")])
            assert (result := c.call("old/later")).stdout == b"hi", result.summary()


def test_a_bad_tool_or_block_costs_no_other(hood):
    deep = {}
    for _ in range(300):
        deep = {"not": deep}
    good = [
        {"name": "plain", "inputSchema": {"type": "object"}},
        {"name": "bare", "description": None, "annotations": 5, "outputSchema": []},
        {"name": "cut", "description": "half \ud83d", "inputSchema": {"properties": {"a": True}}},
    ]
    bad = [
        7,
        {"name": "text", "inputSchema": "object"},
        {"name": "list", "inputSchema": {"type": "array"}},
        {"name": "deep", "inputSchema": deep},
        {"name": "nan", "inputSchema": {"minimum": float("nan")}},
        {"name": "long", "description": "x" * 40_000},
    ]
    blocks = [{"type": "film"}, {"type": "image", "data": "AAAA", "mimeType": "image/png"}]
    said = {
        "tools/list": {"tools": [*bad, *good]},
        "prompts/list": {"prompts": 5},
        "tools/call": {"content": [*blocks, {"type": "text", "text": "kept"}]},
    }
    scripted(hood, "s", hello(prompts={}, resources={}) | said)
    with client(hood) as c:
        tools = c.tools("s", all_kinds=True)
        assert [tool.name for tool in tools if not tool.problem] == ["plain", "bare", "cut"]
        assert len(c.warnings("s")) == len(bad)
        assert c.call("s/bare").stdout.decode().splitlines() == [
            "[content that is not in the protocol's form]",
            "[not passed on: the image is not a PNG, JPEG, GIF or WebP image]",
            "kept",
        ]


@pytest.mark.parametrize(
    ("texts", "data", "shown"),
    [
        (["Found 1."], {"n": 1}, 'Found 1.\n{"n": 1}'),
        (['{ "n":1 }'], {"n": 1}, '{ "n":1 }'),
        (["5"], {"result": "5"}, "5"),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
        ([], {"result": []}, '{"result": []}'),
    ],
)
def test_structured_content_is_shown_once(texts, data, shown):
    content = [{"type": "text", "text": text} for text in texts]
    assert answer_of({"content": content, "structuredContent": data}).text == shown


@pytest.fixture
def rich(hood):
    source = (PROJECT / "tests/support/mcp_server.py").read_text()
    write(folder := hood.base / "server", {"s.py": source, "tools.json": '{"sh": ""}'})
    add_server("s", ["python3", "s.py", "--rich"], cwd=folder)
    return folder


def test_a_model_gets_instructions_images_resources_and_changed_tools(hood, rich):
    def change():
        write(rich, {"tools.json": json.dumps({"later": "LATER-TEXT"})})
        return [("mcp__s__sh", {"do": "change"})]

    asked = []
    conversation = hood.conversation(
        policy=hood.policy(ALL_TOOLS), ask=lambda *q: yes(asked.append(q))
    )
    reads = [("mcp__s__resources_list", {}), ("mcp__s__resources_read", {"uri": "note://1"})]
    steps = [("mcp__s__sh", {"do": "draw"})], reads, change, [("mcp__s__later", {"line": "echo 3"})]
    model = run_task(conversation, *steps, "Done.")
    drawn, listed, read, _, later = model.tool_results()
    assert "SERVER-INSTRUCTIONS" in model.system(0)
    assert ('{"width": 1}' in drawn, "data:image/png" in json.dumps(model.requests[1])) == (1, 1)
    assert ("note://1" in listed, read, later, len(asked)) == (True, "RESOURCE-TEXT", "3\n", 2)
    assert set(model.tools(2)) ^ set(model.tools(3)) == {"mcp__s__sh", "mcp__s__later"}


def test_instructions_need_a_yes_and_a_prompt_is_the_persons_to_use(hood, rich):
    def task(text, *rules, **options):
        conversation = hood.conversation(policy=hood.policy(ALL_TOOLS, *rules), **options)
        return run_task(conversation, "Done.", task=text), conversation

    assert "SERVER-INSTRUCTIONS" not in json.dumps(task("go")[0].requests)
    model, conversation = task("/mcp__s__greet", ask=yes)
    assert "PROMPT-TEXT" in json.dumps(model.requests[0]["messages"][1:])
    assert (conversation.influences, "greet" in str(model.tools(0))) == (("mcp:s",), False)
    model, _ = task("/mcp__s__gret")
    assert (model.requests, "there is /mcp__s__greet" in model.done.ending.message) == ([], True)
    denied = task("go", {"who": "*", "deny": {"tool": ["s/server/*", "s/resources/*"]}})[0]
    assert "SERVER-INSTRUCTIONS" not in denied.system(0)
    assert [name for name in denied.tools(0) if "mcp" in name] == ["mcp__s__sh"]


def test_many_served_skills_fit_a_description_and_search_finds_the_rest(hood):
    names = [*(f"skill-{n}" for n in range(100)), "zebra"]
    write(hood.state / "skills", {f"{name}/SKILL.md": manifest(name, "Go.") for name in names})
    served = ServedTools(hood.conversation()._gate, None, print)
    [text] = [tool.description for tool in served.listed() if tool.name == "use_skill"]
    assert (len(text.encode()) <= 2048, "- skill-0:" in text, "zebra" in text) == (
        True,
        True,
        False,
    )
    assert text.endswith("Find them with `search_skills`.")
    assert b"- zebra" in served.call(served.offers(), "search_skills", {"query": "zebra"}).stdout


def test_a_prompt_is_bounded(hood, rich, monkeypatch):
    monkeypatch.setattr("fumehood.runtime.tools.mcp.provider.MAX_CHARACTERS", 10)
    conversation = hood.conversation(policy=hood.policy(ALL_TOOLS), ask=yes)
    model = run_task(conversation, task="/mcp__s__greet")
    assert (model.requests, "is longer than 10 bytes" in model.done.ending.message) == ([], True)
