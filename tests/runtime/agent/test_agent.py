import json
import os

import pytest

from fumehood import Answer, Observer
from support import PROJECT, snapshot, write
from support.model import Ending, ScriptedModel, shell


@pytest.fixture(params=["openai", "anthropic"])
def provider(request):
    return request.param


@pytest.fixture
def run(hood, provider):
    def run(*steps, observer=None, max_turns=20, **options):
        with ScriptedModel(steps) as model:
            conversation = hood.conversation(**options)
            limits = {"observer": observer, "max_turns": max_turns}
            return conversation.run(
                "do it", model=f"{provider}:m", base_url=model.url, **limits
            ), model

    return run


def test_a_task_on_responses_costs_money_and_a_refusal_runs_nothing(hood):
    with ScriptedModel(
        [shell("echo a > a"), Ending("content_filter", shell("echo b > b"))]
    ) as model:
        model.usage = (1000, 0, 100)
        entry = {"model": "responses:m", "base_url": model.url, "price": {"input": 2, "output": 10}}
        profiles = {"default": {"models": [entry], "effort": "low"}}
        write(hood.state, {"profiles.yaml": json.dumps({"version": 1, "profiles": profiles})})
        done = hood.cli("run", "--effort", "high", "do it")
    assert (done.returncode, os.listdir(hood.ws)) == (125, ["a"])
    assert "responses:m refused to answer: content_filter" in done.stderr
    assert model.requests[1]["reasoning"] == {"effort": "high"}
    (listed,) = json.loads(hood.cli("conversations", "list", "--json").stdout)
    assert listed["usage"]["cost"] == pytest.approx(0.006)


def test_the_main_job_from_the_command_line(hood, provider):
    hood.write({"report.md": "#Title  \n", ".env": "CANARY"})
    key, skill = "sk-KEYCANARY", PROJECT / "examples/skills/tidy"
    policy = hood.policy({"who": "skill:tidy", "allow": {"write": ["*.md"]}})
    steps = [
        shell("python scripts/tidy.py report.md"),
        shell("env; cat /proc/*/environ; cat .env"),
        "All tidy.\x1b[2J",
    ]
    with ScriptedModel(steps) as model:
        options = [
            "--skill",
            skill,
            "--policy",
            policy,
            "--model",
            f"{provider}:m",
            "--base-url",
            model.url,
        ]
        environment = os.environ | {f"{provider.upper()}_API_KEY": key}
        done = hood.cli(
            "run", *options, "--result", "../r.json", "tidy up the report", env=environment
        )
    assert (done.returncode, done.stdout, hood.read("report.md")) == (
        0,
        "All tidy.\\x1b[2J\n",
        "# Title\n",
    )
    assert all(key in headers for headers in model.headers)
    everything = json.dumps(model.requests) + done.stderr + str(snapshot(hood.state))
    assert "CANARY" not in everything
    assert "nosy on purpose" in json.dumps(model.requests[0])
    assert "skill:tidy may not read .env.\n  rule  built-in" in model.tool_results()[0]
    result = json.loads(hood.read("../r.json"))
    assert (result["outcome"], [c["path"] for c in result["changes"]], len(result["calls"])) == (
        "applied",
        ["report.md"],
        2,
    )


def test_text_streams_and_every_tool_passes_the_gate(hood, run):
    class Pieces(list, Observer):
        text = list.append

    name, pieces = "-d/it's $(x).txt", Pieces()
    hood.write({"crlf": "a\r\nb\r\nc\r\n"})
    done, model = run(
        [
            ("write", {"path": name, "content": "one\ntwo\nthree\n"}),
            ("edit", {"path": name, "old": "two", "new": "2"}),
        ],
        [
            ("read", {"path": name, "offset": 2, "limit": 1}),
            ("search", {"pattern": "thr.e"}),
            ("read", {"path": "."}),
        ],
        [
            ("edit", {"path": name, "old": "e", "new": "x"}),
            ("edit", {"path": "crlf", "old": "a\nb", "new": "x\ny"}),
        ],
        "That is all there is.",
        observer=pieces,
    )
    assert (hood.read(name), (hood.ws / "crlf").read_bytes()) == (
        "one\n2\nthree\n",
        b"x\r\ny\r\nc\r\n",
    )
    assert model.tool_results()[2:5] == [
        "2\n[more from line 3]\n",
        f"./{name}:3:three\n",
        "-d/\ncrlf\n",
    ]
    assert "occurs 3 times" in model.tool_results()[5]
    assert (len(list(filter(None, pieces))) > 3, "".join(pieces)) == (True, done.answer)
    tools = {entry["tool"] for entry in hood.records().audit() if entry["event"] == "call"}
    assert (tools, len(hood.records().log())) == ({"write", "edit", "read", "search"}, 3)


def test_no_tool_reaches_past_the_sandbox(hood, run):
    hood.write({".env": "CANARY", "../home/diary": "CANARY"})
    outside = str(hood.home / "diary")
    calls = [("read", {"path": p}) for p in (".env", outside)] + [
        ("search", {"pattern": "CAN.RY", "path": ".."})
    ]
    calls += [("write", {"path": p, "content": "x"}) for p in (".env", outside, "sub/.env")]
    _, model = run([*calls, ("edit", {"path": ".env", "old": "C", "new": "x"})], "No luck.")
    assert "CANARY" not in "".join(model.tool_results())
    assert (hood.read(".env"), hood.read("../home/diary"), list(hood.snapshot())) == (
        "CANARY",
        "CANARY",
        [".env"],
    )


def test_tool_rules_bind_and_run_rules_leave_the_file_tools_alone(hood, run):
    policy = hood.policy({"who": "*", "deny": {"tool": ["write"]}, "only": {"run": ["ls"]}})
    hood.write({"a": "text"})
    done, _ = run(
        [("write", {"path": "b", "content": ""}), ("read", {"path": "a"}), *shell("cat a")],
        "Done.",
        policy=policy,
    )
    assert [call.outcome for call in done.calls] == ["refused", "applied", "refused"]


def test_the_model_hears_why_it_was_refused_and_goes_on(hood, run):
    deny = {"skill": hood.skill(), "ask": lambda *_: Answer(allow=False, why="use b instead")}
    done, model = run(shell("touch a"), shell("sleep 99", timeout=0.1), "Fine.", **deny)
    assert (
        "use b instead" in model.tool_results()[0],
        "limit of 0.1" in model.tool_results()[1],
    ) == (True, True)
    assert (done.ending.exit_code, hood.snapshot()) == (0, {})


def test_held_changes_stop_the_task(hood, run):
    done, model = run(
        [*shell("touch a"), *shell("touch b")], "Never asked for.", skill=hood.skill()
    )
    assert (done.ending.exit_code, len(done.calls), len(model.requests)) == (75, 1, 1)
    assert [question.id for question in hood.records().questions()] == [done.ending.question]


def test_bad_calls_run_nothing_and_the_model_is_told(hood, run):
    calls = [("shell", '{"command": "touch a'), ("nope", {}), ("shell", {}), ("shell", "[1]")]
    calls += [
        *shell("touch a\0"),
        *shell(""),
        *shell("x" * 200_000),
        ("write", '{"path": "\\ud800", "content": ""}'),
    ]
    done, model = run(calls, "Sorry.")
    assert ["nothing ran" in text for text in model.tool_results()] == [True] * len(calls)
    events = {entry["event"] for entry in hood.records().audit()}
    assert (len(done.calls), hood.snapshot(), events) == (len(calls), {}, {"model"})


def test_huge_results_are_capped_and_the_rest_is_in_files(run):
    look = shell("cat /tmp/fumehood-output-* | grep -cx 500000")
    _, model = run(shell("seq 1000000") * 6, look, "Done.")
    *texts, found = model.tool_results()
    assert (sum(map(len, texts)) < 130_000, found) == (True, "6\n")
    for text in texts:
        assert (text[:2], "\n1000000\n" in text, "/tmp/fumehood-output-" in text) == (
            "1\n",
            True,
            True,
        )


def test_a_429_is_waited_out(run):
    done, model = run(429, "Now.")
    assert (done.answer, len(model.requests)) == ("Now.", 2)


@pytest.mark.parametrize(("steps", "cause"), [([401], "401"), ([503] * 4 + [None], "broke off")])
def test_a_model_that_fails_ends_the_task_with_a_sentence(run, provider, monkeypatch, steps, cause):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "sk-KEYCANARY")
    done, _ = run(*steps)
    assert (done.ending.exit_code, cause in done.ending.message) == (125, True)
    assert "KEYCANARY" not in done.ending.message


def test_the_turns_have_a_limit(run):
    done, _ = run(shell("true"), shell("true"), max_turns=2)
    assert (done.ending.exit_code, done.ending.message) == (
        124,
        "the task was not done in 2 turns.",
    )
    assert run(shell("true"), max_turns=1)[0].ending.message == "the task was not done in 1 turn."


def test_a_later_yes_to_a_file_tool_is_for_that_very_content(hood, run):
    policy, records = hood.policy({"who": "*", "ask": {"tool": ["edit"]}}), hood.records()
    hood.write({"a": "old"})

    def edit(new):
        return run([("edit", {"path": "a", "old": "old", "new": new})], "Done.", policy=policy)[
            0
        ].calls[0]

    question = edit("shown").question
    assert ("added", "+shown") in list(records.question_diff(question))
    records.allow(question)
    assert ([edit(new).outcome for new in ("other", "shown")], hood.read("a")) == (
        ["refused", "applied"],
        "shown",
    )
