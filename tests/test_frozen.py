import copy
import dataclasses

import pytest

from fumehood.frozen import frozen


def observed(decorator):
    @decorator
    class Point:
        x: float
        key: str = dataclasses.field(default="", repr=False)
        note: str = dataclasses.field(default="", compare=False)

    class Other(Point):
        pass

    point = Point(1, "secret", "a")
    with pytest.raises(dataclasses.FrozenInstanceError):
        point.x = 2
    others = [Point(1, "secret", "b"), Point(1), Point(2, "secret"), Other(1, "secret"), None]
    others += [copy.copy(point), dataclasses.replace(point, x=1.0), (1, "secret")]
    return repr(point), hasattr(point, "__dict__"), [(point == o, point in {o}) for o in others]


def test_it_behaves_as_a_frozen_dataclass_with_slots():
    assert observed(frozen) == observed(dataclasses.dataclass(frozen=True, slots=True))
