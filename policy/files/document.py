"""Untrusted YAML, as plain data with line numbers.

Guarantees: no tag is ever constructed; every scalar is a string or None, so `no` and `1.10`
stay what was typed; keys are lower-cased and unique; nesting and alias expansion are bounded
while parsing, before any of it is built.
"""

from collections.abc import Iterator, Sequence

import yaml

from fumehood.frozen import frozen

from ..errors import PolicyError

MAX_DEPTH = 32
MAX_VALUES = 500_000
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@frozen
class Node:
    """A YAML value with its line number."""

    value: "str | list[Node] | dict[str, Node] | None"
    line: int
    size: int = 1
    """How many values it holds once every alias is written out."""
    height: int = 0

    def plain(self) -> object:
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return self.value

    def line_of(self, path: Sequence[str | int]) -> int:
        """The line of the value at `path`, or of the nearest value above it."""
        node = self
        for step in path:
            if isinstance(node.value, dict) and step in node.value:
                node = node.value[str(step)]
            elif isinstance(node.value, list) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
        return node.line


def read_yaml(data: bytes | str, file: str, first_line: int = 1) -> Node:
    raw = data if isinstance(data, bytes) else data.encode(errors="replace")
    try:
        return _Reader(yaml.parse(data, Loader=_Loader), file, first_line).document()
    except yaml.MarkedYAMLError as error:
        # An unclosed bracket or quote is noticed far below the line to fix.
        unclosed = error.context and ("flow" in error.context or "quoted" in error.context)
        mark = error.context_mark if unclosed else error.problem_mark
        cause = " ".join(filter(None, ["this is not valid YAML:", error.problem, error.context]))
        if (space := raw.find("\u00a0".encode())) >= 0:
            line = raw.count(b"\n", 0, space) + first_line
            cause += f"; line {line} has a no-break space, which YAML takes for a letter"
        elif raw.lstrip().startswith(b"```"):
            cause += "; remove the ``` lines around it"
        elif "alias" in cause:
            cause += '; put quotes around a value that starts with *, as in "*"'
        elif "cannot start any token" in cause:
            cause += "; indent with spaces, not tabs, and quote a value that starts with @ or %"
        raise PolicyError(cause, file, mark.line + first_line if mark else None) from None
    except yaml.reader.ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + first_line
        raise PolicyError(f"this is not plain UTF-8 text: {error.reason}", file, line) from None


class _Reader:
    def __init__(self, events: Iterator[yaml.Event], file: str, first_line: int) -> None:
        self._events = events
        self._file = file
        self._first_line = first_line
        self._anchors: dict[str, Node] = {}

    def document(self) -> Node:
        found = Node(None, self._first_line)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 0)
                if node.value is None:
                    continue
                if found.value is not None:
                    raise self._error("a second YAML document starts here; keep one", node.line)
                found = node
        return found

    def _error(self, cause: str, line: int) -> PolicyError:
        return PolicyError(cause, self._file, line)

    def _node(self, event: yaml.NodeEvent, depth: int) -> Node:
        line = (event.start_mark.line if event.start_mark else 0) + self._first_line
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                cause = f"*{event.anchor} is no known alias; quote it if it is text"
                raise self._error(cause, line)
            return self._anchors[event.anchor]
        if tag := getattr(event, "tag", None):
            raise self._error(f"YAML tags such as {tag} are not read; quote it if it is text", line)
        if isinstance(event, yaml.ScalarEvent):
            node = Node(None if not event.style and event.value in _NULLS else event.value, line)
        else:
            node = self._collection(event, line, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, start: yaml.NodeEvent, line: int, depth: int) -> Node:
        items: list[Node] = []
        size, height = 1, 1
        for event in self._events:
            if depth + height > MAX_DEPTH:
                raise self._error(f"nested more than {MAX_DEPTH} levels deep", line)
            if not isinstance(event, yaml.NodeEvent):
                break
            items.append(self._node(event, depth + 1))
            size += items[-1].size
            height = max(height, items[-1].height + 1)
            if size > MAX_VALUES:
                raise self._error(f"more than {MAX_VALUES:,} values, counting aliases", line)
        is_list = isinstance(start, yaml.SequenceStartEvent)
        return Node(items if is_list else self._mapping(items), line, size, height)

    def _mapping(self, items: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key.value, str):
                raise self._error("a key must be plain text", key.line)
            name = key.value.strip().lower()
            if name == "<<":
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise self._error("<< can only merge mappings", key.line)
                    merged = source.value | merged
            elif name in own:
                cause = f"{name!r} is given twice (first on line {own[name].line})"
                raise self._error(cause, key.line)
            else:
                own[name] = Node(value.value, key.line, value.size, value.height)
        return merged | own
