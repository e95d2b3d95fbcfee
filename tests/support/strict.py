"""What the model services' documents say that they reject. Each check raises `RejectedError`."""

import base64
import json
import re
from functools import lru_cache
from hashlib import sha256

MAGIC = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}
NAME = r"[a-zA-Z0-9_-]{1,64}"


class RejectedError(Exception):
    pass


def need(condition, complaint):
    if not condition:
        raise RejectedError(complaint)


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items() if key != "cache_control"}
    return [_plain(part) for part in value] if isinstance(value, list) else value


class Prefix:
    """All that comes before a thinking block, which its signature covers."""

    def __init__(self, request):
        self._hash = sha256()
        self.add([request.get("model"), request.get("system"), request.get("tools")])

    def add(self, value):
        self._hash.update(json.dumps(_plain(value), sort_keys=True).encode())

    def signature(self, thinking):
        return sha256(self._hash.digest() + thinking.encode()).hexdigest()


def blocks_of(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def encrypted(request, key):
    return sha256(f"{request['model']} {key}".encode()).hexdigest()


@lru_cache(maxsize=512)
def _check_schema(text):
    from jsonschema import Draft202012Validator

    schema = json.loads(text)
    need(isinstance(schema, dict) and schema.get("type") == "object", "schema must be an object")
    for keyword in ("oneOf", "anyOf", "allOf", "enum", "not"):
        need(keyword not in schema, f"schema does not support {keyword} at the top level")
    meta = Draft202012Validator(Draft202012Validator.META_SCHEMA)
    need(meta.is_valid(schema), "JSON schema is invalid. It must match draft 2020-12")


def _check_arrays(schema):
    if isinstance(schema, dict):
        need(schema.get("type") != "array" or "items" in schema, "array schema missing items")
        for part in (*schema.get("properties", {}).values(), *schema.get("anyOf", ())):
            _check_arrays(part)
        _check_arrays(schema.get("items"))


def _check_tools(tools, field, name_pattern=NAME):
    names = [tool["name"] for tool in tools]
    need(len(set(names)) == len(names), "tools: Tool names must be unique")
    for tool in tools:
        need(re.fullmatch(name_pattern, tool["name"]), f"tools: bad name {tool['name']}")
        _check_schema(json.dumps(tool[field]))
        if field == "parameters":
            _check_arrays(tool[field])
        else:
            for key in tool[field].get("properties", ()):
                need(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key), f"bad property key {key}")


def _check_image(media_type, data):
    need(len(data) <= 5 << 20, "image exceeds 5 MB maximum")
    is_right = base64.b64decode(data, validate=True).startswith(MAGIC.get(media_type, b"?"))
    need(is_right, "image does not match the provided media type")


def _check_url(url):
    _check_image(*url.removeprefix("data:").split(";base64,"))


def _is_object(arguments):
    try:
        return isinstance(json.loads(arguments), dict)
    except ValueError:
        return False


def check_messages(request, output_limit):
    """Returns the prefix of the reply."""
    limit = request["max_tokens"]
    need(limit <= output_limit, f"max_tokens: {limit} > {output_limit}, which is the maximum")
    custom = [tool for tool in request.get("tools", ()) if tool.get("type", "custom") == "custom"]
    _check_tools(custom, "input_schema", r"[a-zA-Z0-9_-]{1,128}")
    messages = [message for message in request["messages"] if message["role"] != "system"]
    need(messages and messages[0]["role"] == "user", "the first message must be the user's")
    need(messages[-1]["role"] == "user", "This model does not support assistant message prefill")
    prefix, waiting, used, images = Prefix(request), [], set(), 0
    for message in messages:
        blocks, is_reply = blocks_of(message), message["role"] == "assistant"
        need(blocks, "all messages must have non-empty content")
        need(blocks[-1]["type"] != "thinking", "The final block cannot be `thinking`")
        answered = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
        need(set(answered) == set(waiting), "`tool_use` ids without `tool_result` blocks after")
        need(sum(b["type"] == "tool_result" for b in blocks) == len(waiting), "stray `tool_result`")
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for block in blocks:
            if block["type"] == "tool_use":
                need(is_reply and re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), "bad tool_use.id")
                need(block["id"] not in used, "`tool_use` ids must be unique")
                need(isinstance(block["input"], dict), "tool_use.input: not a dictionary")
                used.add(block["id"])
            elif block["type"] == "thinking":
                is_signed = block.get("signature") == prefix.signature(block["thinking"])
                need(is_signed, "Invalid `signature` in `thinking` block")
            inner = block.get("content")
            need(inner or not block.get("is_error"), "content cannot be empty if is_error is true")
            for part in inner if isinstance(inner, list) else [block]:
                if part["type"] == "text":
                    need(part["text"].strip(), "text content blocks must contain non-whitespace")
                elif part["type"] == "image":
                    _check_image(part["source"]["media_type"], part["source"]["data"])
                    need((images := images + 1) <= 100, "too many images")
            prefix.add(block)
    return prefix


def check_chat(request, dialect=None):
    need(request.get("tools") != [], "[] is too short - 'tools'")
    need(len(request.get("tools", ())) <= 128, "Invalid 'tools': array too long")
    _check_tools([tool["function"] for tool in request.get("tools", ())], "parameters")
    if dialect == "gemini":
        odd = re.search(r'"(\$ref|exclusiveM\w+|const|oneOf)":', json.dumps(request.get("tools")))
        need(not odd, "Unknown name at 'tools[0].function_declarations[0].parameters'")
    waiting = []
    for message in request["messages"]:
        role, content, calls = message["role"], message.get("content"), message.get("tool_calls")
        if role == "tool":
            need(message["tool_call_id"] in waiting, "a 'tool' message must answer 'tool_calls'")
            waiting.remove(message["tool_call_id"])
        else:
            need(not waiting, "'tool_calls' must be followed by a tool message for each")
            waiting = [call["id"] for call in calls or ()]
        need(calls != [] and (content or calls), "a message needs content or tool_calls")
        for part in content if isinstance(content, list) else ():
            if part["type"] == "image_url":
                need(role == "user", "Image URLs are only allowed for messages with role 'user'")
                _check_url(part["image_url"]["url"])
        for call in calls or ():
            need(0 < len(call["id"]) <= 40, "tool_calls.id: string too long")
            need(re.fullmatch(NAME, call["function"]["name"]), "bad function.name")
            need(_is_object(call["function"]["arguments"]), "arguments are not a JSON object")
        if dialect == "deepseek" and role == "assistant":
            complaint = (
                "The `reasoning_content` in the thinking mode must be passed back to the API."
            )
            need("reasoning_content" in message, complaint)
        elif dialect == "gemini" and calls:
            signature = calls[0].get("extra_content", {}).get("google", {}).get("thought_signature")
            need(signature, "Function call is missing a thought_signature in functionCall parts.")
            valid = (encrypted(request, "call"), "skip_thought_signature_validator")
            need(signature in valid, "Corrupted thought signature.")
    need(not waiting, "'tool_calls' must be followed by a tool message for each")


def check_responses(request):
    functions = [tool for tool in request.get("tools", ()) if tool["type"] == "function"]
    _check_tools(functions, "parameters")
    for tool in functions:
        schema = tool["parameters"]
        is_closed = set(schema.get("required", ())) == set(schema.get("properties", ()))
        need(tool.get("strict") is False or is_closed, "strict: every property must be required")
    items, waiting, ids = request["input"], set(), set()
    for item, following in zip(items, [*items[1:], {}], strict=True):
        kind = item.get("type", "message")
        need(item.get("id", object()) not in ids, "Duplicate item found")
        ids.add(item.get("id"))
        if kind == "reasoning":
            need("summary" in item, "Missing required parameter: 'summary'")
            is_intact = item.get("encrypted_content") == encrypted(request, item["id"])
            need(is_intact, "The encrypted content could not be verified.")
            is_followed = following.get("id", "").partition("_")[2] == item["id"].partition("_")[2]
            need(is_followed, "Item of type 'reasoning' was provided without its following item.")
        elif kind == "function_call":
            need(0 < len(item["call_id"]) <= 64, "call_id: string too long")
            need(re.fullmatch(NAME, item["name"]) and _is_object(item["arguments"]), "bad call")
            waiting.add(item["call_id"])
        elif kind == "function_call_output":
            need(item["call_id"] in waiting, "No tool call found for function call output")
            waiting.remove(item["call_id"])
        content = item.get("output") or item.get("content")
        for part in content if kind != "reasoning" and isinstance(content, list) else ():
            side = "output_" if item.get("role") == "assistant" else "input_"
            need(part["type"].startswith(side), f"Invalid value: '{part['type']}'")
            if part["type"] == "input_image":
                _check_url(part["image_url"])
    need(not waiting, "No tool output found for function call")
