"""A scripted model behind a real HTTP endpoint, which streams in all three protocols.

It rejects what the real services do. If it has had to reject fumehood's own request, the test fails.
"""

import json
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import NamedTuple

from fumehood import Observer
from support import strict


class Ending(NamedTuple):
    """A step, with the reason for which its reply ends."""

    reason: str
    step: object = ""


class Raw(NamedTuple):
    """A response's body, as it is."""

    body: str
    status: int = 200


class ScriptedModel(ThreadingHTTPServer):
    """Each step is text, a list of (tool, arguments), an HTTP status, or None to break off.

    A pair is a status with the error's message; an iterator gives text piece by piece.
    A function is called when its turn comes, and gives one of those. See also `Ending` and `Raw`.
    """

    request_queue_size = 128
    id_prefix = "id"
    error_headers = (("Retry-After", "0.05"),)
    usage = None
    """Tokens to report, as (input, of those cached, output). With None it reports none."""
    thinks = True
    """Whether fumehood's own client gets signed reasoning, on Messages and Responses."""
    dialect = None
    """`gemini` or `deepseek`, for their reasoning and rules in Chat Completions."""
    output_limit = 128_000

    def __init__(self, steps):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.steps, self.requests, self.headers = list(steps), [], []
        self.rejected, self.pages = [], {}
        """Its complaints; and for a path, the JSON that a GET gives."""
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)
        assert self.rejected == []

    def step_for(self, request):
        step = self.steps.pop(0)
        return step() if callable(step) else step

    def system(self, number):
        request = self.requests[number]
        if "instructions" in request:
            return request["instructions"]
        if "system" in request:
            return request["system"][0]["text"]
        return request["messages"][0]["content"]

    def tools(self, number):
        return [
            tool.get("function", tool)["name"] for tool in self.requests[number].get("tools", ())
        ]

    def tool_results(self):
        """All that the model was told of its calls, in its last request."""
        if items := self.requests[-1].get("input"):
            return [item["output"] for item in items if item["type"] == "function_call_output"]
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

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for header in (*headers, ("Content-Length", str(len(body.encode())))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        page = self.server.pages.get(self.path)
        self.answer(200 if page else 404, json.dumps(page))

    def checked(self, request):
        """The protocol's encoder, with what it needs for reasoning."""
        server, path = self.server, self.path.partition("?")[0]
        thinks = server.thinks and self.headers["User-Agent"] == "fumehood"
        if self.headers.get("User-Agent", "").startswith("curl/"):  # A test's own probe of a proxy.
            return _anthropic if path.endswith("/messages") else _openai
        if path.endswith("/v1/messages"):
            prefix = strict.check_messages(request, server.output_limit)
            return partial(_anthropic, prefix=prefix if thinks else None)
        if path.endswith("/v1/responses"):
            strict.check_responses(request)
            return partial(_responses, request=request if thinks else None)
        strict.need(path.endswith("/v1/chat/completions"), "no such path")
        strict.check_chat(request, server.dialect)
        return partial(_openai, dialect=server.dialect, request=request)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            encode = self.checked(request)
        except (strict.RejectedError, KeyError, TypeError) as error:
            if self.headers["User-Agent"] == "fumehood":
                self.server.rejected.append(repr(error))
            complaint = {"type": "invalid_request_error", "message": str(error)}
            self.answer(400, json.dumps({"type": "error", "error": complaint}))
            return
        self.server.requests.append(request)
        self.server.headers.append(str(self.headers))
        step = self.server.step_for(request)
        reason, step = step if isinstance(step, Ending) else (None, step)
        if isinstance(step, Raw):
            self.answer(step.status, step.body, self.server.error_headers)
            return
        if isinstance(step, int | tuple):
            status, message = (step, f"no: {self.headers}") if isinstance(step, int) else step
            body = json.dumps({"error": {"message": message}})
            self.answer(status, body, self.server.error_headers)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        text = step if isinstance(step, str | Iterator) else "Working." * (step is None)
        prefix = f"{self.server.id_prefix}{len(self.server.requests)}"
        calls = [
            (f"{prefix}_{n}", name, a if isinstance(a, str) else json.dumps(a))
            for n, (name, a) in enumerate(step if isinstance(step, list) else ())
        ]
        events = encode(text, calls, self.server.usage, reason)
        with suppress(ConnectionError):  # The client may stop listening.
            for event in events:
                self.wfile.write(event.encode())
                if step is None and '"kin"' in event:
                    break


def _pieces(text):
    if isinstance(text, Iterator):
        return text
    step = max(len(text) // 4, 3)
    return [text[start : start + step] for start in range(0, len(text), step)]


def _openai(text, calls, usage=None, reason=None, dialect=None, request=None):
    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return f"data: {json.dumps({'id': 'c', 'object': 'chat.completion.chunk', 'choices': [choice]})}\n\n"

    yield chunk({"role": "assistant"})
    if dialect == "deepseek":
        yield from (chunk({"reasoning_content": piece, "content": None}) for piece in ("H", "m."))
    yield from (chunk({"content": piece}) for piece in _pieces(text))
    for index, (key, name, arguments) in enumerate(calls):
        start = {"index": index, "id": key, "type": "function", "function": {"name": name}}
        if dialect == "gemini" and index == 0:
            signature = strict.encrypted(request, "call")
            start["extra_content"] = {"google": {"thought_signature": signature}}
        yield chunk({"tool_calls": [start]})
        for piece in _pieces(arguments):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk({}, reason or ("tool_calls" if calls else "stop"))
    if usage:
        counts = {"prompt_tokens": usage[0], "completion_tokens": usage[2]}
        counts["prompt_tokens_details"] = {"cached_tokens": usage[1]}
        yield f"data: {json.dumps({'choices': [], 'usage': counts})}\n\n"
    yield "data: [DONE]\n\n"


def _event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def _anthropic(text, calls, usage=None, reason=None, prefix=None):
    sent, cached, written = usage or (0, 0, 0)
    stored = (sent - cached) // 2
    counts = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": stored}
    counts |= {"input_tokens": sent - cached - stored, "output_tokens": min(written, 1)}
    message = {"id": f"m{uuid.uuid4().hex}", "role": "assistant", "content": [], "usage": counts}
    yield _event("message_start", message=message)
    blocks = [({"type": "text", "text": ""}, "text_delta", "text", text)] * bool(text)
    for key, name, arguments in calls:
        block = {"type": "tool_use", "id": key, "name": name, "input": {}}
        blocks.append((block, "input_json_delta", "partial_json", arguments))
    indexes = count()
    for block, kind, field, content in blocks:
        if prefix:  # Before each block, so that the order matters.
            index, signature = next(indexes), prefix.signature("Hm.")
            start = {"type": "thinking", "thinking": "", "signature": ""}
            yield _event("content_block_start", index=index, content_block=start)
            for name, value in (("thinking", "Hm."), ("signature", signature)):
                delta = {"type": f"{name}_delta", name: value}
                yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
            prefix.add({"type": "thinking", "thinking": "Hm.", "signature": signature})
            with suppress(ValueError, TypeError, RecursionError):  # It may be anything.
                prefix.add(
                    block
                    | (
                        {"input": json.loads(content or "{}")}
                        if "id" in block
                        else {field: content}
                    )
                )
        index = next(indexes)
        yield _event("content_block_start", index=index, content_block=block)
        for piece in _pieces(content):
            yield _event("content_block_delta", index=index, delta={"type": kind, field: piece})
        yield _event("content_block_stop", index=index)
    stop = {"stop_reason": reason or ("tool_use" if calls else "end_turn")}
    counts = {"input_tokens": None, "output_tokens": written}
    yield _event("message_delta", delta=stop, usage=counts)
    yield _event("message_stop")


def _responses(text, calls, usage=None, reason=None, request=None):
    yield _event("response.created", response={"status": "in_progress", "error": None})
    for call in [None] * bool(text) + calls:
        key = uuid.uuid4().hex
        if request:
            item = {"type": "reasoning", "id": f"rs_{key}", "summary": []}
            yield _event("response.output_item.added", item=item | {"encrypted_content": "part"})
            item["encrypted_content"] = strict.encrypted(request, item["id"])
            yield _event("response.output_item.done", item=item)
        if call:
            item = {"type": "function_call", "id": f"fc_{key}", "status": "completed"}
            item |= dict(zip(("call_id", "name", "arguments"), call, strict=True))
        else:
            pieces = []
            for piece in _pieces(text):
                pieces.append(piece)
                yield _event("response.output_text.delta", delta=piece)
            item = {"type": "message", "id": f"msg_{key}", "role": "assistant"}
            item |= {"phase": "final_answer", "status": "completed"}
            item["content"] = [{"type": "output_text", "text": "".join(pieces), "annotations": []}]
        yield _event("response.output_item.done", item=item)
    response = {"incomplete_details": reason and {"reason": reason}, "output": []}
    if usage:
        response["usage"] = {"input_tokens": usage[0], "output_tokens": usage[2]}
        response["usage"]["input_tokens_details"] = {"cached_tokens": usage[1]}
    yield _event("response.incomplete" if reason else "response.completed", response=response)
