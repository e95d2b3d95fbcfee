"""Adding schedules, by hand and on the model's word, and what their runs may do."""

import os
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

import pytest
from croniter import croniter
from hypothesis import given, settings, strategies as st

from fumehood import Answer, FumehoodError, Schedules, install_worker_unit, worker_unit
from fumehood.policy import Subject
from fumehood.runtime.schedules.timing import Timing
from support import examples
from support.model import ScriptedModel, run_task

CHANGES = [datetime(2026, *day, tzinfo=UTC).timestamp() for day in ((3, 29, 1), (10, 25, 1))]


@pytest.fixture
def schedules(hood):
    with Schedules() as opened:
        yield opened


def proposing(**arguments):
    return [("propose_schedule", {"name": "nightly", "cron": "30 2 * * *", **arguments})]


@settings(max_examples=examples(60))
@given(
    st.sampled_from(["30 2 * * *", "*/20 1-3 * * *", "@hourly", "0 3 * * sun"])
    | st.integers(1, 3000).map("{}m".format),
    st.sampled_from(CHANGES),
    st.integers(-9000, 9000),
)
def test_the_times_are_those_that_dbos_fires(when, change, offset):
    added, now = change - 200_000 + offset % 977, change + offset
    timing = Timing.of(
        *((None, when) if when.endswith("m") else (when, None)), "Europe/Berlin", added
    )
    line, zone = timing.crontab
    start = max(added, now - 3 * timing.seconds) if timing.seconds else added
    start = max(start, now - 20_000)
    fired = croniter(line, datetime.fromtimestamp(start, ZoneInfo(zone)), second_at_beginning=True)
    times = takewhile(now.__ge__, (moment.timestamp() for moment in fired.all_next(datetime)))
    due = list(filter(timing.is_due_at, times))
    assert due == list(takewhile(now.__ge__, timing.after(start)))
    assert [timing.latest(now, n, start) for n in (1, 3)] == [due[-1:], due[-3:]]


def test_the_next_times_name_a_repeated_one_once():
    timing = Timing.of("30 2 * * *", None, "europe/berlin", CHANGES[1] - 86400)
    for now, first in ((CHANGES[1] - 7200, 25), (CHANGES[1], 26)):
        assert [moment.day for moment in islice(timing.coming(now), 2)] == [first, first + 1]


def test_bad_input_names_its_cause_and_adds_nothing(hood, schedules):
    hood.write({"flow.yaml": "name: f\nsteps:\n  - {id: a, needs: [b], run: x}\n"})
    good = {
        "name": "n",
        "cron": " 30  2 * * MON-Fri\r\n",
        "zone": "america/new york",
        "command": "x",
    }
    for wrong, cause in [
        ({"name": "a/b"}, "is no name"),
        ({"every": "1h"}, "either a cron line or an interval"),
        *(
            ({"cron": line}, "is no cron line")
            for line in ("", "* * * * * *", "R * * * *", "٣ * * * *")
        ),
        *(({"cron": line}, "no valid cron line") for line in ("61 * * * *", "@reboot")),
        ({"cron": "0 0 30 2 *"}, "never comes"),
        *(
            ({"cron": None, "every": t}, "no interval")
            for t in ("30s", "0m", "1.5h", "400d", "5", "")
        ),
        ({"zone": "../../etc/passwd"}, "no time zone"),
        ({"task": "and this"}, "exactly one of"),
        ({"command": " "}, "empty"),
        ({"command": None, "workflow": "flow.yaml"}, "flow.yaml:3"),
        ({"missed": "all", "overlap": "skip"}, "only one of the missed"),
        ({"overlap": "never"}, "must be one of"),
        ({"tools": ["read"]}, "must include shell"),
        ({"tools": []}, "is no tool"),
        ({"timeout": float("nan")}, "no time limit"),
        ({"model": "gpt"}, "name a model"),
    ]:
        with pytest.raises(FumehoodError, match=cause):
            schedules.add(**good | wrong)
    assert schedules.list() == []
    assert schedules.add(**good).when == "30 2 * * mon-fri (America/New_York)"
    with pytest.raises(FumehoodError, match="already"):
        schedules.add(**good | {"name": "N"})


def test_the_commands(hood):
    words = ("sh", "-c", "echo 'é: \x1b[1m#' > out")
    added = hood.cli("schedule", "add", "Tidy", "--every", "90m", "--", *words)
    assert ("every 90m" in added.stderr, "no worker is running" in added.stderr) == (True, True)
    with Schedules() as schedules:
        schedules.pause("tidy")
        assert schedules.run("tidy").state == "done"
    assert hood.read("out") == "é: \x1b[1m#\n"
    (listed,) = hood.json("schedule", "list")
    assert (listed["name"], listed["next"], listed["tools"]) == ("tidy", None, ["shell"])
    assert hood.cli("schedule", "history", "tidy").stdout.split("\n")[1].endswith("run by hand")
    events = [entry["event"] for entry in hood.records().audit() if "schedule" in entry]
    assert events == ["schedule add", "schedule pause"]


def test_its_chain_and_its_tools_are_fixed(hood, schedules):
    policy = hood.policy({"who": "skill:helper", "deny": {"write": ["**"]}})
    schedules.add("free", every="1d", command="touch free", policy=policy)
    schedules.add("bound", every="1d", command="touch bound", policy=policy, skill=hood.skill())
    assert [schedules.run(name).state for name in ("free", "bound")] == ["done", "failed"]
    assert os.listdir(hood.ws) == ["free"]
    hood.skill(files={"new.py": ""})
    assert "has changed" in schedules.run("bound").why
    with ScriptedModel(["Done."]) as model:
        where = {"model": "openai:m", "base_url": model.url}
        schedules.add("task", every="1d", task="look", tools=["Read, search"], **where)
        assert (schedules.run("task").state, model.tools(0)) == ("done", ["read", "search"])


def test_a_proposal_is_always_a_question_and_keeps_influence_and_depth(hood, net, schedules):
    place = f"127.0.0.1:{net.plain.server_port}"
    rules = [
        {"who": "*", "allow": {"net": [place], "tool": ["*"]}},
        {"who": "skill:helper", "deny": {"net": ["*"]}},
        {"who": "*", "depth": ">=1", "deny": {"net": ["*"]}},
    ]
    command = f"curl -fsS http://{place}/x"
    for name in ("plain", "influenced", "deep"):
        conversation = hood.conversation(policy=hood.policy(*rules))
        conversation._gate.influence([Subject("skill:helper")] if name == "influenced" else [])
        conversation._gate = conversation._gate.derive(depth=int(name == "deep"))
        model = run_task(conversation, proposing(name=name, command=command), "Done.")
        assert "not scheduled yet" in model.tool_results()[0]
    records = hood.records()
    plain, influenced, deep = records.questions()
    shown = "\n".join(text for _, text in records.question_diff(influenced.id))
    assert ("influence skill:helper" in shown, command in shown) == (True, True)
    assert (schedules.list(), plain.offers) == ([], ())

    assert "was added" in hood.cli("approvals", "allow", plain.id, "--always").stderr
    assert ([s.name for s in schedules.list()], records.grants()) == (["plain"], [])
    assert [records.allow(question.id).outcome for question in (influenced, deep)] == [
        "applied"
    ] * 2
    states = [schedules.run(name).state for name in ("plain", "influenced", "deep")]
    assert (states, len(net.plain.requests)) == (["done", "failed", "failed"], 1)


def test_a_proposal_can_be_refused_forbidden_or_wrong(hood, schedules):
    answers = [Answer(allow=False), Answer(allow=True)]
    policy = hood.policy({"who": "skill:other", "deny": {"tool": ["propose_schedule"]}})
    conversation = hood.conversation(
        ask=lambda *_: answers.pop(0), policy=policy, skill=hood.skill()
    )

    def influenced():
        conversation._gate.influence([Subject("skill:other")])
        return proposing(name="other", task="t")

    wider = proposing(task="t", tools=["write"])
    steps = [
        proposing(cron="soon", task="t"),
        wider,
        *[proposing(task="t")] * 3,
        influenced,
        "Done.",
    ]
    wanted = [
        "no cron line",
        "cannot have write",
        "denied",
        "was added",
        "already",
        "skill:other may not",
    ]
    with ScriptedModel(steps) as model:
        tools = ["read", "propose_schedule"]
        with conversation.chat(model="openai:m", base_url=model.url, tools=tools) as chat:
            chat.say("do it")
    told = model.tool_results()
    assert [w in text for w, text in zip(wanted, told, strict=True)] == [True] * 6, told
    (added,) = schedules.list()
    assert (added.name, added.chain, added.tools) == (
        "nightly",
        ("agent", "skill:helper"),
        ("read",),
    )
    assert dict(added.facts())["model"] == f"openai:m at {model.url}"


def test_the_unit_is_for_this_installation(hood, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_KEYRING_PASSWORD", "SECRET")
    file = install_worker_unit(home='/srv/a "b" 100%')
    assert file == hood.home / ".config/systemd/user/fumehood-worker.service"
    lines = file.read_text().splitlines()
    assert f'ExecStart="{sys.executable}" -P -m fumehood worker' in lines
    assert r'Environment="FUMEHOOD_HOME=/srv/a \"b\" 100%%"' in lines
    assert "SECRET" not in worker_unit()
    with pytest.raises(FumehoodError, match="exists"):
        install_worker_unit()
    if not shutil.which("systemd-analyze"):
        return
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(hood.base))
    command = ["systemd-analyze", "--user", "--man=no", "verify", file]
    assert subprocess.run(command, capture_output=True).stderr == b""
    file.write_text(file.read_text().replace("Restart=always", "Restart=ever"))
    assert b"ever" in subprocess.run(command, capture_output=True).stderr
