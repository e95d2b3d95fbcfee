"""`agent` steps, and the planner."""

import pytest

from fumehood import Answer, Conversations, FumehoodError, resume
from support import in_thread, until
from support.model import ScriptedModel, shell
from support.workflows import deaths, ended, flow, opened, start, states, step_of

NIGHTLY = """\
name: nightly
steps:
  - {id: test, skill: run-tests, run: pytest -q}
  - {id: ok, needs: [test], approve: "Write the release notes?"}
  - {id: notes, needs: [ok], agent: "Summarise the changes in NOTES.md"}
"""


def scripted(hood, *steps):
    model = hood._stack.enter_context(ScriptedModel(steps))
    return model, {"model": "openai:m", "base_url": model.url}


def skill(name):
    return {
        f".agents/skills/{name}/SKILL.md": f"---\nname: {name}\ndescription: For a test.\n---\nThe way of {name}.\n"
    }


def test_an_agent_step_goes_on_with_its_conversation_after_a_yes_and_a_kill(hood, monkeypatch):
    hood.write(
        {
            "nightly.yaml": NIGHTLY,
            **skill("run-tests"),
            ".venv/pyvenv.cfg": "",
            ".venv/bin/pytest": "#!/bin/sh\necho passed\n",
        }
    )
    (hood.ws / ".venv/bin/pytest").chmod(0o755)
    monkeypatch.setenv("PATH", f"{hood.ws}/.venv/bin:/usr/bin:/bin")
    model, named = scripted(
        hood, shell("echo held >> NOTES.md"), shell("echo once >> log #log"), "Written."
    )
    workflows, records = opened(hood), hood.records()
    with pytest.raises(FumehoodError, match="this needs a model"):
        workflows.run("nightly.yaml")

    run = workflows.run(
        "nightly.yaml", policy=hood.policy({"who": "*", "ask": {"write": ["NOTES.md"]}}), **named
    )
    assert (run.steps[0].output, states(run)) == (
        "passed",
        {"test": "done", "ok": "waiting", "notes": "pending"},
    )
    records.allow(run.questions[0])
    run = workflows.resume(run.id)
    assert (states(run)["notes"], len(model.requests), workflows.gc()) == ("waiting", 1, 0)
    with Conversations() as stored, pytest.raises(FumehoodError, match="no conversation"):
        resume(*(talk.id for talk in stored.list()))  # Its calls would be outside the run.
    assert [folder.name for folder in hood.state.glob("runs/*")] == [run.id]
    records.allow(run.questions[0])
    ended(start(hood, "resume", run.id, dies_at="after changes log"))
    ended(start(hood, "resume", run.id, dies_at="before record 0:notes"))
    assert len(deaths(hood)) == 2

    notes = step_of(workflows.resume(run.id), "notes")
    assert (notes.state, notes.output, len(notes.checkpoints), len(model.requests)) == (
        "done",
        "Written.",
        2,
        3,
    )
    assert (hood.read("NOTES.md"), hood.read("log")) == ("held\n", "once\n")
    assert list(hood.state.glob("runs/*")) == []


def test_an_agent_step_has_no_more_than_a_model_has(net):
    hood, server, workflows = net.hood, net.plain, opened(net.hood)
    hood.write(skill("bold"))
    fetch = shell(f"curl -sf {server.url}/echo")
    only_bold = hood.policy({"who": "skill:bold", "allow": {"net": [server.place]}})
    model, named = scripted(hood, fetch, "No.", fetch, "No.", fetch, "Yes.")
    steps = (
        {"id": "named", "skill": "bold", "agent": "Fetch."},
        {"id": "slash", "agent": "/bold Fetch."},
    )
    run = workflows.run(flow(hood, *steps), policy=only_bold, **named)
    assert [(s.state, s.influences) for s in run.steps] == [("done", ("skill:bold",)), ("done", ())]
    assert (server.connections, ["The way of bold" in model.system(n) for n in (0, 2)]) == (
        0,
        [True, False],
    )
    workflows.run(flow(hood, steps[0]), policy=only_bold, skill="bold", **named)
    assert server.connections == 1

    # A retry takes the conversation up again, and so repeats no request.
    model, named = scripted(hood, fetch, 400, "Done.")
    file = flow(hood, {"id": "a", "agent": "Fetch.", "retries": 1, "backoff": 0.01})
    run = workflows.run(file, policy=net.allowing(), **named)
    assert (run.state, run.steps[0].tries, server.connections) == ("done", 2, 2)

    model, named = scripted(hood, shell(f"curl -sf {server.url}/events"), fetch, "Again.")
    process = start(hood, "run", file, policy=net.allowing(), **named)
    until(lambda: server.connections == 3)
    process.kill()
    ended(process)
    run = workflows.resume(workflows.runs()[0].id)
    assert (
        f"it was cut short, and it had reached {server.place}" in run.why,
        len(model.requests),
    ) == (True, 1)

    # So it is when a worker is stopped, or by Ctrl-C, after which the call still has an outcome.
    model, named = scripted(hood, shell(f"curl -sf {server.url}/events"), fetch, "Again.")
    stopped = in_thread(lambda: workflows.run(file, policy=net.allowing(), **named))
    until(lambda: server.connections == 4)
    for active in workflows._engine()._active.values():
        active.control.halt(KeyboardInterrupt())
    assert ("cut short" in workflows.resume(stopped().id).why, len(model.requests)) == (True, 1)


def test_a_missing_key_stops_a_run_and_does_not_fail_it(hood, monkeypatch):
    model, _ = scripted(hood, "One.", "Two.")
    step = {
        "id": "a",
        "agent": "Round ${{ round }} after ${{ last.output }}",
        "until": {"if": "last.output == 'Two.'", "max": 3},
    }
    workflows = opened(hood)
    run = workflows.run(flow(hood, step), model="openai:m")
    assert (run.state, run.exit_code, run.why) == ("stopped", 78, "OPENAI_API_KEY is not set")
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    assert workflows.resume(run.id).steps[0].output == "Two."
    assert "Round 2 after One." in str(model.requests[1]["messages"][1:])


def plan(*steps):
    return "Here:\n```yaml\nname: mine\nsteps:\n" + "".join(f"  - {s}\n" for s in steps) + "```\n"


def test_a_plan_and_its_revision_are_each_approved_and_finished_steps_stay(hood):
    hood.write(skill("loud"))
    first, wrong = (
        "{id: a, run: echo a >> log}",
        "{id: b, needs: a, skill: loud, run: echo oops; false}",
    )
    right = "{id: b, needs: a, run: echo b >> log}"
    drafts = (
        plan(first, "{id: b, needs: c, run: x}"),
        plan(first, wrong),
        plan("{id: a, run: echo new}", right),
        plan(first, right),
    )
    (model, named), workflows, records = scripted(hood, *drafts), opened(hood), hood.records()

    run = workflows.plan("Fill the log", **named)
    assert (run.exit_code, states(run), (hood.ws / "log").exists()) == (
        75,
        {"(review)": "waiting"},
        False,
    )
    assert ("loud" in model.system(0), model.requests[0].get("tools") or None) == (True, None)
    assert "draft:4: unknown step 'c'" in model.requests[1]["messages"][-1]["content"]
    whole = ["+name: mine", "+steps:", f"+  - {first}", f"+  - {wrong}"]
    assert [text for _, text in records.question_diff(run.questions[0])] == [
        "The goal: Fill the log",
        *whole,
    ]
    records.allow(run.questions[0])

    run = workflows.resume(run.id)
    assert (states(run), hood.read("log")) == (
        {"a": "done", "b": "failed", "(review)": "waiting"},
        "a\n",
    )
    assert "oops" in model.requests[2]["messages"][-1]["content"]
    assert "step a is done" in model.requests[3]["messages"][-1]["content"]
    shown = list(records.question_diff(run.questions[0]))
    assert shown[-3:] == [
        ("context", f"   - {first}"),
        ("removed", f"-  - {wrong}"),
        ("added", f"+  - {right}"),
    ]
    records.allow(run.questions[0])

    run = workflows.resume(run.id)
    assert (run.name, states(run), hood.read("log")) == (
        "mine",
        {"a": "done", "b": "done"},
        "a\nb\n",
    )
    # The model had read what the skill printed.
    assert (step_of(run, "b").influences, len(model.requests)) == (("skill:loud",), 4)


def test_a_revision_repeats_no_item_that_was_done_and_no_step_that_may_fail(hood):
    steps = (
        "{id: a, run: echo a >> log; false, may_fail: true}",
        "{id: b, needs: [a%s], each: [1, 2], run: 'test $INPUT_ITEM = 1 -o -e mended && echo $INPUT_ITEM >> log'}",
    )
    drafts = (
        plan(steps[0], steps[1] % ""),
        plan(steps[0], "{id: mend, run: touch mended}", steps[1] % ", mend"),
    )
    run = opened(hood, ask=lambda *_: Answer(True)).plan("Count", **scripted(hood, *drafts)[1])
    assert (run.state, hood.read("log")) == ("done", "a\n1\n2\n")


def test_a_plan_is_shown_in_the_lines_that_the_shell_will_see(hood):
    line, shown = "    echo hi\u2028    # ; touch hidden", []
    named = scripted(hood, f"name: x\nsteps:\n- id: a\n  run: |\n{line}\n")[1]
    opened(hood, ask=lambda _, lines, __: shown.extend(lines) or Answer(True)).plan("Hi", **named)
    assert (shown[-1], list(hood.snapshot())) == (("added", f"+{line}"), ["hidden"])


def test_a_plan_that_gets_no_yes_or_stays_invalid_runs_nothing(hood):
    touch = plan("{id: a, run: touch a}")
    (model, named), workflows = (
        scripted(hood, touch, *["I cannot."] * 4, touch),
        opened(hood, ask=lambda *_: Answer(False, why="no")),
    )
    assert workflows.plan("Touch", **named).exit_code == 77
    assert workflows.plan("Touch", **named).why.startswith("4 drafts were invalid")
    run = workflows.run(
        flow(hood, {"id": "a", "run": "touch b; false"}, on_failure=["revise", "undo"]), **named
    )
    assert (run.state, run.why.endswith('denied: "no"; 1 checkpoint undone')) == ("failed", True)
    assert (hood.snapshot(), model.steps) == ({}, [])
