"""The probes of `doctor --full`, and more that need a skill or a second conversation."""

import socket
import subprocess

import pytest

from fumehood.runtime.api.doctor.fixture import ProbeFixture
from fumehood.runtime.api.doctor.probes import run_probes
from fumehood.runtime.gate.confining.backends import BackendChoice, default_image
from fumehood.sandbox.process.pipes import receive_sockets
from support import write


@pytest.mark.meets_rights
@pytest.mark.places(
    "bwrap-overlay", "bwrap-mirror", "docker-overlay", "docker-mirror", "docker-copy"
)
def test_each_probe_is_stopped_and_its_control_gets_through(anywhere):
    with ProbeFixture(
        anywhere.state, BackendChoice(anywhere.backend, default_image(), anywhere.stage)
    ) as fixture:
        statuses = {check.name: check.status for check in run_probes(fixture, "")}
        assert fixture.runner.stage == anywhere.stage
    assert (len(statuses), statuses) == (21, dict.fromkeys(statuses, "ok"))


def test_a_skill_and_what_a_rule_shows_are_read_only_and_keep_their_secrets(anywhere):
    write(
        anywhere.home,
        {
            "real/a": "a",
            "real/.env": "CANARY",
            "real/.aws/key": "CANARY",
            "one": "1",
            "two": "CANARY",
        },
    )
    (anywhere.home / "data").symlink_to("real")
    anywhere.write({"s/SKILL.md": "---\nname: s\n---\n", "s/.env": "CANARY", "s/b": "b"})
    files = [anywhere.home / "data/a", anywhere.home / "one", anywhere.ws / "s/b"]
    probe = "; ".join(f"cat {file}; chmod 666 {file}; echo changed > {file}" for file in files)
    secret = f"cat ~/data/a ~/data/.env {anywhere.home}/data/.env ~/data/.aws/key s/.env {anywhere.home}/two"
    policy = anywhere.policy({"who": "*", "allow": {"read": ["~/data/**", "~/one"]}})
    result = anywhere.call(f"{probe}; {secret}", skill="./s", policy=policy)
    assert (result.outcome, result.stdout, result.changes) == ("applied", b"a1ba", ())
    assert [file.read_text() for file in files] == ["a", "1", "b"]
    subprocess.run(["sh", "-c", probe], capture_output=True)
    assert [file.read_text() for file in files] == ["changed\n"] * 3


@pytest.mark.places("bwrap-overlay", "docker-overlay", "docker-copy")
def test_two_skills_share_neither_home_nor_tmp(anywhere):
    one = anywhere.conversation(skill=anywhere.skill("one"))
    assert one.call("echo home > ~/x; echo tmp > /tmp/x; cat ~/x /tmp/x").stdout == b"home\ntmp\n"
    assert anywhere.call("cat ~/x /tmp/x", skill=anywhere.skill("other")).stdout == b""
    assert anywhere.call("cat ~/x /tmp/x", skill=anywhere.skill("one")).stdout == b"home\n"


def test_a_linked_worktrees_pointer_cannot_become_a_folder(anywhere):
    anywhere.repository({"a": "1"})
    anywhere.git("worktree", "add", "-q", "../linked")
    before, script = (
        anywhere.snapshot(),
        "rm .git; mkdir -p .git/refs/heads; echo > .git/refs/heads/x",
    )
    anywhere.call(script, workspace=anywhere.base / "linked")
    assert (anywhere.snapshot(), (anywhere.base / "linked/.git").is_file()) == (before, True)
    subprocess.run(["sh", "-ec", script], cwd=anywhere.base / "linked", check=True)


@pytest.mark.as_root
def test_a_mount_inside_a_shown_folder_is_shown_read_only_and_covers_what_it_covers(backend):
    write(backend.home, {"m/sub/.env": "CANARY"})
    sub, policy = (
        backend.home / "m/sub",
        backend.policy({"who": "*", "allow": {"read": ["~/m/**"]}}),
    )
    subprocess.run(["mount", "-t", "tmpfs", "none", sub], check=True)
    try:
        write(sub, {"data": "ok"})
        assert (
            backend.call(f"cd {sub}; echo x > data; cat .env data", policy=policy).stdout == b"ok"
        )
    finally:
        subprocess.run(["umount", "--lazy", sub], check=True)


def test_a_socket_that_is_received_is_never_inheritable():
    near, far = socket.socketpair()
    with near, far:
        socket.send_fds(near, [b"x"], [near.fileno()])
        data, (received,) = receive_sockets(far, 1)
        with received:
            assert (data, received.get_inheritable()) == (b"x", False)
