"""Reporting long steps, such as applying a large change, to whoever displays them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from operator import length_hint
from typing import TypeVar

T = TypeVar("T")

Display = Callable[[Callable[[], str]], AbstractContextManager[object]]
"""Entered for the length of a step. It is given a function that describes the step so far."""

display: ContextVar[Display] = ContextVar("display", default=nullcontext)


def step(text: str) -> AbstractContextManager[object]:
    return display.get()(lambda: text)


@contextmanager
def counted(text: str, items: Sequence[T]) -> Iterator[Iterator[T]]:
    """A step that goes through `items`. Counting adds nothing to the cost of an item."""
    remaining, total = iter(items), len(items)
    with display.get()(lambda: f"{text}: {total - length_hint(remaining):,} of {total:,}"):
        yield remaining
