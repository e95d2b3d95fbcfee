"""A model's Markdown hides no target, and cannot pass for a question."""

import io
import re

from hypothesis import given, settings, strategies as st
from rich.cells import cell_len

from fumehood.runtime.cli.display.markdown import BAR, MAX_RENDERED, MarkdownStream
from support import examples

STYLE = re.compile(r"\x1b\[([\d;]*)m")
PARTS = ["**", "*", "`", "```py\n", "```\n", "# ", "> ", "- ", "1. ", "    ", "\n", "\n\n", "---"]
PARTS += ["|a|b|\n|-|-|\n", "|", "[a](", "![", ")", "&#13;", "&#x202e;", "<!--", "\x1b[2J", "\r"]
PARTS += ["\x9b", "\t", " " * 30, "日本語" * 9, "def f(): ", "fumehood: agent wants", "[y] allow"]
MARKS = {0x93E: "x", 0x1F3FD: "xx"}  # A terminal gives them these cells, and rich gives none.
PARTS += [chr(mark) * 30 for mark in MARKS]


class Screen(io.StringIO):
    def isatty(self):
        return True


def rendered(text, width=40, step=None, file=None):
    stream, rows, step = MarkdownStream(file or io.StringIO()), [], step or len(text) + 1
    for start in range(0, len(text), step):
        stream.feed(text[start : start + step])
        rows += stream.take_final(width)
    return rows + stream.take_final(width, at_end=True)


def test_markup_is_rendered_and_each_target_is_shown_however_the_text_arrives():
    text = "# Title\n\n[see](http://a.test) ![](http://b.test) <T> [c][d]\n\n[d]: http://c.test\n\n"
    text += "3. **one**\n   - two\n\n```py\nif x:\n\n    y\n```\n\n|k|\n|-|\n|[e](http://e.test)|\n"
    assert rendered(text, step=3) == rendered(text)
    assert [row for row in rendered(text) if row.strip(BAR + "─")] == [
        "┃ Title",
        "┃ see (http://a.test)  (http://b.test)",
        "┃ <T> [c][d]",
        "┃ [d]: http://c.test",
        "┃ 3. one",
        "┃    • two",
        "  if x:",
        "      y",
        "┃ k",
        "┃ e (http://e.test)",
    ]


def test_a_block_past_the_limit_is_plain_and_whole():
    text = "```\n" + "# one line\n" * (MAX_RENDERED // 5) + "```\nend"
    assert rendered(text, step=20_001) == [BAR + line for line in text.split("\n")]


def test_no_row_is_a_question_s(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[1mstrong" in rendered("**strong**", file=Screen())[-1]

    @settings(max_examples=examples(400), derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(PARTS), max_size=25), st.integers(20, 90))
    def check(parts, width):
        for row in rendered("".join(parts), width, 20, Screen()):
            plain = STYLE.sub("", row)
            assert (plain.isprintable(), cell_len(plain.translate(MARKS)) <= width) == (True, True)
            if plain and not plain.startswith(BAR[0]):
                codes = {code for found in STYLE.findall(row) for code in found.split(";")}
                assert (plain[:2], "1" in codes) == ("  ", False)

    check()
