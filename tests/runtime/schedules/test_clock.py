"""A real worker and DBOS's own scheduler thread, under a clock that the test moves."""

import contextlib
import time
from datetime import datetime
from types import SimpleNamespace

import pytest
from dbos import _scheduler

from fumehood import Schedules, Worker
from fumehood.runtime.schedules import scheduler, schedules as api, table
from support import in_thread, until


class Clock:
    def __init__(self, hood, monkeypatch):
        self._offset, clock = 0, self

        class Shifted(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.fromtimestamp(clock.now(), tz)

        shifted = SimpleNamespace(time=self.now, monotonic=time.monotonic)
        for module in (_scheduler, table, scheduler, api):
            monkeypatch.setattr(module, "time", shifted)
        monkeypatch.setattr(_scheduler, "datetime", Shifted)
        monkeypatch.setattr(scheduler, "_POLL_SECONDS", 0.1)
        monkeypatch.setattr(scheduler, "_WAIT_SECONDS", 0.1)
        monkeypatch.setattr(scheduler, "_ROUND_SECONDS", 0.5)
        monkeypatch.setattr(
            scheduler, "_ROUNDS", 10**6
        )  # The clock may jump before DBOS has looked.
        monkeypatch.setitem(table.TICK_QUEUE, "polling_interval_sec", 0.05)
        monkeypatch.setattr("fumehood.runtime.fleet.worker.worker._ROUND_SECONDS", 0.2)
        self.schedules = hood._stack.enter_context(Schedules(hood.ws))

    def now(self):
        return time.time() + self._offset

    def set(self, moment):
        self._offset = datetime.fromisoformat(moment).timestamp() - time.time()

    @contextlib.contextmanager
    def worker(self):
        worker = Worker(grace=0)
        ended = in_thread(worker.run)
        try:
            until(lambda: self.schedules.has_worker)
            yield
        finally:
            worker.stop()
            ended()

    def history(self, name):
        found = reversed(self.schedules.history(name))
        return [(f.time.strftime("%d %H:%M%z")[:-2], f.state) for f in found]

    def expect(self, name, *wanted):
        deadline = time.monotonic() + 60
        while (found := self.history(name)) != list(wanted):
            assert "failed" not in str(found), self.schedules.history(name)
            assert time.monotonic() < deadline, found
            time.sleep(0.1)


@pytest.fixture
def clock(hood, monkeypatch):
    return Clock(hood, monkeypatch)


def test_a_time_that_the_clocks_skip_or_repeat_is_run_once(hood, clock, monkeypatch):
    monkeypatch.setattr(scheduler, "_ROUNDS", 0)  # All is fired by DBOS, as the times come.
    add, berlin = clock.schedules.add, {"zone": "Europe/Berlin", "overlap": "wait"}
    clock.set("2043-03-28T12:00+01:00")
    add("spring", cron="30 2 29,30 3 *", command="echo >> spring", **berlin)
    add("autumn", cron="30 2 25,26 10 *", command="echo >> autumn", **berlin)
    add("hourly", cron="30 * 25 10 *", command="true", **berlin)
    add("armed", cron="* * 28 3 *", command="true", **berlin)
    with clock.worker():
        until(lambda: clock.schedules.history("armed") or clock.set(_later(clock, 60)))
        clock.schedules.remove("armed")
        clock.set("2043-03-29T03:00:01+02:00")  # A second after 01:59:59.
        clock.expect("spring", ("29 03:00+02", "done"))
        clock.set("2043-03-30T02:30:01+02:00")
        clock.expect("spring", ("29 03:00+02", "done"), ("30 02:30+02", "done"))

        hours = [("25 00:30+02", "missed"), ("25 01:30+02", "missed"), ("25 02:30+02", "done")]
        clock.set("2043-10-25T02:30:01+02:00")
        clock.expect("autumn", first := ("25 02:30+02", "done"))
        clock.expect("hourly", *hours)
        clock.set("2043-10-25T02:30:01+01:00")
        clock.expect("autumn", first, again := ("25 02:30+01", "skipped"))
        clock.expect("hourly", *hours, ("25 02:30+01", "done"))
        clock.schedules.remove("hourly")
        clock.set("2043-10-26T02:30:01+01:00")
        clock.expect("autumn", first, again, ("26 02:30+01", "done"))
    assert (hood.read("spring"), hood.read("autumn")) == ("\n\n", "\n\n")


def _later(clock, seconds):
    return datetime.fromtimestamp(clock.now() + seconds).astimezone().isoformat()


@pytest.mark.parametrize(
    ("added", "back", "wanted"),
    [
        ("03-28T12:00+01:00", "03-30T12:00+02:00", ["29 03:00+02 done", "30 02:30+02 done"]),
        ("10-24T12:00+02:00", "10-25T12:00+01:00", ["25 02:30+02 done", "25 02:30+01 skipped"]),
    ],
)
def test_so_it_is_when_no_worker_saw_the_change(hood, clock, added, back, wanted):
    clock.set(f"2043-{added}")
    daily = {"cron": "30 2 * * *", "zone": "Europe/Berlin"}
    for missed in ("all", "once"):
        clock.schedules.add(missed, command=f"echo >> {missed}", missed=missed, **daily)
    clock.set(f"2043-{back}")
    with clock.worker():
        clock.expect("all", *(tuple(text.rsplit(" ", 1)) for text in wanted))
        clock.expect("once", (wanted[-1].rsplit(" ", 1)[0], "done"))
    assert (len(hood.read("all")), hood.read("once")) == (str(wanted).count("done"), "\n")


def test_missed_times_a_pause_and_a_restart(hood, clock, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_MADE_UP", 2)
    monkeypatch.setattr(table, "KEPT_TICKS", 2)
    schedules = clock.schedules
    clock.set("2043-06-01T00:00:00Z")
    for name in ("all", "skip", "once"):
        schedules.add(name, every="1h30m", zone="UTC", command="true", missed=name)
    schedules.pause("once")
    clock.set("2043-06-01T06:20Z")
    schedules.resume("once")
    made_up = [("01 04:30+00", "done"), ("01 06:00+00", "done")]
    with clock.worker():
        clock.expect("all", *made_up)
        clock.expect("skip", missed := ("01 06:00+00", "missed"))
    with clock.worker():  # It fires the same times again.
        clock.set("2043-06-01T07:31Z")
        timely = ("01 07:30+00", "done")
        clock.expect("once", timely)
        clock.expect("skip", missed, timely)
        clock.expect("all", *made_up, timely)
        clock.set("2043-06-01T09:01Z")
        clock.expect("all", made_up[1], timely, ("01 09:00+00", "done"))


def test_a_run_that_waits_for_a_yes_overlaps_with_the_next(hood, clock, monkeypatch):
    (flow := hood.base / "flow.yaml").write_text("name: f\nsteps: [{id: ok, approve: 'Go?'}]")
    clock.set("2043-06-01T00:30Z")
    for rule in ("skip", "wait", "replace", "allow"):
        clock.schedules.add(rule, cron="@hourly", zone="UTC", workflow=flow, overlap=rule)
    flow.write_text("no longer a workflow")
    one, two = "01 01:00+00", "01 02:00+00"
    clock.set("2043-06-01T01:01Z")
    with clock.worker():
        for rule in ("skip", "wait", "replace", "allow"):
            clock.expect(rule, (one, "waiting"))
        clock.set("2043-06-01T02:01Z")
        clock.expect("skip", (one, "waiting"), (two, "skipped"))
        clock.expect("replace", (one, "cancelled"), (two, "waiting"))
        clock.expect("allow", (one, "waiting"), (two, "waiting"))
        clock.expect("wait", (one, "waiting"), (two, "due"))
    run = clock.schedules.history("wait")[1].run
    records = hood.records()
    records.allow(next(q.id for q in records.questions() if run in q.command))
    with clock.worker():
        clock.expect("wait", (one, "done"), (two, "waiting"))
        monkeypatch.setattr(scheduler, "MAX_OVERLAPPING", 2)
        clock.set("2043-06-01T03:01Z")
        clock.expect("allow", (one, "waiting"), (two, "waiting"), ("01 03:00+00", "skipped"))


def test_a_worker_that_is_killed_while_a_time_waits_for_an_earlier_run_loses_neither(hood, clock):
    steps = "[{id: ok, approve: 'Go?'}, {id: a, needs: ok, run: 'echo >> log'}]"
    (flow := hood.base / "flow.yaml").write_text(f"name: f\nsteps: {steps}")
    clock.set(_later(clock, -150 * 60))
    clock.schedules.add("all", every="1h", workflow=flow, missed="all")
    clock.set(_later(clock, 150 * 60))

    def states():
        return [state for _, state in clock.history("all")]

    worker, client = hood.start("worker"), clock.schedules._table.store.client
    until(lambda: states() == ["waiting", "due"])
    until(lambda: client.list_workflows(name=table.TICK, status="PENDING"))
    worker.kill()
    worker.wait()
    with clock.worker():
        for then in (["done", "waiting"], ["done", "done"]):
            hood.records().allow(hood.records().questions()[0].id)
            until(lambda wanted=then: states() == wanted)
    assert hood.read("log") == "\n\n"
