"""Telling which paths a call is asked about."""

import shlex
import shutil


def asked(hood, command, **options):
    """The paths in the question that a call must raise."""
    result = hood.call(command, **options)
    assert result.outcome == "held", (result.summary(), result.stderr)
    records = hood.records(options.get("workspace"))
    return sorted({item.target for item in records.question(result.question).items})


def in_copies(hood, original, commands):
    """One command line that runs each command in a copy of its own, `ws/0` and so on."""
    for number in range(len(commands)):
        shutil.copytree(original, hood.ws / str(number), symlinks=True)
    each = (f"(cd {n}; bash -ec {shlex.quote(command)})" for n, command in enumerate(commands))
    return " && ".join(each)


def each_is_asked_about(hood, original, twins):
    """`twins` has, for each command, a path that it must be asked about."""
    paths = asked(hood, in_copies(hood, original, twins) + " && touch .envrc")
    assert ".envrc" in paths, "a command failed"
    missed = [c for n, (c, path) in enumerate(twins.items()) if f"{n}/{path}" not in paths]
    assert missed == []
