import re
import shlex

from support import FUMEHOOD, processes_with, write
from support.responses import ResponsesModel, patch, shell
from support.terminal import Terminal


def test_the_tui_shows_a_question_over_its_screen_and_passes_a_typed_command(codex):
    codex.repository({"a.txt": "one\n", "docs/notes.txt": "NOTES-TEXT"})
    write(codex.home, {".codex/config.toml": 'notify = ["sh", "-c", "echo $0 > told"]'})
    policy = codex.policy({"who": "agent", "ask": {"write": ["a.txt"]}})
    steps = [patch("*** Update File: a.txt", "@@", "-one", "+two"), shell("touch b; sleep 98762")]

    def shows(pattern):
        terminal.until(lambda: any(re.search(pattern, row) for row in terminal.rows))

    with ResponsesModel(steps) as model:
        words = (*FUMEHOOD, "codex", "--policy", policy, "--base-url", model.url)
        terminal = Terminal(shlex.join(map(str, words)))
        shows("gpt|GPT")
        terminal.child.send("!")
        terminal.send_line("cat docs/notes.txt")
        shows("NOTES-TEXT")
        terminal.child.send("see! @note")
        shows("see! @note")  # In a burst of keys, Codex takes a Tab for pasted text.
        shows(r"notes\.txt +docs/")
        terminal.child.send("\t")
        shows("see! docs/notes")
        terminal.send_line(" please")
        terminal.wait_for("[y]")
        assert any(row.endswith("+two") for row in terminal.rows)
        terminal.child.send("y")
        terminal.until(lambda: processes_with("sleep\x0098762"))
        shows(r"1 \+two")
        terminal.child.send("\x1b")
        terminal.until(lambda: not processes_with("sleep\x0098762"))
        terminal.send_line("that is all")
        terminal.until((codex.ws / "told").exists)
        terminal.send_line("/diff")
        shows(r"^\W*\+two")
        terminal.send_line("/quit")
        assert terminal.end() == 0
    assert "see! docs/notes.txt" in model.sent
    assert "NOTES-TEXT" in model.sent
    assert (codex.read("a.txt"), (codex.ws / "b").exists()) == ("two\n", False)
    assert "agent-turn-complete" in codex.read("told")
    assert b"apply_patch a.txt" in terminal.raw
    own, ours = re.findall(rb"codex resume ([0-9a-f-]{36})", terminal.raw)
    assert ours == own  # Not that of the thread which makes up a title.
