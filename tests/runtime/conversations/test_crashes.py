"""Whenever a task with a skill and subagents is killed, it ends as if it had not been."""

import os

import pytest

from fumehood import resume
from support import write
from support.model import shell, use
from support.skills import manifest
from support.troupe import Troupe, spawn, wait

SCRIPT = """
import fumehood, itertools, os, sys
from fumehood.runtime.conversations.storage.store import ConversationDatabase
rows, writes = ConversationDatabase.rows, itertools.count(1)
def counting(store, query, *values):
    found = rows(store, query, *values)
    if not store._connection.in_transaction and not query.lstrip().startswith("SELECT"):
        if next(writes) == int(sys.argv[1]):
            os.kill(os.getpid(), int(sys.argv[2]))
    return found
ConversationDatabase.rows = counting
fumehood.Conversation(policy=sys.argv[5]).run("go", model=sys.argv[3], base_url=sys.argv[4])
print(next(writes))
"""
EVERY = int(os.environ.get("CRASH_EVERY", "16"))


@pytest.mark.parametrize("signal", [9, 2])
@pytest.mark.parametrize("write_number", range(4, 52, EVERY))
def test_stopped_after_any_write_to_the_store(hood, write_number, signal):
    def append(name):
        """As a model would, it tries again if it is told that nothing has landed."""
        again = shell(f"echo once >> {name}")
        return [
            again,
            lambda talk: "Result " + name if "applied 1" in talk[-1].text else again,
            "Result " + name,
        ]

    write(hood.state / "skills/pdf", {"SKILL.md": manifest("pdf")})
    policy = hood.policy({"who": "skill:pdf", "allow": {"write": ["*"]}})
    go = [spawn("a"), spawn("b"), use("pdf", "c"), wait(), "Done.", "Done."]
    with Troupe(go=go, **{name: append(name) for name in "abc"}) as model:
        hood.python(
            SCRIPT, write_number, signal, *model.options().values(), policy, capture_output=True
        )
        with resume() as chat:
            assert (chat.go_on().answer if chat.unfinished else chat.turns()[0].answer) == "Done."
            assert [(agent.goal, agent.state) for agent in chat.agents()] == [
                ("a", "done"),
                ("b", "done"),
            ]
    told = "\n".join(model.heard("go"))
    assert [(told.count(f"Result {name}"), hood.read(name)) for name in "abc"] == [
        (1, "once\n")
    ] * 3
