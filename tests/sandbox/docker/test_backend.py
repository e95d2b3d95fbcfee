"""What is particular to Docker. All that it shares with bubblewrap is in tests/conformance."""

import json
import os
import secrets
import shutil
import subprocess

import pexpect
import pytest

from support import FUMEHOOD, with_tmpfs
from support.docker import Afar, bare_layer, docker_says, registry_of

WHERE = "test -e /etc/fumehood-init && echo docker || echo bwrap"


def containers(hood):
    (claim,) = hood.state.glob("containers/*")
    return docker_says("ps", "-q", "--filter", f"label=fumehood.claim={claim.name}").split()


def test_each_call_has_a_fresh_container_with_no_rights(docker, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_STAGE", "mirror")
    seen, conversation = [], docker.conversation()

    def look(_):
        seen.append(json.loads(docker_says("inspect", *containers(docker)))[0])

    for _ in range(2):
        assert (
            conversation.call(
                "ls /var/tmp; touch /var/tmp/x; echo; sleep 0.3", on_stdout=look
            ).stdout
            == b"\n"
        )
    host = seen[0]["HostConfig"]
    assert (seen[0]["Id"] != seen[1]["Id"], containers(docker)) == (True, [])
    assert (host["CapDrop"], host["CapAdd"], host["ReadonlyRootfs"], host["NetworkMode"]) == (
        ["ALL"],
        None,
        True,
        "none",
    )
    assert seen[0]["Config"]["User"] == f"{os.geteuid()}:{os.getegid()}"
    writable = {mount["Destination"]: mount["Source"] for mount in seen[0]["Mounts"] if mount["RW"]}
    assert set(writable) == {str(docker.ws), "/tmp", "/run/fumehood/home"}
    assert all(source.startswith(str(docker.state)) for source in writable.values())


def test_a_call_can_neither_stop_the_init_process_nor_speak_for_it(docker):
    probe = "kill -STOP $1; kill -KILL $1 2>/dev/null; (exec 3>/proc/$2/fd/1) 2>/dev/null && echo line; (exec 3</proc/$2/mem) 2>/dev/null && echo memory; echo end"
    assert docker.ok(f"set -- 1 1; {probe}") == "end\n"
    assert (
        docker.ok(f"sleep 9 & set -- $! self; {probe}; wait $1; echo $?")
        == "line\nmemory\nend\n137\n"
    )


def test_a_container_that_is_lost_applies_nothing(docker):
    def kill(_):
        docker_says("kill", *containers(docker))

    result = docker.conversation().call("touch a; echo; sleep 60", on_stdout=kill)
    assert (result.exit_code, "container was lost" in result.message, docker.snapshot()) == (
        125,
        True,
        {},
    )


def test_a_rule_can_demand_docker_for_one_subject(docker, image, monkeypatch):
    monkeypatch.delenv("FUMEHOOD_BACKEND")
    monkeypatch.setenv("FUMEHOOD_IMAGE", "127.0.0.1:1/not-this-one")
    policy = docker.policy(
        {"who": "skill:helper", "sandbox": {"backend": "docker", "image": image}}
    )
    assert docker.ok(WHERE, policy=policy) == "bwrap\n"
    assert docker.ok(WHERE, policy=policy, skill=docker.skill(), backend="bwrap") == "docker\n"


def test_without_docker_a_call_that_needs_it_fails_and_takes_no_other_way(hood):
    conversation = hood.conversation(policy=hood.policy())
    assert conversation.call("touch control").outcome == "applied"
    policy = hood.policy({"who": "*", "sandbox": {"backend": "docker"}})
    result = conversation.call("touch a")
    assert (result.exit_code, result.status) == (125, None)
    assert "policy.yaml:4 demands Docker, but Docker cannot be reached" in result.message
    for choice in (("--policy", policy), ("--backend", "docker"), ("--image", "any")):
        done = hood.cli("exec", *choice, "touch", "a")
        assert (done.returncode, "start Docker" in done.stderr) == (125, True)
    assert hood.cli("doctor", "--backend", "docker").returncode == 125
    assert list(hood.snapshot()) == ["control"]


def test_a_runtime_is_passed_through_and_a_missing_one_fails(docker):
    runtimes = []

    def look(_):
        runtimes.append(
            docker_says("inspect", "-f", "{{.HostConfig.Runtime}}", *containers(docker))
        )

    def call(runtime):
        docker.policy({"who": "*", "sandbox": {"runtime": runtime}})
        return conversation.call("echo; sleep 0.5; echo 1 > a", on_stdout=look)

    conversation = docker.conversation(
        policy=docker.policy({"who": "*", "sandbox": {"runtime": "io.containerd.runc.v2"}})
    )
    assert (call("io.containerd.runc.v2").outcome, runtimes) == (
        "applied",
        ["io.containerd.runc.v2"],
    )
    result = call("absent")
    assert (result.exit_code, "has no runtime absent" in result.message) == (125, True)


def test_an_image_is_pulled_with_a_bar_and_needs_nothing_in_it(docker, net):
    settings = {
        "Env": ["PATH=/bin", f"FROM_IMAGE={(mark := secrets.token_hex(4))}"],
        "Entrypoint": ["/absent"],
        "User": "12345",
        "Volumes": {"/data": {}},
    }
    name = f"{net.server(handler=registry_of(bare_layer(docker.base), settings)).place}/bare:1"
    command = [*FUMEHOOD[1:], "exec", "--image", name, "hello", "a"]
    try:
        with pexpect.spawn(FUMEHOOD[0], command, timeout=60, encoding="utf-8") as terminal:
            terminal.expect(["pulling the image 127"])
            terminal.expect(r"━.*\d/\d.*B")
            terminal.expect(f"{mark} written")
            terminal.expect(pexpect.EOF)
        assert (terminal.exitstatus, list(docker.snapshot())) == (0, ["a"])
        assert docker.ok(["hello", "/data/a"], image=name) == f"{mark} refused\n"
    finally:
        subprocess.run(["docker", "rmi", name], capture_output=True)
    done = docker.cli("exec", "--image", f"{name}-absent", "true")
    assert (done.returncode, "could not get the image" in done.stderr) == (125, True)


def test_a_daemon_that_shares_no_file_with_us(docker, net, monkeypatch):
    script = """set -e; cd ../private; mkdir ws; cd ws; export FUMEHOOD_HOME=$PWD/../state
    echo 1 > a; echo CANARY > .env; mkdir .aws; echo CANARY > .aws/key; echo SENT > b
    "$@" exec --policy $POLICY sh -c "cat .env .aws/*; curl -s $URL >> a; rm b; echo kept > ~/x"
    cat a; ls; "$@" exec sh -c 'cat ~/x'; "$@" undo; cat a
    "$@" gc --keep-days 0; "$@" exec sh -c 'ls ~'; readlink ../state/homes/*/volume"""
    (docker.base / "private").mkdir()
    monkeypatch.setenv("POLICY", str(net.allowing()))
    monkeypatch.setenv("URL", net.plain.url)
    with Afar() as afar:
        prefix = [*with_tmpfs(docker.base / "private", 1 << 26), "sh", "-c", script, "sh"]
        done = docker.cli(prefix=prefix, env=os.environ | {"DOCKER_HOST": afar.url})
    *lines, home = done.stdout.splitlines()
    label = docker_says("volume", "inspect", "-f", '{{index .Labels "fumehood.state"}}', home)
    left = docker_says("volume", "ls", "-q", "--filter", f"label=fumehood.state={label}").split()
    docker_says("volume", "rm", *left)
    assert (lines, left) == (["1", '{"ok": 0}a', "kept", "1"], [home]), done.stderr
    assert (b"SENT" in afar.sent, b"CANARY" in afar.sent) == (True, False)


def test_a_name_that_docker_would_change_is_still_hidden(docker):
    folder = os.fsdecode(b"\xff")
    docker.write({f"{folder}/.env": "CANARY", f"{folder}/a": "ok"})
    assert docker.ok("cat */.env */a") == "ok"


@pytest.mark.as_root
def test_doctor_prints_the_table_and_pulls_nothing_unasked(docker, monkeypatch):
    monkeypatch.delenv("FUMEHOOD_BACKEND")
    monkeypatch.setenv("FUMEHOOD_IMAGE", "127.0.0.1:1/absent")
    done = docker.cli("doctor", "--full")
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert (done.returncode, "read a hidden file stopped stopped" in rows) == (0, True), done.stdout
    assert "the image 127.0.0.1:1/absent has not been pulled" in done.stdout


def test_an_image_whose_links_would_lead_a_mount_astray_is_refused(docker):
    layer = bare_layer(docker.base, links={"run/fumehood": "/etc"})
    image = docker_says("import", "-", input=layer)
    try:
        result = docker.call(["/bin/hello", "a"], image=image)
    finally:
        docker_says("rmi", image)
    assert (result.exit_code, "the image has a link at /run/fumehood" in result.message) == (
        125,
        True,
    )


def test_a_link_to_a_file_that_was_sent_in_anothers_place_has_that_content(docker, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_STAGE", "copy")
    docker.repository({"a": "1"})
    docker.git("config", "http.extraheader", "CANARY")
    assert docker.ok("ln .git/config z; cat z") == docker.read("z") != ""


def test_a_sweep_waits_for_a_daemon_that_is_away_and_spares_the_living(docker):
    living = docker.conversation()
    (ours,) = docker.state.glob("containers/*")
    dead = shutil.copytree(ours, ours.with_name("fumehood-scratch-dead"))
    settings = (dead / "daemon-1.json").read_text()
    (dead / "daemon-1.json").write_text(json.dumps({"DOCKER_HOST": f"unix://{docker.base}/away"}))
    docker.records()
    (dead / "daemon-1.json").write_text(settings)
    docker.records()
    assert dead.exists()
    os.utime(dead / "tried", (0, 0))
    docker.records()
    assert (list(docker.state.glob("containers/*")), living.call("true").exit_code) == ([ours], 0)
