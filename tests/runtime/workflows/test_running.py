import json
import re
import time

import pytest

from fumehood import Answer, FumehoodError
from support import in_thread, until
from support.network import CANARY
from support.workflows import flow, opened, states, step_of

HOSTILE = '\'; touch pwned; "$(touch pwned)" `touch pwned` ${{ 1 }}'


def test_values_conditions_fan_out_and_outputs(hood):
    file = flow(
        hood,
        {
            "id": "list",
            "run": 'printf "%s\\n" "$INPUT_TEXT" b',
            "with": {"Text": "${{ inputs.text }}"},
        },
        {
            "id": "fan",
            "each": "lines(steps.list.output)",
            "run": 'echo "<$INPUT_ITEM>$(cat)"',
            "stdin": "${{ len(item) }}",
        },
        {"id": "none", "each": [], "run": "false"},
        {"id": "big", "if": "inputs.n * 2 > 10", "run": "echo big"},
        {"id": "small", "needs": "none", "if": "${{ not inputs.n * 2 > 10 }}", "run": "echo small"},
        {"id": "both", "needs": ["big", "small"], "run": "false"},
        {
            "id": "either",
            "needs": ["big", "small"],
            "join": "any",
            "run": 'echo "[$BASH_ENV]"',
            "with": {"bash_env": "x"},
        },
        inputs={"text": None, "n": {"type": "number", "default": 1}},
        outputs={
            "fan": "${{ steps.fan.output }}",
            "which": "${{ steps.big.state }} ${{ steps.either.output }}",
        },
    )
    workflows = opened(hood)
    run = workflows.run(file, {"TEXT": HOSTILE, "n": "6"})
    assert run.outputs == {"fan": [f"<{HOSTILE}>{len(HOSTILE)}", "<b>1"], "which": "done []"}
    assert [name for name, state in states(run).items() if state != "done"] == ["small", "both"]
    assert (run.exit_code, hood.snapshot()) == (0, {})
    assert workflows.resume(run.id[:5].upper()) == run

    for inputs, cause in [
        ({}, "text has no default"),
        ({"text": "", "n": "x"}, "must be a number"),
        ({"txet": ""}, "did you mean 'text'"),
    ]:
        with pytest.raises(FumehoodError, match=cause):
            workflows.run(file, inputs)
    assert [listed.id for listed in workflows.runs()] == [run.id]


def test_failures_retries_loops_and_limits(hood):
    def counted(name, enough):
        return f"echo >> {name}; test $(wc -l < {name}) -ge {enough}"

    steps = [
        {"id": "flaky", "run": counted("flaky", 3), "retries": 5, "backoff": "0.1s"},
        {"id": "hopeless", "run": "echo why >&2; exit 4", "retries": 1, "backoff": 0.01},
        {"id": "slow", "run": "touch slow; sleep 600", "timeout": 0.2},
        {
            "id": "fix",
            "run": 'echo "$INPUT_HINT" >> fix; false',
            "with": {"hint": "${{ round }}:${{ check.output }}"},
            "until": {"run": "wc -l < fix; grep -q 2: fix", "max": 3},
        },
        {"id": "never", "run": "echo no", "until": {"if": "last.output == 'yes'", "max": 2}},
        {"id": "huge", "run": "head -c 300000 /dev/zero"},
    ]
    later = [
        {"id": "cut", "needs": ["huge"], "run": "cat", "stdin": "${{ steps.huge.output }}"},
        {"id": "after", "needs": ["hopeless"], "run": "true"},
        {"id": "any", "needs": ["after", "flaky"], "join": "any", "if": "true", "run": "true"},
    ]
    events = []
    workflows = opened(hood, on_event=lambda *e: events.append((*e, time.time())))
    run = workflows.run(flow(hood, *({"needs": [], **step} for step in steps), *later))
    kept = f"To apply its 1 change (slow): fumehood recover {hood.records().recoverable()[0].id}"
    assert {s.id: (s.state, s.tries, s.why) for s in run.steps} == {
        "flaky": ("done", 3, ""),
        "hopeless": ("failed", 2, "it exited with 4"),
        "slow": ("failed", 1, f"stopped at the limit of 0.2 seconds. Nothing was applied. {kept}"),
        "fix": ("done", 2, ""),
        "never": ("failed", 2, "its check has not passed in 2 rounds"),
        "huge": ("done", 1, ""),
        "cut": (
            "failed",
            1,
            "'steps.huge.output': its output was too long to keep; use `tail`, or a file",
        ),
        "after": ("skipped", 0, "hopeless did not succeed"),
        "any": ("skipped", 0, "after did not succeed"),
    }
    assert (run.state, run.exit_code, step_of(run, "hopeless").tail) == ("failed", 1, "why\n")
    assert (hood.read("fix"), (hood.ws / "slow").exists()) == ("1:\n2:1\n", False)
    flaky = [event for event in events if event[0] == "flaky" and event[1] in ("again", "done")]
    assert [text[-5:] for _, _, text, _ in flaky] == ["0.1 s", "0.2 s", ""]
    assert flaky[2][3] - flaky[1][3] > 0.19

    late = (
        {"id": "ok", "approve": "?", "needs": []},
        {"id": "slow", "run": "sleep 600", "needs": []},
    )
    run = workflows.run(flow(hood, *late, timeout="0.5s"))
    assert (states(run), hood.records().questions()) == ({"ok": "failed", "slow": "failed"}, [])


def test_steps_run_side_by_side_within_the_bound_and_by_priority(net):
    hood, events = net.hood, []
    workflows = opened(hood, on_event=lambda step, event, _: events.append((step, event)))
    steps = [
        {"id": name, "run": "true", "needs": [], "priority": p}
        for name, p in zip("abc", (-1, 0, 5), strict=True)
    ]
    workflows.run(flow(hood, *steps, parallel=1))
    assert events == [(name, event) for name in "cba" for event in ("started", "done")]

    events.clear()
    blocks = {"id": "wait", "each": [1, 2, 3], "run": f"curl -sf {net.plain.url}/events"}
    finished = in_thread(
        lambda: workflows.run(flow(hood, blocks, parallel=2), policy=net.allowing())
    )
    until(lambda: len(net.plain.requests) == 2)
    until(
        lambda: (
            [item.state for item in workflows.status(workflows.runs()[0].id).steps[0].items]
            == ["running", "running", "pending"]
        )
    )
    net.plain.release.set()
    assert (finished().state, len(net.plain.requests)) == ("done", 3)

    run = workflows.run(
        flow(hood, {"id": "many", "each": list(range(70)), "approve": "?"}, parallel=1)
    )
    assert (run.state, len(run.questions)) == ("waiting", 65)
    assert (workflows.cancel(run.id).state, hood.records().questions()) == ("cancelled", [])


def test_every_step_passes_the_gate_and_its_questions_wait(net):
    hood, server, records = net.hood, net.plain, net.hood.records()
    ask = {"write": ["held"], "run": ["rm"], "net": [server.place]}
    policy = hood.policy({"who": "*", "ask": ask, "deny": {"write": ["no"]}})
    hood.write({"a": "", "b": ""})
    steps = [
        {"id": "denied", "run": "touch no", "retries": 3},
        {"id": "held", "run": "echo out; echo once >> held"},
        {"id": "rm", "each": ["a", "b"], "run": 'rm "$INPUT_ITEM"'},
        {"id": "net", "run": f"echo once >> net; curl -sf {server.url}/echo"},
        {"id": "ok", "approve": "Sure, ${{ 1 + 1 }}?\x1b[2J"},
    ]
    workflows = opened(hood)
    run = workflows.run(flow(hood, *({"needs": [], **s} for s in steps), parallel=2), policy=policy)
    assert (run.state, run.exit_code, len(run.questions)) == ("waiting", 75, 5)
    assert (sorted(hood.snapshot()), server.connections) == (["a", "b"], 0)
    assert (
        set(workflows.resume(run.id).questions)
        == {q.id for q in records.questions()}
        == set(run.questions)
    )
    assert list(records.question_diff(step_of(run, "ok").question)) == [("", "Sure, 2?\x1b[2J")]
    refused = [step_of(run, "ok").question, step_of(run, "rm").items[0].question]
    assert records.question(refused[1]).command == 'INPUT_ITEM=a; rm "$INPUT_ITEM"'
    for question in run.questions:
        records.deny(question, why="not that") if question in refused else records.allow(question)
    assert workflows.status(run.id).questions == ()

    run = workflows.resume(run.id)
    assert states(run) == {
        "denied": "failed",
        "held": "done",
        "rm": "failed",
        "net": "done",
        "ok": "failed",
    }
    assert (run.exit_code, step_of(run, "denied").tries, step_of(run, "held").output) == (
        77,
        1,
        "out",
    )
    assert step_of(run, "ok").why == f'question {refused[0]} was denied: "not that"'
    assert {name: entry[2] for name, entry in hood.snapshot().items()} == {
        "a": b"",
        "held": b"once\n",
        "net": b"once\n",
    }
    assert len(server.requests) == 1

    workflows.close()
    workflows = opened(hood, wait=100)
    finished = in_thread(lambda: workflows.run(flow(hood, steps[4])))
    records.allow(until(records.questions)[0].id, on_behalf_of="a script")
    assert finished().steps[0].output.endswith("for a script")
    with pytest.raises(FumehoodError, match="close the other"):
        opened(hood).run(flow(hood, steps[4]))

    workflows.close()
    shown = []
    workflows = opened(hood, ask=lambda question, *_: shown.append(question.kind) or Answer(True))
    assert workflows.run(flow(hood, *steps[1::2], steps[4]), policy=policy).state == "done"
    assert (shown, hood.read("held"), len(server.requests)) == (
        ["changes", "request", "approve"],
        "once\nonce\n",
        2,
    )


def test_a_workflow_grants_nothing_and_a_skills_output_carries_its_influence(net):
    hood, server, workflows = net.hood, net.plain, opened(net.hood)
    manifest = "---\nname: {0}\ndescription: For a test.\n---\n"
    hood.write(
        {f".agents/skills/{name}/SKILL.md": manifest.format(name) for name in ("shy", "bold")}
    )
    fetch = f"curl -sf {server.url}/echo"

    only_bold = hood.policy({"who": "skill:bold", "allow": {"net": [server.place]}})
    file = flow(hood, {"id": "fetch", "skill": "bold", "run": f'test -d "$SKILL_DIR" && {fetch}'})
    assert (workflows.run(file, policy=only_bold).state, server.connections) == ("failed", 0)
    assert workflows.run(file, policy=only_bold, skill="bold").state == "done"

    rules = (
        {"who": "*", "allow": {"net": [server.place]}},
        {"who": "skill:shy", "deny": {"net": ["*"]}},
    )
    file = flow(
        hood,
        {"id": "says", "skill": "./.agents/skills/shy", "run": "echo word"},
        {"id": "passes", "run": "cat", "stdin": "${{ steps.says.output }}"},
        {"id": "hears", "run": fetch, "with": {"word": "${{ steps.passes.output }}"}},
        {"id": "deaf", "needs": ["passes"], "if": "steps.says.status == 0", "run": fetch},
    )
    run = workflows.run(file, policy=hood.policy(*rules))
    assert [(s.state, s.influences) for s in run.steps[2:]] == [
        ("failed", ("skill:shy",)),
        ("done", ()),
    ]
    assert "skill:shy may not reach" in run.why

    (hood.ws / "SKILL.md").symlink_to(hood.skill() / "SKILL.md")
    for outside in (str(hood.skill()), "."):
        with pytest.raises(FumehoodError, match=r"flow.yaml:\d+: the skill .* lies outside the"):
            workflows.run(flow(hood, {"id": "a", "skill": outside, "run": "true"}))


def test_a_retry_spares_the_network_and_no_secret_is_stored(net):
    hood, server, workflows = net.hood, net.plain, opened(net.hood)
    net.secret()
    post = f'curl -sf -H "Authorization: Bearer $TOKEN" {server.url}/echo | tee echoed; false'
    step = {"id": "post", "run": post, "retries": 1, "backoff": 0.01}
    run = workflows.run(flow(hood, step), policy=net.allowing())
    assert (run.steps[0].tries, len(server.requests)) == (1, 1)
    assert "unless it says `repeatable: true`" in run.why
    run = workflows.run(flow(hood, step | {"repeatable": True}), policy=net.allowing())
    assert (run.steps[0].tries, len(server.requests)) == (2, 3)

    assert CANARY in str(server.requests)
    stored = b"".join(file.read_bytes() for file in hood.state.glob("workflows.db*"))
    assert (b"Bearer " in stored, CANARY.encode() in stored) == (True, False)
    assert b"pickle" not in stored


def test_undo_keeps_what_others_did_and_a_fault_only_stops_the_run(hood):
    hood.write({"text": "1\n2\n3\n4\n5\n6\n7\n8\n"})
    policy, workflows = hood.policy(), opened(hood)
    steps = {"id": "edit", "run": "sed -i s/1/one/ text; touch new"}, {"id": "ok", "approve": "?"}
    run = workflows.run(flow(hood, *steps, on_failure="undo"), policy=policy)
    hood.ok("sed -i s/8/eight/ text")
    hood.records().deny(run.questions[0])

    policy.write_text("version: 1\nrulse: []\n")
    stopped = workflows.resume(run.id)
    assert (stopped.state, stopped.exit_code, "rulse" in stopped.why) == ("stopped", 78, True)
    policy.unlink()
    assert workflows.resume(run.id).why.endswith("1 checkpoint undone")
    assert {name: entry[2] for name, entry in hood.snapshot().items()} == {
        "text": b"1\n2\n3\n4\n5\n6\n7\neight\n"
    }
    with pytest.raises(FumehoodError, match="has ended already"):
        workflows.cancel(run.id)

    waiting = workflows.run(flow(hood, steps[1]))
    assert (workflows.gc(), workflows.gc(keep_days=0)) == (0, 1)
    assert [kept.id for kept in workflows.runs()] == [waiting.id]


def test_the_command_line_leaves_an_approval_waiting_across_a_restart(hood):
    steps = (
        {"id": "a", "run": r"printf 'a\033[2J\n'; echo >> a"},
        {"id": "b", "run": "true"},
        {"id": "ok", "needs": ["a"], "approve": "Go on?"},
        {
            "id": "z",
            "needs": ["b", "ok"],
            "run": 'echo "$INPUT_V"',
            "with": {"v": "${{ inputs.v }}"},
        },
    )
    file = flow(hood, *steps, inputs={"v": None}, outputs={"z": "${{ steps.z.output }}"})
    done = hood.cli("workflow", "run", file, "-i", "v=1=2")
    run_id, question = re.search(
        r"(?s)run (\w+) \(flow\) is waiting.*allow (\w+)", done.stderr
    ).groups()
    assert (done.returncode, "a | a\\x1b[2J\n" in done.stderr) == (75, True)
    assert hood.cli("workflow", "status", run_id).stdout.splitlines()[:5] == [
        f"run {run_id} (flow) is waiting",
        "✓   a   run      done",
        "├─✓ b   run      done",
        f"? │ ok  approve  waiting   question {question}",
        "○─╯ z   run      pending",
    ]
    hood.records().allow(question)
    done = hood.cli("workflow", "resume", run_id, "--json")
    assert (done.returncode, json.loads(done.stdout)["outputs"], hood.read("a")) == (
        0,
        {"z": "1=2"},
        "\n",
    )
