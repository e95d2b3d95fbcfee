"""How often a running command's writes become checkpoints, on a simulated clock."""

from fumehood.runtime.gate.live.pacing import Pacing


def landings(writes, seconds, edits=()):
    """`writes` gives the paths that are written at a tick. There are ten ticks in a second."""
    pacing, pending, landed = Pacing(), {}, []
    for tick in range(seconds * 10):
        now = 1000 + tick / 10
        pending |= dict.fromkeys(writes(tick), now)
        if tick in edits:
            pacing.note_edit(now)
        if due := pacing.due(pending, now):
            pacing.note_attempt(due, due, now)
            pacing.note_checkpoint(now)
            landed.append((tick, due))
            pending = {path: at for path, at in pending.items() if path not in due}
    return landed


def test_constant_writing_makes_few_checkpoints_and_holds_up_nothing():
    landed = landings(lambda tick: ["hot", *["once"] * (tick == 20_000)], 3600)
    assert 20 < len(landed) < 40
    assert next(tick for tick, due in landed if "once" in due) <= 20_005
    assert len(landings(lambda tick: ["beat"] * (tick % 10 == 0), 3600)) < 45
    assert len(landings(lambda tick: [f"new-{tick}"] * (tick % 10 == 0), 600)) <= 80


def test_a_build_lands_as_one_and_a_rebuild_after_an_edit_at_once():
    landed = landings(lambda tick: [f"part-{tick}"] * (tick < 30), 10)
    assert [len(due) for _, due in landed] == [30]
    edits = range(0, 3000, 30)
    landed = landings(lambda tick: ["out"] * (tick % 30 == 5), 300, edits)
    assert [tick - edit <= 10 for (tick, _), edit in zip(landed, edits, strict=True)] == [
        True
    ] * 100
