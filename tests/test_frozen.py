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
        made: tuple = dataclasses.field(default_factory=lambda: (1,), kw_only=True)
        own: tuple = dataclasses.field(default_factory=tuple, init=False)

        def __post_init__(self):
            if self.x < 0:
                raise ValueError("negative")

    class Other(Point):
        pass

    point = Point(1, "secret", "a")
    with pytest.raises(dataclasses.FrozenInstanceError):
        point.x = 2
    with pytest.raises(ValueError, match="negative"):
        Point(-1)
    with pytest.raises(TypeError):
        Point(1, "", "", ())
    others = [
        Point(1, "secret", made=()),
        Point(1, "secret", "b"),
        Point(1),
        Point(2, "secret"),
        Other(1, "secret"),
        None,
    ]
    others += [
        copy.deepcopy(point),
        copy.copy(point),
        dataclasses.replace(point, x=1.0),
        (1, "secret"),
    ]
    return repr(point), hasattr(point, "__dict__"), [(point == o, point in {o}) for o in others]


def test_it_behaves_as_a_frozen_dataclass_with_slots():
    assert observed(frozen) == observed(dataclasses.dataclass(frozen=True, slots=True))


KINDS = {"frozen": frozen, "dataclass": dataclasses.dataclass(frozen=True, slots=True)}


@pytest.mark.parametrize("child", KINDS)
@pytest.mark.parametrize("parent", KINDS)
def test_either_kind_inherits_from_either(parent, child):
    @KINDS[parent]
    class Base:
        x: int

    @KINDS[child]
    class Derived(Base):
        y: int = 2

    made = Derived(1)
    assert (dataclasses.astuple(made), Base(1).x, made == Derived(1, 3)) == ((1, 2), 1, False)
    assert {copy.copy(made), copy.deepcopy(made), dataclasses.replace(made)} == {made}
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.y = 3
    with pytest.raises(TypeError, match="non-frozen"):
        dataclasses.dataclass(type("Mutable", (Derived,), {}))
