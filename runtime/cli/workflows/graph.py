"""Drawing a workflow's steps as a graph: one row per step, with edges to its dependents."""

import graphlib
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fumehood.approvals import shortened

if TYPE_CHECKING:
    from fumehood.runtime.workflows.view import RunStep

_MARKS = {"done": "✓", "failed": "✗", "running": "▶", "waiting": "?", "pending": "○"}
_MAX_DETAIL_LINES = 5


def _in_order(steps: Sequence["RunStep"]) -> Iterator["RunStep"]:
    """Topological order, keeping the file's order where `needs` allows."""
    index = {step.id: number for number, step in enumerate(steps)}
    sorter = graphlib.TopologicalSorter({index[s.id]: map(index.get, s.needs) for s in steps})
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number or 0)
        sorter.done(number := heapq.heappop(ready))
        yield steps[number]


def _edges(steps: Sequence["RunStep"]) -> Iterator[tuple["RunStep", list[str], str]]:
    """Each step has a column, which goes down to the last step that needs it."""
    wanted = Counter(need for step in steps for need in set(step.needs))
    columns: list[str | None] = []
    for step in _in_order(steps):
        sources = [n for n, name in enumerate(columns) if name in step.needs]
        wanted.subtract(set(step.needs))
        columns = [name if name and wanted[name] else None for name in columns]
        free = [n for n, name in enumerate([*columns, None]) if name is None]
        own = next((n for n in sources if n in free), free[0])
        if own == len(columns):
            columns.append(None)
        low, high, cells = min([own, *sources]), max([own, *sources]), []
        for n, name in enumerate(columns):
            place = (n > low) + (n >= high)  # 0 is the edge's left end, 2 its right end.
            if n in sources:
                cell = ("├┼┤" if name else "╰┴╯")[place]
            else:
                cell = "│" if name else "─" if low < n < high else " "
            cells.append(("*" if n == own else cell) + ("─" if low <= n < high else " "))
        columns[own] = step.id if wanted[step.id] else None
        yield step, cells, "".join("│ " if name else "  " for name in columns)


def _detail(step: "RunStep") -> str:
    states = Counter(item.state for item in step.items)
    facts = [f"{number} {state}" for state, number in states.items()]
    if step.question:
        facts.append(f"question {step.question}")
    if step.tries > 1:
        facts.append(f"{step.tries} tries")
    if step.why and not states:
        facts.append(step.why)
    return shortened(", ".join(facts), 400)


def draw_graph(steps: Sequence["RunStep"], *, with_states: bool = True) -> Iterator[str]:
    rows = list(_edges(steps))
    width = max((2 * len(cells) for _, cells, _ in rows), default=0)
    longest = max((len(step.id) for step in steps), default=0)
    for step, cells, below in rows:
        edges = "".join(cells).replace("*", _MARKS.get(step.state, "-")).ljust(width)
        state = f"{step.state:<9} {_detail(step)}" if with_states else ""
        yield f"{edges}{step.id:<{longest}}  {step.kind:<7}  {state}".rstrip()
        for item in [item for item in step.items if item.state in ("failed", "waiting")][
            :_MAX_DETAIL_LINES
        ]:
            yield f"{below:<{width}}  {item.id} {item.state}: {_detail(item)}"
        for line in step.tail.splitlines()[-_MAX_DETAIL_LINES:] if step.state == "failed" else ():
            yield f"{below:<{width}}  | {shortened(line.expandtabs(), 200)}"
