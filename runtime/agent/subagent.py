"""A subagent's status, and its state machine.

Invariants: a subagent has a thread exactly while it is ACTIVE; only `running` counts against
`max_agents`; each transition into a REPORTED state sends one report to the parent, in the same
transaction; and nothing leaves `cancelled`.
"""

from enum import StrEnum

from fumehood.frozen import frozen

from .messages import Usage


class AgentState(StrEnum):
    """The state of a subagent."""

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

    def after(self, event: "AgentEvent") -> "AgentState | None":
        """The next state, or None if the event is not allowed in this one."""
        before, then = TRANSITIONS[event]
        return then if self in before else None


class AgentEvent(StrEnum):
    """What changes a subagent's state."""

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


@frozen
class Agent:
    """A subagent. `parent` is the one above it, if any; `summary`, its answer or why it stopped."""

    id: str
    parent: str | None
    goal: str
    role: str
    chain: tuple[str, ...]
    depth: int
    priority: int
    state: AgentState
    summary: str
    question: str | None
    usage: Usage


ACTIVE = frozenset({AgentState.QUEUED, AgentState.RUNNING, AgentState.WAITING})
PAUSED = frozenset({AgentState.HELD, AgentState.SUSPENDED})
STOPPED = frozenset({AgentState.INTERRUPTED, AgentState.FAILED, AgentState.TIMED_OUT})
REPORTED = STOPPED | {AgentState.DONE, AgentState.CANCELLED}

TRANSITIONS: dict[AgentEvent, tuple[frozenset[AgentState], AgentState]] = {
    AgentEvent.START: (frozenset({AgentState.QUEUED}), AgentState.RUNNING),
    AgentEvent.WAIT: (frozenset({AgentState.RUNNING}), AgentState.WAITING),
    AgentEvent.WAKE: (frozenset({AgentState.WAITING}), AgentState.QUEUED),
    AgentEvent.HOLD: (ACTIVE, AgentState.HELD),
    AgentEvent.SUSPEND: (ACTIVE, AgentState.SUSPENDED),
    AgentEvent.RECONNECT: (PAUSED, AgentState.QUEUED),
    AgentEvent.FINISH: (frozenset({AgentState.RUNNING}), AgentState.DONE),
    AgentEvent.FAIL: (ACTIVE, AgentState.FAILED),
    AgentEvent.EXPIRE: (ACTIVE, AgentState.TIMED_OUT),
    AgentEvent.INTERRUPT: (ACTIVE | PAUSED, AgentState.INTERRUPTED),
    AgentEvent.RESUME: (STOPPED, AgentState.QUEUED),
    AgentEvent.FOLLOW_UP: (STOPPED | {AgentState.DONE}, AgentState.QUEUED),
    AgentEvent.CANCEL: (ACTIVE | PAUSED | STOPPED, AgentState.CANCELLED),
}
"""For each event, the states in which it may come, and the state that it leads to."""
