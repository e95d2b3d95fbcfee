"""Frozen dataclasses that are quick to define.

Before Python 3.13, `dataclass` compiles each method of each class on its own, which was a quarter
of the command's start. These share the three methods that need no code of their own.
"""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(field_specifiers=(field,), frozen_default=True)
def frozen(cls: type[T]) -> type[T]:
    """As `dataclass(frozen=True, slots=True)`, for a class that leaves those three to it."""
    made: Any = dataclass(frozen=True, slots=True, eq=False, repr=False)(cls)
    compared = attrgetter("__class__", *(f.name for f in fields(made) if f.compare))
    shown = [f.name for f in fields(made) if f.repr]

    def equals(self: T, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented  # type: ignore[no-any-return]
        return bool(compared(self) == compared(other))

    def written(self: T) -> str:
        parts = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        return f"{type(self).__qualname__}({parts})"

    made.__eq__, made.__repr__ = equals, written
    made.__hash__ = lambda self: hash(compared(self))
    result: type[T] = made
    return result
