import os
from dataclasses import replace

import pytest

from fumehood.policy import Layer, PolicyError, parse_policy, read_policy, starter_policy

CLEAN = """\
version: 1
rules:
  - who: skill:lint
    deny: {write: ["**"]}
    why: no
"""
BOMB = "version: 1\na0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


def parse(text, layer=Layer.USER):
    return parse_policy(text if isinstance(text, bytes) else text.encode(), "p.yaml", layer)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "  \n").encode() + b"\n\n---\n",
        CLEAN.replace("deny", "Deny")
        .replace("write", "WRITE")
        .replace("skill:lint", "Skill:Lint")
        .encode(),
        CLEAN.replace('["**"]', '"**"').replace("version: 1", 'version: "1"').encode(),
    ],
)
def test_a_file_as_people_save_it_means_the_same(data):
    assert replace(parse(data), digest="") == replace(parse(CLEAN), digest="")
    assert parse(data).rules[0].why == "no"


def rule(text):
    return f"version: 1\nrules:\n  - who: agent\n    {text}\n"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "starts with `version: 1`"),
        ("rules: []", 1, "`version` is missing"),
        ("version: 2\nnew: x", 1, "version 1"),
        ("version: 1\nrulez: []", 2, "unknown key 'rulez'; did you mean 'rules'?"),
        ("version: 1\nrules: [\n  {who: agent}\n", 2, "not valid YAML"),
        ("version: 1\nrules:\n\t- who: agent", 3, "not tabs"),
        ("version: 1\nrules:\n  - who: *\n", 3, "put quotes"),
        ("version: 1\nrules:\n  - whom: agent", 3, "did you mean 'who'?"),
        ("version: 1\nrules:\n  - who: lint", 3, "is not agent, skill:NAME"),
        ("version: 1\nrules:\n  - who: [skill: a]", 3, "remove the space"),
        ("version: 1\nrules:\n  - who: role:x", 3, "unknown role 'x'"),
        ("version: 1\nroles: {a: [role:b], b: [role:a]}", 2, "contains itself"),
        ("version: 1\nlock: [net]", 2, "only the team's"),
        ("version: 1\nskills: {a: {}}", 2, "a source or a digest"),
        ("version: 1\n---\nversion: 1", 3, "second YAML document"),
        ("version: !!python/name:os.system 1", 1, "tags"),
        (rule("deny: {wrte: [a]}"), 4, "did you mean 'write'?"),
        (rule("deny: [a]"), 4, "takes actions"),
        (rule("deny: {write: }"), 4, "`write`"),
        (rule("deny: {write: [a]}\n    deny: {net: [b]}"), 5, "given twice (first on line 4)"),
        (rule("ask: {read: [a]}"), 4, "cannot be asked"),
        (rule("allow: {write: [/etc/x]}"), 4, "only the workspace"),
        (rule("deny:\n      read:\n        - a\n        - ../b"), 7, "'..'"),
        (rule("deny: {read: ['*.{a,b}']}"), 4, "braces"),
        (rule("deny: {read: ['$HOME/x']}"), 4, "not expanded"),
        (rule("deny: {read: ['a\\b']}"), 4, "backslash"),
        (rule("deny: {read: ['[z-a]']}"), 4, "bad [range]"),
        (rule("deny: {read: [“a/**”]}"), 4, "curly"),
        (rule("deny: {net: ['a b c']}"), 4, "host[:port]"),
        (rule("deny: {net: ['a:99999']}"), 4, "host[:port]"),
        (rule("deny: {run: ['a && b']}"), 4, "one simple command"),
        (rule("depth: deep"), 4, "is not like"),
        (rule("limits: {seconds: -1}"), 4, "greater than 0"),
        (rule("limits: {ram: 1}"), 4, "unknown key 'ram'"),
        (rule("env: [OPENAI_API_KEY]"), 4, "may be passed"),
        (rule("why: caf\xe9").encode("latin-1"), 4, "not plain UTF-8"),
        ("version:\u00a01\nrules: []", 2, "line 1 has a no-break space"),
        (rule('deny: {read: ["a",\u00a0"b"]}'), 4, "no-break space"),
        ("```yaml\nversion: 1\n```", 1, "remove the ```"),
        (BOMB, 8, "counting aliases"),
        ("a: " + "[" * 100_000, 1, "nest"),
        ("a: " + "[" * 40 + "]" * 40, 1, "levels deep"),
        ("a: &a [*a]", 1, "no known alias"),
    ],
)
def test_an_error_has_file_line_and_cause(text, line, cause):
    with pytest.raises(PolicyError) as caught:
        parse(text)
    assert str(caught.value).startswith(f"p.yaml:{line}: ")
    assert cause in str(caught.value)


def test_anchors_and_merges_work():
    text = "version: 1\nrules:\n  - &a {who: agent, deny: {net: [x]}}\n  - {<<: *a, who: skill:s}\n"
    first, second = parse(text).rules
    assert (second.who, [p.text for p in second.deny["net"]]) == (("skill:s",), ["x"])
    assert first.who == ("agent",)


def test_the_starter_is_valid_with_or_without_its_examples():
    lines = starter_policy().splitlines()
    start = lines.index("# skills:")
    whole = lines[:start] + [line.replace("# ", "", 1) for line in lines[start:]]
    assert [len(parse("\n".join(text)).rules) for text in (lines, whole)] == [1, 4]


def test_only_a_standing_file_may_be_absent(tmp_path):
    assert read_policy(str(tmp_path / "none"), Layer.USER) is None
    (tmp_path / "link").symlink_to("none")
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "huge").write_bytes(b"#" * (5 << 20))
    (tmp_path / "open").touch()
    (tmp_path / "open").chmod(0o666)
    for name, layer, cause in [
        ("none", Layer.GIVEN, "No such file"),
        (".", Layer.GIVEN, "Is a directory"),
        ("link", Layer.USER, "No such file"),
        ("fifo", Layer.PROJECT, "ordinary file"),
        ("huge", Layer.GIVEN, "at most 4 MiB"),
        ("open", Layer.TEAM, "root alone"),
    ]:
        with pytest.raises(PolicyError, match=cause):
            read_policy(str(tmp_path / name), layer)
