"""Applying some of the held changes, and keeping the rest."""

import json
import os
import sqlite3

import pytest

from fumehood import Answer, FumehoodError
from fumehood.runtime.gate.approval import answerer
from support.model import ScriptedModel, shell
from support.workflows import flow, opened, step_of


def hold(hood, script, **options):
    result = hood.call(script, skill=hood.skill(), **options)
    assert result.outcome == "held", (result.summary(), result.stderr)
    return result.question


def files(hood):
    return sorted(p for p, entry in hood.snapshot().items() if entry[0] != "folder")


def recover(records):
    """The rest is judged like any change of its chain, so a skill's is asked about again."""
    again = records.recover()
    assert again.outcome == "held", again.summary()
    assert records.allow(again.question).outcome == "applied"


def test_a_part_is_applied_and_undone_and_the_rest_recovered(hood):
    hood.write({"a": "a\n", "gone": "mine\n", "old/x": "x\n", "old/y": "yy\n"})
    before, records = hood.snapshot(), hood.records()
    script = "echo A >a; rm -r gone old; mkdir -p new/in; echo 1 >new/in/one; echo 22 >new/two"
    question = hold(hood, script)
    picks = ("--except", "./gone", "--except", f"{hood.ws}/old/y", "--except", "new/")
    done = hood.cli("approvals", "allow", question, *picks, "--only", "new/in", "--only", ".")
    assert (done.returncode, files(hood)) == (0, ["a", "gone", "new/in/one", "old/y"])
    (rest,) = records.recoverable()
    assert "applied 3 changes (old/x, a, new/in/one)." in done.stderr
    assert "The reviewer left out 3 changes (gone, old/y, new/two)." in done.stderr
    assert f"fumehood recover {rest.id}" in done.stderr
    answer, settled = (e for e in records.audit() if e["event"] in ("answer", "settled"))
    assert sorted(target for _, target in answer["items"]) == ["a", "new/in/one", "old/x"]
    assert [c["path"] for c in settled["left_out"]] == ["gone", "new/two", "old", "old/y"]
    assert (settled["recoverable"], records.unreviewed()) == ([rest.id], [])
    records.undo()
    assert hood.snapshot() == before
    records.redo()
    recover(records)
    assert (files(hood), records.recoverable()) == (["a", "new/in/one", "new/two"], [])
    assert "old" not in hood.snapshot()


def test_content_without_blobs_is_whole_in_both_halves(hood):
    script = "mkdir d; for n in $(seq 400); do echo $n >d/$n; done; head -c 2M /dev/urandom >d/big"
    question, records = hold(hood, f"{script}; sha1sum d/big >sum"), hood.records()
    records.allow(question, without=["d/7", "d/big"])
    assert len(files(hood)) == 400
    records.gc()
    recover(records)
    assert (hood.read("d/7"), hood.ok("sha1sum -c sum")) == ("7\n", "d/big: OK\n")


def test_a_slip_applies_nothing(hood):
    question, records = hold(hood, "mkdir d; touch a d/b"), hood.records()
    for picks, cause in (
        (("--except", "b"), "changes no file at or below 'b'"),
        (("--except", ""), "changes no file"),
        (("--only", "../ws/a/x"), "changes no file"),
        (("--except", "."), "leaves out every change"),
        (("--only", "a", "--except", "a"), "both picked and left out"),
    ):
        done = hood.cli("approvals", "allow", question, *picks)
        assert (done.returncode, cause in done.stderr) == (78, True), done.stderr
    with pytest.raises(FumehoodError, match="leaves out every change"):
        records.allow(question, only=[])
    assert (hood.snapshot(), records.recoverable()) == ({}, [])
    whole = records.allow(question, only=["a", "d"])
    assert (files(hood), whole.left_out, records.recoverable()) == (["a", "d/b"], (), [])
    asked = hood.call("true", policy=hood.policy({"who": "agent", "ask": {"run": ["true"]}}))
    with pytest.raises(FumehoodError, match="holds no changes"):
        records.allow(asked.question, only=["a"])


def test_what_cannot_be_parted_is_refused_with_the_cause(hood):
    text = "".join(f"line {n}\n" for n in range(50))
    hood.write({"r": "r\n", "e": text, "log": "logged\n", "swap/x": "xx\n", "over": "overwritten"})
    hood.write({"onto": "is replaced"})
    sqlite3.connect(hood.ws / "db").execute("CREATE TABLE t (x)").connection.close()
    insert = (
        "import os, sqlite3; c = sqlite3.connect('db', isolation_level=None); "
        "c.execute('PRAGMA journal_mode=WAL'); c.execute('INSERT INTO t VALUES (1)'); os._exit(0)"
    )
    question = hold(
        hood,
        "mv r r2; mv e e2; echo more >>e2; mv log log.1; echo >log; mv over onto; echo h >h; "
        f'ln h h2; rm -r swap; echo s >swap; mkdir -m 777 open; touch open/f free; python3 -c "{insert}"',
    )
    before, records = hood.snapshot(), hood.records()
    for pair, cause in (
        (("r", "r2"), "a rename"),
        (("e", "e2"), "a rename"),
        (("log", "log.1"), "a rename"),
        (("over", "onto"), "a rename"),
        (("h", "h2"), "hard links"),
        (("db", "db-wal"), "one database"),
        (("swap/x",), "takes the place"),
    ):
        for picks in ({way: [path]} for path in pair for way in ("only", "without")):
            with pytest.raises(FumehoodError, match=f"cannot be applied without .*{cause}"):
                records.allow(question, **picks)
    with pytest.raises(FumehoodError, match="its new folder"):
        records.allow(question, only=["open/f"])
    assert (hood.snapshot(), records.recoverable()) == (before, [])
    records.allow(question, only=["r", "r2", "h", "h2", "free"])
    assert set(files(hood)) ^ set(before) == {"r", "r2", "h", "h2", "free", "swap"}
    assert os.path.samefile(hood.ws / "h", hood.ws / "h2")


def test_a_file_that_is_left_out_does_not_land_in_a_commit(hood):
    hood.repository({"a": "a\n", "b": "b\n"})
    head, records = hood.git("rev-parse", "HEAD"), hood.records()
    hook = "mkdir .git/hooks; echo sly >.git/hooks/pre-push"
    question = hold(hood, f"echo A >a; echo B >b; git commit -qam both; echo c >c; {hook}")
    for path, cause in (("b", "in a commit"), (".git/refs", "one git repository")):
        with pytest.raises(FumehoodError, match=cause):
            records.allow(question, without=[path])
    assert records.allow(question, without=["b", ".git"]).outcome == "applied"
    assert (hood.git("rev-parse", "HEAD"), hood.git("status", "-s")) == (head, " M a\n?? c\n")
    done = records.allow(records.recover().question, without=[".git/hooks"])
    assert done.outcome == "applied", done.summary()
    assert (hood.git("status", "-s"), hood.git("show", "HEAD:b")) == ("?? c\n", "B\n")
    assert not (hood.ws / ".git/hooks").exists()
    hood.git("fsck", "--strict")


def test_the_part_is_judged_again(hood):
    policy = hood.policy()
    question, records = hold(hood, "touch a b", policy=policy), hood.records()
    (hood.state / "policy.yaml").write_text(
        json.dumps({"version": 1, "rules": [{"who": "*", "deny": {"write": ["a"]}}]})
    )
    refused = records.allow(question, only=["a"])
    assert (refused.outcome, [c.path for c in refused.left_out]) == ("refused", ["b"])
    recover(records)
    assert files(hood) == ["b"]


def test_leaving_out_a_conflict_lets_the_others_through(hood):
    hood.write({"a": "old\n"})
    held = hood.call_during("echo theirs >a; touch b", lambda: hood.write({"a": "mine\n"}))
    records = hood.records()
    assert records.allow(held.question, without=["a"]).outcome == "applied"
    assert (hood.read("a"), hood.read("b")) == ("mine\n", "")
    assert (records.recover().outcome, hood.read("a")) == ("held", "mine\n")


def test_always_covers_nothing_that_was_left_out(hood):
    question = hold(hood, "mkdir src docs; touch src/a.py docs/a.md docs/b.md top")
    records = hood.records()
    records.allow(question, always=True, without=["docs/b.md", "top"])
    assert [str(grant.scope) for grant in records.grants()] == ["write src/*.py"]


def test_only_the_part_counts_as_reviewed(hood):
    policy = hood.policy({"who": "*", "allow": {"write": ["notes"]}})
    question, records = hold(hood, "echo x >a; echo y >notes", policy=policy), hood.records()
    records.allow(question, only=["a"])
    assert records.recover().outcome == "applied"
    assert [file.id for file in records.unreviewed()] == ["notes"]


def test_the_caller_is_told_what_was_left_out(hood):
    result = hood.call("touch a b", skill=hood.skill(), ask=lambda *_: Answer(True, only=["a"]))
    assert (result.outcome, [c.path for c in result.changes]) == ("applied", ["a"])
    assert result.to_json()["left_out"] == [{"path": "b", "change": "create", "kind": "file"}]
    assert result.message == "applied 1 change (a). The reviewer left out 1 change (b)."


def test_a_resumed_model_and_a_workflow_are_told(hood):
    policy, records = hood.policy({"who": "*", "ask": {"write": ["**"]}}), hood.records()
    with ScriptedModel([shell("touch a b"), "Done."]) as model:
        options = ("--model", "openai:m", "--base-url", model.url, "--policy", policy)
        assert hood.cli("run", *options, "do it").returncode == 75
        records.allow(records.questions()[0].id, without=["b"])
        assert hood.cli("resume").returncode == 0
    assert "applied 1 change (a). The reviewer left out 1 change (b)." in model.tool_results()[-1]
    workflows = opened(hood)
    run = workflows.run(flow(hood, {"id": "one", "run": "touch c d"}), policy=policy)
    records.allow(run.questions[0], without=["d"])
    step = step_of(workflows.resume(run.id), "one")
    assert (step.state, step.why) == ("done", "the reviewer left out 1 change (d)")


def test_neither_half_gets_past_a_second_approver(hood, monkeypatch):
    policy = hood.policy({"who": "*", "ask": {"write": ["a", "b"]}, "approver": "other"})
    question, records = hood.call("touch a b c", policy=policy).question, hood.records()
    with pytest.raises(FumehoodError, match="other than the requester"):
        records.allow(question, only=["c"])
    with monkeypatch.context() as patch:
        patch.setattr(answerer, "_login", lambda: "bob")
        records.allow(question, without=["b"])
    with pytest.raises(FumehoodError, match="other than the requester"):
        records.allow(records.recover().question)
    assert files(hood) == ["a", "c"]


KILLED = """
import os, sys
from fumehood import Records
from fumehood.approvals import Queue
from fumehood.rollback import History
from fumehood.rollback.apply.transaction import ApplyTransaction
from fumehood.rollback.store.checkpoints import CheckpointLog
owner, name = sys.argv[2].split(".")
setattr(globals()[owner], name, lambda *_, **__: os._exit(9))
Records().allow(sys.argv[1], without=["d/7"])
"""


@pytest.mark.parametrize(
    "step",
    [
        "CheckpointLog.add_recoverable",
        "Queue.rewrite",
        "History.refit",
        "ApplyTransaction._check",
        "Queue.move",
    ],
)
def test_a_kill_loses_neither_half(hood, step):
    question = hold(hood, "mkdir d; for n in $(seq 310); do echo $n >d/$n; done")
    assert hood.python(KILLED, question, step, cwd=hood.ws).returncode == 9
    records = hood.records()
    is_narrowed = step not in ("CheckpointLog.add_recoverable", "Queue.rewrite")
    done = records.allow(question, without=["d/7"] if step == "History.refit" else [])
    assert [c.path for c in done.left_out] == (["d/7"] if is_narrowed else [])
    if is_narrowed:
        assert "d/7" not in files(hood)
        recover(records)
    assert [hood.read(f"d/{n}") for n in range(1, 311)] == [f"{n}\n" for n in range(1, 311)]
