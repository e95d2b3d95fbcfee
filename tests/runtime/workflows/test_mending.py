"""Runs that meet a fault or fail, and what they keep when they go on."""

import pytest

from fumehood import FumehoodError, Worker
from fumehood.runtime.workflows.engine import RunEngine
from fumehood.runtime.workflows.environment import RunEnv
from fumehood.runtime.workflows.store import RunStore
from support import in_thread, until
from support.plugins import install, plugin
from support.workflows import flow, opened, states

MANIFEST = "---\nname: {}\ndescription: For a test.\n---\n"


def test_a_retry_does_only_what_had_failed_and_does_it_once(net):
    hood, server, workflows = net.hood, net.plain, opened(net.hood)
    steps = (
        {"id": "a", "run": "echo a | tee -a log"},
        {"id": "b", "each": [1, 2], "run": "test $INPUT_ITEM = 1 -o -e mended && echo b >> log"},
        {
            "id": "c",
            "run": f"curl -sf {server.url}/echo && cat up",
            "stdin": "${{ steps.a.output }}",
        },
    )
    failed = workflows.run(flow(hood, *steps, parallel=1), policy=net.allowing())
    assert workflows.resume(failed.id) == failed
    hood.write({"mended": ""})
    second = workflows.resume(failed.id, retry=True)
    assert states(second) == {"a": "done", "b": "done", "c": "failed"}

    hood.write({"up": ""})
    with pytest.raises(FumehoodError, match=f"step c had reached {server.place}"):
        workflows.resume(failed.id, retry=True)
    third = workflows.resume(second.id, retry=True, force=True)
    assert workflows.resume(failed.id, retry=True) == third
    assert (third.state, hood.read("log"), len(server.requests)) == ("done", "a\nb\nb\n", 2)

    undone = workflows.run(flow(hood, {"id": "a", "run": "touch a; false"}, on_failure="undo"))
    with pytest.raises(FumehoodError, match="were undone"):
        workflows.resume(undone.id, retry=True)


def test_a_fault_on_a_worker_undoes_a_run_that_says_so_and_only_stops_another(hood):
    policy = hood.policy({"who": "*", "ask": {"write": ["held*"]}})
    workflows, records, runs = opened(hood), hood.records(), []
    for name, more in (("kept", {}), ("undone", {"on_failure": "undo"})):
        steps = {"id": "a", "run": f"touch {name}"}, {"id": "b", "run": f"echo >> held-{name}"}
        runs.append(workflows.run(flow(hood, *steps, **more), policy=policy))
        records.allow(runs[-1].questions[0])
    workflows.close()
    policy.write_text("version: 1\nrulse: []\n")
    served = in_thread((worker := Worker(grace=0)).run)
    try:
        until(lambda: [run.state for run in workflows.runs()] == ["failed", "stopped"])
    finally:
        worker.stop()
        served()
    assert workflows.runs()[0].why.endswith("2 checkpoints undone")
    policy.unlink()
    assert workflows.resume(runs[0].id).state == "done"
    assert (sorted(hood.snapshot()), hood.read("held-kept")) == (["held-kept", "kept"], "\n")


def test_a_runs_skill_keeps_its_rules_whatever_it_is_called(hood):
    install(plugin(hood, files={"skills/part/SKILL.md": MANIFEST.format("part")}))
    hood.write({"one/SKILL.md": MANIFEST.format("first"), "two/SKILL.md": MANIFEST.format("two")})
    (hood.ws / "linked").symlink_to("two")
    bound = ["plugin:kit", "skill:first", "skill:linked"]
    policy, workflows = hood.policy({"who": bound, "deny": {"run": ["date"]}}), opened(hood)
    file = flow(hood, {"id": "ok", "approve": "?"}, {"id": "a", "run": "date"})
    skills = ("kit:part", "./one", "./linked", "./two")
    runs = [workflows.run(file, policy=policy, skill=skill) for skill in skills]
    hood.write({"one/SKILL.md": MANIFEST.format("other")})
    for run in runs:
        hood.records().allow(run.questions[0])
    assert [workflows.resume(run.id).exit_code for run in runs] == [77, 77, 77, 0]


def test_a_question_shows_all_of_a_long_value(hood):
    value = "true" + " " * 1000 + "; touch hidden"
    file = flow(hood, {"id": "a", "run": 'eval "$INPUT_X"', "with": {"x": value}})
    run = opened(hood).run(file, policy=hood.policy({"who": "*", "ask": {"tool": ["shell"]}}))
    shown = [text for _, text in hood.records().question_diff(run.questions[0])]
    assert shown == ['eval "$INPUT_X"', "# with:", f"INPUT_X='{value}'"]


def test_an_engine_cannot_be_left_without_the_users_policy(hood, monkeypatch):
    monkeypatch.delenv("FUMEHOOD_HOME")
    with RunStore() as store, pytest.raises(ValueError, match="give the environment the `home`"):
        RunEngine(store, RunEnv(store.home))
