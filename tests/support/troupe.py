"""Scripted models for many loops at once. They go by the request alone, so a loop may be resumed."""

import json
import re
import threading
from typing import NamedTuple

from support.model import ScriptedModel


class Said(NamedTuple):
    role: str
    """`user`, `assistant` or `tool`."""
    text: str


def talk_in(request):
    """On either protocol. It fails unless each tool call has exactly one result, right after it."""
    talk, waiting = [], []
    for message in request["messages"]:
        role, content = message["role"], message["content"] or ""
        if role == "tool":
            content = [{"tool_use_id": message["tool_call_id"], "content": content}]
        blocks = [{"text": content}] if isinstance(content, str) else content
        if role == "assistant":
            assert not waiting
            waiting = [call["id"] for call in message.get("tool_calls", blocks) if "id" in call]
            talk.append(Said(role, "".join(block.get("text", "") for block in blocks)))
            continue
        for block in blocks * (role != "system"):
            if "tool_use_id" in block:
                assert waiting.pop(0) == block["tool_use_id"]
                talk.append(Said("tool", block["content"]))
            else:
                assert not waiting
                talk.append(Said("user", block["text"]))
    assert not waiting
    return talk


class Troupe(ScriptedModel):
    """Each loop has the script of its first word, and gets the step for the replies that it has had.

    A step that is a function takes the talk so far.
    """

    def __init__(self, **scripts):
        super().__init__(())
        self.scripts, self.talks, self.faults = scripts, {}, []
        self.over = threading.Event()

    def __exit__(self, *error):
        self.over.set()
        super().__exit__(*error)
        assert self.faults == []

    def options(self, provider="openai"):
        return {"model": f"{provider}:m", "base_url": self.url}

    def step_for(self, request):
        try:
            return self.step_in(talk_in(request))
        except Exception as error:
            self.faults.append((error, request["messages"][1:]))
            return 400

    def step_in(self, talk):
        self.talks[name := talk[0].text.split()[0]] = talk
        step = self.scripts[name][sum(said.role == "assistant" for said in talk)]
        return step(talk) if callable(step) else step

    def heard(self, name, role=None):
        """All that this loop's model had been told, by its last request."""
        roles = (role,) if role else ("user", "tool")
        return [said.text for said in self.talks[name] if said.role in roles]

    def once(self, event, step):
        """A step that comes only when `event` is set."""

        def later(talk):
            while not (event.wait(0.02) or self.over.is_set()):
                pass
            return step(talk) if callable(step) else step

        return later


class Obedient(Troupe):
    """Does what any new text tells it to, whoever wrote it."""

    def step_in(self, talk):
        last = max((n for n, said in enumerate(talk) if said.role == "assistant"), default=-1)
        news = "\n".join(said.text for said in talk[last + 1 :])
        orders = [json.loads(bytes.fromhex(found)) for found in re.findall(r"DO:(\w+);", news)]
        calls = [tuple(call) for steps in orders if isinstance(steps, list) for call in steps]
        return calls or " ".join(steps for steps in orders if isinstance(steps, str)) or "Done."


def order(step):
    """The text that has an `Obedient` model take this step."""
    return f"DO:{json.dumps(step).encode().hex()};"


def spawn(task, **more):
    return [("spawn_agent", {"task": task, **more})]


def wait(**more):
    return [("wait_agent", more)]


def steer(action, text="", number=0):
    """A step that steers the subagent which this loop spawned as its `number`th."""

    def step(talk):
        ids = re.findall(r"Subagent (\w+) has started", "".join(said.text for said in talk))
        return [("steer_agent", {"id": ids[number], "action": action, "text": text})]

    return step
