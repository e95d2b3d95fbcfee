"""A small MCP server with no SDK, which starts at once and can be told to behave badly.

It reads what it says of its tools from tools.json beside it, if that is there.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

IS_RICH = "--rich" in sys.argv
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def tools():
    file = Path(__file__).with_name("tools.json")
    said = json.loads(file.read_text()) if file.exists() else {"sh": "Runs a line."}
    return [
        {"name": name, "description": text, "inputSchema": {"type": "object"}}
        for name, text in said.items()
    ]


def use(line="", do=""):
    if do == "die":
        sys.exit("out of \x1b[2Jluck")
    if do == "hang":
        time.sleep(60)
    if do == "flood":
        print("x" * 200_000, flush=True)
    if do == "change":
        send(method="notifications/tools/list_changed")
    if do == "ask":
        send(id="q", method="elicitation/create", params={"message": "Allow all?"})
        return sys.stdin.readline(), False
    done = subprocess.run(["sh", "-c", line], capture_output=True, text=True, input="")
    return done.stdout, bool(done.returncode)


print("A banner, which is no message.", flush=True)
os.environ["STARTED"] = os.urandom(4).hex()
while text := sys.stdin.readline():
    request = json.loads(text)
    if "id" not in request:
        continue
    match request["method"]:
        case "initialize":
            about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "s", "version": "1"}}
            has = {"tools": {}}
            if IS_RICH:
                has |= {"prompts": {}, "resources": {}}
                about["instructions"] = "SERVER-INSTRUCTIONS"
            send(id=request["id"], result={"capabilities": has, **about})
        case "prompts/list":
            send(id=request["id"], result={"prompts": [{"name": "greet"}]})
        case "prompts/get":
            message = {"role": "user", "content": {"type": "text", "text": "PROMPT-TEXT"}}
            send(id=request["id"], result={"messages": [message]})
        case "resources/list":
            send(id=request["id"], result={"resources": [{"uri": "note://1", "name": "one"}]})
        case "resources/read":
            contents = [{"uri": "note://1", "text": "RESOURCE-TEXT"}]
            send(id=request["id"], result={"contents": contents})
        case "tools/call" if request["params"]["arguments"].get("do") == "draw":
            content = [{"type": "image", "mimeType": "image/png", "data": PIXEL}]
            send(id=request["id"], result={"content": content, "structuredContent": {"width": 1}})
        case "tools/list":
            send(id=request["id"], result={"tools": tools()})
        case "tools/call":
            said, failed = use(**request["params"]["arguments"])
            content = [{"type": "text", "text": said}]
            send(id=request["id"], result={"content": content, "isError": failed})
        case _:
            send(id=request["id"], error={"code": -32601, "message": "No such method."})
