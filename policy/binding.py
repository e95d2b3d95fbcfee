"""Which rules apply to a subject at a depth, and whether each may allow or only restrict."""

from collections.abc import Iterable, Iterator, Sequence

from fumehood.frozen import frozen

from . import pins
from .patterns.wildcards import name_matches
from .rule import Context, Layer, PolicyFile, Rule
from .subject import Chain, Subject


@frozen
class BoundRule:
    """A rule that applies to the subject."""

    rule: Rule
    layer: Layer
    counts: bool
    """Whether its `allow` is honoured."""
    trusted: bool = True
    """False for a forebear's rule, and in a project's file that is not trusted for this subject.

    Its `ask` then lifts no deny, and its limits raise no default.
    """
    by_alias: bool = False
    """It matches the subject's alias or one of its forebears, and not its own name."""
    folder: str = ""
    """As its file's."""


def bind(
    files: Sequence[PolicyFile], context: Context, subject: Subject, depth: int
) -> Iterator[BoundRule]:
    for file in files:
        pin, unchanged = file.pins.get(subject.name), _is_still_trusted(file, subject, context)
        honoured = file.trusted and unchanged is not False
        identified = (
            not subject.name.startswith("skill:")
            or subject.installed
            or unchanged
            or (pin is not None and pins.fits(pin, file, subject, context))
            or (file.layer is Layer.GIVEN and subject.chosen)
        )
        for rule in file.rules:
            if subject.is_web and not _names_page(rule, subject):
                continue
            matching = [who for who in rule.who if name_matches(who, subject.name)]
            is_own = matching or _is_for(rule.who, [subject.alias, subject.name])
            if (
                (is_own or _is_for(rule.who, subject.forebears.split()))
                and depth in rule.depths
                and (rule.users is None or context.user in rule.users)
                and (rule.groups is None or not context.groups.isdisjoint(rule.groups))
            ):
                counts = honoured and any(identified or "*" in who for who in matching)
                trusted = honoured and bool(is_own)  # A forebear's rule only restricts.
                yield BoundRule(rule, file.layer, counts, trusted, not matching, file.folder)


def without_unnamed_pages(files: Sequence[PolicyFile], chain: Chain) -> Chain:
    """It has the same verdicts, and stays the same however many such pages are read."""

    def is_named(page: Subject) -> bool:
        return any(_names_page(rule, page) for file in files for rule in file.rules)

    return Chain(tuple(s for s in chain.others if not s.is_web or is_named(s)), chain.depth)


def _names_page(rule: Rule, page: Subject) -> bool:
    """A rule for everyone does not: it binds the chain through `agent` already."""
    return _is_for([who for who in rule.who if who != "*"], [page.name])


def _is_still_trusted(file: PolicyFile, subject: Subject, context: Context) -> bool | None:
    """Whether a trusted project's skill is still what was trusted. None for any other."""
    if file.trusted_skills is None or subject.installed:
        return None
    known = [(s.name, s.digest) for s in file.trusted_skills if s.source == subject.source]
    project = file.folder or context.project or context.workspace
    if known or f"{subject.source}/".startswith(f"{project}/"):
        return (subject.name, subject.digest) in known
    return None


def _is_for(who: Sequence[str], names: Iterable[str]) -> bool:
    """For restrictions, to which `skill:code_review` and `skill:code-review` are one name."""
    dashed = [name.replace("_", "-") for name in names if name]
    return any(name_matches(pattern.replace("_", "-"), name) for name in dashed for pattern in who)
