"""A sandbox that was made ahead of time shows just what a new one would."""

import os
import shutil
import time

import pytest

from support import processes_with, write

# When the sandbox's first process began, in the kernel's ticks since boot.
BORN = "cut -d' ' -f22 /proc/1/stat"


class Warm:
    def __init__(self, hood, **options):
        self.conversation = hood.conversation(**options)
        self.call("true")
        self.call("true")

    def call(self, script):
        """Sets `was_warm`, and returns once the next spares stand."""
        now = time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")
        result = self.conversation.call(f"{BORN}; {script}")
        born, _, output = result.stdout.decode().partition("\n")
        self.result, self.was_warm = result, int(born) < int(now)
        for runner in self.conversation._gate.backends._runners.values():
            for _, future in runner._pool._ready:
                future.result()
        time.sleep(0.02)
        return output


@pytest.fixture
def hood(hood, monkeypatch, has_overlay):
    if not has_overlay and not os.environ.get("CI"):
        pytest.skip("this bubblewrap has no --overlay")
    monkeypatch.setenv("FUMEHOOD_STAGE", "overlay")
    return hood


def test_a_warm_sandbox_serves_one_call_and_sees_the_workspace_of_now(backend):
    backend.write({"a": "1", "gone": "1", "d/.env": "CANARY", "d/b": "1"})
    warm = Warm(backend)
    assert warm.call("cat a gone d/b new d/new 2>/dev/null; touch /dev/shm/mark") == "111"
    backend.write({"draft": "2", "new": "3", "d/new": "4", "d/b": "5"})
    os.rename("draft", "a")
    os.remove("gone")
    assert (
        warm.call("cat a gone new d/new d/b d/.env 2>/dev/null; ls /dev/shm; echo >> a") == "2345"
    )
    assert (warm.was_warm, warm.result.outcome, backend.read("a")) == (True, "applied", "2\n")
    backend.write({"new.key": "CANARY"})
    assert (warm.call("cat new.key"), warm.was_warm) == ("", False)
    os.rename("d", backend.base / "old")
    backend.write({"d/.env": "CANARY", "d/b": "6"})
    assert (warm.call("cat d/*; cat d/.env"), warm.was_warm) == ("6", False)


def replace(path, text):
    path.with_name("draft").write_text(text)
    path.with_name("draft").rename(path)


def test_whatever_a_warm_sandbox_was_built_on_is_looked_at_again(hood):
    hood.repository({"a": "1", "tracked/.env": "CANARY"})
    write(hood.home, {"one": "1", "data/.env": "CANARY", "data/x": "x"})
    skill, rule = (
        hood.skill(files={"s": "s"}),
        {"who": "*", "allow": {"read": ["~/one", "~/data", ".git"], "write": ["*"]}},
    )
    warm = Warm(hood, skill=skill, policy=hood.policy(rule))
    script = (
        "cat a ~/one ~/data/x ~/data/.env $SKILL_DIR/s; git diff --cached --name-only; stat -c %a ."
    )

    def sees(expected):
        assert warm.call(script).split() == expected.split()
        assert (warm.call(script).split(), warm.was_warm) == (expected.split(), True)

    hood.ws.chmod(0o755)
    sees("11xs755")
    replace(hood.home / "one", "2")
    sees("12xs755")
    replace(hood.home / "data/.env", "CANARY")
    sees("12xs755")
    shutil.move(skill, hood.base / "old")
    hood.skill(files={"s": "S"})
    sees("12xS755")
    hood.write({"a": "3"})
    hood.git("add", "a")
    sees("32xSa 755")
    hood.ws.chmod(0o700)
    sees("32xSa 700")
    hood.policy(rule | {"deny": {"read": ["a", "~/one"]}})
    sees("xSa 700")


def test_a_warm_sandbox_has_this_calls_placeholders_and_limits(hood, net):
    net.secret(file="~/.token")
    warm = Warm(hood, policy=net.allowing())
    tokens = [warm.call("echo $TOKEN; cat ~/.token").split() for _ in range(2)]
    assert (warm.was_warm, [len(set(pair)) for pair in tokens]) == (True, [1, 1])
    assert tokens[0] != tokens[1]
    net.allowing(limits={"processes": 8})
    warm.call("for n in $(seq 30); do sleep 0.3 & done; wait")
    assert "limit of 8 processes" in warm.result.message


def test_a_fork_neither_takes_a_warm_sandbox_nor_holds_its_input_open(hood):
    warm, (reader, writer) = Warm(hood), os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, warm.conversation.call("echo child").stdout)
            time.sleep(60)
        finally:
            os._exit(0)
    try:
        assert os.read(reader, 100) == b"child\n"
        assert warm.conversation.call("cat", stdin=b"fed", timeout=20).outcome == "applied"
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)


def test_warm_sandboxes_end_with_their_conversation(hood):
    warm = Warm(hood)
    ours = [
        s.result().sandbox._process.pid
        for r in warm.conversation._gate.backends._runners.values()
        for _, s in r._pool._ready
    ]
    assert ours
    assert set(map(str, ours)) <= set(processes_with("bwrap"))
    hood.close()
    assert not set(map(str, ours)) & set(processes_with("bwrap"))
    assert list(hood.state.glob("scratch/*")) == []


def test_a_hidden_folder_that_is_made_anew_is_covered_anew(hood):
    write(hood.base, {"priv/old": "", "plain": "ok"})
    # It holds the stage, so it is shown by a bind, where removing a folder takes its cover off.
    rule = {
        "who": "*",
        "allow": {"read": [f"{hood.base}/**"]},
        "deny": {"read": [f"{hood.base}/priv"]},
    }
    warm = Warm(hood, policy=hood.policy(rule | {"limits": {"disk": "1PiB"}}))
    for _ in range(5):
        shutil.rmtree(hood.base / "priv")
        write(hood.base, {"priv/key": "CANARY"})
        assert warm.call("cat ../priv/key ../plain") == "ok"
