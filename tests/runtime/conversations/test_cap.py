"""A model cannot make a change final by filling the space for checkpoints."""

from support.model import run_task, shell


def test_a_task_keeps_its_own_checkpoints_and_the_cap_holds_again_after_it(hood, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_CHECKPOINT_MIB", "1")
    flood, conversation, records = (
        "head -c 240K /dev/urandom > junk",
        hood.conversation(),
        hood.records(),
    )
    run_task(conversation, shell(flood) * 7, "Done.")
    assert (len(records.log()), records.evicted()) == (7, 0)
    conversation.call(flood)
    assert len(records.log()) == 8 - records.evicted() < 4
