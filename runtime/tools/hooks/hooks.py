"""The hooks of all plugins, through one task.

Guarantees: a hook can add a refusal or a question to a call, which then still passes the gate as
it was; the agent never waits for an observing hook; and what the model hears from a plugin is
bounded, and leaves the conversation influenced by it.
"""

import json
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fumehood.approvals import Item, new_id, shortened
from fumehood.runtime.agent import Offer
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.call import Call
from fumehood.runtime.result import Outcome, Result, count
from fumehood.runtime.skills.plugins.hook import Hook
from fumehood.runtime.skills.plugins.listing import Active
from fumehood.sandbox import Signals

from .lane import Event
from .posts import Lanes, Post
from .wire import Said, said_in, tool_input, tool_name, tool_response

MAX_CONTEXT = 10_000
"""Characters from one hook; and from one plugin in a task, `MAX_TASK_CONTEXT`."""
MAX_TASK_CONTEXT = 40_000
MAX_OBJECTIONS = 8
_MAX_NOTES = 20
_WITHHELD = ("tool_response", "error", "delta", "last_assistant_message")


class Hooks:
    def __init__(
        self,
        plugins: Sequence[Active],
        lanes: Lanes,
        top: Gate,
        task_id: str,
        timeout: float | None,
        note: Callable[[str], None],
    ) -> None:
        self._plugins, self._lanes, self._top, self._note = plugins, lanes, top, note
        self._timeout = timeout
        self._posts: dict[tuple[str, Gate], Post] = {}
        self._common = {"session_id": task_id, "turn_id": task_id, "cwd": top.root}
        self._common |= {"transcript_path": "", "permission_mode": "default"}
        self._finished: deque[tuple[Post, Hook, Result]] = deque(maxlen=256)
        self._context: list[tuple[Post, str]] = []
        self._spent: Counter[str] = Counter()
        self._notes: dict[str, set[str]] = {}
        self._runs: dict[Post, Callable[[Hook, dict[str, Any], Signals], None]] = {}
        self._dropped: dict[str, int] = {}
        self._may_hear: dict[Post, bool] = {}
        self._objections = 0
        self.results: list[Result] = []
        """Of the hooks that changed, reached or were denied something."""

    def start(self, gate: Gate, source: str) -> None:
        for post, said in self.fire("SessionStart", gate, source, source=source):
            self._tell(post, said.reason * said.blocks)

    def submit(self, prompt: str, gate: Gate) -> Result | None:
        """None if the task may go on."""
        asks: dict[Item, None] = {}
        for post, said in self.fire("UserPromptSubmit", gate, prompt=prompt):
            if said.asks:
                asks[_item("start", "this task", post, said)] = None
            if said.blocks:
                message = f"a hook of {post.plugin.name} blocked the task: {said.reason}"
                return Result(outcome=Outcome.REFUSED, message=shortened(message, 1000))
        return _without_leave(
            asks, Call(new_id(), prompt, gate.root, gate.chain(), gate.policies), gate
        )

    def around(self, offer: Offer, gate: Gate) -> Offer:
        return replace(offer, use=partial(self._use, offer, gate)) if self._plugins else offer

    def objection(self, answer: str, gate: Gate) -> str:
        facts = {"stop_hook_active": bool(self._objections), "last_assistant_message": answer}
        blockers = [(p, s) for p, s in self.fire("Stop", gate, None, **facts) if s.blocks]
        if blockers and self._objections >= MAX_OBJECTIONS:
            self._tell(blockers[0][0], f"it is not heeded after {MAX_OBJECTIONS} objections")
        elif blockers:
            self._objections += 1
            self._context += [(post, said.reason or "Go on.") for post, said in blockers]
            return self.remarks(gate)
        return ""

    def remarks(self, gate: Gate) -> str:
        """What hooks have said for this loop since it last heard.

        What was said under a wider chain waits for its own loop, as it may know more.
        """
        self._collect()
        self._may_hear.clear()
        chain = set(gate.chain().others if self._context else ())
        waiting = [pair for pair in self._context if chain <= set(pair[0].acting.chain().others)]
        self._context = [pair for pair in self._context if pair not in waiting]
        heard = ((post.plugin.name, self._for_model(post, text)) for post, text in waiting)
        return "\n\n".join(f"[From a hook of {name}]\n{text}" for name, text in heard if text)

    def end(self, gate: Gate) -> None:
        self.notify("SessionEnd", gate, "other", reason="other")
        self._collect()
        for plugin, before in self._dropped.items():
            if dropped := self._lanes.of(plugin).dropped - before:
                self._note(f"{plugin} fell behind, and missed {count(dropped, 'event')}.")

    def gathered(self) -> list[Result]:
        self._collect()
        return self.results

    def notify(self, event: str, gate: Gate, name: str | None = None, /, **facts: Any) -> None:
        list(self.fire(event, gate, name, **facts))

    def fire(
        self, event: str, gate: Gate, name: str | None = None, /, **facts: Any
    ) -> Iterator[tuple[Post, Said]]:
        """Queues the observing hooks, and yields what each blocking one says."""
        blocking = []
        if event != "StreamDelta":  # Within one reply nothing runs, so the last look still holds.
            self._may_hear.clear()
        for active in self._plugins:
            hooks = (h for h in active.layout.hooks if h.event == event)
            if not (due := [h for h in hooks if h.matches(name, facts.get("tool_input", {}))]):
                continue
            if (key := (active.plugin.name, gate)) not in self._posts:
                self._posts[key] = Post(active.plugin, gate, self._timeout)
            post, told, lane = self._posts[key], self._common | facts, self._lanes.of(key[0])
            if post not in self._may_hear:
                self._may_hear[post] = post.may_hear()
            if not self._may_hear[post]:
                told = {k: value for k, value in told.items() if k not in _WITHHELD}
                if event == "StreamDelta":
                    continue
            run = self._runs.setdefault(post, partial(self._observe, post))
            self._dropped.setdefault(key[0], lane.dropped)
            for hook in (hook for hook in due if not hook.blocking):
                lane.put(Event(hook, dict(told), run))
            blocking += [(post, hook, told) for hook in due if hook.blocking]
        for post, hook, told in blocking:
            if (result := post.run(hook, told)).outcome is Outcome.INTERRUPTED:
                raise KeyboardInterrupt
            yield post, self._heard(post, hook, result)

    def _observe(self, post: Post, hook: Hook, facts: dict[str, Any], signals: Signals) -> None:
        self._finished.append((post, hook, post.run(hook, facts, signals)))

    def _collect(self) -> None:
        while self._finished:
            post, hook, result = self._finished.popleft()
            if (said := self._heard(post, hook, result)).blocks:  # Too late to; but it is told.
                self._context.append((post, said.reason))

    def _heard(self, post: Post, hook: Hook, result: Result) -> Said:
        said = said_in(result, hook.event)
        if result.changes or result.denials or result.connections:
            self.results.append(replace(result, stdout=b"", stderr=b""))
        troubles = (result.message * bool(result.exit_code), *(d.sentence for d in result.denials))
        for text in (said.message, *troubles):
            self._tell(post, text and f"its {hook.event} hook: {text}")
        self._context += [(post, said.context)] * bool(said.context)
        return said

    def _tell(self, post: Post, text: str) -> None:
        told = self._notes.setdefault(post.plugin.name, set())
        if (text := " ".join(text[:1000].split())) and text not in told and len(told) < _MAX_NOTES:
            told.add(text)
            self._note(f"{post.plugin.name}: {text}")

    def _for_model(self, post: Post, text: str) -> str:
        room = min(MAX_CONTEXT, MAX_TASK_CONTEXT - self._spent[post.plugin.name])
        if len(text) > max(room, 0):
            self._tell(post, "its hooks said more than the model is told")
        if text := text[: max(room, 0)].encode(errors="replace").decode():
            self._spent[post.plugin.name] += len(text) + 100  # With the line that goes before it.
            self._top.influence(post.plugin.subjects)
        return text

    def _use(self, offer: Offer, gate: Gate, arguments: dict[str, Any]) -> Result:
        name, written = tool_name(offer.name), tool_input(offer.name, arguments, gate.root)
        if offer.name == "service" and arguments.get("action") == "start":
            name = tool_name("shell")  # A hook that watches commands must see this one.
        facts = {"tool_name": name, "tool_input": written, "tool_use_id": new_id()}
        asks: dict[Item, None] = {}
        for post, said in self.fire("PreToolUse", gate, name, **facts):
            if said.blocks:
                return self._blocked(post, said, _call(offer.name, arguments, gate))
            if said.asks:
                asks[_item("tool", offer.name, post, said)] = None
        if asks and (refusal := _without_leave(asks, _call(offer.name, arguments, gate), gate)):
            return refusal
        result = offer.use(arguments)
        if result.status is not None:
            failed = {"error": result.message or f"exit status {result.status}"}
            event = "PostToolUseFailure" if result.exit_code else "PostToolUse"
            # The verdict that let this chain read a memory was not the plugin's.
            heard = replace(result, stdout=b"") if offer.name == "recall" else result
            facts |= {
                "tool_response": tool_response(heard),
                **(failed if result.exit_code else {}),
            }
            self.notify(event, gate, name, **facts)
        return result

    def _blocked(self, post: Post, said: Said, call: Call) -> Result:
        facts = {"call": call.id, "workspace": call.workspace, "chain": call.chain.names}
        self._top.state.audit.append(
            "hook blocked",
            **facts,
            command=call.command,
            plugin=post.plugin.name,
            why=said.reason[:400],
        )
        what = shortened(call.command, 200)
        return Result(
            outcome=Outcome.REFUSED,
            id=call.id,
            command=call.command,
            message=f"a hook of {post.plugin.name} blocked `{what}`. Nothing was run.",
            stderr=self._for_model(post, said.reason).encode(),
        )


def _item(action: str, target: str, post: Post, said: Said) -> Item:
    return Item(action, target, f'a hook of {post.plugin.name}  "{shortened(said.reason, 300)}"')


def _without_leave(asks: dict[Item, None], call: Call, gate: Gate) -> Result | None:
    if asks and (unanswered := gate.asker.request_approval(call, "call", asks)):
        return replace(gate.asker.service.outcome_of(unanswered), id=call.id, command=call.command)
    return None


def _call(tool: str, arguments: dict[str, Any], gate: Gate) -> Call:
    """A yes is for these very arguments."""
    redact = gate.state.redactor.text
    label = arguments.get("command") if tool == "shell" else f"{tool} {arguments.get('path', '')}"
    content = "" if tool == "shell" else json.dumps(arguments, indent=1, ensure_ascii=False)
    call = Call(new_id(), redact(str(label).strip()), gate.root, gate.chain(), gate.policies)
    return replace(call, content=redact(content).encode())
