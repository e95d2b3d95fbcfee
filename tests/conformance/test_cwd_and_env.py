"""A request's working directory and variables."""

import json

from fumehood.runtime.gate import Request
from fumehood.sandbox import Streams


def run(conversation, command, **fields):
    return conversation.submit(Request(command, Streams(), 60, **fields))


def test_a_command_starts_where_it_is_told_or_not_at_all(backend):
    hood = backend
    hood.write({"a b/file": ""})
    (hood.base / "outside").mkdir()
    conversation = hood.conversation()
    made = run(conversation, "pwd; touch new; mkdir /tmp/own", cwd="a b")
    assert (made.stdout.decode(), hood.read("a b/new")) == (f"{hood.ws}/a b\n", "")
    assert run(conversation, ["printenv", "PWD"], cwd="/tmp/own").stdout == b"/tmp/own\n"
    assert run(conversation, ["pwd"]).stdout.decode() == f"{hood.ws}\n"
    for cwd, live in [("gone", False), ("a b/file", True), ("../outside", False)]:
        failed = run(conversation, f"touch {hood.ws}/ran", cwd=cwd, live=live)
        assert (failed.outcome, (hood.ws / "ran").exists()) == ("failed", False)
        assert "the sandbox has no folder" in failed.message
    assert run(conversation, "exit 125", cwd="a b").outcome == "applied"


def test_variables_arrive_as_given_and_for_that_call_alone(backend):
    backend.write({"bin/tool": "#!/bin/sh\necho own", "folder/file": ""})
    (backend.ws / "bin/tool").chmod(0o755)
    conversation = backend.conversation()
    env = {"ODD": "a 'b' \"$(c)\"\n=", "PATH": f"/usr/bin:{backend.ws}/bin", "HOME": "/tmp"}
    shown = run(conversation, ["printenv", *env], env=env).stdout.decode()
    assert shown == "".join(f"{value}\n" for value in env.values())
    assert run(conversation, ["tool"], env=env).stdout == b"own\n"
    assert run(conversation, ["printenv", "ODD"]).status == 1
    rename = ["/usr/bin/python3", "-c", "import os; os.rename('folder', 'moved')"]
    assert run(conversation, rename, env={"LD_PRELOAD": "libm.so.6"}).status == 0


def test_a_service_has_them_too(hood):
    hood.write({"site/page": "served"})
    conversation = hood.conversation()
    line, services = "python3 -m http.server $PORT", conversation.services
    assert services.start("web", line, port=8123, cwd="site", env={"PORT": "8123"}).exit_code == 0
    assert conversation.call("curl -s localhost:8123/page").stdout == b"served"
    assert "has no folder" in services.start("other", line, cwd="gone").message


def test_run_rules_judge_them_as_cd_and_export(hood):
    hood.write({"sub/file": "", "other/file": ""})
    only = hood.policy({"who": "agent", "only": {"run": ["ls", "cd sub", "export CI=*"]}})
    conversation = hood.conversation(policy=only)
    allowed = run(conversation, "ls", cwd=f"{hood.ws}/sub", env={"CI": "1", "TERM": "dumb"})
    assert allowed.stdout == b"file\n"
    for fields, target in [
        ({"cwd": "sub/../other"}, "cd other"),
        ({"env": {"PATH": "."}}, "export PATH=."),
        ({"env": {"LD_PRELOAD": "x.so"}}, "export LD_PRELOAD=x.so"),
    ]:
        assert [denial.target for denial in run(conversation, "ls", **fields).denials] == [target]

    denying = hood.conversation(policy=hood.policy({"who": "agent", "deny": {"run": ["touch"]}}))
    assert run(denying, "true", env={"CI": "1"}).exit_code == 0
    held = run(denying, "true", env={"BASH_ENV": "$(touch made)"})
    assert hood.records().question(held.question).command == "export BASH_ENV='$(touch made)'; true"


def test_the_log_shows_them_but_no_secret(hood):
    hood.write({"sub/file": ""})
    env = {"MODE": "a b", "API_KEY": "not-for-the-log"}
    result = run(hood.conversation(), 'test "${#API_KEY}" = 15', cwd="sub", env=env)
    log = (hood.state / "audit.jsonl").read_text()
    assert result.exit_code == 0
    assert "not-for-the-log" not in log
    command = json.loads(log.splitlines()[0])["command"]
    assert command.startswith("cd sub; export MODE='a b' API_KEY='[hidden:")


def test_a_skills_script_is_not_looked_up_from_another_folder(hood):
    hood.write({"sub/scripts/x.sh": "echo workspace"})
    conversation = hood.conversation(skill=hood.skill(files={"scripts/x.sh": "echo skill"}))
    said = [run(conversation, "sh scripts/x.sh", cwd=cwd).stdout for cwd in (".", "sub")]
    assert said == [b"skill\n", b"workspace\n"]


def test_bad_ones_are_refused(hood):
    conversation = hood.conversation()
    for fields, why in [
        ({"env": {"BASH_FUNC_ls%%": "() { :; }"}}, "not a variable's name"),
        ({"env": {"fumehood_by": "x"}}, "reserved"),
        ({"env": {"A": 1}}, "valid text"),
        ({"env": {"A": "\0"}}, "NUL"),
        ({"env": {"A": "x" * 200_000}}, "128 KiB"),
        ({"cwd": "a\0"}, "NUL"),
        ({"cwd": "a" * 5000}, "4,095 bytes"),
    ]:
        result = run(conversation, "true", **fields)
        assert (result.outcome, why in result.message) == ("invalid", True), result.message
