"""When a command lacks a file of the host, the summary has one rule with which it then works."""

import socket
import subprocess

import pytest
import yaml

from tests.support import write


def with_the_offered_rule(hood, result):
    (fix,) = {denial.fix for denial in result.denials}
    return hood.policy(yaml.safe_load(fix.partition("with the rule ")[2]))


@pytest.fixture
def tools(hood, monkeypatch):
    """Programs on PATH that need what lies elsewhere in the home folder."""
    files = {
        "bin/wrapper": f"#!/bin/sh\nexec {hood.home}/app/bin/app\n",
        "bin/script": f"#!{hood.home}/app/bin/app\n",
        "app/bin/app": f"#!/bin/sh\ncat {hood.home}/app/share/text\n",
        "app/share/text": "ok\n",
        "one.c": 'const char *one(void) { return "ok"; }',
        "main.c": "#include <stdio.h>\nconst char *one(void);\nint main() { puts(one()); }",
    }
    write(hood.home, files | {f"data/{name}": "ok\n" for name in "abc"} | {"note": "ok\n"})
    build = "mkdir libs; chmod +x bin/* app/bin/*; cc -shared -o libs/libone.so one.c; "
    build += "cc -o bin/linked main.c -Llibs -lone -Wl,-rpath,$PWD/libs"
    subprocess.run(["sh", "-ec", build], cwd=hood.home, check=True)
    monkeypatch.setenv("PATH", f"{hood.home}/bin:/usr/bin:/bin")


def test_the_offered_rule_is_enough(hood, tools):
    for command, patterns in {
        "wrapper": '["~/app/**"]',
        "script": '["~/app/**"]',
        "linked": '["~/libs/**"]',
        "cd ~/data && cat a": '["~/data/**"]',
        "cat ~/data/a ~/data/b ~/data/c ~/note": '["~/data/**", "~/note"]',
    }.items():
        result = hood.call(command)
        assert f"{{read: {patterns}}}" in result.summary(), (command, result.stderr)
        assert hood.ok(command, policy=with_the_offered_rule(hood, result)).startswith("ok\n")


def test_no_rule_is_offered_for_what_was_shown_or_what_no_rule_can_show(hood):
    assert hood.call("cat /etc/os-release /usr/bin/env /etc/none >/dev/null").denials == ()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{hood.home}/s")
        result = hood.call("ls ~/s /sys/class")
    assert {d.target: d.fix for d in result.denials} == {"~/s": "", "/sys/class": ""}
