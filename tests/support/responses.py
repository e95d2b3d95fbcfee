"""A scripted model that speaks the Responses API, and the real Codex against it."""

import json
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="


class ResponsesModel(ThreadingHTTPServer):
    """Each step is text, or a list of output items; or a function that gives one of those.

    `subagent` has the steps of every subagent. `told` has what each tool call gave, in order.
    """

    def __init__(self, steps, subagent=(), handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.steps, self.subagent = list(steps), list(subagent)
        self.requests, self.headers, self.results = [], [], {}
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def step_for(self, request, headers):
        self.requests.append(request)
        self.headers.append(headers)
        for item in request["input"]:
            if item.get("type", "").endswith("_call_output"):
                output = item["output"]
                text = output if isinstance(output, str) else json.dumps(output)
                self.results[item["call_id"]] = text
        steps = self.subagent if "x-codex-parent-thread-id" in headers else self.steps
        is_task = "json_schema" not in json.dumps(request.get("text"))
        step = steps.pop(0) if steps and is_task else "Done."
        return step() if callable(step) else step

    @property
    def told(self):
        return list(self.results.values())

    @property
    def sent(self):
        return json.dumps(self.requests)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body.encode())

    def do_GET(self):
        self.answer(404, "{}")

    def do_POST(self):
        self.server.path = self.path
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        step, number = self.server.step_for(request, self.headers), len(self.server.requests)
        content = [{"type": "output_text", "text": step}]
        message = {
            "type": "message",
            "role": "assistant",
            "id": f"m{uuid.uuid4().hex}",
            "content": content,
        }
        items = (
            [message]
            if isinstance(step, str)
            else [{"call_id": uuid.uuid4().hex, **item} for item in step]
        )
        events = (
            {"type": "response.created", "response": {"id": f"r{number}"}},
            *({"type": "response.output_item.done", "item": item} for item in items),
            {"type": "response.completed", "response": {"id": f"r{number}"}},
        )
        body = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
        self.answer(200, body, "text/event-stream")


def call(name, namespace=None, **arguments):
    item = {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}
    return [item | ({"namespace": namespace} if namespace else {})]


def shell(cmd, **more):
    return call("exec_command", cmd=cmd, **{"yield_time_ms": 30_000, **more})


def patch(*lines):
    text = "\n".join(("*** Begin Patch", *lines, "*** End Patch\n"))
    return [{"type": "custom_tool_call", "name": "apply_patch", "input": text}]


def code(source):
    return [{"type": "custom_tool_call", "name": "exec", "input": source}]


def run_codex(hood, *steps, subagent=(), options=(), arguments=("exec", "do it"), **more):
    """The model, with the finished command as `done`."""
    with ResponsesModel(steps, subagent) as model:
        model.done = hood.cli("codex", *options, "--base-url", model.url, "--", *arguments, **more)
    return model
