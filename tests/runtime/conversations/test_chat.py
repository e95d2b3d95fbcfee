"""Stored conversations: going on with them, their budgets, compaction, rewind and search."""

import json
import os
import signal
import threading

import pytest

from fumehood import Conversations, FumehoodError, Observer, Usage, resume
from support import in_thread, processes_with, until, write
from support.model import Heard, ScriptedModel, shell, use
from support.plugins import hooked
from support.skills import manifest
from support.troupe import Troupe, spawn, steer, talk_in, wait

both = pytest.mark.parametrize("provider", ["openai", "anthropic"])


def place(hood, name, body="Do it."):
    write(hood.state / "skills" / name, {"SKILL.md": manifest(name, body)})
    return hood.state / "skills" / name


def profile(hood, **settings):
    text = json.dumps({"version": 1, "profiles": {"default": settings}})
    write(hood.state, {"profiles.yaml": text})


@both
def test_the_prefix_stays_the_same_through_tasks_and_a_resume(hood, provider):
    with Troupe(
        one=[shell("echo kept > /tmp/a"), "First.", "Second.", shell("cat /tmp/a"), "Third."]
    ) as model:
        model.usage = (100, 60, 10)
        with hood.conversation().chat(**model.options(provider)) as chat:
            assert [chat.say(text).answer for text in ("one", "two")] == ["First.", "Second."]
            with pytest.raises(FumehoodError, match="open elsewhere"):
                resume(chat.id)
        hood.close()
        hood.write({".claude/skills/late/README": ""})
        with resume() as again:
            done = again.say("three")
            assert (again.id, done.usage, again.usage) == (
                chat.id,
                Usage(200, 20, 120, 2),
                Usage(500, 50, 300, 5),
            )
            assert [(t.number, t.text, t.answer) for t in again.turns()] == [
                (1, "one", "First."),
                (2, "two", "Second."),
                (3, "three", "Third."),
            ]
    assert model.heard("one", "tool")[-1] == "kept\n"
    for earlier, later in zip(model.requests, model.requests[1:], strict=False):
        shortened = later | {"messages": later["messages"][: len(earlier["messages"])]}
        assert json.dumps(shortened) == json.dumps(earlier)


@both
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_in_mid_call_then_resumed(hood, provider, how):
    mark = f"{os.getpid()}.{how}1"
    calls = (
        shell("echo once >> log") + shell(f"echo no >> log; sleep {mark}") + shell("touch never")
    )
    script = "import fumehood, sys; fumehood.Conversation().run('go', model=sys.argv[1], base_url=sys.argv[2])"
    with Troupe(go=[calls, "Done."]) as model:
        run = in_thread(
            lambda: hood.python(
                f"import os; open('../pid', 'w').write(str(os.getpid())); {script}",
                *model.options(provider).values(),
            )
        )
        until(lambda: processes_with(f"sleep\0{mark}"))
        os.kill(int(hood.read("../pid")), how)
        run()
        with Conversations() as stored, resume() as chat:
            assert ([talk.state for talk in stored.list()], chat.unfinished) == (
                ["interrupted" if how == signal.SIGINT else "running"],
                True,
            )
            assert (chat.go_on().answer, chat.unfinished) == ("Done.", False)
    first, second, third = model.heard("go", "tool")
    assert ("applied 1 change" in first, "nothing ran" in third) == (True, True)
    assert ("interrupted" if how == signal.SIGINT else "it changed no file") in second
    assert (list(hood.snapshot()), hood.read("log")) == (["log"], "once\n")


def test_a_call_that_landed_just_before_a_kill_is_told_and_not_repeated(hood):
    script = """
import fumehood, os, sys
class Dying(fumehood.Observer):
    def result(self, result):
        os.kill(os.getpid(), 9)
fumehood.Conversation().run('go', model=sys.argv[1], base_url=sys.argv[2], observer=Dying())
"""
    with Troupe(go=[shell("echo once >> log") + shell("touch next"), "Done."]) as model:
        assert hood.python(script, *model.options().values()).returncode == -9
        with resume() as chat:
            chat.go_on()
    assert (hood.read("log"), hood.read("next")) == ("once\n", "")
    assert "applied 1 change (log)" in model.heard("go", "tool")[0]


def test_held_changes_suspend_it_until_they_are_answered_even_within_a_skill(hood):
    place(hood, "pdf", "!`echo inline >> log; echo OUTPUT`")
    its = [
        shell("echo its >> log; echo printed; touch /tmp/mark") + shell("touch denied"),
        shell("(cd /tmp; ls mark)"),
        "Filled.",
    ]
    with Troupe(go=[use("pdf", "fill"), "Done."], fill=its) as model:
        done = hood.conversation().run("go", **model.options())
        hood.close()
        records = hood.records()
        for answer in (records.allow, records.allow, lambda q: records.deny(q, why="not that")):
            with resume() as chat:
                assert [d.ending.question for d in (chat.go_on(), chat.say("never heard"))] == [
                    done.ending.question
                ] * 2
                answer(done.ending.question)
                done = chat.go_on()
    assert (done.answer, list(hood.snapshot()), hood.read("log")) == (
        "Done.",
        ["log"],
        "inline\nits\n",
    )
    first, second, third = model.heard("fill", "tool")
    assert (first.startswith("printed"), "not that" in second, third) == (True, True, "mark\n")
    assert (model.system(1).endswith("OUTPUT"), model.heard("go")) == (True, ["go", "Filled."])


def test_a_new_message_gives_up_what_was_interrupted(hood):
    place(hood, "pdf")
    never = threading.Event()
    with Troupe(go=[use("pdf", "fill") + shell("touch never"), "Fine."]) as model:
        model.scripts["fill"] = [shell("true"), model.once(never, "Late.")]
        chat = hood.conversation().chat(**model.options())
        first = in_thread(lambda: chat.say("go"))
        until(lambda: len(model.requests) == 3)
        with pytest.raises(FumehoodError, match="in the middle"):
            chat.say("too soon")
        chat.interrupt()
        assert (first().ending.exit_code, chat.say("other").answer) == (130, "Fine.")
    _, left, not_run, other = model.heard("go")
    assert ("1 call; changed no file" in left, "nothing ran" in not_run, other) == (
        True,
        True,
        "other",
    )
    assert (hood.snapshot(), chat.influences) == ({}, ("skill:pdf",))


@pytest.mark.parametrize(
    ("budget", "spent"),
    [
        ({"max_turns": 2}, "2 turns"),
        ({"max_tokens": 200}, "200 tokens"),
        ({"max_seconds": 1.5}, "1.5 seconds"),
    ],
)
def test_a_spent_budget_stops_the_task_and_it_can_go_on(hood, budget, spent):
    last = shell("sleep 99") if "max_seconds" in budget else shell("true")
    with Troupe(go=[shell("true"), last, "Done."]) as model:
        model.usage = (100, 0, 10)
        ending = hood.conversation().run("go", **model.options(), **budget).ending
        assert (ending.exit_code, ending.message) == (124, f"the task was not done in {spent}.")
        model.scripts["go"][1] = shell("true")
        with resume(max_seconds=600) as chat:
            assert chat.go_on().answer == "Done."


@both
@pytest.mark.parametrize("helps", [True, False])
def test_a_full_context_is_compacted_with_or_without_the_models_help(hood, provider, helps):
    """Without: the profile promises too much, and the model refuses all that is over its limit."""
    profile(hood, context=12_000 if helps else 1_000_000)
    hood.write({"big": "word\n" * 1500})
    left, sizes = [[("read", {"path": "big"})] * 2] * 5, []

    class Small(ScriptedModel):
        def step_for(self, request):
            talk = talk_in(request)
            sizes.append(len(json.dumps(request)))
            if sizes[-1] > 48_000:
                return 400, "prompt is too long"
            if "about to be dropped" in talk[-1].text:
                return "NOTES" if helps else 400
            return left.pop() if left else "Done."

    with Small(()) as model:
        heard, options = Heard(), {"model": f"{provider}:m", "base_url": model.url}
        done = hood.conversation().run("THE GOAL", observer=heard, **options)
        with resume(done.conversation) as chat:
            chat.say("and?")
    digest = talk_in(model.requests[-1])[0].text
    assert (done.answer, "- THE GOAL" in digest, "NOTES" in digest) == ("Done.", True, helps)
    assert (max(sizes) > 48_000, "compacted" in heard.notes[0]) == (not helps, True)
    assert model.requests[-1]["messages"][:2] == model.requests[-2]["messages"][:2]


def test_a_task_that_can_never_fit_fails_with_the_models_reason(hood):
    with Troupe(go=[(400, "prompt is too long")]) as model:
        ending = hood.conversation().run("go " + "x" * 50_000, **model.options()).ending
    assert (ending.exit_code, "too long" in ending.message, len(model.requests)) == (125, True, 1)


def test_rewind_takes_back_files_and_talk_together_or_nothing(hood):
    steps = [shell("echo 1 > a"), "One.", shell("echo 2 > a") + shell("echo 2 > b"), "Two."]
    with Troupe(one=steps) as model, Conversations() as stored:
        chat = hood.conversation().chat(**model.options())
        chat.say("one"), chat.say("two zebra")
        assert [len(turn.checkpoints) for turn in chat.turns()] == [1, 2]
        hood.write({"a": "mine\n", "c": "mine\n"})
        with pytest.raises(FumehoodError, match="a changed since"):
            chat.rewind(2)
        assert (hood.read("b"), len(chat.turns()), len(stored.search("zebra"))) == ("2\n", 2, 1)
        hood.write({"a": "2\n"})
        assert len(chat.rewind(2)) == 2
        assert (hood.read("a"), sorted(hood.snapshot()), stored.search("zebra")) == (
            "1\n",
            ["a", "c"],
            [],
        )
        steps[2] = "Fine."
        chat.undo()
        chat.say("three")
    assert (
        "\n\n".join(model.heard("one", "user"))
        == "one\n\nthree\n\n[From fumehood] The user undid 1 change (a)."
    )
    assert sorted(hood.snapshot()) == ["c"]


def test_a_skill_that_the_person_chooses_has_a_loop_of_its_own_and_remembers_them(hood):
    place(hood, "plan", "BODY")
    with Troupe(hello=["Hi.", "Noted."], **{"/plan": ["Which colour?", "Blue it is."]}) as model:
        chat = hood.conversation().chat(**model.options())
        answers = [chat.say(text).answer for text in ("hello", "/plan a shed", "/plan blue", "so?")]
    assert answers == ["Hi.", "Which colour?", "Blue it is.", "Noted."]
    assert ["BODY" in json.dumps(request) for request in model.requests] == [
        False,
        True,
        True,
        False,
    ]
    assert (model.heard("/plan"), chat.influences) == (
        ["/plan a shed", "/plan blue"],
        ("skill:plan",),
    )
    assert "Blue it is." in model.heard("hello")[-1]


def test_a_resumed_conversation_is_bound_by_a_skill_and_a_policy_that_are_gone(hood):
    skill = hood.skill()
    policy = hood.policy({"who": "skill:helper", "deny": {"run": ["id"]}})
    with Troupe(go=["Ready.", shell("id") + shell("true"), "Done."]) as model:
        hood.conversation(skill=skill, policy=policy).run("go", **model.options())
        policy.unlink(), (skill / "SKILL.md").write_text(manifest("other"))
        with resume(observer=(heard := Heard())) as chat:
            assert [call.outcome for call in chat.say("more").calls] == ["refused", "applied"]
    assert heard.notes == ["the skill helper is gone. Its rules still bind."]


def test_they_are_listed_searched_and_removed(hood):
    (other := hood.base / "other").mkdir()
    texts = ['fix the Parser "now" OR', "请修复这个表格", "parser elsewhere"]
    with ScriptedModel(["Ok CANARY.", "好", "Ok."]) as model, Conversations() as stored:
        options = {"model": "openai:m", "base_url": model.url}
        hood.conversation().chat(**options).close()
        ids = [
            hood.conversation(ws).run(text, **options).conversation
            for text, ws in zip(texts, (None, None, other), strict=True)
        ]
        assert [(t.id, t.title, t.state) for t in stored.list()] == [
            (ids[n], texts[n], "done") for n in (1, 0)
        ]

        def found(text, **more):
            return sorted(ids.index(talk.id) for talk, _ in stored.search(text, **more))

        assert [
            found(text) for text in ("PARS", '"now" OR', "表格", "这个表", "fix nothing", "*")
        ] == [[0], [0], [1], [1], [], []]
        assert (found("parser", everywhere=True), stored.search("canary")[0][1]) == (
            [0, 2],
            "Ok CANARY.",
        )
        stored.remove(ids[0][:6])
        assert (found("parser"), len(stored.list(everywhere=True))) == ([], 2)
        assert not any(
            b"CANARY" in file.read_bytes() for file in hood.state.glob("conversations.db*")
        )
        for bad in (ids[0], "", "../x"):
            with pytest.raises(FumehoodError, match="no conversation has"):
                resume(bad)
    hood.close()
    assert list(hood.state.glob("conversations/*")) == []


def test_an_observers_own_error_comes_out_and_the_conversation_survives(hood):
    class Faulty(Observer):
        def call(self, tool, command):
            del Faulty.call
            raise ZeroDivisionError

    with Troupe(go=[shell("echo once >> log"), "Done."]) as model:
        chat = hood.conversation().chat(observer=Faulty(), **model.options())
        with pytest.raises(ZeroDivisionError):
            chat.say("go")
        assert (chat.go_on().answer, hood.read("log")) == ("Done.", "once\n")


def test_a_rewind_keeps_what_was_true_before_it(hood):
    go = [
        shell("touch a") + spawn("kid"),
        wait(),
        "One.",
        steer("follow_up", "more"),
        wait(),
        "Two.",
    ]
    with Troupe(go=go, kid=["First.", "Second."]) as model:
        chat = hood.conversation().chat(**model.options())
        chat.say("go"), chat.undo(), chat.say("two"), chat.rewind(2)
        assert [(agent.state, agent.summary) for agent in chat.agents()] == [("done", "First.")]
        go[3] = "Three."
        chat.say("three")
    assert "The user undid 1 change (a)" in model.heard("go")[-1]


def test_tmp_is_kept_for_whichever_run_is_left_unfinished(hood):
    with Troupe(
        one=[shell("true"), "Done."], two=[shell("echo x > /tmp/a"), shell("cat /tmp/a"), "Done."]
    ) as model:
        conversation = hood.conversation()
        first = conversation.run("one", **model.options()).conversation
        with Conversations() as stored:
            stored.remove(first)
        conversation.run("two", max_turns=1, **model.options())
        hood.close()
        with resume(max_turns=2) as chat:
            chat.go_on()
    assert model.heard("two")[-1] == "x\n"


def test_its_server_and_backend_are_stored_but_no_login(hood, monkeypatch):
    with Troupe(go=["One.", "Two."]) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.url.replace("//", "//me:CANARY@"))
        key = hood.conversation().run("go", model="openai:m").conversation
        monkeypatch.setenv("OPENAI_BASE_URL", "not a URL")
        with resume() as chat:
            assert chat.say("more").answer == "Two."
            chat.store.set("settings", chat.store.get("settings").replace('"bwrap"', '"docker"'))
    assert not any(b"CANARY" in file.read_bytes() for file in hood.state.glob("conversations.db*"))
    with pytest.raises(FumehoodError, match="is closed"):
        chat.say("late")
    with pytest.raises(FumehoodError, match="begun on Docker"):
        hood.conversation().chat(key)


def test_a_message_that_was_interrupted_before_it_was_sent_outlasts_a_compaction(hood):
    hooked(
        hood,
        UserPromptSubmit=f"grep -q LATE && ! [ -e /tmp/seen ] && touch /tmp/seen && sleep {os.getpid()}.7; true",
    )
    with ScriptedModel(["One.", "Two.", "NOTES", "Three."]) as model:
        chat = hood.conversation().chat(model="openai:m", base_url=model.url)
        chat.say("x" * 9000), chat.say("y" * 900)
        late = in_thread(lambda: chat.say("LATE"))
        until(lambda: processes_with(f"sleep\0{os.getpid()}.7"))
        chat.interrupt()
        assert (late().ending.exit_code, chat.compact(), chat.go_on().answer) == (
            130,
            True,
            "Three.",
        )
    assert talk_in(model.requests[-1])[-1].text == "LATE"


def test_a_stated_window_replaces_the_default_also_on_a_resume(hood):
    with ScriptedModel(["One.", "Two.", "Three.", "NOTES", "Four."]) as model:
        model.pages["/v1/models/m"] = {"max_input_tokens": 1_000_000}
        model.usage, options = (200_000, 0, 1), {"model": "anthropic:m", "base_url": model.url}
        done = hood.conversation().run("word " * 60_000, **options)
        with resume(done.conversation) as chat:
            assert [chat.say(text).answer for text in "ab"] == ["Two.", "Three."]
            assert chat.window == 1_000_000
        profile(hood, context=150_000)
        with resume(done.conversation, profile="default", **options) as chat:
            model.steps.remove("NOTES")  # There is no room to ask for them.
            assert (chat.say("c").answer, chat.window) == ("Four.", 150_000)
    assert "dropped to make room" in talk_in(model.requests[-1])[0].text
