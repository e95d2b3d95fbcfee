import pytest

from fumehood.policy.patterns import commands
from support.rules import file_of, verdict

NO_PUSH = file_of({"who": "*", "deny": {"run": ["git push"]}})
LISTED = file_of({"who": "*", "only": {"run": ["cd *", "git:*", "echo"]}})


@pytest.mark.parametrize(
    "line",
    [
        "git push",
        "git   push origin main",
        "cd x && git push",
        "true | git push &",
        "echo $(git push)",
        'echo "`git push`"',
        "if true; then git push; fi",
        "f() { git push; }",
        "X=1 git push",
        "/usr/bin/git push",
        "'git' \"pu\"sh",
        "g\\it push",
        "git >log push",
        "cd x && git 2>log push",
        "env -u A B=1 timeout 5 nohup git push",
        "bash -lc 'cd x; git push'",
        "sh -c \"sh -c 'git push'\"",
        "eval git push",
        "cat <<END\n$(git push)\nEND",
    ],
)
def test_a_denied_command_is_found_wherever_it_stands(line):
    assert verdict(NO_PUSH, "agent", "run", line) == "deny"


@pytest.mark.parametrize(
    "line",
    ["git pushy", "echo git push", "echo 'a; git push'", "# git push", "cat <<'E'\ngit push\nE"],
)
def test_text_is_not_a_command(line):
    assert verdict(NO_PUSH, "agent", "run", line) == "allow"


@pytest.mark.parametrize(
    "line", ["$X push", "$(echo git) push", "git push 'open", "eval " * 20 + "x"]
)
def test_what_cannot_be_told_is_not_simply_allowed(line):
    assert verdict(NO_PUSH, "agent", "run", line) != "allow"
    assert verdict(LISTED, "agent", "run", line) == "deny"
    assert verdict([], "agent", "run", line) == "allow"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cd x && git status", "allow"),
        ("sh -c 'cd x && git status'", "allow"),
        ("git", "allow"),
        ("cd x && ls", "deny"),
        ("echo $(ls)", "deny"),
        ("./git status", "deny"),
        ("./sh -c 'git status'", "deny"),
        ("sh script.sh -c git", "deny"),
    ],
)
def test_each_part_is_judged(line, expected):
    assert verdict(LISTED, "agent", "run", line) == expected


def test_deep_nesting_does_not_exhaust_the_stack():
    assert verdict(NO_PUSH, "agent", "run", "( " * 3000 + "git push" + " )" * 3000) == "deny"


@pytest.mark.parametrize("unit", ["a|", "<<E\n", "a=(", "a&&"])
def test_a_line_that_is_too_slow_to_parse_is_asked_about(monkeypatch, unit):
    monkeypatch.setattr(commands, "MAX_SECONDS", 0.05)
    assert verdict(NO_PUSH, "agent", "run", f"{unit * 30_000}a") == "ask"


def test_a_long_word_is_read_whole():
    word = "aé😀" * 2000
    assert [c.words for c in commands.commands_of(f"echo '{word}' b; ls")] == [
        ("echo", word, "b"),
        ("ls",),
    ]
