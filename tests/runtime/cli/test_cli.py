import json
import os
import re
import subprocess
import sys

import pytest

import fumehood
from support import PROJECT, in_thread, write

TOUCH = ("--", "touch", "a")
BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 20))


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (("exec", "--policy", "../broken", *TOUCH), 78, "broken:2: this is not valid YAML"),
        (("exec", "--policy", "../bomb", *TOUCH), 78, "counting aliases"),
        (("exec", "--policy", "../unknown", *TOUCH), 78, "unknown:2: unknown key 'rulez'"),
        (("exec", "--policy", "../absent", *TOUCH), 78, "cannot read this policy"),
        (("exec", "--skill", "absent", *TOUCH), 78, "no skill called 'absent'"),
        (("exec", "--skill", "./absent", *TOUCH), 78, "no such folder"),
        (("exec", "--skill", "..", *TOUCH), 78, "no SKILL.md"),
        (("exec", "-C", "absent", *TOUCH), 78, "cannot be opened"),
        (("exec", "-C", "/", *TOUCH), 125, "cannot be shown"),
        (("exec", "--result", "absent/r.json", *TOUCH), 78, "cannot be written"),
        (("exec", "--timeout", "nan", *TOUCH), 78, "time limit"),
        (("exec", "--backend", "docker", *TOUCH), 125, "Docker cannot be reached"),
        (("exec", "--", "no-such-program"), 127, "no-such-program: command not found"),
        (("exec",), 2, "Missing argument"),
        (("run", "task"), 78, "name a model"),
        (("run", "--model", "openai:m", "task"), 78, "OPENAI_API_KEY is not set"),
        (("run", "--model", "openai:m", "--base-url", "nonsense", "task"), 78, "base URL"),
        (("approvals", "allow", "'*"), 78, "no question"),
        (("grants", "forget", "abc"), 78, "no grant"),
        (("diff",), 78, "no checkpoint"),
        (("policy", "check", "../unknown"), 78, "unknown:2"),
        (("policy", "explain", "nobody", "read", "a"), 78, "not a subject"),
        (("policy", "explain", "agent", "fly", "a"), 78, "not an action"),
    ],
)
def test_bad_input_gets_its_code_and_a_sentence(hood, arguments, code, cause):
    write(
        hood.base,
        {"broken": "version: 1\nrules: [a,\n  b", "bomb": BOMB, "unknown": "version: 1\nrulez: []"},
    )
    done = hood.cli(*arguments)
    assert (done.returncode, done.stdout, hood.snapshot()) == (code, "", {})
    assert cause in done.stderr


def test_the_result_tells_our_codes_from_the_commands_own(hood):
    def result(*arguments):
        done = hood.cli("exec", "--result", "/dev/stdout", *arguments)
        found = json.loads(done.stdout)
        return done.returncode, found["outcome"], found["status"]

    assert result("sh", "-c", "exit 78") == (78, "applied", 78)
    assert result("--skill", "absent", "true") == (78, "invalid", None)


def test_the_workspace_can_be_named_before_or_after_the_command(hood):
    for arguments in (("-C", hood.ws, "exec"), ("exec", "-C", hood.ws)):
        assert hood.cli(*arguments, "pwd", cwd="/").stdout == f"{hood.ws}\n"


def test_init_check_and_explain_agree_with_what_is_enforced(hood):
    assert [hood.cli("policy", "init").returncode for _ in range(2)] == [0, 78]
    with (hood.state / "policy.yaml").open("a") as file:
        file.write("  - {who: agent, deny: {write: [locked]}}\n")
    assert hood.cli("policy", "check").stdout == f"{hood.state}/policy.yaml: valid, 2 rules\n"
    skill = hood.skill()
    for who, path, verdict, outcome in [
        ("agent", "a", "allow", "applied"),
        (skill, "b", "ask", "held"),
        (skill, "locked", "deny", "refused"),
    ]:
        assert hood.json("policy", "explain", who, "write", path)["verdict"] == verdict
        assert hood.call(["touch", path], skill=None if who == "agent" else who).outcome == outcome
    assert [str(fumehood.explain("agent", "read", p).verdict) for p in ("/usr/bin/env", "~/x")] == [
        "allow",
        "deny",
    ]


def test_a_policy_can_come_through_a_pipe(hood):
    script = '"$@" policy check <(echo "version: 1") && "$@" exec --policy <(echo "{version: 1, rules: [{who: agent, ask: {write: [a]}}]}") touch a'
    assert hood.cli(prefix=["bash", "-c", script, "bash"]).returncode == 75
    assert hood.records().allow(hood.records().questions()[0].id).outcome == "applied"


def test_a_blocked_request_is_explained(hood):
    # With no rule and no answer, the name is not even looked up.
    result = hood.call(
        ["python3", "-c", "import urllib.request as u; u.urlopen('http://host.invalid/')"]
    )
    assert [(denial.action, denial.target) for denial in result.denials] == [
        ("net", "host.invalid")
    ]


def test_the_audit_log_has_intent_answer_and_outcome_in_a_chain(hood):
    hood.records().allow(hood.call("touch a", skill=hood.skill()).question)
    hood.records().undo()
    entries = hood.json("audit")
    assert [entry["event"] for entry in entries] == ["call", "outcome", "answer", "settled", "undo"]
    assert (entries[0]["chain"], entries[1]["outcome"]) == (["agent", "skill:helper"], "held")
    assert hood.records().verify_audit() == (5, entries[-1]["hash"])

    log = hood.state / "audit.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    for damaged, line in [
        ([lines[0].replace("touch", "ouch"), *lines[1:]], 1),
        (lines[:2] + lines[3:], 3),
        ([lines[0], lines[2], lines[1], *lines[3:]], 2),
        ([*lines, "junk\n"], 6),
    ]:
        log.write_text("".join(damaged))
        done = hood.cli("audit", "verify")
        assert (done.returncode, f"audit.jsonl:{line}:" in done.stderr) == (78, True)
    log.write_text("".join(lines) + lines[0][:30])  # As a crash leaves it.
    hood.ok("true")
    assert hood.records().verify_audit()[0] == 7


def test_nothing_runs_if_its_intent_cannot_be_logged(hood):
    (hood.state / "audit.jsonl").mkdir(parents=True)
    result = hood.call("touch a")
    assert (result.outcome, result.status, hood.snapshot()) == ("failed", None, {})


def test_threads_can_share_a_conversation_and_calls_leak_no_descriptors(hood):
    hood.write({".env": "x"})
    conversation = hood.conversation()
    calls = [
        in_thread(lambda n=n: conversation.call(f"echo {n} | tee f{n}; cat .env")) for n in range(6)
    ]
    assert [(r.outcome, r.stdout, len(r.denials)) for r in (call() for call in calls)] == [
        ("applied", b"%d\n" % n, 1) for n in range(6)
    ]
    conversation.close()
    counts = []
    for calls in (3, 12):
        with fumehood.Conversation() as conversation:
            for n in range(calls):
                conversation.call(f"echo {n} > a")
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[1] <= counts[0]


def test_the_api_page_names_all_of_the_api_and_its_example_runs(hood):
    page = (PROJECT / "docs/api.md").read_text()
    assert [
        name for name in fumehood.__all__ if f"`{name}" not in page or not getattr(fumehood, name)
    ] == []
    hood.write({"report.md": "#Title\n"})
    (hood.ws / "tidy").symlink_to(PROJECT / "examples/skills/tidy")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    output = subprocess.check_output([sys.executable, "-c", example], text=True)
    assert ("+# Title" in output, hood.read("report.md")) == (True, "#Title\n")
