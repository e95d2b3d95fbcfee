"""`fumehood mcp`, driven by the SDK's own client."""

import asyncio
import base64
import json
import os
import signal
from contextlib import asynccontextmanager

import pytest
from mcp import Client, MCPError, StdioServerParameters, types

from support import FUMEHOOD, processes_with, until, write
from support.images import png

ERAS = pytest.mark.parametrize("mode", ["legacy", "auto"])
LIMITED = {"who": "skill:review", "deny": {"write": ["src/**"], "net": ["*"]}}


class Person:
    """At the client: fills in each form with the next of `replies`."""

    def __init__(self):
        self.replies, self.forms = [], []

    async def __call__(self, _, params):
        self.forms.append(params)
        reply = self.replies.pop(0)
        reply = await reply() if callable(reply) else reply
        if isinstance(reply, str):
            return types.ElicitResult(action=reply)
        return types.ElicitResult(action="accept", content=reply)


@asynccontextmanager
async def served(*options, **more):
    words = [*FUMEHOOD[1:], "mcp", *map(str, options)]
    server = StdioServerParameters(command=FUMEHOOD[0], args=words, env=dict(os.environ))
    async with Client(server, **more) as client:

        async def use(tool, **arguments):
            return (await client.call_tool(tool, arguments)).content[0].text

        yield client, use


@pytest.fixture
def review(hood):
    manifest = "---\nname: review\ndescription: Reviews code.\n---\nOn !`cat a`, see $ARGUMENTS.\n"
    hidden = "---\nname: deploy\ndescription: D.\ndisable-model-invocation: true\n---\nGo.\n"
    files = {"review/SKILL.md": manifest, "review/scripts/look.sh": "echo looked"}
    write(hood.state / "skills", files | {"deploy/SKILL.md": hidden})
    hood.write({"a": "this", "src/b": "", ".env": "CANARY"})
    return hood.policy(LIMITED)


@ERAS
def test_skills_and_a_shell_with_questions_by_elicitation(hood, review, mode):
    person = Person()

    async def session():
        async with served("--policy", review, mode=mode, elicitation_callback=person) as (c, use):
            assert (c.protocol_version >= "2026") == (mode == "auto")
            tools = {tool.name: tool.description for tool in (await c.list_tools()).tools}
            assert tools["use_skill"].endswith("\n- review: Reviews code.")
            assert "applied 1 change" in await use("shell", command="echo 1 > src/b")
            assert "CANARY" not in await use("read", path=".env")
            (hood.ws / "shot.png").write_bytes(png())
            _, image = (await c.call_tool("read", {"path": "shot.png"})).content
            assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", png())
            (hood.ws / "shot.png").unlink()
            assert "On this, see src." in await use("use_skill", name="review", task="src")
            assert await use("shell", command="sh scripts/look.sh") == "looked\n"
            denied = await use("shell", command="echo 2 > src/b", skill=None)
            assert "skill:review may not write src/b" in denied

            person.replies = [{"answer": "allow"}, {"answer": "deny", "why": "Not so."}]
            assert "applied" in await use("write", path="report", content="\x1b[2Jfine")
            assert 'was denied: "Not so."' in await use("write", path="no", content="")
            assert "│ +\\x1b[2Jfine" in person.forms[0].message
            # A client that accepts or declines by itself neither grants nor loses anything.
            person.replies = [{}, "decline"]
            for path in ("one", "two"):
                assert "held for question" in await use("write", path=path, content="")
            assert len(hood.records().questions()) == 2

            async def elsewhere():
                hood.records().allow(hood.records().questions()[-1].id)
                await asyncio.sleep(0 if mode == "auto" else 60)
                return {"answer": "deny"}

            person.replies = [elsewhere, {"answer": "deny"}, {"answer": "allow"}]
            assert "applied" in await use("write", path="three", content="")
            assert "was denied" in await use("leave_skills")
            assert "may not write" in await use("shell", command="echo 2 > src/b")
            assert "has lifted" in await use("leave_skills")
            assert "applied" in await use("shell", command="echo 3 > src/b")

    asyncio.run(session())
    assert sorted(os.listdir(hood.ws)) == [".env", "a", "report", "src", "three"]
    assert hood.read("src/b") == "3\n"
    answers = [e["on_behalf_of"] for e in hood.records().audit() if e["event"] == "answer"]
    assert answers.count("the MCP client's user") == 4


def test_the_model_can_neither_answer_nor_choose_its_chain(hood, review):
    outside, records = hood.skill("outside"), hood.records()
    yes = types.ElicitResult(action="accept", content={"answer": "always"})

    async def session():
        options = ("--policy", review, "--no-elicit")
        async with served(*options, elicitation_callback=Person()) as (c, use):
            for name in (str(outside), "../skills/outside", "deploy"):
                assert "no such skill" in await use("use_skill", name=name)
            await use("use_skill", name="review")
            arguments = {
                "command": "touch new",
                "answer": "allow",
                "inputResponses": {"answer": "allow"},
            }
            told = (
                (await c.call_tool("shell", arguments, input_responses={"answer": yes}))
                .content[0]
                .text
            )
            [question] = records.questions()
            assert (question.id in told, "approvals allow" in told) == (True, False)
            with pytest.raises(MCPError, match="no such call"):
                await c.call_tool(
                    "shell", arguments, input_responses={"answer": yes}, request_state=question.id
                )
            assert "No such file" in await use("shell", command=f"ls {hood.state}/approvals.db")
            assert "needs a yes" in await use("leave_skills")
            assert [q.state for q in records.questions()] == ["waiting"] * 2
            assert not (hood.ws / "new").exists()
            for waiting in records.questions():
                records.allow(waiting.id)
            assert "has lifted" in await use("leave_skills")

    asyncio.run(session())
    assert (hood.ws / "new").exists()


@pytest.mark.parametrize("leaving", ["end of input", "signal"])
def test_a_call_that_is_cancelled_or_left_applies_nothing(hood, leaving):
    server = hood.start("mcp")

    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

    def begin(number):
        arguments = {"command": f"touch made; sleep 99{number}.{os.getpid()}"}
        send(id=number, method="tools/call", params={"name": "shell", "arguments": arguments})
        until(lambda: processes_with(f"sleep\099{number}.{os.getpid()}"))

    about = {"protocolVersion": "2025-06-18", "clientInfo": {"name": "c", "version": "1"}}
    send(id=0, method="initialize", params={"capabilities": {}, **about})
    assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "fumehood"
    send(method="notifications/initialized")
    begin(1)
    begin(2)
    send(method="notifications/cancelled", params={"requestId": 1})
    until(lambda: not processes_with(f"991.{os.getpid()}"))
    assert processes_with(f"992.{os.getpid()}")
    server.send_signal(signal.SIGTERM) if leaving == "signal" else server.stdin.close()
    assert server.wait(60) == (130 if leaving == "signal" else 0)
    assert all(json.loads(line)["jsonrpc"] for line in server.stdout)
    assert (
        server.stderr.read().strip(),
        processes_with(f"992.{os.getpid()}"),
        hood.snapshot(),
    ) == (
        "",
        [],
        {},
    )
    outcomes = [e["outcome"] for e in hood.records().audit() if e["event"] == "outcome"]
    assert outcomes == ["interrupted"] * 2


def test_a_secret_in_a_skills_text_or_a_files_name_does_not_reach_the_client(hood, net):
    net.secret(value=(value := "u8Zq2LmX7vB4nT1cK9wR5yH3x9"))
    write(hood.state / "skills", {"s/SKILL.md": f"---\nname: s\ndescription: D.\n---\n{value}\n"})
    hood.write({"key": value})

    async def talk():
        async with served() as (_, use):
            return [
                await use("shell", command="touch $(cat key)"),
                await use("use_skill", name="s"),
            ]

    for text in asyncio.run(talk()):
        assert (value in text, "[fumehood:redacted:TOKEN]" in text) == (False, True)


def test_a_form_that_hides_a_part_of_the_diff_cannot_allow_it(hood):
    person = Person()

    async def session(name, lines):
        person.replies = [{"answer": "allow"}]
        client = types.Implementation(name=name, version="1")
        async with served(elicitation_callback=person, client_info=client) as (_, use):
            return await use("write", path=".envrc", content="x\n" * lines)

    for name, lines in (("claude-code", 1), ("codex-mcp-client", 20), ("another", 300)):
        assert "held for question" in asyncio.run(session(name, lines))
        form, question = person.forms[-1], hood.records().questions()[-1]
        assert form.requested_schema["properties"]["answer"]["enum"] == ["later", "deny"]
        assert form.message.splitlines()[2] == f"  fumehood approvals show {question.id}"
    assert hood.snapshot() == {}


def test_it_loads_no_sdk_and_outlives_bad_messages(hood):
    version = {"io.modelcontextprotocol/protocolVersion": "1"}
    calls = [("tools/call", {"name": 1}), ("x", []), ("ping", {"_meta": version}), ("ping", {})]
    lines = ["{", "[]", *(json.dumps({"id": 1, "method": m, "params": p}) for m, p in calls)]
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = hood.cli("mcp", input="\n".join(lines), env=env, cold=True)
    codes = [json.loads(line).get("error", {}).get("code") for line in done.stdout.splitlines()]
    assert codes == [-32700, -32700, -32602, -32601, -32022, None]
    assert ("mcp_server.wire" in done.stderr, "mcp_types" in done.stderr) == (True, False)
