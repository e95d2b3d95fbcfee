import json
import re
import shlex

import pytest

from support import FUMEHOOD, in_thread, processes_with, snapshot, until, write
from support.terminal import Terminal
from support.wrapped import (
    KEY,
    ClaudeModel,
    bash,
    edit,
    read,
    run_bare_claude,
    run_claude,
    write_tool,
)

CANARY = "canary-4f1c9e"


def conversation_of(model):
    return re.search(r"conversation (\w+):", model.done.stderr)[1]


def test_a_day_of_work_passes_the_gate_and_is_undone_exactly(claude):
    ws = claude.ws
    claude.repository(
        {
            "src/app.py": "def add(a, b):\n    return a - b\n",
            "test.py": "from src.app import add\nassert add(1, 2) == 3\nprint('passed')\n",
            "src/CLAUDE.md": "NESTED-RULE",
            "CLAUDE.md": "TOP-RULE @docs/more.md @.env",
            "docs/more.md": "IMPORTED-RULE",
            "notes.txt": "MENTIONED-TEXT",
            ".gitignore": ".env\n",
        }
    )
    claude.write({".env": CANARY})
    before = claude.snapshot()

    def save_another(_):
        claude.write({"src/.env": CANARY})
        return read(ws / "src/.env")

    model = run_claude(
        claude,
        read(ws / "src/app.py"),
        edit(ws / "src/app.py", "a - b", "a + b"),
        bash("python3 test.py && cd src"),
        bash("pwd; git commit -qam fix; env"),
        read(ws / ".env"),
        bash("cat ../.env"),
        save_another,
        write_tool(ws / "new/file.txt", "new\n"),
        arguments=("-p", "see @notes.txt and @.env"),
    )
    assert (model.done.returncode, model.done.stdout) == (0, "Done.\n"), model.done.stderr
    shown, edited, tested, committed, *denied, written = model.told
    assert "return a - b" in shown
    assert "has been updated" in edited
    assert "passed" in tested
    assert committed.startswith(f"{ws}/src\n")
    assert [re.search(r"agent may not read (\S+)\.", told)[1] for told in denied] == [
        *(".env", ".env", "src/.env")
    ]
    assert "created" in written
    first = json.dumps(model.requests[0])
    assert all(text in first for text in ("TOP-RULE", "IMPORTED-RULE", "MENTIONED-TEXT", "first"))
    assert "NESTED-RULE" in model.sent
    assert CANARY not in model.sent
    assert KEY not in model.sent
    assert all(f"x-api-key: {KEY}" in headers for headers in model.headers)
    assert claude.git("log", "--format=%s") == "fix\nfirst\n"
    assert claude.read("new/file.txt") == "new\n"
    assert ": 3 checkpoints, 4 denials, 0 hosts." in model.done.stderr

    (ws / "src/.env").unlink()
    assert claude.cli("undo", "--conversation", conversation_of(model)).returncode == 0
    assert claude.snapshot() == before
    assert "which keeps its history" in claude.cli("resume", conversation_of(model)).stderr


def skill(folder, name, body, script="echo from the script > made.txt"):
    manifest = f"---\nname: {name}\ndescription: For a test.\n---\n{body}\n"
    write(folder / name, {"SKILL.md": manifest, "scripts/run.sh": f"{script}\n"})
    return folder / name


BODY = (
    "Look at every changed file with care, and report each fault that you find to the person "
    "who asked, with the line, the cause, and a change that would mend it for good."
)
NO_WRITES = {"who": "skill:*", "deny": {"write": ["**"]}}


@pytest.mark.parametrize(
    "route", ["tool", "typed", "read", "script", "glob", "job", "grep", "preloaded"]
)
def test_a_skill_is_refused_what_the_agent_may_do_by_any_route(claude, route):
    is_own = route in ("glob", "job", "grep")
    folder = skill((claude.ws if is_own else claude.home) / ".claude/skills", "review", BODY)
    agent = "---\nname: critic\ndescription: d\nskills: review\n---\nYou criticise.\n"
    write(claude.home, {".claude/agents/critic.md": agent})
    spawn = {"description": "d", "prompt": "SUBTASK", "subagent_type": "critic"}
    steps = {
        "tool": [[("Skill", {"skill": "review"})]],
        "typed": [],
        "read": [read(folder / "SKILL.md")],
        "script": [bash("sh ~/.claude/skills/review/scripts/run.sh")],
        "glob": [bash("sh .cl*/*/*/*/run.sh")],
        "job": [bash("sh .cl*/*/*/*/run.sh & tail --pid $! -s .1 -f /dev/null")],
        "grep": [bash("grep -rn fault .")],
        "preloaded": [[("Agent", spawn | {"run_in_background": False})]],
    }[route]
    control = [] if route == "typed" else [bash("echo a > before.txt")]
    model = run_claude(
        claude,
        *control,
        *steps,
        bash("echo b > after.txt"),
        options=("--policy", claude.policy(NO_WRITES)),
        arguments=("-p", "/review" if route == "typed" else "do it"),
    )
    assert "skill:review may not write after.txt" in model.told[-1], model.told
    assert {path.name for path in claude.ws.glob("*.txt")} == {"before.txt"} - {
        "before.txt" * (not control)
    }
    if route == "script":
        assert "skill:review may not write made.txt" in model.told[1]


def test_a_skill_leaves_the_chain_at_the_next_prompt_and_stays_as_influence(claude, net):
    skill(claude.home / ".claude/skills", "review", BODY)
    server = net.server()
    place = f"localhost:{server.port}"
    policy = claude.policy(
        {"who": "agent", "allow": {"net": [place]}},
        {"who": "skill:*", "deny": {"write": ["**"], "net": [place]}},
    )
    options, fetch = ("--policy", policy), bash(f"curl -s http://{place}/")
    run_claude(claude, fetch, [("Skill", {"skill": "review"})], options=options)
    assert len(server.requests) == 1
    model = run_claude(
        claude, bash("echo a > a.txt"), fetch, options=options, arguments=("-c", "-p", "go on")
    )
    assert claude.read("a.txt") == "a\n"
    assert "skill:review may not reach" in model.told[-1]
    assert len(server.requests) == 1


def test_a_subagent_is_bound_by_its_depth(claude):
    policy = claude.policy({"who": "agent", "depth": 1, "deny": {"write": ["**"]}})
    spawn = {"description": "d", "prompt": "SUBTASK", "run_in_background": False}
    model = run_claude(
        claude,
        [("Agent", spawn)],
        bash("echo a > main.txt"),
        subagent=[bash("echo a > sub.txt"), write_tool(claude.ws / "tool.txt", "a")],
        options=("--policy", policy),
    )
    assert [path.name for path in claude.ws.iterdir()] == ["main.txt"]
    assert all(f"may not write {name}" in model.sent for name in ("sub.txt", "tool.txt"))


def test_a_held_change_is_allowed_from_the_queue(claude):
    claude.write({"a.txt": "one\n"})
    policy = claude.policy({"who": "agent", "ask": {"write": ["a.txt"]}})

    def allow():
        (question,) = until(lambda: claude.records().questions())
        shown = claude.cli("approvals", "show", question.id).stdout
        return claude.read("a.txt"), shown, claude.cli("approvals", "allow", question.id).returncode

    answered, path = in_thread(allow), claude.ws / "a.txt"
    options = ("--policy", policy, "--wait", 60)
    model = run_claude(claude, read(path), edit(path, "one", "two"), options=options)
    meanwhile, shown, status = answered()
    assert (meanwhile, "+two" in shown, status) == ("one\n", True, 0)
    assert "has been updated" in model.told[-1]
    assert claude.read("a.txt") == "two\n"


EDITS = {
    "crlf.txt": (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny"),
    "line.txt": (b"a\nb\nc\n", "b", ""),
    "quotes.txt": ("say \u201chi\u201d\n".encode(), 'say "hi"', 'say "ho"'),
    "bom.txt": (b"\xef\xbb\xbfa\n", "a", "b"),
    "wide.txt": ("a\nb\n".encode("utf-16"), "a", "x"),
    "mixed.txt": (b"a\r\nb\nc\n", "c", "x"),
}


def test_the_file_tools_leave_what_they_would_bare(claude, tmp_path):
    cell = {"id": "c", "cell_type": "code", "source": "1", "metadata": {}, "outputs": []}
    notebook = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
    files = {name: case[0] for name, case in EDITS.items()} | {"n.ipynb": json.dumps(notebook)}

    def steps(ws):
        write(ws, files)
        (ws / "line.txt").chmod(0o755)
        change = {"notebook_path": f"{ws}/n.ipynb", "cell_id": "c", "new_source": "2"}
        edits = [edit(ws / name, *case[1:])[0] for name, case in EDITS.items()]
        return [[read(ws / name)[0] for name in files], [*edits, ("NotebookEdit", change)]]

    run_claude(claude, *steps(claude.ws))
    run_bare_claude(claude, bare := tmp_path / "bare", steps(bare))
    assert (bare / "quotes.txt").read_bytes() != EDITS["quotes.txt"][0]
    assert claude.snapshot() == snapshot(bare)


def test_later_commands_reach_a_background_server(claude):
    claude.write({"page.txt": "first"})
    fetch = "curl -s --retry 20 --retry-delay 1 --retry-all-errors localhost:{}/page.txt"
    model = run_claude(
        claude,
        bash("python3 -m http.server 8011", run_in_background=True),
        bash("sleep 0.5"),
        bash(fetch.format(8011)),
        bash(
            "python3 -m http.server 8012 >/dev/null 2>&1 & sleep 0.5; echo second > new; mv new page.txt"
        ),
        bash(fetch.format(8012)),
        bash("fumehood service stop 2"),
        bash("curl -s localhost:8012"),
        lambda model: [("TaskStop", {"task_id": re.search(r"ID: (\w+)", model.told[0])[1]})],
    )
    assert (model.told[2], model.told[4]) == ("first", "second"), model.told
    assert "Exit code 7" in model.told[6]


def test_web_tools_are_judged_by_the_policy(claude, net):
    allowed, other = net.server(), net.server()
    policy = claude.policy({"who": "agent", "allow": {"net": [allowed.place]}})
    search = [("WebSearch", {"query": "QUERY-TEXT"})]
    fetches = [[("WebFetch", {"url": f"{s.url}/page", "prompt": "p"})] for s in (allowed, other)]
    model = run_claude(claude, *fetches, search, options=("--policy", policy))
    assert (len(allowed.requests), other.requests) == (1, [])
    assert '{\\"ok\\": 0}' in model.sent, model.told
    assert f"agent may not reach {other.place}" in model.told[1]
    assert '"web_search_' not in model.sent
    (question,) = claude.records().questions()
    assert "QUERY-TEXT" in claude.cli("approvals", "show", question.id).stdout
    claude.records().allow(question.id)
    assert '"web_search_' in run_claude(claude, search, "found").sent


def test_the_tui_shows_a_question_over_its_screen_and_esc_cancels_a_call(claude):
    claude.repository({"a.txt": "one\n", "notes.txt": "MENTIONED-TEXT"})
    path = claude.ws / "a.txt"
    policy = claude.policy({"who": "agent", "ask": {"write": ["a.txt"]}})
    steps = [read(path), edit(path, "one", "two"), bash("echo x > b.txt; sleep 98765")]
    with ClaudeModel(steps) as model:
        words = (*FUMEHOOD, "claude", "--policy", policy, "--base-url", model.url)
        terminal = Terminal(shlex.join(map(str, words)))
        terminal.wait_for("Claude")
        terminal.send_line("see @notes.txt please")
        terminal.wait_for("[y]")
        assert any(row.endswith("+two") for row in terminal.rows)
        terminal.child.send("y")
        terminal.until(lambda: processes_with("sleep\x0098765"))
        terminal.until(lambda: any(re.search(r"1 \+two", row) for row in terminal.rows))
        terminal.child.send("\x1b")
        terminal.until(lambda: not processes_with("sleep\x0098765"))
        terminal.send_line("/exit")
        assert terminal.end() == 0
    assert "MENTIONED-TEXT" in model.sent
    assert not any("safeguards" in request for request in model.requests)  # Auto mode's check.
    assert (claude.read("a.txt"), (claude.ws / "b.txt").exists()) == ("two\n", False)
    assert b"1 checkpoint, 0 denials, 0 hosts" in terminal.raw
    assert (claude.git("status", "--short"), claude.records().questions()) == (" M a.txt\n", [])
