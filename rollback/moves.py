"""Changes grouped into renames: a new or removed folder moves as a whole."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .change import Change, Entry, in_order, is_folder, parent_of


class Move(NamedTuple):
    number: int
    """The place of its first change in the manifest."""
    anchor: str
    """The nearest folder above it that stays where it is."""
    changes: Sequence[Change]
    """Of one path, and then of those below it."""

    @property
    def top(self) -> Change:
        return self.changes[0]

    @property
    def old(self) -> list[tuple[str, Entry]]:
        return [(change.path, change.before) for change in self.changes if change.before]

    @property
    def new(self) -> list[tuple[str, Entry]]:
        return [(change.path, change.after) for change in self.changes if change.after]


def moves_of(changes: Sequence[Change]) -> list[Move]:
    """`changes` are in order. Those that are made in place need no move."""
    moves, number = [], 0
    while number < len(changes):
        change, end = changes[number], number + 1
        if not change.in_place:
            if is_folder(change.before) or is_folder(change.after):
                end = bisect_left(changes, in_order(change) + "\1", end, key=in_order)
            moves.append(Move(number, parent_of(change.path), changes[number:end]))
        number = end
    return moves


def one_by_one(moves: Sequence[Move]) -> Iterator[Move]:
    """As the journals of format 1 have them."""
    for move in moves:
        for number, change in enumerate(move.changes, move.number):
            yield Move(number, move.anchor, [change])
