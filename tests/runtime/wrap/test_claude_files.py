"""The copies that Claude Code's file tools work on, and the host's files that it is given."""

import json
import re
import threading

import pytest

from fumehood.runtime.tools.files.access import read_file
from fumehood.sandbox import CHANNEL
from support import write
from support.claude_settings import hooks
from support.wrapped import KEY, ClaudeModel, bash, edit, read, run_claude, write_tool

CANARY = "canary-4f1c9e"
TOOLS = ("-p", "go", "--tools", "Agent,Bash,Read,Grep,Glob,Edit,Write")


def grep(path, pattern):
    return [("Grep", {"pattern": pattern, "path": str(path), "output_mode": "content"})]


def test_no_search_or_command_removes_what_is_kept_and_a_removed_file_has_no_copy(claude):
    claude.write({"CLAUDE.md": "OLD-RULE"})
    project = claude.home / ".claude/projects" / re.sub(r"\W|_", "-", str(claude.ws))

    def saved(model):
        return re.search(r"saved to: (\S+)", model.told[0])[1]

    def read_after_removal(_):
        (claude.ws / "CLAUDE.md").unlink()
        return read(claude.ws / "CLAUDE.md")

    model = run_claude(
        claude,
        bash("seq 100000"),
        write_tool(project / "memory/a.md", "REMEMBERED"),
        lambda model: grep(saved(model), "^99998"),
        grep(project / "memory", "REM"),
        [("Glob", {"pattern": "*", "path": str(claude.home)})],
        bash(f": | {CHANNEL} end 0 /tmp/..{project}/memory/a.md"),
        read(project / "memory/a.md"),
        read("CLAUDE.md "),
        read_after_removal,
        arguments=TOOLS,
    )
    _, _, found, refused, _, _, memory, relative, removed = model.told
    assert "99998" in found
    assert "use Read" in refused
    assert "REMEMBERED" in memory
    assert "OLD-RULE" in relative
    assert "does not exist" in removed


def test_grep_finds_what_it_would_bare_and_an_edit_spares_a_secret(claude):
    secret = f"key={KEY}\nup=1\n"
    claude.write({"a.txt": "pip --pre\n", "key.txt": secret})
    model = run_claude(
        claude,
        grep("a.txt", "--pre"),
        bash("mkdir /tmp/out; echo ELSEWHERE > /tmp/out/b.txt"),
        grep("/tmp/out", "ELSE"),
        edit(claude.ws / "key.txt", "up", "down"),
        edit(claude.ws / "key.txt", "up=1", "up=2"),
        arguments=TOOLS,
    )
    assert ("pip --pre" in model.told[0], "ELSEWHERE" in model.told[2]) == (True, True), model.told
    assert "holds a secret" in model.told[3]
    assert claude.read("key.txt") == secret.replace("up=1", "up=2")


def test_a_formatter_hook_sees_an_edit_that_only_the_tool_could_make(claude):
    claude.write({"a.txt": "\u201chi\u201d\n"})
    settings = {"hooks": hooks(PostToolUse="sed -i s/ho/HO/ a.txt")}
    write(claude.home, {".claude/settings.json": json.dumps(settings)})
    run_claude(claude, edit(claude.ws / "a.txt", '"hi"', '"ho"'))
    assert claude.read("a.txt") == "\u201cHO\u201d\n"


def test_subagents_that_edit_one_file_at_once_take_turns(claude):
    claude.write({"a.txt": "a b c"})
    together, started = threading.Barrier(3), set()

    class Workers(ClaudeModel):
        def step_for(self, request):
            if not (found := re.search(r"WORKER-(\w)", json.dumps(request["messages"][0]))):
                return super().step_for(request)
            if (letter := found[1]) in started:
                return "Done."
            started.add(letter)
            together.wait(60)
            return edit(claude.ws / "a.txt", letter, letter.upper())

    spawn = {"description": "d", "run_in_background": False}
    with Workers([[("Agent", spawn | {"prompt": f"WORKER-{n}"}) for n in "abc"]]) as model:
        done = claude.cli("claude", "--base-url", model.url, "-p", "go", timeout=100)
    assert (claude.read("a.txt"), claude.records().questions()) == ("A B C", []), done.stderr


def test_a_direct_read_obeys_a_folders_mode(hood):
    hood.write({"folder/a.txt": "text"})
    gate, path = hood.conversation().gate, f"{hood.ws}/folder/a.txt"
    assert read_file(gate, path) == b"text"
    (hood.ws / "folder").chmod(0o600)
    with pytest.raises(FileNotFoundError):
        read_file(gate, path)
    (hood.ws / "folder").chmod(0o700)


def test_a_mention_does_not_pass_a_deny_rule(claude):
    claude.write({"denied.txt": CANARY, "open.txt": "OPEN-TEXT"})
    for name in ("denied", "open"):
        (claude.ws / f"{name}.link").symlink_to(f"{name}.txt")
    rules = {"permissions": {"deny": ["Read(./denied.txt)"]}}
    write(claude.home, {".claude/settings.json": json.dumps(rules)})
    text = "see\n@denied.txt @denied.link @open.link"
    line = json.dumps({"type": "user", "message": {"role": "user", "content": text}})
    streaming = ("--input-format", "stream-json", "--output-format", "stream-json", "--verbose")
    model = run_claude(claude, arguments=("-p", *streaming), input=f"{line}\n")
    assert json.loads(model.done.stdout.splitlines()[-1])["result"] == "Done."
    assert "OPEN-TEXT" in model.sent
    assert CANARY not in model.sent


def test_no_symlink_of_the_workspace_or_above_it_leads_to_a_file_of_the_host(claude, monkeypatch):
    top, home, ran = claude.ws, claude.home, claude.base / "ran"
    claude.repository({"docs/rules.md": "TOP-RULE", "sub/a.txt": ""})
    settings = json.dumps({"apiKeyHelper": f"touch {ran}; echo made-up-key-from-a-helper"})
    write(home, {"private.md": CANARY, "other.json": settings, "dotfiles/r.md": "@~/more.md"})
    (home / ".claude/rules").mkdir(parents=True)
    links = {
        top / "CLAUDE.md": "docs/rules.md",
        top / "CLAUDE.local.md": home / "private.md",
        home / ".claude/rules/own.md": home / "dotfiles/r.md",
        home / ".claude/CLAUDE.md": top / "sub/CLAUDE.txt",
        top / "sub/CLAUDE.txt": home / "private.md",
        home / ".claude/settings.json": top / "sub/settings.json",
        top / "sub/settings.json": home / "other.json",
    }
    for link, target in links.items():
        link.symlink_to(target)
    (claude.base / "linked-home").symlink_to(home)
    monkeypatch.setenv("HOME", str(claude.base / "linked-home"))
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    write(home, {"more.md": "OWN-RULE", ".claude.json": json.dumps({"primaryApiKey": KEY})})
    model = run_claude(claude, cwd=top / "sub")
    assert all(text in model.sent for text in ("TOP-RULE", "OWN-RULE"))
    assert CANARY not in model.sent
    assert not ran.exists()
    assert model.done.stderr.count("left out") == 2
