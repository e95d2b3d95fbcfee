"""What the previous release stored still opens, applies and undoes. Its own code stores it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from fumehood import Answer, FumehoodError, resume
from fumehood.rollback import Workspace
from fumehood.runtime.fleet.worker.changeset_zip import unpacked
from fumehood.runtime.tools.mcp.settings import find_servers
from support import snapshot, write
from support.model import ScriptedModel, run_task
from support.plugins import plugin
from support.release import released

RELEASE = "c1412d2"
FILES = {"text": "1\n2\n3\n4\n5\n6\n", "data": b"\0old", "tool": "", "gone/deep/x": "x\n", "z": ""}
CHANGE = (
    "sed -i s/1/one/ text; printf '\\0new' > data; chmod 755 tool; rm -r gone; ln -sfn data link;"
    "mkdir -p made/empty; echo made > made/file; chmod 750 made; rm z; mkdir z; echo z > z/z"
)
DIFF = {"-1", "+one", "-x", "+made"}
PRELUDE = """
import os, pathlib, signal, sys
import fumehood
from fumehood import Conversation, Records
assert fumehood.__file__.startswith(os.environ["PYTHONPATH"])
command, *arguments = sys.argv[1:]
"""
KILLED = """
moment, skill = arguments
def has_come(event, details):
    if moment == "before the swap":
        return event == "os.rename" and str(details[1]).endswith(".swap")
    if moment == "in the swap":
        return event == "os.rename" and str(details[1]) == "text"
    return event == "os.remove" and str(details[0]).endswith(".old")
question = Conversation(skill=skill).call(command).question
print(question, flush=True)
sys.addaudithook(lambda *event: has_come(*event) and os.kill(os.getpid(), signal.SIGKILL))
Records().allow(question)
"""
PARCEL = """
from fumehood.runtime.fleet.parcel import packed
conversation = Conversation(arguments[0])
conversation.call(command)
history = conversation._state.history
pathlib.Path(arguments[1]).write_bytes(packed(history, history.log(arguments[0])[0].stage))
"""


@pytest.fixture(scope="session")
def release_source(request, tmp_path_factory):
    return released(getattr(request, "param", RELEASE), tmp_path_factory.mktemp("release"))


@pytest.fixture
def release(hood, release_source):
    """Runs a script with the release's code, on the stage that needs nothing compiled."""

    def run(script, *arguments, status=0, **variables):
        variables |= {"PYTHONPATH": str(release_source), "FUMEHOOD_STAGE": "mirror"}
        command = [sys.executable, "-c", PRELUDE + script, CHANGE, *arguments]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout.split()

    return run


def fill(folder):
    write(folder, FILES)
    (folder / "link").symlink_to("text")
    (folder / "gone/deep").chmod(0o700)
    os.setxattr(folder / "data", "user.origin", b"mine")
    return folder


@pytest.fixture
def trees(hood):
    """The workspace as it is, and as the change leaves it when run bare."""
    fill(hood.ws)
    subprocess.run(["sh", "-ec", CHANGE], cwd=fill(hood.base / "bare"), check=True)
    return hood.snapshot(), snapshot(hood.base / "bare")


def succeeds(hood, *arguments):
    done = hood.cli(*arguments)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def check_the_checkpoint(hood, before, after):
    """The newest is applied, and can be shown, undone and redone."""
    assert hood.snapshot() == after
    assert succeeds(hood, "diff") >= DIFF
    for verb, tree in (("undo", before), ("redo", after)):
        succeeds(hood, verb)
        assert hood.snapshot() == tree
        # The release stored no attributes, which does not mean that there were none.
        assert os.getxattr(hood.ws / "data", "user.origin") == b"mine"


def test_an_applied_checkpoint(hood, release, trees):
    (call,) = release("print(Conversation().call(command).id)")
    assert [(c["id"], c["undone"]) for c in hood.json("log")] == [(call, False)]
    check_the_checkpoint(hood, *trees)


def test_an_undone_checkpoint(hood, release, trees):
    (call,) = release("print(Conversation().call(command).id); Records().undo()")
    assert [(c["id"], c["undone"]) for c in hood.json("log")] == [(call, True)]
    assert hood.snapshot() == trees[0]
    succeeds(hood, "redo")
    check_the_checkpoint(hood, *trees)


def test_a_checkpoint_outlasts_newer_calls_and_gc_and_keeps_later_edits(hood, release, trees):
    (call,) = release("print(Conversation().call(command).id)")
    hood.ok("echo 7 >> text; touch data made/file")
    succeeds(hood, "gc")
    succeeds(hood, "undo", call)
    assert hood.snapshot() == trees[0] | {"text": (*trees[0]["text"][:2], b"1\n2\n3\n4\n5\n6\n7\n")}


def test_a_held_change(hood, release, trees):
    script = "print(Conversation(skill=arguments[0]).call(command).question)"
    (question,) = release(script, hood.skill())
    assert [waiting.id for waiting in hood.records().questions()] == [question]
    succeeds(hood, "gc", "--keep-days", "0")
    assert succeeds(hood, "approvals", "show", question) >= DIFF
    assert hood.snapshot() == trees[0]
    succeeds(hood, "approvals", "allow", question)
    check_the_checkpoint(hood, *trees)


@pytest.mark.parametrize("moment", ["before the swap", "in the swap", "after the commit"])
def test_the_journal_of_a_killed_apply(hood, release, trees, moment):
    before, after = trees
    (question,) = release(KILLED, moment, hood.skill(), status=-signal.SIGKILL)
    assert hood.snapshot() not in trees
    committed = moment == "after the commit"
    assert len(hood.json("log")) == (1 if committed else 0)
    assert hood.snapshot() == (after if committed else before)
    succeeds(hood, "approvals", "allow", question)
    assert len(hood.json("log")) == 1
    check_the_checkpoint(hood, before, after)


def test_a_fleet_parcel(hood, release, trees):
    parcel, other_worker = hood.base / "parcel.zip", str(hood.base / "other-state")
    release(PARCEL, fill(hood.base / "other"), parcel, FUMEHOOD_HOME=other_worker)
    history = hood.records()._history  # As a worker does, when it takes up a job.
    stage = unpacked(history, Workspace(str(hood.ws)), parcel.read_bytes())
    history.apply(stage, "0123abcd", "an earlier call of the job", ())
    check_the_checkpoint(hood, *trees)


def test_an_installed_skill_is_still_there_and_can_be_removed(hood, release):
    script = "registry = fumehood.Registry(); registry.apply(registry.plan_install(arguments[0]))"
    release(script, hood.skill("s"))
    assert "name: s" in hood.ok("cat $SKILL_DIR/SKILL.md", skill="s")
    assert (hood.cli("skill", "remove", "s").returncode, hood.json("skill", "list")) == (0, [])


def test_what_a_skill_wrote_unreviewed_influences_its_readers_even_after_gc(hood, release):
    script = """
skill, policy = arguments
Conversation(skill=skill, policy=policy).call("echo a > allowed")
Records().allow(Conversation(skill=skill).call("echo b > reviewed").question)
Conversation().call("echo c > own")
"""
    release(script, hood.skill(), hood.policy({"who": "*", "allow": {"write": ["**"]}}))
    assert hood.records().gc(keep_days=0)[0] == 3
    conversation, influences = hood.conversation(), []
    for command in ("cat reviewed own", "cat allowed"):
        influences.append((conversation.call(command).status, conversation.influences))
    assert influences == [(0, ()), (0, ("skill:helper",))]


STORED = """
from fumehood.runtime.agent.messages import Reply, ToolCall, Usage
try:
    from fumehood.runtime.agent.providers import fallback
except ImportError:
    from fumehood.runtime.agent import fallback
thinking = ({"type": "thinking", "thinking": "OLD", "signature": "s"},)
calls = (ToolCall("c", "shell", '{"command": "echo EARLIER"}'),)
reply = Reply("", calls, False, thinking, Usage(9, 1, 0, 1), "anthropic:m")
fallback.Fallback.reply = lambda *_, **__: reply
with Conversation() as conversation:
    done = conversation.run("do it", model="anthropic:m", base_url=arguments[0], max_turns=1)
print(done.conversation)
"""


BETWEEN_CALLS = """
import dataclasses
later = ToolCall("d", "shell", '{"command": "echo LATER"}')
reply = dataclasses.replace(reply, calls=(*calls, later))
class Killing(fumehood.Observer):
    def call(self, tool, label):
        if "LATER" in label:
            os.kill(os.getpid(), signal.SIGKILL)
Conversation().run("do it", model="anthropic:m", base_url=arguments[0], observer=Killing())
"""


@pytest.mark.parametrize(
    "release_source",
    [RELEASE, pytest.param("49fe6a0", marks=pytest.mark.long), "ac6f632"],
    indirect=True,
)
def test_a_conversation_that_was_killed_between_two_calls_resumes(hood, release):
    """The release's client needs an SDK that is no longer installed, so its replies are given."""
    with ScriptedModel(["Again."]) as model:
        script = STORED.partition("with Conversation")[0] + BETWEEN_CALLS
        release(script, model.url, status=-signal.SIGKILL)
        done = hood.cli("resume")
    assert (done.returncode, done.stdout) == (0, "Again.\n"), done.stderr
    assert model.tool_results() == ["EARLIER\n", "LATER\n"]
    assert "OLD" not in str(model.requests)  # Its signature covers tools that have since changed.


PLUGINS = """
registry = fumehood.Registry(kind="plugin")
registry.apply(registry.plan_install(arguments[1]))
"""


@pytest.mark.parametrize("commit", [RELEASE, "ac6f632"])
def test_a_plugin_s_loop_resumes_and_what_it_cannot_obey_is_asked(hood, tmp_path_factory, commit):
    """Its stored spec has no `own_blocked`, and that release passed over these restrictions."""
    files = {"agents/a.md": "---\ntools: Bash, Read, Edit\ndisallowedTools: Edit\n---\nLook."}
    files["settings.json"] = '{"permissions": {"deny": ["Bash"]}}'
    files[".mcp.json"] = json.dumps({"db": {"command": "true", "disabledTools": ["drop"]}})
    script = PRELUDE + PLUGINS + STORED.replace('"do it"', '"/kit:a do it"')
    environment = {"PYTHONPATH": str(released(commit, tmp_path_factory.mktemp("release")))}
    environment = os.environ | environment | {"FUMEHOOD_STAGE": "mirror"}
    with ScriptedModel(["Again."]) as model:
        command = [sys.executable, "-c", script, "", model.url, plugin(hood, files=files)]
        stored = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert stored.returncode == 0, stored.stderr
        with pytest.raises(FumehoodError, match="cannot obey `permissions` in settings"):
            run_task(hood.conversation())
        with resume(stored.stdout.strip()) as chat, pytest.raises(FumehoodError, match="obey"):
            chat.go_on()
        with resume(stored.stdout.strip(), ask=lambda *_: Answer(allow=True)) as chat:
            assert chat.go_on().answer == "Again."
    assert model.tool_results() == ["EARLIER\n"]
    assert {tool["name"] for tool in model.requests[0]["tools"]} == {"shell", "read"}
    (server,) = find_servers(str(hood.ws), hood.state)
    assert (server.entry, "cannot obey `disabledTools`" in server.problem) == (None, True)
