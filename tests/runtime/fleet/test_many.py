"""Three workers, and what goes wrong with machines."""

import signal
import time
from collections import Counter

import pytest

from support import LONG, until
from support.fleet import added

JOBS, LONGER = (300, 10) if LONG else (48, 3)


@pytest.mark.timeout(900)
def test_many_jobs_outlast_a_killed_worker_and_a_database_that_restarts(yard, hood):
    machines = [yard.start(yard.machine(), "--lease", 4, "--concurrency", 2) for _ in range(3)]
    ids = [machine.id for machine in machines]
    alice, commit = yard.member("alice"), hood.git("rev-parse", "HEAD", cwd=yard.source).strip()
    # Some have a second step, so that some are adopted with changes made already.
    steps = [{"id": "a", "run": 'echo "a $INPUT_N" >> log', "with": {"n": "${{ inputs.n }}"}}]
    steps += [steps[0] | {"id": "b", "needs": "a", "run": 'echo "b $INPUT_N" >> log'}]
    jobs = {}
    for number in range(JOBS):
        names = "ab" if number % LONGER == 0 else "a"
        file = yard.workflow(*steps[: len(names)], inputs={"n": {}})
        job = alice.submit(file, yard.source, commit, inputs={"n": str(number)})
        jobs[job] = [f"{name} {number}" for name in names]

    def count(condition):
        return yard.sql(f"SELECT count(*) FROM dbos.workflow_status WHERE {condition}")[0][0]

    def until_done(many):
        while (done := count("status = 'SUCCESS'")) < many:
            until(lambda: time.sleep(0.3) or count("status = 'SUCCESS'") > done)

    def is_caught_at_work():
        """With a step finished, whose change only the database can give to the adopter."""
        machines[0].process.send_signal(signal.SIGSTOP)
        landed = (
            "SELECT job FROM fumehood.landings JOIN dbos.operation_outputs ON workflow_uuid = job"
        )
        if count(
            f"status = 'PENDING' AND executor_id = '{ids[0]}' AND workflow_uuid IN ({landed})"
        ):
            return True
        machines[0].process.send_signal(signal.SIGCONT)
        return False

    until_done(JOBS // 4)
    until(is_caught_at_work)
    machines[0].process.kill()
    until_done(JOBS // 2)
    assert count("status = 'ENQUEUED'") > 0
    yard.postgres.stop()
    until(lambda: all("trying again" in machine.said() for machine in machines[1:]))
    yard.postgres.start()
    until_done(JOBS)

    alice = yard.member("alice")
    found = alice.jobs(1000)
    assert Counter((job.state, job.why) for job in found) == {("done", ""): JOBS}
    assert {job: added(alice.patch(job)) for job in jobs} == jobs
    assert {job.worker for job in found} == set(ids)
    assert count("recovery_attempts > 1") > 0
    alive = {ids[0]: False, ids[1]: True, ids[2]: True}  # A busy machine can miss a lease.
    until(lambda: {w.id: w.alive for w in alice.workers()} == alive)
    for machine in machines[1:]:
        machine.stop()
        assert [*machine.home.glob("fleet/*"), *machine.home.glob("homes/*")] == []
