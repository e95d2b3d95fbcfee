from contextlib import ExitStack

import pytest

from support.providers import Line


@pytest.fixture
def line():
    with ExitStack() as stack:
        yield lambda settings=(), **scripts: Line(stack, dict(settings), scripts)
