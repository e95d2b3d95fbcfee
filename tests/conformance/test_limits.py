import contextlib
import os
from pathlib import Path

import pytest

from fumehood import doctor
from fumehood.sandbox.bubblewrap.meter import Meter
from support import until, with_tmpfs


@pytest.mark.places("bwrap-overlay", "bwrap-mirror", "docker-copy")
def test_the_time_limit_applies_nothing(anywhere):
    result = anywhere.call("touch a; sleep 999", timeout=0.3)
    assert (result.outcome, result.exit_code, anywhere.snapshot()) == ("timeout", 124, {})
    assert "limit of 0.3 seconds" in result.summary()


def test_a_flag_cannot_raise_the_policys_time_limit(hood):
    policy = hood.policy({"who": "*", "limits": {"seconds": 0.2}})
    assert hood.cli("exec", "--policy", policy, "--timeout", 999, "sleep", "999").returncode == 124


FILL = "head -c 20M /dev/zero"
CASES = [
    ("processes", 64, "for n in $(seq 300); do sleep 1 & done; wait"),
    ("memory", "50MiB", "python3 -c 'import time; x = b\"x\" * 2**27; time.sleep(0.5)'"),
    ("disk", "5MiB", f"{FILL} > /tmp/big"),
    ("disk", "5MiB", f"{FILL} > ~/big"),
    ("disk", "5MiB", f"{FILL} > /dev/shm/big"),
    ("disk", "5MiB", f"{FILL} > ../big"),
    ("disk", "5MiB", f"exec 3> /tmp/x; rm /tmp/x; {FILL} >&3; sleep 0.5"),
    ("output", "1MiB", "head -c 5M /dev/zero"),
]


def stops(hood, limit, amount, command):
    policy = hood.policy({"who": "*", "limits": {limit: amount}})
    result = hood.call(f"touch a; {command}", policy=policy)
    assert (result.outcome, hood.snapshot()) == ("failed", {}), command
    assert f"limits: {{{limit}:" in result.summary()


def test_a_limit_stops_the_call_and_is_named(backend):
    for case in CASES:
        stops(backend, *case)
    large = {"processes": 1000} | dict.fromkeys(("memory", "disk", "output"), "1GiB")
    together = " && ".join(f"({command})" for *_, command in CASES)
    backend.ok(together, policy=backend.policy({"who": "*", "limits": large}))


def test_space_that_others_free_meanwhile_makes_no_room(backend):
    (others := backend.base / "others").write_bytes(bytes(60 << 20))
    policy = backend.policy({"who": "*", "limits": {"disk": "5MiB"}})
    script = "echo; fallocate -l 20M ~/big"
    result = backend.conversation(policy=policy).call(script, on_stdout=lambda _: others.unlink())
    assert "limit of 5 MiB of disk" in result.message


@pytest.mark.meets_rights
def test_what_cannot_be_measured_counts_toward_disk(backend):
    backend.ok("mkdir -p ~/d/sub; chmod 300 ~/d")
    stops(backend, "disk", "5MiB", "head -c 200M /dev/zero > ~/d/sub/big")
    unseen = "import ctypes, tempfile, time; ctypes.CDLL(None).prctl(4, 0); f = tempfile.TemporaryFile(); f.write(bytes(200 << 20)); time.sleep(5)"
    stops(backend, "disk", "5MiB", f"python3 -c '{unseen}'")


def test_a_call_that_cannot_be_measured_is_stopped(hood, monkeypatch):
    monkeypatch.setattr(Meter, "passed", lambda _: os.listdir("/absent"))
    result = hood.call("touch a; sleep 30")
    assert (result.outcome, "could not be measured" in result.message, hood.snapshot()) == (
        "failed",
        True,
        {},
    )


def test_the_stage_counts_toward_disk_and_not_toward_memory(anywhere):
    stops(anywhere, "disk", "5MiB", f"{FILL} > big")
    anywhere.ok(
        "truncate -s 1T sparse", policy=anywhere.policy({"who": "*", "limits": {"disk": "5MiB"}})
    )
    anywhere.records().undo()
    limits = {"memory": "40MiB", "disk": "1GiB"}
    script = "head -c 100M /dev/zero > big && rm big"
    anywhere.ok(script, policy=anywhere.policy({"who": "*", "limits": limits}))


@pytest.mark.as_root
def test_a_cgroup_lets_no_process_past_the_limit(backend):
    script = (
        "import os, time\nfor n in range(300):\n os.fork() or time.sleep(9); print(n, flush=True)"
    )
    policy = backend.policy({"who": "*", "limits": {"processes": 64}})
    result = backend.call(["python3", "-c", script], policy=policy)
    assert (result.outcome, len(result.stdout.split())) == ("failed", 63)
    assert "processes: cgroup v" in next(c.detail for c in doctor() if c.name == "limits")


@pytest.mark.as_root
def test_a_cgroup_goes_with_its_call_or_with_the_command_after_a_kill(hood):
    policy = hood.policy({"who": "*", "limits": {"memory": "1GiB", "processes": 64}})

    def cgroups_of(process):
        assert process.stdout.readline() == "ready\n"
        held = (Path(os.readlink(fd)) for fd in Path(f"/proc/{process.pid}/fd").iterdir())
        return [path for path in held if path.is_relative_to("/sys/fs/cgroup")]

    for is_killed in (False, True):
        process = hood.start("exec", "--policy", policy, "sh", "-c", "echo ready; cat")
        cgroups = cgroups_of(process)
        assert cgroups
        if is_killed:
            process.kill()
        process.communicate()
        if is_killed:
            until(lambda found=cgroups: not any(map(has_processes, found)))
            hood.cli("log")
        assert [path for path in cgroups if path.exists()] == []


def has_processes(cgroup):
    with contextlib.suppress(OSError):  # Another test's command may have swept it.
        return bool((cgroup / "cgroup.procs").read_text())
    return False


@pytest.mark.as_root
def test_with_no_cgroup_the_limits_are_sampled_and_doctor_says_so(hood):
    prefix = with_tmpfs("/sys/fs/cgroup", 4096)
    assert "memory: sampled" in hood.cli("doctor", prefix=prefix).stdout
    for limit, amount, command in CASES[:2]:
        policy = hood.policy({"who": "*", "limits": {limit: amount}})
        done = hood.cli("exec", "--policy", policy, "sh", "-c", command, prefix=prefix)
        assert (done.returncode, f"limits: {{{limit}:" in done.stderr) == (125, True)


def test_kept_output_is_bounded_and_streamed_output_is_whole(hood):
    streamed = []
    result = hood.conversation().call(
        "echo start; head -c 9M /dev/zero; echo end", on_stdout=streamed.append
    )
    assert sum(map(len, streamed)) == 9 * 2**20 + 10
    assert (result.stdout[:6], result.stdout[-4:]) == (b"start\n", b"end\n")
    assert len(result.stdout) < 2**20 + 100
    assert b"bytes left out" in result.stdout


@pytest.mark.meets_rights
@pytest.mark.places("bwrap-overlay", "bwrap-mirror", "docker-copy")
def test_a_bottomless_folder_is_refused_and_cleared_away(anywhere):
    staged = anywhere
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
