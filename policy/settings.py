"""Combining the limits and the sandbox settings of a chain's rules."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple
from functools import reduce

from fumehood.frozen import frozen

from .binding import BoundRule
from .errors import PolicyError
from .rule import Layer, Limits


def smallest_limits(
    bindings: Sequence[BoundRule], by_subject: Iterable[Sequence[BoundRule]], defaults: Limits
) -> Limits:
    """The smallest limits. Only a trusted rule for a subject replaces that one's default."""
    found = reduce(Limits.narrowed, {b.rule.limits for b in bindings}, Limits())
    for own in by_subject:
        given = reduce(Limits.narrowed, {b.rule.limits for b in own if b.trusted}, Limits())
        lacking = [name for name, n in asdict(found).items() if n and not getattr(given, name)]
        found = found.narrowed(Limits(**{name: getattr(defaults, name) for name in lacking}))
    return found


@frozen
class SandboxChoice:
    """The sandbox that a chain's rules call for."""

    docker: str = ""
    """The origin of a rule that demands Docker, if any does."""
    image: str | None = None
    runtime: str | None = None

    def under(self, deeper: "SandboxChoice") -> "SandboxChoice":
        """A subagent's, which keeps what its own rules do not set."""
        return SandboxChoice(
            *(own or kept for own, kept in zip(astuple(deeper), astuple(self), strict=True))
        )


def choose_sandbox(bindings: Sequence[BoundRule], image: str | None) -> SandboxChoice:
    """`image` is the user's choice, which only the team's file overrules."""
    demands = (b.rule for b in bindings if b.rule.sandbox.docker or b.rule.sandbox.runtime)
    return SandboxChoice(
        next((rule.origin for rule in demands), ""),
        _sandbox_setting("image", bindings, image),
        _sandbox_setting("runtime", bindings, None),
    )


def _sandbox_setting(part: str, bindings: Sequence[BoundRule], requested: str | None) -> str | None:
    naming = [b for b in bindings if b.trusted and getattr(b.rule.sandbox, part)]
    team = [b for b in naming if b.layer is Layer.TEAM]
    if requested and not team:
        return requested
    origins: dict[str, str] = {}
    for binding in team or naming:
        origins.setdefault(getattr(binding.rule.sandbox, part), binding.rule.origin)
    if len(origins) > 1:
        (first, here), (second, there), *_ = origins.items()
        raise PolicyError(f"the {part} is {first} here, and {second} at {there}; keep one", here)
    for value, origin in origins.items():
        if requested and requested != value:
            cause = f"the team's policy sets the {part} to {value}, not {requested}"
            raise PolicyError(cause, origin)
        return value
    return None
