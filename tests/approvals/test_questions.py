import json
import time
import zlib

import pytest

from fumehood import Answer, FumehoodError
from support import in_thread, until, write

LINES = "".join(f"{n}\n" for n in range(1, 10))


def test_with_no_terminal_changes_are_held_and_can_be_allowed_later(staged):
    done = staged.cli(
        "exec", "--skill", staged.skill(), "--result", "../r.json", "sh", "-c", "echo hi > a"
    )
    result = json.loads(staged.read("../r.json"))
    (question,) = staged.json("approvals", "list")
    assert (done.returncode, staged.snapshot()) == (75, {})
    assert f"fumehood approvals allow {question['id']}" in done.stderr
    assert result | {"message": ""} == {
        "version": 1,
        "id": question["call"],
        "command": "sh -c 'echo hi > a'",
        "outcome": "held",
        "status": 0,
        "changes": [{"path": "a", "change": "create", "kind": "file"}],
        "denials": [],
        "hosts": [],
        "secrets": [],
        "connections": [],
        "question": question["id"],
        "message": "",
        "notes": [],
    }
    assert question["expires"] - question["created"] == pytest.approx(7 * 86400)
    assert "+hi" in staged.cli("approvals", "show", question["id"]).stdout
    assert staged.cli("approvals", "allow", question["id"], cwd="/").returncode == 0
    assert (staged.read("a"), staged.json("approvals", "list")) == ("hi\n", [])
    staged.records().undo()
    assert (staged.cli("approvals", "allow", question["id"]).returncode, staged.snapshot()) == (
        77,
        {},
    )


@pytest.mark.parametrize(("answer", "code", "files"), [("allow", 0, ["a"]), ("deny", 77, [])])
def test_a_waiting_call_takes_an_answer_from_elsewhere(hood, answer, code, files):
    process = hood.start("exec", "--skill", hood.skill(), "--wait", 60, "touch", "a")
    (question,) = until(hood.records().questions)
    assert (
        hood.cli("approvals", answer, question.id, *["--why", "not today"] * bool(code)).returncode
        == 0
    )
    assert (process.wait(), list(hood.snapshot())) == (code, files)
    assert ("not today" in process.stderr.read()) == bool(code)


def test_the_first_answer_wins(hood):
    question = hood.call("echo x >> a", skill=hood.skill()).question
    answerers = [
        hood.start("approvals", verb, question, cold=False) for verb in ("allow", "deny") * 3
    ]
    codes = [process.wait() for process in answerers]
    assert sorted(codes) == [0, 77, 77, 77, 77, 77]
    assert hood.snapshot() == ({} if codes.index(0) % 2 else {"a": ("file", 0o644, b"x\n")})


def test_a_question_expires_as_a_refusal(hood, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_EXPIRY_DAYS", str(0.3 / 86400))
    result = hood.call("touch a", skill=hood.skill(), wait=60)
    assert (result.outcome, "expired" in result.message) == ("refused", True)
    with pytest.raises(FumehoodError, match="it was expired"):
        hood.records().allow(result.question)
    assert (hood.records().questions(), hood.snapshot()) == ([], {})


def test_always_grants_the_shown_pattern_to_that_content_in_that_workspace(hood):
    skill, records = hood.skill(), hood.records()
    write(hood.base / "other", {})
    question = hood.call("mkdir docs; touch docs/a.md", skill=skill).question
    assert "always: write docs/*.md" in hood.cli("approvals", "show", question).stdout
    records.allow(question, always=True)
    hood.ok("touch docs/b.md", skill=skill)
    for script in (
        "touch docs/c.py",
        "touch b.md",
        "mkdir docs/d; touch docs/d/a.md",
        "rm docs/a.md",
        "touch docs/AGENTS.md",
    ):
        assert hood.call(script, skill=skill).outcome == "held"
    assert (
        hood.call("mkdir docs; touch docs/b.md", skill=skill, workspace=hood.base / "other").outcome
        == "held"
    )
    denies = hood.policy({"who": "*", "deny": {"write": ["docs/**"]}})
    assert hood.call("touch docs/e.md", skill=skill, policy=denies).outcome == "refused"
    write(skill, {"extra": ""})
    assert hood.call("touch docs/f.md", skill=skill).outcome == "held"
    (skill / "extra").unlink()
    hood.ok("touch docs/g.md", skill=skill)
    (grant,) = hood.json("grants", "list")
    assert hood.cli("grants", "forget", grant["id"]).returncode == 0
    assert hood.call("touch docs/h.md", skill=skill).outcome == "held"


def test_what_the_host_obeys_is_only_ever_allowed_once(hood):
    result = hood.records().allow(hood.call("echo 1 >> .envrc").question, always=True)
    assert (result.outcome, hood.records().grants()) == ("applied", [])
    assert hood.call("echo 2 >> .envrc").outcome == "held"


def test_one_always_lets_three_like_questions_go_on(hood):
    skill, records = hood.skill(), hood.records()
    unlike = hood.call("touch other", skill=skill).question
    calls = [
        hood.start(
            "exec", "--skill", skill, "--wait", 60, "sh", "-c", f"mkdir -p out; touch out/{n}.txt"
        )
        for n in range(3)
    ]
    until(lambda: len(records.questions()) == 4)
    records.allow(records.questions()[-1].id, always=True)
    assert [process.wait() for process in calls] == [0, 0, 0]
    assert (len(list(hood.ws.glob("out/*"))), [q.id for q in records.questions()]) == (3, [unlike])


def test_each_part_of_a_line_is_judged_and_granted(hood):
    hood.repository({"x/a": ""})
    asked = []

    def always(question, *_):
        asked.append([str(scope) for scope in question.offers])
        return Answer(allow=True, always=True)

    options = {"policy": hood.policy({"who": "*", "ask": {"run": ["*"]}}), "ask": always}
    for line in ("cd x", "git status", "cd x && git status -s", "git status; git log"):
        hood.ok(line, **options)
    hood.ok(["sh", "-c", "cd x && git status"], **options)
    assert asked == [["run cd *"], ["run git status *"], ["run git log *"]]


@pytest.mark.parametrize(
    ("line", "patterns"),
    [
        ("cat <<END\nTOKEN123\nEND", ["run cat *"]),
        ("python3 - <<END\n'TOKEN123'\nEND", []),
        ("echo TOKEN123", ["run echo *"]),
    ],
)
def test_a_grant_never_holds_a_commands_text(hood, line, patterns):
    policy = hood.policy({"who": "*", "ask": {"run": ["*"]}})
    hood.ok(line, policy=policy, ask=lambda *_: Answer(allow=True, always=True))
    assert [grant["pattern"] for grant in hood.json("grants", "list")] == patterns


def test_a_command_with_nobody_to_ask_is_refused_and_a_later_yes_is_good_once(hood):
    policy, records = hood.policy({"who": "*", "ask": {"run": ["touch"]}}), hood.records()
    first, again = (hood.call(["touch", "a"], policy=policy) for _ in range(2))
    assert (first.outcome, first.status, again.question) == ("refused", None, first.question)
    records.allow(first.question)
    outcomes = [hood.call(["touch", name], policy=policy).outcome for name in "baa"]
    assert (outcomes, list(hood.snapshot())) == (["refused", "applied", "refused"], ["a"])


def test_three_waiting_commands_go_on_too(hood):
    policy, records = hood.policy({"who": "*", "ask": {"run": ["touch"]}}), hood.records()
    calls = [
        in_thread(lambda n=n: hood.call(["touch", str(n)], policy=policy, wait=60))
        for n in range(3)
    ]
    until(lambda: len(records.questions()) == 3)
    records.allow(records.questions()[0].id, always=True)
    assert [call().outcome for call in calls] == ["applied"] * 3


@pytest.mark.parametrize(
    ("script", "meanwhile"),
    [
        ("echo call >> a", lambda hood: hood.write({"a": "user"})),
        ("rm a", lambda hood: hood.write({"a": "user"})),
        ("echo call > new", lambda hood: hood.write({"new": "user"})),
        ("echo call >> a", lambda hood: (hood.ws / "a").unlink()),
        (
            "echo call >> d/x",
            lambda hood: ((hood.ws / "d").rename("old"), (hood.ws / "e").rename("d")),
        ),
    ],
)
def test_a_path_that_changes_during_the_call_holds_the_whole_stage(staged, script, meanwhile):
    staged.write({"a": "1", "d/x": "d", "e/x": "e"})
    mine = {}
    result = staged.call_during(
        f"{script}; touch b", lambda: (meanwhile(staged), mine.update(staged.snapshot()))
    )
    assert (result.outcome, result.message[:9], staged.snapshot()) == ("held", "conflict:", mine)
    assert staged.records().allow(result.question).outcome == "applied"
    staged.records().undo()
    assert staged.snapshot() == mine


def test_a_change_to_another_path_during_the_call_is_no_conflict(staged):
    staged.write({"d/a": "1", "d/b": "1"})
    result = staged.call_during(
        "echo call > d/a",
        lambda: (staged.write({"d/b": "user", "d/c": "user"}), (staged.ws / "d").chmod(0o750)),
    )
    assert (result.outcome, [change.path for change in result.changes]) == ("applied", ["d/a"])


@pytest.mark.parametrize(
    ("edited", "outcome", "final"),
    [
        ("8", "applied", LINES.replace("2", "call").replace("8", "user")),
        ("2", "refused", LINES.replace("2", "user")),
    ],
)
def test_an_edit_while_it_is_held_raises_a_new_question(hood, edited, outcome, final):
    hood.write({"a": LINES})
    first = hood.call("sed -i s/2/call/ a", skill=hood.skill()).question
    hood.write({"a": (mine := LINES.replace(edited, "user"))})
    assert [hood.cli("approvals", "allow", first).returncode for _ in range(2)] == [75, 77]
    (second,) = hood.records().questions()
    assert (hood.read("a"), second.kind, second.offers) == (mine, "conflict", ())
    assert (hood.records().allow(second.id).outcome, hood.read("a")) == (outcome, final)


def test_a_held_stage_is_judged_again_when_it_is_allowed(hood):
    policy, skill, records = hood.policy(), hood.skill(), hood.records()
    first, second = (
        hood.call(f"touch {name}", skill=skill, policy=policy).question for name in "ab"
    )
    hood.policy({"who": "*", "deny": {"write": ["a"]}})
    assert records.allow(first, always=True).outcome == "refused"
    policy.write_text("version: [")
    assert hood.cli("approvals", "allow", second).returncode == 78
    policy.unlink()  # As it was when the question was asked, then.
    assert records.allow(second).outcome == "applied"
    assert (list(hood.snapshot()), records.grants()) == (["b"], [])

    third = hood.call("touch c .envrc").question
    (hood.ws / ".bashrc").symlink_to("c")
    assert records.allow(third).outcome == "held"


def test_a_held_stage_that_was_tampered_with_does_not_land(hood):
    question = hood.call("printf shown > a", skill=hood.skill()).question
    for file in hood.state.glob("checkpoints/store.git/objects/*/*"):
        if zlib.decompress(file.read_bytes()).endswith(b"\0shown"):
            file.chmod(0o600)
            file.write_bytes(zlib.compress(b"blob 5\0other"))
    done = hood.cli("approvals", "allow", question)
    assert (done.returncode, "altered" in done.stderr, hood.snapshot()) == (125, True, {})


def test_watch_without_a_terminal_prints_each_question(hood):
    watcher = hood.start("approvals", "watch")
    time.sleep(0.1)
    question = hood.call("touch a", skill=hood.skill()).question
    assert watcher.stdout.readline().startswith(question)
