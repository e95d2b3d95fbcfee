"""Workflows for tests: in this process, or in one that is killed at a chosen write."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

from fumehood import Workflows

from .machine_cache import lend_system_copies


def flow(hood, *steps, name="flow", **more):
    """Each step needs the one before it, unless it says what it needs."""
    ids = [step["id"] for step in steps]
    chained = [{"needs": ids[n - 1 : n], **step} for n, step in enumerate(steps)]
    (path := hood.base / f"{name}.yaml").write_text(
        json.dumps({"name": name, "steps": chained, **more}, indent=1)
    )
    return path


def opened(hood, **options):
    return hood._stack.enter_context(Workflows(hood.ws, **options))


def states(run):
    return {step.id: step.state for step in run.steps}


def step_of(run, name):
    return next(step for step in run.steps if step.id == name)


def start(hood, method, *arguments, dies_at=None, **options):
    """Calls a method of `Workflows` in a process of its own, forked with DBOS imported.

    It kills itself at the first moment whose name has `dies_at` in it, and is not yet in `deaths`.
    """
    lend_system_copies()
    context = multiprocessing.get_context("forkserver")
    modules = ("engine", "execution", "workflows", "steps.planner", "steps.agent")
    more = ["fumehood.policy.files.parser"]
    context.set_forkserver_preload([*(f"fumehood.runtime.workflows.{m}" for m in modules), *more])
    work = (dict(os.environ), hood.base, dies_at, method, arguments, options)
    process = context.Process(target=_work, args=work)
    process.start()
    hood._stack.callback(process.kill)
    return process


def ended(process):
    process.join()
    return process.exitcode


def deaths(hood):
    file = hood.base / "deaths"
    return file.read_text().splitlines() if file.exists() else []


def _work(environment, base, dies_at, method, arguments, options):
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if dies_at is not None:
        _arm(Path(base, "deaths"), dies_at)
    with Workflows(base / "ws", wait=options.pop("wait", 0)) as workflows:
        raise SystemExit(getattr(workflows, method)(*arguments, **options).exit_code)


def _arm(file, dies_at):
    from dbos._sys_db import SystemDatabase

    from fumehood.approvals import Queue
    from fumehood.rollback import History
    from fumehood.rollback.store.checkpoints import CheckpointLog

    file.touch()
    earlier = file.read_text().splitlines()

    def moment(name):
        if dies_at in name and name not in earlier:
            with file.open("a") as stream:
                print(name, file=stream)
            os.kill(os.getpid(), signal.SIGKILL)

    def around(owner, method, name_of, *whens):
        real = getattr(owner, method)

        def wrapped(self, *arguments, **options):
            name = name_of(*arguments)
            if "before" in whens:
                moment(f"before {name}")
            value = real(self, *arguments, **options)
            if "after" in whens:
                moment(f"after {name}")
            return value

        setattr(owner, method, wrapped)

    def note(_, __, key, progress):
        kind = "landing" if progress["ran"] else "dial" if progress["dialled"] else "progress"
        return f"note of {kind} {key} #{progress['serial']}"

    def word(text):
        return text.split("#")[-1]

    both = ("before", "after")
    around(
        SystemDatabase, "record_operation_result", lambda r: f"record {r['function_name']}", *both
    )
    around(SystemDatabase, "set_event_from_step", note, "after")
    around(SystemDatabase, "update_workflow_outcome", lambda *_: "ending", "before")
    around(CheckpointLog, "add", lambda _, made, *__: f"commit {word(made.label)}", "before")
    around(History, "apply", lambda _, __, label, ___: f"changes {word(label)}", "after")
    around(History, "reverse", lambda _, checkpoint: f"undo {checkpoint}", "after")
    around(Queue, "put", lambda question, *_: f"question {question.kind}", "after")
