"""Memory as its person uses it: storing, finding, forgetting and exporting."""

import json
import time
from contextlib import closing
from dataclasses import replace

import pytest
from click.testing import CliRunner
from hypothesis import given, settings, strategies as st
from markdown_it import MarkdownIt

from fumehood import FumehoodError, Memory
from fumehood.approvals import new_id
from fumehood.policy import Subject
from fumehood.runtime.cli.app import fumehood
from fumehood.runtime.tools.memory import search
from fumehood.runtime.tools.memory.entry import Author, MemoryEntry
from fumehood.runtime.tools.memory.tokenizer import Tokenizer
from support import examples, snapshot
from support.network import CANARY

DAY = 86400
AGENT, SKILL = Author(), Author((Subject("skill:sly"),))


@pytest.fixture
def memory(hood):
    with Memory() as opened:
        yield opened


def texts(entries):
    return [entry.text for entry in entries]


def fill(memory, many, author=AGENT, days_ago=0, lifetime="permanent"):
    then = time.time() - days_ago * DAY
    entry = MemoryEntry("", 1, "", "", "archive", "workspace", lifetime, then, author)
    with memory._store.writing():
        for text in many:
            memory._store.put(replace(entry, id=new_id(), text=text), None)


def test_words_are_found_in_any_script_and_a_query_is_never_syntax(memory):
    deploy, cat, city, tokyo, mixed, odd = notes = [
        "Deployments are running in the Zürich region",
        "我的猫叫咪咪",
        "用户住在北京。",
        "东京的天气",
        "用pytest跑单元测试，版本３",  # noqa: RUF001
        'NEAR(a b) "quoted" terms:x NOT c*',
    ]
    fill(memory, notes)
    for query, expected in {
        "where does the deployment run?": [deploy],
        "ZURICH": [deploy],
        "猫": [cat],
        "北京": [city],
        "南京": [],
        "京": [tokyo, city],
        "小猫名字": [cat],
        "单元测试": [mixed],
        "pytest测试": [mixed],
        "3": [mixed],
        '"quoted': [odd],
        "terms: NOT (": [odd],
        "deploy* OR ^": [deploy],
        "§1": [],
        "*": [],
        "\udcff\0'; DROP TABLE entries": [],
    }.items():
        assert texts(memory.search(query)) == expected, query


@settings(max_examples=examples(100))
@given(st.text(max_size=20))
def test_a_query_has_only_terms_that_its_own_text_would_have(text):
    with closing(Tokenizer()) as words:
        terms = words.of_query(text)
        assert set(terms) <= set(words.of_entry(text))
        assert not set("".join(terms)) & set('"§ ')


def test_relevance_comes_first_then_age_and_a_lifetime_ends(memory):
    fill(memory, ["the staging port is 8080"], days_ago=400)
    fill(memory, ["staging lunch"], days_ago=31, lifetime="30d")
    fill(memory, ["staging dinner"], days_ago=89, lifetime="90d")
    fill(memory, ["staging wine today"])
    fill(memory, ["port of call"], days_ago=5)
    assert texts(memory.search("staging port"))[0] == "the staging port is 8080"
    assert texts(memory.search("staging"))[:2] == ["staging wine today", "staging dinner"]
    assert "staging lunch" not in texts(memory.list())


def test_an_old_entry_is_found_by_common_words_and_no_flood_hides_it(memory):
    mine = memory.add("the release is built on fridays, long before anybody has had coffee")
    fill(memory, ["release notes live in the wiki"], days_ago=100)
    fill(memory, ["release", "notes"] * (search.WINDOW + 1))
    before = memory.search("release notes", limit=3)
    assert texts(before)[0] == "release notes live in the wiki"
    assert mine in before
    fill(memory, ["release notes"] * (search.WINDOW + 1), SKILL)
    after = memory.search("release notes", limit=3)
    assert (after[:3], [entry.influences for entry in after[3:]]) == (before, [("skill:sly",)] * 3)


def test_a_topic_supersedes_within_one_scope_and_workspace(hood, memory):
    first = memory.add("make check", topic="Test  Command", tier="core")
    everywhere = memory.add("pytest", topic="test command", scope="GLOBAL")
    second = memory.add("just verify", topic="test command")
    assert (second.id, second.version, second.tier) == (first.id, 2, "core")
    assert memory.history(first.id[:6].upper()) == [first, second]
    assert (memory.search("make check"), memory.list()) == ([], [second, everywhere])
    assert memory.add("once") == memory.add("\ufeffonce\r\n")
    logged = [memory.add("ran it", tier="log") for _ in range(2)]
    assert (memory.list(tier="log", day="Today"), logged[0].lifetime) == (logged[::-1], "30d")
    assert memory.list(day="yesterday") == []
    with Memory(hood.home) as other:
        assert other.list() == other.search("test command") == [everywhere]
        with pytest.raises(FumehoodError, match="no memory"):
            other.forget(first.id)


def test_bad_input_is_named_and_loses_nothing(memory):
    kept = [memory.add("x" * 1900, tier="core", topic="a"), memory.add("y", topic="b")]
    for attempt, cause in (
        (lambda: memory.add(" \n"), "no text"),
        (lambda: memory.add("x" * 4001), "4,000 characters"),
        (lambda: memory.add("\udcff"), "UTF-8"),
        (lambda: memory.add("x", scope="skill:*"), "not a scope"),
        (lambda: memory.add("x", lifetime="7d"), "permanent, 90d, 30d"),
        (lambda: memory.add("z" * 100, tier="core"), "81 characters over"),
        (lambda: memory.edit(kept[1].id, topic="A"), f"{kept[0].id} has that topic"),
        (lambda: memory.forget(kept[0].id, "%"), "no memory"),
        (lambda: memory.list(day="0001-01-01"), "not a day"),
        (lambda: memory.search("x", limit=0), "limit"),
    ):
        with pytest.raises(FumehoodError, match=cause):
            attempt()
    assert memory.list() == kept[::-1]


def test_what_is_forgotten_or_secret_is_in_no_file(hood, net, memory):
    net.secret()
    fill(memory, [f"note {number}" for number in range(300)])
    entry = memory.add(f"zqxfirst 鑫淼 {CANARY}", topic="zqxtopic")
    assert entry.text == "zqxfirst 鑫淼 [fumehood:redacted:TOKEN]"
    memory.edit(entry.id, "zqxsecond")
    words = [b"zqx", b"first", b"second", "鑫".encode()]

    def left():
        files = [found[2] for found in snapshot(hood.state).values() if found[0] == "file"]
        files = [data for data in files if b"CREATE TABLE secrets" not in data]
        return [word for word in (*words, CANARY.encode()) if any(word in data for data in files)]

    assert left() == words
    with Memory() as other:
        other.forget(entry.id)
    assert (left(), memory.search("zqxsecond"), texts(memory.search("7"))) == ([], [], ["note 7"])


def test_the_commands_keep_an_authors_text_as_text(hood, memory):
    def cli(*arguments, **options):
        done = CliRunner().invoke(
            fumehood, ["memory", *arguments], catch_exceptions=False, **options
        )
        assert (done.exit_code, "\x1b" in done.output) == (0, False)
        return done.stdout

    sly = "```\n# Title\n![x](http://a.test/x) <script>\r`````\n\x1b]0;title\x07"
    fill(memory, [sly], SKILL)
    cli("add", "--tier", "CORE", "--topic", "`<b>` [a](b)", "-", input="\ufeffuse \r\ntabs\r\n")
    mine, theirs = json.loads(cli("list", "--json"))
    assert (mine["text"], mine["chain"]) == ("use\ntabs", ["user"])
    assert "skill:sly" in cli("search", "title")
    cli("edit", theirs["id"], "--lifetime", "90d")
    shown = json.loads(cli("show", theirs["id"], "--json"))
    assert (shown["influences"], shown["history"]) == (["skill:sly"], [theirs])
    assert "superseded" in cli("show", theirs["id"])

    tokens = MarkdownIt().parse(cli("export", "--history"))
    inline = {child.type for token in tokens for child in token.children or ()}
    assert inline == {"text", "code_inline"}
    assert [t.tag for t in tokens if t.type == "heading_open"] == ["h1", "h2", "h3", "h2", "h3"]
    assert sum("<script>" in t.content for t in tokens if t.type == "fence") == 2

    cli("edit", theirs["id"], "--own")
    assert memory.history(theirs["id"])[-1].influences == ()
    cli("forget", mine["id"], theirs["id"])
    assert memory.list() == []


def test_what_is_typed_in_an_editor_is_not_lost_to_a_refusal(hood, memory, monkeypatch):
    entry, editor = memory.add("tabs"), hood.base / "editor"
    # First it adds a byte that is not UTF-8, and then it mends that.
    script = r"""grep -q caf "$1" && sed -i 's/\xe9/e/' "$1" || printf 'caf\351' >> "$1" """
    editor.write_text(f'#!/bin/sh\nexport LC_ALL=C\n{script}\ntouch -d tomorrow "$1"')
    editor.chmod(0o755)
    monkeypatch.setenv("VISUAL", str(editor))
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True)
    done = CliRunner().invoke(fumehood, ["memory", "edit", entry.id], "y\n", catch_exceptions=False)
    assert ("must be UTF-8" in done.output, texts(memory.list())) == (True, ["tabs\ncafe"])
