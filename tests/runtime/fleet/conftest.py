import os

import pytest

from support.fleet import Yard
from support.postgres import Postgres, programs


@pytest.fixture(scope="session")
def postgres():
    """In CI, a machine with no server fails."""
    if not programs() and not os.environ.get("CI"):
        pytest.skip("PostgreSQL is not installed")
    assert programs(), "PostgreSQL is not installed; run scripts/setup --dev"
    # Only the server is killed, never the machine; and syncing makes a restart slow on a busy disk.
    with Postgres("fsync=off") as server:
        yield server


@pytest.fixture
def yard(hood, postgres, warm):
    with Yard(hood.base, postgres, warm.start) as made:
        hood.repository({"log": "first\n"}, made.source)
        yield made
    made.check_logs()
