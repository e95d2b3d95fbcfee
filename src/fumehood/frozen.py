"""Frozen dataclasses that are quick to define.

`dataclass` compiles each method of each class as it is defined, which was a third of the command's
start. These share their methods, except `__init__`, which is compiled when it is first called.
"""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields, is_dataclass
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(field_specifiers=(field,), frozen_default=True)
def frozen(cls: type[T]) -> type[T]:
    """As `dataclass(frozen=True, slots=True)`, for a class that leaves those methods to it."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` would work out a signature.
    # `frozen=True` compiles two methods. It is needed only where `dataclass` checks the bases.
    inherits = any(is_dataclass(base) for base in cls.__bases__)
    made: Any = dataclass(slots=True, init=False, eq=False, repr=False, frozen=inherits)(cls)
    made.__dataclass_params__.frozen = True
    compared = attrgetter("__class__", *(f.name for f in fields(made) if f.compare))
    shown = [f.name for f in fields(made) if f.repr]

    def first_init(self: T, /, *args: object, **kwargs: object) -> None:
        made.__init__ = _compiled_init(made)
        made.__init__(self, *args, **kwargs)

    def equals(self: T, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented  # type: ignore[no-any-return]
        return bool(compared(self) == compared(other))

    def written(self: T) -> str:
        parts = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        return f"{type(self).__qualname__}({parts})"

    made.__init__, made.__eq__, made.__repr__ = first_init, equals, written
    made.__setattr__, made.__delattr__ = _refuse, _refuse
    made.__getstate__, made.__setstate__ = _state, _restore
    made.__hash__ = lambda self: hash(compared(self))
    result: type[T] = made
    return result


def _compiled_init(cls: Any) -> Callable[..., None]:
    names: dict[str, Any] = {"_set": object.__setattr__, "_MISSING": MISSING}
    positional, keyword, body = list[str](), list[str](), list[str]()
    for f in fields(cls):
        name, default = f.name, f"_default_{f.name}"
        if f.default_factory is MISSING:
            names[default] = f.default
            parameter = name if f.default is MISSING else f"{name}={default}"
            value = name if f.init else default
        else:
            names[default], parameter = f.default_factory, f"{name}=_MISSING"
            value = f"{default}() if {name} is _MISSING else {name}" if f.init else f"{default}()"
        if f.init:
            (keyword if f.kw_only else positional).append(parameter)
        body.append(f"_set(_self, {name!r}, {value})")
    body.append("_self.__post_init__()" if hasattr(cls, "__post_init__") else "pass")
    parameters = ", ".join(["_self", *positional, *(["*", *keyword] if keyword else [])])
    exec(f"def __init__({parameters}): {'; '.join(body)}", names)
    init: Callable[..., None] = names["__init__"]
    init.__qualname__ = f"{cls.__qualname__}.__init__"
    return init


def _refuse(_: object, name: str, *__: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot change the field {name!r}")


def _state(self: Any) -> list[object]:
    """For `copy` and `pickle`, in the form that `dataclass` has."""
    return [getattr(self, f.name) for f in fields(self)]


def _restore(self: Any, state: list[object]) -> None:
    for f, value in zip(fields(self), state, strict=True):
        object.__setattr__(self, f.name, value)
