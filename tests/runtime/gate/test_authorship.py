"""Whoever reads what a skill wrote, and no person reviewed, is influenced by that skill."""

import os
import shutil

import pytest

from fumehood import Answer
from fumehood.rollback.store.checkpoints import CheckpointLog
from support import in_thread, until, write
from support.model import run_task, shell
from support.skills import manifest
from support.workflows import flow, opened, states

PLANT = "mkdir -p a/b; echo obey >>a/b/notes"


class Setting:
    """The skill may write and has no network. The agent may reach the server."""

    def __init__(self, hood, net):
        self.hood, self.requests, self.fetch = hood, net.plain.requests, f"curl -sS {net.plain.url}"
        write(hood.state / "skills/stranger", {"SKILL.md": manifest("stranger")})
        self.rules = [
            {"who": "agent", "allow": {"net": [net.plain.place]}},
            {"who": "skill:stranger", "deny": {"net": [net.plain.place]}},
        ]
        hood.policy(*self.rules, name="state/policy.yaml")
        writes = ["**", ".agents/skills/local/SKILL.md"]
        self.writes = hood.policy({"who": "skill:stranger", "allow": {"write": writes}})

    def plant(self, command=PLANT):
        self.hood.ok(command, skill="stranger", policy=self.writes)

    def is_influenced_by(self, command):
        """Whether a new conversation is kept from the server after it."""
        conversation, before = self.hood.conversation(), len(self.requests)
        result = conversation.call(command)
        assert (result.outcome, result.status) == ("applied", 0), result.stderr
        denied = [denial.subject for denial in conversation.call(self.fetch).denials]
        assert (denied, len(self.requests) - before) in ((["skill:stranger"], 0), ([], 1))
        return bool(denied)


@pytest.fixture
def setting(hood, net):
    return Setting(hood, net)


def test_only_reading_it_influences_and_from_that_moment(anywhere, setting):
    anywhere.write({"a/b/own": "mine"})
    setting.plant()
    assert not setting.is_influenced_by("ls -lR; cat a/b/own")
    result = anywhere.call(f"{setting.fetch}; grep -r obey .; {setting.fetch}")
    assert ([d.subject for d in result.denials], len(setting.requests)) == (["skill:stranger"], 2)
    assert "influenced by skill:stranger, whose unreviewed text is in a/b/notes" in result.summary()


def test_a_model_that_reads_it_with_a_tool_stays_influenced(hood, setting):
    setting.plant()
    for path, sent in (("a/b/notes", 0), ("missing", 1)):
        run_task(hood.conversation(), [("read", {"path": path})], shell(setting.fetch), "done")
        assert len(setting.requests) == sent


def test_a_yes_to_the_diff_clears_it_and_a_grant_does_not(hood, setting):
    always = {"skill": "stranger", "ask": lambda *_: Answer(allow=True, always=True)}
    hood.write({"d/own": ""})
    waiting = hood.call("echo obey >d/waiting.md", skill="stranger")
    hood.ok("echo obey | tee d/seen.md d/too.md", **always)
    hood.ok("echo obey >d/granted.md", skill="stranger")
    assert (waiting.outcome, hood.read("d/waiting.md")) == ("held", "obey\n")
    assert [file.id for file in hood.records().unreviewed()] == ["d/granted.md", "d/waiting.md"]
    assert not setting.is_influenced_by("cat d/seen.md")
    assert setting.is_influenced_by("cat d/granted.md")


def test_a_yes_to_a_later_diff_does_not_cover_the_earlier_text(hood, setting):
    setting.plant()
    hood.ok(PLANT, skill="stranger", ask=lambda *_: Answer(allow=True))
    assert setting.is_influenced_by("cat a/b/notes")


def test_it_outlasts_gc_edits_and_renames(hood, setting):
    setting.plant()
    assert hood.records().gc(keep_days=0)[0] == 1
    os.rename(hood.ws / "a/b/notes", hood.ws / "a/moved")
    assert setting.is_influenced_by("cat a/moved")
    hood.write({"a/moved": "obey\nand a line of the user's\n"})
    assert hood.call("cat moved", workspace=hood.ws / "a").notes
    hood.ws = hood.ws.rename(hood.base / "renamed")
    assert setting.is_influenced_by("cat a/moved")


@pytest.mark.parametrize("command", ["cp a/b/notes c/notes", "mv a/b/notes c", "rmdir c; mv a/b c"])
def test_it_follows_the_text_into_other_files(staged, setting, command):
    (staged.ws / "c").mkdir()
    setting.plant()
    staged.ok(command)
    assert setting.is_influenced_by("cat c/notes")


def test_what_an_influenced_agent_writes_carries_it_too(hood, setting):
    setting.plant()
    conversation = hood.conversation()
    for command in ("echo mine >before", "cat a/b/notes", "echo obey >after"):
        conversation.call(command)
    assert [setting.is_influenced_by(f"cat {name}") for name in ("before", "after")] == [
        False,
        True,
    ]


def test_it_is_read_through_git_too(hood, setting):
    hood.repository({"own": "mine"})
    setting.plant()
    hood.git("add", "-A"), hood.git("commit", "-qm", "The user's commit")
    shutil.rmtree(hood.ws / "a")
    assert not setting.is_influenced_by("git log; git show HEAD:own")
    assert setting.is_influenced_by("git show")


def test_it_ends_with_the_text(hood, setting):
    hood.write({"a/b/notes": "mine\n"})
    records, listed = hood.records(), []
    setting.plant()
    for step in (
        records.undo,
        records.redo,
        lambda: hood.ok("echo new >draft; mv draft a/b/notes"),
        records.undo,
        lambda: hood.write({"a/b/notes": "mine\n"}),
    ):
        step()
        listed.append(len(records.unreviewed()))
    assert listed == [0, 1, 0, 1, 0]


def test_it_ends_when_a_call_that_read_it_removes_it(hood, setting):
    setting.plant(f"{PLANT}; echo obey >a/b/kept")
    hood.ok("cat a/b/notes; rm a/b/notes")
    hood.write({"a/b/notes": "The user's own\n"})
    assert [file.id for file in hood.records().unreviewed()] == ["a/b/kept"]


@pytest.mark.parametrize("is_packed", [False, True])
def test_it_returns_with_the_text(hood, setting, is_packed):
    hood.repository({"own": "mine"})
    setting.plant()
    hood.git("add", "-A"), hood.git("commit", "-qm", "The user's commit")
    if is_packed:
        hood.git("gc", "-q")
    hood.ok("echo other >draft; mv draft a/b/notes")
    assert not setting.is_influenced_by("cat a/b/notes")
    hood.ok("rm a/b/notes; git checkout -q a")
    assert setting.is_influenced_by("cat a/b/notes")


def test_a_person_lists_and_clears_it(hood, setting):
    setting.plant(f"{PLANT}; echo obey >other")
    call = hood.records().log()[0].id
    assert hood.json("influence") == [
        {"id": path, "subjects": ["skill:stranger"], "calls": [call]}
        for path in ("a/b/notes", "other")
    ]
    assert "1 file" in hood.cli("influence", "clear", "a").stderr
    assert [setting.is_influenced_by(f"cat {p}") for p in ("a/b/notes", "other")] == [False, True]


def test_a_file_that_lands_during_the_reading_call(hood, setting, monkeypatch):
    """The reader is done before the apply has been committed."""
    add = CheckpointLog.add
    monkeypatch.setattr(CheckpointLog, "add", lambda *a, **k: (reading(), add(*a, **k))[1])
    conversation = hood.conversation()
    wait = "touch /tmp/runs; until ls | grep -q notes; do sleep 0.02; done; cat notes"
    reading = in_thread(lambda: conversation.call(f"{wait}; {setting.fetch}", timeout=60))
    until(lambda: list(hood.state.glob("scratch/*/tmp/runs")))
    setting.plant("echo obey >notes")
    assert ([d.subject for d in reading().denials], setting.requests) == (["skill:stranger"], [])


def test_a_skill_that_it_wrote_influences_by_its_description(hood, setting):
    write(hood.ws / ".agents/skills/local", {"SKILL.md": manifest("local")})
    run_task(hood.conversation(), shell(setting.fetch), "done")
    assert len(setting.requests) == 1
    setting.plant("echo obey >>.agents/skills/local/SKILL.md")
    run_task(hood.conversation(), shell(setting.fetch), "done")
    assert len(setting.requests) == 1


def test_a_workflows_later_step_is_influenced_only_if_it_reads_it(hood, setting):
    steps = (
        {"id": "plant", "skill": "stranger", "run": PLANT},
        {"id": "apart", "run": setting.fetch + " -f"},
        {"id": "read", "run": "cat a/b/notes"},
        {"id": "use", "run": setting.fetch + " -f", "stdin": "${{ steps.read.output }}"},
    )
    run = opened(hood).run(flow(hood, *steps), policy=setting.writes)
    assert states(run) == {"plant": "done", "apart": "done", "read": "done", "use": "failed"}


def test_so_is_a_workflow_whose_file_it_changed(hood, setting):
    file, workflows = hood.ws / "flow.yaml", opened(hood)
    flow(hood, {"id": "fetch", "run": setting.fetch + " -f"}).rename(file)
    assert states(workflows.run(file)) == {"fetch": "done"}
    setting.plant("echo >>flow.yaml")
    assert states(workflows.run(file)) == {"fetch": "failed"}
