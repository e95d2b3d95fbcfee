import json
import re

from support.wrapped import KEY, bash, edit, read, run_claude, write_tool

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

    def save_another():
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
