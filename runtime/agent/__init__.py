"""The agent loop, its tools, and the two providers' protocols."""

from .loop import Observer, Progress, TaskResult, ended, run_loop, told
from .offer import Offer
from .provider import Provider, connect

__all__ = [
    "Observer",
    "Offer",
    "Progress",
    "Provider",
    "TaskResult",
    "connect",
    "ended",
    "run_loop",
    "told",
]
