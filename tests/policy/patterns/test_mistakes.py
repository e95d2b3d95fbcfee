"""Restrictions as people mistype them: each holds as meant, or its file is refused."""

import unicodedata

import pytest

from fumehood.policy import Layer, PolicyError
from support.rules import file_of, verdict

MISTAKEN = {
    "read": ["a/**, b/**", "a/** b/**", "*.csv,*.xlsx", "*.csv *.xlsx", "a/**\nb/**", "a/** # why", "a /**",
             "a\u200b/**", "^a/.*", "/home/$USER/a", "%USERPROFILE%/a", "C:/a", "a\0/*", "$HOME/a", "a\\b", "{a,b}/**"],
    "run": ["Bash(git push:*)", "git push, git clean", "git reset \u2014hard", "git push .*", "$ git push"],
    "net": ["PSOT a.example", "HTTPS a.example", "a.example/b?c=d", "GET set:nothing"],
    "secret": ["$TOKEN", "A, B"],
    "tool": ["Bash", "github", "mcp__github__push", "shell, write"],
    "memory": ["write: core"],
}  # fmt: skip


def test_a_restriction_that_cannot_match_is_an_error_with_its_line():
    for action, patterns in MISTAKEN.items():
        for pattern in patterns:
            with pytest.raises(PolicyError, match=r"^/given.yaml:1: "):
                file_of({"who": "*", "deny": {action: [pattern]}})


@pytest.mark.parametrize(
    ("action", "pattern", "denied", "other"),
    [
        ("read", "Customers/**", "customers/a.csv", "customer/a.csv"),
        ("read", "**/*.csv", "a/B.CSV", "a/b.txt"),
        ("read", "[B]UILD", "BUILD", "build/a"),
        ("read", "café/**", unicodedata.normalize("NFD", "café/a"), "cafe/a"),
        ("read", "./a/** ", "a/b", "b/a/b"),
        ("read", "Smith, John/**", "Smith, John/a", "John/a"),
        ("read", "routes/$id.tsx", "routes/$id.tsx", "routes/a.tsx"),
        ("run", "git commit -m 'a, b'", "git commit -m 'a, b'", "git commit"),
        ("net", "https://a.example/", "a.example/b/c", "b.example"),
        ("net", "a.example/*", "a.example/b/c", "b.example"),
        ("net", "a.example/b/", "a.example/b/c", "a.example/c"),
        ("net", "post set:GitHub", "POST api.github.com/a", "GET api.github.com/a"),
        ("net", "GET set:github/acme/**", "codeload.github.com/acme/a", "github.com/other/a"),
        ("tool", "Shell", "shell", "read"),
    ],
)
def test_a_restriction_holds_as_it_was_meant(action, pattern, denied, other):
    others = [f"other{number}/a" for number in range(30)]  # So many that they are indexed.
    file = file_of({"who": "*", "deny": {action: [pattern, *others]}})
    assert verdict(file, "agent", action, denied) == "deny"
    assert verdict(file, "agent", action, other) != "deny"


def test_nothing_that_allows_is_read_generously():
    file = file_of({"who": "skill:a_b", "allow": {"write": ["Docs/**"]}, "deny": {"run": ["ls"]}})
    assert verdict(file, "skill:a_b", "write", "Docs/a") == "allow"
    assert verdict(file, "skill:a_b", "write", "docs/a") == "ask"
    assert verdict(file, "skill:a-b", "write", "Docs/a") == "ask"
    assert verdict(file, "skill:a-b", "run", "ls") == "deny"
    locked = file_of({"who": "*", "ask": {"run": ["git push"]}}, lock=["run"], layer=Layer.TEAM)
    assert verdict(locked, "agent", "run", "git push") == "ask"
    assert verdict(locked, "agent", "run", "git -c core.pager=x push") == "deny"
