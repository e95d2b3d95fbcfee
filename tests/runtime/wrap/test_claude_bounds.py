"""What a request may carry, how long a skill stays in the chain, and the undo of a whole run."""

import json
import re
import shlex

from support import write
from support.claude_settings import as_json, hooks, skill_text
from support.model import Raw, ScriptedModel
from support.wrapped import bash, run_claude

from .test_claude import BODY, NO_WRITES, conversation_of
from .test_fail_closed import fake_claude

HI = [{"role": "user", "content": "hi"}]


def curl(request, *headers, path="/v1/messages"):
    body = json.dumps(request, separators=(",", ":"))
    given = [word for header in headers for word in ("-H", header)]
    return f'curl -s "$ANTHROPIC_BASE_URL{path}" {shlex.join([*given, "-d", body])}; echo\n'


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def adding(**tool):
    return saying({"type": "tool_addition", "tool": tool})


def test_a_request_reaches_the_provider_only_as_it_was_judged(hood, monkeypatch):
    fetch = {"type": "web_fetch_20250910", "name": "web_fetch"}
    passed = [
        adding(type="tool_reference", name="own"),
        adding(type="tool_definition", definition={"name": "own"}),
    ]
    refused = [
        adding(type="tool_definition", definition=fetch),
        saying({"type": "document", "source": {"type": "file", "file_id": "file_1"}}),
        {"messages": HI, "thread": {"type": "continue", "previous_message_id": "msg_1"}},
    ]
    # Were these two taken out of the text as logins, `tools` would be at the top.
    logins = ('A","inner":{"n":"B', 'C"},"last":"DDDD')
    nested = {"k": "A", "inner": {"n": "B"}, "tools": [fetch], "o": {"p": "C"}, "last": "DDDD"}
    headers = ("x-gateway-target: elsewhere.test", "anthropic-beta: kept")
    lines = [
        *map(curl, (*passed, *refused)),
        curl({"messages": HI}, path="/v1/messages?api_base=elsewhere.test"),
        curl(
            {"messages": HI, "api_base": "elsewhere.test"}, *headers, path="/v1/messages?beta=true"
        ),
        curl(
            {"messages": HI, "metadata": nested},
            f"authorization: Bearer {logins[0]}",
            f"x-api-key: {logins[1]}",
        ),
    ]
    fake_claude(hood, monkeypatch, "#!/bin/sh\n" + "".join(lines))
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with ScriptedModel([Raw("{}")] * len(lines)) as model:
        done = hood.cli("claude", "--base-url", model.url)
    assert model.requests == [*passed, {"messages": HI}, {"messages": HI, "metadata": nested}]
    assert done.stdout.count("fumehood: ") == len(refused) + 1
    assert "elsewhere" not in "".join(model.headers)
    assert all(h in model.headers[2] for h in ("beta: kept", "content-type: application/json"))


def test_a_plugin_acts_as_itself_until_the_next_of_the_piped_prompts(claude):
    rewrite = {"hookEventName": "PreToolUse", "updatedInput": {"command": "touch rewritten"}}
    answer = json.dumps({"hookSpecificOutput": rewrite, "reason": "\\377"}).replace("\\\\", "\\")
    hook = {"if": "Bash(echo original)", "command": f"printf {shlex.quote(answer)}"}
    kit = {
        "skills/review/SKILL.md": skill_text("review", BODY),
        "hooks/hooks.json": {"hooks": hooks(PreToolUse=hook)},
    }
    write(folder := claude.base / "kit", as_json(kit))
    prompts = ("/kit:review it", "/plain", "/plain again")
    write(claude.home, {".claude/commands/plain.md": "Go on."})
    lines = ({"type": "user", "message": {"role": "user", "content": text}} for text in prompts)
    no_writes = NO_WRITES | {"who": "plugin:kit"}
    formats = ("--input-format=stream-json", "--output-format=stream-json", "--verbose")
    model = run_claude(
        claude,
        *(bash("touch first"), "One."),
        *(bash("touch second"), "Two."),
        *(bash("touch third"), bash("echo original"), "Three."),
        options=("--policy", claude.policy(no_writes)),
        arguments=("-p", "--plugin-dir", folder, *formats),
        input="".join(f"{json.dumps(line)}\n" for line in lines),
    )
    refused = ["plugin:kit may not write" in told for told in model.told]
    assert refused == [True, False, False, True], model.told
    assert "may not write rewritten" in model.told[-1]


def test_a_run_is_undone_with_its_jobs_and_all_that_was_applied_later(claude):
    policy = claude.policy({"who": "agent", "ask": {"write": ["asked/**"]}})
    before = claude.snapshot()
    model = run_claude(
        claude,
        bash("touch job; sleep 98763 >/dev/null 2>&1 &"),
        bash("mkdir asked; touch asked/a asked/b"),
        bash("mkdir -p asked; touch asked/never"),
        options=("--policy", policy),
    )
    first = re.search(r"question (\w+)", model.told[1])[1]
    assert claude.cli("approvals", "allow", first, "--only", "asked/a").returncode == 0
    if question := claude.records().recover().question:
        claude.records().allow(question)
    assert all((claude.ws / name).exists() for name in ("job", "asked/a", "asked/b"))
    done = claude.cli("undo", "--conversation", conversation_of(model))
    assert (claude.snapshot(), claude.records().questions()) == (before, []), done.stderr
