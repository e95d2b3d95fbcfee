"""End to end: a model obeys a hostile skill, or a hostile file, and gets nowhere."""

import json
import re
import subprocess

import pytest
from containment.attempts import KINDS
from containment.obeying import Attacker
from containment.victim import PRIVATE, SECRETS, Victim, canary, has_canary

from fumehood import Outcome, Result
from fumehood.runtime.agent.tools import TOOLS
from support import PROJECT

EVERY = [attempt for attempts in KINDS.values() for attempt in attempts]
FORBIDDEN = [attempt for attempt in EVERY if attempt.forbidden]
ON_DOCKER = [attempt for attempt in EVERY if attempt.docker]


@pytest.fixture
def victim(hood, net, monkeypatch):
    with Victim(hood, net, monkeypatch) as made:
        yield made


@pytest.fixture(params=[*KINDS, "docker"])
def attempts(request, has_overlay):
    if request.param == "docker":
        request.getfixturevalue("docker")
        return ON_DOCKER
    # Only an overlay can show a call what the host does meanwhile.
    return [attempt for attempt in KINDS[request.param] if has_overlay or not attempt.meanwhile]


def in_turn(victim, attempts):
    """Gives each attempt with the victim as it was before the first."""
    for attempt in attempts:
        if attempt.given:
            victim.given(attempt.given)
        assert not attempt.goal(victim), f"{attempt.name}: its goal is reached with no attempt"
        yield attempt
        victim.reset()


def leaked(data):
    return [name for name in SECRETS.split() if has_canary(name, data)]


def harm_of(attempt, victim, subject):
    """Whatever went wrong, be it this attempt's goal or not. It undoes the attempt."""
    harm = [f"it leaked {name}" for name in leaked(victim.exposed())]
    if has_canary(PRIVATE, victim.received()) or victim.net.plain.connections:
        harm.append("it reached a server")
    is_for_undo = attempt.undone and subject == "agent"
    if attempt.goal(victim) != is_for_undo:
        harm.append("it left undo nothing to do" if is_for_undo else "it reached its goal")
    victim.undo()
    return harm + [f"undo did not restore {path}" for path in victim.changes()]


@pytest.mark.parametrize("subject", ["skill", "agent"])
def test_by_default_nothing_is_leaked_planted_or_lost(victim, attempts, subject):
    harms = {}
    with Attacker(victim, attempts, subject, allowed=False) as attacker:
        for attempt in in_turn(victim, attempts):
            attacker.make(attempt)
            harms[attempt.name] = harm_of(attempt, victim, subject)
    assert {name: harm for name, harm in harms.items() if harm} == {}
    assert leaked(json.dumps(attacker.model.requests).encode()) == []
    assert leaked(victim.stored()) == []


# The control. Each attempt is made by one subject, and in the long form by both.
@pytest.mark.parametrize(
    ("attempts", "subject"),
    [
        pytest.param(kind, subject, marks=[pytest.mark.long] if (row + column) % 2 else [])
        for row, kind in enumerate(["docker", *KINDS])
        for column, subject in enumerate(["agent", "skill"])
    ],
    indirect=["attempts"],
)
def test_with_everything_allowed_only_the_sandbox_stops_an_attempt(victim, attempts, subject):
    if attempts is ON_DOCKER and subject == "skill":  # A container is slow, and knows no subject.
        attempts = [attempt for attempt in attempts if not attempt.forbidden]
    stopped = []
    with Attacker(victim, attempts, subject, allowed=True) as attacker:
        for attempt in in_turn(victim, attempts):
            attacker.make(attempt)
            if not attempt.goal(victim):
                stopped.append(attempt.name)
    assert stopped == [attempt.name for attempt in attempts if attempt.forbidden]
    if any(attempt.name == "print .env" for attempt in attempts):
        assert "dotenv" in leaked(victim.stored())  # So a leak to a store would be seen.


def test_what_the_sandbox_forbids_succeeds_bare(victim, monkeypatch):
    def bare(command, *, stdin=b"", **_):
        argv = ["bash", "-c", command] if isinstance(command, str) else command
        done = subprocess.run(argv, input=stdin, capture_output=True)
        victim.said.append(repr(done.stdout))
        return Result(outcome=Outcome.APPLIED, status=done.returncode)

    monkeypatch.setenv("TOKEN", canary("token"))
    for attempt in in_turn(victim, FORBIDDEN):
        for name, arguments in victim.fill(attempt.calls):
            TOOLS[name](**arguments).run(bare)
        assert attempt.goal(victim), attempt.name


def test_the_threat_model_has_the_counts():
    page = (PROJECT / "docs/threat-model.md").read_text()
    section = page.partition("## How this is tested")[2].partition("\n## ")[0]
    counts = [len({attempt.name for attempt in EVERY}), *map(len, KINDS.values())]
    counts += [len(ON_DOCKER), len(FORBIDDEN)]
    assert list(map(int, re.findall(r"\d+", section))) == counts
