import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fumehood import Conversation
from fumehood.runtime.adapters import files
from fumehood.runtime.adapters.calls import Calls
from support import until

ASKED = {"write": ["x", "y"], "delete": ["d/**"]}


def test_what_has_not_landed_whole_is_an_error_or_is_told(hood):
    hood.write({"d/a": "a", "d/b": "b"})
    policy, records = hood.policy({"who": "agent", "ask": ASKED}), hood.records()

    def allowing_only(path, work, *arguments):
        running = pool.submit(work, *arguments)
        until(lambda: records.questions() or running.done())
        records.allow(records.questions()[0].id, only=[path])
        return running.result()

    with ThreadPoolExecutor() as pool, Conversation(hood.ws, policy=policy, wait=60) as agent:
        calls = Calls(agent)
        files.write(calls, "/tmp/kept", b"x")
        assert files.read(calls, "/tmp/kept") == b"x"
        with pytest.raises(PermissionError, match="outside the workspace, so not applied"):
            files.write(calls, "/var/tmp/lost", b"x")
        with pytest.raises(PermissionError, match="The reviewer left out"):
            allowing_only("d/a", files.remove, calls, "d")
        assert os.listdir(hood.ws / "d") == ["b"]
        assert "The reviewer left out" in allowing_only("x", calls.shell, "touch x y").stderr
