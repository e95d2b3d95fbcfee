"""What subagents and a long history cost. The scripted model has a process of its own."""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import PROJECT, Bench, Row

from fumehood import Chat, Conversation

sys.path.append(str(PROJECT / "tests"))
from support.model import ScriptedModel, shell
from support.troupe import spawn, wait

LATENCY = 1.0
PROSE = "Some words that a person or a model might write, about a parser and its tests. " * 6


class Model(ScriptedModel):
    def step_for(self, request: dict) -> object:
        self.requests.clear(), self.headers.clear()
        messages = [message for message in request["messages"] if message["role"] != "system"]
        opening = json.dumps(messages[0]["content"])
        if "fan out " in opening:
            children = int(opening.partition("fan out ")[2].partition(" ")[0])
            script = [[spawn(f"child {n} ")[0] for n in range(children)], wait(), "Done."]
        elif "child " in opening:
            name = opening.partition("child ")[2].partition(" ")[0]
            script = [shell(f"date +%N > out-{name}"), "Written."]
        else:
            return shell("true") if "use a tool" in json.dumps(messages[-1]) else PROSE
        time.sleep(LATENCY)
        return script[sum(message["role"] == "assistant" for message in messages)]


def _serve(urls: multiprocessing.Queue) -> None:
    with Model(()) as model:
        urls.put(model.url)
        time.sleep(3600)


@contextmanager
def served() -> Iterator[str]:
    urls = multiprocessing.Queue()
    (process := multiprocessing.Process(target=_serve, args=(urls,), daemon=True)).start()
    try:
        yield urls.get()
    finally:
        process.kill()


def by_children(bench: Bench, url: str) -> Row:
    conversation = bench.enter_context(Conversation(bench.workspace(100)))

    def fan_out(children: int) -> None:
        done = conversation.run(f"fan out {children} ", model="openai:m", base_url=url)
        if done.ending.exit_code or len(done.ending.changes) != children:
            raise SystemExit(f"the task went wrong: {done.ending.summary()}")

    fan_out(1)
    times = {count: [] for count in (1, 32)}
    for count in (1, 32) * 5:
        began = time.perf_counter()
        fan_out(count)
        times[count].append(time.perf_counter() - began)
    one, many = (statistics.median(found) for found in times.values())
    return Row("32 subagents / 1", many, one, 2, "s")


def by_history(bench: Bench, url: str, protocol: str) -> Iterator[Row]:
    """This process's own CPU time, since the model's server must read each request too."""
    chats: dict[int, Chat] = {}
    for messages in (100, 1000):
        conversation = bench.enter_context(
            Conversation(bench.workspace(10, f"{protocol}{messages}"))
        )
        chats[messages] = conversation.chat(model=f"{protocol}:m", base_url=url)
        for _ in range(messages // 2):
            chats[messages].say(PROSE)
    for name, text in (("a reply", PROSE), ("a reply, a call and a reply", "use a tool")):
        spent = {messages: [] for messages in chats}
        for _ in range(15):
            for messages, chat in chats.items():
                began = time.process_time()
                if (done := chat.say(text)).ending.exit_code:
                    raise SystemExit(f"the task went wrong: {done.ending.summary()}")
                spent[messages].append((time.process_time() - began) * 1000)
        few, many = (statistics.median(found) for found in spent.values())
        yield Row(f"{name} at 1,000 messages / 100, {protocol}", many, few, 3)


def main() -> None:
    with served() as url, tempfile.TemporaryDirectory() as folder, Bench(Path(folder)) as bench:
        (state := Path(folder, "state")).mkdir()
        roomy = {"version": 1, "profiles": {"default": {"context": 1_000_000}}}
        (state / "profiles.yaml").write_text(json.dumps(roomy))
        for protocol in ("openai", "anthropic"):
            for row in by_history(bench, url, protocol):
                print(row, flush=True)
        print(by_children(bench, url))


if __name__ == "__main__":
    main()
