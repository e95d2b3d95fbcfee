"""A model's Markdown as rows of a terminal.

Guarantees: a link or an image shows its target, and HTML stays text. No
control code passes. No row can pass for a question's or a prompt's: each fits the width, and begins
with a bar, unless it is code, which is indented and never bold.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import IO

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node
from rich import box
from rich.console import COLOR_SYSTEMS, Console
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text

from fumehood.approvals import pieces, visible

from ..output import escape_lines

BAR = "┃ "
MAX_RENDERED = 50_000
"""Characters. From a longer block on, a reply is shown as plain text."""
_MAX_HIGHLIGHTED, _MAX_COLUMNS, _LEAST_WIDTH = 10_000, 20, 12
_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "code_inline": "green"}


class _Code(Text):
    """A row that gets no bar, so that it can be copied. An empty one comes before a reply."""


class MarkdownStream:
    """Takes a reply piece by piece. A block is final once the next one has begun."""

    def __init__(self, file: IO[str]) -> None:
        """The file decides on the colours."""
        self._console = Console(file=file)
        # A reference's definition would be hidden, and may come after its use is on the screen.
        self._parser = MarkdownIt("js-default", {"maxNesting": 20}).disable(["reference"])
        self._pending, self._has_begun, self._is_plain = "", False, False
        self._preview: tuple[object, list[str]] = None, []

    def feed(self, piece: str) -> None:
        self._pending += piece

    def take_final(self, width: int, *, at_end: bool = False) -> list[str]:
        """The rows that will not change any more."""
        self._is_plain = self._is_plain or len(self._pending) > MAX_RENDERED
        text = self._pending if at_end else self._pending[: self._final_length()]
        self._pending, rows = self._pending[len(text) :], self._rows(text, width)
        self._has_begun = not at_end and (self._has_begun or bool(rows))
        self._is_plain = self._is_plain and not at_end
        return rows

    def preview(self, width: int) -> list[str]:
        """The other rows, as they look so far."""
        if self._preview[0] != (key := (self._pending, width, self._has_begun)):
            self._preview = key, self._rows(self._pending, width, is_final=False)
        return self._preview[1]

    def _final_length(self) -> int:
        whole_lines = self._pending[: self._pending.rfind("\n") + 1]
        if self._is_plain:
            is_endless = len(self._pending) - len(whole_lines) > MAX_RENDERED
            return len(self._pending if is_endless else whole_lines)
        tokens = self._parser.parse(escape_lines(whole_lines))
        last = max((t.map[0] for t in tokens if t.map and not t.level), default=0)
        return sum(len(line) + 1 for line in whole_lines.split("\n")[:last])

    def _rows(self, text: str, width: int, *, is_final: bool = True) -> list[str]:
        if not text.strip():
            return []
        width = max(width - len(BAR), _LEAST_WIDTH)
        if self._is_plain:
            lines = text.removesuffix("\n").split("\n")
            return [BAR + piece for line in lines for piece in pieces(line, width)]
        tree = Node(self._parser.parse(escape_lines(text)))
        rows = [Text() if self._has_begun else _Code()]
        for number, block in enumerate(tree.children):
            rows += [Text()] if number else []
            if block.type in ("fence", "code_block"):
                rows += (_Code.assemble(row) for row in self._code(block, width, is_final))
            else:
                rows += (piece for row in self._block(block, width) for piece in _fit(row, width))
        return [self._printed(row) for row in rows]

    def _printed(self, row: Text) -> str:
        console, system = self._console, COLOR_SYSTEMS.get(self._console.color_system or "")
        is_code = isinstance(row, _Code)
        row = Text.assemble("  " if is_code else (BAR, "blue"), row)
        row.rstrip()
        parts = []
        for text, own, _ in row.render(console):
            style = (own or Style()) + Style(bold=False if is_code else None)
            style = style.without_color if console.no_color else style
            parts.append(style.render(text, color_system=system))
        return "".join(parts)

    def _block(self, node: Node, width: int) -> Iterator[Text]:
        if node.type in ("fence", "code_block"):
            yield from self._code(node, width, False)
        elif node.type == "hr":
            yield Text("─" * min(width, 20), "dim")
        elif node.type == "table":
            yield from self._table(node, width)
        elif node.type == "blockquote":
            yield from self._indented(node, width, "> ", "> ")
        elif node.type in ("bullet_list", "ordered_list"):
            for number, item in enumerate(node.children, int(node.attrs.get("start", 1))):
                mark = "• " if node.type == "bullet_list" else f"{number}. "
                yield from self._indented(item, width, mark, " " * len(mark))
        else:
            style = {"h1": "bold underline", "p": ""}.get(node.tag, "bold")
            yield from self._wrapped(_inline(node, style), width)

    def _indented(self, node: Node, width: int, first: str, later: str) -> Iterator[Text]:
        if width - len(first) < _LEAST_WIDTH // 2:
            first = later = ""
        rows = [row for child in node.children for row in self._block(child, width - len(first))]
        for number, row in enumerate(rows or [Text()]):
            yield Text.assemble((later if number else first, "dim"), row)

    def _wrapped(self, text: Text, width: int) -> Iterable[Text]:
        return text.wrap(self._console, width, overflow="fold")

    def _code(self, node: Node, width: int, highlights: bool) -> Iterator[Text]:
        code, language = node.content.removesuffix("\n"), node.info.strip()
        text = Text(code)
        if highlights and language.isalnum() and len(code) <= _MAX_HIGHLIGHTED:
            from rich.syntax import Syntax

            text = Syntax(code, language, theme="ansi_dark").highlight(code)[: len(code)]
        for line in text.split(allow_blank=True):
            yield from _fit(line, width)

    def _table(self, node: Node, width: int) -> Iterator[Text]:
        head, *rows = [
            list(map(_inline, row.children)) for part in node.children for row in part.children
        ]
        if len(head) > min(_MAX_COLUMNS, width // 10):  # Narrower columns would lose text.
            for row in (head, *rows):
                yield from self._wrapped(Text(" | ").join(row), width)
            return
        columns = (Column(cell, overflow="fold") for cell in head)
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        options = self._console.options.update(width=width)
        for line in self._console.render_lines(table, options, pad=False):
            yield Text.assemble(*((part.text, part.style or "") for part in line))


def _fit(line: Text, width: int) -> Iterable[Text]:
    """Also for rows that rich has wrapped: it gives no cell to some marks that take one."""
    return line.divide(accumulate(map(len, pieces(line.plain, width)[:-1])))


def _inline(node: Node, style: str = "") -> Text:
    if node.type in ("softbreak", "hardbreak"):
        return Text("\n")
    if node.type in ("text", "code_inline"):  # An entity may have stood for a control character.
        return Text(visible(node.content), _STYLES.get(node.type, ""))
    text = Text.assemble(*map(_inline, node.children), style=_STYLES.get(node.type, style))
    if node.type in ("link", "image"):
        target = visible(str(node.attrs.get("href", node.attrs.get("src", ""))))
        title = f' "{visible(str(node.attrs["title"]))}"' if "title" in node.attrs else ""
        if text.plain == target and not title:
            return Text(target, "blue underline")
        return Text.assemble(text, " (", (target, "blue underline"), title, ")")
    return text
