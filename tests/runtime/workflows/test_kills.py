"""kill -9, and several processes on one FUMEHOOD_HOME."""

import os
import signal

import pytest

from fumehood import FumehoodError
from support import processes_with, until
from support.workflows import deaths, ended, flow, opened, start, states, step_of

KILLED = -signal.SIGKILL


def through_every_death(hood, file, dies_at, **options):
    """Resumes the run, and allows all that it asks, until it has ended."""
    workflows, records = opened(hood), hood.records()
    code = ended(start(hood, "run", file, dies_at=dies_at, **options))
    while code in (KILLED, 75):
        for question in records.questions() if code == 75 else ():
            assert records.allow(question.id).outcome == "applied"
        code = ended(start(hood, "resume", workflows.runs()[0].id, dies_at=dies_at))
    return workflows.status(workflows.runs()[0].id)


def commands_begun(hood):
    return [e["command"].split("#")[-1] for e in hood.records().audit() if e["event"] == "call"]


def test_a_run_that_is_killed_at_every_write_finishes_with_each_change_made_once(hood):
    policy = hood.policy({"who": "*", "ask": {"write": ["held"]}})
    file = flow(
        hood,
        {"id": "a", "run": "echo a | tee -a log #a"},
        {"id": "ok", "approve": "Go on?"},
        {"id": "held", "run": "echo h | tee -a log held; exit 3 #held", "may_fail": True},
        {
            "id": "z",
            "run": "cat #z",
            "stdin": "${{ steps.a.output }}${{ steps.held.output }}${{ steps.held.status }}",
        },
        outputs={"all": "${{ steps.z.output }}"},
    )
    run = through_every_death(hood, file, "", policy=policy)

    assert (run.state, run.outputs) == ("done", {"all": "ah3"})
    assert (hood.read("log"), hood.read("held")) == ("a\nh\n", "h\n")
    assert sorted(os.listdir(hood.ws)) == ["held", "log"]
    boundaries = {f"{when} record 0:{s}" for when in ("before", "after") for s in states(run)}
    inside = {"after note of landing 0:a #0", "before commit a", "after changes a", "before ending"}
    assert boundaries | inside | {"after question approve", "after question changes"} <= set(
        deaths(hood)
    )
    # Each is begun again only after a death that left nothing of it: a twice, held and z once.
    assert commands_begun(hood) == ["a"] * 3 + ["held"] * 2 + ["z"] * 2
    assert [e["event"] for e in hood.records().audit()].count("proposal") == 1


def test_a_loop_and_an_undo_go_on_where_they_were(hood):
    loop = {"run": "test $(wc -l < n) = 2 #check", "max": 3}
    file = flow(hood, {"id": "loop", "run": "echo >> n #n", "until": loop})
    run = through_every_death(hood, file, "note of progress")
    assert (run.state, hood.read("n"), len(deaths(hood))) == ("done", "\n\n", 3)
    assert commands_begun(hood) == ["n", "check"] * 2

    before = hood.snapshot()
    steps = {"id": "a", "run": "echo a >> n"}, {"id": "b", "run": "echo b >> n; touch b; false"}
    run = through_every_death(hood, flow(hood, *steps, on_failure="undo"), "after undo")
    assert (run.why, len(deaths(hood))) == ("b failed: it exited with 1; 2 checkpoints undone", 5)
    assert hood.snapshot() == before


def test_a_step_that_had_reached_the_network_is_repeated_only_if_it_says_so(net):
    hood, server, policy = net.hood, net.plain, net.allowing()
    fetch = {"id": "fetch", "run": f"curl -sf {server.url}/echo >/dev/null && echo got >> log"}

    run = through_every_death(hood, flow(hood, fetch), "note of landing", policy=policy)
    assert (run.state, len(server.requests), hood.snapshot()) == ("failed", 1, {})
    assert f"it had reached {server.place}, so it is not run again" in run.why

    # The mark is there before any connection is.
    run = through_every_death(hood, flow(hood, fetch), "note of dial", policy=policy)
    assert (run.state, server.connections) == ("failed", 1)

    (hood.base / "deaths").unlink()
    again = flow(hood, fetch | {"repeatable": True})
    run = through_every_death(hood, again, "note of landing", policy=policy)
    assert (run.state, len(server.requests), hood.read("log")) == ("done", 3, "got\n")

    # Once its changes have landed it is finished, whatever it has reached.
    run = through_every_death(hood, flow(hood, fetch), "after changes", policy=policy)
    assert (run.state, len(server.requests), hood.read("log")) == ("done", 4, "got\ngot\n")


def test_a_run_has_one_owner_who_can_be_killed_interrupted_or_cancelled(hood):
    mark = f"sleep 600.{os.getpid()}"
    slow = {"id": "slow", "run": f"echo slow >> log; test -e go || {mark}"}
    file, workflows = flow(hood, {"id": "a", "run": "echo a >> log"}, slow), opened(hood)

    def sleeping(run_id=None):
        until(lambda: processes_with(mark.replace(" ", "\0")))
        run_id = run_id or workflows.runs()[0].id
        until(lambda: states(workflows.status(run_id)) == {"a": "done", "slow": "running"})
        return run_id

    first = start(hood, "run", file)
    run_id = sleeping()
    with pytest.raises(FumehoodError, match="is being run by another process"):
        workflows.resume(run_id)
    first.kill()
    until(lambda: not processes_with(mark))
    # This process has had DBOS launched all the while, and runs only what is its own.
    assert workflows.run(flow(hood, {"id": "other", "run": "true"}, name="other")).state == "done"
    assert (workflows.status(run_id).state, hood.read("log")) == ("stopped", "a\n")

    second = start(hood, "resume", run_id)
    sleeping(run_id)
    os.kill(second.pid, signal.SIGINT)
    assert (ended(second), workflows.status(run_id).why) == (130, "it was interrupted")
    hood.write({"go": ""})
    assert (workflows.resume(run_id).state, hood.read("log")) == ("done", "a\nslow\n")

    (hood.ws / "go").unlink()
    asks = {"id": "ok", "approve": "?", "needs": []}
    third = start(hood, "run", flow(hood, slow, asks))
    (question,) = until(hood.records().questions)
    until(lambda: processes_with(mark.replace(" ", "\0")))
    run = workflows.cancel(workflows.runs()[0].id)
    assert (run.state, states(run)) == ("cancelled", {"slow": "cancelled", "ok": "cancelled"})
    assert (ended(third), processes_with(mark), hood.read("log")) == (130, [], "a\nslow\n")
    assert hood.records().question(question.id).why == "the run was cancelled"
    assert workflows.resume(run.id).state == "cancelled"
    assert step_of(workflows.status(run_id), "slow").tries == 1
