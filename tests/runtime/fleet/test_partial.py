"""A job's question has a diffstat, and is answered only as a whole."""

import pytest

from fumehood import FumehoodError
from support.fleet import question_of, step


def test_a_part_is_refused_and_the_question_stays_open(yard):
    yard.start(yard.machine({"who": "*", "ask": {"write": ["docs/**"]}}))
    alice = yard.member("alice")
    job = yard.submit(alice, step("a", "mkdir docs; seq 3 >docs/a; touch docs/b"))
    question = question_of(alice, job).id
    rows = alice.question_diff(question).stat()
    assert [(row.id, row.added) for row in rows] == [("docs/a", 3), ("docs/b", None)]
    with pytest.raises(FumehoodError, match="cannot keep what is left out"):
        alice.allow(question, only=["docs/a"])
    assert [q.id for q in alice.questions()] == [question]
