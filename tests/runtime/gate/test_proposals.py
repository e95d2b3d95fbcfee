"""Questions that carry their own lines, and are answered now or from elsewhere."""

import io
from dataclasses import replace

import pytest

from fumehood import Answer, FumehoodError
from fumehood.approvals import Item
from fumehood.approvals.render import QuestionRenderer
from fumehood.policy import Subject
from fumehood.runtime.gate.approval.proposed import content_of
from fumehood.runtime.gate.proposal import Proposal, propose

STEP = Proposal(
    "trial",
    "wants to go on",
    "a step",
    [Item("step", "deploy", "It asks.", grantable=True)],
    [("added", "+deploy")],
    {"step": 1},
)


def test_a_proposal_waits_says_who_had_a_say_and_is_answered_once(hood):
    gate, records = hood.conversation()._gate, hood.records()
    gate.influence([Subject("skill:sly")])
    held = propose(gate, STEP)
    assert (held.outcome, propose(gate, STEP).question) == ("held", held.question)
    (question,) = records.questions()
    assert (question.chain, content_of(question)) == (("agent", "skill:sly"), {"step": 1})
    assert list(records.question_diff(question.id)) == [
        ("note", "The conversation was influenced by skill:sly."),
        ("added", "+deploy"),
    ]
    assert (
        str(next(QuestionRenderer(io.StringIO()).heading(question)))
        == "fumehood: skill:sly wants to go on"
    )

    assert records.allow(question.id, always=True).outcome == "applied"
    assert records.grants() == []
    with pytest.raises(FumehoodError, match="no longer open"):
        records.allow(question.id)
    assert propose(gate, STEP).outcome == "held"


def test_a_key_finds_the_answer_again(hood):
    gate, keyed = hood.conversation()._gate, replace(STEP, key="run 1")
    refused = propose(gate.asking(lambda *_: Answer(False, why="not today")), keyed)
    again = propose(gate, keyed)
    assert (again.outcome, again.question) == ("refused", refused.question)
    assert "not today" in again.message
