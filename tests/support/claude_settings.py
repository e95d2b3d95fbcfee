"""Files of Claude Code's settings, and ways to see what came of them."""

import json
import threading
from contextlib import contextmanager

from fumehood import Records


def as_json(files):
    return {name: v if isinstance(v, str) else json.dumps(v) for name, v in files.items()}


def hooks(**events):
    """Each event has a command, a handler with its matcher, or a list of those."""
    found = {}
    for event, given in events.items():
        for one in given if isinstance(given, list) else [given]:
            handler = {"type": "command", **({"command": one} if isinstance(one, str) else one)}
            group = {"matcher": handler.pop("matcher", ""), "hooks": [handler]}
            found.setdefault(event, []).append(group)
    return found


def skill_text(name, body, **more):
    fields = "".join(f"{key}: {json.dumps(value)}\n" for key, value in more.items())
    return f"---\nname: {name}\ndescription: ABOUT-{name}\n{fields}---\n{body}\n"


def chains(hood):
    """A function that gives the chains of the logged calls whose command has a word."""
    rows = [row for row in hood.json("audit") if "chain" in row]
    return lambda word: {" ".join(r["chain"]) for r in rows if word in r.get("command", "")}


@contextmanager
def saying_yes(hood):
    """To every question, from the queue. It gives the commands that were asked about."""
    asked, ended = [], threading.Event()

    def answer():
        with Records(hood.ws) as records:
            while not ended.wait(0.05):
                for question in records.questions():
                    asked.append(question.command)
                    records.allow(question.id)

    (thread := threading.Thread(target=answer)).start()
    try:
        yield asked
    finally:
        ended.set()
        thread.join()
