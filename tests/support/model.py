"""A scripted model behind a real HTTP endpoint, which streams in both providers' protocols."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fumehood import Observer


class ScriptedModel(ThreadingHTTPServer):
    """Each step is text, a list of (tool, arguments), an HTTP status, or None to break off.

    A function is called when its turn comes, and gives one of those.
    """

    def __init__(self, steps):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.steps, self.requests, self.headers = list(steps), [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def system(self, number):
        request = self.requests[number]
        return request.get("system") or request["messages"][0]["content"]

    def tools(self, number):
        return [tool.get("function", tool)["name"] for tool in self.requests[number]["tools"]]

    def tool_results(self):
        """All that the model was told of its calls, in its last request."""
        results = []
        for message in self.requests[-1]["messages"]:
            if message["role"] == "tool":
                results.append(message["content"])
            elif message["role"] == "user" and isinstance(message["content"], list):
                results += [block["content"] for block in message["content"]]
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
        self.server.requests.append(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.server.headers.append(str(self.headers))
        step = self.server.steps.pop(0)
        step = step() if callable(step) else step
        if isinstance(step, int):
            self.send_response(step)
            self.send_header("Retry-After", "0.05")
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": f"no: {self.headers}"}}).encode())
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        encode = {"/v1/messages": _anthropic, "/v1/chat/completions": _openai}[self.path]
        text = step if isinstance(step, str) else "Working." * (step is None)
        calls = [
            (f"id{len(self.server.requests)}_{n}", name, a if isinstance(a, str) else json.dumps(a))
            for n, (name, a) in enumerate(step if isinstance(step, list) else ())
        ]
        events = list(encode(text, calls))
        for event in events[:3] if step is None else events:
            self.wfile.write(event.encode())


def _pieces(text):
    step = max(len(text) // 4, 3)
    return [text[start : start + step] for start in range(0, len(text), step)]


def _openai(text, calls):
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
    yield "data: [DONE]\n\n"


def _anthropic(text, calls):
    def event(kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    yield event("message_start", message={"id": "m", "role": "assistant", "content": []})
    blocks = [({"type": "text", "text": ""}, "text_delta", "text", text)] * bool(text)
    for key, name, arguments in calls:
        block = {"type": "tool_use", "id": key, "name": name, "input": {}}
        blocks.append((block, "input_json_delta", "partial_json", arguments))
    for index, (block, kind, field, content) in enumerate(blocks):
        yield event("content_block_start", index=index, content_block=block)
        for piece in _pieces(content):
            yield event("content_block_delta", index=index, delta={"type": kind, field: piece})
        yield event("content_block_stop", index=index)
    yield event("message_delta", delta={"stop_reason": "tool_use" if calls else "end_turn"})
    yield event("message_stop")
