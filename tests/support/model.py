"""A scripted model behind a real HTTP endpoint, which streams in both providers' protocols."""

import json
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

from fumehood import Observer


class ScriptedModel(ThreadingHTTPServer):
    """Each step is text, a list of (tool, arguments), an HTTP status, or None to break off.

    A pair is a status with the error's message; an iterator gives text piece by piece.
    A function is called when its turn comes, and gives one of those.
    """

    request_queue_size = 128
    id_prefix = "id"
    error_headers = (("Retry-After", "0.05"),)
    usage = None
    """Tokens to report, as (input, of those cached, output). With None it reports none."""

    def __init__(self, steps):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.steps, self.requests, self.headers = list(steps), [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def step_for(self, request):
        step = self.steps.pop(0)
        return step() if callable(step) else step

    def system(self, number):
        request = self.requests[number]
        if "system" in request:
            return request["system"][0]["text"]
        return request["messages"][0]["content"]

    def tools(self, number):
        return [
            tool.get("function", tool)["name"] for tool in self.requests[number].get("tools", ())
        ]

    def tool_results(self):
        """All that the model was told of its calls, in its last request."""
        results = []
        for message in self.requests[-1]["messages"]:
            if message["role"] == "tool":
                results.append(message["content"])
            elif message["role"] == "user" and isinstance(message["content"], list):
                results += [b["content"] for b in message["content"] if b["type"] == "tool_result"]
        return results


class Heard(Observer):
    def __init__(self):
        self.said, self.notes = "", []

    def text(self, piece):
        self.said += piece

    def note(self, sentence):
        self.notes.append(sentence)


def run_task(conversation, *steps, task="do it", provider="openai", **options):
    """The model, with the task's result as `done`, and what its observer got as `heard`."""
    with ScriptedModel(steps) as model:
        model.heard = Heard()
        model.done = conversation.run(
            task, model=f"{provider}:m", base_url=model.url, observer=model.heard, **options
        )
    return model


def shell(command, **more):
    return [("shell", {"command": command, **more})]


def use(name, task="do your part"):
    return [("use_skill", {"name": name, "task": task})]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.headers.append(str(self.headers))
        step = self.server.step_for(request)
        if isinstance(step, int | tuple):
            status, message = (step, f"no: {self.headers}") if isinstance(step, int) else step
            self.send_response(status)
            for header in self.server.error_headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": message}}).encode())
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        path = self.path.partition("?")[0]
        encode = {"/v1/messages": _anthropic, "/v1/chat/completions": _openai}[path]
        text = step if isinstance(step, str | Iterator) else "Working." * (step is None)
        prefix = f"{self.server.id_prefix}{len(self.server.requests)}"
        calls = [
            (f"{prefix}_{n}", name, a if isinstance(a, str) else json.dumps(a))
            for n, (name, a) in enumerate(step if isinstance(step, list) else ())
        ]
        with suppress(ConnectionError):  # The client may stop listening.
            for event in islice(
                encode(text, calls, self.server.usage), 3 if step is None else None
            ):
                self.wfile.write(event.encode())


def _pieces(text):
    if isinstance(text, Iterator):
        return text
    step = max(len(text) // 4, 3)
    return [text[start : start + step] for start in range(0, len(text), step)]


def _openai(text, calls, usage=None):
    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return f"data: {json.dumps({'id': 'c', 'object': 'chat.completion.chunk', 'choices': [choice]})}\n\n"

    yield chunk({"role": "assistant"})
    yield from (chunk({"content": piece}) for piece in _pieces(text))
    for index, (key, name, arguments) in enumerate(calls):
        start = {"index": index, "id": key, "type": "function", "function": {"name": name}}
        yield chunk({"tool_calls": [start]})
        for piece in _pieces(arguments):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk({}, "tool_calls" if calls else "stop")
    if usage:
        counts = {"prompt_tokens": usage[0], "completion_tokens": usage[2]}
        counts["prompt_tokens_details"] = {"cached_tokens": usage[1]}
        yield f"data: {json.dumps({'choices': [], 'usage': counts})}\n\n"
    yield "data: [DONE]\n\n"


def _anthropic(text, calls, usage=None):
    def event(kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    sent, cached, written = usage or (0, 0, 0)
    stored = (sent - cached) // 2
    counts = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": stored}
    counts |= {"input_tokens": sent - cached - stored, "output_tokens": min(written, 1)}
    message = {"id": f"m{uuid.uuid4().hex}", "role": "assistant", "content": [], "usage": counts}
    yield event("message_start", message=message)
    blocks = [({"type": "text", "text": ""}, "text_delta", "text", text)] * bool(text)
    for key, name, arguments in calls:
        block = {"type": "tool_use", "id": key, "name": name, "input": {}}
        blocks.append((block, "input_json_delta", "partial_json", arguments))
    for index, (block, kind, field, content) in enumerate(blocks):
        yield event("content_block_start", index=index, content_block=block)
        for piece in _pieces(content):
            yield event("content_block_delta", index=index, delta={"type": kind, field: piece})
        yield event("content_block_stop", index=index)
    stop = {"stop_reason": "tool_use" if calls else "end_turn"}
    yield event("message_delta", delta=stop, usage={"input_tokens": None, "output_tokens": written})
    yield event("message_stop")
