"""The agent loop, its tools, and the two providers' protocols."""

from .loop import Observer, TaskResult, run_loop
from .provider import Provider, connect

__all__ = ["Observer", "Provider", "TaskResult", "connect", "run_loop"]
