"""Gates for further chains, and influence."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

from fumehood.policy import Subject
from fumehood.runtime.gate import Principal, Request
from fumehood.sandbox import Streams
from fumehood.sandbox.plan import _pins
from support import write

PLUGIN = Subject("plugin:p", "somewhere", "digest")


def run(gate, line):
    return gate.call(Request(line, Streams(), 60))


def test_each_chain_has_its_own_folders_variables_home_and_tmp(hood):
    folder = hood.base / "plugin"
    write(folder, {"data": "shown"})
    top = hood.conversation()._gate
    party = Principal(others=(PLUGIN,), folders=(folder,), variables={"ROOT": str(folder)})
    made = run(top.derive(party), "cat $ROOT/data; touch /tmp/a ~/a; touch $ROOT/new")
    assert (made.stdout, made.status, (folder / "new").exists()) == (b"shown", 1, False)
    look = f"for f in /tmp/a ~/a {folder}/data; do [ -e $f ] && printf y || printf n; done"
    assert [run(gate, look).stdout for gate in (top.derive(party), top)] == [b"yyy", b"nnn"]


def test_a_child_keeps_the_chain_above_it(hood):
    policy = hood.policy({"who": "skill:helper", "deny": {"write": ["**"]}})
    top = hood.conversation(skill=hood.skill(), policy=policy)._gate
    result = run(top.derive(Principal(others=(PLUGIN,))), "touch a")
    assert (result.outcome, result.denials[0].subject) == ("refused", "skill:helper")


def test_influence_binds_the_network_and_foreign_tools_and_nothing_else(hood, net):
    policy = hood.policy(
        {"who": "agent", "allow": {"net": [net.plain.place], "tool": ["a/b"]}},
        {"who": "plugin:p", "deny": {"net": ["*"], "tool": ["*"], "write": ["**"], "run": ["*"]}},
    )
    top = net.conversation(policy=policy)._gate

    def tried(name):
        result = run(top, f"curl -sf -o /dev/null {net.plain.url}; echo $? > {name}")
        assert result.outcome == "applied"
        return hood.read(name), top.admit("a/b", "a/b") is None, top.admit("read", "x") is None

    assert tried("before") == ("0\n", True, True)
    top.influence([PLUGIN])
    reached, *admitted = tried("after")
    assert (reached != "0\n", admitted, len(net.plain.requests)) == (True, [False, True], 1)


def test_first_calls_that_come_at_once_leave_each_others_mount_points_alone(tmp_path):
    """Each thread holds on to what it finds, as a mount would."""

    def pinned(tmp):
        ready.wait()
        list(_pins(tmp, ["/tmp/work/space"]))
        return os.open(tmp / "work", os.O_PATH)

    ready = threading.Barrier(4)
    with ThreadPoolExecutor(4) as threads:
        for number in range(300):
            (tmp := tmp_path / str(number)).mkdir()
            if number % 2:
                (tmp / "work").symlink_to("elsewhere")
            held = list(threads.map(pinned, [tmp] * 4))
            assert [os.path.samestat(os.fstat(fd), os.lstat(tmp / "work")) for fd in held] == [
                True
            ] * 4
            for fd in held:
                os.close(fd)
