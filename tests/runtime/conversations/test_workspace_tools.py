"""Instructions files, `@file`, images, the lasting shell and the to-do list."""

import base64
import json

import pytest

from fumehood import Answer, FumehoodError, Secrets, resume
from support import write
from support.images import png
from support.model import Heard, ScriptedModel, run_task, shell, use
from support.plugins import hooked, saying
from support.skills import manifest


def read(*paths):
    return [("read", {"path": path}) for path in paths]


def at(model):
    return {"model": "openai:m", "base_url": model.url}


def sent(model, number=-1):
    return json.dumps(model.requests[number])


def test_instructions_reach_the_model_once_and_only_if_the_chain_may_read_them(hood):
    imports = "@docs/style.md, @.env @leak.md @../outside.md @private/a.md `@quoted.md`"
    imports += " @.git/config @up/outside.md @linked/a.md"
    hood.write({".git/config": '[remote "o"]\nurl = https://me:CANARY@example.com/x\n'})
    hood.write({".git/HEAD": "ref: refs/heads/main\n", ".git/objects/x": "", ".git/refs/x": ""})
    hood.write({"AGENTS.md": f"TOP {imports}", "docs/style.md": "STYLE @../AGENTS.md"})
    hood.write({".env": "CANARY", "private/a.md": "PRIVATE", "quoted.md": "CANARY"})
    hood.write({"a/CLAUDE.md": "NESTED", "a/b/f": "", "../outside.md": "CANARY"})
    hood.write({"c/AGENTS.md": "CANARY", "c/AGENTS.override.md": "OVERRIDE" + "." * 40_000})
    links = {"CLAUDE.md": "AGENTS.md", "leak.md": ".env", "a/AGENTS.md": "../../outside.md"}
    for name, target in (links | {"up": "..", "linked": "private"}).items():
        (hood.ws / name).symlink_to(target)
    policy = hood.policy({"who": "agent", "deny": {"read": ["private/**"]}})
    steps = [read("a/b/f"), read("a/b/f"), shell("cd c"), "Done."]
    model = run_task(hood.conversation(policy=policy), *steps)
    words = ("TOP", "STYLE", "NESTED", "OVERRIDE", "CANARY", "PRIVATE")
    counts = [[sent(model, n).count(word) for word in words] for n in (0, 1, 3)]
    assert counts == [[1, 1, 0, 0, 0, 0], [1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 0, 0]]
    notes = "\n".join(model.heard.notes)
    assert ("leak.md is not loaded" in notes, "first 32 KiB of c/" in notes) == (True, True)
    assert "PRIVATE" in run_task(hood.conversation(), "Done.").system(0)


def test_the_author_of_instructions_influences_the_conversation_until_that_is_cleared(hood):
    policy = hood.policy({"who": "skill:helper", "allow": {"write": ["**"]}})
    hood.write({"AGENTS.md": "FIRST"})
    hood.ok("echo PLANTED > more.md", skill=hood.skill(), policy=policy)
    with ScriptedModel(["Hi."] * 3) as model, hood.conversation().chat(**at(model)) as chat:
        chat.say("hello")
        assert chat.influences == ()
        hood.write({"AGENTS.md": "SECOND @more.md"})
        chat.say("again")
        assert chat.influences == ("skill:helper",)
        chat.clear_influence()
        chat.say("and again")
        assert (chat.influences, sent(model).count("PLANTED")) == ((), 1)


def test_a_mention_is_a_read_and_an_image_is_sent_as_one(hood, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_KEYRING_PASSWORD", "for a test")
    large = png(comment=bytes(range(256)) * 8000)
    hood.write({"a b.txt": "TEXT", ".env": "CANARY"})
    files = {"shot": large, "wide.png": png(9000), "key.png": png(comment=b"sk-CANARY-12345678")}
    for name, data in files.items():
        (hood.ws / name).write_bytes(data)
    with Secrets() as secrets:
        secrets.set("KEY", "sk-CANARY-12345678", hosts=["example.com"])
    task = 'see @"a b.txt", @shot. And @.env @wide.png @key.png, for @nobody or me@shot'
    model = run_task(hood.conversation(), "Seen.", task=task)
    text, _, hidden, wide, key = model.tool_results()
    assert (text, "CANARY" in sent(model), "may not read" in hidden) == ("TEXT", False, True)
    assert ("9000 by 1 pixels" in wide, "holds a secret" in key) == (True, True)
    assert sent(model).count(";base64,") == sent(model).count(base64.b64encode(large).decode()) == 1
    assert run_task(hood.conversation(), "No.", task=task, tools=["search"]).tool_results() == []


def test_the_shell_lasts_in_its_own_loop_alone(hood, backend):
    write(hood.state / "skills/helper", {"SKILL.md": manifest("helper")})
    hood.write({"sub/f": ""})
    show = shell('echo "${PWD##*/}|$A|$B"')
    steps = [shell("cd sub; export A=$'x\\ny' B=2; false"), use("helper"), show, "Helped."]
    with ScriptedModel([*steps, shell("unset B"), "Done.", show, "Done."]) as model:
        with hood.conversation().chat(**at(model)) as chat:
            chat.say("go")
        assert "the shell is now in sub." in model.tool_results()[0]
        assert model.requests[3]["messages"][-1]["content"] == "ws||\n"
        with resume(chat.id, hood.ws) as chat:
            chat.say("show")
    assert model.tool_results()[-1] == "sub|x\ny|\n"


def test_the_shell_keeps_only_what_is_safe_and_says_so(hood, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_KEYRING_PASSWORD", "for a test")
    with Secrets() as secrets:
        secrets.set("KEY", "sk-CANARY-12345678", hosts=["example.com"])
    variables = "export GOOD=1 GIT_PAGER=evil BASH_ENV=/tmp/rc COPY=$KEY; f() { :; }; export -f f"
    hood.write({"setup": f"{variables}; unset PAGER", "sub/f": ""})
    rule = {"who": "agent", "deny": {"run": ["export GIT_*"]}, "allow": {"secret": ["KEY"]}}
    conversation = hood.conversation(policy=hood.policy(rule), ask=lambda *_: Answer(allow=True))
    with ScriptedModel(["One.", "Two."]) as model, conversation.chat(**at(model)) as chat:
        (note,) = chat.shell("source setup").notes
        assert all(w in note for w in ("GIT_PAGER", "BASH_ENV", "COPY", "FUNC_f", "unset PAGER"))
        shown = chat.shell("echo $GOOD$GIT_PAGER$BASH_ENV$COPY")
        assert (shown.stdout, shown.command.startswith("export GOOD=1; echo")) == (b"1\n", True)
        chat.say("one")
        assert "The user ran this in your shell:\\nsource setup" in sent(model)
        chat.say("two")
        chat.shell("cd sub")
        chat.rewind(2)
        assert chat.shell("cd sub; rm -r ../sub").exit_code == 0
        assert "is gone" in chat.shell("touch wrong").message
        hood.policy(rule | {"deny": {"run": ["export *"]}})
        assert "lost export GOOD" in chat.shell("touch wrong").message
        assert chat.shell("echo $GOOD; ls").stdout == b"\nsetup\n"


def test_a_hook_knows_the_shell_s_folder_and_gets_none_of_its_variables(hood):
    rewrite = saying(updatedInput={"command": 'echo "${PWD##*/}|$A"'})
    hooked(hood, PreToolUse=f"""! grep -q '"cwd": *"[^"]*/sub"' || {rewrite}""")
    hood.write({"sub/f": ""})
    model = run_task(hood.conversation(), shell("cd sub; export A=1"), shell("true"), "Done.")
    last = model.tool_results()[-1]
    assert (last.startswith("sub|\n"), "it ran without A." in last) == (True, True), last


def test_the_todo_list_and_instructions_outlast_a_compaction(hood):
    hood.write({"a/AGENTS.md": "NESTED", "a/f": ""})
    plan = [("todo", {"steps": ["look", "mend\nit", "test"], "done": 1}), *read("a/f")]
    steps = [plan, "." * 30_000, "Fine.", "Notes.", read("a/f"), "Done."]
    with ScriptedModel(steps) as model, hood.conversation().chat(**at(model)) as chat:
        chat.say("plan")
        chat.say("more")
        assert (chat.todo, chat.compact()) == ("[x] look\n[>] mend it\n[ ] test", True)
        chat.say("go on")
    assert [sent(model, -2).count(text) for text in ("[>] mend it", "NESTED")] == [1, 0]
    assert [sent(model, -1).count(text) for text in ("[>] mend it", "NESTED")] == [1, 1]


def test_another_model_and_a_next_conversation_keep_the_server_and_the_rules(hood):
    policy, heard = hood.policy({"who": "agent", "deny": {"write": ["**"]}}), Heard()
    hood.write({"a/f": "", ".env": "", "node_modules/x": ""})
    with ScriptedModel(["One.", "Two.", "Three."]) as model:
        with hood.conversation(policy=policy).chat(**at(model), observer=heard) as chat:
            chat.say("EARLIER")
            with pytest.raises(FumehoodError, match="ANTHROPIC_API_KEY"):
                chat.use_model("anthropic:x")
            chat.use_model("qwen:7b")
            chat.say("two")
            chat.shell("touch /tmp/mark")
            assert sorted(chat.files()) == ["a/", "a/f", "node_modules/"]
            following = chat.create_next()
        with resume(following, hood.ws) as chat:
            chat.say("three")
            assert chat.shell("test -e /tmp/mark || touch b").outcome == "refused"
    assert [request["model"] for request in model.requests] == ["m", "qwen:7b", "qwen:7b"]
    assert ("EARLIER" in sent(model, 1), "EARLIER" in sent(model, 2)) == (True, False)
