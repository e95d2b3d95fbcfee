"""Which sandbox the rules of a chain call for."""

from collections.abc import Sequence

from fumehood.frozen import frozen

from .engine import Binding
from .errors import PolicyError
from .rule import Layer


@frozen
class SandboxChoice:
    docker: str = ""
    """The origin of a rule that demands Docker, if any does."""
    image: str | None = None
    runtime: str | None = None


def choose_sandbox(bindings: Sequence[Binding], image: str | None) -> SandboxChoice:
    """`image` is the person's wish, which only the team's file overrules."""
    demands = (b.rule for b in bindings if b.rule.sandbox.docker or b.rule.sandbox.runtime)
    return SandboxChoice(
        next((rule.origin for rule in demands), ""),
        _one("image", bindings, image),
        _one("runtime", bindings, None),
    )


def _one(part: str, bindings: Sequence[Binding], wish: str | None) -> str | None:
    naming = [b for b in bindings if b.trusted and getattr(b.rule.sandbox, part)]
    team = [b for b in naming if b.layer is Layer.TEAM]
    if wish and not team:
        return wish
    origins: dict[str, str] = {}
    for binding in team or naming:
        origins.setdefault(getattr(binding.rule.sandbox, part), binding.rule.origin)
    if len(origins) > 1:
        (first, here), (second, there), *_ = origins.items()
        raise PolicyError(f"the {part} is {first} here, and {second} at {there}; keep one", here)
    for value, origin in origins.items():
        if wish and wish != value:
            raise PolicyError(f"the team's policy sets the {part} to {value}, not {wish}", origin)
        return value
    return None
