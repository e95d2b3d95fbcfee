import pytest


def test_the_time_limit_applies_nothing(staged):
    result = staged.call("touch a; sleep 999", timeout=0.3)
    assert (result.outcome, result.exit_code, staged.snapshot()) == ("timeout", 124, {})
    assert "limit of 0.3 seconds" in result.summary()


def test_a_flag_cannot_raise_the_policys_time_limit(hood):
    policy = hood.policy({"who": "*", "limits": {"seconds": 0.2}})
    assert hood.cli("exec", "--policy", policy, "--timeout", 999, "sleep", "999").returncode == 124


@pytest.mark.parametrize(
    ("limit", "small", "large", "command"),
    [
        ("processes", 64, 1000, "for n in $(seq 300); do sleep 2 & done; wait"),
        ("memory", "50MiB", "1GiB", "python3 -c 'import time; x = b\"x\" * 2**27; time.sleep(1)'"),
        ("disk", "5MiB", "1GiB", "head -c 20M /dev/zero > big"),
        ("disk", "5MiB", "1GiB", "truncate -s 20M sparse"),
        ("disk", "5MiB", "1GiB", "head -c 20M /dev/zero > /dev/shm/big; sleep 1"),
        ("disk", "5MiB", "1GiB", "exec 3> /tmp/x; rm /tmp/x; head -c 20M /dev/zero >&3; sleep 1"),
        ("output", "1MiB", "1GiB", "head -c 5M /dev/zero"),
    ],
)
def test_a_limit_stops_the_call_and_is_named(hood, limit, small, large, command):
    result = hood.call(
        f"touch a; {command}", policy=hood.policy({"who": "*", "limits": {limit: small}})
    )
    assert (result.outcome, hood.snapshot()) == ("failed", {})
    assert f"limits: {{{limit}:" in result.summary()
    hood.ok(command, policy=hood.policy({"who": "*", "limits": {limit: large}}))


def test_kept_output_is_bounded_and_streamed_output_is_whole(hood):
    streamed = []
    result = hood.conversation().call(
        "echo start; head -c 9M /dev/zero; echo end", on_stdout=streamed.append
    )
    assert sum(map(len, streamed)) == 9 * 2**20 + 10
    assert (result.stdout[:6], result.stdout[-4:]) == (b"start\n", b"end\n")
    assert len(result.stdout) < 2**20 + 100
    assert b"bytes left out" in result.stdout


def test_a_bottomless_folder_is_refused_and_cleared_away(staged):
    script = "import os\nfor _ in range(1500): os.mkdir('deep'); os.chdir('deep')"
    result = staged.call(["python3", "-c", script])
    assert (result.outcome, staged.snapshot()) == ("failed", {})
    assert "more than 200 folders" in result.message
    assert staged.ok("ls") == ""


def test_memory_that_forks_share_counts_once(hood):
    script = "import os, time; x = b'x' * 2**25; os.fork(); os.fork(); os.fork(); time.sleep(0.5)"
    hood.ok(
        ["python3", "-c", script], policy=hood.policy({"who": "*", "limits": {"memory": "128MiB"}})
    )
