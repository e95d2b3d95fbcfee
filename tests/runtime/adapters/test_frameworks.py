"""Each framework's own suite, our tests of its adapter, and its example in the docs."""

import json
import os
import re
import subprocess
from collections import Counter
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from support import PROJECT
from support.model import ScriptedModel, _anthropic

SUITES = Path(__file__).with_name("suites")
ENVIRONMENT = dict(os.environ)  # With the machine's package settings, which `hood` removes.
ASYNCIO = ("-p", "pytest_asyncio.plugin", "--asyncio-mode=auto")


@pytest.fixture(scope="module")
def python():
    made = subprocess.run(
        [PROJECT / "scripts/frameworks"], capture_output=True, text=True, env=ENVIRONMENT
    )
    assert made.returncode == 0, made.stderr
    return made.stdout.strip()


@pytest.fixture(scope="module")
def page():
    return (PROJECT / "docs/frameworks.md").read_text()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("name", "title", "plugin"),
    [
        ("deepagents", "SandboxIntegrationTests", ASYNCIO),
        ("inspect", "self_check", ASYNCIO),
        ("pydantic", "WorkspaceBackendSuite", ("-p", "anyio.pytest_plugin")),
    ],
    ids=["deepagents", "inspect", "pydantic"],
)
def test_a_suite_passes_as_the_docs_say(python, hood, page, name, title, plugin):
    files = (f"{name}_suite.py", f"{name}_use.py")
    command = [
        python,
        "-m",
        "pytest",
        "-v",
        "--tb=short",
        f"--basetemp={hood.base}/suite",
        *plugin,
        *files,
    ]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    done = subprocess.run(command, cwd=SUITES, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr

    ends = re.findall(r"(?m)^\w+_suite\.py::(?:\w+::)?(\w+).*? (PASSED|XFAIL|SKIPPED)", done.stdout)
    counts = Counter(end for _, end in ends)
    if ("test_permission_denied_uses_builtin_error", "PASSED") in ends:  # Root skips it.
        counts.update(PASSED=-1, SKIPPED=1)
    row = f"| {len(ends)} | {counts['PASSED']} | {counts['XFAIL']} | {counts['SKIPPED']} |"
    assert re.search(rf"`{title}` \|[^|]+{re.escape(row)}", page), row
    assert [test for test, end in ends if end != "PASSED" and f"`{test}`" not in page] == []


class Anthropic(BaseHTTPRequestHandler):
    """The frameworks do not all stream."""

    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        step = self.server.step_for(request)
        text, calls = (step, []) if isinstance(step, str) else ("", step)
        if request.get("stream"):
            calls = [("id", name, json.dumps(arguments)) for name, arguments in calls]
            kind, body = "text/event-stream", "".join(_anthropic(text, calls, (1, 0, 1)))
            body = body.replace('"role": "assistant"', '"role": "assistant", "model": "m"')
        else:
            uses = [{"type": "tool_use", "id": "id", "name": n, "input": a} for n, a in calls]
            message = {"id": "m", "type": "message", "role": "assistant", "model": "m"}
            message |= {"content": uses or [{"type": "text", "text": text}]}
            message |= {"stop_reason": "tool_use" if uses else "end_turn"}
            message |= {"usage": {"input_tokens": 1, "output_tokens": 1}}
            kind, body = "application/json", json.dumps(message)
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.mark.parametrize(
    ("heading", "tool"), [("deepagents", "execute"), ("Inspect", "bash"), ("Pydantic AI", "shell")]
)
def test_an_example_runs(python, hood, page, heading, tool):
    example = re.search(rf"(?s)## {heading}\n\n```python\n(.*?)```", page)[1]
    hood.write({"note.txt": "hello"})
    line = 'echo "$(cat note.txt) from $HOME, key ${ANTHROPIC_API_KEY:-unset}"; date > date.txt'
    with ScriptedModel([[(tool, {"command": line})], "All done."]) as model:
        model.RequestHandlerClass = Anthropic
        settings = {
            "ANTHROPIC_BASE_URL": model.url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": "made-up",
        }
        done = subprocess.run(
            [python, "-c", example], env=os.environ | settings, capture_output=True, text=True
        )
    assert done.stdout.endswith("All done.\n"), done.stdout + done.stderr
    assert "hello from /run/fumehood/home, key unset" in str(model.tool_results())
    if heading != "Inspect":
        assert (hood.ws / "date.txt").exists()
        hood.records().undo()
    assert not (hood.ws / "date.txt").exists()
