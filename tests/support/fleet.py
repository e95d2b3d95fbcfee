"""A fleet on loopback: a database, a repository, and workers that each have a home of their own."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

from fumehood import Fleet

from . import until
from .postgres import password_of

# Each worker stands for a machine, so each has another file for /etc/fumehood/policy.yaml.
_MACHINE = """
import sys
from fumehood.__main__ import main
from fumehood.runtime.state import policies
policies.TEAM_POLICY = sys.argv.pop() or policies.TEAM_POLICY
main()
"""


def _start_cold(arguments, **options):
    return subprocess.Popen([sys.executable, *arguments], **options)


class Machine:
    def __init__(self, folder, role, rules):
        self.role = role
        self.home, self.log = folder / "state", folder / "log"
        self.home.mkdir(parents=True)
        # Only a file of root's passes as the team's.
        self.team = folder / "team.yaml" if os.geteuid() == 0 else ""
        self.policy = self.team or self.home / "policy.yaml"
        if rules:
            self.rule(*rules)

    def rule(self, *rules, **more):
        self.policy.write_text(json.dumps({"version": 1, "rules": rules, **more}))

    def start(self, python, url, options):
        command = ["-c", _MACHINE, "worker", *map(str, options), self.team]
        variables = {"FUMEHOOD_HOME": str(self.home), "FUMEHOOD_DATABASE_URL": url}
        with open(self.log, "w") as log:
            self.process = python(
                command,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def id(self):
        """Once it is ready."""
        until(lambda: "is ready" in self.said() or self.process.poll() is not None)
        assert "is ready" in self.said(), self.said()
        return self.said().partition(" is ready")[0].split()[-1]

    def said(self):
        return self.log.read_text()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.said()


class Yard(ExitStack):
    def __init__(self, folder, postgres, python=_start_cold):
        super().__init__()
        self._python = python
        self.folder, self.postgres, self.database = folder, postgres, postgres.new_database()
        self.source, self.machines = folder / "source", []

    def url(self, role):
        return self.postgres.url(self.database, role)

    def sql(self, statement, *values, **options):
        return self.postgres.sql(self.database, statement, *values, **options)

    def machine(self, *rules):
        number = len(self.machines)
        self.machines.append(Machine(self.folder / f"machine{number}", f"worker{number}", rules))
        return self.machines[-1]

    def start(self, machine, *options):
        url = self.url(self.admit(machine.role))
        machine.start(self._python, url, ["--source", self.source, *options])
        self.enter_context(machine.process)
        self.callback(machine.process.kill)
        return machine

    def admit(self, role, **rights):
        with Fleet(self.url("owner"), home=self.folder / "owner") as owner:
            owner.admit(role, worker=role.startswith("worker"), **rights)
        return role

    def member(self, role, **rights):
        self.admit(role, **rights)
        return self.enter_context(Fleet(self.url(role), home=self.folder / role))

    def workflow(self, *steps, **more):
        path = self.folder / "workflow.yaml"
        path.write_text(json.dumps({"name": "job", "steps": steps, **more}))
        return path

    def submit(self, fleet, *steps, policy=None, **more):
        return fleet.submit(self.workflow(*steps, **more), self.source, policy=policy)

    def check_logs(self):
        for machine in self.machines:
            told = machine.said() + (machine.home / "audit.jsonl").read_text()
            assert "Traceback" not in told, machine.said()
            assert password_of(machine.role) not in told


def ended(fleet, job):
    return until(lambda: (found := fleet.job(job)).has_ended and found)


def question_of(fleet, job):
    """Once the job has given up its slot to wait for it."""
    found = until(lambda: (j := fleet.job(job)).state not in ("queued", "running") and j)
    assert found.state == "waiting", found
    return fleet.question(found.questions[0])


def added(patch):
    """The lines that a patch adds."""
    lines = patch.decode().splitlines()
    return [line[1:] for line in lines if line.startswith("+") and not line.startswith("+++")]


def step(name, command, **more):
    return {"id": name, "run": command, **more}
