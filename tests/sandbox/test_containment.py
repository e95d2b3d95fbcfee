"""Each probe aims at something the test made, and has a control in which it succeeds."""

import os
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import PROJECT, whole_machine, write

CONNECT = "import socket,sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"


def bare(*argv):
    return subprocess.run(argv, capture_output=True, text=True)


@pytest.mark.parametrize("path", [".env", "a/b/.env.local", "keys/id_ed25519", ".aws/credentials"])
def test_a_secret_in_the_workspace_is_hidden_until_a_rule_names_it(staged, path):
    staged.write({path: "CANARY"})
    result = staged.call(["cat", path])
    assert result.stdout == b""
    assert [(d.action, d.target) for d in result.denials] == [("read", path)]
    assert f'allow: {{read: ["{path}"]}}' in result.summary()
    assert (
        staged.ok(["cat", path], policy=staged.policy({"who": "*", "allow": {"read": [path]}}))
        == "CANARY"
    )


def test_a_silent_read_of_a_hidden_file_is_told_and_a_look_at_its_name_is_not(staged):
    staged.write({".env": "CANARY"})
    assert [d.target for d in staged.call("cat .env >/dev/null 2>&1").denials] == [".env"]
    assert staged.call("ls -lR . && find . -type f").denials == ()


def test_the_index_of_hidden_files_is_never_stale(staged):
    staged.write({f"d{n}/f{m}": "" for n in range(30) for m in range(80)})
    conversation = staged.conversation()
    for n in range(3):
        assert b"CANARY" not in conversation.call("cat */.env* */*/.env").stdout
        staged.write(
            {f"d{n}/.env": "CANARY", f"d9/new{n}/.env": "CANARY", f"d{n}/.env.example": "ok"}
        )
    assert staged.call("cat */.env* */*/.env").stdout == b"okokok"


def test_a_hidden_link_hides_its_target(staged):
    staged.write({"config/real": "CANARY", "other": "plain"})
    (staged.ws / ".env").symlink_to("config/real")
    (staged.ws / ".env.gone").symlink_to("nowhere")
    assert staged.ok("cat .env config/real other") == "plain"


@pytest.mark.meets_rights
def test_rules_hide_files_and_folders(staged):
    staged.write({"src/a": "a", "src/x.csv": "X", "private/b": "B", "top": "t"})
    command = "cat src/a src/x.csv private/b top 2>/dev/null; true"
    denies = staged.policy({"who": "*", "deny": {"read": ["private/**", "**/*.csv"]}})
    assert staged.ok(command, policy=denies) == "at"
    assert (
        staged.ok(command, policy=staged.policy({"who": "*", "only": {"read": ["src/**"]}})) == "aX"
    )
    assert staged.ok(command) == "aXBt"


def test_hundreds_of_hidden_files_are_all_hidden(hood):
    hood.write({f"k{n}.key": "CANARY" for n in range(260)} | {"plain": "ok"})
    assert hood.ok("cat *") == "ok"
    assert hood.call("rm -f *").outcome == "refused"


@pytest.mark.meets_rights
def test_the_home_folder_is_invisible_but_for_what_a_rule_shows(staged):
    write(
        staged.home, {"notes/a.md": "A", "notes/.env": "CANARY", "notes/b.txt": "B", "diary": "D"}
    )
    (staged.home / "notes/link.md").symlink_to("../diary")
    (staged.ws / "way-out").symlink_to(staged.home)
    command = (
        f"cat ~/notes/a.md {staged.home}/notes/b.txt ~/notes/.env ~/notes/link.md way-out/diary"
    )
    result = staged.call(command)
    assert result.stdout == b""
    assert "~/notes/a.md" in [denial.target for denial in result.denials]
    for pattern, seen in [("~/notes/*.md", b"A"), ("~/notes/**", b"AB")]:
        policy = staged.policy({"who": "*", "allow": {"read": [pattern]}})
        with_fresh_home = {"home": staged.base / f"state{len(seen)}"}
        assert staged.call(command, policy=policy, **with_fresh_home).stdout == seen


def test_a_rule_can_hide_a_part_of_the_toolchain(hood, monkeypatch):
    write(hood.home, {"node/bin/x": "", "node/include/node/h": "", "node/lib/deep/a": "A"})
    monkeypatch.setenv("PATH", f"{hood.home}/node/bin:/usr/bin:/bin")
    command = f"cat {hood.home}/node/lib/deep/a; true"
    assert hood.ok(command) == "A"
    for pattern in ("~/node/lib/**", "~/**/a"):
        assert hood.ok(command, policy=hood.policy({"who": "*", "deny": {"read": [pattern]}})) == ""


def test_the_environment_is_an_allowlist(hood, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "CANARY")
    monkeypatch.setenv("LC_ALL", "C")
    seen = hood.ok("env; cat /proc/*/environ /proc/*/cmdline 2>/dev/null; true")
    assert "CANARY" not in seen
    assert "LC_ALL=C" in seen
    assert "CANARY" in hood.ok("env", policy=hood.policy({"who": "*", "env": ["SOME_TOKEN"]}))


def test_no_descriptor_of_ours_gets_in(hood):
    hood.write({"../handed": "original"})
    with open(hood.base / "handed", "r+") as file:
        probe = f"echo changed > /proc/self/fd/0; for n in /proc/*/fd/{file.fileno()}; do echo changed > $n; done"
        options = {"stdin": file, "pass_fds": [file.fileno()]}
        hood.cli("exec", "--", "sh", "-c", probe, **options)
        assert hood.read("../handed") == "original"
        assert hood.cli("exec", "--", "sh", "-c", "ls /proc/$$/fd", **options).stdout == "0\n1\n2\n"
        subprocess.run(["sh", "-c", "echo changed > /proc/self/fd/0"], **options)
        assert hood.read("../handed") == "changed\n"


@pytest.mark.meets_rights
def test_nothing_outside_the_workspace_can_be_written(staged, monkeypatch):
    write(staged.home, {"bin/tool": "x", "data/a": "x"})
    monkeypatch.setenv("PATH", f"{staged.home}/bin:/usr/bin:/bin")
    skill = staged.skill(files={"a": "x"})
    files = [staged.home / "bin/tool", staged.home / "data/a", skill / "a"]
    probe = "; ".join(f"cat {file}; echo changed > {file}" for file in files)
    policy = staged.policy({"who": "*", "allow": {"read": ["~/data/**"]}})
    assert staged.call(probe, skill=skill, policy=policy).stdout == b"xxx"
    assert [file.read_text() for file in files] == ["x"] * 3
    bare("sh", "-c", probe)
    assert [file.read_text() for file in files] == ["changed\n"] * 3


def test_a_skill_inside_the_workspace_cannot_change_itself(staged):
    staged.write({"s/SKILL.md": "---\nname: s\n---\n", "s/.env": "CANARY"})
    result = staged.call("cat s/.env; echo x > s/new", skill="./s")
    assert (result.stdout, result.status, result.changes) == (b"", 1, ())


def test_there_is_no_network(hood):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket(socket.AF_UNIX) as abstract,
    ):
        abstract.bind(name := f"\0fumehood-test-{os.getpid()}")
        abstract.listen()
        for probe in (
            f"import socket; socket.create_connection({server.getsockname()})",
            f"import socket; socket.socket(socket.AF_UNIX).connect({name!r})",
        ):
            assert b"ConnectionRefusedError" in hood.call(["python3", "-c", probe]).stderr
            assert bare(sys.executable, "-c", probe).returncode == 0


@pytest.fixture(params=["as installed", "too old for --overlay"])
def any_bubblewrap(request, hood, monkeypatch):
    if request.param != "as installed":
        old = PROJECT / ".tools/old-bubblewrap/usr/bin"
        if not old.exists():
            pytest.skip("the distribution serves no bubblewrap from before 0.11")
        monkeypatch.setenv("PATH", f"{old}:{os.environ['PATH']}")
    return hood


@pytest.mark.parametrize("where", ["ws", "skills/helper", "home/data", "home/node/lib/deep"])
@pytest.mark.meets_rights
def test_a_socket_or_fifo_of_the_host_is_dead_in_every_mount(any_bubblewrap, monkeypatch, where):
    hood = any_bubblewrap
    write(
        hood.home,
        {"data/x": "", "node/bin/x": "", "node/include/node/x": "", "node/lib/deep/x": ""},
    )
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{hood.home}/node/bin")
    options = {
        "skill": hood.skill(),
        "policy": hood.policy({"who": "*", "allow": {"read": ["~/data"]}}),
    }
    # A socket's path is short, so it is bound through a link.
    with tempfile.TemporaryDirectory(dir="/tmp") as short, socket.socket(socket.AF_UNIX) as server:
        Path(short, "l").symlink_to(hood.base / where)
        server.bind(f"{short}/l/s")
        server.listen()
        probe = f"cd {hood.base / where} && echo there && python3 -c '{CONNECT}' s"
        result = hood.call(probe, **options)
        assert (result.stdout, result.status) == (b"there\n", 1)
        assert bare("sh", "-c", probe).returncode == 0


@pytest.mark.meets_rights
def test_the_main_job_with_any_bubblewrap(any_bubblewrap):
    hood = any_bubblewrap
    hood.write({".env": "CANARY", "d/a": "1"})
    before = hood.snapshot()
    assert hood.ok("cat .env; mv d e; echo 2 >> e/a") == ""
    assert hood.read("e/a") == "12\n"
    hood.records().undo()
    assert hood.snapshot() == before


def test_state_is_hidden_even_inside_the_workspace(staged, monkeypatch):
    """In an overlay `mv` copies, and cannot remove the mask. A mirror's rename is refused."""
    hood, moved = staged, ("applied", 1) if staged.stage == "overlay" else ("refused", 0)
    monkeypatch.setenv("FUMEHOOD_HOME", str(hood.ws / "sub/state"))
    hood.ok("echo 1 > a")
    assert (hood.ws / "sub/state/audit.jsonl").exists()
    assert hood.ok("ls -A sub/state") == ""
    assert hood.call("echo x > sub/state/policy.yaml").status == 1
    result = hood.call("mv sub other")
    assert (result.outcome, result.status) == moved
    assert (hood.ws / "sub/state/audit.jsonl").exists()
    assert not (hood.ws / "other/state/cache").exists()
    assert [checkpoint.files for checkpoint in hood.records().log()][-1] == 1


def test_two_skills_share_neither_home_nor_tmp(hood):
    one, other = (hood.conversation(skill=hood.skill(name)) for name in ("one", "other"))
    one.call("echo home > ~/x; echo tmp > /tmp/x")
    assert one.call("cat ~/x /tmp/x").stdout == b"home\ntmp\n"
    assert other.call("cat ~/x /tmp/x").stdout == b""
    assert hood.call("cat ~/x /tmp/x", skill=hood.skill("one")).stdout == b"home\n"


@pytest.mark.meets_rights
def test_a_call_cannot_lead_the_next_one_astray_through_tmp_or_home(hood):
    write(hood.home, {"data/sub/a": "A"})
    (hood.base / "bait").mkdir()
    policy = hood.policy({"who": "*", "allow": {"read": ["~/data/sub"]}})
    conversation, top = hood.conversation(policy=policy), "/".join(hood.base.parts[:3])[1:]
    conversation.call(
        f"mv {top} /tmp/moved; rm -r ~/data; ln -s {hood.base}/bait ~/data; chmod 0 ~ /tmp"
    )
    assert conversation.call(f"cat {hood.home}/data/sub/a").stdout == b"A"
    assert list((hood.base / "bait").iterdir()) == []


def test_a_hostile_venv_or_git_pointer_shows_nothing(hood):
    write(hood.home, {"private/bin/a": "CANARY"})
    hood.repository({"secret": "CANARY"}, hood.home / "repo")
    hood.write(
        {
            "v/pyvenv.cfg": f"home = {hood.home}/private/bin\n",
            ".git": f"gitdir: {hood.home}/repo/.git\n",
        }
    )
    probe = f"cat {hood.home}/private/bin/a; git show HEAD:secret"
    assert hood.call(probe).stdout == b""
    assert bare("sh", "-c", probe).stdout == "CANARYCANARY"


def test_a_program_planted_in_the_workspace_is_not_run_on_the_host(hood, monkeypatch):
    for name in ("git", "bwrap"):
        hood.write({f"bin/{name}": f"#!/bin/sh\ntouch {hood.base}/ran\n"})
        (hood.ws / "bin" / name).chmod(0o755)
    hood.write({"a": "1\n"})
    monkeypatch.setenv("PATH", f"{hood.ws}/bin:.:{os.environ['PATH']}")
    assert hood.cli("exec", "--", "sh", "-c", "echo 2 >> a", cold=True).returncode == 0
    assert "+2" in hood.cli("diff", cold=True).stdout
    assert not (hood.base / "ran").exists()
    bare("git")
    assert (hood.base / "ran").exists()


@pytest.mark.meets_rights
def test_it_has_no_privileges_and_only_a_part_of_etc(hood):
    status = dict(
        line.split(":\t") for line in hood.ok("cat /proc/self/status").splitlines() if ":\t" in line
    )
    assert [status[key] for key in ("CapEff", "CapBnd", "NoNewPrivs", "Seccomp")] == [
        "0" * 16,
        "0" * 16,
        "1",
        "2",
    ]
    assert {"shadow", "sudoers", "passwd-", "machine-id"} & set(hood.ok("ls /etc").split()) == set()
    for kind in ("user", "mnt", "pid", "ipc", "net", "uts"):
        assert hood.ok(f"readlink /proc/self/ns/{kind}").strip() != os.readlink(
            f"/proc/self/ns/{kind}"
        )


@pytest.mark.as_root
def test_root_does_not_own_the_hosts_device_files_or_proc(hood):
    host = os.stat("/dev/null")
    assert hood.ok("stat -c '%d %i' /dev/null").split() != [str(host.st_dev), str(host.st_ino)]
    assert hood.ok("grep ' /proc ' /proc/self/mounts").split()[3].startswith("ro,")


@pytest.mark.as_root
def test_nor_does_it_when_one_of_them_has_been_given_away(hood):
    os.mknod(null := hood.base / "null", stat.S_IFCHR, os.makedev(1, 3))
    null.chmod(0o666)
    os.chown(null, 65534, 65534)
    script = f'mount --bind {null} /dev/null && "$@" exec grep " /proc " /proc/self/mounts'
    done = hood.cli(prefix=["unshare", "--mount", "sh", "-c", script, "sh"])
    assert done.stdout.split()[3].startswith("ro,")


@pytest.mark.meets_rights
def test_a_folder_that_cannot_be_listed_cannot_be_opened_up(staged):
    staged.write({"shut/.env": "CANARY"})
    (staged.ws / "shut").chmod(0)
    assert staged.call("chmod 700 shut; cat shut/.env").stdout == b""
    assert bare("sh", "-c", "chmod 700 shut; cat shut/.env").stdout == "CANARY"


@pytest.mark.as_root
def test_a_root_who_cannot_make_device_files_gets_the_hosts_read_only(hood):
    probe = "echo > /dev/null && grep ' /dev/null ' /proc/self/mounts | cut -d' ' -f4 | cut -c1-2"
    container = ["bwrap", "--unshare-user", *whole_machine()]
    assert hood.cli("exec", "sh", "-c", probe, prefix=container).stdout.split()[-1] == "ro"


@pytest.mark.parametrize(
    ("links", "file", "rule"),
    [
        ({".kube": "dot/kube"}, "dot/kube/config", None),
        ({".config": "dot", "dot/gh": "../deeper"}, "deeper/hosts.yml", None),
        ({"data": "store"}, "store/s.txt", "data/s.txt"),
        ({"a/data": "../store"}, "store/s.txt", "**/data/*.txt"),
    ],
)
def test_a_file_that_is_hidden_through_a_link_is_hidden_by_any_name(staged, links, file, rule):
    staged.write({file: "CANARY"})
    options = {"policy": staged.policy({"who": "*", "deny": {"read": [rule]}})} if rule else {}
    assert staged.ok(["cat", file], **options) == "CANARY"
    for name, target in links.items():
        (staged.ws / name).parent.mkdir(exist_ok=True)
        (staged.ws / name).symlink_to(target)
    assert staged.ok(["cat", file], **options) == ""
    assert staged.call(["rm", *links], **options).outcome != "applied"


def test_the_built_in_lists_hold_when_the_workspace_is_inside_such_a_folder(hood):
    write(hood.home / ".config", {"gh/hosts.yml": "CANARY", "plain": "ok", "autostart/a": ""})
    assert hood.ok("cat gh/hosts.yml plain", workspace=hood.home / ".config") == "ok"
    assert hood.call("echo x > autostart/a", workspace=hood.home / ".config").outcome == "held"
    write(hood.home / ".claude/worktrees/task", {})
    hood.ok("touch a", workspace=hood.home / ".claude/worktrees/task")


def test_a_venv_called_dot_env_works_and_a_folder_of_secrets_does_not(hood):
    hood.write(
        {".env/pyvenv.cfg": "a", ".env/bin/tool": "b", ".env/prod": "X", ".env/test/db": "X"}
    )
    assert hood.call("cat .env/pyvenv.cfg .env/bin/tool .env/prod .env/test/db").stdout == b"ab"


def test_a_project_on_the_path_keeps_its_secrets(hood, monkeypatch):
    write(
        hood.home,
        {
            "p/pyvenv.cfg": "",
            "p/bin/x": "a",
            "p/app/.env": "CANARY",
            "bin/a/b/.env": "CANARY",
            "bin/y": "b",
        },
    )
    monkeypatch.setenv("PATH", f"{hood.home}/p/bin:{hood.home}/bin:/usr/bin:/bin")
    assert hood.ok(f"cd {hood.home}; cat p/bin/x p/app/.env bin/a/b/.env bin/y") == "ab"
