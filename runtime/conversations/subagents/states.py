"""The life of a subagent, as one table.

Invariants: a subagent has a thread exactly while it is ACTIVE; only `running` takes one of the
places that `max_agents` counts; each move into a REPORTED state posts one report to the parent, in
the same transaction; and nothing leaves `cancelled`.
"""

from enum import StrEnum


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    """For its own subagents."""
    HELD = "held"
    """Its changes wait on a question. It goes on once that is answered."""
    SUSPENDED = "suspended"
    """The task above it has stopped, or fumehood has. It goes on when that does."""
    INTERRUPTED = "interrupted"
    DONE = "done"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    CANCELLED = "cancelled"


class Event(StrEnum):
    START = "start"
    WAIT = "wait"
    WAKE = "wake"
    HOLD = "hold"
    SUSPEND = "suspend"
    RECONNECT = "reconnect"
    FINISH = "finish"
    FAIL = "fail"
    EXPIRE = "expire"
    INTERRUPT = "interrupt"
    RESUME = "resume"
    FOLLOW_UP = "follow_up"
    CANCEL = "cancel"


ACTIVE = frozenset({State.QUEUED, State.RUNNING, State.WAITING})
PAUSED = frozenset({State.HELD, State.SUSPENDED})
STOPPED = frozenset({State.INTERRUPTED, State.FAILED, State.TIMED_OUT})
REPORTED = STOPPED | {State.DONE, State.CANCELLED}

MOVES: dict[Event, tuple[frozenset[State], State]] = {
    Event.START: (frozenset({State.QUEUED}), State.RUNNING),
    Event.WAIT: (frozenset({State.RUNNING}), State.WAITING),
    Event.WAKE: (frozenset({State.WAITING}), State.QUEUED),
    Event.HOLD: (ACTIVE, State.HELD),
    Event.SUSPEND: (ACTIVE, State.SUSPENDED),
    Event.RECONNECT: (PAUSED, State.QUEUED),
    Event.FINISH: (frozenset({State.RUNNING}), State.DONE),
    Event.FAIL: (ACTIVE, State.FAILED),
    Event.EXPIRE: (ACTIVE, State.TIMED_OUT),
    Event.INTERRUPT: (ACTIVE | PAUSED, State.INTERRUPTED),
    Event.RESUME: (STOPPED, State.QUEUED),
    Event.FOLLOW_UP: (STOPPED | {State.DONE}, State.QUEUED),
    Event.CANCEL: (ACTIVE | PAUSED | STOPPED, State.CANCELLED),
}
"""For each event, the states in which it may come, and the state that it leads to."""


def after(state: State, event: Event) -> State | None:
    """None if the event cannot come in that state."""
    before, then = MOVES[event]
    return then if state in before else None
